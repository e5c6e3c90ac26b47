// A loop kernel inside a contraction, such as its prologue or epilogue. It runs on each block while that is in cache.
#pragma once

#include <optional>

#include "gemm/tasks.h"
#include "vm/description.h"
#include "vm/worker.h"

namespace dvm {

// A whole tensor, seen as one matrix whose rows are contiguous and evenly spaced.
struct Dense {
  int64_t element_bytes, rows, columns;
  bool is_transposed;       // against the matrices that the contraction cuts from it
  int64_t pitch = columns;  // it is larger in a part of a concatenation

  struct Block {
    int64_t row, column, rows, columns;
  };

  // `corner` points into the tensor that starts at `data`.
  Block block_at(const void* data, const void* corner, int64_t height, int64_t width) const {
    const int64_t offset = (static_cast<const char*>(corner) - static_cast<const char*>(data)) / element_bytes;
    return {offset / pitch, offset % pitch, is_transposed ? width : height, is_transposed ? height : width};
  }
};

// An epilogue that only does what an OutputStage can. _targets/host/output_stage.py defines the fields.
struct StageOperands {
  StageOperands(const Description& described, size_t tensors);

  int mean, scale, shift, residual;
  float low, high;
};

class Fused {
 public:
  // `links` come from the plan. For each of the kernel's tensors they give the result of the contraction that it is,
  // or for a prologue the operand, and otherwise -1.
  Fused(const Ready& ready, const std::vector<int>& links);

  // Whether this launch has the sizes and strides that it was prepared for.
  bool suits(const Ready& ready) const { return ready.tiling == original_; }
  bool has_reductions() const { return program_.has_reduced_axes; }
  // If it reduces each column over groups of so many rows, as a batch norm's partial sums do. Otherwise 0.
  int64_t rows_per_group() const { return tiling_.across ? tiling_.sizes[tiling_.inner_axis] : 0; }
  bool needs_whole_rows() const { return has_reductions() && !tiling_.across; }
  bool reads(int tensor) const { return program_.tensors[tensor].read; }
  bool touches(int link) const { return std::count(links_.begin(), links_.end(), link); }
  bool stores_only(int link) const;

  // A contraction calls one of the next three while it is prepared. If that fails, or it calls none, the kernel runs
  // over the whole tensor instead, as a launch of its own.

  // Prepares it for any blocks, if its points are the elements of the linked tensors, which all lie as `matrix` does.
  bool split_into_blocks(const Dense& matrix, const std::vector<int>& links);
  // The same for a kernel that has groups of rows. A thread's blocks must then begin with a group, and follow each
  // other.
  bool split_into_groups(const Dense& matrix, const std::vector<int>& links);
  // Prepares it for whole rows of the one matrix that it stores, if each of its parallel points fills a piece of a row.
  // Weights that are packed into nibbles, or have a scale for each group, need this.
  bool split_into_rows(const Dense& matrix);
  // Prepares a kernel with one axis for `run_on`.
  void split_by_threads() { is_split_ = true; }

  bool is_split() const { return is_split_; }
  bool takes_whole_rows() const { return points_per_row_; }
  // Another of its tensors that it walks in step with the linked ones, or -1.
  int companion(const Dense& matrix) const;

  // After `split_into_blocks`: whether its other tensors lie as an output stage needs them to.
  bool fits(const StageOperands& stage, const Dense& matrix) const;

  // These two enclose each run of the contraction.
  void begin(Ready ready);
  Failure finish() { return dvm::finish(*launch_); }

  // These let each thread have a copy of it, with other memory for some tensors.
  const Ready& ready() const { return ready_; }
  const std::vector<int>& links() const { return links_; }
  DType dtype_of(int tensor) const { return program_.tensors[tensor].dtype; }
  bool walks_in_order(int tensor) const;
  void move_tensor(int tensor, void* data) { ready_.tensors[tensor] = data; }
  void fail_with(const Fused& copy) {
    if (copy.launch_->failed) launch_->fail(copy.launch_->failure);
  }

  void* data_of(int tensor) const { return ready_.tensors[tensor]; }
  // Runs so many points, with the calling thread's `own` memory in place of the first tensors.
  void run_on(std::initializer_list<void*> own, int64_t points);

  // One thread's part. It is set up when it gets its first block.
  class Thread {
   public:
    Thread(Fused* fused, Scratch& scratch) : fused_(fused), scratch_(scratch) {}

    // If `into` is given, the stores go there and not to their tensor.
    void run(Dense::Block block, void* into = nullptr) {
      if (!worker_) worker_.emplace(*fused_->launch_, scratch_);
      if (const int64_t rows = fused_->rows_per_group()) {
        for (int64_t group = block.row / rows; group < (block.row + block.rows) / rows; ++group)
          worker_->run_across(group, block.column, block.columns);
        return;
      }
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
  bool cut_rows(int64_t columns);
  bool is_in_order(size_t access, int64_t pitch) const;
  bool walks(size_t access, const Dense& matrix) const;
  bool is_row_vector(size_t access) const;
  bool are_in_order(const Dense& matrix, const std::vector<int>& links) const;
  int64_t points() const;

  const Program& program_;
  const std::vector<int>& links_;
  const std::shared_ptr<const Tiling> original_;
  Tiling tiling_;
  bool is_split_ = false;
  int64_t points_per_row_ = 0;
  Ready ready_{};
  std::optional<Launch> launch_;
};

}  // namespace dvm
