// Transposing 4-byte elements: in squares, or a few long rows at once.
#pragma once

#include "simd/simd.h"

namespace dvm {
namespace {

constexpr int kSquare = kVectorBytes >= 32 ? 8 : 4;

// to[r][c] = from[c][r]
DVM_INLINE void transpose_square(float* to, int64_t to_pitch, const float* from, int64_t from_pitch) {
#if defined(__AVX2__)
  // Loading by halves does the exchange between the two halves, which is the slow shuffle.
#pragma GCC unroll 2
  for (int r = 0; r < 8; r += 4) {
    __m256 v[4];
#pragma GCC unroll 4
    for (int c = 0; c < 4; ++c)
      v[c] = _mm256_set_m128(load<__m128>(from + (c + 4) * from_pitch + r), load<__m128>(from + c * from_pitch + r));
    const __m256 low_ab = _mm256_unpacklo_ps(v[0], v[1]), high_ab = _mm256_unpackhi_ps(v[0], v[1]);
    const __m256 low_xy = _mm256_unpacklo_ps(v[2], v[3]), high_xy = _mm256_unpackhi_ps(v[2], v[3]);
    store(to + r * to_pitch, _mm256_shuffle_ps(low_ab, low_xy, 0x44));
    store(to + (r + 1) * to_pitch, _mm256_shuffle_ps(low_ab, low_xy, 0xee));
    store(to + (r + 2) * to_pitch, _mm256_shuffle_ps(high_ab, high_xy, 0x44));
    store(to + (r + 3) * to_pitch, _mm256_shuffle_ps(high_ab, high_xy, 0xee));
  }
#else
  using V = Vec<float, 4>;
  const V a = load<V>(from), b = load<V>(from + from_pitch);
  const V x = load<V>(from + 2 * from_pitch), y = load<V>(from + 3 * from_pitch);
  const V low_ab{a[0], b[0], a[1], b[1]}, high_ab{a[2], b[2], a[3], b[3]};
  const V low_xy{x[0], y[0], x[1], y[1]}, high_xy{x[2], y[2], x[3], y[3]};
  store(to, V{low_ab[0], low_ab[1], low_xy[0], low_xy[1]});
  store(to + to_pitch, V{low_ab[2], low_ab[3], low_xy[2], low_xy[3]});
  store(to + 2 * to_pitch, V{high_ab[0], high_ab[1], high_xy[0], high_xy[1]});
  store(to + 3 * to_pitch, V{high_ab[2], high_ab[3], high_xy[2], high_xy[3]});
#endif
}

#if defined(__AVX512F__)
// The same for two squares that lie side by side in `to`.
DVM_INLINE void transpose_squares(float* to, int64_t to_pitch, const float* from, int64_t from_pitch) {
  __m512 v[8], fours[2][4];
#pragma GCC unroll 8
  for (int c = 0; c < 8; ++c) {
    const float* row = from + (c / 4 * 8 + c % 4) * from_pitch;
    v[c] = _mm512_insertf32x8(_mm512_castps256_ps512(load<__m256>(row)), load<__m256>(row + 4 * from_pitch), 1);
  }
#pragma GCC unroll 2
  for (int h = 0; h < 2; ++h) {
    const __m512* w = v + 4 * h;
    const __m512 low_ab = _mm512_unpacklo_ps(w[0], w[1]), high_ab = _mm512_unpackhi_ps(w[0], w[1]);
    const __m512 low_xy = _mm512_unpacklo_ps(w[2], w[3]), high_xy = _mm512_unpackhi_ps(w[2], w[3]);
    fours[h][0] = _mm512_shuffle_ps(low_ab, low_xy, 0x44), fours[h][1] = _mm512_shuffle_ps(low_ab, low_xy, 0xee);
    fours[h][2] = _mm512_shuffle_ps(high_ab, high_xy, 0x44), fours[h][3] = _mm512_shuffle_ps(high_ab, high_xy, 0xee);
  }
#pragma GCC unroll 4
  for (int r = 0; r < 4; ++r) {
    store(to + r * to_pitch, _mm512_shuffle_f32x4(fours[0][r], fours[1][r], 0x88));
    store(to + (r + 4) * to_pitch, _mm512_shuffle_f32x4(fours[0][r], fours[1][r], 0xdd));
  }
}
#endif

// The same for `rows` by `columns` elements of `to`.
template <class T>
DVM_INLINE void transpose(T* to, int64_t to_pitch, const T* from, int64_t from_pitch, int64_t rows, int64_t columns) {
  static_assert(sizeof(T) == sizeof(float));
  const int64_t whole_rows = rows / kSquare * kSquare, whole_columns = columns / kSquare * kSquare;
  int64_t c = 0;
#if defined(__AVX512F__)
  for (; c + 2 * kSquare <= whole_columns; c += 2 * kSquare)
    for (int64_t r = 0; r < whole_rows; r += kSquare)
      transpose_squares(reinterpret_cast<float*>(to + r * to_pitch + c), to_pitch,
                        reinterpret_cast<const float*>(from + c * from_pitch + r), from_pitch);
#endif
  for (; c < whole_columns; c += kSquare)
    for (int64_t r = 0; r < whole_rows; r += kSquare)
      transpose_square(reinterpret_cast<float*>(to + r * to_pitch + c), to_pitch,
                       reinterpret_cast<const float*>(from + c * from_pitch + r), from_pitch);
  for (int64_t r = whole_columns < columns ? 0 : whole_rows; r < rows; ++r)
    for (c = r < whole_rows ? whole_columns : 0; c < columns; ++c) to[r * to_pitch + c] = from[c * from_pitch + r];
}

constexpr bool is_few(int64_t count) { return count >= 2 && count <= 4; }

// An integer that the compiler knows. std::integral_constant would export its conversion; see inline.h.
template <int Value>
struct Known {
  DVM_INLINE constexpr operator int() const { return Value; }
};

// The compiler turns a count that it knows into shuffles.
template <class Run>
DVM_INLINE void with_known(int64_t few, Run run) {
  few == 2 ? run(Known<2>{}) : few == 3 ? run(Known<3>{}) : run(Known<4>{});
}

// From `few` rows of `length` elements to as many elements at each of `length` places.
template <class T>
DVM_INLINE void interleave(T* __restrict to, const T* __restrict from, int64_t from_pitch, int64_t few,
                           int64_t length) {
  with_known(few, [=](auto rows) {
#pragma GCC ivdep
    for (int64_t i = 0; i < length; ++i)
      for (int r = 0; r < rows; ++r) to[i * rows + r] = from[r * from_pitch + i];
  });
}

// The way back.
template <class T>
DVM_INLINE void separate(T* __restrict to, const T* __restrict from, int64_t few, int64_t length) {
  with_known(few, [=](auto rows) {
#pragma GCC ivdep
    for (int64_t i = 0; i < length; ++i)
      for (int r = 0; r < rows; ++r) to[r * length + i] = from[i * rows + r];
  });
}

}  // namespace
}  // namespace dvm
