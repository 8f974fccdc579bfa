// Lossless generation: a drafter guesses, and llama.cpp's model checks the guesses in one pass.
#pragma once

#include <exception>
#include <functional>
#include <memory>

#include "pydflash/device.h"
#include "pydflash/tree.h"

namespace pydflash {

constexpr int kMaxSlots = 256;
constexpr int kMaxTreeBudget = 255;
constexpr int kMaxLogprobs = 100;
constexpr int kMaxImages = 256;  // in a prompt

// In a prompt, this stands for each row of an image's embeddings.
constexpr int32_t kImageToken = -1;

// What is unset is the model's own.
struct RopeOptions {
    std::optional<std::string> rope_scaling;  // "none", "linear" or "yarn"
    std::optional<float> rope_freq_base, rope_freq_scale;
    std::optional<float> yarn_ext_factor, yarn_attn_factor, yarn_beta_fast, yarn_beta_slow;
    std::optional<int> yarn_orig_ctx;
};

// How the target runs. The cache's types, if unset, are float32 for an F32 target on the CPU, and else
// float16.
struct TargetOptions {
    std::string device = "auto";  // or several GPUs, with commas between them
    int n_ctx =
        4096;  // the tokens in the pool that all slots share; 0: n_ctx_per_slot for each, or the model's own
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

    int main_gpu = 0;  // which of the GPUs takes the whole target if split_mode is "none"
    std::vector<std::pair<std::string, std::string>> override_tensor;  // a pattern of names, and their device
    std::string load_mode = "auto";
    bool kv_offload = true;
    std::vector<std::pair<std::string, float>> lora;  // adapters' files and scales
    RopeOptions rope;

    // These set n_ctx, and the layers and tensors on each GPU, from the free memory. See fitted().
    bool fit_context = false, fit_layers = false;
    int fit_ctx = 4096;                    // the context is not cut below this
    std::vector<int> fit_target = {1024};  // MiB to leave free on each GPU; the last stands for the rest

    int ctx_checkpoints = 32;        // for each slot of a target that cannot go back to any token
    int checkpoint_min_step = 8192;  // tokens between those in the middle of a prompt
    int cache_ram = 0;               // MiB for conversations that have lost their slot; -1: any

    // Where the result of the check against llama.cpp is remembered. Empty: each load checks again.
    std::string check_folder;

    std::string mmproj;          // the file of the projector that reads images; empty: there is none
    bool mmproj_offload = true;  // it runs on the target's GPU
    int image_min_tokens = -1,
        image_max_tokens = -1;  // where an image's size decides them; -1: the projector's

    // The most tokens of one request. 0: the whole pool, but only the model's own context unless the pool has
    // more than that for each slot. A model with a table of positions never gets more than that has.
    int n_ctx_per_slot = 0;

    // The GPU's cache of the experts that lie in host memory. -1: the free memory, if that is enough to pay.
    // 0: there is none, and such a model runs on ggml's kernels.
    int moe_cache_mib = -1;
};

// Given all tokens so far, returns a tree whose anchor is the last of them, with up to `budget` more nodes.
using DraftFunction = std::function<Tree(std::span<const int32_t> tokens, int budget)>;

// With no path, function, lookup or MTP layer, the target decodes plainly.
struct DraftOptions {
    std::string path;
    DraftFunction function;
    bool screen = false;
    std::optional<bool> sample_from_anchor;  // overrides the file's block layout
    bool lookup = false;  // drafts from the text itself, alone or in one tree with the drafter's guesses
    bool mtp =
        true;  // with no path or function, an MTP layer in the target's file drafts if it fits in memory
};

// What a chat format asks of a reply. The default asks nothing.
struct Markup {
    std::string lead_in;  // the end of the prompt, which opens the assistant's turn
    std::string grammar;  // GBNF for the lead-in and the reply. A request's own grammar takes its place
    std::vector<int32_t> shown_tokens;  // control tokens that count as text, for the format's parser
    std::string reasoning_start;        // stop strings do not count between this and one of the ends
    std::vector<std::string> reasoning_ends;
    int reasoning_budget = -1;               // in tokens; -1: none
    std::vector<int32_t> reasoning_closing;  // forced when the budget is spent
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
    std::optional<int> logprobs;       // how many alternatives to give beside each token's own
    bool post_sampling_probs = false;  // they are those of the final draw, after all samplers
    Markup markup;

