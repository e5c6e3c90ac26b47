// The innermost loop of every contraction: MR rows of A times NR columns of B, summed in registers.
#pragma once

#include "gemm/kernels/prefetcher.h"
#include "gemm/kernels/table.h"

namespace dvm {
namespace {

constexpr int64_t kLongestSum = 576;  // in words; a longer sum is made in two halves, which rounds less

// One run of K values in each of the rows of A. A convolution has one run for each filter position.
struct IndirectRun {
  int64_t words;
  const float* rows[kMostMC];
};

// Rows of words, given either by a pointer and a pitch, or indirectly as runs.
struct PackedA {
  Rows rows;
  const IndirectRun* runs = nullptr;  // together they have at most kLongestSum words
  int64_t first_row = 0;              // within each run

  PackedA from(int64_t row, int64_t word) const { return {rows.from(row, word), runs, first_row + row}; }
};

// Panels of one width, which is a whole number of vectors. The last may be partly filled.
struct PackedB {
  Rows first;
  int64_t distance;  // the words from one panel to the next

  int64_t width() const { return first.pitch; }
  PackedB from(int64_t word) const { return {first.from(word, 0), distance}; }
};

// The words from one value of K to the next, in a row of A.
template <class Row>
constexpr int64_t kStepOfA = 1;

// Whether the row can multiply by one lane of a vector of A, whose words then have to lie side by side.
template <class Row>
constexpr bool kByLane = kIsNeon && kStepOfA<Row> == 1 && !std::is_same_v<Row, Int16>;

// Adds the products of the words from that lane on, with one row of the panel for each.
template <class Row, int Lane, int MR, int Vectors>
DVM_INLINE void add_by_lane(Floats (&sums)[MR][Vectors], const Floats (&words)[MR], Rows& panel) {
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) {
    const Floats b = load<Floats>(panel.data + v * kWidth);
#pragma GCC unroll 12
    for (int r = 0; r < MR; ++r) sums[r][v] = Row::template multiply_add_by_lane<Lane>(sums[r][v], words[r], b);
  }
  panel.data += panel.pitch;
  if constexpr (Lane + 1 < kWidth) add_by_lane<Row, Lane + 1>(sums, words, panel);
}

// Computes one register tile: out = A panel + addend, where the addend may be absent.
template <class Row, int MR, int Vectors>
DVM_INLINE void compute_tile(const PackedA& a, Rows panel, int64_t words, const Rows& addend, const Rows& out,
                             Prefetchers& prefetchers) {
  using Sums = typename Row::Sums;
  Floats sums[MR][Vectors] = {};
  if (prefetchers.fetches_out)
#pragma GCC unroll 32
    for (int v = 0; v < MR * Vectors; ++v) fetch_for_writing(out[v / Vectors] + v % Vectors * kWidth);
  const int64_t turn = prefetchers.words_per_turn;
  for (const IndirectRun* run = a.runs; words; run += bool(run)) {
    const int64_t length = run ? run->words : words;
    const float* rows[MR];
#pragma GCC unroll 12
    for (int r = 0; r < MR; ++r) rows[r] = run ? run->rows[a.first_row + r] : a.rows[r];
    for (int64_t k = 0; k < length;) {
      prefetchers.soon.take_turn(), prefetchers.later.take_turn();
      const int64_t end = least(k + turn, length);
      if constexpr (kByLane<Row>) {
        for (; k + kWidth <= end; k += kWidth) {
          Floats words[MR];
#pragma GCC unroll 12
          for (int r = 0; r < MR; ++r) words[r] = load<Floats>(rows[r] + k);
          add_by_lane<Row, 0>(sums, words, panel);
        }
      }
      for (; k < end; ++k, panel.data += panel.pitch) {
        Floats b[Vectors];
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) b[v] = load<Floats>(panel.data + v * kWidth);
#pragma GCC unroll 12
        for (int r = 0; r < MR; ++r) {
          const auto word = (Floats)splat<Words>(load<uint32_t>(rows[r] + k * kStepOfA<Row>));
#pragma GCC unroll 4
          for (int v = 0; v < Vectors; ++v) sums[r][v] = Row::multiply_add(sums[r][v], word, b[v]);
        }
      }
    }
    words -= length;
  }
  const Rows from = addend, to = out;
#pragma GCC unroll 32
  for (int v = 0; v < MR * Vectors; ++v) {
    const int r = v / Vectors, c = v % Vectors * kWidth;
    const auto sum = (Sums)sums[r][v % Vectors];
    store(to[r] + c, from.data ? sum + load<Sums>(from[r] + c) : sum);
  }
}

