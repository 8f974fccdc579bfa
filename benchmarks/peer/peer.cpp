// Greedy generation by llama.cpp alone, plainly or with its own speculation, in a process that stays warm.
// Each line of input is a token limit and a prompt's token ids; each line of output is a JSON object. An
// empty line makes the n-gram types forget the texts so far.
#include <algorithm>
#include <filesystem>
#include <iostream>
#include <iterator>
#include <sstream>
#include <stdexcept>

#include "common.h"
#include "ggml-cpp.h"
#include "log.h"
#include "sampling.h"
#include "speculative.h"

namespace {

constexpr const char* usage =
    "usage: llama-peer LIBRARY_FOLDER -m TARGET [-md DRAFT] [--spec-type TYPE] [--draft-max N] "
    "[--drafts 0|1] [--ngram MATCH,DRAFT] [-dev cpu|cuda] [-c N] [-t N] [-bs 0|1] [-ngl N] "
    "[--on-cpu PATTERN] [--rows N]";

bool prints_drafts = false;
int pass_rows = 0;  // with --rows, plain steps are padded to so many rows, and only their passes are timed

void require(bool condition, const std::string& message) {
    if (!condition) throw std::runtime_error(message);
}

bool load_backend(const std::filesystem::path& folder, const std::string& name) {
    const auto file = folder / ("libpydflash-ggml-" + name + ".so");
    return std::filesystem::exists(file) && ggml_backend_load(file.c_str());
}

// llama.cpp drafts at most this many tokens, and one fewer if the drafter's first row is the anchor's.
int block_size(const std::string& draft) {
    const gguf_context_ptr file(gguf_init_from_file(draft.c_str(), {true, nullptr}));
    const int64_t key = file ? gguf_find_key(file.get(), "dflash.block_size") : -1;
    require(key >= 0, draft + " is not a DFlash or DSpark drafter");
    return gguf_get_val_u32(file.get(), key);
}

// How many tokens must match, and how many are then drafted.
void set_ngram_sizes(common_params_speculative& params, int match, int draft) {
    params.ngram_mod.n_match = match, params.ngram_mod.n_max = draft, params.ngram_mod.n_min = 1;
    for (auto* type : {&params.ngram_simple, &params.ngram_map_k, &params.ngram_map_k4v})
        type->size_n = match, type->size_m = draft;
}

// Loads the backends too. Whatever no flag sets is llama.cpp's default.
common_params parse(int argc, char** argv) {
    require(argc >= 4 && argc % 2 == 0, usage);
    common_params params;
    params.n_ctx = 4096;
    params.fit_params = false;
    params.sampling.temp = 0;
    std::vector<common_speculative_type> types;
    int draft_max = 0;
    for (int i = 2; i < argc; i += 2) {
        const std::string flag = argv[i], value = argv[i + 1];
        if (flag == "-m") {
            params.model.path = value;
        } else if (flag == "-md") {
            params.speculative.draft.mparams.path = value;
        } else if (flag == "--spec-type") {
            types = common_speculative_types_from_names({value});
        } else if (flag == "--ngram") {
            set_ngram_sizes(params.speculative, std::stoi(value),
                            std::stoi(value.substr(value.find(',') + 1)));
        } else if (flag == "--draft-max") {
            draft_max = std::stoi(value);
        } else if (flag == "--drafts") {
            prints_drafts = std::stoi(value);
        } else if (flag == "--rows") {
            pass_rows = std::stoi(value);
        } else if (flag == "-c") {
            params.n_ctx = std::stoi(value);
        } else if (flag == "-t") {
            params.cpuparams.n_threads = std::stoi(value);
        } else if (flag == "-bs") {
            params.sampling.backend_sampling = std::stoi(value);
        } else if (flag == "-ngl") {
            params.n_gpu_layers = std::stoi(value);
        } else if (flag == "--on-cpu") {  // a pattern of tensors' names, as in -ot PATTERN=CPU
            params.tensor_buft_overrides.push_back({argv[i + 1], ggml_backend_cpu_buffer_type()});
        } else if (flag == "-dev" && value == "cuda") {
            require(load_backend(argv[1], "cuda") && ggml_backend_dev_count(),
                    "the CUDA backend found no GPU");
        } else {
            require(flag == "-dev" && value == "cpu", usage);
        }
    }
    if (!params.tensor_buft_overrides.empty()) params.tensor_buft_overrides.push_back({nullptr, nullptr});
    const auto variants = {"cpu-sapphirerapids", "cpu-icelake",   "cpu-alderlake", "cpu-haswell", "cpu-x64",
                           "cpu-armv8.6_1",      "cpu-armv8.2_2", "cpu-armv8.0_1", "cpu"};
    require(
        std::any_of(variants.begin(), variants.end(), [&](auto name) { return load_backend(argv[1], name); }),
        std::string("no CPU backend in ") + argv[1]);
    postprocess_cpu_params(params.cpuparams, nullptr);
    postprocess_cpu_params(params.cpuparams_batch, &params.cpuparams);

    if (draft_max) {
        params.speculative.draft.n_max = draft_max;
    } else if (params.speculative.has_dft()) {
        params.speculative.draft.n_max = block_size(params.speculative.draft.mparams.path);
        params.speculative.types = common_speculative_types_from_gguf(params.speculative.draft.mparams.path);
    }
    params.speculative.types.insert(params.speculative.types.end(), types.begin(), types.end());
    const int longest_draft = std::max(pass_rows - 1, common_speculative_n_max(&params.speculative));
    const auto limits = common_speculative_get_output_limits(params.n_batch, 1, longest_draft);
    params.n_outputs_max = limits.total;
    params.n_outputs_max_per_seq = limits.per_seq;
    return params;
}

struct Output {
    llama_tokens tokens;
    std::string drafts;  // each round's, as JSON lists with commas between them
    int rounds = 0;
    double prompt_seconds = 0;
    double decode_seconds = 0;  // from the first token, which comes from the prompt, to the last
};

class Peer {
public:
    explicit Peer(common_params& params)
        : params_(params), target_(common_init_from_params(params)), context_(target_->context()) {
        require(context_, "llama.cpp could not load the target");
        batch_ = common_batch(context_);
        start_lookup();
        if (!has_drafter()) return;
        auto draft_params = common_base_params_to_speculative(params);
        drafter_ = common_speculative_init_from_params(draft_params, target_->model(), context_);
        require(drafter_->context(), "llama.cpp could not load the drafter");
        params.speculative.draft.ctx_tgt = context_;
        params.speculative.draft.ctx_dft = drafter_->context();
        speculation_.reset(common_speculative_init(params.speculative, 1));
        require(bool(speculation_), "llama.cpp could not start speculating");
    }

