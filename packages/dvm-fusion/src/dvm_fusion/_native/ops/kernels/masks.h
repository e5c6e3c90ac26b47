// What the two kernels of attention share: reading masks, and rows of scores that are wholly hidden.
#pragma once

#include "gemm/kernels/packing.h"
#include "ops/kernels/softmax.h"
#include "ops/tasks.h"

namespace dvm {
namespace {

struct Flag : format::Plain<uint8_t, float> {
  static DVM_INLINE float read(uint8_t x) { return x != 0; }
};

void read_mask(Rows to, Matrix from, int64_t rows, int64_t columns) {
  from.dtype == DType::kBool ? read_as<Flag>(to, from, rows, columns) : read(to, from, rows, columns);
}

// A row of scores whose largest is minus infinity has no weight at all.
DVM_INLINE Floats finite_top(Floats top) { return top == -kInfinity ? Floats{} : top; }

DVM_INLINE Floats log_sum(const AttentionTask& task, Floats top, float unit, Floats sum) {
  return task.mods ? (top * unit + vmath::log(sum)) * float(vmath::kLog2E) : finite_top(top) * unit + vmath::log(sum);
}

bool is_hidden(const AttentionTask& task, Span queries, Span keys) {
  return task.mods && task.mods->blocks_in(queries, keys) == ScoreMods::kEmpty;
}

}  // namespace
}  // namespace dvm
