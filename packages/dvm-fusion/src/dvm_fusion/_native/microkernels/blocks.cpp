// A matmul in blocks: a packed slab of b stays in L2 while the strips of a go past it.
#include "microkernels/windows.h"

namespace dvm {
namespace {

constexpr int64_t kGroupPitch = kBlockWords + 16;  // not a power of two, or the rows would share cache sets
constexpr int64_t kFetchingRows = 192;             // the next slab is fetched during so many last rows

template <class Terms>
class Blocks {
 public:
  Blocks(const MatmulTask& task, const MatmulTask* next, MatmulThread& thread)
      : task_(task), next_(next), thread_(thread) {
    Allocator scratch{thread.scratch};
    packed_ = scratch.take(1, kPackedWords).data;
    group_ = scratch.take(kMostGroupRows, kGroupPitch);
    spare_ = scratch.take(kMostPlaces, kGroupPitch).data;
    addend_ = scratch.take(kMostGroupRows, padded(task.columns) + 16);
    staged_ = scratch.take(0, addend_.pitch);
  }
  static_assert(kPackedWords + (kMostGroupRows + kMostPlaces) * kGroupPitch + kMostGroupRows * (kMostColumns + 16) +
                    kStagedWords + kComputedWords <=
                kMatmulScratch);

  void run() {
    int64_t term = 0;
    do multiply_slab(term, least(task_.slab, task_.depth - term));
    while ((term += task_.slab) < task_.depth);
  }

 private:
  static int64_t words(int64_t terms) { return pieces(terms, Terms::kTerms); }

  static Matrix block_of(const Factor& factor, MatmulThread& thread, int64_t row, int64_t term, int64_t rows,
                         int64_t depth) {
    return factor.form == Factor::kComputed ? thread.compute(row, term, rows, depth) : factor.matrix.from(row, term);
  }

  void pack_panel(Rows panel, int64_t column, int64_t term, int64_t width, int64_t depth) {
    const Factor& b = task_.b;
    if (b.form == Factor::kFilters) return pack_filters<Terms>(panel, b, column, term, width, depth, spare_);
    clear_padding(panel, width, words(depth));
    for (int64_t k = 0; k < depth; k += task_.block) {
      const int64_t count = least(task_.block, depth - k);
      const Rows to = panel.from(words(k), 0);
      if (b.form != Factor::kWindows) {
        Terms::read_panel(to, block_of(b, thread_, column, term + k, width, count), width, count);
      } else if (b.matrix.is_float()) {
        gather(matrix_of(to).transposed(), b, column, term + k, width, count);
      } else {
        const Matrix gathered{spare_, b.matrix.dtype, 1, kPanel};
        gather(gathered, b, column, term + k, width, count);
        Terms::read_panel(to, gathered, width, count);
      }
    }
  }

  static Panels packed_in_advance(const MatmulTask& task, int64_t term) {
    const Matrix& b = task.b.matrix;
    return {{b.floats() + task.column / kPanel * b.down + words(term) * kPanel, kPanel}, b.down};
  }

  Panels panels_at(int64_t term, int64_t depth) {
    if (task_.b.form == Factor::kPanels) return packed_in_advance(task_, term);
    const int64_t width = padded(pieces(task_.columns, pieces(task_.columns, kPanel)));
    const Panels panels{{packed_, width}, width * words(depth)};
    if (is_packed(task_, term)) return panels;
    Rows panel = panels.first;
    for (int64_t c = 0; c < task_.columns; c += width, panel.data += panels.distance)
      pack_panel(panel, task_.column + c, term, least(width, task_.columns - c), depth);
    thread_.packed = {task_.b.matrix.data, task_.b.matrix.down, task_.b.matrix.along,
                      task_.column,        task_.columns,       term};
    return panels;
  }

  bool is_packed(const MatmulTask& task, int64_t term) const {
    const auto& [data, down, along, column, columns, first] = thread_.packed;
    const Matrix& b = task.b.matrix;
    return data == b.data && down == b.down && along == b.along && column == task.column && columns == task.columns &&
           first == term;
  }

  void fetch_slab(const MatmulTask* task, int64_t term, int64_t turns) {
    Prefetcher& ahead = prefetchers_.later;
    ahead.clear();
    if (!task || is_packed(*task, term)) return;
    const int64_t depth = least(task->slab, task->depth - term);
    if (task->b.form == Factor::kPanels) {
      const Panels panels = packed_in_advance(*task, term);
      const bool is_current =
          term == 0 && depth == task->depth && panels.first.data == packed_in_advance(task_, 0).first.data;
      if (!is_current)
        ahead.add(matrix_of({panels.first.data, panels.distance}), pieces(task->columns, kPanel),
                  words(depth) * kPanel);
    } else if (task->b.form == Factor::kMatrix || task->b.form == Factor::kFilters) {
      ahead.add(task->b.matrix.from(task->column, term), task->columns, depth);
    }
    ahead.pace(turns);
  }

  void fetch_group(const MatmulTask& task, int64_t first, int64_t term) {
    const int64_t row = task.row + first, rows = least(kGroupRows, task.rows - first);
    const int64_t depth = least(task.slab, task.depth - term);
    if (task.a.form == Factor::kMatrix) prefetchers_.soon.add(task.a.matrix.from(row, term), rows, depth);
    if (task.a.form == Factor::kWindows) fetch_windows(prefetchers_.soon, task.a, row, term, rows, depth);
  }

