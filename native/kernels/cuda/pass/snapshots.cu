// A snapshot reaches the host in blocks, and each block takes three hops:
//
//   1. On the executor's stream, a kernel gathers it into a ring in the GPU's memory. Passes wait only for
//   this.
//   2. On a second stream, it is copied to a ring of pinned memory.
//   3. On a third, the driver's thread copies it to ordinary memory.
//
// Both rings are set aside at load, since pinning takes far longer than copying. Events keep a hop from
// overwriting a block that the next hop has yet to read.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <optional>
#include <vector>

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/pass/events.cuh"
#include "kernels/cuda/pass/snapshots.cuh"
#include "pydflash/error.h"

namespace pydflash::cuda {
namespace {

constexpr size_t kMostPinnedBytes = size_t{3} << 29;
constexpr size_t kRegionAlignment = sizeof(uint4);  // in a snapshot

using HostBlock = std::shared_ptr<uint8_t[]>;

// Moves `count` words of a region, from its word `first` on, to `staged` or back from there.
template <class Word>
__global__ void move_words(Region region, size_t first, size_t count, Word* staged, bool restore) {
    const size_t row_words = region.row_bytes / sizeof(Word);
    const size_t i = blockIdx.x * static_cast<size_t>(blockDim.x) + threadIdx.x;
    if (i >= count) return;
    const size_t index = (first + i) / row_words, column = (first + i) % row_words;
    const size_t row = region.indices ? region.indices[index] : index;
    Word* word = static_cast<Word*>(region.data) + row * row_words + column;
    if (restore) {
        *word = staged[i];
    } else {
        staged[i] = *word;
    }
}

// Touching new pages takes most of the third hop's time, and huge ones are far fewer.
HostBlock allocate_block(size_t bytes) {
    constexpr size_t kHugePage = 2 << 20;
    if (bytes < kHugePage) return HostBlock(new uint8_t[bytes]);
    void* memory;
    if (posix_memalign(&memory, kHugePage, bytes))
        throw OutOfMemory("there is no host memory for a copy of the cache");
    madvise(memory, bytes, MADV_HUGEPAGE);
    return {static_cast<uint8_t*>(memory), std::free};
}

// The third hop. It calls no CUDA function, as a host function must not.
struct Unload {
    HostBlock to;
    const uint8_t* from;
    size_t bytes;

    static void run(void* argument) {
        const std::unique_ptr<Unload> unload(static_cast<Unload*>(argument));
        std::memcpy(unload->to.get(), unload->from, unload->bytes);
    }
};

class CudaSnapshots final : public Snapshots {
public:
    CudaSnapshots(Executor& executor, int device, size_t usual_bytes, int at_once)
        : device_(device),
          main_(static_cast<cudaStream_t>(executor.stream())),
          block_bytes_(snapshot_block_bytes(usual_bytes)),
          staged_(executor.allocate(kStagedBlocks * block_bytes_)),
          to_pinned_(make_stream()),
          to_host_(make_stream()),
          gathered_(make_event()) {
        const size_t pinned_blocks =
            std::min<size_t>(kStagedBlocks * at_once, kMostPinnedBytes / block_bytes_);
        void* pinned;
        check(cudaMallocHost(&pinned, pinned_blocks * block_bytes_), "allocate pinned memory");
        pinned_.reset(pinned, cudaFreeHost);
        for (int i = 0; i < kStagedBlocks; i++) staged_read_.push_back(make_event());
        for (size_t i = 0; i < pinned_blocks; i++) {
            pinned_written_.push_back(make_event());
            pinned_read_.push_back(make_event());
        }
    }

    // The third hop comes last for every block. Freeing pinned memory waits for the GPU's other work.
    ~CudaSnapshots() override {
        const OnDevice on(device_);
        cudaStreamSynchronize(to_host_.get());
    }

    Snapshot save(std::span<const Region> regions) override {
        const OnDevice on(device_);
        const auto saved = std::make_shared<Saved>(Saved{blocks_saved_});
        const size_t total = padded_bytes(regions);
        for (size_t offset = 0; offset < total; offset += block_bytes_) {
            const size_t bytes = std::min(block_bytes_, total - offset);
            const HostBlock block = saved->blocks.emplace_back(host_block(bytes));
            const size_t stage = blocks_saved_ % kStagedBlocks, pin = blocks_saved_ % pinned_read_.size();
            blocks_saved_++;

            follow(main_, staged_read_[stage]);
            move_block(regions, offset, bytes, staged(stage), /*restore=*/false);
            record(gathered_, main_);

            follow(to_pinned_.get(), gathered_);
            follow(to_pinned_.get(), pinned_read_[pin]);
            check(
                cudaMemcpyAsync(pinned(pin), staged(stage), bytes, cudaMemcpyDeviceToHost, to_pinned_.get()),
                "copy from the GPU");
            record(staged_read_[stage], to_pinned_.get());
            record(pinned_written_[pin], to_pinned_.get());

            follow(to_host_.get(), pinned_written_[pin]);
            check(cudaLaunchHostFunc(to_host_.get(), Unload::run, new Unload{block, pinned(pin), bytes}),
                  "queue a copy on the host");
            record(pinned_read_[pin], to_host_.get());
        }
        return saved;
    }

