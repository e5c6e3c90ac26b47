// The threads that are running a plan right now. Together they take no more cores than there are.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <thread>

namespace dvm {

class Callers {
 public:
  // This thread is one of them while the object lives.
  Callers() { count_.fetch_add(!depth_++, std::memory_order_relaxed); }
  ~Callers() { count_.fetch_sub(!--depth_, std::memory_order_relaxed); }
  Callers(const Callers&) = delete;

  // Of so many threads that one of them would like.
  static int64_t share_of(int64_t threads) {
    const int64_t count = count_.load(std::memory_order_relaxed);
    return count > 1 ? std::clamp<int64_t>(cores() / count, 1, threads) : threads;
  }

 private:
  static int64_t cores() {
    static const int64_t usable = []() -> int64_t {
#if defined(__linux__)
      if (cpu_set_t set; !sched_getaffinity(0, sizeof set, &set)) return CPU_COUNT(&set);
#endif
      return std::thread::hardware_concurrency();
    }();
    return usable;
  }

  static inline std::atomic<int64_t> count_{0};
  static inline thread_local int64_t depth_ = 0;
};

}  // namespace dvm
