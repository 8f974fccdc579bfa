// Runs the backbone on our kernels. Features that a target leaves on the GPU stay there.
#include <numeric>

#include "compile/schedule.h"
#include "speculation/backbone/programs.h"
#include "speculation/backbone/runner.h"

namespace pydflash {
namespace {

// Up to this many features go in as a round does, which on a GPU is one CUDA graph.
constexpr int kUsualIntake = 64;

// So many slots' blocks share a pass.
int slots_at_once(const BackboneModel& model, int slots) {
    return std::min(slots, kMaxPassRows / model.block);
}

int block_rows(const BackboneModel& model, int slots) {
    return std::max(slots_at_once(model, slots) * model.block, model.long_block);
}

class FusedRunner final : public BackboneRunner {
public:
    FusedRunner(const Parts& parts, const Device& device, int n_ctx)
        : BackboneRunner(parts),
          model_(network_.model),
          gpu_(device.cuda),
          slots_at_once_(slots_at_once(model_, lengths_.size())),
          block_rows_(block_rows(model_, lengths_.size())),
          features_(floats(most_waiting_, model_.feature_width())),
          inputs_(floats(block_rows_, model_.hidden)),
          outputs_(floats(block_rows_, model_.hidden)),
          context_(executor_, schedule(context_graph(network_, *executor_, features_.get()),
                                       std::min(kUsualIntake, most_waiting_), most_waiting_)),
          block_(executor_, schedule(block_graph(network_, *executor_, n_ctx, inputs_.get(), outputs_.get()),
                                     block_rows_, block_rows_)) {
        if (std::ssize(lengths_) > slots_at_once_)
            gathered_ = floats(lengths_.size() * model_.block, model_.hidden);
        for (int row = 0; row < block_.max_rows(); row++) set_input(row, embeddings_.mask_row);
    }

    const char* kernels() const override { return executor_->name(); }
    bool keeps_block() const override { return true; }
    void wait() override { executor_->wait(); }

    void append(int slot, const FeatureRows& features) override {
        const size_t width = model_.feature_width();
        for (std::span<const int> left = features.rows; !left.empty();) {
            if (filled_ == most_waiting_) flush(slot);
            const int count = std::min<int>(left.size(), most_waiting_ - filled_);
            std::vector<RowCopy> copies;
            for (int row : left.first(count)) copies.push_back({filled_++, row});
            if (features.on_host && !executor_->on_host()) {
                for (const RowCopy& copy : copies)
                    executor_->upload(features_.get() + copy.to * width, features.data + copy.from * width,
                                      sizeof(float) * width);
            } else {
                executor_->copy_rows(features_.get(), features.data, width, copies);
            }
            waiting_.push_back({slot, lengths_[slot], count});
            lengths_[slot] += count;
            left = left.subspan(count);
        }
    }

    int waiting_rows(int slot) const override {
        int rows = 0;
        for (const Waiting& some : waiting_) rows += some.slot == slot && some.wanted ? some.rows : 0;
        return rows;
    }

    void discard(int slot) override {
        for (Waiting& some : waiting_) some.wanted &= some.slot != slot;
        if (std::ranges::none_of(waiting_, &Waiting::wanted)) waiting_.clear(), filled_ = 0;
    }

    // All slots' rows go in one pass.
    void flush(int) override {
        std::vector<Pass::Sequence> sequences;
        for (const Waiting& some : waiting_) {
            sequences.push_back(chain(some.slot, some.position, some.rows, [&](DraftCache& cache) {
                if (some.wanted) return cache.append_cells(some.slot, some.rows);
                return std::vector<int32_t>(some.rows, cache.private_cell(some.slot, cache.spare_entry()));
            }));
            sequences.back().prompt = filled_ > kUsualIntake;
        }
        waiting_.clear(), filled_ = 0;
        if (!sequences.empty()) context_.run(sequences);
    }

