// One task of a GEMM. A packed KC x NC block of B stays in L2 while the rows of A go past it, MC at a time.
#include "gemm/kernels/im2col.h"
#include "gemm/kernels/zero_points.h"

namespace dvm {
namespace {

constexpr int64_t kPackedAPitch = kChunkWords + 16;  // not a power of two, or the rows would share cache sets
constexpr int64_t kPrefetchingRows = 192;            // the next block of B is prefetched during so many last rows
constexpr int64_t kTallMC = 4 * kMC, kMostTallWords = 4096;  // the second counts B

template <class Row>
class BlockedGemm {
 public:
  BlockedGemm(const GemmTask& task, const GemmTask* next, GemmThread& thread)
      : task_(task), next_(next), thread_(thread), scratch_{thread.scratch}, zero_points_(task, scratch_) {
    Allocator& scratch = scratch_;
    padding_ = scratch.take(1, kLongestSum).data;
    if (task.a.form == GemmOperand::kIm2col) std::memset(padding_, padding_byte(task.a), 4 * kLongestSum);
    packed_b_ = scratch.take(1, kPackedWords).data;
    packed_a_ = scratch.take(kMostMC, kPackedAPitch);
    spare_ = scratch.take(kMostNR, kPackedAPitch).data;
    bias_ = scratch.take(kMostMC, padded(task.columns) + 16);
    turned_ = scratch.take(kWidth, padded(kMostMC));
    vectors_ = Finisher::take_memory(scratch, kMostNC);
    staged_ = scratch.take(0, bias_.pitch);
  }
  static_assert(ZeroPoints<Row>::kScratch + kLongestSum + kPackedWords + (kMostMC + kMostNR) * kPackedAPitch +
                    (kMostMC + 4) * (kMostNC + 16) + kStagedWords + kPrologueWords <=
                kGemmScratch);

  void run() {
    int64_t first_k = 0;
    do multiply_block(first_k, least(task_.kc, task_.k - first_k));
    while ((first_k += task_.kc) < task_.k);
  }

 private:
  using End = std::conditional_t<Row::kAccumulator == DType::kInt32, NoDestination, Destination>;

  static int64_t words(int64_t k) { return pieces(k, Row::kKR); }

  // Weights that were packed in advance take half the memory, if the micro-kernel multiplies a wider format.
  static constexpr int64_t kWidening = 4 / (Row::kKR * Row::kValueBytes);

  static void gather_values(Matrix to, const GemmOperand& from, int64_t row, int64_t first_k, int64_t rows, int64_t k) {
    for (int64_t done = 0; done < k; done += kMostNR)
      im2col(to.from(0, done).transposed(), from, from.first_window + first_k + done, row, least(kMostNR, k - done),
             rows);
  }

  Matrix block_of(const GemmOperand& operand, int64_t row, int64_t first_k, int64_t rows, int64_t k) {
    if (operand.form == GemmOperand::kQuantized) {
      DVM_ISA::dequantize(spare_, kPackedAPitch, operand, row, first_k, rows, k);
      return matrix_of({spare_, kPackedAPitch});
    }
    if (operand.form == GemmOperand::kWindowValues) {
      const bool has_runs_of_k = operand.matrix.column_stride;
      const Matrix block{spare_, operand.matrix.dtype, has_runs_of_k ? kPackedAPitch * Row::kKR : 1,
                         has_runs_of_k ? 1 : padded(rows)};
      return gather_values(block, operand, row, first_k, rows, k), block;
    }
    return operand.form == GemmOperand::kPrologue ? thread_.run_prologue(row, first_k, rows, k)
                                                  : operand.matrix.from(row, first_k);
  }

  void pack_panel(Rows panel, int64_t column, int64_t first_k, int64_t width, int64_t k) {
    const GemmOperand& b = task_.b;
    if (b.form == GemmOperand::kFilters) return pack_filters<Row>(panel, b, column, first_k, width, k, spare_);
    clear_padding(panel, width, words(k));
    for (int64_t done = 0; done < k; done += task_.k_chunk) {
      const int64_t count = least(task_.k_chunk, k - done);
      const Rows to = panel.from(words(done), 0);
      if (b.form == GemmOperand::kWindowValues && b.matrix.is_float() && b.matrix.row_stride) {
        gather_values(matrix_of(to).transposed(), b, column, first_k + done, width, count);
      } else if (b.form != GemmOperand::kIm2col) {
        Row::pack_b(to, block_of(b, column, first_k + done, width, count), width, count);
      } else if (b.matrix.is_float()) {
        im2col(matrix_of(to).transposed(), b, column, first_k + done, width, count);
      } else {
        const Matrix gathered{spare_, b.matrix.dtype, 1, kNR};
        im2col(gathered, b, column, first_k + done, width, count);
        Row::pack_b(to, gathered, width, count);
      }
    }
  }

