// Weights of 4 bits times one or two vectors, in three instructions for each vector of weights: a mask, a conversion
// and a multiply-add. Decoding each weight in full would take longer than reading it from memory.
//
// A lane holds eight codes of one block. Each is masked where it lies, which multiplies it by a power of 16, and the
// vector's value has been multiplied to match. The lane's sum starts from the zero point's share, and is then scaled.
#pragma once

#include "gemm/kernels/codes.h"
#include "gemm/kernels/table.h"

namespace dvm {
namespace {

constexpr int64_t kMostNibbles = 8 * kWidth;  // in a vector of bytes

// Prefetches so many bytes, and moves on.
template <int64_t Bytes>
DVM_INLINE void prefetch_run(uintptr_t& ahead) {
#pragma GCC unroll 4
  for (int64_t line = 0; line < Bytes; line += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + line), 0, 2);
  ahead += Bytes;
}

// sums[c][r] += the sum of the lanes of partial[r][c]
template <class Sums, int Count, int Columns>
DVM_INLINE void add_lanes(Rows sums, const Floats (&partial)[Count][Columns]) {
  using Four = Vec<Lane<Sums>, 4>;
  const auto narrowed = [&](int n) __attribute__((always_inline)) {
    const auto all = (Sums)partial[n % Count][n / Count];
    if constexpr (kWidth == 4) return all;
    if constexpr (kWidth == 8) return half(all, 0) + half(all, 1);
    if constexpr (kWidth == 16) return half(half(all, 0) + half(all, 1), 0) + half(half(all, 0) + half(all, 1), 1);
  };
  const auto pairs = [](Four a, Four b) { return Four{a[0], a[2], b[0], b[2]} + Four{a[1], a[3], b[1], b[3]}; };
#pragma GCC unroll 4
  for (int n = 0; n < Count * Columns; n += 4) {
    const Four four = pairs(pairs(narrowed(n), narrowed(n + 1)), pairs(narrowed(n + 2), narrowed(n + 3)));
    if constexpr (Count == 4) {
      store(sums[n / 4], load<Four>(sums[n / 4]) + four);
    } else {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        float* const sum = sums[(n + i) / Count] + (n + i) % Count;
        store(sum, load<Lane<Sums>>(sum) + four[i]);
      }
    }
  }
}

// Has a value in a register at this point. GCC might put off a sum until it is used, and keep all of its terms till
// then.
DVM_INLINE Floats keep_in_order(Floats sum) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(sum));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(sum));
#endif
  return sum;
}

class NibbleGemv {
 public:
  static bool suits(const GemmTask& task) {
    const Quantization& how = *task.a.quantization;
    return how.codes_per_byte() == 2 && how.rounding == DType::kFloat32 && !how.uneven_groups && task.columns <= 2;
  }

  // An infinity would turn into NaN where the zero point's share is taken off, and a huge value would overflow early.
  static bool can_be_trusted(Rows sums, int64_t columns, int64_t rows) {
    Floats zeros{};
    for (int64_t c = 0; c < columns; ++c)
      for (int64_t r = 0; r < rows; r += kWidth) zeros += load<Floats>(sums[c] + r) * 0;
    return !any(zeros != 0);
  }

  // `b` has a row for each vector, which is padded with zeros to a multiple of kMostNibbles.
  NibbleGemv(const GemmOperand& weights, Rows b, int64_t columns, int64_t first_k, int64_t k, Allocator scratch)
      : weights_(weights), how_(*weights.quantization), columns_(columns), first_k_(first_k), k_(k) {
    // Signed codes are made unsigned by flipping their top bits, which adds 8 to each.
    if (how_.codes == Quantization::kInt4) how_.zero_point += 8, flip_ = 0x88888888;
    is_plain_ = !flip_ && !how_.zero_points.data && !how_.offsets.data;
    vectors_ = scratch.take(pieces(k, kMostNibbles) * columns, 9 * kWidth).data;
    factors_ = scratch.take(3 * kBand, k / kCodeBlock + 2).data;
    by_block_ = scratch.take(3 * kBand, k / kCodeBlock + 2 * kWidth);
    has_wide_groups_ = how_.group % kMostNibbles == 0 || how_.group >= first_k + k;
    places_ = reinterpret_cast<int32_t*>(scratch.take(1, pieces(k, kMostNibbles)).data);
    for (int64_t n = 0, group = 0, end = how_.group - first_k % how_.group; n * kMostNibbles < k; ++n) {
      if (n * kMostNibbles >= end) ++group, end += how_.group;
      places_[n] = has_wide_groups_ ? group : n * kMostNibbles / kCodeBlock;
    }
    float* to = vectors_;
    for (int64_t first = 0; first < k; first += kMostNibbles)
      for (int64_t c = 0; c < columns; ++c, to += 9 * kWidth) rearrange(to, b[c] + first);
  }

