// What the integers or float8 values of a quantized operand stand for.
#pragma once

#include "gemm/matrix.h"

namespace dvm {

constexpr int64_t kCodeBlock = 32;  // the values of K that are decoded together

// A value is (code - zero point) * scale + offset. `Quantization` in _ir/contractions.py describes the layouts.
// Integer products use only the zero points, and leave scaling to their epilogue.
struct Quantization {
  enum Codes { kInt8, kUInt8, kInt4, kUInt4, kFloat8E4M3, kFloat8E5M2 } codes = kInt8;
  int64_t group = INT64_MAX / 2;              // the values of K that share their factors; a multiple of kCodeBlock
  float zero_point = 0;                       // of the whole operand; it is added to those below
  DType rounding = DType::kFloat32;           // each value is rounded to this
  Matrix scales{}, zero_points{}, offsets{};  // a row for each of the operand's, and a column for each group
  const int32_t* uneven_groups = nullptr;     // the group of each value of K, if they are not `group` at a time

  DVM_INLINE int64_t codes_per_byte() const { return codes == kInt4 || codes == kUInt4 ? 2 : 1; }
};

}  // namespace dvm