  static PackedB packed_in_advance(const GemmTask& task, int64_t first_k) {
    const Matrix& b = task.b.matrix;
    return {{b.floats() + task.column / kNR * b.row_stride + words(first_k) * kNR / kWidening, kNR}, b.row_stride};
  }

  PackedB pack_b(int64_t first_k, int64_t k) {
    const bool is_packed = task_.b.form == GemmOperand::kPacked;
    if (is_packed && kWidening == 1) return packed_in_advance(task_, first_k);
    const int64_t width = is_packed ? kNR : padded(pieces(task_.columns, pieces(task_.columns, kNR)));
    const PackedB panels{{packed_b_, width}, width * words(k)};
    if (is_in_scratch(task_, first_k)) return panels;
    Rows panel = panels.first;
    if (is_packed) {
      const PackedB narrow = packed_in_advance(task_, first_k);
      Row::pack_a({packed_b_, panels.distance}, {narrow.first.data, Row::kOperands, 4 * narrow.distance, 1},
                  pieces(task_.columns, kNR), panels.distance * Row::kKR);
    }
    for (int64_t c = 0; c < task_.columns && !is_packed; c += width, panel.data += panels.distance)
      pack_panel(panel, task_.column + c, first_k, least(width, task_.columns - c), k);
    const Matrix& b = task_.b.matrix;
    thread_.packed = {b.data, b.row_stride, b.column_stride, task_.column, task_.columns, number_of(task_.b, first_k),
                      task_.k};
    return panels;
  }

  static int64_t number_of(const GemmOperand& operand, int64_t k) {
    return operand.form == GemmOperand::kWindowValues ? operand.first_window + k : k;
  }

  // Whether an earlier task has left this block of B packed.
  bool is_in_scratch(const GemmTask& task, int64_t first_k) const {
    const auto& held = thread_.packed;
    const Matrix& b = task.b.matrix;
    return held.data == b.data && held.row_stride == b.row_stride && held.column_stride == b.column_stride &&
           held.column == task.column && held.columns == task.columns && held.first_k == number_of(task.b, first_k) &&
           held.k == task.k;
  }

  static void prefetch_block(Prefetcher& ahead, const GemmOperand& operand, int64_t row, int64_t first_k, int64_t rows,
                             int64_t k) {
    if (operand.form == GemmOperand::kIm2col || operand.form == GemmOperand::kWindowValues ||
        operand.form == GemmOperand::kPrologue)
      return;
    const int64_t shared = operand.form == GemmOperand::kQuantized ? operand.quantization->codes_per_byte() : 1;
    ahead.add(operand.matrix.from(row, first_k / shared), rows, k / shared);
  }

  void prefetch_b(const GemmTask* task, int64_t first_k, int64_t turns) {
    Prefetcher& ahead = prefetchers_.later;
    ahead.clear();
    if (!task || is_in_scratch(*task, first_k)) return;
    const int64_t k = least(task->kc, task->k - first_k);
    if (task->b.form == GemmOperand::kPacked) {
      const PackedB panels = packed_in_advance(*task, first_k);
      const bool is_current = !first_k && k == task->k && panels.first.data == packed_in_advance(task_, 0).first.data;
      if (!is_current)
        ahead.add(matrix_of({panels.first.data, panels.distance}), pieces(task->columns, kNR),
                  words(k) * kNR / kWidening);
    } else {
      prefetch_block(ahead, task->b, task->column, first_k, task->columns, k);
    }
    ahead.pace(turns);
  }

  void prefetch_a(const GemmTask& task, int64_t first_row, int64_t first_k, int64_t mc) {
    const int64_t row = task.row + first_row, rows = least(mc, task.rows - first_row);
    const int64_t k = least(task.kc, task.k - first_k);
    prefetch_block(prefetchers_.soon, task.a, row, first_k, rows, k);
    if (task.a.form == GemmOperand::kIm2col) prefetch_windows(prefetchers_.soon, task.a, row, first_k, rows, k);
  }

  // It copies only what the micro-kernel cannot read in place.
  PackedA pack_a(int64_t row, int64_t first_k, int64_t rows, int64_t k) {
    const GemmOperand& a = task_.a;
    Matrix from{spare_, a.matrix.dtype, kPackedAPitch * Row::kKR, 1};
    if (a.form == GemmOperand::kIm2col) {
      if (find_indirect_runs<Row>(runs_, a, row, first_k, rows, k, padding_)) return {{}, runs_};
      (a.windows->row_unit() ? copy_window_rows : im2col)(from, a, row, first_k, rows, k);
    } else {
      from = block_of(a, row, first_k, rows, k);
    }
    if (Row::is_packed_a(from, k)) return {{from.floats(), from.row_stride / Row::kKR}};
    Row::pack_a(packed_a_, from, rows, k);
    return {packed_a_};
  }

