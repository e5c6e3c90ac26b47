// The micro-kernel multiplies 32-bit words. A word is one float32 term, or a pair of bfloat16 terms.
//
// Each source here has a column for each term. A *strip* keeps its rows, and a *panel* has a row for each word.
#pragma once

#include "microkernels/packing.h"

namespace dvm {
namespace {

using Words = Vec<uint32_t>;

struct Singles {
  static constexpr int64_t kTerms = 1;

  static DVM_INLINE Floats add_products(Floats sum, Floats a, Floats b) { return mad(a, b, sum); }
  static DVM_INLINE bool is_strip(Matrix from, int64_t) { return from.has_float_rows(); }
  static DVM_INLINE void read_strip(Rows to, Matrix from, int64_t rows, int64_t depth) { read(to, from, rows, depth); }
  static DVM_INLINE void read_panel(Rows to, Matrix from, int64_t rows, int64_t depth) {
    read(to, from.transposed(), depth, rows);
  }
};

#if defined(__AVX512F__)
// Its two instructions are in assembly, so that no other code is built for AVX512-BF16.
struct Pairs {
  static constexpr int64_t kTerms = 2;

  static DVM_INLINE Floats add_products(Floats sum, Floats a, Floats b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }

  static DVM_INLINE Floats words_of(const Floats (&terms)[2]) {
    __m512i halves;
    asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(halves) : "v"(terms[1]), "v"(terms[0]));
    const auto lane = lane_numbers<Vec<uint16_t>>();
    return (Floats)_mm512_permutexvar_epi16((__m512i)(lane / 2 + lane % 2 * 16), halves);
  }

  static DVM_INLINE bool is_strip(Matrix from, int64_t depth) {
    return from.along == 1 && (from.down | depth | reinterpret_cast<uintptr_t>(from.data) / 2) % 2 == 0;
  }

  static void read_strip(Rows to, Matrix from, int64_t rows, int64_t depth) {
    const auto* data = static_cast<const uint16_t*>(from.data);
    if (from.along != 1 && from.down == 1) return turn(read_panel, false, to, from, rows, depth);
    for (int64_t r = 0; r < rows; ++r, data += from.down) {
      auto* terms = reinterpret_cast<uint16_t*>(to[r]);
      if (depth % 2) terms[depth] = 0;
      if (from.along == 1) {
        copy_bytes(terms, data, 2 * depth);
      } else {
        for (int64_t k = 0; k < depth; ++k) terms[k] = data[k * from.along];
      }
    }
  }

  static void read_panel(Rows to, Matrix from, int64_t rows, int64_t depth) {
    if (is_strip(from, depth)) return transpose(to.data, to.pitch, from.floats(), from.down / 2, depth / 2, rows);
    if (from.down != 1) return turn(read_strip, true, to, from, rows, depth);
    const auto* data = static_cast<const uint16_t*>(from.data);
    for (int64_t k = 0; k < depth; k += 2, data += 2 * from.along) {
      write_bytes(to[k / 2], 4 * rows, [&](int64_t at, int64_t bytes) __attribute__((always_inline)) {
        const auto widened = [&](const uint16_t* terms) {
          return (Words)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16((1 << bytes / 4) - 1, terms + at / 4));
        };
        return (Floats)(k + 1 < depth ? widened(data) | widened(data + from.along) << 16 : widened(data));
      });
    }
  }

 private:
  // Makes a strip by way of panels, or a panel by way of strips.
  template <class Read>
  static void turn(Read other, bool to_panel, Rows to, Matrix from, int64_t rows, int64_t depth) {
    constexpr int64_t kSide = 32;
    float square[kSide * kSide];
    for (int64_t r = 0; r < rows; r += kSide) {
      for (int64_t w = 0; 2 * w < depth; w += kSide) {
        const int64_t height = least(kSide, rows - r), terms = least(2 * kSide, depth - 2 * w);
        other({square, kSide}, from.from(r, 2 * w), height, terms);
        to_panel ? transpose(to[w] + r, to.pitch, square, kSide, pieces(terms, 2), height)
                 : transpose(to[r] + w, to.pitch, square, kSide, height, pieces(terms, 2));
      }
    }
  }
};
#else
using Pairs = Singles;  // never asked for
#endif

}  // namespace
}  // namespace dvm
