// Arctic: an MLP or LSTM that steps on from the target's newest hidden state.
#include "kernels/kernels.h"
#include "speculation/drafters/draft_file.h"

namespace pydflash {
namespace {

struct ArcticModel final : HeadModel {
    ArcticModel(GgufFile& file, int /*hidden*/) {
        const std::string method = file.text("pydflash.arctic.method");
        require(method == "mlp" || method == "lstm", "pydflash.arctic.method '", method,
                "' is not supported");
        options.lstm = method == "lstm";
        options.n_predict = file.integer("pydflash.arctic.n_predict", 1, kMaxBlock);
        options.scale_input = file.number("pydflash.arctic.scale_input", 0) != 0;
        for (const std::string& name : file.tensor_names()) {
            const bool is_norm = name.find("ln.") != std::string::npos;
            weights[name] = is_norm ? file.tensor(name, {kAny}) : file.tensor(name, {kAny, kAny});
        }
        ArcticSpeculator::check(weights, options);
        hidden_size = weights.at("proj.0.weight").shape[1];
        vocab_size = weights.at("head.0.weight").shape[0];
        steps = options.n_predict;
    }

    std::unique_ptr<Head> make_head(const TargetHead&, bool screen,
                                    const Placement& placement) const override {
        require(!screen, "an Arctic drafter has no screen");
        return std::make_unique<ArcticSpeculator>(weights, options, placement);
    }

    ArcticSpeculator::Weights weights;
    ArcticSpeculator::Options options;
};

}  // namespace

extern const DrafterKind kArctic{
    .name = "arctic",
    .architecture = "arctic-speculator",
    .spec_type = "arctic",
    .read = read_head<ArcticModel>,
};

std::unique_ptr<ArcticSpeculator> load_arctic(const std::string& path,
                                              const ArcticSpeculator::Options& options,
                                              const Placement& placement) {
    const DraftFile file(path);
    const auto* model = dynamic_cast<const ArcticModel*>(file.head.get());
    require<ModelError>(model, path, " is a ", file.kind, " drafter, not an Arctic speculator");
    ArcticSpeculator::Options merged = model->options;
    merged.head_type = options.head_type;
    merged.always_quantized = options.always_quantized;
    ArcticSpeculator::Weights weights = model->weights;
    for (auto& [name, array] : weights) array.transient = true;  // copied, so that the file may change
    return std::make_unique<ArcticSpeculator>(weights, merged, placement);
}

}  // namespace pydflash
