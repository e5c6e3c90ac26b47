// Sharing numbered tasks out among threads.
//
// Each thread starts on a share of its own, which is the same from launch to launch and so stays in
// its cache. One that is done helps the others, since cores are seldom equally fast.
#pragma once

#include <algorithm>
#include <atomic>

#include "vm/driver.h"
#include "vm/scratch.h"

namespace dvm {

class Shares {
 public:
  static constexpr int64_t kMost = 256;

  Shares(int64_t tasks, int64_t count) : tasks_(tasks), count_(count) {
    for (int64_t s = 0; s < count; ++s) shares_[s].next.store(start(s), std::memory_order_relaxed);
  }

  // One thread's way through the shares.
  class Queue {
   public:
    Queue(Shares& all, int64_t own) : all_(all), share_(own), end_(all.start(own + 1)), left_(all.count_) {}

    bool take(int64_t& task) {
      while (left_ && (task = all_.shares_[share_].next.fetch_add(1, std::memory_order_relaxed)) >= end_)
        --left_, share_ = (share_ + 1) % all_.count_, end_ = all_.start(share_ + 1);
      return left_;
    }

    bool has_more_after(int64_t task) const { return task + 1 < end_; }

   private:
    Shares& all_;
    int64_t share_, end_, left_;
  };

 private:
  int64_t start(int64_t share) const { return tasks_ / count_ * share + std::min(share, tasks_ % count_); }

  const int64_t tasks_, count_;
  struct alignas(kCacheLine) {
    std::atomic<int64_t> next;
  } shares_[kMost];
};

inline int64_t threads_for(const Execution& execution, double worthwhile) {
  if (worthwhile < 2 || !execution.parallel_for) return 1;
  return int64_t(std::min({double(execution.threads()), worthwhile, double(Shares::kMost)}));
}

inline thread_local int64_t parallel_launches = 0;  // that this thread has made

// Each thread calls `work` with its queue. False if the threads could not be started.
template <class Work>
bool share_out(const Execution& execution, int64_t threads, int64_t tasks, Work work) {
  if (!tasks) return true;
  threads = std::min(threads, tasks);
  parallel_launches += threads > 1;
  struct Context {
    Shares shares;
    Work& work;
  } context{{tasks, threads}, work};
  const auto start = [](int64_t own, int64_t, void* erased) {
    Context& all = *static_cast<Context*>(erased);
    Shares::Queue queue(all.shares, own);
    all.work(queue);
  };
  return threads == 1 ? (start(0, 1, &context), true) : !execution.parallel_for(0, threads, 1, start, &context);
}

}  // namespace dvm
