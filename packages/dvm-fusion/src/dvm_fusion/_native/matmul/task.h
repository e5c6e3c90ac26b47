// One thread's share of a matmul. Terms are summed in float32, in an order that follows from the
// whole matmul's shape and strides, so it does not matter who computes an element.
#pragma once

#include "vm/machine.h"

namespace dvm {

// float32, bfloat16 or float16.
struct Matrix {
  void* data;
  DType dtype;
  int64_t down, along;  // strides

  bool is_float() const { return dtype == DType::kFloat32; }
  int64_t element_bytes() const { return is_float() ? 4 : 2; }
  bool has_float_rows() const { return is_float() && along == 1; }
  float* floats() const { return static_cast<float*>(data); }
  Matrix transposed() const { return {data, dtype, along, down}; }

  // A matrix that is absent stays so.
  Matrix from(int64_t row, int64_t column) const {
    if (!data) return *this;
    return {static_cast<char*>(data) + (row * down + column * along) * element_bytes(), dtype, down, along};
  }
};

// out = a b + bias, where the bias may be absent. `a` is read an element at a time, in place if it
// has float rows. `b` is packed, and read as vectors.
struct MatmulTask {
  Matrix a, b, bias, out;
  int64_t rows, columns, depth;

  MatmulTask transposed() const {
    return {b.transposed(), a.transposed(), bias.transposed(), out.transposed(), columns, rows, depth};
  }

  MatmulTask part(int64_t row, int64_t column, int64_t height, int64_t width) const {
    return {a.from(row, 0), b.from(0, column), bias.from(row, column), out.from(row, column), height, width, depth};
  }
};

constexpr int64_t kGroupRows = 24;           // a whole number of strips, and of squares to transpose
constexpr int64_t kThinColumns = 3;          // up to so many, `a` is streamed through and nothing is packed
constexpr int64_t kBlockDepth = 512;         // the most terms that are summed one after another
constexpr int64_t kMatmulScratch = 3 << 18;  // floats

}  // namespace dvm
