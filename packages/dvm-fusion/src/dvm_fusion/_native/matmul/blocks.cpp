// A matmul in blocks: a packed block of b stays in L2 while the strips of a go past it.
#include "matmul/microkernel.h"

namespace dvm {
namespace {

// In floats. The packed block takes half of the L2 that such processors have.
constexpr int64_t kPackedBlock = kVectorBytes == 64 ? 128 << 10 : 64 << 10;
constexpr int64_t kGroupPitch = kBlockDepth + 16;  // not a power of two, or the rows would share cache sets
constexpr int64_t kStaged = kMatmulScratch - kPackedBlock - kGroupRows * kGroupPitch;
constexpr int64_t kMostBlockColumns = 1024;
constexpr int64_t kFewRows = 512;  // under so many, a block is soon done, and L2 holds the next one too

class Blocks {
 public:
  Blocks(const MatmulTask& task, float* scratch)
      : task_(task), panels_(scratch), group_{scratch + kPackedBlock, kGroupPitch} {
    depth_ = even_piece(task.depth, kBlockDepth, 16);
    const int64_t floats = task.rows < kFewRows && task.columns > task.rows ? kPackedBlock / 2 : kPackedBlock;
    width_ = even_piece(task.columns, least(floats / depth_ / kPanel * kPanel, kMostBlockColumns), kPanel);
    staged_ = {group_[kGroupRows], width_ + 16};
    keeps_sums_ = !task.out.has_float_rows() && depth_ < task.depth;
    height_ =
        keeps_sums_ ? even_piece(task.rows, kStaged / staged_.pitch / kGroupRows * kGroupRows, kGroupRows) : task.rows;
  }

  void run() {
    for (int64_t row = 0; row < task_.rows; row += height_) {
      for (int64_t column = 0; column < task_.columns; column += width_) {
        const MatmulTask part =
            task_.part(row, column, least(height_, task_.rows - row), least(width_, task_.columns - column));
        int64_t k = 0;
        do {
          const int64_t turns = turns_in(part, k) * pieces(part.rows, strip_of(part));
          prefetchers_.block = k + depth_ < task_.depth ? prefetch_block(k + depth_, column, turns)
                                                        : prefetch_block(0, column + width_, turns);
          multiply_block(part, k);
        } while ((k += depth_) < task_.depth);
      }
    }
  }

 private:
  static int64_t strip_of(const MatmulTask& part) { return strip_rows(pieces(least(part.columns, kPanel), kWidth)); }
  int64_t depth_at(int64_t k) const { return least(depth_, task_.depth - k); }

  // For one strip.
  int64_t turns_in(const MatmulTask& part, int64_t k) const {
    return pieces(part.columns, kPanel) * pieces(depth_at(k), Prefetcher::kTermsPerTurn);
  }

  Prefetcher prefetch_block(int64_t k, int64_t column, int64_t turns) const {
    if (column >= task_.columns || task_.rows >= kFewRows) return {};
    return {task_.b.from(k, column), depth_at(k), least(width_, task_.columns - column), turns};
  }

  void multiply_block(const MatmulTask& part, int64_t k) {
    const int64_t depth = depth_at(k), strip = strip_of(part), turns = turns_in(part, k);
    const bool in_place = part.out.has_float_rows(), is_last = k + depth == part.depth;
    pack_panels(panels_, part.b.from(k, 0), depth, part.columns);
    for (int64_t row = 0; row < part.rows; row += kGroupRows) {
      const int64_t rows = least(kGroupRows, part.rows - row), next = row + rows;
      const Matrix left = part.a.from(row, k), bias = part.bias.from(row, 0);
      const Rows a = left.has_float_rows() ? rows_of(left) : (read(group_, left, rows, depth), group_);
      const Rows sums = in_place ? rows_of(part.out.from(row, 0)) : staged_.from(keeps_sums_ * row, 0);
      const Rows addend = k                                     ? sums
                          : !bias.data || bias.has_float_rows() ? rows_of(bias)
                                                                : (read(sums, bias, rows, part.columns), sums);
      if (next < part.rows)
        prefetchers_.strip = {part.a.from(next, k), least(kGroupRows, part.rows - next), depth,
                              turns * pieces(rows, strip)};
      for (int64_t r = 0; r < rows; r += strip)
        multiply_panels(a.from(r, 0), panels_, addend.from(r, 0), sums.from(r, 0), least(strip, rows - r), part.columns,
                        depth, prefetchers_);
      if (is_last && !in_place) write(part.out.from(row, 0), sums, rows, part.columns);
    }
  }

  const MatmulTask& task_;
  float* panels_;
  Rows group_;   // rows of a that cannot be read in place
  Rows staged_;  // sums that cannot be made in place
  bool keeps_sums_;
  int64_t height_, width_, depth_;
  Prefetchers prefetchers_;
};

}  // namespace

void DVM_ISA::multiply(const MatmulTask& task, float* scratch) { Blocks(task, scratch).run(); }

}  // namespace dvm