    // A block that is still in the pinned ring comes from there, which is several times faster. A later
    // save() overwrites it only after its own first hop, which follows this copy on the same stream.
    void restore(const Snapshot& snapshot, std::span<const Region> regions) override {
        const OnDevice on(device_);
        const Saved& saved = *static_cast<const Saved*>(snapshot.get());
        const auto is_pinned = [&](size_t i) {
            return saved.first_block && *saved.first_block + i + pinned_read_.size() >= blocks_saved_;
        };
        if (!is_pinned(0)) check(cudaStreamSynchronize(to_host_.get()), "finish a copy to the host");

        const size_t total = padded_bytes(regions), stage = blocks_saved_ % kStagedBlocks;
        follow(main_, staged_read_[stage]);
        for (size_t i = 0; i < saved.blocks.size(); i++) {
            const size_t offset = i * block_bytes_, bytes = std::min(block_bytes_, total - offset);
            const size_t pin = (saved.first_block.value_or(0) + i) % pinned_read_.size();
            if (is_pinned(i)) follow(main_, pinned_written_[pin]);
            // A copy from ordinary memory has read it by the time the call returns.
            check(cudaMemcpyAsync(staged(stage), is_pinned(i) ? pinned(pin) : saved.blocks[i].get(), bytes,
                                  cudaMemcpyHostToDevice, main_),
                  "copy to the GPU");
            move_block(regions, offset, bytes, staged(stage), /*restore=*/true);
        }
    }

    Blob to_blob(const Snapshot& snapshot, std::span<const Region> regions) override {
        const OnDevice on(device_);
        check(cudaStreamSynchronize(to_host_.get()), "finish a copy to the host");
        Blob blob{.owner = snapshot};
        size_t left = padded_bytes(regions);
        for (const HostBlock& block : static_cast<const Saved*>(snapshot.get())->blocks)
            left -= blob.pieces.emplace_back(block.get(), std::min(block_bytes_, left)).size();
        return blob;
    }

    Snapshot from_blob(StateReader& reader, std::span<const Region> regions) override {
        const size_t total = padded_bytes(regions);
        const std::shared_ptr<void> data = std::const_pointer_cast<void>(reader.bytes(total));
        const auto saved = std::make_shared<Saved>();
        for (size_t offset = 0; offset < total; offset += block_bytes_)
            saved->blocks.emplace_back(data, static_cast<uint8_t*>(data.get()) + offset);
        return saved;
    }

private:
    struct Saved {
        std::optional<size_t> first_block;  // among all that were ever saved; none if it comes from a file
        std::vector<HostBlock> blocks;
    };

    uint8_t* staged(size_t block) const {
        return static_cast<uint8_t*>(staged_.get()) + block * block_bytes_;
    }
    uint8_t* pinned(size_t block) const {
        return static_cast<uint8_t*>(pinned_.get()) + block * block_bytes_;
    }

    static size_t padded_bytes(std::span<const Region> regions) {
        size_t total = 0;
        for (const Region& region : regions) total += GGML_PAD(region.bytes(), kRegionAlignment);
        return total;
    }

    // Whole blocks are used again, since freeing their pages and touching new ones takes longer than a copy.
    HostBlock host_block(size_t bytes) {
        if (bytes < block_bytes_) return allocate_block(bytes);
        for (const HostBlock& block : host_blocks_) {
            if (block.use_count() == 1) return block;
        }
        return host_blocks_.emplace_back(allocate_block(bytes));
    }

    // Moves the part of the regions that lies at `offset` in their snapshot.
    void move_block(std::span<const Region> regions, size_t offset, size_t bytes, uint8_t* block,
                    bool restore) const {
        size_t start = 0;
        for (const Region& region : regions) {
            const size_t begin = std::max(start, offset),
                         end = std::min(start + region.bytes(), offset + bytes);
            if (begin < end) {
                const bool wide =
                    (reinterpret_cast<uintptr_t>(region.data) | region.row_bytes) % sizeof(uint4) == 0;
                if (wide) {
                    launch<uint4>(region, begin - start, end - begin, block + (begin - offset), restore);
                } else {
                    launch<uint16_t>(region, begin - start, end - begin, block + (begin - offset), restore);
                }
            }
            start += GGML_PAD(region.bytes(), kRegionAlignment);
        }
    }

    // It is launched without PDL, so all earlier work has ended when it starts.
    template <class Word>
    void launch(const Region& region, size_t first_byte, size_t bytes, uint8_t* staged, bool restore) const {
        constexpr int kThreads = 256;
        const size_t count = bytes / sizeof(Word);
        const cudaLaunchConfig_t config{dim3((count + kThreads - 1) / kThreads), dim3(kThreads), 0, main_};
        check(cudaLaunchKernelEx(&config, move_words<Word>, region, first_byte / sizeof(Word), count,
                                 reinterpret_cast<Word*>(staged), restore),
              "launch a kernel");
    }

    const int device_;
    const cudaStream_t main_;
    const size_t block_bytes_;
    Memory staged_, pinned_;
    std::shared_ptr<CUstream_st> to_pinned_, to_host_;
    Event gathered_;
    std::vector<Event> staged_read_, pinned_written_, pinned_read_;  // of each block of a ring
    std::vector<HostBlock> host_blocks_;
    size_t blocks_saved_ = 0;
};

}  // namespace

std::unique_ptr<Snapshots> make_snapshots(Executor& executor, int device, size_t usual_bytes, int at_once) {
    const OnDevice on(device);
    return std::make_unique<CudaSnapshots>(executor, device, usual_bytes, at_once);
}

std::function<double()> time_work(Executor& executor, int device, const std::function<void()>& work) {
    const auto stamp = [&] {
        const OnDevice on(device);
        const Event event = make_event(cudaEventDefault);
        record(event, static_cast<cudaStream_t>(executor.stream()));
        return event;
    };
    const Event start = stamp();
    work();
    return [start, end = stamp()] {
        float milliseconds;
        check(cudaEventSynchronize(end.get()), "finish its work");
        check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "time its work");
        return milliseconds / 1e3;
    };
}

}  // namespace pydflash::cuda
