// The AVX-512 instructions that the VM uses, lane by lane, so that a processor with AVX2 can run that code.
// SIMDe, as Debian has it, lacks a third of them.
#pragma once

#include <immintrin.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#define __AVX512F__ 1

namespace emulated {
namespace {

// The vector V whose lanes of type T are `lane(0)`, `lane(1)` and so on.
template <class V, class T, class Lane>
V vector_of(Lane lane) {
  T lanes[sizeof(V) / sizeof(T)];
  for (size_t i = 0; i < sizeof(V) / sizeof(T); ++i) lanes[i] = lane(i);
  V v;
  std::memcpy(&v, lanes, sizeof v);
  return v;
}

template <class T, class V>
T at(const V& v, size_t i) {
  T lane;
  std::memcpy(&lane, reinterpret_cast<const char*>(&v) + i * sizeof lane, sizeof lane);
  return lane;
}

#define LANES(V, T, value) vector_of<V, T>([&](size_t i) -> T { return value; })
using Word = uint16_t;

inline __m512 fmadd_ps(__m512 a, __m512 b, __m512 c) { return LANES(__m512, float, std::fma(a[i], b[i], c[i])); }
inline __m512d fmadd_pd(__m512d a, __m512d b, __m512d c) { return LANES(__m512d, double, std::fma(a[i], b[i], c[i])); }
inline __m512 sqrt_ps(__m512 a) { return LANES(__m512, float, std::sqrt(a[i])); }
inline __m512d sqrt_pd(__m512d a) { return LANES(__m512d, double, std::sqrt(a[i])); }
inline __m512 max_ps(__m512 a, __m512 b) { return LANES(__m512, float, a[i] > b[i] ? a[i] : b[i]); }
inline __m512 min_ps(__m512 a, __m512 b) { return LANES(__m512, float, a[i] < b[i] ? a[i] : b[i]); }
inline __m512i slli_epi32(__m512i a, int by) { return LANES(__m512i, uint32_t, at<uint32_t>(a, i) << by); }
inline __m512i mul_epu32(__m512i a, __m512i b) {
  return LANES(__m512i, uint64_t, uint64_t(at<uint32_t>(a, 2 * i)) * at<uint32_t>(b, 2 * i));
}

inline __m512d cvtps_pd(__m256 a) { return LANES(__m512d, double, a[i]); }
inline __m512i cvtepi32_epi64(__m256i a) { return LANES(__m512i, int64_t, at<int32_t>(a, i)); }
inline __m512i cvtepi8_epi32(__m128i a) { return LANES(__m512i, int32_t, at<int8_t>(a, i)); }
inline __m512i cvtepu8_epi32(__m128i a) { return LANES(__m512i, int32_t, at<uint8_t>(a, i)); }
inline __m512i cvtepi8_epi16(__m256i a) { return LANES(__m512i, int16_t, at<int8_t>(a, i)); }
inline __m512i cvtepu8_epi16(__m256i a) { return LANES(__m512i, int16_t, at<uint8_t>(a, i)); }
inline __m512 castps128_ps512(__m128 a) { return LANES(__m512, float, i < 4 ? a[i] : NAN); }
inline __m512i madd_epi16(__m512i a, __m512i b) {
  const auto product = [&](size_t n) { return at<int16_t>(a, n) * at<int16_t>(b, n); };
  return LANES(__m512i, int32_t, product(2 * i) + product(2 * i + 1));
}
inline __m512i cvtepu16_epi32(__m256i a) { return LANES(__m512i, int32_t, at<Word>(a, i)); }
inline __m512 cvtph_ps(__m256i a) { return LANES(__m512, float, _cvtsh_ss(at<Word>(a, i))); }
inline __m256i cvtps_ph(__m512 a, int) { return LANES(__m256i, Word, _cvtss_sh(a[i], _MM_FROUND_TO_NEAREST_INT)); }
inline __m512 castps256_ps512(__m256 a) { return LANES(__m512, float, i < 8 ? a[i] : NAN); }
inline __m256i castsi512_si256(__m512i a) { return at<__m256i>(a, 0); }
inline __m256 castps512_ps256(__m512 a) { return at<__m256>(a, 0); }
inline __m256 extractf32x8_ps(__m512 a, size_t half) { return at<__m256>(a, half); }

inline __mmask16 test_epi32_mask(__m512i a, __m512i b) {
  __mmask16 mask = 0;
  for (size_t i = 0; i < 16; ++i) mask |= bool(at<uint32_t>(a, i) & at<uint32_t>(b, i)) << i;
  return mask;
}

inline __m512 insertf32x8(__m512 a, __m256 b, size_t half) {
  return LANES(__m512, float, i / 8 == half ? b[i % 8] : a[i]);
}
inline __m512 unpacklo_ps(__m512 a, __m512 b) { return LANES(__m512, float, (i % 2 ? b : a)[i / 4 * 4 + i % 4 / 2]); }
inline __m512 unpackhi_ps(__m512 a, __m512 b) {
  return LANES(__m512, float, (i % 2 ? b : a)[i / 4 * 4 + 2 + i % 4 / 2]);
}
inline __m512 shuffle_ps(__m512 a, __m512 b, int picks) {
  return LANES(__m512, float, (i % 4 < 2 ? a : b)[i / 4 * 4 + (picks >> i % 4 * 2 & 3)]);
}
inline __m512 shuffle_f32x4(__m512 a, __m512 b, int picks) {
  return LANES(__m512, float, (i < 8 ? a : b)[(picks >> i / 4 * 2 & 3) * 4 + i % 4]);
}
inline __m512 permutexvar_ps(__m512i index, __m512 a) { return LANES(__m512, float, a[at<uint32_t>(index, i) % 16]); }
inline __m512i permutexvar_epi16(__m512i index, __m512i a) {
  return LANES(__m512i, Word, at<Word>(a, at<Word>(index, i) % 32));
}
inline __m512i maskz_permutexvar_epi16(uint32_t mask, __m512i index, __m512i a) {
  return LANES(__m512i, Word, mask >> i & 1 ? at<Word>(a, at<Word>(index, i) % 32) : 0);
}
inline __m512i permutex2var_epi16(__m512i a, __m512i index, __m512i b) {
  return LANES(__m512i, Word, at<Word>(at<Word>(index, i) & 32 ? b : a, at<Word>(index, i) % 32));
}
inline __m512i permutex2var_epi32(__m512i a, __m512i index, __m512i b) {
  return LANES(__m512i, uint32_t, at<uint32_t>(at<uint32_t>(index, i) & 16 ? b : a, at<uint32_t>(index, i) % 16));
}

inline __m512i maskz_loadu_epi8(uint64_t mask, const void* from) {
  return LANES(__m512i, char, mask >> i & 1 ? static_cast<const char*>(from)[i] : 0);
}
inline __m256i maskz_loadu_epi16(uint16_t mask, const void* from) {
  return LANES(__m256i, Word, mask >> i & 1 ? static_cast<const Word*>(from)[i] : 0);
}
inline void mask_storeu_epi8(void* to, uint64_t mask, __m512i a) {
  for (int i = 0; i < 64; ++i)
    if (mask >> i & 1) static_cast<char*>(to)[i] = at<char>(a, i);
}

// Both bfloat16 instructions take subnormal numbers for zeros.
inline float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.f, x) : x; }
inline float widened(__m512 pairs, size_t i) { return flushed(at<float>(uint32_t{at<Word>(pairs, i)} << 16, 0)); }
inline Word narrowed(float x) {
  const uint32_t bits = at<uint32_t>(flushed(x), 0);
  return std::isnan(x) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The operands are in the order of Intel's manual.
inline void vdpbf16ps(__m512& sum, __m512 a, __m512 b) {
  for (const size_t term : {1, 0})
    sum = LANES(__m512, float, flushed(std::fma(widened(a, 2 * i + term), widened(b, 2 * i + term), flushed(sum[i]))));
}
inline void vcvtne2ps2bf16(__m512i& to, __m512 high, __m512 low) {
  to = LANES(__m512i, Word, narrowed((i < 16 ? low : high)[i % 16]));
}

#undef LANES

}  // namespace
}  // namespace emulated
