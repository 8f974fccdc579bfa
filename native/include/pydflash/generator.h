// Lossless generation: a drafter guesses, and llama.cpp's model checks the guesses in one pass.
#pragma once

#include <exception>
#include <functional>

#include "pydflash/device.h"
#include "pydflash/tree.h"

namespace pydflash {

constexpr int kMaxLanes = 128;
constexpr int kMaxTreeBudget = 255;
constexpr int kMaxLogprobs = 100;

// How the target runs. The cache's types, if unset, are float32 for an F32 target on the CPU, and else
// float16.
struct TargetOptions {
    std::string device = "auto";  // or several GPUs, with commas between them
    int n_ctx = 4096;  // for each lane; 0: the model's own, which also caps it if positions are learned
    int n_parallel = 1;
    int max_tree_budget = 64;
    int n_threads = 0;  // 0: one for each core
    int n_batch = 2048;
    int n_ubatch = 512;
    int n_gpu_layers = -1;  // all
    std::optional<bool> flash_attn;
    std::optional<ggml_type> cache_type_k, cache_type_v;
    std::string split_mode = "layer";
    std::vector<float> tensor_split;
    std::optional<int> max_draft;  // bounds the copies of a recurrent state that llama.cpp's own pass keeps
};

// Given all tokens so far, returns a tree whose anchor is the last of them, with up to `budget` more nodes.
using DraftFunction = std::function<Tree(std::span<const int32_t> tokens, int budget)>;

// With no path, function or lookup, the target decodes plainly.
struct DraftOptions {
    std::string path;
    DraftFunction function;
    bool screen = false;
    std::optional<bool> sample_from_anchor;  // overrides the file's block layout
    bool lookup = false;  // drafts from the text itself, alone or in one tree with the drafter's guesses
};

struct SamplingOptions {
    float temperature = 0.8f;
    int top_k = 40;
    float top_p = 0.95f;
    float min_p = 0.05f;
    float repeat_penalty = 1;
    int repeat_last_n = 64;  // -1: the whole context
    float presence_penalty = 0;
    float frequency_penalty = 0;
    uint64_t seed = 0;
    std::string grammar;  // GBNF
    std::map<int32_t, float> logit_bias;
    bool ignore_eos = false;
    std::optional<int> logprobs;  // how many alternatives to give beside each token's own
};

enum class Speculation { kAuto, kChain, kTree, kOff };

struct Request : SamplingOptions {
    std::vector<int32_t> prompt;
    int max_tokens = -1;  // -1: until the context is full
    std::vector<std::string> stop;
    Speculation speculation = Speculation::kAuto;
    std::optional<int> draft_max;  // the depth of a draft; unset: the drafter's whole block
    float draft_p_min = 0;
    std::optional<int> tree_budget;  // unset: 31 for a tree, and the generator's limit for auto
    bool cache_prompt = true;
    std::optional<int> lookup_max;  // how deep the lookup drafts; unset: draft_max if that is set
    std::string cache_salt;  // the prompt cache and the lookup's memory serve only requests with the same one
};

// A token that two sources proposed counts for both.
struct SourceStats {
    std::string name;
    int drafted_tokens = 0, accepted_tokens = 0;
};

struct Stats {
    int prompt_tokens = 0, cached_tokens = 0, tokens = 0;
    int rounds = 0, drafted_tokens = 0, accepted_tokens = 0;
    double prompt_seconds = 0, decode_seconds = 0;
    double draft_seconds = 0, verify_seconds = 0;  // parts of decode_seconds
    std::vector<SourceStats> sources;
};

// Of the target's own distribution, before temperature and filters.
struct Logprobs {
    float logprob = 0;
    std::vector<std::pair<int32_t, float>> top;
};

// What one step brought a request.
struct Event {
    uint64_t request = 0;
    std::vector<int32_t> tokens;
    std::string text;  // bytes; what may be the start of a stop string is held back
    std::vector<Logprobs> logprobs;
    Tree draft;                 // that was verified
    int accepted = 0;           // how many of the tokens the draft held
    std::string finish_reason;  // "stop" or "length" in a request's last event
    std::string stop;           // the stop string that ended it
    std::string warning;
    std::exception_ptr error;  // ends this request, and no other
    Stats stats;
};

struct GeneratorInfo {
    std::string device, device_description;
    int vocab_size = 0, n_ctx = 0, n_parallel = 0, max_tree_budget = 0;
    std::string draft_kind;  // "dflash", "dflash2", "dspark", "arctic" or "function"; empty: no drafter
    std::string draft_path;  // "fused" or "ggml"
    int draft_max = 0;
    bool sample_from_anchor = false;
    size_t draft_weight_bytes = 0, draft_cache_bytes = 0, screen_bytes = 0;
    std::string chain_refusal, tree_refusal;  // why the target cannot verify such drafts; empty: it can

    std::string kernels;         // of the target's pass: "cuda", an instruction set, or "ggml"
    std::string draft_kernels;   // likewise of the drafter's layers; empty: it has none
    bool exact = false;          // whether a token's logits are the same bits in every pass
    std::string inexact_reason;  // why not
    size_t recurrent_bytes = 0;  // all lanes' recurrent states, and what is kept to update them

    std::vector<std::string> draft_sources;  // the drafters' kinds, and then "lookup"
    int lookup_max = 0;                      // the deepest that it can draft
};

// The target's tokenizer. Threads may share it.
class Tokenizer {
public:
    virtual ~Tokenizer() = default;
    virtual std::vector<int32_t> tokenize(std::string_view text, bool add_special,
                                          bool parse_special) const = 0;
    virtual std::string detokenize(std::span<const int32_t> tokens, bool special) const = 0;
    virtual std::string piece(int32_t token, bool special) const = 0;
    virtual std::vector<int32_t> special_tokens() const = 0;
    virtual int32_t bos() const = 0;  // -1: none
    virtual int32_t eos() const = 0;
    virtual bool adds_bos() const = 0;
    virtual std::string chat_template() const = 0;  // empty: none
};

// Requests wait in order for a lane, and those that have one advance together. One thread may use it at a
// time.
class Generator {
public:
    explicit Generator(const std::string& target, const DraftOptions& draft = {},
                       const TargetOptions& options = {});
    ~Generator();

    const GeneratorInfo& info() const;
    const Tokenizer& tokenizer() const;

    // Checks a request, queues it, and gives the number that its events will carry.
    uint64_t submit(const Request& request);
    void cancel(uint64_t request);

    int running() const;
    int waiting() const;

    // Reads a piece of the new prompts, and runs one round for the other requests.
    std::vector<Event> step();

    // The seconds that the target's pass has taken, by its rows. With those of an earlier run, `auto` need
    // not try each width again.
    std::map<int, double> pass_costs() const;
    void restore_pass_costs(const std::map<int, double>& seconds);

private:
    class Engine;
    std::unique_ptr<Engine> engine_;
};

std::string json_schema_grammar(const std::string& schema);

}  // namespace pydflash
