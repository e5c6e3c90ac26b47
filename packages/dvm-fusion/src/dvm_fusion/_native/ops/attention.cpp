#include "ops/flex.h"

namespace dvm {
namespace {

constexpr int64_t kTaskFloats = 64 << 10;  // of a task's queries and results, which stay in L2
constexpr int64_t kTasksPerThread = 4;
constexpr int64_t kEnoughTasks = 64;  // for a few queries, whose keys are split until there are so many

class Attention final : public Contraction {
 public:
  explicit Attention(const Request& request) : request_(request) {
    request.expect(is_flex_ ? 9 : 5, 2,
                   [](size_t at, DType dtype) { return at > 4 || (at == 4 && dtype == DType::kBool); });
    const Tensor &q = request.operands[0], &k = request.operands[1], &v = request.operands[2];
    const Tensor &out = request.results[0], &log_sums = request.results[1];
    const int64_t batch = q.size(4), queries = q.size(2), keys = k.size(2), head_size = q.size(1),
                  value_size = v.size(1);
    heads_ = q.size(3);
    if (!k.is_given || !v.is_given || !out.is_given || k.dtype != q.dtype || v.dtype != q.dtype ||
        (log_sums.is_given && log_sums.dtype != DType::kFloat32))
      refuse_request("the operands of attention differ in dtype");
    if (heads_ && (!k.size(3) || heads_ % k.size(3) || !v.size(3) || heads_ % v.size(3)))
      refuse_request("the heads of attention do not fall into groups");
    q.expect({batch, heads_, queries, head_size}, false, "attention");
    const int64_t key_batch = is_flex_ && k.size(4) == 1 ? 1 : batch;
    k.expect({key_batch, k.size(3), keys, head_size}, false, "attention");
    v.expect({key_batch, v.size(3), keys, value_size}, false, "attention");
    for (const int mask : {3, 4}) request.operands[mask].expect({batch, heads_, queries, keys}, true, "attention");
    out.expect({batch, heads_, queries, value_size}, false, "attention");
    log_sums.expect({batch, heads_, queries}, false, "attention");
    if (is_flex_) Flex::check(request);
    for (Fused* mod : request.mods)
      if (mod) mod->split_by_threads();
    request.expect_packable(q.dtype);
    whole_.microkernel = &request.microkernel;
    whole_.queries = queries, whole_.keys = keys, whole_.head_size = head_size, whole_.value_size = value_size;
    whole_.scale = attention_scale(request), whole_.fill = request.settings["fill"].real();
    whole_.is_causal = request.settings["is_causal"].flag();
    whole_.zeroes_hidden_rows = request.settings["zeroes_hidden_rows"].flag() || !keys;

    // For one token, the heads of a group are taken as queries of one head, whose cache is then read once.
    const bool joins =
        queries == 1 && !whole_.is_causal && heads_ && (!is_flex_ || (k.stride(1) == 1 && v.stride(1) == 1));
    for (int64_t count = 2; count <= kGemvColumns && joins; ++count)
      if (heads_ / k.size(3) % count == 0 && heads_ / v.size(3) % count == 0) whole_.queries = joined_ = count;
    const int64_t matrices = batch * heads_ / joined_;
    if (!matrices || !queries) return;
    const double cost = double(matrices) * std::max<int64_t>(queries, 8) * keys * (head_size + value_size + 16);
    threads_ = request.threads_for(cost);
    // Each task packs all keys and values again.
    const int64_t most = std::max(kTaskFloats / std::max<int64_t>(head_size + value_size, 1), kMostNR);
    const int64_t wanted = threads_ > 1 ? std::min(ceil_div(kTasksPerThread * threads_, matrices), threads_) : 1;
    height_ = round_up(ceil_div(queries, std::max(ceil_div(queries, most), wanted)), kMostNR);
    parts_ = ceil_div(queries, height_), tasks_ = matrices * parts_;
    if (task_at(0).has_few_queries() && !is_flex_ && !whole_.is_causal) key_parts_ = key_parts_of(keys);
  }

  void run() override {
    if (!tasks_) return;
    if (key_parts_ > 1) return run_with_split_keys();
    const auto attend = request_.set.op_kernels->attention;
    AttentionTask tallest = task_at(0);
    tallest.first_query = 0, tallest.queries = std::min(height_, whole_.queries);
    run_tasks(request_.execution, threads_, tasks_, attend(tallest, nullptr, nullptr),
              [&](Shares::Queue& queue, float* scratch) {
                std::optional<Flex> flex;
                if (is_flex_) flex.emplace(request_, joined_);
                for (int64_t number; queue.take(number);) {
                  AttentionTask task = task_at(number);
                  if (flex) flex->begin(task), task.mods = &*flex;
                  const AttentionTask next = task_at(number + queue.has_more_after(number));
                  attend(task, queue.has_more_after(number) ? &next : nullptr, scratch);
                }
              });
  }

