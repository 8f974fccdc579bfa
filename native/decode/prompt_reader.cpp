#include "decode/prompt_reader.h"

#include <algorithm>
#include <utility>

namespace pydflash {
namespace {

// New requests, hang-ups and signals are seen only between steps. A GPU has two chunks under way.
constexpr double kHostStepSeconds = 0.6, kGpuStepSeconds = 0.35;

// While other slots decode, prompts get this many times the time of their round. A GPU's rounds are so short
// that it can give more than that unnoticed.
constexpr double kRiderShare = 2, kLeastGpuRiderSeconds = 0.05;

// In units of rows: a pass before any has been timed, and the narrowest that is not much slower for each row.
constexpr int kFirstUnits = 4, kLeastUnits = 2;

// A row's attention takes about as long as its matmuls at this position, or at a later one.
constexpr double kAttentionDepth = 4096;

// So few tokens of a prompt are not worth a pass of their own.
constexpr int kLongestRunUp = 15;

// Where weights stay on the host, ggml copies them to the GPU for each micro-batch, however narrow that is.
int unit_of_rows(const TargetModel& model, const TargetContext& target) {
    if (model.on_cpu()) return 8;
    return model.wholly_on_gpus() ? 128 : std::max(1, target.n_ubatch() / kLeastUnits);
}

}  // namespace

PromptReader::PromptReader(const TargetModel& model, TargetContext& target, Sources& sources,
                           const std::vector<std::unique_ptr<Job>>& jobs)
    : model_(model),
      target_(target),
      sources_(sources),
      jobs_(jobs),
      observe_([&sources](int slot, const FeatureRows& features) { sources.observe(slot, features); }),
      unit_(unit_of_rows(model, target)) {}

int PromptReader::unread(int slot) const {
    return jobs_[slot]->tokens.size() - 1 - target_.tokens(slot).size();
}

// Only a round without a draft can have a run-up, since the drafters have not seen those tokens.
bool PromptReader::ready(int slot) const {
    const Job& job = *jobs_[slot];
    const bool may_run_up = target_.verifier().mixes_prompts() && !target_.checkpoint_due(slot) &&
                            !job.started() && job.request.max_tokens != 0;
    return unread(slot) <= (may_run_up ? std::min(kLongestRunUp, target_.max_rows() - 1) : 0);
}

std::vector<int> PromptReader::reading_slots() const {
    std::vector<int> slots;
    for (int slot = 0; slot < std::ssize(jobs_); slot++) {
        if (jobs_[slot] && !jobs_[slot]->finished() && !ready(slot)) slots.push_back(slot);
    }
    return slots;
}

std::vector<int> PromptReader::ready_slots() const {
    std::vector<int> slots;
    for (int slot = 0; slot < std::ssize(jobs_); slot++) {
        if (jobs_[slot] && !jobs_[slot]->finished() && ready(slot)) slots.push_back(slot);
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

// Prompts with little left go first, so that a long one holds nobody up.
std::vector<PromptChunk> PromptReader::chunks_of(int rows) const {
    std::vector<int> slots = reading_slots();
    std::ranges::stable_sort(slots, {}, [&](int slot) { return unread(slot); });
    std::vector<PromptChunk> chunks;
    for (int slot : slots) {
        if (rows == 0) break;
        rows -= chunks.emplace_back(target_.next_chunk(slot, jobs_[slot]->tokens, rows)).tokens.size();
    }
    return chunks;
}

std::vector<PromptChunk> PromptReader::plan(std::optional<double> round_seconds) const {
    const double step_seconds = model_.on_cpu() ? kHostStepSeconds : kGpuStepSeconds;
    const int units = rows_within(round_seconds ? rider_seconds(*round_seconds) : step_seconds) / unit_;
    return chunks_of(std::min(std::max(units, kLeastUnits) * unit_, target_.verifier().prompt_rows()));
}

bool PromptReader::fit_one_pass() const {
    const std::vector<PromptChunk> chunks = plan({});
    const auto is_last = [&](const PromptChunk& chunk) {
        return unread(chunk.slot) - std::ssize(chunk.tokens) <= kLongestRunUp;
    };
    return chunks.size() == reading_slots().size() && std::ranges::all_of(chunks, is_last);
}

std::vector<PromptChunk> PromptReader::plan_riders(int rows, double round_seconds) const {
    if (!target_.verifier().mixes_prompts()) return {};
    const int widest = target_.verifier().prompt_rows(), room = widest - rows;
    const int wanted =
        std::max(unit_, (rows + rows_within(rider_seconds(round_seconds))) / unit_ * unit_ - rows);
    return 2 * room < std::min(wanted, widest) ? std::vector<PromptChunk>()
                                               : chunks_of(std::min(wanted, room));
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

void PromptReader::read(std::span<const PromptChunk> chunks) {
    Reading reading = describe(chunks);
    const auto work = [&] {
        target_.prefill(chunks, observe_);
        advance_drafters(chunks);
    };
    const Stopwatch stopwatch;
    if (target_.stock_reason().empty()) {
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
void PromptReader::commit_riders(std::span<const PromptChunk> chunks, int rows, const Stopwatch& since) {
    Reading reading = describe(chunks);
    reading.rows += rows;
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
