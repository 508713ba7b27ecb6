// A parallel loop on XLA's own thread pool, so that the kernels do not compete with it for cores.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

// Runs `body` on each item. The calling thread works too, and waits only for items that were claimed. So a task that
// starts late, because other devices hold all the threads, blocks nothing: it finds no item left, and returns.
template <typename Body> void ParallelFor(xla::ffi::ThreadPool& pool, int64_t count, const Body& body) {
  struct Progress {
    std::atomic<int64_t> claimed{0}, done{0};
  };
  auto progress = std::make_shared<Progress>();
  auto work = [progress, count, &body] {
    for (int64_t item; (item = progress->claimed++) < count; ++progress->done) body(item);
  };
  for (int64_t helper = 1; helper < std::min(pool.num_threads(), count); ++helper) pool.Schedule(decltype(work)(work));
  work();
  while (progress->done < count) std::this_thread::yield();
}