  void add(Rows sums, int64_t row, int64_t rows) const {
    constexpr decltype(&NibbleGemv::add_band<1, true>) kKernels[2][2] = {
        {&NibbleGemv::add_band<1, false>, &NibbleGemv::add_band<1, true>},
        {&NibbleGemv::add_band<2, false>, &NibbleGemv::add_band<2, true>}};
    for (int64_t r = 0; r < rows; r += kBand) {
      prefetch_factors(how_, row + r);
      const int64_t count = least(kBand, rows - r);
      const Matrix codes = weights_.matrix.from(row + r, first_k_ / 2);
      const Band band{
          how_, factors_by_block(row + r, count), static_cast<const uint8_t*>(codes.data), codes.row_stride, count, 0};
      (this->*kKernels[columns_ - 1][is_plain_])(sums.from(0, r), band);
    }
  }

 private:
  static constexpr uint32_t kMasks[8] = {0xf, 0xf0, 0xf00, 0xf000, 0xf0000, 0xf00000, 0xf000000};
  static constexpr float kGain = 0x1p24f;  // of every product, so that no value has to be made smaller

  // Writes a vector for each of a lane's eight codes, and a ninth with minus their sum. If all groups have the same
  // zero point, the ninth is multiplied by it.
  void rearrange(float* to, const float* from) const {
    float total[kWidth];
    for (int64_t block = 0; block < kWidth / 4; ++block, from += kCodeBlock) {
      using Four = Vec<float, 4>;
      Four sum{};
#pragma GCC unroll 8
      for (int n = 0; n < 8; ++n) {
        const float* const first = from + n / 2 + n % 2 * 16;
        const Four values{first[0], first[4], first[8], first[12]};
        store(to + n * kWidth + 4 * block, values * (kGain / (1 << 4 * (n % 7))));
        sum += values;
      }
      store(total + 4 * block, sum);
    }
    store(to + 8 * kWidth, load<Floats>(total) * (-kGain * (is_plain_ ? how_.zero_point : 1)));
  }

  // Each row has the factors of each block, or of each group if those are wide. Some finite numbers follow.
  Factors factors_by_block(int64_t row, int64_t rows) const {
    const int64_t first = first_k_ / how_.group, groups = pieces(first_k_ + k_, how_.group) - first;
    const auto read_all = [&](int which, Matrix from, float absent, float addend) {
      const Rows by_group =
          read_factor(factors_ + which * kBand * (k_ / kCodeBlock + 2), from.from(row, first), rows, groups, absent);
      for (int64_t i = 0; i < rows * groups && addend; i += kWidth)
        store(by_group.data + i, load<Floats>(by_group.data + i) + addend);
      if (how_.group == kCodeBlock || has_wide_groups_) return fill_floats(by_group[rows], 0, kWidth / 4), by_group;
      const Rows to = by_block_.from(which * kBand, 0);
      const int64_t blocks = k_ / kCodeBlock, per_group = how_.group / kCodeBlock,
                    skipped = first_k_ % how_.group / kCodeBlock;
      for (int64_t r = 0; r < rows; ++r) {
        for (int64_t g = 0, at = 0; g < groups; ++g) {
          const int64_t end = least((g + 1) * per_group - skipped, blocks);
          for (; at < end; at += kWidth) store(to[r] + at, splat<Floats>(by_group[r][g]));
          at = end;
        }
        store(to[r] + blocks, Floats{});
      }
      return to;
    };
    const Rows scales = read_all(0, how_.scales, 1, 0);
    if (is_plain_) return {scales, {}, {}};
    return {scales, how_.offsets.data ? read_all(1, how_.offsets, 0, 0) : Rows{},
            read_all(2, how_.zero_points, 0, how_.zero_point)};
  }

  // Gives each lane one of the first few factors.
  static DVM_INLINE Floats pick(const float* factors, [[maybe_unused]] Words which) {
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps((__m512i)which, _mm512_castps128_ps512(load<__m128>(factors)));
#elif defined(__AVX2__)
    return _mm256_permutevar_ps((Floats)_mm256_set1_pd(load<double>(factors)), (__m256i)which);
#else
    return splat<Floats>(*factors);
#endif
  }

