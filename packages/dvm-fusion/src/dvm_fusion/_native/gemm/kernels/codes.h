// The formats of quantized weights, and how a block of their codes becomes the float32 values that are multiplied.
//
// A *block* is kCodeBlock neighbouring values of K. Each format's `load` widens the nth vector of a block.
#pragma once

#include "gemm/kernels/packing.h"

namespace dvm {
namespace {

constexpr int kBlockVectors = kCodeBlock / kWidth;

#if defined(__aarch64__)
// Converts the nth four of sixteen bytes in two instructions. A table lookup puts each at the top of its lane, and
// the conversion takes the bits below it as a fraction. Widening takes an instruction for each doubling.
template <class Stored>
DVM_INLINE Floats convert_quarter(Vec<Stored> bytes, int n) {
  const Words places = (lane_numbers<Words>() + 4 * n) << 24 | 0xffffff;  // a place past the table gives 0
  const uint8x16_t spread = vqtbl1q_u8((uint8x16_t)bytes, (uint8x16_t)places);
  return std::is_signed_v<Stored> ? vcvtq_n_f32_s32((int32x4_t)spread, 24) : vcvtq_n_f32_u32((uint32x4_t)spread, 24);
}
#endif

template <class Stored>
struct ByteCodes {
  static constexpr int64_t kBlockBytes = kCodeBlock;
  static constexpr float kUnit = 1;  // what `load` leaves for the scale to multiply by

  static DVM_INLINE Floats load(const uint8_t* block, int n) {
#if defined(__aarch64__)
    return convert_quarter<Stored>(dvm::load<Vec<Stored>>(block + n / 4 * kVectorBytes), n % 4);
#else
    return convert<float>(load_integers(reinterpret_cast<const Stored*>(block) + n * kWidth));
#endif
  }
};

// Byte j of a block has value j in its low half, and value j + 16 in its high half.
template <class Stored>
struct NibbleCodes {
  static constexpr int64_t kBlockBytes = kCodeBlock / 2;
  static constexpr float kUnit = 1;

  static DVM_INLINE Floats load(const uint8_t* block, int n) {
    constexpr int kHalf = kBlockVectors / 2;
#if defined(__aarch64__)
    const auto bytes = dvm::load<Vec<Stored>>(block);
    const auto low = std::is_signed_v<Stored> ? (Vec<Stored>)((Vec<uint8_t>)bytes << 4) >> 4 : bytes & 15;
    return convert_quarter<Stored>(n >= kHalf ? bytes >> 4 : low, n % kHalf);
#else
    const Integers bytes = load_integers(reinterpret_cast<const Stored*>(block) + n % kHalf * kWidth);
    if (n >= kHalf) return convert<float>(bytes >> 4);
    return convert<float>(std::is_signed_v<Stored> ? (Integers)((Words)bytes << 28) >> 28 : bytes & 15);
#endif
  }
};

// Both float8 formats are widened by way of float16, which has their subnormal numbers too.
template <int ExponentBits>
struct Float8Codes {
  static constexpr int64_t kBlockBytes = kCodeBlock;
  static constexpr float kUnit = ExponentBits == 4 ? 256 : 1;  // the difference between the exponents' biases

  static DVM_INLINE Floats load(const uint8_t* block, int n) {
    // The bits are changed for two vectors at once, and the compiler shares that work between their loads.
    using Halves = Vec<uint16_t, 2 * kWidth>;
    Halves bits = (Halves)load_shorts(reinterpret_cast<const int8_t*>(block) + n / 2 * 2 * kWidth)
                  << (ExponentBits + 3);
    if constexpr (ExponentBits == 4) {
      // The top bit of the exponent is set only by the carry from a code of all ones, which is this format's NaN.
      bits &= 0xbf80;
      bits |= (bits + 0x80) & 0x4000;
    }
#if defined(__aarch64__)
    return n % 2 ? vcvt_high_f32_f16((float16x8_t)bits) : vcvt_f32_f16(vget_low_f16((float16x8_t)bits));
#else
    const auto own = half(bits, n % 2);
    return load_widened<format::float16>(reinterpret_cast<const uint16_t*>(&own));
#endif
  }
};

// The numbers of each group of some rows, as float32. Each has a row for each row of the weights.
struct Factors {
  Rows scales, offsets, zero_points;
};

// Converts one kind of factor. It fills `memory` up to a whole number of vectors.
Rows read_factor(float* memory, Matrix from, int64_t rows, int64_t groups, float absent) {
  const Rows to{memory, groups};
  const int64_t count = padded(rows * groups);
  if (!from.data) return fill_floats(memory, absent, count), to;
  store(memory + count - kWidth, Floats{});
  if (groups == 1) return read(to, from.transposed(), 1, rows), to;
  // One long run is much faster than many short ones.
  const bool is_one_run = from.row_stride == from.column_stride * groups;
  is_one_run ? read(to, from, 1, rows * groups) : read(to, from, rows, groups);
  return to;
}

// The next three turn widened codes into weights. Each is made for one group of one row.
struct Unscaled {
  DVM_INLINE Unscaled(const Quantization&, const Factors&, int64_t, int64_t) {}
  DVM_INLINE Floats operator()(Floats codes) const { return codes; }
};

// Its offset holds the zero point too. That must be 0 or a power of two, so that nothing more is rounded.
struct Scaled {
  DVM_INLINE Scaled(const Quantization&, const Factors& all, int64_t row, int64_t group)
      : scale(all.scales[row] + group), offset(all.offsets[row] + group) {}
  DVM_INLINE Floats operator()(Floats codes) const { return mad(codes, *scale, *offset); }

