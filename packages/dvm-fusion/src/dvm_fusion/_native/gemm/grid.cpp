#include "gemm/grid.h"

#include <cmath>

namespace dvm {
namespace {

constexpr int64_t kVector = 16;  // the most floats in a vector
constexpr int64_t kPlainChunkWords = 1024, kMostKCWords = 4096;
// For more, decoding a block once beats decoding it in each pass. With AVX-512's wide panels that comes later.
constexpr int64_t kMostDecodingColumns = 12;
constexpr int64_t kShortK = 96;
constexpr int64_t kMostGroupRows = kStagedWords / (kMostNC + 16);  // so that a group's sums fit into the scratch memory
constexpr int64_t kTasksPerThread = 12;  // so that a thread that is done has something to help with

// Costs are relative to one multiply-add of the micro-kernel.
constexpr double kStreamingCost = 8;  // of reading an element from beyond L2
constexpr double kUnfusedCost = 32;   // of an element of a prologue or an epilogue that gets a pass of its own
constexpr double kCostPerTask = 5e5;  // below this, a task is not worth its overhead

// The relative cost of packing one element.
double copying_cost(Matrix matrix) { return matrix.column_stride == 1 ? 2 : matrix.row_stride == 1 ? 4 : 32; }

// The length of a piece, where `length` is cut into so many, all but the last alike and a multiple of `unit`.
int64_t piece_of(int64_t length, int64_t pieces, int64_t unit) {
  return std::max(round_up(ceil_div(length, pieces), unit), unit);
}

// Where the nth of so many pieces begins. They are as even as multiples of `unit` can be.
int64_t start_of(int64_t length, int64_t pieces, int64_t unit, int64_t n) {
  return std::min(length, ceil_div(ceil_div(length, unit) * n, pieces) * unit);
}

}  // namespace

Grid::Grid(const GemmProblem& problem, const Request& request)
    : problem_(problem),
      tuning_(request.tuning),
      most_threads_(request.threads),
      packed_words_(std::clamp(request.block_floats(), kPackedWords / 4, kPackedWords)) {
  for (const GemmProduct& product : problem.products) {
    all_columns_ += product.n;
    if (product.n > widest_->n) widest_ = &product;
  }
  const int64_t most = (problem.a.form == GemmOperand::kIm2col ? kChunkWords / 2 : kPlainChunkWords) * kr_;
  const int64_t longest = most / problem.k_unit * problem.k_unit;
  k_chunk_ = piece_of(problem.k, std::max<int64_t>(ceil_div(problem.k, longest), 1), problem.k_unit);
  cut = choose_cut(1);
  threads = request.threads_for(batch_ * cut.cost);
  // A few matrices are each cut among all the threads, unless they go round evenly.
  if (batch_ % threads && batch_ < 8 * threads) cut = choose_cut(threads);
  bands_ = cut.rows;
  if (!cut.is_gemv) refine_cut();
}

GemmTask Grid::whole(const GemmProduct& product, int64_t matrix, bool is_transposed) const {
  const GemmProblem& p = problem_;
  const int64_t outer = matrix / p.inner, inner = matrix % p.inner, k = inner + 1 == p.inner ? p.last_k : p.k;
  const auto at = [&](Matrix first, BatchStrides by) { return first.moved(outer * by.outer + inner * by.inner); };
  const Matrix bias = at(product.bias, product.bias_batch), out = at(product.out, product.out_batch);
  GemmTask task{p.microkernel, p.a, product.b, bias, out, 0, 0, p.m, product.n, k, k_chunk_, kc_, p.alpha, p.beta};
  task.a.matrix = at(task.a.matrix, p.a_batch), task.b.matrix = at(task.b.matrix, product.b_batch);
  task.a.first_window = task.b.first_window = inner * p.k;
  if (!is_transposed) return task;
  std::swap(task.a, task.b), std::swap(task.rows, task.columns);
  task.bias = task.bias.transposed(), task.out = task.out.transposed();
  return task;
}

// Each thread keeps to a band of rows. Within a band, tasks that follow each other find their block of B packed.
GemmTask Grid::task_at(int64_t number, const GemmProduct& product) const {
  GemmTask task = whole(product, std::min(number / cut.rows / cut.columns, batch_ - 1), cut.is_transposed);
  const int64_t run = cut.rows / bands_, column = number / run % cut.columns;
  const int64_t row = number / run / cut.columns % bands_ * run + number % run;
  const int64_t rows = row_unit(task, cut.rows), columns = column_unit(task);
  task.row = start_of(task.rows, cut.rows, rows, row);
  task.column = start_of(task.columns, cut.columns, columns, column);
  task.rows = start_of(task.rows, cut.rows, rows, row + 1) - task.row;
  task.columns = start_of(task.columns, cut.columns, columns, column + 1) - task.column;
  return task;
}

// Returns 0 if the epilogue has no groups, or if they are too few to share out evenly.
int64_t Grid::rows_per_group() const {
  const int64_t rows = problem_.epilogue ? problem_.epilogue->rows_per_group() : 0;
  return rows && rows <= kMostGroupRows && problem_.m % rows == 0 && batch_ * problem_.m / rows >= 4 * most_threads_
             ? rows
             : 0;
}

int64_t Grid::row_unit(const GemmTask& task, int64_t pieces) const {
  if (cut.is_gemv) return kVector;
  if (keeps_groups_whole()) return rows_per_group();
  // The larger unit would leave short shares uneven.
  if (task.rows >= 2 * kMC * pieces && task.rows >= 8 * kMC * std::max<int64_t>(most_threads_, 2)) return kMC;
  // Rows that have to be transposed go eight at a time.
  return task.out.column_stride == 1 && task.a.matrix.column_stride == 1 ? task.microkernel->mr : 8;
}

int64_t Grid::column_unit(const GemmTask& task) const { return task.b.form == GemmOperand::kPacked ? nr_ : kVector; }

// The words that a packed block of B may take. With few rows a block is soon done, so L2 has to hold the next one too.
int64_t Grid::packing_room(const GemmTask& task) const {
  return packed_words_ / (task.rows < 512 && task.columns > task.rows ? 2 : 1);
}

bool Grid::is_read_in_place(const GemmOperand& a) const {
  return a.form == GemmOperand::kStrided && a.matrix.column_stride == 1 && a.matrix.element_bytes() * kr_ == 4;
}

// Whether the prologue makes the tasks' A, or else their B.
bool Grid::is_made_by_prologue(bool is_a, bool is_transposed) const {
  return problem_.prologue && problem_.prologue->stores_only(is_a == is_transposed);
}

bool Grid::is_gemv(bool is_transposed) const {
  return std::all_of(problem_.products.begin(), problem_.products.end(), [&](const GemmProduct& product) {
    const GemmTask task = whole(product, 0, is_transposed);
    const Matrix& a = task.a.matrix;
    if (task.is_scaled() || task.b.form) return false;
    if (task.a.form == GemmOperand::kQuantized)
      return task.columns <= (nr_ == kMostNR ? kQuantizedGemvColumns : kMostDecodingColumns);
    if (task.a.form) return false;
    if (task.is_integer()) {
      // The GEMV widens its bytes, so it keeps up with VNNI only for as long as memory bounds both.
      const bool is_few = task.columns <= (kr_ == 2 ? kQuantizedGemvColumns : kGemvColumns);
      return is_few && a.dtype == DType::kInt8 && a.column_stride == 1 && task.k >= kShortestStream &&
             !task.a.quantization && !task.b.quantization;
    }
    if (task.columns > kGemvColumns) return false;
    return a.column_stride == 1 ? task.k >= kShortestStream : a.row_stride == 1 && task.rows >= kShortestStream;
  });
}

// The cost of a task with so many rows and columns.
double Grid::cost_of(const GemmTask& task, int64_t rows, int64_t columns) const {
  const double lanes = std::max<double>(round_up(columns, kVector), 1.25 * kVector);  // one vector is bound by loads
  const double per_a = (exceeds_l2(task.rows * k_words()) ? kStreamingCost : 0) + 2 +
                       (is_read_in_place(task.a) ? 0 : 4 * copying_cost(task.a.matrix));
  // With few rows the wait for memory is all, and nothing is prefetched while B is packed.
  const double packing = copying_cost(task.b.matrix.transposed()) * (task.rows <= 2 * kVector ? 4 : 1.5);
  const double per_b = kStreamingCost + (task.b.form == GemmOperand::kPacked ? 0 : packing);
  // A transposed result is written in short runs, each of which waits for its line unless that is in L2.
  const bool is_far = task.out.column_stride != 1 && exceeds_l2(task.rows * task.columns);
  const double per_out = task.sums_in_place() ? 0 : copying_cost(task.out) * (is_far ? 16 : 4) * kr_;
  return (rows * (lanes + per_a) + columns * per_b) * k_words() + rows * lanes * (per_out + 8);
}

// The cost of the prologue and the epilogue, where this cut would make them passes of their own.
double Grid::cost_of_unfusing(const GemmTask& task, const Cut& cut) const {
  const bool cuts_rows = (cut.is_transposed ? cut.rows : cut.columns) > 1;
  return kUnfusedCost *
         (((needs_whole_rows() && cuts_rows) || (rows_per_group() && cut.is_transposed) ? 2.0 * task.rows * task.columns
                                                                                        : 0) +
          (is_made_by_prologue(true, cut.is_transposed) && cut.columns > 1 ? task.rows * task.k : 0) +
          (is_made_by_prologue(false, cut.is_transposed) && cut.rows > 1 ? task.columns * task.k : 0));
}

// Finds the cheapest way to give each of so many threads a part of one matrix.
Grid::Cut Grid::choose_cut(int64_t threads) const {
  const int64_t m = problem_.m;
  for (const bool is_transposed : {m < widest_->n, m >= widest_->n}) {
    if (!is_gemv(is_transposed)) continue;
    const double rows = is_transposed ? all_columns_ : m * problem_.products.size();
    return {is_transposed, true, threads, 1, kStreamingCost * rows * problem_.k / threads};
  }
  const double weight = double(all_columns_) / widest_->n;
  Cut best{false, false, 1, 1, INFINITY};
  const bool is_free = problem_.orientation == GemmProblem::kEither;
  for (const bool is_transposed : {false, true}) {
    if (problem_.orientation == (is_transposed ? GemmProblem::kAsGiven : GemmProblem::kTransposed)) continue;
    if (is_free && tuning_.layout == (is_transposed ? Tuning::kAsGiven : Tuning::kTransposed)) continue;
    const GemmTask task = whole(*widest_, 0, is_transposed);
    const int64_t nc = std::clamp(packing_room(task) / nr_ / (k_chunk_ / kr_) * nr_, nr_, kMostNC);
    for (int64_t bands = 1; bands <= threads; ++bands) {
      if (tuning_.cut && bands != (tuning_.cut == Tuning::kByRows ? threads : 1)) continue;
      const int64_t side_by_side = threads / bands, across = round_up(ceil_div(task.columns, nc), side_by_side);
      const int64_t rows = std::min(task.rows, piece_of(task.rows, bands, row_unit(task, bands)));
      const int64_t columns = std::min(task.columns, piece_of(task.columns, across, column_unit(task)));
      const double cost = cost_of(task, rows, columns) * task.columns / columns /
                          std::min(side_by_side, ceil_div(task.columns, columns)) * weight;
      Cut candidate{is_transposed, false, bands, across, cost};
      candidate.cost += cost_of_unfusing(task, candidate) / threads;
      if (candidate.cost < best.cost) best = candidate;
    }
  }
  return best;
}

// Chooses KC, and cuts the threads' parts into smaller tasks wherever that costs nothing.
void Grid::refine_cut() {
  const GemmTask task = whole(*widest_, 0, cut.is_transposed);
  const auto factor_wanted = [&] {
    const int64_t wanted =
        threads > 1 ? std::min<double>(kTasksPerThread, cut.cost * batch_ / kCostPerTask) * threads * tuning_.tasks : 1;
    return std::max<int64_t>(wanted / tasks(), 1);
  };
  // Narrower tasks cost nothing where A is read in place, from L2. With a short K, though, the time goes into writing
  // the result, which is fastest in whole rows.
  const bool is_bound_by_writing = k_words() <= kShortK && task.rows >= 4 * kMC * threads;
  const bool stays_wide = is_bound_by_writing || (cut.columns == 1 && (is_made_by_prologue(true, cut.is_transposed) ||
                                                                       (needs_whole_rows() && !cut.is_transposed)));
  if (is_read_in_place(task.a) && !exceeds_l2(2 * task.rows * k_words()) && !stays_wide)
    cut.columns *= std::clamp<int64_t>(task.columns / cut.columns / nr_, 1, factor_wanted());

  const int64_t nc = piece_of(task.columns, cut.columns, column_unit(task));
  const int64_t fitting = std::min(packing_room(task) / (nc > nr_ ? round_up(nc, nr_) : nc), kMostKCWords) * kr_;
  const int64_t chunks = std::max<int64_t>(ceil_div(problem_.k, k_chunk_), 1);
  kc_ = ceil_div(chunks, ceil_div(chunks, std::max<int64_t>(fitting / k_chunk_, 1))) * k_chunk_;
  const bool is_one_block = kc_ >= problem_.k;
  // Sums that wait for the next KC block outside the result must fit into the scratch memory.
  const bool stages = std::any_of(problem_.products.begin(), problem_.products.end(), [&](const GemmProduct& product) {
    return !whole(product, 0, cut.is_transposed).sums_in_place();
  });
  const int64_t unit = keeps_groups_whole() ? rows_per_group() : kMC;
  if (stages && !is_one_block)
    cut.rows = round_up(ceil_div(task.rows, kStagedWords / (nc + 16) / unit * unit), cut.rows);

  // Shorter tasks cost nothing where they all use the block of B that the first has packed.
  const bool keeps_b =
      task.b.form == GemmOperand::kPacked || (is_one_block && (cut.is_transposed || problem_.products.size() == 1));
  const bool stays_tall =
      cut.rows == 1 && (is_made_by_prologue(false, cut.is_transposed) || (needs_whole_rows() && cut.is_transposed));
  if (keeps_b && !stays_tall) cut.rows *= std::clamp<int64_t>(task.rows / cut.rows / (2 * kMC), 1, factor_wanted());
}

}  // namespace dvm
