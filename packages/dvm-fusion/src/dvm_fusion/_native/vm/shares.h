// Sharing numbered tasks out among threads.
//
// Each thread starts on a share of its own, which is the same from launch to launch and so stays in
// its cache. One that is done helps with the next few shares, since cores are seldom equally fast. Only the first
// thread goes through them all, so that a launch's cost grows no faster than its threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <utility>

#include "vm/driver.h"
#include "vm/scratch.h"

namespace dvm {

// Asked between the tasks of a launch, by the thread that started it. May be null.
inline bool (*is_interrupted)() = nullptr;

class Shares {
 public:
  static constexpr int64_t kMost = 256;

  Shares(int64_t tasks, int64_t count, const Execution& execution)
      : tasks_(tasks), count_(count), helps_(execution.helps), is_interruptible_(execution.is_interruptible) {
    for (int64_t s = 0; s < count; ++s) shares_[s].next.store(start(s), std::memory_order_relaxed);
  }

  // One thread's way through the shares.
  class Queue {
   public:
    Queue(Shares& all, int64_t own)
        : all_(all),
          owner_(own),
          share_(own),
          end_(all.start(own + 1)),
          left_(all.visited_by(own)),
          polls_(!own && all.is_interruptible_ && is_interrupted) {}

    bool take(int64_t& task) {
      if (polls_ && std::exchange(has_begun_, true) && is_interrupted()) all_.cancel();
      while (left_ && !take_from(all_.shares_[share_].next, task))
        --left_, share_ = (share_ + 1) % all_.count_, end_ = all_.start(share_ + 1);
      return left_;
    }

    int64_t owner() const { return owner_; }
    bool has_more_after(int64_t task) const { return task + 1 < end_; }

   private:
    // Reading first lets many threads look at a finished share without taking its cache line from each other.
    bool take_from(std::atomic<int64_t>& next, int64_t& task) const {
      return next.load(std::memory_order_relaxed) < end_ &&
             (task = next.fetch_add(1, std::memory_order_relaxed)) < end_;
    }

    Shares& all_;
    const int64_t owner_;
    int64_t share_, end_, left_;
    const bool polls_;
    bool has_begun_ = false;
  };

  bool is_cancelled() const { return is_cancelled_; }

 private:
  static constexpr int64_t kVisited = 4;  // by a thread other than the first, its own share included

  int64_t visited_by(int64_t thread) const { return !helps_ ? 1 : thread ? std::min(kVisited, count_) : count_; }

  void cancel() {
    is_cancelled_ = true;
    for (int64_t s = 0; s < count_; ++s) shares_[s].next.store(tasks_, std::memory_order_relaxed);
  }

  int64_t start(int64_t share) const { return tasks_ / count_ * share + std::min(share, tasks_ % count_); }

  const int64_t tasks_, count_;
  const bool helps_, is_interruptible_;
  bool is_cancelled_ = false;
  struct alignas(kLargestCacheLine) {
    std::atomic<int64_t> next;
  } shares_[kMost];
};

inline int64_t threads_for(const Execution& execution, double worthwhile) {
  if (worthwhile < 2 || !execution.parallel) return 1;
  return int64_t(std::min({double(execution.threads()), worthwhile, double(Shares::kMost)}));
}

inline thread_local int64_t parallel_launches = 0;  // that this thread has made

// Each thread calls `work` with its queue. What one of them throws is thrown here, once all have ended.
template <class Work>
void share_out(const Execution& execution, int64_t threads, int64_t tasks, Work work) {
  if (!tasks) return;
  threads = std::min(threads, tasks);
  parallel_launches += threads > 1;
  struct Context {
    Shares shares;
    Work& work;
    std::atomic<bool> has_failed{false};
    std::exception_ptr error{};
  } context{{tasks, threads, execution}, work};
  const auto start = [](int64_t own, void* erased) {
    Context& all = *static_cast<Context*>(erased);
    try {
      Shares::Queue queue(all.shares, own);
      all.work(queue);
    } catch (...) {
      if (!all.has_failed.exchange(true)) all.error = std::current_exception();
    }
  };
  threads == 1 ? start(0, &context) : execution.parallel(threads, start, &context);
  if (context.shares.is_cancelled()) throw Interrupted{};
  if (context.error) std::rethrow_exception(context.error);
}

}  // namespace dvm
