// Threads that stay together for many launches, inside one parallel region of torch's.
//
// The calling thread leads: it prepares each launch, and offers the others their shares. It never waits for one
// that has not begun, since a queue goes through all the shares anyway.
#pragma once

#include <strings.h>

#include <cstdlib>
#include <thread>

#include "vm/callers.h"
#include "vm/shares.h"

namespace dvm {

class Team {
 public:
  // `lead` must not throw.
  template <class Lead>
  static void run(const Execution& pool, Lead lead) {
    const int64_t size = threads_for(pool, Shares::kMost);
    if (size == 1 || led_) return lead();
    struct Context {
      Team team;
      Lead& lead;
      std::thread::id leader = std::this_thread::get_id();
    } context{Team(size), lead};
    const auto start = [](int64_t member, int64_t, void* erased) {
      Context& all = *static_cast<Context*>(erased);
      if (std::this_thread::get_id() != all.leader) return all.team.follow(member);
      if (!all.team.is_over_) all.team.led_by(all.lead);
    };
    pool.parallel_for(0, size, 1, start, &context);
    if (!context.team.is_over_) lead();  // the threads could not be started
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
  }

  // Some milliseconds, since to yield is to lose the core for as long, even to a nice process.
  static int spins_before_yielding() {
    const char* policy = std::getenv("OMP_WAIT_POLICY");
    return policy && !strcasecmp(policy, "passive") ? 0 : 200000;
  }

  template <class Ready>
  static void wait_until(Ready ready) {
    static const int most_spins = spins_before_yielding();
    for (int spins = 0; !ready(); spins += spins < most_spins) {
      if (spins == most_spins) std::this_thread::yield();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
  }

  static bool change(std::atomic<State>& state, State from, State to) {
    return state.load(std::memory_order_acquire) == from && state.compare_exchange_strong(from, to);
  }

  static int32_t launch(int64_t, int64_t shares, int64_t, void (*body)(int64_t, int64_t, void*), void* context) {
    Team& team = *led_;
    team.body_ = body, team.context_ = context;
    for (int64_t member = 1; member < shares; ++member)
      team.members_[member].state.store(kOffered, std::memory_order_release);
    body(0, 1, context);
    for (int64_t member = 1; member < shares; ++member) {
      std::atomic<State>& state = team.members_[member].state;
      if (!change(state, kOffered, kIdle)) wait_until([&] { return state.load(std::memory_order_acquire) == kIdle; });
    }
    return 0;
  }

  // It leaves early if another caller needs its core.
  void follow(int64_t member) {
    std::atomic<State>& state = members_[member].state;
    for (bool leaves = false;;) {
      wait_until(
          [&] { return change(state, kOffered, kBusy) || (leaves = is_over_ || member >= Callers::share_of(size_)); });
      if (leaves) return;
      body_(member, member + 1, context_);
      state.store(kIdle, std::memory_order_release);
    }
  }

  static inline thread_local Team* led_ = nullptr;
  const int64_t size_;
  std::atomic<bool> is_over_{false};
  void (*body_)(int64_t, int64_t, void*) = nullptr;
  void* context_ = nullptr;
  struct alignas(kCacheLine) {
    std::atomic<State> state;
  } members_[Shares::kMost];
};

}  // namespace dvm
