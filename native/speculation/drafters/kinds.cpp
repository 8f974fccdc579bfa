// The registry of drafter kinds.
#include "speculation/drafters/draft_file.h"
#include "speculation/drafters/drafter.h"

namespace pydflash {

extern const DrafterKind kDflash2, kDspark, kDflash, kArctic, kMtp, kAssistant, kSimple;

std::span<const DrafterKind* const> drafter_kinds() {
    // A file is of the first kind that matches it.
    static constexpr const DrafterKind* kKinds[] = {&kDflash2, &kDspark,    &kDflash, &kArctic,
                                                    &kMtp,     &kAssistant, &kSimple};
    return kKinds;
}

const DrafterKind& find_kind(const GgufFile& file) {
    const std::string architecture = file.text("general.architecture");
    for (const DrafterKind* kind : drafter_kinds()) {
        if ((kind->architecture.empty() || kind->architecture == architecture) &&
            (!kind->matches || kind->matches(file)))
            return *kind;
    }
    return kSimple;
}

const DrafterKind& find_kind(const std::string& target, const std::string& draft) {
    return blaming(draft, [&] {
        return std::cref(role_of(target, draft) == TargetModel::kTargetWithMtp ? kMtp
                                                                               : find_kind(GgufFile(draft)));
    });
}

}  // namespace pydflash
