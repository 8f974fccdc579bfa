// Brings the experts that a layer's rows have chosen into the cache, and prefetches the next layer's.
#pragma once

#include "kernels/cuda/pass/events.cuh"
#include "kernels/cuda/pass/experts.cuh"

namespace pydflash::cuda {

class ExpertFetcher {
public:
    // Comes before the product's matmul. It also gives places to the experts that are to be prefetched.
    void fetch(const Target& target, const MatmulLaunch& product);

    // Copies those on a stream of its own, from the end of the fetch on.
    void prefetch(const Target& target, const ExpertPrefetch& next);

    void wait_for_prefetch(const Queue& queue);

private:
    const std::shared_ptr<CUstream_st> stream_ = make_stream();
    const Event fetched_ = make_event(), prefetched_ = make_event();
    bool prefetching_ = false;
};

}  // namespace pydflash::cuda