  const float *scale, *offset;
};

struct ShiftedAndRounded : Scaled {
  DVM_INLINE ShiftedAndRounded(const Quantization& how, const Factors& all, int64_t row, int64_t group)
      : Scaled(how, all, row, group), zero_point(all.zero_points[row] + group), rounding(how.rounding) {}

  DVM_INLINE Floats operator()(Floats codes) const {
    const Floats weights = Scaled::operator()(codes - *zero_point);
    if (rounding == DType::kFloat32) return weights;
    return rounding == DType::kBFloat16 ? format::narrow<format::bfloat16>(weights)
                                        : format::narrow<format::float16>(weights);
  }

  const float* zero_point;
  DType rounding;
};

constexpr int64_t kBand = 16;  // rows whose factors are converted together

// Some rows of codes, from the start of a block on.
struct Band {
  const Quantization& how;
  Factors factors;
  const uint8_t* codes;
  int64_t pitch, rows;
  int64_t skipped;  // the values of the first group that come before `codes`
};

template <class CodesType, class ScalingType>
struct Decoder {
  using Codes = CodesType;
  using Scaling = ScalingType;

  // Converts the factors of so many rows, for the groups that a range of K touches. `memory` takes three floats for
  // each row and group, and three more vectors.
  static Factors read_factors(const Quantization& how, int64_t row, int64_t rows, int64_t first_k, int64_t k,
                              float* memory) {
    if (std::is_same_v<Scaling, Unscaled>) return {};
    const int64_t first = first_k / how.group, groups = pieces(first_k + k, how.group) - first;
    const int64_t count = padded(rows * groups);
    const auto read_all = [&](Matrix from, float absent) {
      memory += count;
      return read_factor(memory - count, from.from(row, first), rows, groups, absent);
    };
    constexpr bool kShifts = std::is_same_v<Scaling, ShiftedAndRounded>;
    const Factors made{read_all(how.scales, 1), read_all(how.offsets, 0),
                       kShifts ? read_all(how.zero_points, 0) : Rows{}};
    const float zero_point = how.zero_point;
    for (int64_t i = 0; i < count && (zero_point || Codes::kUnit != 1); i += kWidth) {
      const Floats scales = load<Floats>(made.scales.data + i);
      if (Codes::kUnit != 1) store(made.scales.data + i, scales * Codes::kUnit);
      float* const changed = (kShifts ? made.zero_points : made.offsets).data + i;
      if (zero_point)
        store(changed, load<Floats>(changed) + (kShifts ? splat<Floats>(zero_point) : scales * -zero_point));
    }
    return made;
  }

  static Band band_at(const GemmOperand& weights, int64_t row, int64_t rows, int64_t first_k, int64_t k,
                      float* memory) {
    const Quantization& how = *weights.quantization;
    const Matrix codes = weights.matrix.from(row, first_k / kCodeBlock * Codes::kBlockBytes);
    const Factors factors = read_factors(how, row, rows, first_k, k, memory);
    return {how, factors, static_cast<const uint8_t*>(codes.data), codes.row_stride, rows, first_k % how.group};
  }
};

// Prefetches the factors of the band after this one, if they follow it in memory.
DVM_INLINE void prefetch_factors(const Quantization& how, int64_t row) {
  const Matrix* const all[] = {&how.scales, &how.zero_points, &how.offsets};
  for (const Matrix* factors : all) {
    if (!factors->data || factors->column_stride > 1) continue;
    const int64_t bytes = kBand * factors->row_stride * factors->element_bytes();
    const auto first = reinterpret_cast<uintptr_t>(factors->from(row, 0).data) + bytes;
    for (int64_t at = 0; at < least(bytes, 1 << 14); at += 64) __builtin_prefetch(reinterpret_cast<void*>(first + at));
  }
}

// Calls `run` with the cheapest decoder that gives these weights.
template <class Run>
DVM_INLINE void with_decoder(const Quantization& how, Run run) {
  const bool folds_zero_point = !how.zero_points.data && !(load<uint32_t>(&how.zero_point) & 0x7fffff);
  const bool is_simple = folds_zero_point && how.rounding == DType::kFloat32;
  const auto general = [&](auto codes) { run(Decoder<decltype(codes), ShiftedAndRounded>{}); };
  const auto either = [&](auto codes) { is_simple ? run(Decoder<decltype(codes), Scaled>{}) : general(codes); };
  switch (how.codes) {
    case Quantization::kInt8:
      if (is_simple && !how.zero_point && !how.scales.data && !how.offsets.data)
        return run(Decoder<ByteCodes<int8_t>, Unscaled>{});
      return either(ByteCodes<int8_t>{});
    case Quantization::kUInt8:
      return general(ByteCodes<uint8_t>{});
    case Quantization::kInt4:
      return general(NibbleCodes<int8_t>{});
    case Quantization::kUInt4:
      return either(NibbleCodes<uint8_t>{});
    case Quantization::kFloat8E4M3:
      return either(Float8Codes<4>{});
    case Quantization::kFloat8E5M2:
      return general(Float8Codes<5>{});
  }
}

}  // namespace
}  // namespace dvm