  Strips strips_at(int64_t row, int64_t term, int64_t rows, int64_t depth) {
    const Factor& a = task_.a;
    Matrix from{spare_, a.matrix.dtype, kGroupPitch * Terms::kTerms, 1};
    if (a.form == Factor::kWindows) {
      if (find_pieces<Terms>(pieces_, a, row, term, rows, depth)) return {{}, pieces_};
      gather(from, a, row, term, rows, depth);
    } else {
      from = block_of(a, thread_, row, term, rows, depth);
    }
    if (Terms::is_strip(from, depth)) return {{from.floats(), from.down / Terms::kTerms}};
    Terms::read_strip(group_, from, rows, depth);
    return {group_};
  }

  Rows bias_at(int64_t row, int64_t rows) {
    const Matrix bias = task_.bias.from(row, task_.column);
    if (!bias.data || (bias.has_float_rows() && lanes_ == task_.columns)) return rows_of(bias);
    read(addend_, bias, bias.down ? rows : 1, task_.columns);
    return {addend_.data, bias.down ? addend_.pitch : 0};
  }

  void scale(Rows sums, Rows bias, int64_t rows) const {
    for (int64_t r = 0; r < rows; ++r)
      for (int64_t c = 0; c < task_.columns; ++c)
        sums[r][c] = bias.data ? task_.alpha * sums[r][c] + task_.beta * bias[r][c] : task_.alpha * sums[r][c];
  }

  void multiply_slab(int64_t term, int64_t depth) {
    const Panels panels = panels_at(term, depth);
    const bool is_last = term + depth == task_.depth, in_place = task_.sums_in_place();
    const MatmulTask* const following = is_last ? next_ : &task_;
    const int64_t following_term = is_last ? 0 : term + depth, strip = strip_rows(panels.width() / kWidth);
    prefetchers_.words_per_turn = task_.rows <= 64 ? 16 : 32;  // many lines at once would have to queue
    const int64_t turns = pieces(task_.columns, panels.width()) * pieces(words(depth), prefetchers_.words_per_turn);
    const int64_t fetching_row = most(task_.rows - kFetchingRows, 0) / kGroupRows * kGroupRows;
    for (int64_t r = 0, finished = 0, rows; r < task_.rows; r += rows) {
      // A last row or two by themselves would keep the multipliers waiting.
      rows = task_.rows - r <= kMostGroupRows ? task_.rows - r : kGroupRows;
      const int64_t row = task_.row + r, end = r + rows;
      const Matrix out = task_.out.from(row, task_.column);
      const Rows sums = in_place ? rows_of(out) : staged_.from(depth < task_.depth ? r : 0, 0);
      if (r == fetching_row) fetch_slab(following, following_term, turns * pieces(task_.rows - r, strip));
      prefetchers_.soon.clear();
      if (is_last && !in_place) prefetchers_.soon.add(out, rows, task_.columns, true);
      if (is_last) prefetchers_.soon.add(thread_.beside_out.from(row, task_.column), rows, task_.columns);
      if (end < task_.rows) fetch_group(task_, end, term);
      if (end == task_.rows && following) fetch_group(*following, 0, following_term);
      prefetchers_.soon.pace(turns * pieces(rows, strip));
      int64_t k = 0;
      do {
        const int64_t count = least(task_.block, depth - k);
        const Rows addend = term + k ? sums : task_.is_scaled() ? Rows{} : bias_at(row, rows);
        prefetchers_.fetches_out = !k && (in_place || depth < task_.depth);
        multiply_panels<Terms>(strips_at(row, term + k, rows, count), panels.from(words(k)), addend, sums, rows, lanes_,
                               words(count), prefetchers_);
      } while ((k += task_.block) < depth);
      if (!is_last) continue;
      if (task_.is_scaled()) scale(sums, bias_at(row, rows), rows);
      if (!in_place) write(out, sums, rows, task_.columns);
      if (end < task_.rows && end - finished < thread_.rows_per_finish) continue;
      thread_.finish(task_.row + finished, task_.column, end - finished, task_.columns);
      finished = end;
    }
  }

  const MatmulTask& task_;
  const MatmulTask* const next_;
  MatmulThread& thread_;
  float *packed_, *spare_;
  Rows group_;   // rows of a that cannot be read in place
  Rows addend_;  // a bias that cannot
  Rows staged_;  // sums that cannot be made in place
  Piece pieces_[kMostPieces];
  Prefetchers prefetchers_;
  const int64_t lanes_ = task_.sums_in_place() ? task_.columns : padded(task_.columns);  // the columns to compute
};

void multiply(const MatmulTask& task, const MatmulTask* next, MatmulThread& thread) {
  task.in_pairs ? Blocks<Pairs>(task, next, thread).run() : Blocks<Singles>(task, next, thread).run();
}

}  // namespace

// A slab takes half of the L2 that such processors have.
const Microkernels DVM_ISA::microkernels{
    kWidth,          kPanel,        kVectorBytes == 64 ? kPackedWords : kPackedWords / 2,
    multiply,        multiply_thin, attend,
    attend_backward, slide,         depthwise_backward};

}  // namespace dvm
