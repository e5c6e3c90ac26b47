// Copies between a matrix of any dtype and strides, and float32 rows.
#pragma once

#include "math/formats.h"
#include "math/transpose.h"
#include "matmul/task.h"

namespace dvm {
namespace {

constexpr int64_t kWidth = kLanes<Floats>;

DVM_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
DVM_INLINE int64_t pieces(int64_t length, int64_t piece) { return (length + piece - 1) / piece; }

// Cuts `length` into as few pieces of at most `most` as it can, all but the last alike and a multiple of `unit`.
DVM_INLINE int64_t even_piece(int64_t length, int64_t most, int64_t unit) {
  return length ? pieces(pieces(length, pieces(length, most)), unit) * unit : unit;
}

struct Rows {
  float* data;
  int64_t pitch;

  DVM_INLINE float* operator[](int64_t row) const { return data + row * pitch; }
  DVM_INLINE Rows from(int64_t row, int64_t column) const { return {data ? (*this)[row] + column : data, pitch}; }
};

DVM_INLINE Rows rows_of(Matrix matrix) { return {matrix.floats(), matrix.down}; }

template <class Run>
DVM_INLINE void with_format(DType dtype, Run run) {
  dtype == DType::kFloat32    ? run(format::float32{})
  : dtype == DType::kBFloat16 ? run(format::bfloat16{})
                              : run(format::float16{});
}

template <class Format>
DVM_INLINE Floats load_widened(const typename Format::Stored* from) {
  if constexpr (Format::kAsIs) return load<Floats>(from);
  float widened[kWidth];
  format::read_run<Format>(widened, from, kWidth);
  return load<Floats>(widened);
}

// Half precision is transposed as float32, so many elements of each row at a time.
constexpr int64_t kTransposedRun = 128;

template <class Format>
void read_as(Rows to, Matrix from, int64_t rows, int64_t columns) {
  const auto* data = static_cast<const typename Format::Stored*>(from.data);
  if (from.along == 1) {
    for (int64_t r = 0; r < rows; ++r, data += from.down) {
      int64_t c = 0;
      for (; c + kWidth <= columns; c += kWidth) store(to[r] + c, load_widened<Format>(data + c));
      for (; c < columns; ++c) to[r][c] = Format::read(data[c]);
    }
  } else if (from.along == 0) {
    for (int64_t r = 0; r < rows; ++r) {
      const float value = Format::read(data[r * from.down]);
      for (int64_t c = 0; c < columns; ++c) to[r][c] = value;
    }
  } else if (from.down != 1) {
    for (int64_t r = 0; r < rows; ++r)
      for (int64_t c = 0; c < columns; ++c) to[r][c] = Format::read(data[r * from.down + c * from.along]);
  } else if constexpr (Format::kAsIs) {
    transpose(to.data, to.pitch, data, from.along, rows, columns);
  } else {
    float widened[kSquare * kTransposedRun];
    for (int64_t c = 0; c < columns; c += kSquare) {
      for (int64_t r = 0; r < rows; r += kTransposedRun) {
        const int64_t width = least(kSquare, columns - c), height = least(kTransposedRun, rows - r);
        read_as<Format>({widened, kTransposedRun}, from.from(r, c).transposed(), width, height);
        transpose(to[r] + c, to.pitch, widened, kTransposedRun, height, width);
      }
    }
  }
}

template <class Format>
void write_as(Matrix to, Rows from, int64_t rows, int64_t columns) {
  auto* data = static_cast<typename Format::Stored*>(to.data);
  if (to.along == 1) {
    for (int64_t r = 0; r < rows; ++r) format::write_run<Format>(data + r * to.down, from[r], columns);
  } else if (to.down != 1) {
    for (int64_t r = 0; r < rows; ++r)
      for (int64_t c = 0; c < columns; ++c) data[r * to.down + c * to.along] = Format::write(from[r][c]);
  } else if constexpr (Format::kAsIs) {
    for (int64_t c = 0; c < columns; c += kSquare)
      transpose(data + c * to.along, to.along, from.data + c, from.pitch, least(kSquare, columns - c), rows);
  } else {
    float turned[kSquare * kTransposedRun];
    for (int64_t c = 0; c < columns; c += kSquare) {
      for (int64_t r = 0; r < rows; r += kTransposedRun) {
        const int64_t width = least(kSquare, columns - c), height = least(kTransposedRun, rows - r);
        transpose(turned, kTransposedRun, from[r] + c, from.pitch, width, height);
        write_as<Format>(to.from(r, c).transposed(), {turned, kTransposedRun}, width, height);
      }
    }
  }
}

DVM_INLINE void read(Rows to, Matrix from, int64_t rows, int64_t columns) {
  if (!columns) return;  // a broadcast row then has no element to repeat
  with_format(from.dtype, [&](auto format) { read_as<decltype(format)>(to, from, rows, columns); });
}

DVM_INLINE void write(Matrix to, Rows from, int64_t rows, int64_t columns) {
  with_format(to.dtype, [&](auto format) { write_as<decltype(format)>(to, from, rows, columns); });
}

}  // namespace
}  // namespace dvm
