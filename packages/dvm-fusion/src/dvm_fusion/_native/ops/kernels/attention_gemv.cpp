// Attention for a few queries, as when a model generates a token. They would leave most of a vector's lanes empty, so
// the keys and values are streamed through instead, in place.
#include "ops/kernels/masks.h"

namespace dvm {
namespace {

void read_masks(Rows to, const AttentionTask& task, int64_t query, int64_t first, int64_t keys) {
  if (task.bias.data) read_mask(to, task.bias.from(query, first), 1, keys);
  if (task.keep.data) read_mask(to.from(1, 0), task.keep.from(query, first), 1, keys);
}

DVM_INLINE Floats masked(const AttentionTask& task, Rows masks, Floats scores, int64_t k) {
  if (task.bias.data) scores += load<Floats>(masks[0] + k);
  return task.keep.data ? load<Floats>(masks[1] + k) != 0 ? scores : task.fill : scores;
}

// Counts the keys up to the last one that this query sees.
int64_t seen_by(const AttentionTask& task, int64_t query) {
  constexpr float kHidden = -1e30f;
  float memory[2 * kKeyBlock] = {};
  const Rows masks{memory, kKeyBlock};
  for (int64_t end = task.keys, first; end > 0; end = first) {
    first = (end - 1) / kKeyBlock * kKeyBlock;
    read_masks(masks, task, query, first, end - first);
    for (int64_t k = padded(end - first) - kWidth; k >= 0; k -= kWidth) {
      const auto is_seen =
          ~(masked(task, masks, Floats{}, k) <= kHidden) & (lane_numbers<Floats>() < float(end - first - k));
      for (int64_t lane = any(is_seen) ? kWidth : 0; lane; --lane)
        if (is_seen[lane - 1]) return first + k + lane;
    }
  }
  return 0;
}

class FewQueries {
 public:
  FewQueries(const AttentionTask& task, Allocator& scratch)
      : task_(task), keys_(task.is_causal ? least(task.keys, task.queries) : task.keys) {
    scratch_ = scratch.take(1, kGemvScratch).data;
    scores_ = scratch.take(task.queries, padded(keys_));
    mask_ = scratch.take(2, padded(keys_));
  }

  void run() {
    if (!task_.is_part && !task_.is_causal) keys_ = DVM_ISA::filled_keys(task_);
    if (task_.mods) drop_hidden_ends();
    multiply(task_.k.from(first_, 0), task_.q, matrix_of(scores_).transposed(), keys_, task_.head_size);
    for (int64_t query = 0; query < task_.queries; ++query) weigh(query);
    multiply(task_.v.from(first_, 0).transposed(), matrix_of(scores_), task_.out.transposed(), task_.value_size, keys_);
  }

 private:
  void multiply(Matrix a, Matrix b, Matrix out, int64_t rows, int64_t k) const {
    const GemmOperand left{GemmOperand::kStrided, a}, right{GemmOperand::kStrided, b};
    DVM_ISA::gemv({task_.microkernel, left, right, {}, out, 0, 0, rows, task_.queries, k, 0, 0, 1, 1}, scratch_);
  }

  // Skips the keys at either end that the block mask hides. Some stay even if all are hidden.
  void drop_hidden_ends() {
    constexpr int64_t kStep = 32;
    const auto are_hidden = [&](int64_t key) { return is_hidden(task_, {0, task_.queries}, {key, kStep}); };
    while (keys_ > kStep && are_hidden(first_)) first_ += kStep, keys_ -= kStep;
    while (keys_ > kStep && are_hidden(first_ + keys_ - kStep)) keys_ -= kStep;
  }

  void apply_mods(int64_t query) const {
    float* const scores = scores_[query];
    for (int64_t k = 0; k < keys_; k += kWidth) store(scores + k, load<Floats>(scores + k) * task_.scale);
    for (int64_t k = 0; k < keys_; k += kModPoints)
      task_.mods->apply(scores + k, 1, {query, 1}, {first_ + k, least(kModPoints, keys_ - k)});
  }