  template <int Columns, bool IsPlain>
  void add_band(Rows sums, const Band& given) const {
    constexpr int kRows = kRegisters == 32 ? 4 : 4 / Columns;
    const Band band = given;
    const Factors& factors = band.factors;
    const int64_t bytes = k_ / 2;
    const Words which = has_wide_groups_ ? Words{} : lane_numbers<Words>() / 4;
    const auto spread = [which](const float* first) __attribute__((always_inline)) { return pick(first, which); };
    auto ahead = reinterpret_cast<uintptr_t>(band.codes) + kBand * band.pitch;
    for (int64_t row = 0; row < band.rows; row += kRows) {
      int64_t rows[kRows];
      for (int r = 0; r < kRows; ++r) rows[r] = least(row + r, band.rows - 1);
      Floats totals[kRows][Columns] = {};
      const float* vectors = vectors_;
      const auto add_vector = [&](int64_t at, auto fetch) __attribute__((always_inline)) {
        const auto vector = [&](int c, int n) { return load<Floats>(vectors + (9 * c + n) * kWidth); };
        const int64_t place = places_[uint64_t(at) / kVectorBytes];
        prefetch_run<kRows * kVectorBytes>(ahead);
        Words codes[kRows];
        Floats partial[kRows][Columns];
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          codes[r] = (Words)fetch(band.codes + rows[r] * band.pitch + at) ^ (IsPlain ? 0 : flip_);
          if constexpr (kIsNeon) asm volatile("" : "+r"(vectors));  // another load needs no vector pipe, unlike a copy
#pragma GCC unroll 2
          for (int c = 0; c < Columns; ++c)
            partial[r][c] = IsPlain ? vector(c, 8) : vector(c, 8) * spread(factors.zero_points[rows[r]] + place);
        }
        // The rows take turns, since each one's multiply-adds wait for each other.
        const uint32_t* masks = kMasks;
        if (kRegisters == 16)
          asm volatile("" : "+r"(masks));  // or the compiler would keep them all, and spill the sums
#pragma GCC unroll 8
        for (int n = 0; n < 8; ++n) {
          const auto masked = [&](int r) { return (Floats)(n < 7 ? codes[r] & masks[n] : codes[r] >> 28); };
          Floats weights[kRows];
          // Some Arm cores look only a few instructions ahead, so there each stage is done for all the rows.
#pragma GCC unroll 8
          for (int r = 0; r < 2 * kRows * kIsNeon; ++r)
            weights[r % kRows] = keep_in_order(r < kRows ? masked(r) : convert<float>((Integers)weights[r % kRows]));
#pragma GCC unroll 4
          for (int r = 0; r < kRows; ++r) {
            if constexpr (!kIsNeon) weights[r] = convert<float>((Integers)masked(r));
#pragma GCC unroll 2
            for (int c = 0; c < Columns; ++c) {
              partial[r][c] = Float32::multiply_add(partial[r][c], weights[r], vector(c, n));
              if constexpr (kRegisters == 16) partial[r][c] = keep_in_order(partial[r][c]);
            }
          }
        }
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          const Floats scales = spread(factors.scales[rows[r]] + place);
#pragma GCC unroll 2
          for (int c = 0; c < Columns; ++c) {
            Floats& total = totals[r][c];
            total = mad(partial[r][c], scales, total);
            if (!IsPlain && factors.offsets.data)
              total = mad(-vector(c, 8), spread(factors.offsets[rows[r]] + place), total);
          }
        }
        vectors += 9 * Columns * kWidth;
      };
      int64_t at = 0;
      for (; at + kVectorBytes <= bytes; at += kVectorBytes)
        add_vector(at, [](const uint8_t* from) { return load<Floats>(from); });
      if (at < bytes)
        add_vector(at, [=](const uint8_t* from) { return load_bytes(from, kVectorBytes == 32 ? 16 : bytes - at); });
#pragma GCC unroll 8
      for (int n = 0; n < kRows * Columns; ++n) totals[n / Columns][n % Columns] *= 1 / kGain;
      add_lanes<Floats>(sums.from(0, row), totals);
    }
  }

  const GemmOperand& weights_;
  Quantization how_;
  const int64_t columns_, first_k_, k_;
  uint32_t flip_ = 0;
  bool is_plain_;         // the codes are unsigned, with one zero point and no offsets
  bool has_wide_groups_;  // each vector of bytes lies within one
  int32_t* places_;       // for each vector of bytes, where its factors begin
  float *vectors_, *factors_;
  Rows by_block_;
};

}  // namespace
}  // namespace dvm
