// Threads that stay together for many launches, inside one parallel region.
//
// The calling thread leads: it prepares each launch, opens it, and calls a few members, each of which calls a few more.
// So no thread visits all the others, and those that a launch has no use for sleep on. The leader never waits for a
// member that has not begun, since its own queue goes through all the shares anyway.
#pragma once

#include <memory>

#include "vm/callers.h"
#include "vm/shares.h"
#include "vm/waiter.h"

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
  static constexpr int64_t kCalled = 8;             // by each member
  static constexpr int64_t kOpen = 1, kInside = 2;  // the parts of `door_`

  struct alignas(kLargestCacheLine) Member {
    std::atomic<int64_t> calls{0};
    Waiter waiter;
  };

  explicit Team(int64_t size) : size_(size), members_(new Member[size]) {}

  template <class Lead>
  void led_by(Lead& lead) {
    led_ = this;
    lead();
    led_ = nullptr, is_over_ = true;
    for (int64_t member = 1; member < size_; ++member) members_[member].waiter.wake();
  }

  void take_part(int64_t member) {
    for (int64_t next = member * kCalled + 1; next < std::min((member + 1) * kCalled + 1, shares_); ++next)
      ++members_[next].calls, members_[next].waiter.wake();
    body_(member, context_);
  }

  static void launch(int64_t shares, ParallelBody body, void* context) {
    Team& team = *led_;
    team.shares_ = shares, team.body_ = body, team.context_ = context;
    team.door_ += kOpen;
    team.take_part(0);
    if (team.door_ -= kOpen) team.members_[0].waiter.wait_until([&] { return !team.door_; });
  }

  // A follower leaves early if another caller needs its core. One that comes late finds the door shut, or else joins
  // the next launch, and may then be called to that again and find no task left.
  void follow(int64_t member) {
    Member& own = members_[member];
    for (int64_t answered = 0;;) {
      own.waiter.wait_until([&] { return own.calls != answered || is_over_ || member >= Callers::share_of(size_); });
      if (own.calls == answered) return;
      answered = own.calls;
      if ((door_ += kInside) & kOpen && member < shares_) take_part(member);
      if (!(door_ -= kInside)) members_[0].waiter.wake();
    }
  }

  static inline thread_local Team* led_ = nullptr;
  const int64_t size_;
  const std::unique_ptr<Member[]> members_;
  std::atomic<bool> is_over_{false};
  // Whether a launch is open, and how many followers are inside. The rest changes only while it is shut.
  alignas(kLargestCacheLine) std::atomic<int64_t> door_{0};
  int64_t shares_ = 0;
  ParallelBody body_ = nullptr;
  void* context_ = nullptr;
};

}  // namespace dvm
