// A whole matmul, shared out among the threads. Nothing here touches Python.
#pragma once

#include <optional>

#include "vm/driver.h"

namespace dvm {

// Torch's library is faster where the depth is less than this, or both sides of the result are.
constexpr int64_t kShortestMatmul = 32;

// out = a b + bias. Each is a matrix or a batch of them, and all have one dtype. The bias broadcasts.
struct Matmul {
  const InstructionSet& set;
  DType dtype;
  Operand a, b, out;
  std::optional<Operand> bias;

  bool beats_the_library() const;
  void run(const Execution& execution) const;
};

}  // namespace dvm
