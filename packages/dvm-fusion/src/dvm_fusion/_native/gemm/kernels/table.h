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

#if defined(__aarch64__)
constexpr bool kIsNeon = true;
#else
constexpr bool kIsNeon = false;
#endif

// A narrower tile can be taller. The sums leave a register for each vector of B and one for A. NEON has it the
// other way round: it multiplies by one lane of a vector, so each row of A keeps four words in a register.
constexpr int mr_for(int64_t vectors) {
  return vectors == 1 ? kMostMR : 8 * vectors + (kIsNeon ? 8 : vectors) < kRegisters ? 8 : 6;
}

// NEON's two forms of a row's instruction. In assembly they need no compiler flag, which would let the compiler use
// them elsewhere too. They are volatile, since in any other order a full tile would not fit into the registers.
#define DVM_NEON_PRODUCTS(prefix, vector, word)                                                            \
  static DVM_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {                                  \
    asm volatile(prefix " %0.4s, %1." vector ", %2." vector : "+w"(sum) : "w"(a), "w"(b));                 \
    return sum;                                                                                            \
  }                                                                                                        \
  template <int Lane>                                                                                      \
  static DVM_INLINE Floats multiply_add_by_lane(Floats sum, Floats a, Floats b) {                          \
    asm volatile(prefix " %0.4s, %2." vector ", %1." word "[%3]" : "+w"(sum) : "w"(a), "w"(b), "i"(Lane)); \
    return sum;                                                                                            \
  }
// Lets the assembler take the dot products. Clang 14 heeds the directive only if it also names an extension.
#define DVM_ARM_EXTENSIONS ".arch armv8.6-a+simd\n\t"

// Packs squares in the other operand's layout, which suits the source's strides, and transposes their words.
template <int64_t KR, class Pack>
void pack_transposed(Pack other, bool to_panel, Rows to, Matrix from, int64_t rows, int64_t k) {
  constexpr int64_t kSide = 32;
  float square[kSide * kSide];
  for (int64_t r = 0; r < rows; r += kSide) {
    for (int64_t w = 0; KR * w < k; w += kSide) {
      const int64_t height = least(kSide, rows - r), values = least(KR * kSide, k - KR * w);
      other({square, kSide}, from.from(r, KR * w), height, values);
      to_panel ? transpose(to[w] + r, to.pitch, square, kSide, pieces(values, KR), height)
               : transpose(to[r] + w, to.pitch, square, kSide, height, pieces(values, KR));
    }
  }
}

// In each row, the source of `pack_a` and `pack_b` has so many rows, and a column for each of `k` values.
struct Float32 {
  static constexpr const char *kName = "float32", *kFeature = nullptr;
  static constexpr DType kOperands = DType::kFloat32, kAccumulator = DType::kFloat32;
  static constexpr int64_t kKR = 1, kValueBytes = 4;  // the second counts in weights that were packed in advance
  using Sums = Floats;
  using Result = format::float32;  // the format that the micro-kernel can store finished sums in

#if defined(__aarch64__)
  DVM_NEON_PRODUCTS("fmla", "4s", "s")
#else
  static DVM_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) { return mad(a, b, sum); }
#endif
  static DVM_INLINE bool is_packed_a(Matrix from, int64_t) { return from.has_float_rows(); }
  static DVM_INLINE void pack_a(Rows to, Matrix from, int64_t rows, int64_t k) { read(to, from, rows, k); }
  static DVM_INLINE void pack_b(Rows to, Matrix from, int64_t rows, int64_t k) { read(to, from.transposed(), k, rows); }
};

#if defined(__AVX512F__) || defined(__aarch64__)
#define DVM_HAS_BFLOAT16
// Its instructions are in assembly, so that no other code is built for a processor that has them.
struct BFloat16 {
  static constexpr const char *kName = "bfloat16", *kFeature = kIsNeon ? "bf16" : "avx512_bf16";
  static constexpr DType kOperands = DType::kBFloat16, kAccumulator = DType::kFloat32;
  static constexpr int64_t kKR = 2, kValueBytes = 2;
  using Sums = Floats;
  using Result = format::bfloat16;

#if defined(__aarch64__)
  DVM_NEON_PRODUCTS(DVM_ARM_EXTENSIONS "bfdot", "8h", "2h")
#else
  static DVM_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
#endif

