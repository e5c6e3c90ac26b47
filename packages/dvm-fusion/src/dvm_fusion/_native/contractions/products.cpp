#include "contractions/products.h"

#include <cmath>

namespace dvm {
namespace {

constexpr int64_t kVector = 16;  // the most floats in one
constexpr int64_t kShortestStream = 32, kLongReuse = 48;
constexpr int64_t kPlainBlockWords = 1024, kMostSlabWords = 4096;
constexpr int64_t kTasksPerThread = 12;  // so that a thread that is done has something to help with
constexpr double kStreamingCost = 8, kCostPerTask = 5e5;
constexpr double kCostAlone = 32;  // for each element of a prologue or an epilogue that gets a pass of its own

// Cuts `length` into so many pieces, all but the last alike and a multiple of `unit`.
int64_t piece_of(int64_t length, int64_t pieces, int64_t unit) {
  return std::max(round_up(ceil_div(length, pieces), unit), unit);
}

// Where the nth of so many pieces begins. They are as even as multiples of `unit` can be.
int64_t cut(int64_t length, int64_t pieces, int64_t unit, int64_t n) {
  return std::min(length, ceil_div(ceil_div(length, unit) * n, pieces) * unit);
}

// Of one element.
double copying_cost(Matrix matrix) { return matrix.along == 1 ? 2 : matrix.down == 1 ? 4 : 32; }

// The stride of a single row or column is free, and 1 opens the fast paths.
Matrix tidied(Matrix matrix, int64_t rows, int64_t columns) {
  return {matrix.data, matrix.dtype, rows == 1 ? 1 : matrix.down, columns == 1 ? 1 : matrix.along};
}

// How each matrix of the result is cut into tasks, and whether it is computed as its transpose.
struct Grid {
  bool is_transposed, is_thin;
  int64_t down, across;
  double cost;  // of one thread's share
};

class Multiplication final : public Contraction {
 public:
  Multiplication(const Request& request, Products products) : request_(request), all_(std::move(products)) {
    batch_ = all_.outer * all_.inner;
    all_.a.matrix = tidy(all_.a, all_.rows);
    for (Product& product : all_.each) {
      product.b.matrix = tidy(product.b, product.columns);
      product.out = tidied(product.out, all_.rows, product.columns);
      product.bias = tidied(product.bias, all_.rows, product.columns);
      columns_ += product.columns;
      if (product.columns > widest_->columns) widest_ = &product;
    }
    if (!all_.rows || !columns_) batch_ = 0;
    if (!batch_) return;
    const int64_t most = (all_.a.form == Factor::kWindows ? kBlockWords / 2 : kPlainBlockWords) * terms_per_word_;
    const int64_t longest = most / all_.block_unit * all_.block_unit;
    block_ = piece_of(all_.depth, std::max<int64_t>(ceil_div(all_.depth, longest), 1), all_.block_unit);
    grid_ = choose_grid(1);
    threads_ = threads_for(request.execution, batch_ * grid_.cost / kCostPerThread);
    // A few matrices are each cut among all the threads, unless they go round evenly.
    if (batch_ % threads_ && batch_ < 8 * threads_) grid_ = choose_grid(threads_);
    bands_ = grid_.down;
    refine_grid();
    if (request.prologue) take_on_prologue(*request.prologue);
    if (request.epilogue) take_on_epilogue(*request.epilogue);
  }

  void run() override {
    const int64_t count = all_.each.size();
    run_tasks(request_.execution, threads_, batch_ * grid_.down * grid_.across, kMatmulScratch + more_scratch_,
              [&](Shares::Queue& queue, float* scratch) {
                Thread thread(*this, scratch);
                for (int64_t number; queue.take(number);) {
                  for (int64_t p = 0; p < count; ++p) {
                    const bool is_last = p + 1 == count;
                    const MatmulTask next = is_last ? task_at(number + 1, 0) : task_at(number, p + 1);
                    thread.run(task_at(number, p), p, !is_last || queue.has_more_after(number) ? &next : nullptr);
                  }
                }
              });
  }

 private:
  class Thread final : public MatmulThread {
   public:
    Thread(const Multiplication& step, float* memory)
        : step_(step),
          prologue_(step.request_.prologue, prologue_scratch),
          epilogue_(step.request_.epilogue, worker_scratch) {
      scratch = memory;
    }

