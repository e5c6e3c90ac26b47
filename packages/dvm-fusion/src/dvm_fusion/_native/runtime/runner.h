// Runs a plan from its first step to its last.
#pragma once

#include "runtime/context.h"

namespace dvm {

class Runner {
 public:
  explicit Runner(const Description& description) : plan_(description) {}

  // Takes the inputs over, so that each is freed after its last use.
  host::Object run(std::vector<host::Object> inputs);

 private:
  std::unique_ptr<Context> take_context(const std::vector<Number>& symbols);
  void return_context(std::unique_ptr<Context> context);

  const Plan plan_;
  std::vector<std::unique_ptr<Context>> idle_;  // the latest is last; guarded by the host's lock
};

}  // namespace dvm