  Rows bias_at(int64_t row, int64_t rows) {
    const Matrix bias = task_.bias.from(row, task_.column);
    if (!bias.data || (bias.has_float_rows() && lanes_ == task_.columns)) return rows_of(bias);
    if (bias.row_stride || row == task_.row) read(bias_, bias, bias.row_stride ? rows : 1, task_.columns);
    return {bias_.data, bias.row_stride ? bias_.pitch : 0};
  }

  void scale(Rows sums, Rows bias, int64_t rows) const {
    for (int64_t r = 0; r < rows; ++r)
      for (int64_t c = 0; c < task_.columns; ++c)
        sums[r][c] = bias.data ? task_.alpha * sums[r][c] + task_.beta * bias[r][c] : task_.alpha * sums[r][c];
  }

  // Stores complete sums that the micro-kernel could not finish. A transposed task's are turned first.
  void finish(Matrix out, Rows sums, int64_t row, int64_t rows, const Finisher& finisher) {
    const OutputStage& stage = thread_.stage;
    if (out.column_stride == 1 && !thread_.is_across) return finisher.store_block(out, sums, 0, rows, task_.columns);
    if (out.row_stride != 1 || (out.element_bytes() == 4 && !stage.changes_sums()))
      return write(out, sums, rows, task_.columns);
    const Finisher across(stage.from(row), vectors_, rows);
    for (int64_t c = 0; c < task_.columns; c += kWidth) {
      const int64_t count = least(kWidth, task_.columns - c);
      transpose(turned_.data, turned_.pitch, sums.data + c, sums.pitch, count, rows);
      across.store_block(out.from(0, c).transposed(), turned_, 0, count, rows);
    }
  }

  // Whether a block of rows is so little work that setting it up counts, and more rows can be taken at a time.
  bool suits_tall_blocks() const {
    return !task_.is_integer() && task_.a.form == GemmOperand::kStrided && Row::is_packed_a(task_.a.matrix, task_.k) &&
           words(task_.k) * task_.columns <= kMostTallWords && words(task_.k) <= kLongestSum &&
           task_.k <= task_.k_chunk && (!task_.bias.data || !task_.bias.row_stride) && !thread_.is_across &&
           task_.out.dtype == Row::kOperands;
  }

  // Adds one KC block's products to all of the task's sums. After the last block, it stores them and runs the epilogue.
  void multiply_block(int64_t first_k, int64_t k) {
    const PackedB b = pack_b(first_k, k);
    for (int64_t done = 0; done < most(k, 1); done += task_.k_chunk)
      zero_points_.add_columns(b.from(words(done)), words(least(task_.k_chunk, k - done)), !first_k && !done,
                               prefetchers_);
    const bool is_last = first_k + k == task_.k, in_place = task_.sums_in_place();
    const GemmTask* const following = is_last ? next_ : &task_;
    const int64_t following_k = is_last ? 0 : first_k + k, mr = mr_for(b.width() / kWidth);
    prefetchers_.words_per_turn = task_.rows <= 64 ? 16 : 32;  // many lines at once would have to queue
    const int64_t turns = pieces(task_.columns, b.width()) * pieces(words(k), prefetchers_.words_per_turn);
    const Finisher finisher(is_last && !thread_.is_across ? thread_.stage.from(task_.column) : OutputStage{}, vectors_,
                            task_.columns);
    const bool needs_finishing = is_last && (!in_place || thread_.stage.changes_sums());
    const bool finishes_in_registers = needs_finishing && has_rows_of_own_format_;
    const int64_t mc = (in_place || finishes_in_registers) && suits_tall_blocks() ? kTallMC : kMC;
    const int64_t prefetching_row = most(task_.rows - kPrefetchingRows, 0) / mc * mc;
    for (int64_t r = 0, finished = 0, rows; r < task_.rows; r += rows) {
      // A last row or two by themselves would keep the multipliers waiting.
      rows = task_.rows - r <= mc + kMostMC - kMC ? task_.rows - r : mc;
      const int64_t row = task_.row + r, end = r + rows;
      const Matrix out = task_.out.from(row, task_.column);
      const Rows sums = in_place ? rows_of(out) : staged_.from(k < task_.k ? r : 0, 0);
      if (r == prefetching_row) prefetch_b(following, following_k, turns * pieces(task_.rows - r, mr));
      prefetchers_.soon.clear();
      if (is_last && !in_place) prefetchers_.soon.add(out, rows, task_.columns, true);
      if (is_last) prefetchers_.soon.add(thread_.epilogue_operand.from(row, task_.column), rows, task_.columns);
      if (end < task_.rows) prefetch_a(task_, end, first_k, mc);
      if (end == task_.rows && following) prefetch_a(*following, 0, following_k, mc);
      prefetchers_.soon.pace(turns * pieces(rows, mr));
      int64_t done = 0;
      do {
        const int64_t count = least(task_.k_chunk, k - done);
        const Rows addend = first_k + done ? sums : task_.is_scaled() ? Rows{} : bias_at(row, rows);
        prefetchers_.fetches_out = !done && count >= kShortestStream && (in_place || k < task_.k);
        const PackedA a = pack_a(row, first_k + done, rows, count);
        const int64_t columns = finishes_in_registers ? task_.columns : lanes_;
        End destination{};
        if constexpr (kMayFinish<End>)
          if (finishes_in_registers && done + count == k) destination = {&finisher, out};
        macrokernel<Row>(a, b.from(words(done)), addend, sums, rows, columns, words(count), prefetchers_, destination);
        zero_points_.subtract_rows(sums, a, rows, count, prefetchers_);
      } while ((done += task_.k_chunk) < k);
      if (!is_last) continue;
      zero_points_.subtract_columns(sums, rows);
      if (task_.is_scaled()) scale(sums, bias_at(row, rows), rows);
      if (needs_finishing && !finishes_in_registers) finish(out, sums, row, rows, finisher);
      if (end < task_.rows && end - finished < thread_.rows_per_epilogue) continue;
      thread_.run_epilogue(task_.row + finished, task_.column, end - finished, task_.columns);
      finished = end;
    }
  }

