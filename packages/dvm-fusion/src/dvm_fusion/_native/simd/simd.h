// Vector types and the few operations that compiler vector extensions lack.
// Everything above this file is written once, for any vector width.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "simd/inline.h"

namespace dvm {
// Unnamed, so that the linker never swaps one instruction set's function for another's.
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};
template <class T, int Lanes = kVectorBytes / sizeof(T)>
using Vec = typename VectorOf<T, Lanes>::type;

template <class V>
using Lane = std::decay_t<decltype(std::declval<V>()[0])>;
template <class V>
constexpr int kLanes = sizeof(V) / sizeof(Lane<V>);
template <class V>
constexpr bool kIsSingle = std::is_same_v<Lane<V>, float>;
template <class V>
constexpr bool kIsFloat = std::is_floating_point_v<Lane<V>>;

// Integers of a vector's own width: its bits, or the result of comparing it.
template <class V>
using Bits = Vec<std::conditional_t<sizeof(Lane<V>) == 4, int32_t, int64_t>, kLanes<V>>;
template <class V>
using UnsignedBits = Vec<std::conditional_t<sizeof(Lane<V>) == 4, uint32_t, uint64_t>, kLanes<V>>;

using Floats = Vec<float>;
using Doubles = Vec<double>;

template <class V>
DVM_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
DVM_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

template <class V, class T>
DVM_INLINE V splat(T value) {
  return static_cast<Lane<V>>(value) - V{};  // adding would lose the sign of -0.0
}

template <class V>
DVM_INLINE V lane_numbers() {
  V v{};
  for (int i = 0; i < kLanes<V>; ++i) v[i] = i;
  return v;
}

template <class V>
DVM_INLINE Bits<V> bits(V v) {
  return (Bits<V>)v;
}

template <class T, class V>
DVM_INLINE Vec<T, kLanes<V>> convert(V v) {
  // GCC widens each half separately.
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<float, 8>> && std::is_same_v<T, double>) return _mm512_cvtps_pd(v);
  if constexpr (std::is_same_v<V, Vec<int32_t, 8>> && std::is_same_v<T, int64_t>)
    return (Vec<T, 8>)_mm512_cvtepi32_epi64((__m256i)v);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec<float, 4>> && std::is_same_v<T, double>) return _mm256_cvtps_pd(v);
  if constexpr (std::is_same_v<V, Vec<int32_t, 4>> && std::is_same_v<T, int64_t>)
    return (Vec<T, 4>)_mm256_cvtepi32_epi64((__m128i)v);
#endif
  return __builtin_convertvector(v, Vec<T, kLanes<V>>);
}

template <class V>
using HalfOf = Vec<Lane<V>, kLanes<V> / 2>;

template <class V>
DVM_INLINE HalfOf<V> half(V v, int which) {
  // If half of a sum is read from memory, GCC keeps that sum in memory all through the loop before.
#if defined(__AVX512F__)
  if constexpr (sizeof v == 64)
    return (HalfOf<V>)(which ? _mm512_extractf32x8_ps((__m512)v, 1) : _mm512_castps512_ps256((__m512)v));
#endif
  return load<HalfOf<V>>(reinterpret_cast<const char*>(&v) + which * sizeof v / 2);
}

template <class M>
DVM_INLINE bool any(M mask) {
#if defined(__AVX512F__)
  if constexpr (sizeof mask == 64) return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#endif
#if defined(__AVX2__)
  if constexpr (sizeof mask == 32) return !_mm256_testz_si256((__m256i)mask, (__m256i)mask);
#endif
  if constexpr (sizeof mask == 8) {
    return load<uint64_t>(&mask) != 0;
  } else {
    return any(half(mask, 0) | half(mask, 1));
  }
}

template <class Function, class V, class... More>
DVM_INLINE V each_lane(Function function, V v, More... more) {
  V result{};
  for (int i = 0; i < kLanes<V>; ++i) result[i] = function(v[i], more[i]...);
  return result;
}

#if defined(__AVX512F__)
DVM_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
DVM_INLINE Doubles fused(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
DVM_INLINE Floats root(Floats a) { return _mm512_sqrt_ps(a); }
DVM_INLINE Doubles root(Doubles a) { return _mm512_sqrt_pd(a); }
#elif defined(__AVX2__)
DVM_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
DVM_INLINE Doubles fused(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
DVM_INLINE Floats root(Floats a) { return _mm256_sqrt_ps(a); }
DVM_INLINE Doubles root(Doubles a) { return _mm256_sqrt_pd(a); }
#elif defined(__aarch64__)
DVM_INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
DVM_INLINE Doubles fused(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
DVM_INLINE Floats root(Floats a) { return vsqrtq_f32(a); }
DVM_INLINE Doubles root(Doubles a) { return vsqrtq_f64(a); }
#else
#define DVM_SOFTWARE_FMA
DVM_INLINE Floats fused(Floats a, Floats b, Floats c) {
  return each_lane([](float x, float y, float z) { return __builtin_fmaf(x, y, z); }, a, b, c);
}
DVM_INLINE Doubles fused(Doubles a, Doubles b, Doubles c) {
  return each_lane([](double x, double y, double z) { return __builtin_fma(x, y, z); }, a, b, c);
}
DVM_INLINE Floats root(Floats a) {
  return each_lane([](float x) { return __builtin_sqrtf(x); }, a);
}
DVM_INLINE Doubles root(Doubles a) {
  return each_lane([](double x) { return __builtin_sqrt(x); }, a);
}
#endif

// A vector as it is, or a number in every lane.
template <class V, class T>
DVM_INLINE V as_vector(T value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return splat<V>(value);
  } else {
    return value;
  }
}

// a * b + c, rounded once where the processor can and twice where that would mean a library call.
template <class V, class B, class C>
DVM_INLINE V mad(V a, B b, C c) {
#ifdef DVM_SOFTWARE_FMA
  return a * as_vector<V>(b) + as_vector<V>(c);
#else
  return fused(a, as_vector<V>(b), as_vector<V>(c));
#endif
}

// `mask ? a : b` as a function, which the JIT's type can overload.
template <class M, class V>
DVM_INLINE V blend(M mask, V a, V b) {
  return mask ? a : b;
}

// `a` when the two are equal or either is NaN. Written as x86 defines its instruction.
template <class V>
DVM_INLINE V larger(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_max_ps(b, a);
#endif
#if defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec<float, 8>>) return _mm256_max_ps(b, a);
#endif
  return b > a ? b : a;
}

template <class V>
DVM_INLINE V smaller(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_min_ps(b, a);
#endif
#if defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec<float, 8>>) return _mm256_min_ps(b, a);
#endif
  return b < a ? b : a;
}

}  // namespace
}  // namespace dvm