    Block run(std::span<const Anchor> anchors) override {
        flush(anchors[0].slot);
        const int count = anchors.size(), block_size = model_.block * model_.hidden;
        last_ = {count > slots_at_once_ ? gathered_.get() : outputs_.get(),
                 static_cast<size_t>(count) * block_size};
        std::vector<float> embedding(model_.hidden);
        for (int first = 0; first < count; first += slots_at_once_) {
            std::vector<Pass::Sequence> sequences;
            std::vector<RowCopy> copies;
            for (int i = 0; i < std::min(slots_at_once_, count - first); i++) {
                const auto [slot, token] = anchors[first + i];
                embeddings_.read(token, embedding.data());
                set_input(i * model_.block, embedding);
                sequences.push_back(block_of(slot, model_.block));
                copies.push_back({first + i, i});
            }
            block_.run(sequences);
            if (count > slots_at_once_)
                executor_->copy_rows(gathered_.get(), outputs_.get(), block_size, copies);
        }
        Block result{{last_.data(), GGML_TYPE_F32, {count, model_.block, model_.hidden}, gpu_},
                     std::vector<int>(count),
                     {executor_->stream()}};
        std::iota(result.places.begin(), result.places.end(), 0);
        return result;
    }

    std::optional<Block> run_long(const Anchor& anchor) override {
        flush(anchor.slot);
        std::vector<float> embedding(model_.hidden);
        embeddings_.read(anchor.token, embedding.data());
        set_input(0, embedding);
        if (slots_at_once_ > 1) set_input(model_.block, embeddings_.mask_row);  // It may hold another anchor.
        const Pass::Sequence sequence = block_of(anchor.slot, model_.long_block);
        block_.run({&sequence, 1});
        last_ = {outputs_.get(), static_cast<size_t>(model_.long_block) * model_.hidden};
        return Block{{last_.data(), GGML_TYPE_F32, {1, model_.long_block, model_.hidden}, gpu_},
                     {0},
                     {executor_->stream()}};
    }

    std::vector<float> read_last_block() override {
        const float* values = executor_->fetch(last_.data(), last_.size());
        return {values, values + last_.size()};
    }

private:
    // Rows of `features_` that follow each other in a slot.
    struct Waiting {
        int slot, position, rows;
        bool wanted = true;
    };

    std::shared_ptr<float> floats(size_t rows, size_t width) const {
        return std::static_pointer_cast<float>(executor_->allocate(sizeof(float) * rows * width));
    }

    void set_input(size_t row, const std::vector<float>& values) {
        executor_->upload(inputs_.get() + row * model_.hidden, values.data(), sizeof(float) * values.size());
    }

    // Rows at the positions from `length` on, whose keys and values go to the cells that `cells` gives.
    template <class Cells>
    Pass::Sequence chain(int index, int length, int rows, Cells cells) {
        Pass::Sequence sequence{.slot = index, .length = length, .tokens = std::vector<int32_t>(rows)};
        for (int row = 0; row < rows; row++) sequence.depths.push_back(row);
        for (size_t c = 0; c < network_.caches.size(); c++) {
            sequence.cells[c] = cells(*network_.caches[c]);
            sequence.oldest[c] = network_.caches[c]->oldest(index);
        }
        return sequence;
    }

    Pass::Sequence block_of(int slot, int rows) {
        return chain(slot, lengths_[slot], rows, [&](const DraftCache& cache) {
            std::vector<int32_t> cells(rows);
            std::iota(cells.begin(), cells.end(), cache.private_cell(slot, 0));
            return cells;
        });
    }

    const BackboneModel& model_;
    const int gpu_, slots_at_once_, block_rows_;
    std::shared_ptr<float> features_, inputs_, outputs_;
    std::shared_ptr<float> gathered_;  // the outputs of several passes
    Pass context_, block_;
    std::vector<Waiting> waiting_;
    int filled_ = 0;
    std::span<float> last_;
};

}  // namespace

std::unique_ptr<BackboneRunner> fused_runner(const BackboneRunner::Parts& parts, const Device& device,
                                             int n_ctx) {
    return std::make_unique<FusedRunner>(parts, device, n_ctx);
}

size_t fused_scratch_bytes(const Network& network, Executor& executor, int slots, int n_ctx) {
    const BackboneModel& model = network.model;
    const size_t waiting = most_waiting(network, &executor), rows = block_rows(model, slots);
    const size_t gathered_rows = slots > slots_at_once(model, slots) ? slots * model.block : 0;
    return sizeof(float) * (waiting * model.feature_width() + (2 * rows + gathered_rows) * model.hidden) +
           scratch_bytes_of(context_graph(network, executor, nullptr), std::min<int>(kUsualIntake, waiting),
                            waiting) +
           scratch_bytes_of(block_graph(network, executor, n_ctx, nullptr, nullptr), rows, rows);
}

}  // namespace pydflash
