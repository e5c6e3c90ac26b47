// The innermost loop of every contraction: MR rows of A times NR columns of B, summed in registers.
#pragma once

#include "gemm/kernels/output_stage.h"
#include "gemm/kernels/prefetcher.h"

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

// Stands for a Destination in the kernels that never have one, which are then smaller.
struct NoDestination {
  static constexpr const Finisher* finisher = nullptr;
  DVM_INLINE NoDestination from(int64_t, int64_t) const { return {}; }
};

template <class End>
constexpr bool kMayFinish = std::is_same_v<End, Destination>;

// Computes one register tile: out = A panel + addend, where the addend may be absent. If `end` has a finisher, the
// tile goes through that instead. Only tiles of the greatest height can, which keeps the code small.
template <class Row, int MR, int Vectors, class End>
DVM_INLINE void compute_tile(const PackedA& a, Rows panel, int64_t words, const Rows& addend, const Rows& out,
                             const End& end, Prefetchers& prefetchers) {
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
      const int64_t stop = least(k + turn, length);
      if constexpr (kByLane<Row>) {
        for (; k + kWidth <= stop; k += kWidth) {
          Floats words[MR];
#pragma GCC unroll 12
          for (int r = 0; r < MR; ++r) words[r] = load<Floats>(rows[r] + k);
          add_by_lane<Row, 0>(sums, words, panel);
        }
      }
      for (; k < stop; ++k, panel.data += panel.pitch) {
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
  if (from.data) {
#pragma GCC unroll 32
    for (int v = 0; v < MR * Vectors; ++v) {
      Floats& sum = sums[v / Vectors][v % Vectors];
      sum = (Floats)((Sums)sum + load<Sums>(from[v / Vectors] + v % Vectors * kWidth));
    }
  }
  if constexpr (kMayFinish<End> && MR == mr_for(Vectors)) {
    using Result = typename Row::Result;
    if (end.finisher)
      return end.finisher->template store_tile<Result>(sums, static_cast<typename Result::Stored*>(end.out.data),
                                                       end.out.row_stride, end.column);
  }
#pragma GCC unroll 32
  for (int v = 0; v < MR * Vectors; ++v) store(to[v / Vectors] + v % Vectors * kWidth, sums[v / Vectors][v % Vectors]);
}

template <class Row, int MR, int Vectors, class End>
void microkernel(const PackedA& a, Rows panel, int64_t words, const Rows& addend, const Rows& out, const End& end,
                 Prefetchers& prefetchers) {
  compute_tile<Row, MR, Vectors>(a, panel, words, addend, out, end, prefetchers);
}

// Computes a block of tiles of the greatest height without a call for each, which counts where K is short.
template <class Row, class End, int Vectors>
__attribute__((noinline)) void tall_tiles(Rows a, PackedB b, Rows addend, Rows out, End end, int64_t rows,
                                          int64_t columns, int64_t words, Prefetchers& prefetchers) {
  constexpr int kMR = mr_for(Vectors);
  for (; rows; rows -= kMR, a.data += kMR * a.pitch, addend = addend.from(kMR, 0), out.data += kMR * out.pitch) {
    Rows panel = b.first;
    for (int64_t column = 0; column < columns; column += Vectors * kWidth, panel.data += b.distance)
      compute_tile<Row, kMR, Vectors>({a}, panel, words, addend.from(0, column), {out.data + column, out.pitch},
                                      end.from(0, column), prefetchers);
    end = end.from(kMR, 0);
  }
}

// The micro-kernel for each size of tile, by (rows - 1) * kNRVectors + vectors - 1. Edges take the smaller ones.
template <class Row, class End, class Sizes = std::make_integer_sequence<int, kMostMR * kNRVectors>>
struct Tiles;

template <class Row, class End, int... Size>
struct Tiles<Row, End, std::integer_sequence<int, Size...>> {
  static constexpr int vectors(int size) { return size % kNRVectors + 1; }
  static constexpr int rows(int size) {
    return size / kNRVectors < mr_for(vectors(size)) ? size / kNRVectors + 1 : mr_for(vectors(size));
  }
  static constexpr decltype(&microkernel<Row, 1, 1, End>) kKernels[] = {
      microkernel<Row, rows(Size), vectors(Size), End>...};
  static constexpr decltype(&tall_tiles<Row, End, 1>) kTall[] = {tall_tiles<Row, End, vectors(Size)>...};
};

// The same as `macrokernel` below, for panels that each have `width` columns.
template <class Row, class End>
void multiply_panels(PackedA a, PackedB b, Rows addend, Rows out, End end, int64_t rows, int64_t columns, int64_t width,
                     int64_t words, Prefetchers& prefetchers) {
  const int64_t vectors = pieces(width, kWidth), mr = mr_for(vectors);
  const int64_t run = words > kLongestSum ? (words + 1) / 2 : words;
  // The last two tiles of a column may share their rows, as below.
  const bool has_tall_tiles = !a.runs && run == words && width % kWidth == 0;
  int64_t row = has_tall_tiles ? most(rows / mr - (rows % mr != 0), 0) * mr : 0;
  if (row) Tiles<Row, End>::kTall[vectors - 1](a.rows, b, addend, out, end, row, columns, words, prefetchers);
  for (int64_t height; row < rows; row += height) {
    // Two tiles of middling height are faster than a full one and a sliver.
    height = rows - row <= mr ? rows - row : least(mr, (rows - row + 1) / 2);
    const auto once = Tiles<Row, End>::kKernels[(height - 1) * kNRVectors + vectors - 1];
    Rows panel = b.first;
    for (int64_t column = 0; column < columns; column += width, panel.data += b.distance) {
      const auto kernel = [&](Rows first_addend, Rows sums, const End& last) __attribute__((always_inline)) {
        if (run < words) once(a.from(row, 0), panel, run, first_addend, sums, {}, prefetchers);
        const int64_t k = run < words ? run : 0;
        once(a.from(row, k), panel.from(k, 0), words - k, k ? sums : first_addend, sums, last, prefetchers);
      };
      const Rows from = addend.from(row, column), to = out.from(row, column);
      if (width % kWidth == 0 && (height == mr || !end.finisher)) {
        kernel(from, to, end.from(row, column));
        continue;
      }
      alignas(64) float memory[kMostMR * kNR];
      const Rows edge{memory, kNR};
      const bool copies_addend = from.data && width % kWidth;
      for (int64_t r = 0; r < height && copies_addend; ++r)
        for (int64_t c = 0; c < width; c += kWidth)
          store(edge[r] + c, load_bytes(from[r] + c, 4 * least(kWidth, width - c)));
      kernel(copies_addend ? edge : from, edge, {});
      if constexpr (kMayFinish<End>) {
        if (end.finisher) {
          end.finisher->store_block(end.out.from(row, column), edge, end.column + column, height, width);
          continue;
        }
      }
      for (int64_t r = 0; r < height; ++r) copy_bytes(to[r], edge[r], 4 * width);
    }
  }
}

// Computes out = A B + addend, tile by tile. It touches nothing beyond `columns`. A narrower last panel is taken by
// itself, since its tiles can be taller.
template <class Row, class End = NoDestination>
DVM_INLINE void macrokernel(PackedA a, PackedB b, Rows addend, Rows out, int64_t rows, int64_t columns, int64_t words,
                            Prefetchers& prefetchers, End end = {}) {
  const int64_t panels = columns / b.width(), whole = panels * b.width();
  if (whole) multiply_panels<Row>(a, b, addend, out, end, rows, whole, b.width(), words, prefetchers);
  if (whole == columns) return;
  b.first.data += panels * b.distance;
  multiply_panels<Row>(a, b, addend.from(0, whole), out.from(0, whole), end.from(0, whole), rows, columns - whole,
                       columns - whole, words, prefetchers);
}

// Zeroes the lanes past a panel's last column. They are computed on too, and subnormal leftovers would be slow.
DVM_INLINE void clear_padding(Rows panel, int64_t columns, int64_t words) {
  for (int64_t k = 0; k < words && columns % kWidth; ++k) store(panel[k] + columns / kWidth * kWidth, Floats{});
}

}  // namespace
}  // namespace dvm