 private:
  // It does not depend on the threads, and so neither do the result's bits.
  int64_t key_parts_of(int64_t keys) const {
    int64_t parts = 1;
    while (2 * parts * tasks_ <= kEnoughTasks && 2 * parts * kKeyBlock <= keys) parts *= 2;
    return parts;
  }

  // A few heads are too few tasks for the threads, so each head's keys are cut into parts. Only the filled part of a
  // cache is cut.
  void run_with_split_keys() {
    const OpKernels& kernels = *request_.set.op_kernels;
    const int64_t pitch = part_pitch(whole_.value_size), floats = whole_.queries * pitch;
    std::vector<AttentionTask> heads, parts;
    std::vector<int64_t> counts;
    partial_results_.resize(tasks_ * key_parts_ * floats);
    for (int64_t number = 0, filled = 0; number < tasks_; ++number) {
      const AttentionTask head = task_at(number);
      if (!number || head.bias.data != heads.back().bias.data || head.keep.data != heads.back().keep.data)
        filled = kernels.filled_keys(head);
      heads.push_back(head), counts.push_back(key_parts_of(filled));
      for (int64_t p = 0, count = counts.back(); p < count; ++p) {
        const int64_t first = filled * p / count;
        AttentionTask& part = parts.emplace_back(head);
        part.k = head.k.from(first, 0), part.v = head.v.from(first, 0), part.keys = filled * (p + 1) / count - first;
        part.bias = head.bias.from(0, first), part.keep = head.keep.from(0, first), part.is_part = true;
        part.out = {&partial_results_[(number * key_parts_ + p) * floats], DType::kFloat32, pitch, 1};
      }
    }
    run_tasks(request_.execution, threads_, parts.size(), kernels.attention(heads[0], nullptr, nullptr),
              [&](Shares::Queue& queue, float* scratch) {
                for (int64_t number; queue.take(number);) kernels.attention(parts[number], nullptr, scratch);
              });
    for (int64_t number = 0; number < tasks_; ++number)
      kernels.merge_attention(heads[number], &partial_results_[number * key_parts_ * floats], counts[number]);
  }

  // A head's last queries come first, because under a causal mask they take longest. Where threads share a head, long
  // and short tasks alternate instead, which evens out their shares.
  int64_t part_at(int64_t turn) const {
    if (tasks_ >= parts_ * threads_) return parts_ - 1 - turn;
    return turn % 2 ? turn / 2 : parts_ - 1 - turn / 2;
  }

  AttentionTask task_at(int64_t number) const {
    const int64_t n = number / parts_ * joined_ / heads_, head = number / parts_ * joined_ % heads_;
    const auto of_head = [&](const Tensor& tensor) {
      return tensor.matrix().moved(n * tensor.stride(4) + head * tensor.size(3) / heads_ * tensor.stride(3));
    };
    AttentionTask task = whole_;
    const std::vector<Tensor>& operands = request_.operands;
    task.q = of_head(operands[0]), task.k = of_head(operands[1]), task.v = of_head(operands[2]);
    task.bias = of_head(operands[3]), task.keep = of_head(operands[4]), task.out = of_head(request_.results[0]);
    const Tensor& log_sums = request_.results[1];
    task.log_sums = log_sums.matrix().transposed().moved(n * log_sums.stride(3) + head * log_sums.stride(2));
    if (joined_ > 1) {
      task.q.row_stride = operands[0].stride(3), task.bias.row_stride = operands[3].stride(3),
      task.keep.row_stride = operands[4].stride(3);
      task.out.row_stride = request_.results[0].stride(3), task.log_sums.row_stride = log_sums.stride(2);
    }
    task.batch_number = n, task.head_number = head;
    task.first_query = part_at(number % parts_) * height_;
    task.queries = std::min(height_, task.queries - task.first_query);
    return task;
  }

  const Request& request_;
  const bool is_flex_ = !request_.settings["blocks"].list().empty();
  AttentionTask whole_{};
  int64_t heads_, joined_ = 1, threads_ = 1, height_ = 0, parts_ = 0, tasks_ = 0, key_parts_ = 1;
  std::vector<float> partial_results_;
};

}  // namespace

std::unique_ptr<Contraction> prepare_attention(const Request& request) { return std::make_unique<Attention>(request); }

}  // namespace dvm
