// Runs the backbone on our kernels. Features that a target leaves on the GPU stay there.
#include <numeric>

#include "compile/schedule.h"
#include "speculation/backbone/programs.h"
#include "speculation/backbone/runner.h"

namespace pydflash {
namespace {

// Up to this many features go in as a round does, which on a GPU is one CUDA graph.
constexpr int kUsualIntake = 64;

class FusedRunner final : public BackboneRunner {
public:
    FusedRunner(const Parts& parts, const Device& device, int n_ctx)
        : BackboneRunner(parts),
          model_(network_.model),
          gpu_(device.cuda),
          lanes_at_once_(std::min<int>(lengths_.size(), kMaxPassRows / model_.block)),
          features_(floats(most_waiting(), model_.feature_width())),
          inputs_(floats(lanes_at_once_ * model_.block, model_.hidden)),
          outputs_(floats(lanes_at_once_ * model_.block, model_.hidden)),
          context_(executor_, schedule(context_graph(network_, *executor_, features_.get()),
                                       std::min(kUsualIntake, most_waiting()), most_waiting())),
          block_(executor_, schedule(block_graph(network_, *executor_, n_ctx, inputs_.get(), outputs_.get()),
                                     lanes_at_once_ * model_.block, lanes_at_once_ * model_.block)) {
        if (std::ssize(lengths_) > lanes_at_once_)
            gathered_ = floats(lengths_.size() * model_.block, model_.hidden);
        for (int row = 0; row < block_.max_rows(); row++) set_input(row, embeddings_.mask_row);
    }

    const char* kernels() const override { return executor_->name(); }
    void wait() override { executor_->wait(); }

    void append(int lane, const FeatureRows& features) override {
        const size_t width = model_.feature_width();
        for (std::span<const int> left = features.rows; !left.empty();) {
            if (filled_ == most_waiting()) flush(lane);
            const int count = std::min<int>(left.size(), most_waiting() - filled_);
            std::vector<RowCopy> copies;
            for (int row : left.first(count)) copies.push_back({filled_++, row});
            if (features.on_host && !executor_->on_host()) {
                for (const RowCopy& copy : copies)
                    executor_->upload(features_.get() + copy.to * width, features.data + copy.from * width,
                                      sizeof(float) * width);
            } else {
                executor_->copy_rows(features_.get(), features.data, width, copies);
            }
            waiting_.push_back({lane, lengths_[lane], count});
            lengths_[lane] += count;
            left = left.subspan(count);
        }
    }

    int waiting_rows(int lane) const override {
        int rows = 0;
        for (const Waiting& some : waiting_) rows += some.lane == lane && some.wanted ? some.rows : 0;
        return rows;
    }

    void discard(int lane) override {
        for (Waiting& some : waiting_) some.wanted &= some.lane != lane;
        if (std::ranges::none_of(waiting_, &Waiting::wanted)) waiting_.clear(), filled_ = 0;
    }

    // All lanes' rows go in one pass.
    void flush(int) override {
        std::vector<Pass::Lane> lanes;
        for (const Waiting& some : waiting_) {
            lanes.push_back(chain(some.lane, some.position, some.rows, [&](DraftCache& cache, int) {
                return some.wanted ? cache.append(some.lane) : cache.spare_slot();
            }));
            lanes.back().prompt = filled_ > kUsualIntake;
        }
        waiting_.clear(), filled_ = 0;
        if (!lanes.empty()) context_.run(lanes);
    }

    Block run(std::span<const Anchor> anchors) override {
        flush(anchors[0].lane);
        const int count = anchors.size(), block_size = model_.block * model_.hidden;
        last_ = {count > lanes_at_once_ ? gathered_.get() : outputs_.get(),
                 static_cast<size_t>(count) * block_size};
        std::vector<float> embedding(model_.hidden);
        for (int first = 0; first < count; first += lanes_at_once_) {
            std::vector<Pass::Lane> lanes;
            std::vector<RowCopy> copies;
            for (int i = 0; i < std::min(lanes_at_once_, count - first); i++) {
                const auto [lane, token] = anchors[first + i];
                embeddings_.read(token, embedding.data());
                set_input(i * model_.block, embedding);
                lanes.push_back(
                    chain(lane, lengths_[lane], model_.block, [](DraftCache&, int row) { return row; }));
                copies.push_back({first + i, i});
            }
            block_.run(lanes);
            if (count > lanes_at_once_)
                executor_->copy_rows(gathered_.get(), outputs_.get(), block_size, copies);
        }
        Block result{{last_.data(), GGML_TYPE_F32, {count, model_.block, model_.hidden}, gpu_},
                     std::vector<int>(count),
                     {executor_->stream()}};
        std::iota(result.places.begin(), result.places.end(), 0);
        return result;
    }

    std::vector<float> read_last_block() override {
        const float* values = executor_->fetch(last_.data(), last_.size());
        return {values, values + last_.size()};
    }

private:
    // Rows of `features_` that follow each other in a lane.
    struct Waiting {
        int lane, position, rows;
        bool wanted = true;
    };

    std::shared_ptr<float> floats(size_t rows, size_t width) const {
        return std::static_pointer_cast<float>(executor_->allocate(sizeof(float) * rows * width));
    }

    void set_input(size_t row, const std::vector<float>& values) {
        executor_->upload(inputs_.get() + row * model_.hidden, values.data(), sizeof(float) * values.size());
    }

    // Rows at the positions from `length` on, whose keys and values go to the slots that `slot` names.
    template <class Slot>
    Pass::Lane chain(int index, int length, int rows, Slot slot) {
        Pass::Lane lane{.lane = index, .length = length, .tokens = std::vector<int32_t>(rows)};
        for (int row = 0; row < rows; row++) lane.depths.push_back(row);
        for (size_t c = 0; c < network_.caches.size(); c++) {
            DraftCache& cache = network_.caches[c];
            for (int row = 0; row < rows; row++) lane.cells[c].push_back(cache.cell(index, slot(cache, row)));
            lane.oldest[c] = cache.oldest(index);
        }
        return lane;
    }

    const BackboneModel& model_;
    const int gpu_, lanes_at_once_;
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

}  // namespace pydflash