    void run(const MatmulTask& task, int64_t product, const MatmulTask* next) {
      if (task.rows <= 0 || task.columns <= 0) return;
      task_ = &task, finishes_ = product == step_.finished_product_;
      const Microkernels& kernels = step_.request_.kernels;
      if (step_.grid_.is_thin) {
        task.a.form == Factor::kComputed ? multiply_thin_in_pieces(task) : kernels.multiply_thin(task, scratch);
        return finish(task.row, task.column, task.rows, task.columns);
      }
      // The rows of a transposed task are the kernel's columns, and short ones are slow.
      const bool is_across = finishes_ && step_.finished().is_transposed != step_.grid_.is_transposed;
      rows_per_finish = is_across ? step_.request_.epilogue->has_reductions() ? task.rows : 192 : 4096 / task.columns;
      beside_out = task.out, beside_out.data = nullptr;
      if (step_.companion_.data && finishes_) {
        const int64_t offset = static_cast<char*>(task.out.data) - static_cast<const char*>(step_.finished().data);
        beside_out.data = static_cast<char*>(step_.companion_.data) + offset;
      }
      kernels.multiply(task, next && next->rows > 0 && next->columns > 0 ? next : nullptr, *this);
    }

    Matrix compute(int64_t row, int64_t term, int64_t rows, int64_t depth) override {
      const Matrix& whole = (task_->a.form == Factor::kComputed ? task_->a : task_->b).matrix;
      void* const into = scratch + kMatmulScratch - kComputedWords;
      if (step_.request_.prologue->takes_whole_rows()) {
        if (computed_rows_ != std::pair(row, rows)) prologue_.run({row, 0, rows, whole.down}, into);
        computed_rows_ = {row, rows};
        return Matrix{into, whole.dtype, whole.down, 1}.from(0, term);
      }
      const Dense::Block block = step_.computed_.block_at(whole.from(row, term).data, rows, depth);
      prologue_.run(block, into);
      const Matrix made{into, whole.dtype, block.columns, 1};
      return step_.computed_.is_transposed ? made.transposed() : made;
    }

    void finish(int64_t row, int64_t column, int64_t rows, int64_t columns) override {
      if (!finishes_) return;
      const void* const corner = task_->out.from(row, column).data;
      if (step_.grid_.is_transposed) std::swap(rows, columns);
      epilogue_.run(step_.finished().block_at(corner, rows, columns));
    }

   private:
    void multiply_thin_in_pieces(const MatmulTask& task) {
      const int64_t height = std::max<int64_t>(kComputedWords / 8 / task.depth / 4 * 4, 4);
      for (int64_t row = task.row; row < task.row + task.rows; row += height) {
        MatmulTask piece = task;
        piece.row = 0, piece.rows = std::min(height, task.row + task.rows - row);
        piece.a = {Factor::kMatrix, compute(row, 0, piece.rows, task.depth)};
        piece.bias = task.bias.from(row, 0), piece.out = task.out.from(row, 0);
        step_.request_.kernels.multiply_thin(piece, scratch);
      }
    }

    static inline thread_local Scratch prologue_scratch;
    const Multiplication& step_;
    Fused::Thread prologue_, epilogue_;
    const MatmulTask* task_ = nullptr;
    std::pair<int64_t, int64_t> computed_rows_{};  // the first, and how many
    bool finishes_ = false;
  };

  Matrix tidy(const Factor& factor, int64_t rows) const {
    return factor.form == Factor::kMatrix ? tidied(factor.matrix, rows, all_.depth) : factor.matrix;
  }

  const Dense& finished() const { return *all_.each[finished_product_].dense; }

  // Of one matrix in the batch.
  MatmulTask whole(const Product& product, int64_t n, bool is_transposed) const {
    const int64_t outer = n / all_.inner, inner = n % all_.inner;
    const auto at = [&](Matrix first, BatchStrides by) { return first.moved(outer * by.outer + inner * by.inner); };
    MatmulTask task{all_.a,
                    product.b,
                    at(product.bias, product.of_bias),
                    at(product.out, product.of_out),
                    0,
                    0,
                    all_.rows,
                    product.columns,
                    all_.depth,
                    block_,
                    slab_,
                    all_.alpha,
                    all_.beta,
                    terms_per_word_ == 2};
    task.a.matrix = at(task.a.matrix, all_.of_a), task.b.matrix = at(task.b.matrix, product.of_b);
    if (!is_transposed) return task;
    std::swap(task.a, task.b), std::swap(task.rows, task.columns);
    task.bias = task.bias.transposed(), task.out = task.out.transposed();
    return task;
  }

