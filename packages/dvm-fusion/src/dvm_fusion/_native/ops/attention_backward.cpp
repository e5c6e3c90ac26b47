#include "ops/ops.h"

namespace dvm {
namespace {

// Working out the weights twice makes seven matmuls of five, and each task packs its operands anew.
constexpr double kCostOfSplitting = 1.6;

// A task is a head of keys with all its heads of queries, so no two threads add to one sum. Where those are too few,
// a task takes the gradients of one block of keys, or of one block of queries. Each sum keeps its order, and its bits.
class AttentionBackward final : public Contraction {
 public:
  explicit AttentionBackward(const Request& request) : request_(request) {
    request.expect(7, 3);
    const std::vector<Tensor>&operands = request.operands, &results = request.results;
    const Tensor &q = operands[0], &k = operands[1], &v = operands[2];
    const int64_t batch = q.size(4), heads = q.size(3), queries = q.size(2), keys = k.size(2);
    key_heads_ = k.size(3);
    for (const Tensor* needed : {&k, &v, &operands[4], &operands[5], &operands[6]})
      if (!needed->is_given) refuse_request("the backward of attention lacks a tensor");
    if (!key_heads_ || !heads || heads % key_heads_) refuse_request("the heads of attention do not fall into groups");
    const auto expect = [&](const Tensor& a, const Tensor& b, int64_t count, int64_t rows, int64_t columns) {
      for (const Tensor* each : {&a, &b}) each->expect({batch, count, rows, columns}, false, "attention");
    };
    expect(q, results[0], heads, queries, q.size(1)), expect(k, results[1], key_heads_, keys, q.size(1));
    expect(v, results[2], key_heads_, keys, v.size(1)), expect(operands[4], operands[6], heads, queries, v.size(1));
    operands[3].expect({batch, heads, queries, keys}, true, "attention");
    operands[5].expect({batch, heads, queries}, false, "attention");
    group_ = heads / key_heads_, heads_.resize(batch * heads);
    scale_ = attention_scale(request), is_causal_ = request.settings["is_causal"].flag();
    const double cost = 2.5 * batch * heads * std::max<int64_t>(queries, 8) * keys * (q.size(1) + v.size(1) + 16);
    threads_ = request.threads_for(cost);
    const int64_t groups = batch * key_heads_;
    is_split_ = std::min(queries, keys) * group_ > kKeyBlock &&
                kCostOfSplitting * groups / threads_ < ceil_div(groups, threads_);
  }

  void run() override {
    if (heads_.empty()) return;
    const int64_t heads = group_ * key_heads_;
    for (size_t number = 0; number < heads_.size(); ++number) heads_[number] = task_at(number / heads, number % heads);
    if (is_split_) return run_split();
    const auto attend = request_.set.op_kernels->attention_backward;
    run_tasks(request_.execution, threads_, heads_.size() / group_, attend(heads_.data(), group_, nullptr),
              [&](Shares::Queue& queue, float* scratch) {
                for (int64_t number; queue.take(number);) attend(&heads_[number * group_], group_, scratch);
              });
  }

 private:
  void run_split() const {
    const auto attend = request_.set.op_kernels->attention_backward;
    const AttentionBackwardTask& whole = heads_[0];
    const int64_t key_blocks = whole.grad_k.data || whole.grad_v.data ? ceil_div(whole.keys, kKeyBlock) : 0;
    const int64_t query_blocks = whole.grad_q.data ? ceil_div(whole.queries, kKeyBlock) : 0;
    // The kinds alternate, since under a causal mask the one gets shorter from block to block, and the other longer.
    const int64_t per_block = 1 + group_, blocks = std::max(key_blocks, query_blocks);
    AttentionBackwardTask largest = whole;
    largest.keys = kKeyBlock;
    const auto work = [&](Shares::Queue& queue, float* scratch) {
      std::vector<AttentionBackwardTask> parts;
      for (int64_t number; queue.take(number);) {
        const AttentionBackwardTask* const group = &heads_[number / per_block / blocks * group_];
        const int64_t block = number / per_block % blocks, first = block * kKeyBlock, kind = number % per_block;
        if (block >= (kind ? query_blocks : key_blocks)) continue;
        kind ? parts.assign(1, group[kind - 1]) : parts.assign(group, group + group_);
        for (AttentionBackwardTask& part : parts) {
          if (kind) {
            part.first_query = first, part.queries = std::min(part.queries, first + kKeyBlock);
            part.grad_k.data = part.grad_v.data = nullptr;
          } else {
            part.first_key = first, part.keys = std::min(part.keys, first + kKeyBlock);
            part.first_query = is_causal_ ? first : 0, part.grad_q.data = nullptr;
          }
        }
        attend(parts.data(), parts.size(), scratch);
      }
    };
    run_tasks(request_.execution, threads_, heads_.size() / group_ * blocks * per_block, attend(&largest, 1, nullptr),
              work);
  }

  AttentionBackwardTask task_at(int64_t n, int64_t head) const {
    const std::vector<Tensor>&operands = request_.operands, &results = request_.results;
    const auto at = [&](const Tensor& tensor, int64_t own) {
      return tensor.matrix().moved(n * tensor.stride(4) + own * tensor.stride(3));
    };
    const Tensor& log_sums = operands[5];
    const int64_t shared = head / group_;
    return {at(operands[0], head),
            at(operands[1], shared),
            at(operands[2], shared),
            at(operands[3], head),
            at(operands[4], head),
            log_sums.matrix().transposed().moved(n * log_sums.stride(3) + head * log_sums.stride(2)),
            at(operands[6], head),
            at(results[0], head),
            at(results[1], shared),
            at(results[2], shared),
            operands[0].size(2),
            operands[1].size(2),
            operands[0].size(1),
            operands[2].size(1),
            scale_,
            is_causal_};
  }

  const Request& request_;
  std::vector<AttentionBackwardTask> heads_;
  int64_t key_heads_, group_, threads_;
  float scale_;
  bool is_causal_, is_split_;
};

}  // namespace

std::unique_ptr<Contraction> prepare_attention_backward(const Request& request) {
  return std::make_unique<AttentionBackward>(request);
}

}  // namespace dvm
