// The gradients of attention for one head of keys and values. The weights are made again from the log-sum-exp.
//
// As in heads.cpp, the scores have a row for each key and a lane for each query.
#include "microkernels/microkernel.h"
#include "microkernels/weights.h"

namespace dvm {
namespace {

constexpr int64_t kQueryBlock = 128, kBlockPanels = kQueryBlock / kPanel;

class HeadGradients {
 public:
  HeadGradients(const GradientTask* group, Allocator& scratch) : task_(group) {
    const int64_t head = task_->head, value_head = task_->value_head;
    of_keys_ = scratch.take(task_->keys, padded(head)), of_values_ = scratch.take(task_->keys, padded(value_head));
    keys_ = scratch.take(kKeyBlock, padded(head)), values_ = scratch.take(kKeyBlock, padded(value_head));
    turned_keys_ = scratch.take(head, kKeyBlock + 16);
    queries_ = scratch.take(kBlockPanels * head, kPanel), of_queries_ = scratch.take(kBlockPanels * head, kPanel);
    grads_ = scratch.take(kBlockPanels * value_head, kPanel), results_ = scratch.take(value_head, kPanel);
    turned_queries_ = scratch.take(pieces(head, kPanel) * kQueryBlock, kPanel);
    turned_grads_ = scratch.take(pieces(value_head, kPanel) * kQueryBlock, kPanel);
    log_sums_ = scratch.take(kBlockPanels, kPanel), dots_ = scratch.take(kBlockPanels, kPanel);
    scores_ = scratch.take(kKeyBlock, kPanel), slopes_ = scratch.take(kKeyBlock, kPanel);
    bias_ = scratch.take(kKeyBlock, kPanel);
    weights_ = scratch.take(kKeyBlock, kQueryBlock + 16), of_scores_ = scratch.take(kKeyBlock, kQueryBlock + 16);
  }

  void run(int64_t heads) {
    const GradientTask& first = *task_;
    for (const Rows& sums : {of_keys_, of_values_}) zero_bytes(sums.data, 4 * first.keys * sums.pitch);
    for (; heads--; ++task_) {
      for (query_ = 0; query_ < first.queries; query_ += kQueryBlock) {
        queries_here_ = least(kQueryBlock, first.queries - query_);
        read_queries();
        for (key_ = 0; key_ < visible(query_ + queries_here_); key_ += kKeyBlock) add_block();
        for (int64_t q = 0; q < queries_here_ && first.of_q.data; q += kPanel)
          write(task_->of_q.from(query_ + q, 0).transposed(), panel_of(of_queries_, q, first.head), first.head,
                lanes(q));
      }
    }
    if (first.of_k.data) write(first.of_k, of_keys_, first.keys, first.head);
    if (first.of_v.data) write(first.of_v, of_values_, first.keys, first.value_head);
  }

 private:
  static Rows panel_of(Rows all, int64_t q, int64_t words) { return all.from(q / kPanel * words, 0); }
  int64_t lanes(int64_t q) const { return least(kPanel, queries_here_ - q); }
  int64_t visible(int64_t queries) const { return task_->is_causal ? least(task_->keys, queries) : task_->keys; }

  static void read_lanes(Rows to, Matrix from, int64_t count, int64_t words) {
    clear_padding(to, count, words);
    Singles::read_panel(to, from, count, words);
  }

  // As panels whose words are the queries.
  void read_turned(Rows to, Matrix from, int64_t columns) const {
    for (int64_t c = 0; c < columns; c += kPanel)
      read_lanes(panel_of(to, c, kQueryBlock), from.from(query_, c).transposed(), least(kPanel, columns - c),
                 queries_here_);
  }

  void read_queries() {
    const GradientTask& task = *task_;
    read_turned(turned_queries_, task.q, task.head), read_turned(turned_grads_, task.grad, task.value_head);
    zero_bytes(of_queries_.data, 4 * pieces(queries_here_, kPanel) * task.head * kPanel);
    for (int64_t q = 0; q < queries_here_; q += kPanel) {
      const Rows grads = panel_of(grads_, q, task.value_head);
      read_lanes(panel_of(queries_, q, task.head), task.q.from(query_ + q, 0), lanes(q), task.head);
      read_lanes(grads, task.grad.from(query_ + q, 0), lanes(q), task.value_head);
      read_lanes(results_, task.out.from(query_ + q, 0), lanes(q), task.value_head);
      read_lanes(panel_of(log_sums_, q, 1), task.log_sums.from(query_ + q, 0), lanes(q), 1);
      for (int64_t c = 0; c < lanes(q); c += kWidth) {
        Floats dot{};
        for (int64_t d = 0; d < task.value_head; ++d)
          dot = mad(load<Floats>(results_[d] + c), load<Floats>(grads[d] + c), dot);
        store(dots_.data + q + c, dot);
      }
    }
  }

