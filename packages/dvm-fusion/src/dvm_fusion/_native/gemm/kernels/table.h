// The table of micro-kernels. A row says which format it multiplies, how operands are packed into that format, and how
// one vector of products is added. Blocking, prefetching and epilogues are written once, as templates over a row.
//
// All rows work on 32-bit *words*, each with KR values that follow each other along K. Packed A has a row of words for
// each of its rows. A packed *panel* of B has a row for each word, with up to NR columns side by side.
#pragma once

#include "gemm/kernels/packing.h"

namespace dvm {
namespace {

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kNRVectors = 4, kRegisters = 32;
#else
constexpr int kNRVectors = 2, kRegisters = 16;
#endif
constexpr int64_t kNR = kNRVectors * kWidth;
constexpr int kMostMR = 12;

// A narrower tile can be taller. The sums leave a register for each vector of B, and one for the word of A.
constexpr int mr_for(int64_t vectors) { return vectors == 1 ? kMostMR : 9 * vectors < kRegisters ? 8 : 6; }

using Words = Vec<uint32_t>;

// In each row, the source of `pack_a` and `pack_b` has so many rows, and a column for each of `k` values.
struct Float32 {
  static constexpr const char *kName = "float32", *kFeature = nullptr;
  static constexpr DType kOperands = DType::kFloat32, kAccumulator = DType::kFloat32;
  static constexpr int64_t kKR = 1;

  static DVM_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) { return mad(a, b, sum); }
  static DVM_INLINE bool is_packed_a(Matrix from, int64_t) { return from.has_float_rows(); }
  static DVM_INLINE void pack_a(Rows to, Matrix from, int64_t rows, int64_t k) { read(to, from, rows, k); }
  static DVM_INLINE void pack_b(Rows to, Matrix from, int64_t rows, int64_t k) { read(to, from.transposed(), k, rows); }
};

#if defined(__AVX512F__)
// Its two instructions are in assembly, so that no other code is built for AVX512-BF16.
struct BFloat16 {
  static constexpr const char *kName = "bfloat16", *kFeature = "avx512_bf16";
  static constexpr DType kOperands = DType::kBFloat16, kAccumulator = DType::kFloat32;
  static constexpr int64_t kKR = 2;

  static DVM_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }

  // Rounds two rows of floats, and interleaves them into one row of words.
  static DVM_INLINE Floats words_of(const Floats (&values)[2]) {
    __m512i halves;
    asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(halves) : "v"(values[1]), "v"(values[0]));
    const auto lane = lane_numbers<Vec<uint16_t>>();
    return (Floats)_mm512_permutexvar_epi16((__m512i)(lane / 2 + lane % 2 * 16), halves);
  }

  static DVM_INLINE bool is_packed_a(Matrix from, int64_t k) {
    return from.column_stride == 1 && (from.row_stride | k | reinterpret_cast<uintptr_t>(from.data) / 2) % 2 == 0;
  }

  static void pack_a(Rows to, Matrix from, int64_t rows, int64_t k) {
    const auto* data = static_cast<const uint16_t*>(from.data);
    if (from.column_stride != 1 && from.row_stride == 1) return pack_transposed(pack_b, false, to, from, rows, k);
    for (int64_t r = 0; r < rows; ++r, data += from.row_stride) {
      auto* values = reinterpret_cast<uint16_t*>(to[r]);
      if (k % 2) values[k] = 0;
      if (from.column_stride == 1) {
        copy_bytes(values, data, 2 * k);
      } else {
        for (int64_t i = 0; i < k; ++i) values[i] = data[i * from.column_stride];
      }
    }
  }

  static void pack_b(Rows to, Matrix from, int64_t rows, int64_t k) {
    if (is_packed_a(from, k)) return transpose(to.data, to.pitch, from.floats(), from.row_stride / 2, k / 2, rows);
    if (from.row_stride != 1) return pack_transposed(pack_a, true, to, from, rows, k);
    const auto* data = static_cast<const uint16_t*>(from.data);
    for (int64_t i = 0; i < k; i += 2, data += 2 * from.column_stride) {
      write_bytes(to[i / 2], 4 * rows, [&](int64_t at, int64_t bytes) __attribute__((always_inline)) {
        const auto widened = [&](const uint16_t* values) {
          return (Words)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16((1 << bytes / 4) - 1, values + at / 4));
        };
        return (Floats)(i + 1 < k ? widened(data) | widened(data + from.column_stride) << 16 : widened(data));
      });
    }
  }

 private:
  // Packs squares in the other operand's layout, which suits the source's strides, and transposes their words.
  template <class Pack>
  static void pack_transposed(Pack other, bool to_panel, Rows to, Matrix from, int64_t rows, int64_t k) {
    constexpr int64_t kSide = 32;
    float square[kSide * kSide];
    for (int64_t r = 0; r < rows; r += kSide) {
      for (int64_t w = 0; 2 * w < k; w += kSide) {
        const int64_t height = least(kSide, rows - r), values = least(2 * kSide, k - 2 * w);
        other({square, kSide}, from.from(r, 2 * w), height, values);
        to_panel ? transpose(to[w] + r, to.pitch, square, kSide, pieces(values, 2), height)
                 : transpose(to[r] + w, to.pitch, square, kSide, height, pieces(values, 2));
      }
    }
  }
};
#endif

template <class Positions, class... Row>
struct TableOf;

template <int... Position, class... Row>
struct TableOf<std::integer_sequence<int, Position...>, Row...> {
  static constexpr Microkernel kRecords[] = {
      {Row::kName, Row::kFeature, Row::kOperands, Row::kAccumulator, mr_for(kNRVectors), kNR, Row::kKR, Position}...};

  // Calls `run` with the row that the record describes.
  template <class Run>
  static DVM_INLINE void with_row(const Microkernel& record, Run run) {
    ((record.position == Position ? run(Row{}) : void()), ...);
  }
};

template <class... Row>
using Table = TableOf<std::make_integer_sequence<int, sizeof...(Row)>, Row...>;

#if defined(__AVX512F__)
using Microkernels = Table<BFloat16, Float32>;
#else
using Microkernels = Table<Float32>;
#endif

}  // namespace
}  // namespace dvm
