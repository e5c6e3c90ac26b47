// Cutting a GEMM into tasks by a cost model. Of all that is chosen here, only `is_gemv` and `k_chunk` bear on the
// result's bits, and those two do not depend on the threads or the cache.
#pragma once

#include "gemm/gemm.h"

namespace dvm {

class Grid {
 public:
  // The problem must not be empty, and must outlive the grid. Its data and its operands' forms may change.
  Grid(const GemmProblem& problem, const Request& request);

  // The tasks are numbered through the whole batch, and each has a part in every product.
  int64_t tasks() const { return batch_ * cut.rows * cut.columns; }
  GemmTask task_at(int64_t number, const GemmProduct& product) const;
  // One matrix of the batch as a single task.
  GemmTask whole(const GemmProduct& product, int64_t matrix, bool is_transposed) const;

  // Whether each task has whole groups of the rows that the epilogue reduces over.
  bool keeps_groups_whole() const { return !cut.is_gemv && !cut.is_transposed && rows_per_group(); }

  struct Cut {
    bool is_transposed, is_gemv;
    int64_t rows, columns;  // of tasks, in each matrix
    double cost;            // of one thread's share
  } cut{};
  int64_t threads = 1;

 private:
  bool is_gemv(bool is_transposed) const;
  Cut choose_cut(int64_t threads) const;
  void refine_cut();
  double cost_of(const GemmTask& task, int64_t rows, int64_t columns) const;
  double cost_of_unfusing(const GemmTask& task, const Cut& cut) const;

  int64_t row_unit(const GemmTask& task, int64_t pieces) const;
  int64_t column_unit(const GemmTask& task) const;
  int64_t packing_room(const GemmTask& task) const;
  bool is_read_in_place(const GemmOperand& a) const;
  bool is_made_by_prologue(bool is_a, bool is_transposed) const;
  bool needs_whole_rows() const { return problem_.epilogue && problem_.epilogue->needs_whole_rows(); }
  int64_t rows_per_group() const;
  bool exceeds_l2(int64_t floats) const { return floats > 2 * packed_words_; }
  int64_t k_words() const { return std::max<int64_t>(ceil_div(problem_.k, kr_), 1); }

  const GemmProblem& problem_;
  const Tuning& tuning_;
  const int64_t most_threads_;
  const int64_t nr_ = problem_.microkernel->nr, kr_ = problem_.microkernel->kr;
  const int64_t batch_ = problem_.outer * problem_.inner;
  const int64_t packed_words_;  // in a block of B
  const GemmProduct* widest_ = &problem_.products[0];
  int64_t all_columns_ = 0, bands_ = 1, k_chunk_ = 0, kc_ = 0;
};

}  // namespace dvm
