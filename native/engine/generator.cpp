// The queue, the slots and their prompts.
#include <algorithm>
#include <deque>

#include "core/checks.h"
#include "core/stopwatch.h"
#include "core/watched_files.h"
#include "engine/conversation.h"
#include "engine/round.h"
#include "engine/scheduler.h"
#include "engine/scorer.h"
#include "llama/host_weights.h"
#include "pydflash/models.h"
#include "sampling/grammar/grammar_cache.h"

namespace pydflash {

namespace {

// After so long, a step begins no more tiles of images. One tile can take much longer on a CPU.
constexpr double kEncodingSeconds = 0.1;

}  // namespace

class Generator::Engine {
public:
    Engine(const std::string& path, const DraftOptions& draft, const TargetOptions& options,
           const std::string& fallback_reason)
        : model(path, options, /*dry_run=*/false, fallback_reason, role_of(path, draft.path)),
          sources_(model, draft, options),
          target_(model, options, sources_.features()),
          jobs_(options.n_parallel),
          cache_(target_, sources_, options),
          images_(model, target_, jobs_),
          prompts_(model, target_, sources_, images_, jobs_),
          scheduler_(target_, sources_, cache_, prompts_, jobs_),
          scorer_(target_, sources_, prompts_, jobs_, info),
          rounds_(model, target_, sources_, prompts_, jobs_) {
        const Device& device = model.output_device();
        info = {device.name,     device.description, model.vocab_size(),
                target_.n_ctx(), options.n_parallel, options.max_tree_budget};
        info.n_gpu_layers = options.n_gpu_layers, info.override_tensor = options.override_tensor;
        info.n_ctx_pool = target_.n_ctx_pool();
        info.n_ctx_train = model.stretched_context();
        sources_.start(target_, info);
        describe_pass();
        arithmetic_ = identify_arithmetic(model, target_, options, draft.path, info);
    }

    uint64_t submit(const Request& request) {
        waiting.push_back(request.restore ? make_job(adapted_to(request, model, arithmetic_))
                                          : make_job(request));
        return last_id_;
    }

    int erase(const std::vector<uint64_t>& labels) {
        // A paused pass still writes to the slot of a request that has been cancelled.
        prompts_.drop_paused();
        while (!prompts_.paused_slots().empty()) guarded(prompts_.paused_slots(), [&] { prompts_.resume(); });
        std::vector<uint64_t> ended = labels;
        for (const std::unique_ptr<Job>& job : jobs_) {
            if (job) std::erase(ended, job->request.label);
        }
        return cache_.erase(ended);
    }

    void cancel(uint64_t id) {
        std::erase_if(waiting, [&](const auto& job) { return job->id == id; });
        for (std::unique_ptr<Job>& job : jobs_) {
            if (job && job->id == id) job.reset();
        }
    }

    int running() const {
        return std::ranges::count_if(jobs_, [](const auto& job) { return job != nullptr; });
    }

    std::vector<PromptProgress> progress() const {
        std::vector<PromptProgress> all;
        for (int slot = 0; slot < std::ssize(jobs_); slot++) {
            const Job* job = jobs_[slot].get();
            if (!job || job->started()) continue;
            const int read = scheduler_.holds_own_text(slot) ? target_.tokens(slot).size() : 0;
            all.push_back({job->id, job->stats.prompt_tokens, job->stats.cached_tokens,
                           std::max(read, job->stats.cached_tokens), job->stats.prompt_seconds});
        }
        return all;
    }

    CacheUsage cache_usage() const { return scheduler_.usage(); }

    std::vector<Event> step() {
        if (!waiting.empty() && running() < std::ssize(jobs_)) prompts_.drop_paused();
        if (const std::vector<int> paused = prompts_.paused_slots(); paused.empty()) {
            while (!waiting.empty() && running() < std::ssize(jobs_)) admit();
            scheduler_.schedule();
            encode_images();
            score_prompts();
            read_and_decode();
        } else {
            guarded(paused, [&] { prompts_.resume(); });
        }
        shift_contexts();

        std::vector<Event> events;
        for (int slot = 0; slot < std::ssize(jobs_); slot++) {
            std::unique_ptr<Job>& job = jobs_[slot];
            if (!job) continue;
            const bool finished = job->finished();
            if (std::optional<Event> event = job->take_event()) {
                if (event->error) cache_.clear(slot);  // which may hold a NaN
                events.push_back(std::move(*event));
            }
            if (finished) job.reset();
        }
        for (int slot = 0; slot < std::ssize(jobs_); slot++) {
            if (jobs_[slot]) continue;
            sources_.release(slot);
            cache_.release(slot);
        }
        images_.release();
        return events;
    }

