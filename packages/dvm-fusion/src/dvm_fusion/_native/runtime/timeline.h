// Timing plans as a machine with more cores would divide them. While a Timeline lives, the plans of its thread are cut
// for that many threads, and this thread runs each one's share in turn. benchmarks/scaling.py predicts from the times.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "vm/driver.h"

namespace dvm {

class Timeline {
 public:
  struct Step {
    std::string name;
    double seconds;                             // its launches included
    std::vector<std::vector<double>> launches;  // the seconds of each share
  };

  explicit Timeline(int64_t threads) : threads_(threads) { current = this; }
  Timeline(const Timeline&) = delete;
  ~Timeline() { current = nullptr; }

  static Execution execution() {
    Execution made{in_turn, [] { return current->threads_; }};
    return made.helps = false, made;
  }

  // `name` is called after `run`.
  template <class Run, class Name>
  void time_step(Run run, Name name) {
    const double seconds = seconds_of(run);
    steps.push_back({name(), seconds, std::move(launches_)}), launches_.clear();
  }

  static inline thread_local Timeline* current = nullptr;
  std::vector<Step> steps;

 private:
  template <class Run>
  static double seconds_of(Run run) {
    const auto start = std::chrono::steady_clock::now();
    run();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  static void in_turn(int64_t members, ParallelBody body, void* context) {
    std::vector<double>& shares = current->launches_.emplace_back(members);
    for (int64_t member = 0; member < members; ++member) shares[member] = seconds_of([&] { body(member, context); });
  }

  const int64_t threads_;
  std::vector<std::vector<double>> launches_;  // of the step that is running
};

}  // namespace dvm
