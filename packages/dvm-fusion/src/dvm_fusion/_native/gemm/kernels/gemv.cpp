// GEMV: a matrix times up to three vectors. Memory bounds it, so the matrix is read once, in its own order.
#include "gemm/kernels/packing.h"

namespace dvm {
namespace {

constexpr int64_t kRowsAtOnce = 4096, kKAtOnce = 8192, kColumnsAtOnce = 512, kStreams = 4;
constexpr int64_t kAhead = 512;  // bytes

DVM_INLINE void fetch_ahead(const void* at, uintptr_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(at) + bytes), 0, 2);
}

// Adds the products for a row-major matrix. `sums` and `b` have a row for each column, and `b` ends in zeros.
template <class Format, int Columns>
void add_dot_products(Rows sums, Matrix a, Rows b, int64_t rows, int64_t length) {
  using Stored = typename Format::Stored;
  const auto whole = [](const Stored* at) __attribute__((always_inline)) { return load_widened<Format>(at); };
  // Each stream goes through rows that follow each other, which is what the processor's own prefetching expects.
  const int64_t apart = pieces(rows, kStreams);
  for (int64_t row = 0; row < apart; ++row) {
    const Stored* streams[kStreams];
    for (int r = 0; r < kStreams; ++r)
      streams[r] = static_cast<Stored*>(a.data) + least(row + r * apart, rows - 1) * a.row_stride;
    Floats partial[kStreams][Columns] = {};
    const auto add_products = [&](int64_t k, auto fetch) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int r = 0; r < kStreams; ++r) {
        const Floats factors = fetch(streams[r] + k);
#pragma GCC unroll 4
        for (int c = 0; c < Columns; ++c) partial[r][c] = mad(factors, load<Floats>(b[c] + k), partial[r][c]);
      }
    };
    constexpr int64_t kPerLine = 64 / sizeof(Stored);
    int64_t k = 0;
    for (; k + kPerLine <= length; k += kPerLine) {
#pragma GCC unroll 4
      for (int r = 0; r < kStreams; ++r) fetch_ahead(streams[r] + k, kAhead);
#pragma GCC unroll 8
      for (int64_t lane = 0; lane < kPerLine; lane += kWidth) add_products(k + lane, whole);
    }
    for (; k + kWidth <= length; k += kWidth) add_products(k, whole);
    if (k < length) add_products(k, [&](const Stored* at) { return load_first<Format>(at, length - k); });
#pragma GCC unroll 12
    for (int n = 0; n < kStreams * Columns; ++n)
      sums[n % Columns][row + n / Columns * apart] += fold_lanes(partial[n / Columns][n % Columns], kAdd);
  }
}

// Adds `Count` columns of a column-major matrix to the sums, each scaled by its element of `b`.
template <class Format, int Columns, int Count>
DVM_INLINE void add_columns(Rows sums, Matrix a, Rows b, int64_t rows) {
  using Stored = typename Format::Stored;
  Floats factors[Columns][Count];
  for (int n = 0; n < Columns * Count; ++n) factors[n / Count][n % Count] = splat<Floats>(b[n / Count][n % Count]);
  const auto add_products = [&](int64_t row, auto fetch) __attribute__((always_inline)) {
    Floats columns[Count];
#pragma GCC unroll 4
    for (int k = 0; k < Count; ++k) columns[k] = fetch(static_cast<Stored*>(a.data) + k * a.column_stride + row);
#pragma GCC unroll 4
    for (int c = 0; c < Columns; ++c) {
      Floats sum = load<Floats>(sums[c] + row);
#pragma GCC unroll 4
      for (int k = 0; k < Count; ++k) sum = mad(columns[k], factors[c][k], sum);
      store(sums[c] + row, sum);
    }
  };
  const uintptr_t ahead = Count * a.column_stride * sizeof(Stored);
  int64_t row = 0;
  for (; row + kWidth <= rows; row += kWidth) {
    add_products(row, [&](const Stored* at) {
      fetch_ahead(at, ahead);
      return load_widened<Format>(at);
    });
  }
  if (row < rows) add_products(row, [&](const Stored* at) { return load_first<Format>(at, rows - row); });
}

template <class Format, int Columns>
void add_scaled_columns(Rows sums, Matrix a, Rows b, int64_t rows, int64_t length, Rows partial) {
  for (int c = 0; c < Columns; ++c) std::memset(partial[c], 0, pieces(rows, kWidth) * sizeof(Floats));
  int64_t k = 0;
  for (; k + kStreams <= length; k += kStreams)
    add_columns<Format, Columns, kStreams>(partial, a.from(0, k), b.from(0, k), rows);
  for (; k < length; ++k) add_columns<Format, Columns, 1>(partial, a.from(0, k), b.from(0, k), rows);
  for (int c = 0; c < Columns; ++c)
    for (int64_t row = 0; row < rows; ++row) sums[c][row] += partial[c][row];
}

template <class Format, int Columns>
void multiply_rows(const GemmTask& task, int64_t row, int64_t rows, float* scratch) {
  const Rows sums{scratch, kRowsAtOnce + 16}, partial = sums.from(Columns, 0), b{partial[Columns], kKAtOnce + 16};
  if (task.bias.data) {
    read(sums, task.bias.from(row, task.column).transposed(), Columns, rows);
  } else {
    for (int c = 0; c < Columns; ++c) std::memset(sums[c], 0, rows * sizeof(float));
  }
  const Matrix a = task.a.matrix.from(row, 0);
  const int64_t step = a.column_stride == 1 ? kKAtOnce : kColumnsAtOnce;
  for (int64_t k = 0; k < task.k; k += step) {
    const int64_t length = least(step, task.k - k);
    for (int c = 0; c < Columns; ++c) store(b[c] + length / kWidth * kWidth, Floats{});
    read(b, task.b.matrix.from(task.column, k), Columns, length);
    if (a.column_stride == 1) {
      add_dot_products<Format, Columns>(sums, a.from(0, k), b, rows, length);
    } else {
      add_scaled_columns<Format, Columns>(sums, a.from(0, k), b, rows, length, partial);
    }
  }
  write(task.out.from(row, task.column).transposed(), sums, Columns, rows);
}

static_assert(kGemvColumns * (2 * kRowsAtOnce + kKAtOnce + 48) <= kGemvScratch);

}  // namespace

void DVM_ISA::gemv(const GemmTask& task, float* scratch) {
  if (task.a.form == GemmOperand::kQuantized || task.is_integer()) return quantized_gemv(task, scratch);
  with_operand_format(task.a.matrix.dtype, [&](auto format) {
    using Format = decltype(format);
    constexpr decltype(&multiply_rows<Format, 1>) kKernels[kGemvColumns] = {
        multiply_rows<Format, 1>, multiply_rows<Format, 2>, multiply_rows<Format, 3>};
    for (int64_t r = 0; r < task.rows; r += kRowsAtOnce)
      kKernels[task.columns - 1](task, task.row + r, least(kRowsAtOnce, task.rows - r), scratch);
  });
}

}  // namespace dvm
