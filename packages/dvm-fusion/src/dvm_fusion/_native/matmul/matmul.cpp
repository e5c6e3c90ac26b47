#include "matmul/matmul.h"

#include <algorithm>
#include <atomic>
#include <optional>

#include "matmul/blocks.h"
#include "vm/scratch.h"

namespace dvm {
namespace {

constexpr int64_t kColumnUnit = 32;      // the widest panel
constexpr double kTermsPerThread = 1e5;  // waking a thread for fewer costs more than it saves
constexpr int64_t kPackingCost = 8;      // of an element, in terms

// A tensor of up to three dimensions, seen as a batch of matrices to which it broadcasts.
struct Batch {
  float* data;
  int64_t sizes[3] = {1, 1, 1}, strides[3] = {};

  Batch(const Operand& operand) : data(static_cast<float*>(operand.data)) {
    const Layout& layout = operand.layout;
    if (layout.rank > 3) throw Error{Error::kValueError, "an operand of a matmul has too many dimensions"};
    for (int d = 0, to = 3 - layout.rank; d < layout.rank; ++d, ++to)
      sizes[to] = layout.sizes[d], strides[to] = sizes[to] == 1 ? 0 : layout.strides[d];
  }

  bool has(int64_t batch, int64_t rows, int64_t columns) const {
    return sizes[0] == batch && sizes[1] == rows && sizes[2] == columns;
  }

  bool has_rows_in_order() const { return sizes[2] == 1 || strides[2] == 1; }

  Matrix at(int64_t batch, int64_t row, int64_t column) const {
    return {data + batch * strides[0] + row * strides[1] + column * strides[2], strides[1], strides[2]};
  }
};

struct Job {
  const InstructionSet& set;
  Batch a, b, out;
  std::optional<Batch> bias{};
  int64_t batch = out.sizes[0], rows = out.sizes[1], columns = out.sizes[2], depth = a.sizes[2];
  int64_t task_rows = rows, task_columns = columns;
  std::atomic<bool> out_of_memory{false};

  bool suits_our_kernel() const {
    if (!a.has(batch, rows, depth) || !b.has(batch, depth, columns))
      throw Error{Error::kValueError, "the shapes of a matmul do not fit"};
    if (bias && !(bias->has_rows_in_order() && (bias->has(1, 1, columns) || bias->has(batch, rows, columns))))
      return false;
    return batch && rows >= kFewestRows && columns >= kFewestColumns && depth >= kLeastDepth &&
           out.has_rows_in_order() && out.strides[1] >= columns &&
           (batch == 1 || out.strides[0] >= rows * out.strides[1]);
  }

  // The grid whose slowest thread is done first.
  void choose_grid(int64_t threads) {
    double best = -1;
    for (int64_t down = 1; down <= threads; ++down) {
      const int64_t height = round_up(ceil_div(rows, down), kStripRows);
      const int64_t width = round_up(ceil_div(columns, threads / down), kColumnUnit);
      const double cost = double(height) * width + kPackingCost * (height + width);
      if (best < 0 || cost < best) best = cost, task_rows = height, task_columns = width;
    }
  }

  int64_t tasks() const { return batch * ceil_div(rows, task_rows) * ceil_div(columns, task_columns); }

  static void run(int64_t begin, int64_t end, void* context) {
    Job& job = *static_cast<Job*>(context);
    auto* scratch = reinterpret_cast<float*>(worker_scratch.reserve(kMatmulScratch * sizeof(float)));
    if (!scratch) return job.out_of_memory.store(true);
    const int64_t across = ceil_div(job.columns, job.task_columns), down = ceil_div(job.rows, job.task_rows);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t n = task / across / down, row = task / across % down * job.task_rows,
                    column = task % across * job.task_columns;
      job.set.multiply({job.a.at(n, row, 0), job.b.at(n, 0, column), job.bias ? job.bias->at(n, row, column) : Matrix{},
                        job.out.at(n, row, column), std::min(job.task_rows, job.rows - row),
                        std::min(job.task_columns, job.columns - column), job.depth},
                       scratch);
    }
  }
};

Job job_for(const Matmul& matmul) {
  return {matmul.set, matmul.a, matmul.b, matmul.out, matmul.bias ? std::optional<Batch>(*matmul.bias) : std::nullopt};
}

}  // namespace

bool Matmul::suits_our_kernel() const { return job_for(*this).suits_our_kernel(); }

void Matmul::run(const Execution& execution) const {
  Job job = job_for(*this);
  const double terms = double(job.batch) * job.rows * job.columns * job.depth;
  const auto threads = int64_t(std::clamp<double>(terms / kTermsPerThread, 1, execution.threads()));
  job.choose_grid(ceil_div(threads, job.batch));
  if (threads == 1) {
    Job::run(0, job.tasks(), &job);
  } else if (execution.parallel_for(0, job.tasks(), ceil_div(job.tasks(), threads), Job::run, &job)) {
    job.out_of_memory = true;
  }
  if (job.out_of_memory) throw std::bad_alloc();
}

}  // namespace dvm
