// The queue, the lanes and their prompts.
#include <algorithm>
#include <deque>

#include "core/checks.h"
#include "core/watched_files.h"
#include "decode/prompt_cache.h"
#include "decode/round.h"
#include "decode/stopwatch.h"
#include "pydflash/models.h"

namespace pydflash {

class Generator::Engine {
public:
    Engine(const std::string& path, const DraftOptions& draft, const TargetOptions& options,
           const std::string& stock_reason)
        : model(path, options, /*trial=*/false, stock_reason, role_of(path, draft.path)),
          sources_(model, draft, options),
          target_(model, options, sources_.features()),
          jobs_(options.n_parallel),
          cache_(target_, sources_, options),
          rounds_(model, target_, sources_, jobs_) {
        const Device& device = model.output_device();
        info = {device.name,     device.description, model.vocab_size(),
                target_.n_ctx(), options.n_parallel, options.max_tree_budget};
        info.n_gpu_layers = options.n_gpu_layers, info.override_tensor = options.override_tensor;
        info.n_ctx_train = model.stretched_context();
        sources_.start(target_, info);
        describe_pass();
    }

    uint64_t submit(const Request& request) {
        waiting.push_back(std::make_unique<Job>(++last_id_, request, model, info, target_.max_rows()));
        return last_id_;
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

    std::vector<Event> step() {
        while (!waiting.empty() && running() < std::ssize(jobs_)) admit();
        prefill(target_.prefill_budget(!ready_lanes().empty()));
        if (const std::vector<int> ready = ready_lanes(); !ready.empty())
            guarded(ready, [&] { rounds_.run(ready); });
        shift_contexts();

        std::vector<Event> events;
        for (std::unique_ptr<Job>& job : jobs_) {
            if (!job) continue;
            const bool finished = job->finished();
            if (std::optional<Event> event = job->take_event()) events.push_back(std::move(*event));
            if (finished) job.reset();
        }
        for (int slot = 0; slot < std::ssize(jobs_); slot++) {
            if (!jobs_[slot]) sources_.release(slot);
        }
        return events;
    }

    std::unique_ptr<WatchedFiles> files;
    TargetModel model;
    GeneratorInfo info;
    std::deque<std::unique_ptr<Job>> waiting;

private:
    void describe_pass() {
        info.inexact_reason = target_.stock_reason();
        info.exact = info.inexact_reason.empty();
        info.kernels = info.exact ? model.executor()->name() : "ggml";
        info.recurrent_bytes = target_.recurrent_bytes();
        const bool stock_recurrent = !info.exact && model.recurrent();
        info.chain_refusal = info.draft_sources.empty() ? "there is no drafter"
                             : stock_recurrent && !model.rolls_back()
                                 ? "llama.cpp cannot roll this target's recurrent layers back"
                             : !info.draft_max && !info.lookup_max ? "n_batch or n_ubatch is too small"
                                                                   : "";
        info.tree_refusal =
            !info.chain_refusal.empty() ? info.chain_refusal
            : stock_recurrent
                ? "the target's recurrent layers run on ggml's kernels, since " + info.inexact_reason
            : target_.verifier().max_leaves() < 2
                ? "llama.cpp's cache has no room for branches with this target and n_parallel"
            : info.max_tree_budget == 0 ? "max_tree_budget is 0"
                                        : "";
    }

    // If `work` fails, so do the jobs on these lanes, and their caches start again from nothing.
    template <class Work>
    void guarded(const std::vector<int>& lanes, Work work) {
        try {
            work();
        } catch (const std::exception&) {
            for (int lane : lanes) {
                jobs_[lane]->fail(std::current_exception());
                cache_.clear(lane);
            }
        }
    }

    void admit() {
        std::vector<int> free;
        for (int lane = 0; lane < std::ssize(jobs_); lane++) {
            if (!jobs_[lane]) free.push_back(lane);
        }
        const Job& job = *waiting.front();
        const int lane = cache_.choose_lane(free, job.request);
        jobs_[lane] = std::move(waiting.front());
        waiting.pop_front();
        if (job.finished()) return;
        guarded({lane}, [&] {
            const Stopwatch rewinding;
            jobs_[lane]->stats.cached_tokens = cache_.prepare(lane, job.request);
            jobs_[lane]->stats.prompt_seconds = rewinding.seconds();
        });
    }

    // What is left after a shift is read like a new prompt, so any target and drafter can shift.
    void shift_contexts() {
        for (int lane = 0; lane < std::ssize(jobs_); lane++) {
            if (jobs_[lane] && jobs_[lane]->shift_context())
                guarded({lane}, [&] { cache_.rewind_for(lane, jobs_[lane]->tokens); });
        }
    }

    // How many tokens lie between the lane's cache and its anchor; none if it has no live job.
    std::optional<int> unread(int lane) const {
        if (!jobs_[lane] || jobs_[lane]->finished()) return {};
        return jobs_[lane]->tokens.size() - 1 - target_.tokens(lane).size();
    }

    std::vector<int> ready_lanes() const {
        std::vector<int> lanes;
        for (int lane = 0; lane < std::ssize(jobs_); lane++) {
            if (unread(lane) == 0) lanes.push_back(lane);
        }
        return lanes;
    }

    // Prompts with little left go first, so that a long one holds nobody up.
    void prefill(int budget) {
        std::vector<int> lanes;
        for (int lane = 0; lane < std::ssize(jobs_); lane++) {
            if (unread(lane) > 0) lanes.push_back(lane);
        }
        std::ranges::sort(lanes, {}, [&](int lane) { return unread(lane); });
        for (int lane : lanes) {
            const Stopwatch reading;
            guarded({lane}, [&] {
                while (budget > 0 && unread(lane) > 0) budget -= prefill_piece(lane, budget);
            });
            jobs_[lane]->stats.prompt_seconds += reading.seconds();
        }
    }

    int prefill_piece(int lane, int limit) {
        const int rows = target_.prefill(lane, jobs_[lane]->tokens, limit, [&](const FeatureRows& features) {
            sources_.observe(lane, features);
        });
        const Job& job = *jobs_[lane];
        sources_.advance(lane, std::span(job.tokens).first(target_.tokens(lane).size() + 1),
                         job.budget() > 0);
        if (unread(lane) == 0) sources_.end_prompt(lane);
        return rows;
    }

    Sources sources_;
    TargetContext target_;
    std::vector<std::unique_ptr<Job>> jobs_;
    PromptCache cache_;
    Rounds rounds_;
    uint64_t last_id_ = 0;
};

Generator::Generator(const std::string& target, const DraftOptions& asked, const TargetOptions& given) {
    auto files = std::make_unique<WatchedFiles>(std::vector{target, asked.path});
    DraftOptions draft = asked;
    std::string mtp_refusal;
    files->read([&] {
        mtp_refusal = choose_own_mtp(target, draft, given);
        const TargetOptions options = fitted(target, draft, given);
        engine_ = std::make_unique<Engine>(target, draft, options, "");
        // Only tracing shows that our kernels lack an op. ggml's want the CPU's weights repacked, so load
        // again.
        const std::string reason = engine_->info.inexact_reason;
        if (!engine_->model.on_cpu() || reason == engine_->model.stock_reason()) return;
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

int Generator::running() const {
    return engine_->running();
}

int Generator::waiting() const {
    return engine_->waiting.size();
}

std::vector<Event> Generator::step() {
    std::vector<Event> events;
    engine_->files->read([&] { events = engine_->step(); });
    return events;
}

}  // namespace pydflash
