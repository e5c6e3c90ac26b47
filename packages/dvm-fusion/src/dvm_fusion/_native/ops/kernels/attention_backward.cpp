// The gradients of attention for one head of keys and values. The weights are made again from the log-sum-exp.
//
// As in attention.cpp, the scores have a row for each key and a lane for each query.
#include "gemm/kernels/microkernel.h"
#include "ops/kernels/softmax.h"
#include "ops/tasks.h"

namespace dvm {
namespace {

constexpr int64_t kQueryBlock = 128, kBlockPanels = kQueryBlock / kNR;

class HeadGradients {
 public:
  HeadGradients(const AttentionBackwardTask* group, Allocator& scratch) : task_(group) {
    const int64_t head = task_->head_size, value_size = task_->value_size;
    grad_keys_ = scratch.take(summed_keys_, padded(head)),
    grad_values_ = scratch.take(summed_keys_, padded(value_size));
    keys_ = scratch.take(kKeyBlock, padded(head)), values_ = scratch.take(kKeyBlock, padded(value_size));
    transposed_keys_ = scratch.take(head, kKeyBlock + 16);
    queries_ = scratch.take(kBlockPanels * head, kNR), grad_queries_ = scratch.take(kBlockPanels * head, kNR);
    grads_ = scratch.take(kBlockPanels * value_size, kNR), results_ = scratch.take(value_size, kNR);
    transposed_queries_ = scratch.take(pieces(head, kNR) * kQueryBlock, kNR);
    transposed_grads_ = scratch.take(pieces(value_size, kNR) * kQueryBlock, kNR);
    log_sums_ = scratch.take(kBlockPanels, kNR), dots_ = scratch.take(kBlockPanels, kNR);
    scores_ = scratch.take(kKeyBlock, kNR), grad_weights_ = scratch.take(kKeyBlock, kNR);
    bias_ = scratch.take(kKeyBlock, kNR);
    weights_ = scratch.take(kKeyBlock, kQueryBlock + 16), grad_scores_ = scratch.take(kKeyBlock, kQueryBlock + 16);
  }

  void run(int64_t heads) {
    const AttentionBackwardTask& first = *task_;
    zero_bytes(grad_keys_.data, 4 * summed_keys_ * grad_keys_.pitch);
    zero_bytes(grad_values_.data, 4 * summed_keys_ * grad_values_.pitch);
    for (; heads--; ++task_) {
      for (query_ = first.first_query; query_ < first.queries; query_ += kQueryBlock) {
        queries_here_ = least(kQueryBlock, first.queries - query_);
        read_queries();
        for (key_ = first.first_key; key_ < visible(query_ + queries_here_); key_ += kKeyBlock) add_block();
        for (int64_t q = 0; q < queries_here_ && first.grad_q.data; q += kNR)
          write(task_->grad_q.from(query_ + q, 0).transposed(), panel_of(grad_queries_, q, first.head_size),
                first.head_size, lanes(q));
      }
    }
    if (first.grad_k.data) write(first.grad_k.from(first.first_key, 0), grad_keys_, summed_keys_, first.head_size);
    if (first.grad_v.data) write(first.grad_v.from(first.first_key, 0), grad_values_, summed_keys_, first.value_size);
  }

 private:
  static Rows panel_of(Rows all, int64_t q, int64_t words) { return all.from(q / kNR * words, 0); }
  int64_t lanes(int64_t q) const { return least(kNR, queries_here_ - q); }
  int64_t visible(int64_t queries) const { return task_->is_causal ? least(task_->keys, queries) : task_->keys; }

  static void read_lanes(Rows to, Matrix from, int64_t count, int64_t words) {
    clear_padding(to, count, words);
    Float32::pack_b(to, from, count, words);
  }

  // Packs a matrix as B of a product whose K runs over the queries.
  void read_transposed(Rows to, Matrix from, int64_t columns) const {
    for (int64_t c = 0; c < columns; c += kNR)
      read_lanes(panel_of(to, c, kQueryBlock), from.from(query_, c).transposed(), least(kNR, columns - c),
                 queries_here_);
  }

  void read_queries() {
    const AttentionBackwardTask& task = *task_;
    if (task.grad_k.data) read_transposed(transposed_queries_, task.q, task.head_size);
    if (task.grad_v.data) read_transposed(transposed_grads_, task.grad, task.value_size);
    zero_bytes(grad_queries_.data, 4 * pieces(queries_here_, kNR) * task.head_size * kNR);
    for (int64_t q = 0; q < queries_here_; q += kNR) {
      const Rows grads = panel_of(grads_, q, task.value_size);
      read_lanes(panel_of(queries_, q, task.head_size), task.q.from(query_ + q, 0), lanes(q), task.head_size);
      read_lanes(grads, task.grad.from(query_ + q, 0), lanes(q), task.value_size);
      read_lanes(results_, task.out.from(query_ + q, 0), lanes(q), task.value_size);
      read_lanes(panel_of(log_sums_, q, 1), task.log_sums.from(query_ + q, 0), lanes(q), 1);
      for (int64_t c = 0; c < lanes(q); c += kWidth) {
        Floats dot{};
        for (int64_t d = 0; d < task.value_size; ++d)
          dot = mad(load<Floats>(results_[d] + c), load<Floats>(grads[d] + c), dot);
        store(dots_.data + q + c, dot);
      }
    }
  }

