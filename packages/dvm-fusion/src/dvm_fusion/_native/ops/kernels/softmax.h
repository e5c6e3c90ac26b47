// What attention and its backward share of the softmax.
#pragma once

#include "gemm/kernels/packing.h"
#include "simd/vmath.h"

namespace dvm {
namespace {

constexpr float kInfinity = __builtin_inff();

// 2^x for x <= 0 or NaN. It gives 0 in place of subnormals, which would slow the next product down.
DVM_INLINE Floats power_of_two(Floats x) {
  constexpr float kShift = vmath::kRounder<Floats> + 127;
  x = larger(x, splat<Floats>(-127));
  const Floats shifted = x + kShift;
  return vmath::polynomial(x - (shifted - kShift), 1.0f, 6.931469776e-01f, 2.402224201e-01f, 5.550733769e-02f,
                           9.671517535e-03f, 1.326473524e-03f) *
         (Floats)((Words)shifted << 23);
}

}  // namespace
}  // namespace dvm