    std::unique_ptr<WatchedFiles> files;
    TargetModel model;
    GeneratorInfo info;
    std::deque<std::unique_ptr<Job>> waiting;

private:
    std::unique_ptr<Job> make_job(const Request& request) {
        return std::make_unique<Job>(++last_id_, request, model, grammars_, info, target_.max_rows());
    }

    void describe_pass() {
        info.inexact_reason = target_.fallback_reason();
        info.exact = info.inexact_reason.empty();
        info.kernels = info.exact ? model.executor()->name() : "ggml";
        info.recurrent_bytes = target_.recurrent_bytes();
        info.host_expert_bytes = target_.offload_bytes().host_experts;
        info.expert_cache_bytes = target_.offload_bytes().expert_cache;
        info.chain_refusal = info.draft_sources.empty()            ? "there is no drafter"
                             : !info.draft_max && !info.lookup_max ? "n_batch or n_ubatch is too small"
                                                                   : "";
        info.tree_refusal = !info.chain_refusal.empty() ? info.chain_refusal
                            : !info.exact ? "the target runs on ggml's kernels, since " + info.inexact_reason
                            : info.max_tree_budget == 0 ? "max_tree_budget is 0"
                                                        : "";
    }

    // If `work` fails, so do the jobs in these slots. The step's end empties their caches.
    template <class Work>
    void guarded(const std::vector<int>& slots, Work work) {
        try {
            work();
        } catch (const NanInSharedCache&) {
            scheduler_.isolate_jobs();
        } catch (const std::exception&) {
            for (int slot : slots) {
                if (jobs_[slot]) {
                    jobs_[slot]->fail(std::current_exception());
                } else {
                    cache_.clear(slot);  // its job was cancelled while a pass was paused
                }
            }
        }
    }

    void admit() {
        std::vector<int> free;
        for (int slot = 0; slot < std::ssize(jobs_); slot++) {
            if (!jobs_[slot]) free.push_back(slot);
        }
        const int slot = cache_.choose_slot(free, *waiting.front());
        jobs_[slot] = std::move(waiting.front());
        waiting.pop_front();
        scheduler_.seat(slot);
    }

    void encode_images() {
        const Stopwatch stopwatch;
        for (std::optional<int> slot; stopwatch.seconds() < kEncodingSeconds && (slot = images_.next_slot());)
            guarded({*slot}, [&] { images_.advance(*slot); });
    }

    // What is left after a shift is read like a new prompt, so any target and drafter can shift.
    void shift_contexts() {
        for (int slot = 0; slot < std::ssize(jobs_); slot++) {
            if (!jobs_[slot] || !jobs_[slot]->shift_context()) continue;
            guarded({slot}, [&] { cache_.rewind_for(slot, *jobs_[slot]); });
            scheduler_.send_to_back(slot);
        }
    }

    // The slots that can have a round: their prompts have been read, and scored if they asked for that.
    std::vector<int> ready_slots() const {
        std::vector<int> slots = prompts_.ready_slots();
        std::erase_if(slots, [&](int slot) { return !jobs_[slot]->unscored().empty(); });
        return slots;
    }

    void score_prompts() {
        std::vector<int> slots = prompts_.ready_slots();
        const int others = std::erase_if(slots, [&](int slot) { return jobs_[slot]->unscored().empty(); });
        if (slots.empty()) return;
        const std::optional<double> round_seconds =
            others ? std::optional(rounds_.policy.verifying.seconds(others)) : std::nullopt;
        guarded(slots, [&] { scorer_.run(slots, round_seconds); });
    }

    void read_and_decode() {
        end_empty_requests();
        // Short prompts that come together also have their first round together.
        const std::vector<int> ready = ready_slots();
        const bool decoding = std::ranges::any_of(ready, [&](int slot) { return jobs_[slot]->started(); });
        if (ready.empty() || (!decoding && prompts_.fit_one_pass())) {
            // `auto` needs the time of one plain round before it drafts.
            const bool timed = rounds_.policy.verifying.seconds(1) > 0;
            if (std::vector<PromptChunk> chunks = prompts_.last_chunks(); timed && !chunks.empty()) {
                std::vector<int> slots = ready;
                for (const PromptChunk& chunk : chunks) slots.push_back(chunk.slot);
                return run_round(slots, /*riders=*/false, std::move(chunks));
            }
            read_prompts({});
            if (!prompts_.paused_slots().empty()) return;
            end_empty_requests();
            run_round(ready_slots(), /*riders=*/false);
        } else {
            run_round(ready, /*riders=*/true);
            if (rounds_.riders().empty()) read_prompts(rounds_.policy.verifying.seconds(ready.size()));
            end_empty_requests();
        }
    }

