// float32 matmul. Each element's terms are added in one order, whoever computes it.
#pragma once

#include <cstdint>

namespace dvm {

struct Matrix {
  float* data;
  int64_t down, along;  // strides
};

// out = a b + bias, where the bias may be null. The rows of `out` and of the bias are in order.
struct MatmulTask {
  Matrix a, b, bias, out;
  int64_t rows, columns, depth;
};

// Anything thinner does not repay the packing.
constexpr int64_t kFewestRows = 4, kFewestColumns = 32, kLeastDepth = 32;

// The blocks that are copied together, so that they stay in the caches.
constexpr int64_t kBlockRows = 192, kBlockColumns = 1024, kBlockDepth = 256;
constexpr int64_t kPackedPitch = kBlockDepth + 16;  // not a power of two, or the rows would share cache sets
constexpr int64_t kMatmulScratch = kBlockRows * kPackedPitch + kBlockDepth * kBlockColumns;  // floats
constexpr int64_t kStripRows = 6;

}  // namespace dvm