    bool has_drafter() const {
        return params_.speculative.has_dft() ||
               params_.speculative.types.back() == COMMON_SPECULATIVE_TYPE_DRAFT_MTP;
    }

    void start_lookup() {
        if (has_drafter() || params_.speculative.types.back() == COMMON_SPECULATIVE_TYPE_NONE) return;
        speculation_.reset(common_speculative_init(params_.speculative, 1));
        require(bool(speculation_), "llama.cpp could not start its lookup");
    }

    Output generate(const llama_tokens& prompt, int limit) {
        require(!prompt.empty(), "the prompt is empty");
        require(limit > 0 && prompt.size() + limit < llama_n_ctx(context_),
                "the answer must fit the context");
        common_sampler* sampler = target_->sampler(0);
        common_sampler_reset(sampler);
        forget(context_, 0);
        if (drafter_) forget(drafter_->context(), 0);

        llama_tokens committed = prompt;
        const int64_t reading = ggml_time_us();
        for (size_t first = 0, end; first < prompt.size(); first = end) {
            end = std::min<size_t>(prompt.size(), first + llama_n_batch(context_));
            evaluate({prompt.begin() + first, prompt.begin() + end}, first, false);
        }
        Output out{{common_sampler_sample(sampler, context_, -1)}};
        common_sampler_accept(sampler, out.tokens[0], true);
        if (speculation_) {
            common_speculative_begin(speculation_.get(), 0, committed);
            if (drafter_) llama_synchronize(drafter_->context());
        }

        const llama_vocab* vocab = llama_model_get_vocab(target_->model());
        const auto done = [&] {
            return int(out.tokens.size()) == limit || llama_vocab_is_eog(vocab, out.tokens.back());
        };
        const int64_t start = ggml_time_us();
        out.prompt_seconds = (start - reading) / 1e6;
        for (; !done(); out.rounds++) {
            const llama_tokens draft = propose(committed, out.tokens.back());
            if (prints_drafts) out.drafts += (out.rounds ? ", " : "") + string_from(draft);
            llama_tokens block{out.tokens.back()};
            block.insert(block.end(), draft.begin(), draft.end());
            const int64_t passing = ggml_time_us();
            evaluate(block, committed.size(), true);
            if (pass_rows) {
                llama_synchronize(context_);
                out.decode_seconds += (ggml_time_us() - passing) / 1e6;
            }

            const llama_tokens picks = common_sampler_sample_and_accept_n(sampler, context_, draft);
            committed.insert(committed.end(), block.begin(), block.begin() + picks.size());
            for (size_t i = 0; i < picks.size() && !done(); i++) out.tokens.push_back(picks[i]);
            if (speculation_ && (drafter_ || !draft.empty()))
                common_speculative_accept(speculation_.get(), 0, picks.size() - 1);
            if (speculation_ || pass_rows) forget(context_, committed.size());
            if (drafter_) forget(drafter_->context(), committed.size());
        }
        if (!pass_rows) out.decode_seconds = (ggml_time_us() - start) / 1e6;
        return out;
    }

private:
    static void forget(llama_context* context, llama_pos from) {
        require(llama_memory_seq_rm(llama_get_memory(context), 0, from, -1), "this model cannot roll back");
    }

