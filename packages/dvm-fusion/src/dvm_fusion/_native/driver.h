// Runs a planned program. Nothing here touches Python.
#pragma once

#include "plan.h"

namespace dvm {

// The signature of torch_parallel_for.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                                void* context);

// `parallel_for` may be null, to run on the calling thread alone.
Failure execute(const Program& program, const Plan& plan, void* const* tensors, const Scalar* scalars,
                ParallelFor parallel_for);

}  // namespace dvm