  // The weights and the scores' gradients of one panel. The latter also replace the `slopes_` they follow from.
  template <bool IsMasked>
  void weigh(int64_t q, int64_t count) {
    const float scale = task_->scale;
    const bool has_bias = task_->bias.data, is_causal = task_->is_causal;
    const Rows scores = scores_, slopes = slopes_, bias = bias_;
    const Rows weights = weights_.from(0, q), of_scores = of_scores_.from(0, q);
    for (int64_t c = 0, end = lanes(q); c < end; c += kWidth) {
      const Floats log_sum = load<Floats>(log_sums_.data + q + c), dot = load<Floats>(dots_.data + q + c);
      const int64_t lead = key_ - query_ - q - c;
      for (int64_t k = 0; k < count; ++k) {
        Floats score = load<Floats>(scores[k] + c) * scale;
        if (IsMasked && has_bias) score += load<Floats>(bias[k] + c);
        if (IsMasked && is_causal) score = lane_numbers<Floats>() < float(lead + k) ? -kInfinity : score;
        const Floats weight = power_of_two(smaller((score - log_sum) * float(vmath::kLog2E), Floats{}));
        const Floats slope = weight * (load<Floats>(slopes[k] + c) - dot) * scale;
        store(weights[k] + c, weight), store(of_scores[k] + c, slope), store(slopes[k] + c, slope);
      }
    }
  }

  void multiply(Rows a, Panels b, Rows addend, Rows out, int64_t rows, int64_t columns, int64_t words) {
    multiply_panels<Singles>({a}, b, addend, out, rows, padded(columns), words, prefetchers_);
  }

  void add_block() {
    const GradientTask& task = *task_;
    const int64_t keys = least(kKeyBlock, visible(query_ + queries_here_) - key_);
    read(keys_, task.k.from(key_, 0), keys, task.head), read(values_, task.v.from(key_, 0), keys, task.value_head);
    read(turned_keys_, matrix_of(keys_).transposed(), task.head, keys);
    for (int64_t q = 0; q < queries_here_; q += kPanel) {
      const int64_t count = least(keys, visible(query_ + q + lanes(q)) - key_);
      const Rows of_queries = panel_of(of_queries_, q, task.head);
      multiply(keys_, {panel_of(queries_, q, task.head), 0}, {}, scores_, count, lanes(q), task.head);
      multiply(values_, {panel_of(grads_, q, task.value_head), 0}, {}, slopes_, count, lanes(q), task.value_head);
      if (task.bias.data) read_lanes(bias_, task.bias.from(query_ + q, key_), lanes(q), count);
      task.bias.data || (task.is_causal && key_ == query_) ? weigh<true>(q, count) : weigh<false>(q, count);
      if (task.of_q.data) multiply(turned_keys_, {slopes_, 0}, of_queries, of_queries, task.head, lanes(q), count);
    }
    // On the diagonal of a causal mask, each panel of keys is seen from its own queries on.
    const int64_t step = task.is_causal && key_ == query_ ? kPanel : kKeyBlock;
    for (int64_t k = 0; k < keys; k += step) {
      const auto add = [&](Rows sums, Rows factors, Rows turned, int64_t columns) {
        sums = sums.from(key_ + k, 0);
        multiply(factors.from(k, k), {turned.from(k, 0), kQueryBlock * kPanel}, sums, sums, least(step, keys - k),
                 columns, queries_here_ - k);
      };
      if (task.of_v.data) add(of_values_, weights_, turned_grads_, task.value_head);
      if (task.of_k.data) add(of_keys_, of_scores_, turned_queries_, task.head);
    }
  }
  static_assert(kQueryBlock == kKeyBlock, "a causal mask must cut only the blocks on the diagonal");

  const GradientTask* task_;
  Rows of_keys_, of_values_;                             // the sums for all keys
  Rows keys_, values_, turned_keys_;                     // of the block, as strips
  Rows queries_, grads_, of_queries_, log_sums_, dots_;  // of the block, by panel
  Rows turned_queries_, turned_grads_;
  Rows results_, scores_, slopes_, bias_;  // of one panel
  Rows weights_, of_scores_;               // of the block, as strips
  int64_t query_ = 0, queries_here_ = 0, key_ = 0;
  Prefetchers prefetchers_;
};

}  // namespace

int64_t DVM_ISA::attend_backward(const GradientTask* group, int64_t heads, float* memory) {
  Allocator scratch{memory};
  HeadGradients gradients(group, scratch);
  if (memory) gradients.run(heads);
  return scratch.used;
}

}  // namespace dvm