    // They run in this order. "infill" and "adaptive_p" may be named too.
    std::vector<std::string> samplers = {"penalties", "dry",   "top_n_sigma", "top_k",      "typ_p",
                                         "top_p",     "min_p", "xtc",         "temperature"};
    float typical_p = 1;
    float top_n_sigma = -1;
    int min_keep = 0;
    float xtc_probability = 0, xtc_threshold = 0.1f;
    float dynatemp_range = 0, dynatemp_exponent = 1;
    float dry_multiplier = 0, dry_base = 1.75f;
    int dry_allowed_length = 2, dry_penalty_last_n = 64;
    std::vector<std::string> dry_sequence_breakers = {"\n", ":", "\"", "*"};
    int mirostat = 0;  // 1 or 2: it and the temperature take the place of all samplers
    float mirostat_tau = 5, mirostat_eta = 0.1f;
    float adaptive_target = -1, adaptive_decay = 0.9f;
};

enum class Speculation { kAuto, kChain, kTree, kOff };

struct Image {
    int width = 0, height = 0;
    std::string hash;  // The caches take images with the same hash for the same, so use one such as SHA-256.

    // Gives three bytes for each pixel, row by row. It is called during a step, and only if no cache has the
    // image.
    std::function<std::vector<uint8_t>()> rgb;
};

class Conversation;  // see conversation.h

struct Request : SamplingOptions {
    std::vector<int32_t> prompt;
    int max_tokens = -1;  // -1: until the context is full; 0: the prompt is only read into the cache
    std::vector<std::string> stop;
    std::vector<int32_t> stop_token_ids;  // the text ends after one of these
    int n_indent = 0;                     // the text ends before a line that is indented less
    int t_max_predict_ms = 0;             // after so long, it ends with its line; 0 or -1: never
    Speculation speculation = Speculation::kAuto;
    std::optional<int> draft_max;  // the depth of a draft; unset: the drafter's whole block
    float draft_p_min = 0;
    std::optional<int> tree_budget;  // unset: 31 for a tree, and the generator's limit for auto
    bool cache_prompt = true;
    std::optional<int> lookup_max;  // how deep the lookup drafts; unset: draft_max if that is set
    std::string cache_salt;  // the prompt cache and the lookup's memory serve only requests with the same one

    // When the context is full, tokens after the first `n_keep` are dropped, and the rest are read again.
    bool context_shift = false;
    int n_keep = 0;     // besides BOS; -1: the whole prompt
    int n_discard = 0;  // 0: half of the others

    // Asks for the log-probabilities of the prompt's tokens, with so many alternatives each. Only the tokens
    // before `prompt_logprobs_start` can then come from the prompt cache.
    std::optional<int> prompt_logprobs;
    std::optional<int> prompt_logprobs_start;  // unset: 1, since the first token has none

    // The prompt holds the Tokenizer::image_tokens() of each of these, in this order.
    std::vector<Image> images;

    // Asks for the prompt and its caches in the last event. It needs a `max_tokens` of 0.
    bool save_conversation = false;
    std::shared_ptr<const Conversation> restore;  // Conversation::request() sets it