    llama_tokens propose(const llama_tokens& committed, llama_token anchor) {
        llama_tokens draft(std::max(0, pass_rows - 1));
        if (!speculation_) return draft;
        const llama_pos position = committed.size();
        common_speculative_get_draft_params(speculation_.get(), 0) = {true,   -1,         position,
                                                                      anchor, &committed, &draft};
        common_speculative_draft(speculation_.get());
        if (drafter_) forget(drafter_->context(), position);
        return draft;
    }

    void evaluate(const llama_tokens& tokens, llama_pos position, bool all_logits) {
        batch_.clear();
        for (size_t i = 0; i < tokens.size(); i++) {
            batch_.add(tokens[i], position + i, 0, all_logits || i + 1 == tokens.size());
        }
        require(!llama_process(context_, LLAMA_PROCESS_TYPE_DECODE, batch_.get()), "the target failed");
        require(!speculation_ || common_speculative_process(speculation_.get(), batch_),
                "the drafter failed");
    }

    common_params& params_;
    common_init_result_ptr target_;
    llama_context* context_;
    common_batch batch_;
    common_speculative_init_result_ptr drafter_;
    common_speculative_ptr speculation_;
};

}  // namespace

int main(int argc, char** argv) try {
    common_log_set_verbosity_thold(LOG_LEVEL_ERROR);
    llama_log_set(common_log_default_callback, nullptr);
    common_params params = parse(argc, argv);
    llama_backend_init();
    Peer peer(params);

    for (std::string line; std::getline(std::cin, line);) {
        if (line.empty()) {
            peer.start_lookup();
            continue;
        }
        std::istringstream numbers(line);
        int limit = 0;
        numbers >> limit;
        const Output out = peer.generate({std::istream_iterator<llama_token>(numbers), {}}, limit);
        std::cout << R"({"rounds": )" << out.rounds << R"(, "decode_seconds": )" << out.decode_seconds
                  << R"(, "prompt_seconds": )" << out.prompt_seconds << R"(, "tokens": )"
                  << string_from(out.tokens) << (prints_drafts ? R"(, "drafts": [)" + out.drafts + "]}" : "}")
                  << std::endl;
    }
} catch (const std::exception& error) {
    std::cerr << "llama-peer: " << error.what() << "\n";
    return 1;
}