  // Rounds two vectors of floats into the two halves of one.
  static DVM_INLINE Floats rounded(Floats low, Floats high) {
#if defined(__aarch64__)
    uint16x8_t halves;
    asm(DVM_ARM_EXTENSIONS "bfcvtn %0.4h, %1.4s\n\tbfcvtn2 %0.8h, %2.4s" : "=&w"(halves) : "w"(low), "w"(high));
#else
    __m512i halves;
    asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(halves) : "v"(high), "v"(low));
#endif
    return (Floats)halves;
  }

  // Rounds two rows of floats, and interleaves them into one row of words.
  static DVM_INLINE Floats words_of(const Floats (&values)[2]) {
#if defined(__aarch64__)
    const auto halves = (uint16x8_t)rounded(values[0], values[1]);
    return (Floats)vzip1q_u16(halves, vextq_u16(halves, halves, 4));
#else
    const auto lane = lane_numbers<Vec<uint16_t> >();
    return (Floats)_mm512_permutexvar_epi16((__m512i)(lane / 2 + lane % 2 * 16),
                                            (__m512i)rounded(values[0], values[1]));
#endif
  }

  static DVM_INLINE bool is_packed_a(Matrix from, int64_t k) {
    return from.column_stride == 1 && (from.row_stride | k | reinterpret_cast<uintptr_t>(from.data) / 2) % 2 == 0;
  }

  static void pack_a(Rows to, Matrix from, int64_t rows, int64_t k) {
    const auto* data = static_cast<const uint16_t*>(from.data);
    if (from.column_stride != 1 && from.row_stride == 1) return pack_transposed<kKR>(pack_b, false, to, from, rows, k);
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
    if (from.row_stride != 1) return pack_transposed<kKR>(pack_a, true, to, from, rows, k);
    const auto* data = static_cast<const uint16_t*>(from.data);
    for (int64_t i = 0; i < k; i += 2, data += 2 * from.column_stride) {
      write_bytes(to[i / 2], 4 * rows, [&](int64_t at, int64_t bytes) __attribute__((always_inline)) {
        const auto widened = [&](const uint16_t* values) {
#if defined(__aarch64__)
          return (Words)vmovl_u16(vget_low_u16((uint16x8_t)load_bytes(values + at / 4, bytes / 2)));
#else
          return (Words)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16((1 << bytes / 4) - 1, values + at / 4));
#endif
        };
        return (Floats)(i + 1 < k ? widened(data) | widened(data + from.column_stride) << 16 : widened(data));
      });
    }
  }
};
#endif

// The packing of int8 and uint8 values, each into 4 / KR bytes.
template <int64_t KR>
struct IntegerRow {
  static constexpr DType kOperands = DType::kInt8, kAccumulator = DType::kInt32;
  static constexpr int64_t kKR = KR, kValueBytes = 1;
  static constexpr uint32_t kOnes = KR == 2 ? 0x00010001 : 0x01010101;
  using Sums = Integers;

  static void pack_a(Rows to, Matrix from, int64_t rows, int64_t k) {
    if (from.column_stride != 1 && from.row_stride == 1) return pack_transposed<KR>(pack_b, false, to, from, rows, k);
    from.dtype == DType::kInt8 ? pack_rows<int8_t>(to, from, rows, k) : pack_rows<uint8_t>(to, from, rows, k);
  }

  static void pack_b(Rows to, Matrix from, int64_t rows, int64_t k) {
    if (has_words(from, k)) return transpose(to.data, to.pitch, from.floats(), from.row_stride / 4, k / 4, rows);
    if (from.row_stride != 1) return pack_transposed<KR>(pack_a, true, to, from, rows, k);
    from.dtype == DType::kInt8 ? pack_columns<int8_t>(to, from, rows, k) : pack_columns<uint8_t>(to, from, rows, k);
  }

 protected:
  static DVM_INLINE bool has_words(Matrix from, int64_t k) {
    return KR == 4 && from.column_stride == 1 &&
           (from.row_stride | k | reinterpret_cast<uintptr_t>(from.data)) % 4 == 0;
  }

 private:
  template <class Byte>
  static void pack_rows(Rows to, Matrix from, int64_t rows, int64_t k) {
    using Value = std::conditional_t<KR == 2, int16_t, Byte>;
    const auto* data = static_cast<const Byte*>(from.data);
    for (int64_t r = 0; r < rows && k; ++r, data += from.row_stride) {
      auto* const values = reinterpret_cast<Value*>(to[r]);
      to[r][(k - 1) / KR] = 0;
      if (from.column_stride != 1 || k < KR * kWidth) {
        for (int64_t i = 0; i < k; ++i) values[i] = data[i * from.column_stride];
        continue;
      }
      write_bytes(values, k * sizeof(Value), [=](int64_t at, int64_t bytes) __attribute__((always_inline)) {
        if constexpr (KR == 4) return load_bytes(data + at, bytes);
        Byte first[kVectorBytes];
        if (bytes < kVectorBytes) store(first, load_bytes(data + at / 2, uint32_t(bytes) / 2));
        return (Floats)load_shorts(bytes < kVectorBytes ? first : data + at / 2);
      });
    }
  }

