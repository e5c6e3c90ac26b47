// What the depthwise and the stem kernel need for a task's channels, as float32 rows in the scratch memory.
#pragma once

#include "gemm/kernels/output_stage.h"
#include "ops/tasks.h"

namespace dvm {
namespace {

// It must be the first to take scratch memory, so that it stays in place from one task to the next.
struct Filters {
  Filters(const SlidingWindowTask& task, Allocator& scratch, int64_t pitch)
      : k(task.group * task.windows->kernel_area()),
        weights(scratch.take(k, pitch)),
        bias(scratch.take(1, pitch).data),
        finisher(task.stage, Finisher::take_memory(scratch, task.channels), task.channels,
                 task.has_weights || !scratch.memory) {
    if (task.has_weights || !scratch.memory) return;
    read(weights, task.weights, k, task.channels);
    task.bias.data ? read({bias, pitch}, task.bias, 1, task.channels) : zero_bytes(bias, 4 * task.channels);
  }

  const int64_t k;
  const Rows weights;  // a row for each value of K
  float* const bias;
  const Finisher finisher;
};

}  // namespace
}  // namespace dvm