    // A number of the caller's choice, which stays with the request's caches until another goes on from them.
    uint64_t label = 0;
    // Makes it take the slot whose caches have this label, or else the one that has rested longest.
    // Otherwise its prompt chooses a slot.
    std::optional<uint64_t> replaces;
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
    int encoded_images = 0;  // those that no cache had
};

// Of the target's own distribution, before temperature and filters, unless post_sampling_probs is set.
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
    std::vector<Logprobs> prompt_logprobs;             // all that were asked for, in a request's first event
    std::shared_ptr<const Conversation> conversation;  // if the request asked for it
};

// How far a request has come that has a slot, but no token yet.
struct PromptProgress {
    uint64_t request = 0;
    int total = 0, cached = 0;
    int processed = 0;  // with the cached ones
    double seconds = 0;
};

struct GeneratorInfo {
    std::string device, device_description;
    int vocab_size = 0;
    int n_ctx = 0;  // the most tokens of one request
    int n_parallel = 0, max_tree_budget = 0;
    std::string draft_kind;  // "dflash", "dflash2", "dspark", "arctic" or "function"; empty: no drafter
    std::string draft_path;  // "fused" or "ggml"
    int draft_max = 0;
    bool sample_from_anchor = false;
    size_t draft_weight_bytes = 0, draft_cache_bytes = 0, screen_bytes = 0;
    size_t draft_scratch_bytes = 0;           // of the passes of a small model or an MTP layer
    std::string chain_refusal, tree_refusal;  // why the target cannot verify such drafts; empty: it can

    std::string kernels;         // of the target's pass: "cuda", an instruction set, or "ggml"
    std::string draft_kernels;   // likewise of the drafter's layers; empty: it has none
    bool exact = false;          // whether a token's logits are the same bits in every pass
    std::string inexact_reason;  // why not
    size_t recurrent_bytes = 0;  // all slots' recurrent states, and what is kept to update them

    std::vector<std::string> draft_sources;  // the drafters' kinds, and then "lookup"
    int lookup_max = 0;                      // the deepest that it can draft

    // As they were given, or fitted to memory.
    int n_gpu_layers = -1;
    std::vector<std::pair<std::string, std::string>> override_tensor;

    int n_ctx_train = 0;      // the context that the target was trained on, times any stretch by RopeOptions
    std::string mtp_refusal;  // why the MTP layer in the target's file was passed over, if it was
    int n_ctx_pool = 0;       // the most tokens of all requests together

    // The experts that lie in host memory, and their cache on the GPU. Both are 0 on ggml's kernels.
    size_t host_expert_bytes = 0, expert_cache_bytes = 0;
};

// The pool of the KV cache that all slots share.
struct CacheUsage {
    int used_tokens = 0;       // a token that several slots share counts once
    int waiting_requests = 0;  // that have a slot, but no room to go on
    int64_t preemptions = 0;   // how often a request had to give its cache up to an older one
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
    // Empty if there is none. A model may have more templates than its usual one, such as "tool_use".
    virtual std::string chat_template(const char* name = nullptr) const = 0;
    // Those that it has of prefix, suffix, middle, repository and separator.
    virtual std::map<std::string, int32_t> infill_tokens() const = 0;

    virtual bool reads_images() const = 0;
    // An image's place in a prompt, after `index` others: kImageToken for each row, and the tokens around
    // those.
    virtual std::vector<int32_t> image_tokens(int width, int height, int index) const = 0;
};

// Requests wait in order for a slot, and those that have one advance together while the pool has room. One
// thread may use it at a time.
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

    // Drops the caches that ended requests with these labels have left in slots and in host memory. Gives the
    // tokens of the longest.
    int erase(const std::vector<uint64_t>& labels);

    int running() const;
    int waiting() const;
    std::vector<PromptProgress> progress() const;
    CacheUsage cache_usage() const;

    // Reads a chunk of the new prompts, and runs one round for the other requests. A chunk is sized to take
    // well under a second.
    std::vector<Event> step();

private:
    class Engine;
    std::unique_ptr<Engine> engine_;
};

std::string json_schema_grammar(const std::string& schema);

}  // namespace pydflash
