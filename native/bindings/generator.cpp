#include "pydflash/generator.h"

#include "bindings/bindings.h"
#include "pydflash/conversation.h"

namespace pydflash {
namespace {

using Tokens = std::vector<int32_t>;

void bind_options(nb::module_& m) {
    nb::class_<RopeOptions>(m, "RopeOptions")
        .def(nb::init<>())
        .def_rw("rope_scaling", &RopeOptions::rope_scaling)
        .def_rw("rope_freq_base", &RopeOptions::rope_freq_base)
        .def_rw("rope_freq_scale", &RopeOptions::rope_freq_scale)
        .def_rw("yarn_ext_factor", &RopeOptions::yarn_ext_factor)
        .def_rw("yarn_attn_factor", &RopeOptions::yarn_attn_factor)
        .def_rw("yarn_beta_fast", &RopeOptions::yarn_beta_fast)
        .def_rw("yarn_beta_slow", &RopeOptions::yarn_beta_slow)
        .def_rw("yarn_orig_ctx", &RopeOptions::yarn_orig_ctx);

    using T = TargetOptions;
    nb::class_<T> target(m, "TargetOptions");
    target.def(nb::init<>())
        .def_rw("device", &T::device)
        .def_rw("n_ctx", &T::n_ctx)
        .def_rw("n_ctx_per_slot", &T::n_ctx_per_slot)
        .def_rw("n_parallel", &T::n_parallel)
        .def_rw("max_tree_budget", &T::max_tree_budget)
        .def_rw("n_threads", &T::n_threads)
        .def_rw("n_batch", &T::n_batch)
        .def_rw("n_ubatch", &T::n_ubatch)
        .def_rw("n_gpu_layers", &T::n_gpu_layers)
        .def_rw("flash_attn", &T::flash_attn)
        .def_rw("split_mode", &T::split_mode)
        .def_rw("max_draft", &T::max_draft)
        .def_rw("tensor_split", &T::tensor_split)
        .def_rw("main_gpu", &T::main_gpu)
        .def_rw("override_tensor", &T::override_tensor)
        .def_rw("load_mode", &T::load_mode)
        .def_rw("kv_offload", &T::kv_offload)
        .def_rw("rope", &T::rope)
        .def_rw("fit_context", &T::fit_context)
        .def_rw("fit_layers", &T::fit_layers)
        .def_rw("fit_ctx", &T::fit_ctx)
        .def_rw("fit_target", &T::fit_target)
        .def_rw("ctx_checkpoints", &T::ctx_checkpoints)
        .def_rw("checkpoint_min_step", &T::checkpoint_min_step)
        .def_rw("moe_cache_mib", &T::moe_cache_mib)
        .def_rw("cache_ram", &T::cache_ram)
        .def_rw("mmproj_offload", &T::mmproj_offload)
        .def_rw("image_min_tokens", &T::image_min_tokens)
        .def_rw("image_max_tokens", &T::image_max_tokens)
        .def(
            "set_mmproj", [](T& self, nb::handle path) { self.mmproj = from_path(path); }, "path"_a)
        .def(
            "add_lora",
            [](T& self, nb::handle path, float scale) { self.lora.emplace_back(from_path(path), scale); },
            "path"_a, "scale"_a)
        .def(
            "set_check_folder", [](T& self, nb::handle path) { self.check_folder = from_path(path); },
            "path"_a);
    def_type(target, "cache_type_k", &T::cache_type_k);
    def_type(target, "cache_type_v", &T::cache_type_v);

    nb::enum_<Speculation>(m, "Speculation")
        .value("auto", Speculation::kAuto)
        .value("chain", Speculation::kChain)
        .value("tree", Speculation::kTree)
        .value("off", Speculation::kOff);

    nb::class_<Markup>(m, "Markup")
        .def(nb::init<>())
        .def_rw("lead_in", &Markup::lead_in)
        .def_rw("grammar", &Markup::grammar)
        .def_rw("shown_tokens", &Markup::shown_tokens)
        .def_rw("reasoning_start", &Markup::reasoning_start)
        .def_rw("reasoning_ends", &Markup::reasoning_ends)
        .def_rw("reasoning_budget", &Markup::reasoning_budget)
        .def_rw("reasoning_closing", &Markup::reasoning_closing);

    using R = Request;
    nb::class_<R>(m, "Request")
        .def(nb::init<>())
        .def_rw("prompt", &R::prompt)
        .def_rw("max_tokens", &R::max_tokens)
        .def_rw("temperature", &R::temperature)
        .def_rw("top_k", &R::top_k)
        .def_rw("top_p", &R::top_p)
        .def_rw("min_p", &R::min_p)
        .def_rw("repeat_penalty", &R::repeat_penalty)
        .def_rw("repeat_last_n", &R::repeat_last_n)
        .def_rw("presence_penalty", &R::presence_penalty)
        .def_rw("frequency_penalty", &R::frequency_penalty)
        .def_rw("seed", &R::seed)
        .def_rw("stop", &R::stop)
        .def_rw("stop_token_ids", &R::stop_token_ids)
        .def_rw("grammar", &R::grammar)
        .def_rw("logit_bias", &R::logit_bias)
        .def_rw("ignore_eos", &R::ignore_eos)
        .def_rw("logprobs", &R::logprobs)
        .def_rw("post_sampling_probs", &R::post_sampling_probs)
        .def_rw("samplers", &R::samplers)
        .def_rw("typical_p", &R::typical_p)
        .def_rw("top_n_sigma", &R::top_n_sigma)
        .def_rw("min_keep", &R::min_keep)
        .def_rw("xtc_probability", &R::xtc_probability)
        .def_rw("xtc_threshold", &R::xtc_threshold)
        .def_rw("dynatemp_range", &R::dynatemp_range)
        .def_rw("dynatemp_exponent", &R::dynatemp_exponent)
        .def_rw("dry_multiplier", &R::dry_multiplier)
        .def_rw("dry_base", &R::dry_base)
        .def_rw("dry_allowed_length", &R::dry_allowed_length)
        .def_rw("dry_penalty_last_n", &R::dry_penalty_last_n)
        .def_rw("dry_sequence_breakers", &R::dry_sequence_breakers)
        .def_rw("mirostat", &R::mirostat)
        .def_rw("mirostat_tau", &R::mirostat_tau)
        .def_rw("mirostat_eta", &R::mirostat_eta)
        .def_rw("adaptive_target", &R::adaptive_target)
        .def_rw("adaptive_decay", &R::adaptive_decay)
        .def_rw("context_shift", &R::context_shift)
        .def_rw("n_keep", &R::n_keep)
        .def_rw("n_discard", &R::n_discard)
        .def_rw("markup", &R::markup)
        .def_rw("n_indent", &R::n_indent)
        .def_rw("t_max_predict_ms", &R::t_max_predict_ms)
        .def_rw("speculation", &R::speculation)
        .def_rw("draft_max", &R::draft_max)
        .def_rw("draft_p_min", &R::draft_p_min)
        .def_rw("tree_budget", &R::tree_budget)
        .def_rw("cache_prompt", &R::cache_prompt)
        .def_rw("lookup_max", &R::lookup_max)
        .def_rw("cache_salt", &R::cache_salt)
        .def_rw("save_conversation", &R::save_conversation)
        .def_rw("label", &R::label)
        .def_rw("replaces", &R::replaces)
        .def_rw("prompt_logprobs", &R::prompt_logprobs)
        .def_rw("prompt_logprobs_start", &R::prompt_logprobs_start)
        .def(
            "add_image",
            [](R& self, int width, int height, const std::string& hash,
               const nb::typed<nb::callable, nb::bytes()>& rgb) {
                self.images.push_back({width, height, hash, Callback<std::vector<uint8_t>>(rgb)});
            },
            "width"_a, "height"_a, "hash"_a, "rgb"_a);
}

void bind_results(nb::module_& m) {
    nb::class_<SourceStats>(m, "SourceStats")
        .def_ro("name", &SourceStats::name)
        .def_ro("drafted_tokens", &SourceStats::drafted_tokens)
        .def_ro("accepted_tokens", &SourceStats::accepted_tokens);
    nb::class_<Stats>(m, "Stats")
        .def_ro("prompt_tokens", &Stats::prompt_tokens)
        .def_ro("cached_tokens", &Stats::cached_tokens)
        .def_ro("tokens", &Stats::tokens)
        .def_ro("rounds", &Stats::rounds)
        .def_ro("drafted_tokens", &Stats::drafted_tokens)
        .def_ro("accepted_tokens", &Stats::accepted_tokens)
        .def_ro("prompt_seconds", &Stats::prompt_seconds)
        .def_ro("decode_seconds", &Stats::decode_seconds)
        .def_ro("draft_seconds", &Stats::draft_seconds)
        .def_ro("verify_seconds", &Stats::verify_seconds)
        .def_ro("encoded_images", &Stats::encoded_images)
        .def_ro("sources", &Stats::sources);
    nb::class_<Logprobs>(m, "Logprobs").def_ro("logprob", &Logprobs::logprob).def_ro("top", &Logprobs::top);
    nb::class_<Conversation>(m, "Conversation")
        .def_static(
            "read",
            [](nb::handle path) {
                const std::string name = from_path(path);
                const GilReleased released;
                return Conversation::read(name);
            },
            "path"_a)
        .def(
            "write",
            [](const Conversation& self, nb::handle path) {
                const std::string name = from_path(path);
                const GilReleased released;
                self.write(name);
            },
            "path"_a)
        .def("request", &Conversation::request);
    nb::class_<Event>(m, "Event")
        .def_ro("request", &Event::request)
        .def_ro("tokens", &Event::tokens)
        .def_prop_ro("text", [](const Event& self) { return to_bytes(self.text); })
        .def_ro("logprobs", &Event::logprobs)
        .def_ro("prompt_logprobs", &Event::prompt_logprobs)
        .def_ro("draft", &Event::draft)
        .def_ro("accepted", &Event::accepted)
        .def_ro("finish_reason", &Event::finish_reason)
        .def_ro("stop", &Event::stop)
        .def_ro("warning", &Event::warning)
        .def_ro("stats", &Event::stats)
        .def_prop_ro(
            "conversation",
            [](const Event& self) {
                return self.conversation ? std::optional(*self.conversation) : std::nullopt;
            },
            nb::rv_policy::move)
        .def_prop_ro("failed", [](const Event& self) { return self.error != nullptr; })
        .def("raise_any_error", [](const Event& self) {
            if (self.error) std::rethrow_exception(self.error);
        });

    nb::class_<PromptProgress>(m, "PromptProgress")
        .def_ro("request", &PromptProgress::request)
        .def_ro("total", &PromptProgress::total)
        .def_ro("cached", &PromptProgress::cached)
        .def_ro("processed", &PromptProgress::processed)
        .def_ro("seconds", &PromptProgress::seconds);

    nb::class_<CacheUsage>(m, "CacheUsage")
        .def_ro("used_tokens", &CacheUsage::used_tokens)
        .def_ro("waiting_requests", &CacheUsage::waiting_requests)
        .def_ro("preemptions", &CacheUsage::preemptions);

    using I = GeneratorInfo;
    nb::class_<I>(m, "GeneratorInfo")
        .def_ro("device", &I::device)
        .def_ro("device_description", &I::device_description)
        .def_ro("vocab_size", &I::vocab_size)
        .def_ro("n_ctx", &I::n_ctx)
        .def_ro("n_ctx_pool", &I::n_ctx_pool)
        .def_ro("n_ctx_train", &I::n_ctx_train)
        .def_prop_ro("mtp_refusal", [](const I& self) { return to_bytes(self.mtp_refusal); })
        .def_ro("n_parallel", &I::n_parallel)
        .def_ro("max_tree_budget", &I::max_tree_budget)
        .def_ro("draft_kind", &I::draft_kind)
        .def_ro("draft_path", &I::draft_path)
        .def_ro("draft_max", &I::draft_max)
        .def_ro("draft_sources", &I::draft_sources)
        .def_ro("lookup_max", &I::lookup_max)
        .def_ro("sample_from_anchor", &I::sample_from_anchor)
        .def_ro("draft_weight_bytes", &I::draft_weight_bytes)
        .def_ro("draft_cache_bytes", &I::draft_cache_bytes)
        .def_ro("screen_bytes", &I::screen_bytes)
        .def_ro("kernels", &I::kernels)
        .def_ro("draft_kernels", &I::draft_kernels)
        .def_ro("exact", &I::exact)
        .def_ro("inexact_reason", &I::inexact_reason)
        .def_ro("recurrent_bytes", &I::recurrent_bytes)
        .def_ro("host_expert_bytes", &I::host_expert_bytes)
        .def_ro("expert_cache_bytes", &I::expert_cache_bytes)
        .def_ro("n_gpu_layers", &I::n_gpu_layers)
        .def_ro("override_tensor", &I::override_tensor)
        .def_ro("chain_refusal", &I::chain_refusal)
        .def_ro("tree_refusal", &I::tree_refusal);
}

}  // namespace

void bind_generator(nb::module_& m) {
    bind_options(m);
    bind_results(m);

    nb::class_<Tokenizer>(m, "Tokenizer")
        .def("tokenize",
             [](const Tokenizer& self, const nb::bytes& text, bool add_special, bool parse_special) {
                 const std::string copy = from_bytes(text);
                 const GilReleased released;
                 return self.tokenize(copy, add_special, parse_special);
             })
        .def("detokenize", [](const Tokenizer& self, const Tokens& tokens,
                              bool special) { return to_bytes(self.detokenize(tokens, special)); })
        .def_prop_ro("special_tokens", &Tokenizer::special_tokens)
        .def_prop_ro("infill_tokens", &Tokenizer::infill_tokens)
        .def_prop_ro("reads_images", &Tokenizer::reads_images)
        .def("image_tokens", &Tokenizer::image_tokens, "width"_a, "height"_a, "index"_a, WithoutGil())
        .def_prop_ro("bos", &Tokenizer::bos)
        .def_prop_ro("eos", &Tokenizer::eos)
        .def_prop_ro("adds_bos", &Tokenizer::adds_bos)
        .def_prop_ro("chat_template", [](const Tokenizer& self) { return to_bytes(self.chat_template()); });

    using Function = nb::typed<nb::callable, Tree(Tokens, int)>;
    nb::class_<Generator>(m, "Generator")
        .def(
            "__init__",
            [](Generator* self, nb::handle target, const TargetOptions& options, nb::handle draft_path,
               const std::optional<Function>& function, bool screen, std::optional<bool> sample_from_anchor,
               bool lookup, bool mtp) {
                DraftOptions draft{from_path(draft_path), {}, screen, sample_from_anchor, lookup, mtp};
                if (function)
                    draft.function = [f = Callback<Tree>(*function)](auto tokens, int budget) {
                        return f(Tokens(tokens.begin(), tokens.end()), budget);
                    };
                const std::string path = from_path(target);
                const GilReleased released;
                new (self) Generator(path, draft, options);
            },
            "target"_a, "options"_a, "draft_path"_a, "draft_function"_a.none(), "screen"_a,
            "sample_from_anchor"_a.none(), "lookup"_a, "mtp"_a)
        .def_prop_ro("info", &Generator::info)
        .def_prop_ro("tokenizer", &Generator::tokenizer)
        .def("submit", &Generator::submit, "request"_a, WithoutGil())
        .def("cancel", &Generator::cancel, "request"_a)
        .def("erase", &Generator::erase, "labels"_a, WithoutGil())
        .def("progress", &Generator::progress)
        .def("cache_usage", &Generator::cache_usage)
        .def("step", &Generator::step, WithoutGil());
}

}  // namespace pydflash