    void read_prompts(std::optional<double> round_seconds) {
        const std::vector<PromptChunk> chunks = prompts_.plan(round_seconds);
        std::vector<int> slots;
        for (const PromptChunk& chunk : chunks) slots.push_back(chunk.slot);
        if (!chunks.empty()) guarded(slots, [&] { prompts_.read(chunks, round_seconds.has_value()); });
    }

    // A request for no tokens only fills the cache.
    void end_empty_requests() {
        for (int slot : ready_slots()) {
            if (jobs_[slot]->request.max_tokens != 0) continue;
            guarded({slot}, [&] {
                prompts_.finish();
                Job& job = *jobs_[slot];
                if (!job.moves_conversation() || job.stats.cached_tokens + 1 < job.stats.prompt_tokens)
                    sources_.end_prompt(slot);
                job.end_unstarted(job.request.save_conversation
                                      ? conversation_of(job, model, arithmetic_, cache_.store(slot))
                                      : nullptr);
            });
        }
    }

    void run_round(const std::vector<int>& slots, bool riders, std::vector<PromptChunk> last_chunks = {}) {
        if (slots.empty()) return;
        std::vector<int> first = slots;
        std::erase_if(first, [&](int slot) { return jobs_[slot]->started(); });
        guarded(slots, [&] {
            prompts_.finish();  // so that the round's timings are its own
            try {
                rounds_.run(slots, riders, std::move(last_chunks));
            } catch (const std::exception&) {
                for (const PromptChunk& chunk : rounds_.riders())
                    jobs_[chunk.slot]->fail(std::current_exception());
                throw;
            }
            for (int slot : first) sources_.end_prompt(slot);
        });
    }

    GrammarCache grammars_{model};
    Sources sources_;
    TargetContext target_;
    std::vector<std::unique_ptr<Job>> jobs_;
    PromptCache cache_;
    ImageEncoder images_;
    PromptReader prompts_;
    Scheduler scheduler_;
    Scorer scorer_;
    Rounds rounds_;
    uint64_t last_id_ = 0;
    uint64_t arithmetic_ = 0;  // see Conversation::Content
};

Generator::Generator(const std::string& target, const DraftOptions& asked, const TargetOptions& given) {
    auto files = std::make_unique<WatchedFiles>(std::vector{target, asked.path});
    DraftOptions draft = asked;
    std::string mtp_refusal;
    files->read([&] {
        mtp_refusal = choose_own_mtp(target, draft, given);
        const TargetOptions options = fitted(target, draft, given);
        const bool offloads = placed_for_our_kernels(target, options).has_value();
        std::string reason =
            offloads ? dry_run(target, draft.path, options, draft.screen).inexact_reason : "";
        try {
            engine_ = std::make_unique<Engine>(target, draft, options, reason);
            // Only importing the graph shows that our kernels lack an op. ggml's want the weights in host
            // memory repacked, so load again.
            const bool on_host = engine_->model.on_cpu() || engine_->model.host_weights();
            if (!on_host || engine_->info.inexact_reason == engine_->model.fallback_reason()) return;
            reason = engine_->info.inexact_reason;
        } catch (const OutOfMemory& error) {
            // ggml's pass pins nothing, and keeps the caches of the CPU's layers in host memory.
            if (!offloads || !reason.empty()) throw;
            reason =
                concat("pydflash's kernels need more memory for its weights in host memory: ", error.what());
        }
        engine_.reset();
        engine_ = std::make_unique<Engine>(target, draft, options, reason);
    });
    engine_->files = std::move(files);
    engine_->info.mtp_refusal = mtp_refusal;
}

Generator::~Generator() = default;

const GeneratorInfo& Generator::info() const {
    return engine_->info;
}

const Tokenizer& Generator::tokenizer() const {
    return engine_->model;
}

uint64_t Generator::submit(const Request& request) {
    return engine_->submit(request);
}

void Generator::cancel(uint64_t request) {
    engine_->cancel(request);
}

int Generator::erase(const std::vector<uint64_t>& labels) {
    int tokens = 0;
    engine_->files->read([&] { tokens = engine_->erase(labels); });
    return tokens;
}

int Generator::running() const {
    return engine_->running();
}

int Generator::waiting() const {
    return engine_->waiting.size();
}

std::vector<PromptProgress> Generator::progress() const {
    return engine_->progress();
}

CacheUsage Generator::cache_usage() const {
    return engine_->cache_usage();
}

std::vector<Event> Generator::step() {
    std::vector<Event> events;
    engine_->files->read([&] { events = engine_->step(); });
    return events;
}

}  // namespace pydflash
