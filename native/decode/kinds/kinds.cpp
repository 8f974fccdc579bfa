// The registry of drafter kinds.
#include "decode/kinds/kind.h"

namespace pydflash {

extern const DrafterKind kDflash2, kDspark, kDflash, kArctic;

std::span<const DrafterKind* const> drafter_kinds() {
    // A file is of the first kind that matches it.
    static constexpr const DrafterKind* kKinds[] = {&kDflash2, &kDspark, &kDflash, &kArctic};
    return kKinds;
}

const DrafterKind& find_kind(const GgufFile& file) {
    const std::string architecture = file.text("general.architecture");
    for (const DrafterKind* kind : drafter_kinds()) {
        if (kind->architecture == architecture && (!kind->matches || kind->matches(file))) return *kind;
    }
    throw ModelError(concat("architecture '", architecture, "' is not a drafter's"));
}

}  // namespace pydflash
