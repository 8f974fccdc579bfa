// What an executor does beside its passes: it takes snapshots of the caches, and times its work.
#pragma once

#include "kernels/executor.h"

namespace pydflash::cuda {

// See Executor::snapshots and Executor::timed. The executor runs on `device`, and must outlive the results.
std::unique_ptr<Snapshots> make_snapshots(Executor& executor, int device, size_t usual_bytes, int at_once);
std::function<double()> time_work(Executor& executor, int device, const std::function<void()>& work);

}  // namespace pydflash::cuda
