// The order in which a reduction meets its elements, which is the same for every vector width.
//
// Along a row, a piece of at most kPiece elements is folded in kBlock lanes, the lanes are folded by
// halves, and the result joins the row's accumulator. Across rows, a column of a tile is folded in
// runs of kFoldedRows, and each result joins the column's accumulator; rows that fit a block twice or
// more first lie side by side in it. Float sums accumulate in double, and double sums with their lost
// low part.
#pragma once

#include "simd/ops.h"
#include "vm/machine.h"

namespace dvm {
namespace {
namespace reducer {

template <class T, class Combine, class AccumulatorType = T>
struct Simple {
  using Value = T;
  using Op = Combine;
  using Accumulator = AccumulatorType;
  static DVM_INLINE void absorb(Accumulator& total, Accumulator x) {
    if constexpr (std::is_same_v<Op, op::maximum>) {
      total = (x > total) | (x != x) ? x : total;
    } else if constexpr (std::is_same_v<Op, op::minimum>) {
      total = (x < total) | (x != x) ? x : total;
    } else {
      total = Op::apply(total, x);
    }
  }
  static DVM_INLINE T finish(Accumulator total) { return total; }
};

template <class T>
struct sum : Simple<T, op::add, std::conditional_t<std::is_same_v<T, float>, double, T>> {
  static constexpr T kIdentity = 0;
};

template <>
struct sum<double> {
  using Value = double;
  using Op = op::add;
  struct Accumulator {
    double high, low;
    DVM_INLINE Accumulator(double value) : high(value), low(0) {}
  };
  static constexpr double kIdentity = 0;
  // Knuth's two-sum.
  static DVM_INLINE void absorb(Accumulator& total, Accumulator x) {
    const double high = total.high + x.high, taken = high - total.high;
    total.low += (total.high - (high - taken)) + (x.high - taken) + x.low;
    total.high = high;
  }
  static DVM_INLINE double finish(Accumulator total) {
    return total.low == total.low ? total.high + total.low : total.high;  // infinity leaves NaN in `low`
  }
};

template <class T>
struct prod : Simple<T, op::mul> {
  static constexpr T kIdentity = 1;
};

template <class T>
constexpr T highest() {
  if constexpr (std::is_integral_v<T>) {
    return std::make_unsigned_t<T>(-1) >> 1;
  } else {
    return __builtin_inf();
  }
}

template <class T>
struct max : Simple<T, op::maximum> {
  static constexpr T kIdentity = -highest<T>() - 1;
};

template <class T>
struct min : Simple<T, op::minimum> {
  static constexpr T kIdentity = highest<T>();
};

// The partial block of a row. It is moved back to end with the row, unless that is shorter than a block.
struct Tail {
  int64_t whole;  // columns in the blocks before it
  int64_t start;
  int first, end;  // its own lanes

  DVM_INLINE explicit Tail(int64_t columns)
      : whole(columns & -kBlock), start(whole ? columns - kBlock : 0), first(whole - start), end(columns - start) {}
  DVM_INLINE int64_t moved(int64_t column) const { return column < whole ? column : start; }
};

// kBlock running results: of one piece of a row, or of as many columns.
template <class Reduction>
struct Lanes {
  using T = typename Reduction::Value;
  using V = Vec<T>;
  static constexpr int kVectors = kBlock / kLanes<V>;
  V vectors[kVectors];

  DVM_INLINE Lanes() {
#pragma GCC unroll 16
    for (V& v : vectors) v = splat<V>(Reduction::kIdentity);
  }

  DVM_INLINE void add(int which, V x) { vectors[which] = Reduction::Op::apply(vectors[which], x); }

  DVM_INLINE void add_tail(Tail tail, int which, V x) {
    const auto lane = lane_numbers<Bits<V>>() + which * kLanes<V>;
    add(which, (lane >= tail.first) & (lane < tail.end) ? x : splat<V>(Reduction::kIdentity));
  }

  // These are the results of the block at `column`, which is moved if it is the tail.
  DVM_INLINE void join_columns(typename Reduction::Accumulator* __restrict totals, int64_t column, Tail tail) const {
    T values[kBlock];
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) store(values + v * kLanes<V>, vectors[v]);
    if (column < tail.whole) {
      for (int i = 0; i < kBlock; ++i) Reduction::absorb(totals[column + i], values[i]);
    } else {
      for (int i = tail.first; i < tail.end; ++i) Reduction::absorb(totals[tail.start + i], values[i]);
    }
  }

  // The block held `rows` rows side by side.
  DVM_INLINE void join_rows(typename Reduction::Accumulator* __restrict totals, int rows, int columns) const {
    T values[kBlock];
    std::memcpy(values, vectors, sizeof values);
    for (int c = 0; c < columns; ++c)
      for (int r = 0; r < rows; ++r) Reduction::absorb(totals[c], values[r * columns + c]);
  }

  template <class W>
  static DVM_INLINE T fold_vector(W v) {
    if constexpr (kLanes<W> == 2) {
      return Reduction::Op::apply(v, W{v[1], v[0]})[0];
    } else {
      return fold_vector(Reduction::Op::apply(half(v, 0), half(v, 1)));
    }
  }

  DVM_INLINE T fold() {
#pragma GCC unroll 4
    for (int width = kVectors / 2; width; width /= 2)
#pragma GCC unroll 8
      for (int i = 0; i < width; ++i) add(i, vectors[i + width]);
    return fold_vector(vectors[0]);
  }
};

}  // namespace reducer
}  // namespace
}  // namespace dvm