  // Computes one panel's weights and score gradients. The latter also overwrite `grad_weights_`.
  template <bool IsMasked>
  void weigh(int64_t q, int64_t count) {
    const float scale = task_->scale;
    const bool has_bias = task_->bias.data, is_causal = task_->is_causal;
    const Rows scores = scores_, grad_weights = grad_weights_, bias = bias_;
    const Rows weights = weights_.from(0, q), grad_scores = grad_scores_.from(0, q);
    for (int64_t c = 0, end = lanes(q); c < end; c += kWidth) {
      const Floats log_sum = load<Floats>(log_sums_.data + q + c), dot = load<Floats>(dots_.data + q + c);
      const int64_t lead = key_ - query_ - q - c;
      for (int64_t k = 0; k < count; ++k) {
        Floats score = load<Floats>(scores[k] + c) * scale;
        if (IsMasked && has_bias) score += load<Floats>(bias[k] + c);
        if (IsMasked && is_causal) score = lane_numbers<Floats>() < float(lead + k) ? -kInfinity : score;
        const Floats weight = power_of_two(smaller((score - log_sum) * float(vmath::kLog2E), Floats{}));
        const Floats grad_score = weight * (load<Floats>(grad_weights[k] + c) - dot) * scale;
        store(weights[k] + c, weight), store(grad_scores[k] + c, grad_score), store(grad_weights[k] + c, grad_score);
      }
    }
  }

  void multiply(Rows a, PackedB b, Rows addend, Rows out, int64_t rows, int64_t columns, int64_t words) {
    macrokernel<Float32>({a}, b, addend, out, rows, padded(columns), words, prefetchers_);
  }

  void add_block() {
    const AttentionBackwardTask& task = *task_;
    const int64_t keys = least(kKeyBlock, visible(query_ + queries_here_) - key_);
    read(keys_, task.k.from(key_, 0), keys, task.head_size), read(values_, task.v.from(key_, 0), keys, task.value_size);
    if (task.grad_q.data) read(transposed_keys_, matrix_of(keys_).transposed(), task.head_size, keys);
    for (int64_t q = 0; q < queries_here_; q += kNR) {
      const int64_t count = least(keys, visible(query_ + q + lanes(q)) - key_);
      const Rows grad_queries = panel_of(grad_queries_, q, task.head_size);
      multiply(keys_, {panel_of(queries_, q, task.head_size), 0}, {}, scores_, count, lanes(q), task.head_size);
      multiply(values_, {panel_of(grads_, q, task.value_size), 0}, {}, grad_weights_, count, lanes(q), task.value_size);
      if (task.bias.data) read_lanes(bias_, task.bias.from(query_ + q, key_), lanes(q), count);
      task.bias.data || (task.is_causal && key_ == query_) ? weigh<true>(q, count) : weigh<false>(q, count);
      if (task.grad_q.data)
        multiply(transposed_keys_, {grad_weights_, 0}, grad_queries, grad_queries, task.head_size, lanes(q), count);
    }
    // On the diagonal of a causal mask, each panel of keys is seen from its own queries on.
    const int64_t step = task.is_causal && key_ == query_ ? kNR : kKeyBlock;
    for (int64_t k = 0; k < keys; k += step) {
      const auto add = [&](Rows sums, Rows factors, Rows transposed, int64_t columns) {
        sums = sums.from(key_ - task.first_key + k, 0);
        multiply(factors.from(k, k), {transposed.from(k, 0), kQueryBlock * kNR}, sums, sums, least(step, keys - k),
                 columns, queries_here_ - k);
      };
      if (task.grad_v.data) add(grad_values_, weights_, transposed_grads_, task.value_size);
      if (task.grad_k.data) add(grad_keys_, grad_scores_, transposed_queries_, task.head_size);
    }
  }
  static_assert(kQueryBlock == kKeyBlock, "a causal mask must cut only the blocks on the diagonal");

  const AttentionBackwardTask* task_;
  const int64_t summed_keys_ = task_->grad_k.data || task_->grad_v.data ? task_->keys - task_->first_key : 0;
  Rows grad_keys_, grad_values_;                           // the sums for the task's keys
  Rows keys_, values_, transposed_keys_;                   // of the block, packed as A
  Rows queries_, grads_, grad_queries_, log_sums_, dots_;  // of the block, by panel
  Rows transposed_queries_, transposed_grads_;
  Rows results_, scores_, grad_weights_, bias_;  // of one panel
  Rows weights_, grad_scores_;                   // of the block, packed as A
  int64_t query_ = 0, queries_here_ = 0, key_ = 0;
  Prefetchers prefetchers_;
};

}  // namespace

int64_t DVM_ISA::attention_backward(const AttentionBackwardTask* group, int64_t heads, float* memory) {
  Allocator scratch{memory};
  HeadGradients gradients(group, scratch);
  if (memory) gradients.run(heads);
  return scratch.used;
}

}  // namespace dvm