  int64_t row_unit(const MatmulTask& task, int64_t pieces) const {
    return grid_.is_thin                                                          ? kVector
           : task.rows >= 2 * kGroupRows * pieces && task.rows >= 16 * kGroupRows ? kGroupRows
           : task.out.along == 1 && task.a.matrix.along == 1                      ? 6
                                                                                  : 8;
  }

  int64_t column_unit(const MatmulTask& task) const {
    return task.b.form == Factor::kPanels ? request_.kernels.panel_columns : kVector;
  }

  // Threads keep to bands of rows. Within one, tasks that follow each other find their columns packed.
  MatmulTask task_at(int64_t number, int64_t product) const {
    const int64_t n = number / grid_.down / grid_.across;
    MatmulTask task = whole(all_.each[product], std::min(n, batch_ - 1), grid_.is_transposed);
    const int64_t run = grid_.down / bands_, across = number / run % grid_.across;
    const int64_t down = number / run / grid_.across % bands_ * run + number % run;
    const int64_t rows = row_unit(task, grid_.down), columns = column_unit(task);
    task.row = cut(task.rows, grid_.down, rows, down), task.column = cut(task.columns, grid_.across, columns, across);
    task.rows = cut(task.rows, grid_.down, rows, down + 1) - task.row;
    task.columns = cut(task.columns, grid_.across, columns, across + 1) - task.column;
    return task;
  }

  bool is_thin(bool is_transposed) const {
    return std::all_of(all_.each.begin(), all_.each.end(), [&](const Product& product) {
      const MatmulTask task = whole(product, 0, is_transposed);
      const Matrix& a = task.a.matrix;
      if (task.columns > kThinColumns || task.is_scaled() || task.a.form || task.b.form) return false;
      return a.along == 1 ? task.depth >= kShortestStream : a.down == 1 && task.rows >= kShortestStream;
    });
  }

  int64_t words() const { return std::max<int64_t>(ceil_div(all_.depth, terms_per_word_), 1); }

  // Under some hundred rows, a slab is soon done, and L2 has to hold the next one too.
  int64_t slab_room(const MatmulTask& task) const {
    return request_.kernels.packed_words / (task.rows < 512 && task.columns > task.rows ? 2 : 1);
  }

  int64_t most_columns(const MatmulTask& task) const {
    const int64_t panel = request_.kernels.panel_columns, room = slab_room(task) / panel;
    return std::clamp(room / (block_ / terms_per_word_) * panel, panel, kMostColumns);
  }

  bool is_ready(const Factor& a) const {
    return a.form == Factor::kMatrix && a.matrix.along == 1 && a.matrix.element_bytes() * terms_per_word_ == 4;
  }

  bool is_large(int64_t floats) const { return floats > 2 * request_.kernels.packed_words; }  // for L2

  double cost_of(const MatmulTask& task, int64_t rows, int64_t columns) const {
    const double lanes = std::max<double>(round_up(columns, kVector), 1.25 * kVector);  // one vector is bound by loads
    const double of_a = (is_large(task.rows * words()) ? kStreamingCost : 0) + 2 +
                        (is_ready(task.a) ? 0 : 4 * copying_cost(task.a.matrix));
    // With few rows the wait for memory is all, and nothing is fetched while a slab is packed.
    const double packing = copying_cost(task.b.matrix.transposed()) * (task.rows <= 2 * kVector ? 4 : 1.5);
    const double of_b = kStreamingCost + (task.b.form == Factor::kPanels ? 0 : packing);
    // A transposed result is written in short runs, each of which waits for its line unless that is in L2.
    const bool is_far = task.out.along != 1 && is_large(task.rows * task.columns);
    const double of_out = task.sums_in_place() ? 0 : copying_cost(task.out) * (is_far ? 16 : 4) * terms_per_word_;
    return (rows * (lanes + of_a) + columns * of_b) * words() + rows * lanes * (of_out + 8);
  }

  bool is_computed(const Factor& factor) const {
    return request_.prologue && request_.prologue->stores_only(factor.matrix.data);
  }

  bool needs_whole_rows() const { return request_.epilogue && request_.epilogue->has_reductions(); }

