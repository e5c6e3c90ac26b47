// How each dtype lies in memory, and the register type in which it is computed.
#pragma once

#include "simd/simd.h"

namespace dvm {
namespace {
namespace format {

template <class StoredType, class ValueType>
struct Plain {
  using Stored = StoredType;
  using Value = ValueType;
  static constexpr bool kAsIs = std::is_same_v<Stored, Value>;
  static DVM_INLINE Value read(Stored x) { return x; }
  static DVM_INLINE Stored write(Value x) { return static_cast<Stored>(x); }
};

using float32 = Plain<float, float>;
using float64 = Plain<double, double>;
using int64 = Plain<int64_t, int64_t>;
using int32 = Plain<int32_t, int32_t>;
using int16 = Plain<int16_t, int32_t>;
using int8 = Plain<int8_t, int32_t>;
using uint8 = Plain<uint8_t, int32_t>;

// In a register, true has every bit set.
struct boolean : Plain<uint8_t, int32_t> {
  static DVM_INLINE int32_t read(uint8_t x) { return -int32_t(x != 0); }
  static DVM_INLINE uint8_t write(int32_t x) { return x & 1; }
};

struct bfloat16 : Plain<uint16_t, float> {
  // To the nearest, ties to even, with the result in the upper half.
  template <class Unsigned>
  static DVM_INLINE Unsigned rounded_number(Unsigned raw) {
    return raw + 0x7fff + (raw >> 16 & 1);
  }
  template <class Unsigned, class Float>
  static DVM_INLINE Unsigned rounded_bits(Float x) {
    const auto raw = load<Unsigned>(&x);
    return blend(x != x, raw | 0x400000, rounded_number(raw));
  }
  static DVM_INLINE float read(uint16_t x) {
    const uint32_t raw = uint32_t(x) << 16;
    return load<float>(&raw);
  }
  static DVM_INLINE uint16_t write(float x) { return rounded_bits<uint32_t>(x) >> 16; }
};

struct float16 : Plain<uint16_t, float> {
#if defined(__F16C__)
  static DVM_INLINE float read(uint16_t x) { return _cvtsh_ss(x); }
  static DVM_INLINE uint16_t write(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__aarch64__)
  static DVM_INLINE float read(uint16_t x) { return load<__fp16>(&x); }
  static DVM_INLINE uint16_t write(float x) {
    const __fp16 narrow = x;
    return load<uint16_t>(&narrow);
  }
#else
  static DVM_INLINE float read(uint16_t x) {
    const uint32_t size = x & 0x7fff, normal = (size << 13) + (size >= 0x7c00 ? 0x70000000 : 0x38000000);
    const float magnitude = size < 0x400 ? float(int32_t(size)) * 0x1p-24f : load<float>(&normal);
    return x & 0x8000 ? -magnitude : magnitude;
  }
  static DVM_INLINE uint16_t write(float x) {
    const uint32_t raw = load<uint32_t>(&x), size = raw & 0x7fffffff;
    const float aligned = __builtin_fabsf(x) + 0.5f;  // its last bit is worth float16's smallest subnormal
    const uint32_t magnitude = size > 0x7f800000    ? 0x7e00
                               : size >= 0x477ff000 ? 0x7c00
                               : size < 0x38800000  ? load<uint32_t>(&aligned) - 0x3f000000
                                                    : (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    return (raw >> 16 & 0x8000) | magnitude;
  }
#endif
};

// These loops are left to the auto-vectoriser, except where it misses x86's instructions.
template <class Format>
DVM_INLINE void read_run(typename Format::Value* __restrict to, const typename Format::Stored* __restrict from,
                         int64_t count) {
  int64_t i = 0;
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<Format, float16>)
    for (; i + 16 <= count; i += 16) store(to + i, _mm512_cvtph_ps(load<__m256i>(from + i)));
  if constexpr (std::is_same_v<Format, bfloat16>)
#pragma GCC unroll 4
    for (; i + 16 <= count; i += 16)
      store(to + i, _mm512_slli_epi32(_mm512_cvtepu16_epi32(load<__m256i>(from + i)), 16));
#elif defined(__F16C__)
  if constexpr (std::is_same_v<Format, float16>)
    for (; i + 8 <= count; i += 8) store(to + i, _mm256_cvtph_ps(load<__m128i>(from + i)));
  if constexpr (std::is_same_v<Format, bfloat16>) {
    const __m256i upper_halves = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                                                  -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
#pragma GCC unroll 4
    for (; i + 8 <= count; i += 8)
      store(to + i, _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from + i)), upper_halves));
  }
#endif
  for (; i < count; ++i) to[i] = Format::read(from[i]);
}

template <class Format>
DVM_INLINE void write_run(typename Format::Stored* __restrict to, const typename Format::Value* __restrict from,
                          int64_t count) {
  int64_t i = 0;
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<Format, float16>)
    for (; i + 16 <= count; i += 16) store(to + i, _mm512_cvtps_ph(load<__m512>(from + i), _MM_FROUND_TO_NEAREST_INT));
  if constexpr (std::is_same_v<Format, bfloat16>) {
    const auto upper_halves = (__m512i)(lane_numbers<Vec<uint16_t>>() * 2 + 1);
    const auto rounded = [&](int64_t at) {
      return (__m512i)bfloat16::rounded_bits<Vec<uint32_t>>(load<Floats>(from + at));
    };
#pragma GCC unroll 2
    for (; i + 32 <= count; i += 32)
      store(to + i, _mm512_permutex2var_epi16(rounded(i), upper_halves, rounded(i + 16)));
    if (i + 16 <= count)
      store(to + i, _mm512_castsi512_si256(_mm512_permutexvar_epi16(upper_halves, rounded(i)))), i += 16;
  }
#elif defined(__F16C__)
  if constexpr (std::is_same_v<Format, float16>)
    for (; i + 8 <= count; i += 8) store(to + i, _mm256_cvtps_ph(load<__m256>(from + i), _MM_FROUND_TO_NEAREST_INT));
  if constexpr (std::is_same_v<Format, bfloat16>) {
    using Unsigned = Vec<uint32_t, 8>;
#pragma GCC unroll 2
    for (; i + 16 <= count; i += 16) {
      const auto a = load<Vec<float, 8>>(from + i), b = load<Vec<float, 8>>(from + i + 8);
      Unsigned low = bfloat16::rounded_number((Unsigned)a), high = bfloat16::rounded_number((Unsigned)b);
      if (__builtin_expect(_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)), 0))
        low = bfloat16::rounded_bits<Unsigned>(a), high = bfloat16::rounded_bits<Unsigned>(b);
      store(to + i, _mm256_permute4x64_epi64(_mm256_packus_epi32((__m256i)(low >> 16), (__m256i)(high >> 16)), 0xd8));
    }
  }
#endif
  for (; i < count; ++i) to[i] = Format::write(from[i]);
}

// What a vector becomes when it is stored in this format and loaded again.
template <class Format, class V>
DVM_INLINE V narrow(V v) {
  if constexpr (std::is_same_v<Format, bfloat16>) {
    return (V)(bfloat16::rounded_bits<UnsignedBits<V>>(v) & 0xffff0000);
  } else {
    Lane<V> lanes[kLanes<V>];
    typename Format::Stored stored[kLanes<V>];
    store(lanes, v);
    write_run<Format>(stored, lanes, kLanes<V>);
    read_run<Format>(lanes, stored, kLanes<V>);
    return load<V>(lanes);
  }
}

}  // namespace format
}  // namespace
}  // namespace dvm
