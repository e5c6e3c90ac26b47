// The threads that are running a plan right now. Together they take no more cores than there are.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace dvm {

class Callers {
 public:
  // This thread is one of them while the object lives.
  Callers() { count_.fetch_add(!depth_++, std::memory_order_relaxed); }
  ~Callers() { count_.fetch_sub(!--depth_, std::memory_order_relaxed); }
  Callers(const Callers&) = delete;

  // How many threads a caller gets that would like this many.
  static int64_t share_of(int64_t threads) {
    const int64_t count = count_.load(std::memory_order_relaxed);
    return count > 1 ? std::clamp<int64_t>(cores.load(std::memory_order_relaxed) / count, 1, threads) : threads;
  }

  static inline std::atomic<int64_t> cores{1};  // that the process may use; the thread pool keeps it up to date

 private:
  static inline std::atomic<int64_t> count_{0};
  static inline thread_local int64_t depth_ = 0;
};

}  // namespace dvm