  void weigh(int64_t query) {
    float* const scores = scores_[query];
    const float scale = task_.mods ? (apply_mods(query), 1) : task_.scale;
    const int64_t visible = task_.is_causal ? least(keys_, query + 1) : keys_;
    read_masks(mask_, task_, query, 0, keys_);
    Floats tops = splat<Floats>(-kInfinity), sums{};
    for (int64_t k = 0; k < keys_; k += kWidth) {
      Floats x = masked(task_, mask_, load<Floats>(scores + k) * scale, k);
      x = lane_numbers<Floats>() < float(visible - k) ? x : -kInfinity;
      store(scores + k, x), tops = larger(tops, x);
    }
    const Floats top = splat<Floats>(fold_lanes(tops, kLarger)), origin = finite_top(top);
    for (int64_t block = 0; block < keys_; block += kKeyBlock * kWidth) {
      Floats partial{};
      for (int64_t k = block; k < least(block + kKeyBlock * kWidth, keys_); k += kWidth) {
        const Floats weights = power_of_two((load<Floats>(scores + k) - origin) * float(vmath::kLog2E));
        store(scores + k, weights), partial += weights;
      }
      sums += partial;
    }
    float sum = fold_lanes(sums, kAdd);
    if (task_.is_part) {
      float* const end = task_.out.from(query + 1, 0).floats();
      end[-2] = top[0], end[-1] = sum;
      return;
    }
    if (task_.zeroes_hidden_rows && sum == 0) sum = 1;
    for (int64_t k = 0; k < keys_; k += kWidth) store(scores + k, load<Floats>(scores + k) * (1 / sum));
    if (task_.log_sums.data) *task_.log_sums.from(query, 0).floats() = log_sum(task_, top, 1, splat<Floats>(sum))[0];
  }

  const AttentionTask& task_;
  int64_t first_ = 0, keys_;  // those that are read
  float* scratch_;
  Rows scores_, mask_;
};

}  // namespace

int64_t DVM_ISA::attention_gemv(const AttentionTask& task, float* memory) {
  Allocator scratch{memory};
  FewQueries few(task, scratch);
  if (memory) few.run();
  return scratch.used;
}

int64_t DVM_ISA::filled_keys(const AttentionTask& task) {
  if (!task.bias.data && !task.keep.data) return task.keys;
  int64_t filled = 0;
  for (int64_t query = 0; query < (task.bias.row_stride || task.keep.row_stride ? task.queries : 1); ++query) {
    const int64_t seen = seen_by(task, query);
    filled = most(filled, seen ? seen : task.keys);
  }
  return filled;
}

void DVM_ISA::merge_attention(const AttentionTask& task, float* first, int64_t parts) {
  const int64_t size = task.value_size, pitch = part_pitch(size);
  for (int64_t query = 0; query < task.queries; ++query) {
    const Rows part{first + query * pitch, task.queries * pitch};
    float top = -kInfinity, sum = 0;
    for (int64_t p = 0; p < parts; ++p) top = kLarger(top, part[p][pitch - 2]);
    const Floats origin = finite_top(splat<Floats>(top));
    for (int64_t p = 0; p < parts; ++p) {
      const Floats factor = power_of_two((part[p][pitch - 2] - origin) * float(vmath::kLog2E));
      sum += part[p][pitch - 1] * factor[0];
      for (int64_t d = 0; d < size; d += kWidth)
        store(part[0] + d, mad(load<Floats>(part[p] + d), factor, p ? load<Floats>(part[0] + d) : Floats{}));
    }
    if (task.zeroes_hidden_rows && sum == 0) sum = 1;
    for (int64_t d = 0; d < size; d += kWidth) store(part[0] + d, load<Floats>(part[0] + d) * (1 / sum));
    write(task.out.from(query, 0), part, 1, size);
    if (task.log_sums.data)
      *task.log_sums.from(query, 0).floats() = log_sum(task, splat<Floats>(top), 1, splat<Floats>(sum))[0];
  }
}

}  // namespace dvm
