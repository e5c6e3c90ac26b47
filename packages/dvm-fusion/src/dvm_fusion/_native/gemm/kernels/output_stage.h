// Applies an OutputStage to sums that are still in registers, and stores them in the result's format.
#pragma once

#include "gemm/kernels/table.h"

namespace dvm {
namespace {

// The stage for one task. Its columns count from the task's first.
class Finisher {
 public:
  static Rows take_memory(Allocator& scratch, int64_t columns) { return scratch.take(3, padded(columns)); }

  // Widens the stage's vectors into the memory, unless `are_read` says that an earlier task has left them there.
  Finisher(const OutputStage& stage, Rows memory, int64_t columns, bool are_read = false) : stage_(stage) {
    if (!stage.has_vectors()) return;
    vectors_ = memory;
    const Matrix given[] = {stage.mean, stage.scale, stage.shift};
    const float neutral[] = {0.0f, 1.0f, -0.0f};
    for (int n = 0; n < 3 && !are_read; ++n) {
      if (!given[n].data || columns % kWidth) fill_floats(memory[n], neutral[n], padded(columns));
      if (given[n].data) read(memory.from(n, 0), given[n], 1, columns);
    }
  }

  // With vectors that are widened already, or null.
  Finisher(const OutputStage& stage, Rows vectors) : stage_(stage), vectors_(vectors) {}

  // Finishes the first `rows` of a register tile. `to` is its corner in the result, which lies in that column.
  template <class Format, int Height, int Vectors>
  DVM_INLINE void store_tile(Floats (&sums)[Height][Vectors], typename Format::Stored* to, int64_t pitch,
                             int64_t column, int64_t rows = Height) const {
    apply(sums, column, [&](int r, int v) __attribute__((always_inline)) {
      return r < rows ? load_widened<Format>(residual_at(to + r * pitch + v * kWidth)) : Floats{};
    });
    narrow<Format>(sums, to, pitch, rows);
  }

  // Does the same for sums in memory. `out` has dense rows, and may hold the sums.
  void store_block(Matrix out, Rows sums, int64_t column, int64_t rows, int64_t columns) const {
    DVM_ISA::store_block(stage_, vectors_.from(0, column).data, vectors_.pitch, out, matrix_of(sums), rows, columns);
  }

  // The rest are the parts of `store_tile`.
  template <class Stored>
  DVM_INLINE const Stored* residual_at(const Stored* result) const {
    return reinterpret_cast<const Stored*>(reinterpret_cast<uintptr_t>(result) + stage_.residual);
  }

  template <int Height, int Vectors, class Residual>
  DVM_INLINE void apply(Floats (&sums)[Height][Vectors], int64_t column, Residual residual) const {
    if (vectors_.data) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        const auto vector = [&](int n) { return load<Floats>(vectors_[n] + column + v * kWidth); };
        const Floats mean = vector(0), scale = vector(1), shift = vector(2);
#pragma GCC unroll 12
        for (int r = 0; r < Height; ++r) sums[r][v] = mad(sums[r][v] - mean, scale, shift);
      }
    }
    if (stage_.has_residual) {
#pragma GCC unroll 32
      for (int n = 0; n < Height * Vectors; ++n) sums[n / Vectors][n % Vectors] += residual(n / Vectors, n % Vectors);
    }
    if (stage_.clamps) {
      const auto low = splat<Floats>(stage_.low), high = splat<Floats>(stage_.high);
#pragma GCC unroll 32
      for (int n = 0; n < Height * Vectors; ++n)
        sums[n / Vectors][n % Vectors] = smaller(larger(sums[n / Vectors][n % Vectors], low), high);
    }
  }

  template <class Format, int Height, int Vectors>
  DVM_INLINE void narrow(Floats (&sums)[Height][Vectors], typename Format::Stored* to, int64_t pitch,
                         int64_t rows) const {
#if defined(DVM_HAS_BFLOAT16)
    if constexpr (std::is_same_v<Format, format::bfloat16>) {
      if (stage_.has_bfloat16_instructions) {
#pragma GCC unroll 12
        for (int r = 0; r < Height; ++r) {
#pragma GCC unroll 2
          for (int v = 0; v < Vectors; v += 2) {
            if (r >= rows) continue;
            const Floats pair = BFloat16::rounded(sums[r][v], sums[r][least(v + 1, Vectors - 1)]);
            v + 1 < Vectors ? store(to + r * pitch + v * kWidth, pair)
                            : store(to + r * pitch + v * kWidth, half(pair, 0));
          }
        }
        return;
      }
    }
#endif
#pragma GCC unroll 32
    for (int n = 0; n < Height * Vectors; ++n)
      if (n / Vectors < rows)
        store_narrowed<Format>(to + n / Vectors * pitch + n % Vectors * kWidth, sums[n / Vectors][n % Vectors]);
  }

 private:
  const OutputStage stage_;
  Rows vectors_{};  // the mean, the scale and the shift
};

// Where a block of a GEMM goes once its sums are complete. Without a finisher, they stay where they are.
struct Destination {
  const Finisher* finisher = nullptr;
  Matrix out{};
  int64_t column = 0;

  DVM_INLINE Destination from(int64_t row, int64_t first) const {
    return {finisher, out.from(row, first), column + first};
  }
};

}  // namespace
}  // namespace dvm
