#include "sampling/filters.h"

#include <llama.h>

#include <algorithm>

#include "core/checks.h"
#include "sampling/infill.h"

namespace pydflash {
namespace {

constexpr int kMaxSamplers = 32;
constexpr float kMinTemperature = 1e-6;  // by which llama.cpp may divide a logit

// What a sampler does to the best token.
enum Effect { kPenalises, kKeepsBest, kMayDropBest };

struct Filter {
    std::string name;
    Effect effect;
    std::function<llama_sampler*()> make;
};

void check(const SamplingOptions& o) {
    in_range("temperature", o.temperature, 0, 1e6);
    in_range("top_k", o.top_k, 0, INT32_MAX);
    in_range("top_p", o.top_p, 0, 1);
    in_range("min_p", o.min_p, 0, 1);
    in_range("typical_p", o.typical_p, 0, 1e6);
    in_range("top_n_sigma", o.top_n_sigma, -1e6, 1e6);
    in_range("min_keep", o.min_keep, 0, INT32_MAX);
    in_range("xtc_probability", o.xtc_probability, 0, 1);
    in_range("xtc_threshold", o.xtc_threshold, 0, 1);
    in_range("dynatemp_range", o.dynatemp_range, 0, 1e6);
    in_range("dynatemp_exponent", o.dynatemp_exponent, 0, 100);
    in_range("repeat_penalty", o.repeat_penalty, 1e-3, 1e3);
    in_range("repeat_last_n", o.repeat_last_n, -1, INT32_MAX);
    in_range("presence_penalty", o.presence_penalty, -100, 100);
    in_range("frequency_penalty", o.frequency_penalty, -100, 100);
    in_range("dry_multiplier", o.dry_multiplier, 0, 1e3);
    in_range("dry_base", o.dry_base, o.dry_multiplier > 0, 1e3);
    in_range("dry_allowed_length", o.dry_allowed_length, 0, INT32_MAX);
    in_range("dry_penalty_last_n", o.dry_penalty_last_n, -1, INT32_MAX);
    in_range("the number of dry_sequence_breakers", o.dry_sequence_breakers.size(), 0,
             LLAMA_DRY_MAX_SEQ_BREAKERS);
    in_range("mirostat", o.mirostat, 0, 2);
    in_range("mirostat_tau", o.mirostat_tau, 0, 100);
    in_range("mirostat_eta", o.mirostat_eta, 0, 100);
    in_range("adaptive_target", o.adaptive_target, -1e6, 1);
    in_range("adaptive_decay", o.adaptive_decay, 0, 0.99f);
    in_range("the number of samplers", o.samplers.size(), 0, kMaxSamplers);
}

}  // namespace

Filters::Filters(const TargetModel& model, const SamplingOptions& o, int n_ctx,
                 const std::function<bool(int32_t)>& allows)
    : chain(llama_sampler_chain_init(llama_sampler_chain_default_params()), llama_sampler_free) {
    check(o);
    const uint32_t seed = o.seed % LLAMA_DEFAULT_SEED;  // which itself asks for a random one
    const int vocab = model.vocab_size(), least = std::max(1, o.min_keep);
    const auto window = [&](int last_n) {
        const size_t tokens = last_n < 0 ? n_ctx : std::min(last_n, n_ctx);
        history = std::max(history, tokens);
        return tokens;
    };

    // Those that are on. Nothing matters after a temperature of 0, which leaves one token.
    std::vector<Filter> filters;
    bool greedy = false, adaptive = false;
    const std::vector<std::string> only_temperature = {"temperature"};
    for (const std::string& name : o.mirostat ? only_temperature : o.samplers) {
        bool known = name == "adaptive_p";
        adaptive |= known && o.adaptive_target >= 0;
        const auto offer = [&](const char* its_name, bool on, Effect effect, auto make) {
            known |= name == its_name;
            if (name == its_name && on && !greedy) filters.push_back({name, effect, make});
        };
        offer("penalties", o.repeat_penalty != 1 || o.presence_penalty != 0 || o.frequency_penalty != 0,
              kPenalises, [&] {
                  return llama_sampler_init_penalties(vocab, window(o.repeat_last_n), o.repeat_penalty,
                                                      o.frequency_penalty, o.presence_penalty);
              });
        offer("dry", o.dry_multiplier > 0, kPenalises, [&] {
            std::vector<const char*> breakers;
            for (const std::string& breaker : o.dry_sequence_breakers) breakers.push_back(breaker.c_str());
            return llama_sampler_init_dry(model.vocab(), o.dry_multiplier, o.dry_base, o.dry_allowed_length,
                                          window(o.dry_penalty_last_n), breakers.data(), breakers.size());
        });
        offer("top_n_sigma", o.top_n_sigma > 0, kKeepsBest,
              [&] { return llama_sampler_init_top_n_sigma(o.top_n_sigma); });
        offer("top_k", o.top_k > 0, kKeepsBest, [&] { return llama_sampler_init_top_k(o.top_k); });
        offer("top_p", o.top_p < 1, kKeepsBest, [&] { return llama_sampler_init_top_p(o.top_p, least); });
        offer("min_p", o.min_p > 0, kKeepsBest, [&] { return llama_sampler_init_min_p(o.min_p, least); });
        offer("typ_p", o.typical_p < 1, kMayDropBest,
              [&] { return llama_sampler_init_typical(o.typical_p, least); });
        offer("xtc", o.xtc_probability > 0, kMayDropBest,
              [&] { return llama_sampler_init_xtc(o.xtc_probability, o.xtc_threshold, least, seed); });
        offer("infill", true, kMayDropBest, [&] { return make_infill_sampler(model, allows); });
        greedy |= name == "temperature" && o.temperature == 0 && o.dynatemp_range == 0;
        offer("temperature", true, kKeepsBest, [&] {
            return llama_sampler_init_temp_ext(std::max(o.temperature, kMinTemperature), o.dynatemp_range,
                                               o.dynatemp_exponent);
        });
        require(known, "there is no sampler '", name.substr(0, 60), "'");
    }

    const bool selects = !greedy && (adaptive || o.mirostat);
    if (greedy) {
        temperature = 0;
        while (!filters.empty() && filters.back().effect == kKeepsBest) filters.pop_back();
    } else if (!selects && !filters.empty() && filters.back().name == "temperature" && !o.dynatemp_range) {
        temperature = o.temperature;
        filters.pop_back();
    }

    const auto first = std::ranges::find_if(filters, [](const Filter& f) { return f.effect != kPenalises; });
    kept = first == filters.end()    ? greedy
           : first->name == "top_k"  ? o.top_k
           : first->name == "infill" ? kInfillCandidates
                                     : 0;

    const auto add = [&](llama_sampler* sampler) { llama_sampler_chain_add(chain.get(), sampler); };
    for (const Filter& filter : filters) add(filter.make());
    if (!selects) return;
    add(o.mirostat == 1   ? llama_sampler_init_mirostat(vocab, seed, o.mirostat_tau, o.mirostat_eta, 100)
        : o.mirostat == 2 ? llama_sampler_init_mirostat_v2(seed, o.mirostat_tau, o.mirostat_eta)
                          : llama_sampler_init_adaptive_p(o.adaptive_target, o.adaptive_decay, seed));
}

}  // namespace pydflash
