// How one thread waits for others: it spins for a short while, and then sleeps.
#pragma once

#include <strings.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>

namespace dvm {

class Waiter {
 public:
  // Whoever makes `ready` true then calls `wake`. Both sides use sequentially consistent atomics, so that either this
  // thread sees the change, or the other sees that it is asleep.
  template <class Ready>
  void wait_until(Ready ready) {
    if (ready()) return;
    static const auto spin = longest_spin();
    for (const auto end = std::chrono::steady_clock::now() + spin; std::chrono::steady_clock::now() < end;) {
      for (int turn = 0; turn < 32; ++turn) {
        if (ready()) return;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
      }
    }
    std::unique_lock lock(mutex_);
    is_asleep_ = true;
    changed_.wait(lock, ready);
    is_asleep_ = false;
  }

  void wake() {
    if (!is_asleep_) return;
    mutex_.lock(), mutex_.unlock();  // the sleeper holds it from its last check until it is asleep
    changed_.notify_one();
  }

 private:
  // Long enough to bridge the gap between two launches. Any longer would only use up a core that others may need.
  static std::chrono::microseconds longest_spin() {
    const char* policy = std::getenv("OMP_WAIT_POLICY");
    return std::chrono::microseconds(policy && !strcasecmp(policy, "passive") ? 0 : 300);
  }

  std::atomic<bool> is_asleep_{false};
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace dvm
