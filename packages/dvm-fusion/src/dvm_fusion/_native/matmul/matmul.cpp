#include "matmul/matmul.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "matmul/task.h"
#include "vm/scratch.h"

namespace dvm {
namespace {

// Costs are in terms of the micro-kernel, for one element.
constexpr double kCostPerThread = 2e5;  // waking a thread for less costs more than it saves
constexpr double kStreamingCost = 8;
constexpr int64_t kVector = 16;  // the most floats in one
constexpr int64_t kShortestStream = 32;

double copying_cost(Matrix matrix) { return matrix.along == 1 ? 10 : matrix.down == 1 ? 16 : 48; }

// A tensor of up to three dimensions, as a batch of matrices of the given size.
struct Batch {
  Matrix first{};
  int64_t stride = 0;

  Batch() = default;
  Batch(const Operand& operand, DType dtype, const int64_t (&sizes)[3], bool broadcasts) {
    const Layout& layout = operand.layout;
    if (layout.rank > 3) throw Error{Error::kValueError, "an operand of a matmul has too many dimensions"};
    int64_t strides[3] = {};
    for (int to = 0, d = layout.rank - 3; to < 3; ++to, ++d) {
      const int64_t size = d < 0 ? 1 : layout.sizes[d];
      if (size != sizes[to] && !(broadcasts && size == 1))
        throw Error{Error::kValueError, "the shapes of a matmul do not fit"};
      strides[to] = size == 1 ? 0 : layout.strides[d];
    }
    // The stride of a single row or column is free, and 1 opens the fast paths.
    first = {operand.data, dtype, sizes[1] == 1 ? 1 : strides[1], sizes[2] == 1 ? 1 : strides[2]};
    stride = strides[0];
  }

  Matrix operator[](int64_t n) const {
    Matrix matrix = first;
    if (matrix.data) matrix.data = static_cast<char*>(matrix.data) + n * stride * matrix.element_bytes();
    return matrix;
  }
};

int64_t size_of(const Operand& operand, int from_end) {
  const Layout& layout = operand.layout;
  return from_end <= layout.rank ? layout.sizes[layout.rank - from_end] : 1;
}

bool is_thin(const MatmulTask& task) {
  if (task.columns > kThinColumns) return false;
  return task.a.along == 1 ? task.depth >= kShortestStream : task.a.down == 1 && task.rows >= kShortestStream;
}

double cost_in_blocks(const MatmulTask& task, int64_t rows, int64_t columns) {
  const double lanes = std::max<double>(round_up(columns, kVector), 1.75 * kVector);  // one vector is bound by loads
  const double of_a = kStreamingCost + (task.a.has_float_rows() ? 0 : copying_cost(task.a)) * ceil_div(columns, 256);
  const double of_out = task.out.has_float_rows() ? 0 : copying_cost(task.out);
  return (rows * (lanes + of_a) + columns * (kStreamingCost + copying_cost(task.b))) * task.depth +
         rows * lanes * (of_out + 8);
}

// How each matrix of the result is cut into tasks, and whether it is computed as its transpose.
struct Grid {
  bool is_transposed, is_thin;
  int64_t rows, columns;
  double cost;  // of one task
};

// Only `is_thin` bears on the result, so it does not depend on `tasks`.
Grid choose_grid(const MatmulTask& whole, int64_t tasks) {
  for (const bool is_transposed : {whole.rows < whole.columns, whole.rows >= whole.columns}) {
    const MatmulTask task = is_transposed ? whole.transposed() : whole;
    if (!is_thin(task)) continue;
    const int64_t rows = std::min(task.rows, round_up(ceil_div(task.rows, tasks), kVector));
    return {is_transposed, true, rows, task.columns, kStreamingCost * rows * task.depth};
  }
  Grid best{false, false, 0, 0, INFINITY};
  for (const bool is_transposed : {false, true}) {
    const MatmulTask task = is_transposed ? whole.transposed() : whole;
    for (int64_t down = 1; down <= tasks; ++down) {
      const int64_t rows = std::min(task.rows, round_up(ceil_div(task.rows, down), 8));
      const int64_t columns = std::min(task.columns, round_up(ceil_div(task.columns, tasks / down), kVector));
      if (const double cost = cost_in_blocks(task, rows, columns); cost < best.cost)
        best = {is_transposed, false, rows, columns, cost};
    }
  }
  return best;
}

struct Job {
  const InstructionSet& set;
  int64_t batch, rows, columns, depth;
  Batch a{}, b{}, bias{}, out{};
  Grid grid{};
  std::atomic<bool> out_of_memory{false};

  MatmulTask whole(int64_t n) const {
    const MatmulTask task{a[n], b[n], bias[n], out[n], rows, columns, depth};
    return grid.is_transposed ? task.transposed() : task;
  }

  int64_t down() const { return ceil_div(grid.is_transposed ? columns : rows, grid.rows); }
  int64_t across() const { return ceil_div(grid.is_transposed ? rows : columns, grid.columns); }

  static void run(int64_t begin, int64_t end, void* context) {
    Job& job = *static_cast<Job*>(context);
    auto* scratch = reinterpret_cast<float*>(worker_scratch.reserve(kMatmulScratch * sizeof(float)));
    if (!scratch) return job.out_of_memory.store(true);
    const Grid& grid = job.grid;
    const int64_t down = job.down(), across = job.across();
    for (int64_t task = begin; task < end; ++task) {
      const MatmulTask whole = job.whole(task / across / down);
      const int64_t row = task / across % down * grid.rows, column = task % across * grid.columns;
      (grid.is_thin ? job.set.multiply_thin : job.set.multiply)(
          whole.part(row, column, std::min(grid.rows, whole.rows - row),
                     std::min(grid.columns, whole.columns - column)),
          scratch);
    }
  }
};

}  // namespace

bool Matmul::beats_the_library() const {
  return std::min(size_of(a, 1), std::max(size_of(out, 1), size_of(out, 2))) >= kShortestMatmul;
}

void Matmul::run(const Execution& execution) const {
  if (dtype != DType::kFloat32 && dtype != DType::kBFloat16 && dtype != DType::kFloat16)
    throw Error{Error::kTypeError, "our matmul takes float32, bfloat16 or float16"};
  Job job{set, size_of(out, 3), size_of(out, 2), size_of(out, 1), size_of(a, 1)};
  job.a = {a, dtype, {job.batch, job.rows, job.depth}, false};
  job.b = {b, dtype, {job.batch, job.depth, job.columns}, false};
  job.out = {out, dtype, {job.batch, job.rows, job.columns}, false};
  if (bias) job.bias = {*bias, dtype, {job.batch, job.rows, job.columns}, true};
  if (!job.batch || !job.rows || !job.columns) return;

  const MatmulTask first = job.whole(0);
  job.grid = choose_grid(first, 1);
  const auto threads = int64_t(std::clamp<double>(job.batch * job.grid.cost / kCostPerThread, 1, execution.threads()));
  // A few matrices are each cut among all the threads, unless they go round evenly.
  if (job.batch % threads && job.batch < 8 * threads) job.grid = choose_grid(first, threads);
  const int64_t tasks = job.batch * job.down() * job.across();
  if (threads == 1) {
    Job::run(0, tasks, &job);
  } else if (execution.parallel_for(0, tasks, ceil_div(tasks, threads), Job::run, &job)) {
    job.out_of_memory = true;
  }
  if (job.out_of_memory) throw std::bad_alloc();
}

}  // namespace dvm
