#include "sampling/infill.h"

#include <llama-cpp.h>

#include <algorithm>

#include "core/checks.h"

namespace pydflash {
namespace {

struct Infill {
    llama_sampler_ptr keep_best, infill;
    int32_t end_token;
    std::function<bool(int32_t)> allows;

    void apply(llama_token_data_array& candidates) const {
        llama_sampler_apply(keep_best.get(), &candidates);
        std::vector<llama_token_data> copy(candidates.data, candidates.data + candidates.size);
        llama_token_data_array left{copy.data(), copy.size(), -1, candidates.sorted};
        llama_sampler_apply(infill.get(), &left);
        if (left.size == 1 && left.data[0].id == end_token && !allows(end_token)) return;
        std::copy_n(left.data, left.size, candidates.data);
        candidates.size = left.size;
    }
};

}  // namespace

llama_sampler* make_infill_sampler(const TargetModel& model, std::function<bool(int32_t)> allows) {
    const int32_t end_of_turn = llama_vocab_eot(model.vocab());
    const int32_t end_token = end_of_turn == LLAMA_TOKEN_NULL ? model.eos() : end_of_turn;
    require(end_token != LLAMA_TOKEN_NULL,
            "the sampler 'infill' needs a model with a token that ends a text");
    static llama_sampler_i methods{
        .name = [](const llama_sampler*) { return "infill"; },
        .apply =
            [](llama_sampler* self, llama_token_data_array* candidates) {
                static_cast<Infill*>(self->ctx)->apply(*candidates);
            },
        .free = [](llama_sampler* self) { delete static_cast<Infill*>(self->ctx); }};
    return llama_sampler_init(
        &methods, new Infill{llama_sampler_ptr(llama_sampler_init_top_k(kInfillCandidates)),
                             llama_sampler_ptr(llama_sampler_init_infill(model.vocab())), end_token,
                             std::move(allows)});
}

}  // namespace pydflash
