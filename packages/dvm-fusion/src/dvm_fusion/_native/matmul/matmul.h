// A whole float32 mm, addmm or bmm, shared out among the threads. Nothing here touches Python.
#pragma once

#include "vm/driver.h"

namespace dvm {

struct Matmul {
  const InstructionSet& set;
  const Operand &a, &b, &out;
  const Operand* bias;  // may be null

  // False for thin shapes and odd strides, which torch's library handles better.
  bool suits_our_kernel() const;
  void run(const Execution& execution) const;
};

}  // namespace dvm
