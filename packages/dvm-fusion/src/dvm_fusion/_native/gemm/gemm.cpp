// Runs the tasks of a GEMM on the threads, with its prologue and epilogue on each block.
#include "gemm/grid.h"

namespace dvm {
namespace {

constexpr int64_t kLongReuse = 48;  // an element that is multiplied so often may be computed again for each task

// The stride of a single row or column is free, and 1 opens the fast paths.
void tidy(Matrix& matrix, int64_t rows, int64_t columns) {
  if (rows == 1) matrix.row_stride = 1;
  if (columns == 1) matrix.column_stride = 1;
}

class TiledGemm final : public Gemm {
 public:
  TiledGemm(const Request& request, GemmProblem problem) : request_(request), problem_(std::move(problem)) {
    int64_t columns = 0;
    if (problem_.a.form == GemmOperand::kStrided) tidy(problem_.a.matrix, problem_.m, problem_.k);
    for (GemmProduct& product : problem_.products) {
      if (product.b.form == GemmOperand::kStrided) tidy(product.b.matrix, product.n, problem_.k);
      tidy(product.out, problem_.m, product.n), tidy(product.bias, problem_.m, product.n);
      columns += product.n;
    }
    if (!problem_.outer || !problem_.inner || !problem_.m || !columns) return;
    grid_.emplace(problem_, request);
    if (problem_.prologue) prepare_prologue(*problem_.prologue);
    if (problem_.epilogue) prepare_epilogue(*problem_.epilogue);
  }

  void run(const std::vector<void*>& data) override {
    if (grid_) run_part(data, 0, grid_->tasks(), [](GemmTask task) { return task; });
  }

  bool can_run_rows() const override { return grid_ && !grid_->keeps_groups_whole(); }

  void run_rows(const std::vector<void*>& data, int64_t outer, int64_t first, int64_t count) override {
    const int64_t tasks = grid_->tasks() / problem_.outer;
    run_part(data, outer * tasks, tasks, [&](GemmTask task) {
      int64_t& begin = grid_->cut.is_transposed ? task.column : task.row;
      int64_t& length = grid_->cut.is_transposed ? task.columns : task.rows;
      const int64_t end = std::min(begin + length, first + count);
      begin = std::max(begin, first), length = end - begin;
      return task;
    });
  }

 private:
  // Runs so many tasks, each as `clipped` leaves it.
  template <class Clipped>
  void run_part(const std::vector<void*>& data, int64_t first, int64_t tasks, Clipped clipped) {
    std::vector<GemmProduct>& products = problem_.products;
    auto next = data.begin();
    problem_.a.matrix.data = *next++;
    for (GemmProduct& product : products)
      for (Matrix* matrix : {&product.b.matrix, &product.bias, &product.out}) matrix->data = *next++;
    const auto work = [&](Shares::Queue& queue, float* scratch) {
      Thread thread(*this, scratch);
      for (int64_t number; queue.take(number);) {
        for (size_t p = 0; p < products.size(); ++p) {
          const bool is_last = p + 1 == products.size();
          const GemmTask following = clipped(grid_->task_at(first + number + is_last, products[is_last ? 0 : p + 1]));
          thread.run(clipped(grid_->task_at(first + number, products[p])), &products[p] == with_epilogue_,
                     !is_last || queue.has_more_after(number) ? &following : nullptr);
        }
      }
    };
    run_tasks(request_.execution, grid_->threads, tasks, kGemmScratch + more_scratch_, work);
  }

  class Thread final : public GemmThread {
   public:
    Thread(const TiledGemm& gemm, float* memory)
        : gemm_(gemm),
          prologue_(gemm.problem_.prologue, prologue_scratch),
          epilogue_(gemm.problem_.epilogue, worker_scratch) {
      scratch = memory;
    }

