// A loop kernel inside a contraction, such as its prologue or epilogue: it runs on each block while that is in cache.
#pragma once

#include <optional>

#include "microkernels/tasks.h"
#include "vm/worker.h"

namespace dvm {

// A whole tensor, seen as one matrix whose rows lie end to end.
struct Dense {
  const void* data;
  int64_t element_bytes, rows, columns;
  bool is_transposed;  // against the matrices that the contraction cuts from it

  struct Block {
    int64_t row, column, rows, columns;
  };

  // `corner` points into the tensor.
  Block block_at(const void* corner, int64_t height, int64_t width) const {
    const int64_t offset = (static_cast<const char*>(corner) - static_cast<const char*>(data)) / element_bytes;
    return {offset / columns, offset % columns, is_transposed ? width : height, is_transposed ? height : width};
  }
};

class Fused {
 public:
  explicit Fused(Ready ready)
      : program_(*ready.program),
        tiling_(*ready.tiling),
        tensors_(std::move(ready.tensors)),
        scalars_(std::move(ready.scalars)),
        execution_(ready.execution) {}

  bool touches(const void* data, int64_t bytes) const;
  bool has_reductions() const { return program_.has_reduced_axes; }
  bool stores_only(const void* data) const;

  // Readies it to run in blocks, if its points are the elements of these matrices, which have one shape.
  // Otherwise the kernel has to be launched by itself.
  bool split_over(const std::vector<Dense>& matrices);
  // The same for whole rows of the one matrix that it stores, if each of its parallel points fills a piece of a row.
  // Weights that are packed, or have a scale for each group, need this.
  bool split_by_rows(const Dense& matrix);
  bool takes_whole_rows() const { return points_per_row_; }
  // Once it is split: another tensor that it walks as it does that matrix, with the strides left open. May be absent.
  Matrix companion(const Dense& matrix) const;
  bool is_split() const { return launch_.has_value(); }
  Failure finish() { return dvm::finish(*launch_); }

  // For a kernel with one axis, whose first tensors each thread brings itself: runs so many of its points on those.
  void split_by_threads() { launch_.emplace(program_, tiling_, tensors_.data(), scalars_.data(), execution_); }
  void run_on(std::initializer_list<void*> own, int64_t points);
  bool reads(int tensor) const { return program_.tensors[tensor].read; }

  // One thread's part. It is set up when it gets its first block.
  class Thread {
   public:
    Thread(Fused* fused, Scratch& scratch) : fused_(fused), scratch_(scratch) {}

    void run(Dense::Block block, void* into = nullptr) {
      if (!worker_) worker_.emplace(*fused_->launch_, scratch_);
      if (const int64_t points = fused_->points_per_row_) {
        const Tiling& tiling = fused_->tiling_;
        return worker_->run_block(block.row * points, 0, block.rows * points, tiling.sizes[tiling.inner_axis], into,
                                  block.row * block.columns, block.rows * block.columns);
      }
      worker_->run_block(block.row, block.column, block.rows, block.columns, into);
    }

   private:
    Fused* fused_;
    Scratch& scratch_;
    std::optional<Worker> worker_;
  };

 private:
  bool overlaps(size_t tensor, const void* data, int64_t bytes) const;
  bool cut_rows(int64_t columns);
  bool is_in_order(size_t access) const;
  int64_t points() const;
  bool walks(const Dense& matrix) const;

  const Program& program_;
  Tiling tiling_;
  const std::vector<void*> tensors_;
  const std::vector<Scalar> scalars_;
  const Execution execution_;
  std::optional<Launch> launch_;
  int64_t points_per_row_ = 0;
};

}  // namespace dvm
