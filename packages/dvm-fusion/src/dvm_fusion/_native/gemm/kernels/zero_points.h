// Taking the zero points out of integer sums: (A - a)(B - b)' = A B' - a (1 B') - ((A - a) 1') b, where 1 is all ones.
// The micro-kernel computes those two products with ones. Partial sums may wrap around, which cancels in the end.
#pragma once

#include "gemm/kernels/microkernel.h"

namespace dvm {
namespace {

template <class Row>
class ZeroPoints {
 public:
  static constexpr int64_t kScratch = kChunkWords * kWidth + kMostNC + 16 + kMostMC * 16;

  ZeroPoints(const GemmTask& task, Allocator& scratch)
      : ones_(scratch.take(kChunkWords, kWidth)),
        column_sums_(scratch.take(1, kMostNC + 16)),
        row_sums_(scratch.take(kMostMC, kWidth)),
        columns_(task.columns) {
    if constexpr (std::is_same_v<typename Row::Sums, Integers>) {
      of_a_ =
          Row::shift_of_a(task.a.matrix.dtype) + (task.a.quantization ? int32_t(task.a.quantization->zero_point) : 0);
      if (task.b.quantization) of_b_ = task.b.quantization->zero_points.from(task.column, 0);
      const int64_t count = of_b_.data ? kWidth : of_a_ ? 1 : 0, words = pieces(task.k_chunk, Row::kKR);
      write_bytes(ones_.data, 4 * words * count, [](int64_t, int64_t) { return (Floats)splat<Words>(Row::kOnes); });
    }
  }

  // Call it for each chunk of B, in order.
  void add_columns(PackedB b, int64_t words, bool is_first, Prefetchers& prefetchers) {
    if (!of_a_) return;
    const Rows addend = is_first ? Rows{} : column_sums_;
    macrokernel<Row>({ones_}, b, addend, column_sums_, 1, padded(columns_), words, prefetchers);
    is_multiplied_ = false;
  }

  // Corrects the sums for B's zero points, after one chunk's products have been added.
  void subtract_rows(Rows sums, const PackedA& a, int64_t rows, int64_t k, Prefetchers& prefetchers) {
    if (!of_b_.data) return;
    macrokernel<Row>(a, {ones_, 0}, {}, row_sums_, rows, kWidth, pieces(k, Row::kKR), prefetchers);
    for (int64_t r = 0; r < rows; ++r) {
      const int32_t sum = load<int32_t>(row_sums_[r]) - of_a_ * int32_t(k);
      for (int64_t c = 0; c < columns_; ++c)
        store(sums[r] + c, load<int32_t>(sums[r] + c) - sum * load<int32_t>(of_b_.from(c, 0).data));
    }
  }

  // Corrects complete sums for A's zero point.
  void subtract_columns(Rows sums, int64_t rows) {
    if (!of_a_) return;
    auto* const __restrict terms = reinterpret_cast<int32_t*>(column_sums_.data);
    const int64_t columns = columns_;
    if (!is_multiplied_)
      for (int64_t c = 0; c < columns; ++c) terms[c] *= of_a_;
    is_multiplied_ = true;
    for (int64_t r = 0; r < rows; ++r) {
      auto* const __restrict row = reinterpret_cast<int32_t*>(sums[r]);
      for (int64_t c = 0; c < columns; ++c) row[c] -= terms[c];
    }
  }

 private:
  const Rows ones_, column_sums_, row_sums_;
  const int64_t columns_;
  int32_t of_a_ = 0;
  Matrix of_b_{};
  bool is_multiplied_ = false;  // the column sums, by A's zero point
};

}  // namespace
}  // namespace dvm
