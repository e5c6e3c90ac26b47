// Runs a tiled program. Nothing here touches Python.
#pragma once

#include "vm/library.h"
#include "vm/tiling.h"

namespace dvm {

// The signature of torch_parallel_for.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                                void* context);

// How to run a tiling. None of it bears on the result.
struct Execution {
  ParallelFor parallel_for;  // null: on the calling thread alone
  int64_t (*threads)() = nullptr;
  bool always_parallel = false;
  const CompiledSweep* sweeps = nullptr;
};

Failure execute(const Program& program, const Tiling& tiling, void* const* tensors, const Scalar* scalars,
                const Execution& execution);

// A launch that has not begun.
struct Ready {
  const Program* program;
  std::shared_ptr<const Tiling> tiling;
  std::vector<void*> tensors;
  std::vector<Scalar> scalars;
  Execution execution;
};

double work_of(const std::vector<Ready>& stack);

// Independent launches as one, whose threads share out the tasks of all. Returns how each has ended.
std::vector<Failure> execute(const std::vector<Ready>& stack, const Execution& execution);

}  // namespace dvm
