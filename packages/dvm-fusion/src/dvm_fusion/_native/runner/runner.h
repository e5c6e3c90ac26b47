// Runs a plan from its first step to its last.
#pragma once

#include "runner/context.h"

namespace dvm {

class Runner {
 public:
  explicit Runner(Plan plan) : plan_(std::move(plan)) {}

  // Takes the inputs over, so that each is freed after its last use.
  Owned run(std::vector<Owned> inputs);

 private:
  std::unique_ptr<Context> take_context(const std::vector<Owned>& symbols);
  void return_context(std::unique_ptr<Context> context);

  const Plan plan_;
  std::vector<std::unique_ptr<Context>> idle_;  // the latest is last; guarded by the GIL
};

}  // namespace dvm
