// Runs a tiled program. Nothing here touches Python.
#pragma once

#include "vm/library.h"
#include "vm/tiling.h"

namespace dvm {

// Calls `body` for member 0 on this thread, and for each other member on a thread of its own, if there is one for it.
using ParallelBody = void (*)(int64_t member, void* context);
using Parallel = void (*)(int64_t members, ParallelBody body, void* context);

// How to run a tiling. None of it bears on the result.
struct Execution {
  Parallel parallel;  // null: on the calling thread alone
  int64_t (*threads)() = nullptr;
  bool always_parallel = false;
  const CompiledSweep* sweeps = nullptr;
  bool helps = true;             // whether a thread that is done takes tasks from the shares of others
  bool is_interruptible = true;  // false inside a task, where the calling thread may be any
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

double work_of(const std::vector<Ready>& launches);

// Independent launches as one, whose threads share out the tasks of all. Returns how each has ended.
std::vector<Failure> execute(const std::vector<Ready>& launches, const Execution& execution);

}  // namespace dvm
