// Threads that stay together for many launches, inside one parallel region.
//
// The calling thread leads: it prepares each launch, and offers the others their shares. It never waits for one
// that has not begun, since each thread's queue goes through all the shares anyway.
#pragma once

#include <strings.h>

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>

#include "vm/callers.h"
#include "vm/shares.h"

namespace dvm {

class Team {
 public:
  // `lead` runs on the calling thread, and must not throw.
  template <class Lead>
  static void run(const Execution& pool, Lead lead) {
    const int64_t size = threads_for(pool, Shares::kMost);
    if (size == 1 || led_) return lead();
    struct Context {
      Team team;
      Lead& lead;
    } context{Team(size), lead};
    const auto start = [](int64_t member, void* erased) {
      Context& all = *static_cast<Context*>(erased);
      member ? all.team.follow(member) : all.team.led_by(all.lead);
    };
    pool.parallel(size, start, &context);
  }

  // The team that this thread leads, or else the pool.
  static Execution or_else(const Execution& pool) {
    return led_ ? Execution{launch, [] { return Callers::share_of(led_->size_); }} : pool;
  }

 private:
  enum State { kIdle, kOffered, kBusy };

  explicit Team(int64_t size) : size_(size) {
    for (int64_t member = 0; member < size; ++member) members_[member].state.store(kIdle, std::memory_order_relaxed);
  }

  template <class Lead>
  void led_by(Lead& lead) {
    led_ = this;
    lead();
    led_ = nullptr, is_over_ = true;
    wake_sleepers();
  }

  // Long enough to bridge the gap between two launches. Any longer would only use up a core that others may need.
  static std::chrono::microseconds longest_spin() {
    const char* policy = std::getenv("OMP_WAIT_POLICY");
    return std::chrono::microseconds(policy && !strcasecmp(policy, "passive") ? 0 : 300);
  }

  // Spins for a while, and then sleeps. Whoever makes `ready` true calls `wake_sleepers`.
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
    ++sleepers_;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    changed_.wait(lock, ready);
    --sleepers_;
  }

  // The two fences ensure that either the sleeper sees the change, or this thread sees the sleeper.
  void wake_sleepers() {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (!sleepers_.load(std::memory_order_relaxed)) return;
    mutex_.lock(), mutex_.unlock();  // a sleeper holds it from its last check until it is asleep
    changed_.notify_all();
  }

  static bool change(std::atomic<State>& state, State from, State to) {
    return state.load(std::memory_order_acquire) == from && state.compare_exchange_strong(from, to);
  }

  static void launch(int64_t shares, ParallelBody body, void* context) {
    Team& team = *led_;
    team.body_ = body, team.context_ = context;
    for (int64_t member = 1; member < shares; ++member)
      team.members_[member].state.store(kOffered, std::memory_order_release);
    team.wake_sleepers();
    body(0, context);
    for (int64_t member = 1; member < shares; ++member) {
      std::atomic<State>& state = team.members_[member].state;
      if (!change(state, kOffered, kIdle))
        team.wait_until([&] { return state.load(std::memory_order_acquire) == kIdle; });
    }
  }

  // A follower leaves early if another caller needs its core.
  void follow(int64_t member) {
    std::atomic<State>& state = members_[member].state;
    for (bool leaves = false;;) {
      wait_until(
          [&] { return change(state, kOffered, kBusy) || (leaves = is_over_ || member >= Callers::share_of(size_)); });
      if (leaves) return;
      body_(member, context_);
      state.store(kIdle, std::memory_order_release);
      wake_sleepers();
    }
  }

  static inline thread_local Team* led_ = nullptr;
  const int64_t size_;
  std::atomic<bool> is_over_{false};
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
  ParallelBody body_ = nullptr;
  void* context_ = nullptr;
  struct alignas(kCacheLine) {
    std::atomic<State> state;
  } members_[Shares::kMost];
};

}  // namespace dvm