  const GemmTask& task_;
  const GemmTask* const next_;
  GemmThread& thread_;
  Allocator scratch_;
  ZeroPoints<Row> zero_points_;
  float *padding_, *packed_b_, *spare_;
  Rows packed_a_, bias_;   // for those that cannot be read in place
  Rows staged_;            // for sums that cannot be made in place
  Rows turned_, vectors_;  // for the output stage
  IndirectRun runs_[kMostIndirectRuns];
  Prefetchers prefetchers_;
  const bool has_rows_of_own_format_ =
      task_.out.dtype == Row::kOperands && task_.out.column_stride == 1 && !thread_.is_across && !task_.is_scaled();
  const int64_t lanes_ = task_.sums_in_place() ? task_.columns : padded(task_.columns);  // the columns to compute
};

// All three operands fit into L1, so B is a single block, and nothing is prefetched.
void small_batch(const SmallBatchTask& task, float* memory) {
  const int64_t m = task.m, n = task.n, k = task.k, lanes = padded(n), width = least(lanes, kNR);
  Allocator scratch{memory};
  const Rows packed_a = scratch.take(m, k), bias = scratch.take(m, lanes), staged = scratch.take(m, lanes);
  const Rows packed_b = scratch.take(k, lanes + kNR);
  const bool reads_b_in_place =
      task.b.first.transposed().has_float_rows() && n == lanes && n <= kNR && task.b.first.column_stride >= n;
  const bool sums_in_place = task.out.first.has_float_rows() && n == lanes;
  for (int64_t c = 0; c < n; c += width) clear_padding({packed_b.data + c * k, width}, least(width, n - c), k);
  clear_padding(bias, n, m);
  Prefetchers none;
  none.words_per_turn = kLargestSmallSide;
  for (int64_t number = 0; number < task.count; ++number) {
    const Matrix a = task.a[number], b = task.b[number], out = task.out[number];
    const bool is_new = !number || task.b.next;
    for (int64_t c = 0; c < n && is_new && !reads_b_in_place; c += width)
      Float32::pack_b({packed_b.data + c * k, width}, b.from(c, 0), least(width, n - c), k);
    if (!a.has_float_rows()) Float32::pack_a(packed_a, a, m, k);
    if (task.bias.first.data && (!number || task.bias.next)) read(bias, task.bias[number], m, n);
    macrokernel<Float32>({a.has_float_rows() ? rows_of(a) : packed_a},
                         {reads_b_in_place ? rows_of(b.transposed()) : Rows{packed_b.data, width}, width * k},
                         task.bias.first.data ? bias : Rows{}, sums_in_place ? rows_of(out) : staged, m, lanes, k, none,
                         Destination{});
    if (!sums_in_place) write(out, staged, m, n);
  }
}

void gemm(const GemmTask& task, const GemmTask* next, GemmThread& thread) {
  Microkernels::with_row(*task.microkernel, [&](auto row) { BlockedGemm<decltype(row)>(task, next, thread).run(); });
}

}  // namespace

const GemmKernels DVM_ISA::gemm_kernels{
    kWidth, Microkernels::kRecords, sizeof Microkernels::kRecords / sizeof(Microkernel), gemm, gemv, small_batch};

}  // namespace dvm