    void run(const GemmTask& task, bool has_epilogue, const GemmTask* next) {
      if (task.rows <= 0 || task.columns <= 0) return;
      task_ = &task, product_ = has_epilogue ? gemm_.with_epilogue_ : nullptr;
      if (cut_.is_gemv) {
        task.a.form == GemmOperand::kPrologue ? gemv_in_pieces(task) : kernels_.gemv(task, scratch);
        return run_epilogue(task.row, task.column, task.rows, task.columns);
      }
      // The rows of a transposed task are the epilogue's columns, and it is slow on short ones.
      is_across = product_ && product_->dense->is_transposed != cut_.is_transposed;
      const Fused* const epilogue = gemm_.problem_.epilogue;
      rows_per_epilogue = is_across ? epilogue->has_reductions() ? task.rows : 192 : 4096 / task.columns;
      has_stage_ = product_ && gemm_.has_stage_;
      stage = gemm_.request_.output_stage(has_stage_ ? product_->out.data : nullptr);
      if (has_stage_) stage = stage.from(product_->dense->block_at(product_->out.data, task.out.data, 0, 0).column);
      epilogue_operand = task.out, epilogue_operand.data = nullptr;
      if (product_ && gemm_.companion_ >= 0) {
        const int64_t offset = static_cast<char*>(task.out.data) - static_cast<char*>(product_->out.data);
        epilogue_operand.data = static_cast<char*>(epilogue->data_of(gemm_.companion_)) + offset;
      }
      kernels_.gemm(task, next && next->rows > 0 && next->columns > 0 ? next : nullptr, *this);
    }

    Matrix run_prologue(int64_t row, int64_t first_k, int64_t rows, int64_t k) override {
      const Matrix& whole = (task_->a.form == GemmOperand::kPrologue ? task_->a : task_->b).matrix;
      void* const into = scratch + kGemmScratch - kPrologueWords;
      if (gemm_.problem_.prologue->takes_whole_rows()) {
        if (computed_rows_ != std::pair(row, rows)) prologue_.run({row, 0, rows, whole.row_stride}, into);
        computed_rows_ = {row, rows};
        return Matrix{into, whole.dtype, whole.row_stride, 1}.from(0, first_k);
      }
      const Dense::Block block = gemm_.computed_.block_at(whole.data, whole.from(row, first_k).data, rows, k);
      prologue_.run(block, into);
      const Matrix made{into, whole.dtype, block.columns, 1};
      return gemm_.computed_.is_transposed ? made.transposed() : made;
    }

    void run_epilogue(int64_t row, int64_t column, int64_t rows, int64_t columns) override {
      if (!product_ || has_stage_) return;
      const void* const corner = task_->out.from(row, column).data;
      if (cut_.is_transposed) std::swap(rows, columns);
      epilogue_.run(product_->dense->block_at(product_->out.data, corner, rows, columns));
    }

   private:
    // Lets the prologue compute a few rows of A at a time, which stay in L1 until they are multiplied.
    void gemv_in_pieces(const GemmTask& task) {
      const int64_t height = std::max<int64_t>(kPrologueWords / 8 / task.k / 4 * 4, 4);
      for (int64_t row = task.row; row < task.row + task.rows; row += height) {
        GemmTask piece = task;
        piece.row = 0, piece.rows = std::min(height, task.row + task.rows - row);
        piece.a = {GemmOperand::kStrided, run_prologue(row, 0, piece.rows, task.k)};
        piece.bias = task.bias.from(row, 0), piece.out = task.out.from(row, 0);
        kernels_.gemv(piece, scratch);
      }
    }

    static inline thread_local Scratch prologue_scratch;
    const TiledGemm& gemm_;
    const Grid::Cut& cut_ = gemm_.grid_->cut;
    const GemmKernels& kernels_ = *gemm_.request_.set.gemm_kernels;
    Fused::Thread prologue_, epilogue_;
    const GemmTask* task_ = nullptr;
    const GemmProduct* product_ = nullptr;         // the task's, if the epilogue follows it
    bool has_stage_ = false;                       // the kernel does that epilogue's work
    std::pair<int64_t, int64_t> computed_rows_{};  // the first that the scratch memory holds, and how many
  };