template <class Row, int MR, int Vectors>
void microkernel(const PackedA& a, Rows panel, int64_t words, const Rows& addend, const Rows& out,
                 Prefetchers& prefetchers) {
  compute_tile<Row, MR, Vectors>(a, panel, words, addend, out, prefetchers);
}

// Computes a block of full tiles without a call for each, which counts where K is short.
template <class Row>
__attribute__((noinline)) void full_tiles(Rows a, PackedB b, Rows addend, Rows out, int64_t rows, int64_t columns,
                                          int64_t words, Prefetchers& prefetchers) {
  constexpr int kMR = mr_for(kNRVectors);
  for (; rows; rows -= kMR, a.data += kMR * a.pitch, addend = addend.from(kMR, 0), out.data += kMR * out.pitch) {
    float* panel = b.first.data;
    for (int64_t column = 0; column < columns; column += kNR, panel += b.distance)
      compute_tile<Row, kMR, kNRVectors>({a}, {panel, kNR}, words, addend.from(0, column),
                                         {out.data + column, out.pitch}, prefetchers);
  }
}

// The micro-kernel for each size of tile, by (rows - 1) * kNRVectors + vectors - 1. Edges take the smaller ones.
template <class Row, class Sizes = std::make_integer_sequence<int, kMostMR * kNRVectors>>
struct Tiles;

template <class Row, int... Size>
struct Tiles<Row, std::integer_sequence<int, Size...>> {
  static constexpr int vectors(int size) { return size % kNRVectors + 1; }
  static constexpr int rows(int size) {
    return size / kNRVectors < mr_for(vectors(size)) ? size / kNRVectors + 1 : mr_for(vectors(size));
  }
  static constexpr decltype(&microkernel<Row, 1, 1>) kKernels[] = {microkernel<Row, rows(Size), vectors(Size)>...};
};

// Computes out = A B + addend, tile by tile. It touches nothing beyond `columns`.
template <class Row>
void macrokernel(PackedA a, PackedB b, Rows addend, Rows out, int64_t rows, int64_t columns, int64_t words,
                 Prefetchers& prefetchers) {
  const int64_t mr = mr_for(pieces(least(b.width(), columns), kWidth));
  const int64_t run = words > kLongestSum ? (words + 1) / 2 : words;
  // The last two tiles of a column may share their rows, as below.
  const bool has_full_tiles = !a.runs && run == words && b.width() == kNR && columns >= kNR;
  const int64_t full_rows = has_full_tiles ? most(rows / mr - (rows % mr != 0), 0) * mr : 0;
  const int64_t full_columns = columns / kNR * kNR;
  if (full_rows) full_tiles<Row>(a.rows, b, addend, out, full_rows, full_columns, words, prefetchers);
  for (int64_t row = full_columns == columns ? full_rows : 0, height; row < rows; row += height) {
    // Two tiles of middling height are faster than a full one and a sliver.
    height = rows - row <= mr ? rows - row : least(mr, (rows - row + 1) / 2);
    const int64_t first = row < full_rows ? full_columns : 0;
    Rows panel{b.first.data + first / kNR * b.distance, b.width()};
    for (int64_t column = first; column < columns; column += panel.pitch, panel.data += b.distance) {
      const int64_t width = least(panel.pitch, columns - column);
      const auto once = Tiles<Row>::kKernels[(height - 1) * kNRVectors + (width - 1) / kWidth];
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
      alignas(64) float memory[kMostMR * kNR];
      const Rows edge{memory, kNR};
      for (int64_t r = 0; r < height && from.data; ++r)
        for (int64_t c = 0; c < width; c += kWidth)
          store(edge[r] + c, load_bytes(from[r] + c, 4 * least(kWidth, width - c)));
      kernel(from.data ? edge : Rows{}, edge);
      for (int64_t r = 0; r < height; ++r) copy_bytes(to[r], edge[r], 4 * width);
    }
  }
}

// Zeroes the lanes past a panel's last column. They are computed on too, and subnormal leftovers would be slow.
DVM_INLINE void clear_padding(Rows panel, int64_t columns, int64_t words) {
  for (int64_t k = 0; k < words && columns % kWidth; ++k) store(panel[k] + columns / kWidth * kWidth, Floats{});
}

}  // namespace
}  // namespace dvm