  double cost_of_neighbours(const MatmulTask& task, const Grid& grid) const {
    const bool cuts_rows = (grid.is_transposed ? grid.down : grid.across) > 1;
    return kCostAlone * ((needs_whole_rows() && cuts_rows ? 2.0 * task.rows * task.columns : 0) +
                         (is_computed(task.a) && grid.across > 1 ? task.rows * task.depth : 0) +
                         (is_computed(task.b) && grid.down > 1 ? task.columns * task.depth : 0));
  }

  // Only `is_thin` bears on the result, so it does not depend on `threads`.
  Grid choose_grid(int64_t threads) const {
    const double weight = double(columns_) / widest_->columns;
    for (const bool is_transposed : {all_.rows < widest_->columns, all_.rows >= widest_->columns}) {
      if (!is_thin(is_transposed)) continue;
      const double rows = is_transposed ? columns_ : all_.rows * all_.each.size();
      return {is_transposed, true, threads, 1, kStreamingCost * rows * all_.depth / threads};
    }
    Grid best{false, false, 1, 1, INFINITY};
    for (const bool is_transposed : {false, true}) {
      if (all_.side_of_a == (is_transposed ? Products::kStrips : Products::kPanels)) continue;
      const MatmulTask task = whole(*widest_, 0, is_transposed);
      const int64_t fewest = ceil_div(task.columns, most_columns(task));
      for (int64_t down = 1; down <= threads; ++down) {
        const int64_t side_by_side = threads / down, across = round_up(fewest, side_by_side);
        const int64_t rows = std::min(task.rows, piece_of(task.rows, down, row_unit(task, down)));
        const int64_t columns = std::min(task.columns, piece_of(task.columns, across, column_unit(task)));
        const double cost = cost_of(task, rows, columns) * task.columns / columns /
                            std::min(side_by_side, ceil_div(task.columns, columns)) * weight;
        Grid grid{is_transposed, false, down, across, cost};
        grid.cost += cost_of_neighbours(task, grid) / threads;
        if (grid.cost < best.cost) best = grid;
      }
    }
    return best;
  }

  void refine_grid() {
    if (grid_.is_thin) return;
    const MatmulTask task = whole(*widest_, 0, grid_.is_transposed);
    const auto factor_wanted = [&] {
      const int64_t tasks =
          threads_ > 1 ? std::min<double>(kTasksPerThread, grid_.cost * batch_ / kCostPerTask) * threads_ : 1;
      return std::max<int64_t>(tasks / (batch_ * grid_.down * grid_.across), 1);
    };
    // Narrower tasks cost nothing where `a` is read in place, from L2.
    const bool stays_wide = grid_.across == 1 && (is_computed(task.a) || (needs_whole_rows() && !grid_.is_transposed));
    if (is_ready(task.a) && !is_large(2 * task.rows * words()) && !stays_wide)
      grid_.across *=
          std::clamp<int64_t>(task.columns / grid_.across / request_.kernels.panel_columns, 1, factor_wanted());
    const int64_t width = piece_of(task.columns, grid_.across, column_unit(task));
    const int64_t panel = request_.kernels.panel_columns;
    const int64_t fitting =
        std::min(slab_room(task) / (width > panel ? round_up(width, panel) : width), kMostSlabWords) * terms_per_word_ /
        block_;
    const int64_t blocks = std::max<int64_t>(ceil_div(all_.depth, block_), 1);
    slab_ = ceil_div(blocks, ceil_div(blocks, std::max<int64_t>(fitting, 1))) * block_;
    const bool is_one_slab = slab_ >= all_.depth;
    const bool stages = std::any_of(all_.each.begin(), all_.each.end(), [&](const Product& product) {
      return !whole(product, 0, grid_.is_transposed).sums_in_place();
    });
    if (stages && !is_one_slab)
      grid_.down = round_up(ceil_div(task.rows, kStagedWords / (width + 16) / kGroupRows * kGroupRows), grid_.down);
    // Nor do shorter ones, where they all use the panels that the first has packed.
    const bool keeps_panels =
        task.b.form == Factor::kPanels || (is_one_slab && (grid_.is_transposed || all_.each.size() == 1));
    const bool stays_tall = grid_.down == 1 && (is_computed(task.b) || (needs_whole_rows() && grid_.is_transposed));
    if (keeps_panels && !stays_tall)
      grid_.down *= std::clamp<int64_t>(task.rows / grid_.down / (2 * kGroupRows), 1, factor_wanted());
  }