  // Lets the tasks compute their blocks of an operand. An element is then computed once for each task that needs it,
  // which costs next to nothing if the task multiplies it with many others.
  void prepare_prologue(Fused& prologue) {
    if (problem_.outer * problem_.inner != 1 || problem_.products.size() != 1 || prologue.has_reductions()) return;
    const Grid::Cut& cut = grid_->cut;
    const bool makes_a = prologue.stores_only(0);
    GemmOperand& operand = makes_a ? problem_.a : problem_.products[0].b;
    const Matrix& matrix = operand.matrix;
    const int64_t k = problem_.k, n = problem_.products[0].n, rows = makes_a ? problem_.m : n;
    const bool is_tasks_a = makes_a != cut.is_transposed, is_transposed = matrix.column_stride != 1;
    if (operand.form != GemmOperand::kStrided || !prologue.stores_only(!makes_a)) return;
    if (is_transposed ? matrix.row_stride != 1 || matrix.column_stride != rows : matrix.row_stride != k) return;
    const int64_t repeats = is_tasks_a ? cut.columns : cut.rows;
    if (cut.is_gemv ? !is_tasks_a || is_transposed || 4 * k > kPrologueWords
                    : repeats > 1 && (makes_a || problem_.m < kLongReuse * repeats))
      return;
    computed_ = {matrix.element_bytes(), is_transposed ? k : rows, is_transposed ? rows : k, is_transposed};
    if (prologue.split_into_blocks(computed_, {!makes_a})) {
      operand.form = GemmOperand::kPrologue;
    } else if (!is_transposed && k <= kPrologueWords && prologue.split_into_rows(computed_)) {
      operand.form = GemmOperand::kPrologue;
      const int64_t words = (is_tasks_a ? kMostMC : problem_.microkernel->nr) * k;
      more_scratch_ = cut.is_gemv ? 0 : std::max<int64_t>(words - kPrologueWords, 0);
    }
  }

  // Lets the tasks run the epilogue after the last product that it reads. Products of one shape are cut alike.
  void prepare_epilogue(Fused& epilogue) {
    std::vector<int> links;
    for (size_t p = 0; p < problem_.products.size(); ++p)
      if (epilogue.touches(p)) links.push_back(p);
    if (links.empty()) return;
    const GemmProduct& last = problem_.products[links.back()];
    for (const int link : links)
      if (const GemmProduct& product = problem_.products[link]; !product.dense || product.n != last.n) return;
    const Grid::Cut& cut = grid_->cut;
    const Dense& dense = *last.dense;
    const GemmTask task = grid_->whole(last, 0, cut.is_transposed);
    const bool has_whole_rows = dense.is_transposed == cut.is_transposed
                                    ? cut.columns == 1 && task.columns == dense.columns
                                    : cut.rows == 1 && task.rows == dense.columns;
    const bool is_split = grid_->keeps_groups_whole() ? !dense.is_transposed && epilogue.split_into_groups(dense, links)
                                                      : (has_whole_rows || !epilogue.has_reductions()) &&
                                                            epilogue.split_into_blocks(dense, links);
    if (!is_split) return;
    with_epilogue_ = &last, companion_ = epilogue.companion(dense);
    has_stage_ = last.out.column_stride == 1 && last.n > 1 && request_.has_output_stage(dense);
  }

  const Request& request_;
  GemmProblem problem_;
  std::optional<Grid> grid_;  // absent if the result is empty
  Dense computed_{};          // the operand that the prologue makes
  int64_t more_scratch_ = 0;
  const GemmProduct* with_epilogue_ = nullptr;
  bool has_stage_ = false;
  int companion_ = -1;  // a tensor of the epilogue that is worth prefetching
};

}  // namespace

std::unique_ptr<Gemm> prepare_tiled_gemm(const Request& request, GemmProblem problem) {
  return std::make_unique<TiledGemm>(request, std::move(problem));
}

GemmOperand packed_operand(const Request& request, const Tensor& weights, int64_t n, int64_t k) {
  const Microkernel& row = request.microkernel;
  const Description& packing = request.settings["packing"];
  const int64_t words = ceil_div(k, row.kr), length = words * row.nr * row.kr;
  if (packing["nr"].integer(1) != row.nr || packing["kr"].integer(1) != row.kr || weights.dtype != row.operands)
    refuse_request("the weights were packed for another processor");
  weights.expect({ceil_div(n, row.nr), length}, false, "packed weights");
  if (weights.stride(1) != 1 || (weights.size(2) > 1 && weights.stride(2) != length))
    refuse_request("packed weights must be contiguous");
  return {GemmOperand::kPacked, {nullptr, DType::kFloat32, length * dtype_bytes(row.operands) / 4, 1}};
}

}  // namespace dvm
