#include "engine/prompt_reader.h"

#include <algorithm>
#include <utility>

namespace pydflash {
namespace {

// New requests, hang-ups and signals are seen only between steps. A GPU has two chunks under way.
constexpr double kHostStepSeconds = 0.5, kGpuStepSeconds = 0.35;

// While other slots decode, prompts get this many times the time of their round. A GPU's rounds are so short
// that it can give more than that unnoticed.
constexpr double kRiderShare = 2, kLeastGpuRiderSeconds = 0.05;

// In units of rows: a pass before any has been timed, and the narrowest that is not much slower for each row.
constexpr int kFirstUnits = 4, kLeastUnits = 2;

// A new request waits for the end of a pass over recurrent layers. On the CPU, so many rows of a dense model
// are within 2% of the widest pass's speed, and 16 take 15% longer.
constexpr int kLeastRecurrentRows = 64;

// A row's attention takes about as long as its matmuls at this position, or at a later one.
constexpr double kAttentionDepth = 4096;

// Even where a pass has a high fixed cost, a prefix of so many tokens is worth storing only once.
constexpr int kMostRowsReadTwice = 256;

// So few tokens of a prompt are not worth a pass of their own.
constexpr int kLongestRunUp = 15;

// Weights that stay on the host are copied to the GPU for each pass, however narrow that is. ggml does so for
// each micro-batch.
int unit_of_rows(const TargetModel& model, const TargetContext& target) {
    if (model.on_cpu()) return 8;
    if (model.host_weights()) return std::max(1, target.verifier().prompt_rows() / kLeastUnits);
    return model.wholly_on_gpus() ? 128 : std::max(1, target.n_ubatch() / kLeastUnits);
}

}  // namespace

PromptReader::PromptReader(const TargetModel& model, TargetContext& target, Sources& sources,
                           const ImageEncoder& images, const std::vector<std::unique_ptr<Job>>& jobs)
    : model_(model),
      target_(target),
      sources_(sources),
      images_(images),
      jobs_(jobs),
      observe_([&sources](int slot, const FeatureRows& features) { sources.observe(slot, features); }),
      pauses_(model.on_cpu() && target.verifier().mixes_prompts()),
      unit_(unit_of_rows(model, target)) {
    clear_stops();
}

int PromptReader::most_rows_a_step() const {
    return target_.verifier().prompt_rows() + target_.llama_context().bidirectional_rows +
           target_.max_rows() + kLongestRunUp;
}

int PromptReader::rows_worth_a_pass() const {
    return std::clamp(kLeastUnits * unit_, kLeastRecurrentRows, kMostRowsReadTwice);
}

int PromptReader::unread(int slot) const {
    return jobs_[slot]->tokens.size() - 1 - target_.tokens(slot).size();
}

// Only a round without a draft can have a run-up, since the drafters have not seen those tokens.
bool PromptReader::ready(int slot) const {
    const Job& job = *jobs_[slot];
    if (stops_[slot] != INT32_MAX) return false;
    const bool may_run_up = target_.verifier().mixes_prompts() && !target_.checkpoint_due(slot) &&
                            !job.started() && job.request.max_tokens != 0 &&
                            std::ssize(target_.tokens(slot)) >= job.images.end();
    return unread(slot) <= (may_run_up ? std::min(kLongestRunUp, target_.max_rows() - 1) : 0);
}

std::vector<int> PromptReader::reading_slots() const {
    std::vector<int> slots;
    for (int slot = 0; slot < std::ssize(jobs_); slot++) {
        if (jobs_[slot] && jobs_[slot]->runs() && !ready(slot) && !images_.holds_up(slot) &&
            std::ssize(target_.tokens(slot)) < stops_[slot])
            slots.push_back(slot);
    }
    return slots;
}

std::vector<int> PromptReader::ready_slots() const {
    std::vector<int> slots;
    for (int slot = 0; slot < std::ssize(jobs_); slot++) {
        if (jobs_[slot] && jobs_[slot]->runs() && ready(slot)) slots.push_back(slot);
    }
    return slots;
}

std::vector<int32_t> PromptReader::run_up(int slot) const {
    const std::vector<int32_t>& tokens = jobs_[slot]->tokens;
    return {tokens.end() - 1 - unread(slot), tokens.end() - 1};
}

// A row costs more the later it stands, so a measurement is scaled up for deeper slots.
int PromptReader::rows_within(double seconds) const {
    if (row_seconds_ == 0) return kFirstUnits * unit_;
    int depth = measured_depth_;
    for (int slot : reading_slots()) depth = std::max<int>(depth, target_.tokens(slot).size());
    const double growth = (kAttentionDepth + depth) / (kAttentionDepth + measured_depth_);
    return std::min<double>(seconds / (row_seconds_ * growth), target_.verifier().prompt_rows() + unit_);
}

double PromptReader::rider_seconds(double round_seconds) const {
    const double seconds = kRiderShare * round_seconds;
    return model_.on_cpu() ? std::min(seconds, kHostStepSeconds)
                           : std::clamp(seconds, kLeastGpuRiderSeconds, kGpuStepSeconds);
}

// Prompts with little left go first, so that a long one holds nobody up. An image that must be read at
// once may have more than `rows`, and then has a pass to itself.
std::vector<PromptChunk> PromptReader::chunks_of(int rows, bool riding) const {
    std::vector<int> slots = reading_slots();
    std::ranges::stable_sort(slots, {}, [&](int slot) { return unread(slot); });
    std::vector<PromptChunk> chunks;
    for (int slot : slots) {
        if (rows <= 0) break;
        const int most = std::min<int>(rows, stops_[slot] - target_.tokens(slot).size());
        PromptChunk chunk = target_.next_chunk(slot, jobs_[slot]->tokens, most);
        if (std::ssize(chunk.tokens) > rows && (riding || !chunks.empty())) break;
        rows -= chunk.tokens.size();
        images_.attach(chunks.emplace_back(std::move(chunk)));
    }
    return chunks;
}

int PromptReader::timed_rows(std::optional<double> round_seconds) const {
    const double step_seconds = model_.on_cpu() ? kHostStepSeconds : kGpuStepSeconds;
    const int units = rows_within(round_seconds ? rider_seconds(*round_seconds) : step_seconds) / unit_;
    return std::min(std::max(units, kLeastUnits) * unit_, target_.verifier().prompt_rows());
}

bool PromptReader::is_last(const PromptChunk& chunk) const {
    return unread(chunk.slot) - std::ssize(chunk.tokens) <= kLongestRunUp;
}

std::vector<PromptChunk> PromptReader::plan(std::optional<double> round_seconds) const {
    const int widest = target_.verifier().prompt_rows();
    int rows = timed_rows(round_seconds);
    if (pauses_ && !round_seconds)
        rows = model_.recurrent() ? std::max(rows, std::min(kLeastRecurrentRows, widest)) : widest;
    std::vector<PromptChunk> chunks = chunks_of(rows);
    // On the CPU, filling the pass with a long prompt would only put off a short one's first token.
    if (model_.on_cpu() && chunks.size() > 1 && is_last(chunks.front()) && !is_last(chunks.back()))
        chunks.pop_back();
    return chunks;
}

bool PromptReader::fit_one_pass() const {
    const std::vector<PromptChunk> chunks = chunks_of(timed_rows({}));
    return chunks.size() == reading_slots().size() &&
           std::ranges::all_of(chunks, [&](const PromptChunk& chunk) { return is_last(chunk); });
}

// A recurrent state must have taken a chunk in before the anchor reads it, and a CPU's passes must be able to
// pause.
std::vector<PromptChunk> PromptReader::last_chunks() const {
    const Verifier& verifier = target_.verifier();
    if (!verifier.mixes_prompts() || !verifier.asynchronous() || model_.recurrent()) return {};
    const std::vector<PromptChunk> chunks = chunks_of(timed_rows({}));
    int round_rows = chunks.size();
    for (int slot : ready_slots()) round_rows += 1 + unread(slot);
    const auto reaches_anchor = [&](const PromptChunk& chunk) {
        const Job& job = *jobs_[chunk.slot];
        const int size = chunk.tokens.size();
        return size == unread(chunk.slot) && size < verifier.chunk_rows() &&
               stops_[chunk.slot] == INT32_MAX && !job.started() && job.request.max_tokens != 0 &&
               job.unscored().empty();
    };
    const bool fit = chunks.size() == reading_slots().size() && round_rows <= target_.max_rows() &&
                     round_rows + describe(chunks).rows <= verifier.prompt_rows();
    return fit && std::ranges::all_of(chunks, reaches_anchor) ? chunks : std::vector<PromptChunk>();
}

std::vector<PromptChunk> PromptReader::plan_riders(int rows, double round_seconds) const {
    if (!target_.verifier().mixes_prompts()) return {};
    const int widest = target_.verifier().prompt_rows(), room = widest - rows;
    const int wanted =
        std::max(unit_, (rows + rows_within(rider_seconds(round_seconds))) / unit_ * unit_ - rows);
    return 2 * room < std::min(wanted, widest) ? std::vector<PromptChunk>()
                                               : chunks_of(std::min(wanted, room), /*riding=*/true);
}

PromptReader::Reading PromptReader::describe(std::span<const PromptChunk> chunks) const {
    Reading reading;
    for (const PromptChunk& chunk : chunks) {
        reading.rows += chunk.tokens.size();
        reading.depth = std::max<int>(reading.depth, chunk.length + chunk.tokens.size());
        reading.jobs.push_back(jobs_[chunk.slot]->id);
    }
    return reading;
}

void PromptReader::advance_drafters(std::span<const PromptChunk> chunks) {
    for (const PromptChunk& chunk : chunks) {
        const Job& job = *jobs_[chunk.slot];
        const size_t length = target_.tokens(chunk.slot).size();
        sources_.advance(chunk.slot, std::span(job.tokens).first(length + 1), job.budget() > 0);
    }
}

void PromptReader::begin_pausable(std::span<const PromptChunk> chunks) {
    Paused pass{describe(chunks)};
    for (const PromptChunk& chunk : chunks) {
        const Job& job = *jobs_[chunk.slot];
        const std::span<const int32_t> text = pass.texts.emplace_back(
            job.tokens.begin(), job.tokens.begin() + chunk.length + chunk.tokens.size() + 1);
        pass.chunks.push_back(
            {chunk.slot, chunk.length, text.subspan(chunk.length, chunk.tokens.size()), chunk.embeddings});
        pass.will_draft.push_back(job.budget() > 0);
    }
    target_.verifier().begin_prefill(pass.chunks);
    paused_ = std::move(pass);
}

std::vector<int> PromptReader::paused_slots() const {
    std::vector<int> slots;
    for (size_t i = 0; paused_ && i < paused_->chunks.size(); i++) slots.push_back(paused_->chunks[i].slot);
    return slots;
}

void PromptReader::resume() {
    const Stopwatch stopwatch;
    Paused pass = *std::exchange(paused_, {});
    if (!target_.verifier().resume_prefill([&] { return stopwatch.seconds() >= kHostStepSeconds; })) {
        pass.seconds += stopwatch.seconds();
        paused_ = std::move(pass);
        return;
    }
    target_.commit_chunks(pass.chunks, observe_);
    for (size_t i = 0; i < pass.chunks.size(); i++)
        sources_.advance(pass.chunks[i].slot, pass.texts[i], pass.will_draft[i]);
    record(pass.reading, pass.seconds + stopwatch.seconds());
}

void PromptReader::drop_paused() {
    if (!paused_ || model_.recurrent()) return;
    for (const PromptChunk& chunk : paused_->chunks) target_.verifier().rewind(chunk.slot, chunk.length);
    paused_.reset();
}

void PromptReader::read(std::span<const PromptChunk> chunks, bool round_waits) {
    if (pauses_ && !round_waits) {
        begin_pausable(chunks);
        return resume();
    }
    Reading reading = describe(chunks);
    const auto work = [&] {
        target_.prefill(chunks, observe_);
        advance_drafters(chunks);
    };
    const Stopwatch stopwatch;
    if (target_.fallback_reason().empty()) {
        reading.seconds = model_.executor()->timed(work);
    } else {
        work();
    }
    if (!reading.seconds) return record(reading, stopwatch.seconds());
    finish();
    running_ = std::move(reading);
}

void PromptReader::finish() {
    if (const std::optional<Reading> reading = std::exchange(running_, {}))
        record(*reading, reading->seconds());
}

// The wait keeps the drafters' work on these chunks out of the next round's timings.
void PromptReader::commit_riders(std::span<const PromptChunk> chunks, std::span<const SlotDraft> drafts,
                                 const Stopwatch& since) {
    Reading reading = describe(chunks);
    for (const SlotDraft& draft : drafts) {
        reading.rows += draft.width;
        std::erase(reading.jobs, jobs_[draft.slot]->id);  // The round's time is added to its statistics.
    }
    target_.commit_chunks(chunks, observe_);
    advance_drafters(chunks);
    model_.executor()->wait();
    record(reading, since.seconds());
}

void PromptReader::record(const Reading& reading, double seconds) {
    for (const std::unique_ptr<Job>& job : jobs_) {
        if (job && std::ranges::count(reading.jobs, job->id)) job->stats.prompt_seconds += seconds;
    }
    // In a narrow pass, reading the weights takes most of the time. It can only show that rows are cheaper.
    const double row_seconds = std::max(seconds, 1e-9) / reading.rows;
    if (reading.rows < kLeastUnits * unit_ && row_seconds >= row_seconds_) return;
    row_seconds_ = row_seconds;
    measured_depth_ = reading.depth;
}

}  // namespace pydflash