  template <class Byte>
  static void pack_columns(Rows to, Matrix from, int64_t rows, int64_t k) {
    constexpr int kBits = 32 / KR;
    const auto* data = static_cast<const Byte*>(from.data);
    for (int64_t i = 0; i < k; i += KR, data += KR * from.column_stride) {
      write_bytes(to[i / KR], 4 * rows, [&](int64_t at, int64_t bytes) __attribute__((always_inline)) {
        Words words{};
        for (int64_t j = 0; j < least(KR, k - i); ++j) {
          const Byte* values = data + j * from.column_stride + at / 4;
          Byte first[kVectorBytes];
          if (bytes < kVectorBytes) store(first, load_bytes(values, uint32_t(bytes) / 4)), values = first;
          words |= ((Words)load_integers(values) & ((1u << kBits) - 1)) << int(j * kBits);
        }
        return (Floats)words;
      });
    }
  }
};

// AVX2's product of bytes saturates, so this row widens them to int16. It has twice the speed of float32.
struct Int16 : IntegerRow<2> {
  static constexpr const char *kName = "int8", *kFeature = nullptr;

  static DVM_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
#if defined(__AVX512F__)
    return (Floats)((Integers)sum + (Integers)_mm512_madd_epi16((__m512i)a, (__m512i)b));
#elif defined(__AVX2__)
    // In assembly, or GCC would compute all of a tile's products first, and spill them.
    Floats products;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=x"(products) : "x"(a), "xm"(b));
    return sum;
#elif defined(__aarch64__)
    return (Floats)vpadalq_s16((int32x4_t)sum, (Shorts)a * (Shorts)b);  // a product of two bytes fits into int16
#else
    const auto low = [](Floats pairs) { return (Integers)((Words)pairs << 16) >> 16; };
    return (Floats)((Integers)sum + low(a) * low(b) + ((Integers)a >> 16) * ((Integers)b >> 16));
#endif
  }

  static DVM_INLINE bool is_packed_a(Matrix, int64_t) { return false; }
  static DVM_INLINE int32_t shift_of_a(DType) { return 0; }
};

// A dot product of bytes takes signed ones from B, and one kind from A. Packing flips the top bit of the other kind,
// which adds or subtracts 128, and the zero point makes up for that.
template <DType BytesOfA>
struct DotProductRow : IntegerRow<4> {
  static DVM_INLINE bool is_packed_a(Matrix from, int64_t k) { return from.dtype == BytesOfA && has_words(from, k); }
  static DVM_INLINE int32_t shift_of_a(DType dtype) {
    return dtype == BytesOfA ? 0 : dtype == DType::kInt8 ? 128 : -128;
  }

  static void pack_a(Rows to, Matrix from, int64_t rows, int64_t k) {
    IntegerRow::pack_a(to, from, rows, k);
    for (int64_t r = 0; r < rows && shift_of_a(from.dtype); ++r) {
      auto* const values = reinterpret_cast<uint8_t*>(to[r]);
      for (int64_t i = 0; i < k; ++i) values[i] ^= 0x80;
    }
  }
};

// The assemblers that come with GCC 10 lack AVX-VNNI.
#if defined(__AVX512F__) || (defined(__AVX2__) && (__GNUC__ >= 11 || defined(__clang__)))
#define DVM_HAS_VNNI
struct Vnni : DotProductRow<DType::kUInt8> {
  static constexpr const char *kName = "int8_vnni", *kFeature = kWidth == 16 ? "avx512_vnni" : "avx_vnni";

  static DVM_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#endif
    return sum;
  }
};
#elif defined(__aarch64__)
struct Dot : DotProductRow<DType::kInt8> {
  static constexpr const char *kName = "int8_dot", *kFeature = "dot";

  DVM_NEON_PRODUCTS(DVM_ARM_EXTENSIONS "sdot", "16b", "4b")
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
using Microkernels = Table<Vnni, Int16, BFloat16, Float32>;
#elif defined(DVM_HAS_VNNI)
using Microkernels = Table<Vnni, Int16, Float32>;
#elif defined(__aarch64__)
using Microkernels = Table<Dot, Int16, BFloat16, Float32>;
#else
using Microkernels = Table<Int16, Float32>;
#endif

}  // namespace
}  // namespace dvm
