// The innermost loop of a matmul: a strip of rows times a packed panel of columns, summed in registers.
#pragma once

#include <array>

#include "matmul/packing.h"

namespace dvm {
namespace {

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kPanelVectors = 4, kRegisters = 32;
#else
constexpr int kPanelVectors = 2, kRegisters = 16;
#endif
constexpr int64_t kPanel = kPanelVectors * kWidth;
constexpr int kMostStripRows = 8;

// The sums leave a register for each vector of the panel, and one for the strip's element.
constexpr int strip_rows(int64_t vectors) { return (kMostStripRows + 1) * vectors < kRegisters ? kMostStripRows : 6; }

// Brings a block into L2 a few lines at a time, so that the wait for memory hides behind arithmetic.
class Prefetcher {
 public:
  static constexpr int64_t kTermsPerTurn = 32;

  Prefetcher() = default;
  Prefetcher(Matrix block, int64_t rows, int64_t columns, int64_t turns) {
    if (block.along != 1) block = block.transposed(), std::swap(rows, columns);
    if (block.along != 1 || rows <= 0 || columns <= 0 || turns <= 0) return;
    const int64_t bytes = block.element_bytes();
    run_ = reinterpret_cast<uintptr_t>(block.data), pitch_ = block.down * bytes, length_ = columns * bytes;
    runs_ = rows, lines_per_turn_ = least(pieces(rows * pieces(length_, kLine), turns), kMostLinesPerTurn);
  }

  DVM_INLINE void take_turn() {
    for (int64_t n = 0; n < lines_per_turn_ && runs_; ++n) {
      __builtin_prefetch(reinterpret_cast<const void*>(run_ + done_), 0, 2);
      if ((done_ += kLine) >= length_) done_ = 0, run_ += pitch_, --runs_;
    }
  }

 private:
  static constexpr int64_t kLine = 64, kMostLinesPerTurn = 32;
  uintptr_t run_ = 0;
  int64_t pitch_ = 0, length_ = 0, done_ = 0, runs_ = 0, lines_per_turn_ = 0;
};

struct Prefetchers {
  Prefetcher strip, block;
};

// out = a panel + addend, where the addend may be absent.
template <int Height, int Vectors>
void multiply_strip(Rows a, const float* panel, int64_t depth, Rows addend, Rows out, Prefetchers& prefetchers) {
  Floats sums[Height][Vectors] = {};
#pragma GCC unroll 32
  for (int v = 0; v < Height * Vectors; ++v) __builtin_prefetch(out[v / Vectors] + v % Vectors * kWidth, 1);
  for (int64_t k = 0; k < depth;) {
    prefetchers.strip.take_turn(), prefetchers.block.take_turn();
#pragma GCC unroll 2
    for (const int64_t end = least(k + Prefetcher::kTermsPerTurn, depth); k < end; ++k, panel += Vectors * kWidth) {
      Floats b[Vectors];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) b[v] = load<Floats>(panel + v * kWidth);
#pragma GCC unroll 8
      for (int r = 0; r < Height; ++r) {
        const Floats factor = splat<Floats>(a[r][k]);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) sums[r][v] = mad(factor, b[v], sums[r][v]);
      }
    }
  }
#pragma GCC unroll 32
  for (int v = 0; v < Height * Vectors; ++v) {
    const int r = v / Vectors, c = v % Vectors * kWidth;
    const Floats sum = sums[r][v % Vectors];
    store(out[r] + c, addend.data ? sum + load<Floats>(addend[r] + c) : sum);
  }
}

template <size_t... Shape>
constexpr auto strip_kernels(std::index_sequence<Shape...>) {
  constexpr auto height = [](int shape) {
    const int rows = shape / kPanelVectors + 1, most = strip_rows(shape % kPanelVectors + 1);
    return rows < most ? rows : most;
  };
  return std::array{&multiply_strip<height(Shape), Shape % kPanelVectors + 1>...};
}
constexpr auto kStripKernels = strip_kernels(std::make_index_sequence<kMostStripRows * kPanelVectors>{});

// Lays `b` out in panels, each a whole number of vectors wide.
void pack_panels(float* to, Matrix b, int64_t depth, int64_t columns) {
  for (int64_t column = 0; column < columns; column += kPanel, to += kPanel * depth) {
    const int64_t width = least(kPanel, columns - column);
    const Rows panel{to, pieces(width, kWidth) * kWidth};
    if (width < panel.pitch)
      for (int64_t k = 0; k < depth; ++k) store(panel[k + 1] - kWidth, Floats{});
    read(panel, b.from(0, column), depth, width);
  }
}

// One strip times every panel. It touches nothing beyond `columns`.
DVM_INLINE void multiply_panels(Rows a, const float* panels, Rows addend, Rows out, int64_t rows, int64_t columns,
                                int64_t depth, Prefetchers& prefetchers) {
  for (int64_t column = 0; column < columns; column += kPanel, panels += kPanel * depth) {
    const int64_t width = least(kPanel, columns - column);
    const auto kernel = kStripKernels[(rows - 1) * kPanelVectors + (width - 1) / kWidth];
    if (width % kWidth == 0) {
      kernel(a, panels, depth, addend.from(0, column), out.from(0, column), prefetchers);
      continue;
    }
    float memory[kMostStripRows * kPanel];
    const Rows edge{memory, kPanel};
    kernel(a, panels, depth, {}, edge, prefetchers);
    for (int64_t r = 0; r < rows; ++r)
      for (int64_t c = 0; c < width; ++c)
        out[r][column + c] = addend.data ? edge[r][c] + addend[r][column + c] : edge[r][c];
  }
}

}  // namespace
}  // namespace dvm
