// Applies an OutputStage to sums that a kernel has left in memory.
#include "gemm/kernels/output_stage.h"

namespace dvm {
namespace {

// So many rows of sums, and where they go.
template <class Format, int Height>
struct Strip {
  const Finisher& finisher;
  typename Format::Stored* to;
  int64_t pitch;
  Rows sums;

  DVM_INLINE void store(int64_t columns) const {
    int64_t column = 0;
    for (; column + 2 * kWidth <= columns; column += 2 * kWidth) store_vectors<2>(column);
    if (column + kWidth <= columns) store_vectors<1>(column), column += kWidth;
    if (column < columns) store_rest(column, columns - column);
  }

  template <int Vectors>
  DVM_INLINE void store_vectors(int64_t column) const {
    Floats tile[Height][Vectors];
#pragma GCC unroll 8
    for (int n = 0; n < Height * Vectors; ++n)
      tile[n / Vectors][n % Vectors] = load<Floats>(sums[n / Vectors] + column + n % Vectors * kWidth);
    finisher.store_tile<Format>(tile, to + column, pitch, column);
  }

  // Touches nothing past so many columns, which are fewer than a vector has.
  DVM_INLINE void store_rest(int64_t column, int64_t count) const {
    constexpr int64_t kPitch = kVectorBytes / sizeof *to;
    Floats tile[Height][1];
    typename Format::Stored narrowed[Height * kPitch] = {};
#pragma GCC unroll 4
    for (int r = 0; r < Height; ++r) tile[r][0] = load_bytes(sums[r] + column, 4 * count);
    finisher.apply(tile, column, [&](int r, int) {
      return load_first<Format>(finisher.residual_at(to + r * pitch + column), count);
    });
    finisher.narrow<Format>(tile, narrowed, kPitch, Height);
#pragma GCC unroll 4
    for (int r = 0; r < Height; ++r)
      store_bytes(to + r * pitch + column, load<Floats>(narrowed + r * kPitch), count * sizeof *to);
  }
};

}  // namespace

void DVM_ISA::store_block(const OutputStage& stage, float* vectors, int64_t pitch, Matrix out, Matrix sums,
                          int64_t rows, int64_t columns) {
  const Finisher finisher(stage, {vectors, pitch});
  with_format(out.dtype, [&](auto format) __attribute__((always_inline)) {
    using Format = decltype(format);
    auto* const to = static_cast<typename Format::Stored*>(out.data);
    int64_t r = 0;
    for (; r + 4 <= rows; r += 4)
      Strip<Format, 4>{finisher, to + r * out.row_stride, out.row_stride, rows_of(sums).from(r, 0)}.store(columns);
    for (; r < rows; ++r)
      Strip<Format, 1>{finisher, to + r * out.row_stride, out.row_stride, rows_of(sums).from(r, 0)}.store(columns);
  });
}

}  // namespace dvm
