// The transforms of Winograd's F(m x m, 3 x 3), after Lavin and Gray, "Fast Algorithms for Convolutional Neural
// Networks". A tile of m x m outputs needs (m + 2)^2 products for each pair of channels, instead of 9 m^2.
//
// Each function transforms one line of values, with a lane for each channel.
#pragma once

#include "gemm/kernels/packing.h"

namespace dvm {
namespace {

// The bits of a magnitude sort as it does, with NaN last.
DVM_INLINE Integers magnitudes_of(Floats x) { return bits(x) & INT32_MAX; }
constexpr int32_t kInfiniteMagnitude = 0xff << 23;
// Values that the transforms add together may differ by up to 2^6. Otherwise the direct sum is used.
constexpr int32_t kWidestRange = 6 << 23;

// It interpolates at 0, 1, -1 and infinity. No output has a term from a pixel outside its own window.
struct Tile2 {
  static constexpr int kOutputs = 2, kInputs = 4, kDivisor = 1;

  static DVM_INLINE void image(Floats (&to)[4], const Floats (&d)[4]) {
    to[0] = d[0] - d[2], to[1] = d[1] + d[2], to[2] = d[2] - d[1], to[3] = d[3] - d[1];
  }

  static DVM_INLINE void filter(Floats (&to)[4], const Floats (&g)[3]) {
    const Floats ends = (g[0] + g[2]) * 0.5f;
    to[0] = g[0], to[1] = mad(g[1], 0.5f, ends), to[2] = mad(g[1], -0.5f, ends), to[3] = g[2];
  }

  static DVM_INLINE void result(Floats (&to)[2], const Floats (&m)[4]) {
    to[0] = (m[1] + m[2]) + m[0], to[1] = (m[1] - m[2]) + m[3];
  }

  // The gradient of the filters goes backwards through the last two.
  static DVM_INLINE void result_adjoint(Floats (&to)[4], const Floats (&y)[2]) {
    to[0] = y[0], to[1] = y[0] + y[1], to[2] = y[0] - y[1], to[3] = y[1];
  }

  static DVM_INLINE void filter_adjoint(Floats (&to)[3], const Floats (&u)[4]) {
    const Floats middle = (u[1] + u[2]) * 0.5f;
    to[0] = middle + u[0], to[1] = (u[1] - u[2]) * 0.5f, to[2] = middle + u[3];
  }
};

// It interpolates at 0, a, -a, b, -b and infinity. These two points round less than the textbook's 1 and 2.
struct Tile4 {
  static constexpr int kOutputs = 4, kInputs = 6, kDivisor = 1;
  static constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;

  static DVM_INLINE void image(Floats (&to)[6], const Floats (&d)[6]) {
    const Floats even_a = mad(d[2], -bb, d[4]), odd_a = mad(d[1], -bb, d[3]);
    const Floats even_b = mad(d[2], -aa, d[4]), odd_b = mad(d[1], -aa, d[3]);
    to[0] = mad(mad(d[0], -bb, d[2]), -aa, even_a), to[5] = mad(odd_a, -aa, mad(d[3], -bb, d[5]));
    to[1] = mad(odd_a, a, even_a), to[2] = mad(odd_a, -a, even_a);
    to[3] = mad(odd_b, b, even_b), to[4] = mad(odd_b, -b, even_b);
  }

  static DVM_INLINE void filter(Floats (&to)[6], const Floats (&g)[3]) {
    constexpr float at_a = 1 / (2 * aa * (aa - bb)), at_b = 1 / (2 * bb * (bb - aa));
    const Floats even_a = mad(g[2], aa, g[0]) * at_a, even_b = mad(g[2], bb, g[0]) * at_b;
    to[0] = g[0] * (1 / (aa * bb)), to[5] = g[2];
    to[1] = mad(g[1], a * at_a, even_a), to[2] = mad(g[1], -a * at_a, even_a);
    to[3] = mad(g[1], b * at_b, even_b), to[4] = mad(g[1], -b * at_b, even_b);
  }

  static DVM_INLINE void result(Floats (&to)[4], const Floats (&m)[6]) {
    const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    to[0] = (even_a + even_b) + m[0], to[1] = mad(odd_a, a, odd_b * b);
    to[2] = mad(even_a, aa, even_b * bb), to[3] = mad(odd_a, aa * a, mad(odd_b, bb * b, m[5]));
  }
};

// It interpolates at 0, 1, -1, 2, -2 and infinity, and leaves all dividing to the end. So whole numbers give exact
// results, as they do in a direct sum. It rounds more than the tile above, but far less than half precision does.
struct WholeTile4 {
  static constexpr int kOutputs = 4, kInputs = 6, kDivisor = 24 * 24;

  static DVM_INLINE void image(Floats (&to)[6], const Floats (&d)[6]) {
    const Floats even_1 = mad(d[2], -4.0f, d[4]), odd_1 = mad(d[1], -4.0f, d[3]), even_2 = d[4] - d[2],
                 odd_2 = d[3] - d[1];
    to[0] = mad(d[0] - d[2], 4.0f, even_2), to[5] = mad(odd_2, -4.0f, d[5] - d[3]);
    to[1] = even_1 + odd_1, to[2] = even_1 - odd_1;
    to[3] = mad(odd_2, 2.0f, even_2), to[4] = mad(odd_2, -2.0f, even_2);
  }

  static DVM_INLINE void filter(Floats (&to)[6], const Floats (&g)[3]) {
    const Floats even_1 = (g[0] + g[2]) * -4.0f, even_2 = mad(g[2], 4.0f, g[0]);
    to[0] = g[0] * 6.0f, to[5] = g[2] * 24.0f;
    to[1] = mad(g[1], -4.0f, even_1), to[2] = mad(g[1], 4.0f, even_1);
    to[3] = mad(g[1], 2.0f, even_2), to[4] = mad(g[1], -2.0f, even_2);
  }

  static DVM_INLINE void result(Floats (&to)[4], const Floats (&m)[6]) {
    const Floats even_1 = m[1] + m[2], odd_1 = m[1] - m[2], even_2 = m[3] + m[4], odd_2 = m[3] - m[4];
    to[0] = (even_1 + even_2) + m[0], to[1] = mad(odd_2, 2.0f, odd_1);
    to[2] = mad(even_2, 4.0f, even_1), to[3] = mad(odd_2, 8.0f, odd_1) + m[5];
  }
};

// Transforms a square along both of its axes. `source` gives the value at a row and a column, and `sink` takes one.
template <int From, int To, class Source, class Sink>
DVM_INLINE void transform_square(void (*line)(Floats (&)[To], const Floats (&)[From]), Source source, Sink sink) {
  Floats halfway[To][From];
#pragma GCC unroll 6
  for (int column = 0; column < From; ++column) {
    Floats from[From], to[To];
#pragma GCC unroll 6
    for (int row = 0; row < From; ++row) from[row] = source(row, column);
    line(to, from);
#pragma GCC unroll 6
    for (int row = 0; row < To; ++row) halfway[row][column] = to[row];
  }
#pragma GCC unroll 6
  for (int row = 0; row < To; ++row) {
    Floats to[To];
    line(to, halfway[row]);
#pragma GCC unroll 6
    for (int column = 0; column < To; ++column) sink(row, column, to[column]);
  }
}

}  // namespace
}  // namespace dvm
