// The innermost loop of every contraction: a strip of rows times a panel of columns, summed in registers.
#pragma once

#include <array>

#include "microkernels/prefetcher.h"
#include "microkernels/words.h"

namespace dvm {
namespace {

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kPanelVectors = 4, kRegisters = 32;
#else
constexpr int kPanelVectors = 2, kRegisters = 16;
#endif
constexpr int64_t kPanel = kPanelVectors * kWidth;
constexpr int kMostStripRows = 12;
constexpr int64_t kLongestSum = 576;  // in words; a longer one is made in two halves, which rounds less

// The sums leave a register for each vector of the panel, and one for the strip's word.
constexpr int strip_rows(int64_t vectors) { return vectors == 1 ? kMostStripRows : 9 * vectors < kRegisters ? 8 : 6; }

// Some words of each row of a group, where rows lie in pieces, as a window's taps do.
struct Piece {
  int64_t words;
  const float* rows[kMostGroupRows];
};

struct Strips {
  Rows rows;
  const Piece* pieces = nullptr;  // in place of `rows`; together they have at most kLongestSum words
  int64_t first = 0;              // among their rows

  Strips from(int64_t row, int64_t word) const { return {rows.from(row, word), pieces, first + row}; }
};

// out = a panel + addend, where the addend may be absent.
template <class Terms, int Height, int Vectors>
void multiply_strip(const Strips& a, Rows panel, int64_t words, const Rows& addend, const Rows& out,
                    Prefetchers& prefetchers) {
  Floats sums[Height][Vectors] = {};
  if (prefetchers.fetches_out)
#pragma GCC unroll 32
    for (int v = 0; v < Height * Vectors; ++v) fetch_for_writing(out[v / Vectors] + v % Vectors * kWidth);
  const int64_t turn = prefetchers.words_per_turn;
  for (const Piece* piece = a.pieces; words; piece += bool(piece)) {
    const int64_t length = piece ? piece->words : words;
    const float* rows[Height];
#pragma GCC unroll 12
    for (int r = 0; r < Height; ++r) rows[r] = piece ? piece->rows[a.first + r] : a.rows[r];
    for (int64_t k = 0; k < length;) {
      prefetchers.soon.take_turn(), prefetchers.later.take_turn();
      for (const int64_t end = least(k + turn, length); k < end; ++k, panel.data += panel.pitch) {
        Floats b[Vectors];
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) b[v] = load<Floats>(panel.data + v * kWidth);
#pragma GCC unroll 12
        for (int r = 0; r < Height; ++r) {
          const auto word = (Floats)splat<Words>(load<uint32_t>(rows[r] + k));
#pragma GCC unroll 4
          for (int v = 0; v < Vectors; ++v) sums[r][v] = Terms::add_products(sums[r][v], word, b[v]);
        }
      }
    }
    words -= length;
  }
  const Rows from = addend, to = out;
#pragma GCC unroll 32
  for (int v = 0; v < Height * Vectors; ++v) {
    const int r = v / Vectors, c = v % Vectors * kWidth;
    const Floats sum = sums[r][v % Vectors];
    store(to[r] + c, from.data ? sum + load<Floats>(from[r] + c) : sum);
  }
}

template <class Terms, size_t... Shape>
constexpr auto strip_kernels(std::index_sequence<Shape...>) {
  constexpr auto height = [](int shape) {
    const int rows = shape / kPanelVectors + 1, tallest = strip_rows(shape % kPanelVectors + 1);
    return rows < tallest ? rows : tallest;
  };
  return std::array{&multiply_strip<Terms, height(Shape), Shape % kPanelVectors + 1>...};
}
template <class Terms>
constexpr auto kStripKernels = strip_kernels<Terms>(std::make_index_sequence<kMostStripRows * kPanelVectors>{});

// Panels of one width, which is a whole number of vectors. The last may be partly filled.
struct Panels {
  Rows first;
  int64_t distance;

  int64_t width() const { return first.pitch; }
  Panels from(int64_t word) const { return {first.from(word, 0), distance}; }
};

// Each row of `a` times each column of the panels. It touches nothing beyond `columns`.
template <class Terms>
void multiply_panels(Strips a, Panels panels, Rows addend, Rows out, int64_t rows, int64_t columns, int64_t words,
                     Prefetchers& prefetchers) {
  const int64_t strip = strip_rows(pieces(least(panels.width(), columns), kWidth));
  const int64_t run = words > kLongestSum ? (words + 1) / 2 : words;
  for (int64_t row = 0, height; row < rows; row += height) {
    // Two strips of middling height are faster than a full one and a sliver.
    height = rows - row <= strip ? rows - row : least(strip, (rows - row + 1) / 2);
    Rows panel = panels.first;
    for (int64_t column = 0; column < columns; column += panel.pitch, panel.data += panels.distance) {
      const int64_t width = least(panel.pitch, columns - column);
      const auto once = kStripKernels<Terms>[(height - 1) * kPanelVectors + (width - 1) / kWidth];
      const auto kernel = [&](Rows first_addend, Rows sums) __attribute__((always_inline)) {
        int64_t k = 0;
        do once(a.from(row, k), panel.from(k, 0), least(run, words - k), k ? sums : first_addend, sums, prefetchers);
        while ((k += run) < words);
      };
      const Rows from = addend.from(row, column), to = out.from(row, column);
      if (width % kWidth == 0) {
        kernel(from, to);
        continue;
      }
      alignas(64) float memory[kMostStripRows * kPanel];
      const Rows edge{memory, kPanel};
      for (int64_t r = 0; r < height && from.data; ++r)
        for (int64_t c = 0; c < width; c += kWidth)
          store(edge[r] + c, load_bytes(from[r] + c, 4 * least(kWidth, width - c)));
      kernel(from.data ? edge : Rows{}, edge);
      for (int64_t r = 0; r < height; ++r) copy_bytes(to[r], edge[r], 4 * width);
    }
  }
}

// The lanes past the last column are computed on too, and leftovers that read as subnormals would be slow.
DVM_INLINE void clear_padding(Rows panel, int64_t columns, int64_t words) {
  for (int64_t k = 0; k < words && columns % kWidth; ++k) store(panel[k] + columns / kWidth * kWidth, Floats{});
}

}  // namespace
}  // namespace dvm
