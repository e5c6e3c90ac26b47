// Multiplying quantized weights. With a few vectors, each block of codes is decoded in registers.
// With more, a GEMM has some rows decoded at a time, and multiplies those as it does any others.
#include "gemm/kernels/nibble_gemv.h"

namespace dvm {
namespace {

constexpr int64_t kRowsAtOnce = 4096, kKAtOnce = 8192;
constexpr int64_t kWordsInL1 = 5120;  // of the vectors, which a whole band is multiplied with before the next are read

// Calls `visit` with each block of Count rows, its group, and its first value of K. A last block is filled with zeros.
template <class Codes, int Count, class Visit>
DVM_INLINE void for_each_block(const Band& band, const int64_t (&rows)[Count], int64_t k, int64_t end, Visit visit) {
  const uint8_t* blocks[Count];
  uint8_t last[Count][kCodeBlock];
  for (int r = 0; r < Count; ++r) blocks[r] = band.codes + rows[r] * band.pitch + k / kCodeBlock * Codes::kBlockBytes;
  const int64_t size = band.how.group;
  int64_t group = k ? (band.skipped + k) / size : 0, next_group = (group + 1) * size - band.skipped;
  for (; k < end; k += kCodeBlock) {
    if (k >= next_group) ++group, next_group += size;
    if (Codes::kBlockBytes == kCodeBlock && __builtin_expect(end - k < kCodeBlock, 0)) {
#pragma GCC unroll 8
      for (int r = 0; r < Count; ++r) {
        for (int64_t i = 0; i < kCodeBlock; ++i) last[r][i] = i < end - k ? blocks[r][i] : 0;
        blocks[r] = last[r];
      }
    }
    visit(blocks, group, k);
#pragma GCC unroll 8
    for (int r = 0; r < Count; ++r) blocks[r] += Codes::kBlockBytes;
  }
}

// The next three give a GEMV its weights as vectors of one micro-kernel's words.
template <class DecoderType>
struct FloatWeights : DecoderType {
  using Row = Float32;
};

struct IntegerWeights {
  using Row = Int16;
  using Scaling = Unscaled;
  struct Codes {
    static constexpr int64_t kBlockBytes = kCodeBlock;
    static DVM_INLINE Floats load(const uint8_t* block, int n) {
      return (Floats)load_shorts(reinterpret_cast<const int8_t*>(block) + n * 2 * kWidth);
    }
  };
  static Band band_at(const GemmOperand& weights, int64_t row, int64_t rows, int64_t first_k, int64_t, float*) {
    const Matrix codes = weights.matrix.from(row, first_k);
    return {*weights.quantization, {}, static_cast<const uint8_t*>(codes.data), codes.row_stride, rows, 0};
  }
};

// These are decoded a band at a time, which suits any format and uneven groups.
struct DecodedWeights {
  using Row = Float32;
  using Scaling = Unscaled;
  struct Codes {
    static constexpr int64_t kBlockBytes = 4 * kCodeBlock;
    static DVM_INLINE Floats load(const uint8_t* block, int n) { return dvm::load<Floats>(block + n * kVectorBytes); }
  };
  static Band band_at(const GemmOperand& weights, int64_t row, int64_t rows, int64_t first_k, int64_t k,
                      float* memory) {
    for (int64_t done = 0; done < k; done += kChunkWords)
      DVM_ISA::dequantize(memory + done, kKAtOnce, weights, row, first_k + done, rows, least(kChunkWords, k - done));
    return {*weights.quantization, {}, reinterpret_cast<const uint8_t*>(memory), 4 * kKAtOnce, rows, 0};
  }
};

// Adds the products of a band with Columns vectors, from `first` to `end` along K. `sums` has a row for each vector,
// and `b` has them interleaved. Returns how far `ahead` has been prefetched.
template <class Weights, int Columns>
uintptr_t add_band(Rows sums, const Band& given, const float* b, int64_t first, int64_t end, uintptr_t ahead) {
  using Row = typename Weights::Row;
  using Codes = typename Weights::Codes;
  // With little to decode, four sums would keep NEON's four pipes waiting for each other.
  constexpr int kMostRows = kIsNeon && std::is_same_v<typename Weights::Scaling, Unscaled> ? 8 : 4;
  constexpr int kRows = Columns * kMostRows <= kRegisters / 2 ? kMostRows : kRegisters / 2 / Columns;
  // Where there are registers enough, a vector is loaded once for all the rows. One alone is better left in memory.
  constexpr int kTogether = kIsNeon || (kRegisters == 32 && Columns > 1) ? kRows : 1;
  constexpr bool kHasNibbles = Codes::kBlockBytes < kCodeBlock;
  constexpr int kVectors = kBlockVectors / Row::kKR, kHalf = (kVectors + 1) / 2;
  const Band band = given;
  for (int64_t row = 0; row < band.rows; row += kRows) {
    int64_t rows[kRows];
    for (int r = 0; r < kRows; ++r) rows[r] = least(row + r, band.rows - 1);
    Floats partial[kRows][Columns] = {};
    const float* vectors = b + first / Row::kKR * Columns;
    const auto add_block = [&](const uint8_t* const* blocks, int64_t group, int64_t) __attribute__((always_inline)) {
      prefetch_run<kRows * Codes::kBlockBytes>(ahead);
#pragma GCC unroll 32
      for (int turn = 0; turn < kRows / kTogether * kVectors; ++turn) {
        const int first_row = turn / kVectors * kTogether, step = turn % kVectors;
        const int n = kHasNibbles ? step / 2 + step % 2 * kHalf : step;  // the two of a byte follow each other
        Floats weights[kTogether], vector;
#pragma GCC unroll 8
        for (int r = first_row; r < first_row + kTogether; ++r) {
          const typename Weights::Scaling scaling(band.how, band.factors, rows[r], group);
          weights[r - first_row] = scaling(Codes::load(blocks[r], n));
          if constexpr (kIsNeon) weights[r] = keep_in_order(weights[r]);
        }
#pragma GCC unroll 16
        for (int each = 0; each < Columns * kTogether; ++each) {
          const int c = each / kTogether, r = each % kTogether;
          if (!r) vector = load<Floats>(vectors + (n * Columns + c) * kWidth);
          if (!r && kTogether > 1) vector = keep_in_order(vector);
          partial[first_row + r][c] = Row::multiply_add(partial[first_row + r][c], weights[r], vector);
        }
      }
      vectors += kVectors * Columns * kWidth;
    };
    for_each_block<Codes>(band, rows, first, end, add_block);
    add_lanes<typename Row::Sums>(sums.from(0, row), partial);
  }
  return ahead;
}

// Calls `visit` with the first column and the log2 of the size of each pass. The vectors go in passes of 8, 4, 2 and 1.
template <class Visit>
DVM_INLINE void for_each_pass(int64_t columns, Visit visit) {
  for (int64_t c = 0, size = 3; c < columns; c += 1 << size) {
    while (c + (1 << size) > columns) --size;
    visit(c, size);
  }
}

// Some rows of a task, and some of its K. `b` has a row of words for each vector, and ends in zeros.
struct Piece {
  const GemmOperand& weights;
  int64_t row, rows, first_k, k, columns;
  Rows b, sums;
};

template <class Weights>
void multiply_piece(const Piece& piece, Allocator scratch) {
  using Row = typename Weights::Row;
  constexpr decltype(&add_band<Weights, 1>) kKernels[] = {add_band<Weights, 1>, add_band<Weights, 2>,
                                                          add_band<Weights, 4>, add_band<Weights, 8>};
  const int64_t k = piece.k, words = pieces(k, kCodeBlock) * kCodeBlock / Row::kKR;
  const Rows interleaved = scratch.take(piece.columns, words);
  for_each_pass(piece.columns, [&](int64_t first, int64_t size) {
    float* to = interleaved[first];
    for (int64_t word = 0; word < words; word += kWidth)
      for (int64_t c = first; c < first + (1 << size); ++c, to += kWidth) store(to, load<Floats>(piece.b[c] + word));
  });
  const int64_t chunk = kWordsInL1 * Row::kKR / least(piece.columns, 8) / kCodeBlock * kCodeBlock;
  const int64_t step = pieces(pieces(k, pieces(k, chunk)), kCodeBlock) * kCodeBlock;
  for (int64_t r = 0; r < piece.rows; r += kBand) {
    prefetch_factors(*piece.weights.quantization, piece.row + r);
    const Band band = Weights::band_at(piece.weights, piece.row + r, least(kBand, piece.rows - r), piece.first_k, k,
                                       scratch.memory + scratch.used);
    auto ahead = reinterpret_cast<uintptr_t>(band.codes) + kBand * band.pitch;
    for (int64_t first = 0; first < k; first += step) {
      const uintptr_t before = ahead;
      for_each_pass(piece.columns, [&](int64_t c, int64_t size) {
        ahead = kKernels[size](piece.sums.from(c, r), band, interleaved[c], first, least(first + step, k), before);
      });
    }
  }
}

template <class Row>
void multiply_rows(const GemmTask& task, int64_t row, int64_t rows, float* memory,
                   void (*multiply)(const Piece&, Allocator)) {
  // A pass is filled up with a vector of zeros if that saves two others.
  const int64_t columns = task.columns + (task.columns % 4 == 3);
  Allocator scratch{memory};
  const Rows sums = scratch.take(columns, (pieces(rows, kBand) | 1) * kBand);
  const Rows b = scratch.take(columns, pieces(least(task.k, kKAtOnce), kMostNibbles) * kMostNibbles + 16);
  const auto start_sums = [&] {
    zero_bytes(sums.data, 4 * columns * sums.pitch);
    if (task.bias.data) read(sums, task.bias.from(row, task.column).transposed(), task.columns, rows);
  };
  const auto for_each_piece = [&](auto visit) {
    for (int64_t first_k = 0; first_k < task.k; first_k += kKAtOnce) {
      const int64_t k = least(kKAtOnce, task.k - first_k), whole = k / kCodeBlock * kCodeBlock / Row::kKR;
      for (int64_t c = 0; c < columns; ++c)
        c < task.columns ? zero_bytes(b[c] + whole, 4 * (b.pitch - whole)) : zero_bytes(b[c], 4 * b.pitch);
      Row::pack_a(b, task.b.matrix.from(task.column, first_k), task.columns, k);
      visit(Piece{task.a, row, rows, first_k, k, columns, b, sums});
    }
  };
  bool is_done = false;
  if (NibbleGemv::suits(task)) {
    start_sums();
    for_each_piece(
        [&](const Piece& p) { NibbleGemv(p.weights, p.b, p.columns, p.first_k, p.k, scratch).add(sums, row, rows); });
    is_done = NibbleGemv::can_be_trusted(sums, columns, rows);
  }
  if (!is_done) start_sums(), for_each_piece([&](const Piece& piece) { multiply(piece, scratch); });
  write(task.out.from(row, task.column).transposed(), sums, task.columns, rows);
}

static_assert(kQuantizedGemvColumns * (kRowsAtOnce + 2 * kKAtOnce + 32) + kBand * kKAtOnce <=
              kGemmScratch - kPrologueWords);

template <class Weights>
void multiply(const GemmTask& task, float* scratch) {
  for (int64_t r = 0; r < task.rows; r += kRowsAtOnce)
    multiply_rows<typename Weights::Row>(task, task.row + r, least(kRowsAtOnce, task.rows - r), scratch,
                                         multiply_piece<Weights>);
}

template <class Decoder>
void decode(Rows to, const GemmOperand& weights, int64_t row, int64_t first_k, int64_t rows, int64_t k) {
  float memory[3 * kBand * (kChunkWords / kCodeBlock + 2)];
  for (int64_t first = 0; first < rows; first += kBand) {
    const Band band = Decoder::band_at(weights, row + first, least(kBand, rows - first), first_k, k, memory);
    for (int64_t r = 0; r < band.rows; ++r) {
      float* const values = to[first + r];
      const auto visit = [&](auto blocks, int64_t group, int64_t at) __attribute__((always_inline)) {
        const typename Decoder::Scaling scaling(band.how, band.factors, r, group);
        Floats decoded[kBlockVectors];
#pragma GCC unroll 8
        for (int n = 0; n < kBlockVectors; ++n) decoded[n] = scaling(Decoder::Codes::load(blocks[0], n));
#pragma GCC unroll 8
        for (int n = 0; n < kBlockVectors; ++n) store(values + at + n * kWidth, decoded[n]);
      };
      for_each_block<typename Decoder::Codes>(band, {r}, 0, k, visit);
    }
  }
}

// Slow, but GPTQ's groups are uneven only where a layer's last is short or the layer was cut into shards.
void apply_uneven_factors(Rows codes, const Quantization& how, int64_t row, int64_t first_k, int64_t rows, int64_t k) {
  const auto factor = [&](Matrix all, int64_t r, int64_t group, float absent) {
    if (all.data) read({&absent, 1}, all.from(row + r, group), 1, 1);
    return absent;
  };
  for (int64_t r = 0; r < rows; ++r) {
    float scale = 0, offset = 0, zero_point = 0;
    const Factors factors{{&scale, 0}, {&offset, 0}, {&zero_point, 0}};
    for (int64_t i = 0, group = -1; i < k; ++i) {
      if (group != how.uneven_groups[first_k + i]) {
        group = how.uneven_groups[first_k + i], zero_point = factor(how.zero_points, r, group, 0) + how.zero_point;
        scale = factor(how.scales, r, group, 1), offset = factor(how.offsets, r, group, 0);
      }
      codes[r][i] = ShiftedAndRounded(how, factors, 0, 0)(splat<Floats>(codes[r][i]))[0];
    }
  }
}

}  // namespace

void DVM_ISA::quantized_gemv(const GemmTask& task, float* scratch) {
  if (task.a.form == GemmOperand::kQuantized) {
    // On x86 without AVX2 our contractions run only on request, and a kernel for each format would be slow to build.
#if defined(__AVX2__) || defined(__aarch64__)
    if (!task.a.quantization->uneven_groups)
      return with_decoder(*task.a.quantization,
                          [&](auto decoder) { multiply<FloatWeights<decltype(decoder)>>(task, scratch); });
#endif
    return multiply<DecodedWeights>(task, scratch);
  }
  const Quantization plain{};
  GemmTask own = task;
  own.a.quantization = &plain;
  multiply<IntegerWeights>(own, scratch);
}

void DVM_ISA::dequantize(float* to, int64_t pitch, const GemmOperand& weights, int64_t row, int64_t first_k,
                         int64_t rows, int64_t k) {
  if (const Quantization& how = *weights.quantization; how.uneven_groups) {
    const Quantization codes_alone{how.codes};
    dequantize(to, pitch, {weights.form, weights.matrix, nullptr, &codes_alone}, row, first_k, rows, k);
    return apply_uneven_factors({to, pitch}, how, row, first_k, rows, k);
  }
  with_decoder(*weights.quantization,
               [&](auto decoder) { decode<decltype(decoder)>({to, pitch}, weights, row, first_k, rows, k); });
}

}  // namespace dvm