  // It must be the only source of an operand, of which each element is then computed once for each task that
  // needs it. That is next to nothing if the task multiplies it with many others.
  void take_on_prologue(Fused& prologue) {
    if (batch_ != 1 || all_.each.size() != 1 || prologue.has_reductions()) return;
    const bool makes_a = prologue.stores_only(all_.a.matrix.data);
    Factor& factor = makes_a ? all_.a : all_.each[0].b;
    const Factor& other = makes_a ? all_.each[0].b : all_.a;
    const Matrix& matrix = factor.matrix;
    const int64_t rows = makes_a ? all_.rows : columns_;
    const bool is_strips = makes_a != grid_.is_transposed, is_transposed = matrix.along != 1;
    if (factor.form != Factor::kMatrix || !prologue.stores_only(matrix.data) || other.matrix.data == matrix.data)
      return;
    if (is_transposed ? matrix.down != 1 || matrix.along != rows : matrix.down != all_.depth) return;
    const int64_t repeats = is_strips ? grid_.across : grid_.down, others = makes_a ? columns_ : all_.rows;
    if (grid_.is_thin ? !is_strips || is_transposed || 4 * all_.depth > kComputedWords
                      : repeats > 1 && (makes_a || others < kLongReuse * repeats))
      return;
    computed_ = {matrix.data, matrix.element_bytes(), is_transposed ? all_.depth : rows,
                 is_transposed ? rows : all_.depth, is_transposed};
    if (prologue.split_over({computed_})) {
      factor.form = Factor::kComputed;
    } else if (!is_transposed && all_.depth <= kComputedWords && prologue.split_by_rows(computed_)) {
      factor.form = Factor::kComputed;
      const int64_t words = (is_strips ? kMostGroupRows : request_.kernels.panel_columns) * all_.depth;
      more_scratch_ = grid_.is_thin ? 0 : std::max<int64_t>(words - kComputedWords, 0);
    }
  }

  // It runs after the last product that it reads. Products of one shape are cut alike.
  void take_on_epilogue(Fused& epilogue) {
    std::vector<Dense> touched;
    int64_t last = -1;
    for (size_t p = 0; p < all_.each.size(); ++p) {
      if (!epilogue.touches(request_.results[p].data, request_.results[p].bytes())) continue;
      const std::optional<Dense>& dense = all_.each[last = p].dense;
      if (!dense || (touched.size() && dense->is_transposed != touched[0].is_transposed)) return;
      touched.push_back(*dense);
    }
    if (touched.empty()) return;
    const bool runs_across = touched[0].is_transposed == grid_.is_transposed;
    const MatmulTask task = whole(all_.each[last], 0, grid_.is_transposed);
    const bool has_whole_rows = runs_across ? grid_.across == 1 && task.columns == touched[0].columns
                                            : grid_.down == 1 && task.rows == touched[0].columns;
    if ((has_whole_rows || !epilogue.has_reductions()) && epilogue.split_over(touched))
      finished_product_ = last, companion_ = epilogue.companion(touched.back());
  }

  const Request& request_;
  Products all_;
  const int64_t terms_per_word_ = request_.in_pairs() ? 2 : 1;
  const Product* widest_ = &all_.each[0];
  int64_t batch_, columns_ = 0, threads_ = 1, bands_ = 1, block_ = 0, slab_ = 0, more_scratch_ = 0;
  Grid grid_{};
  Dense computed_{};
  Matrix companion_{};
  int64_t finished_product_ = -1;
};

}  // namespace

std::unique_ptr<Contraction> prepare_products(const Request& request, Products products) {
  return std::make_unique<Multiplication>(request, std::move(products));
}

Factor packed_factor(const Request& request, const Tensor& weights, int64_t columns, int64_t depth) {
  const int64_t panel = request.kernels.panel_columns, terms = request.in_pairs() ? 2 : 1;
  const int64_t words = ceil_div(depth, terms), length = words * panel * terms;
  weights.expect({ceil_div(columns, panel), length}, false, "packed weights");
  if (weights.dtype != request.operands[0].dtype || dtype_bytes(weights.dtype) * terms != 4 || weights.stride(1) != 1 ||
      (weights.size(2) > 1 && weights.stride(2) != length) || reinterpret_cast<uintptr_t>(weights.data) % 4)
    refuse_request("the weights were packed for another processor");
  return {Factor::kPanels, {weights.data, DType::kFloat32, words * panel, 1}};
}

}  // namespace dvm
