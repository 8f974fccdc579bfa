// What the heads on the DFlash backbone share: an lm_head, which is the target's unless the file has one.
#pragma once

#include "speculation/drafters/kind.h"

namespace pydflash {

// A table without the rows that only pad it past the target's vocabulary.
inline Array without_padding(const Array& table, const TargetHead& target) {
    return table.slice(0, 0, std::min(table.shape[0], target.weights.shape[0]));
}

// For a head that stands alone: a table from its shard's first row on, to be copied so that the file may
// change.
inline Array own_rows(Array table, const std::optional<Shard>& shard) {
    table.transient = true;
    if (!shard) return table;
    const int64_t first = std::clamp<int64_t>(shard->start, 0, table.shape[0]);
    return table.slice(0, first, table.shape[0] - first);
}

struct LmHeadModel : HeadModel {
    LmHeadModel(GgufFile& file, int hidden) {
        if (file.number("dflash.logit_scale", 0) != 0)
            own_scale.output_multiplier = file.positive("dflash.logit_scale");
        if (file.number("dflash.final_logit_softcapping", 0) != 0)
            own_scale.soft_cap = file.positive("dflash.final_logit_softcapping");
        target_ids = file.optional_tensor("d2t", {kAny});
        if (target_ids || file.has_tensor("output.weight"))
            own_lm_head = file.tensor("output.weight", {kAny, hidden});
        if (own_lm_head && !target_ids) token_tables.push_back(own_lm_head);
    }

    Array lm_head(const TargetHead& target) const {
        return without_padding(own_lm_head ? own_lm_head : target.weights, target);
    }

    LogitScale scale(const TargetHead& target) const {
        return {own_scale.output_multiplier * (own_lm_head ? 1 : target.scale), own_scale.soft_cap};
    }

    Array own_lm_head;
    Array target_ids;  // the target's token for each row of own_lm_head, if its vocabulary is reduced
    LogitScale own_scale;
};

}  // namespace pydflash
