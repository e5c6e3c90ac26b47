// A loop as machine code.
#pragma once

#include "jit/target.h"

namespace dvm::jit {

// Whether this process may run code that it has written. It is found out once.
bool has_executable_memory();

// Of those reductions whose running results a loop holds in registers.
int most_accumulators(MakeTarget make_target);

class Function {
 public:
  // It is empty if the loop is too large, or if memory is refused.
  Function(const Loop& loop, MakeTarget make_target);
  Function(const Function&) = delete;
  ~Function();

  explicit operator bool() const { return entry_; }
  bool takes_pairs() const { return takes_pairs_; }
  void operator()(Call& call) const { entry_(&call); }

 private:
  void* pages_ = nullptr;
  size_t bytes_ = 0;
  void (*entry_)(Call*) = nullptr;
  bool takes_pairs_ = false;
};

}  // namespace dvm::jit
