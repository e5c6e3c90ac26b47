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

}  // namespace dvm
