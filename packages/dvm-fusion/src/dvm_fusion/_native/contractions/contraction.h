// Matmul, convolution, pooling and attention as whole steps, shared out among the threads.
// _ir/contractions.py defines their operands and what they compute. Nothing here touches Python.
#pragma once

#include <memory>

#include "contractions/fused.h"
#include "vm/shares.h"

namespace dvm {

struct Tensor : Operand {
  DType dtype;
  bool is_given = false;

  int64_t size(int from_end) const { return from_end <= layout.rank ? layout.sizes[layout.rank - from_end] : 1; }
  // That of a single element is free, and 0 makes it broadcast.
  int64_t stride(int from_end) const { return size(from_end) == 1 ? 0 : layout.strides[layout.rank - from_end]; }
  int64_t bytes() const { return span_of(layout) * dtype_bytes(dtype); }

  // Its last two dimensions.
  Matrix matrix() const { return {is_given ? data : nullptr, dtype, stride(2), stride(1)}; }

  // Throws unless it is absent or has this shape.
  void expect(std::initializer_list<int64_t> shape, bool broadcasts, const char* step) const;
};

struct Request {
  const Microkernels& kernels;
  bool has_pairs;  // the processor multiplies pairs of bfloat16
  Execution execution;
  const std::vector<double>& settings;
  const std::vector<Tensor>&operands, &results;
  Fused *prologue, *epilogue;  // may be null; each is split if the contraction takes it on
  Fused* mods[2] = {};         // flex attention's score_mod and mask_mod; may be null

  // Throws unless the counts are right, and we multiply each dtype. `is_special` excuses an operand.
  void expect(size_t setting_count, size_t operand_count, size_t result_count,
              bool (*is_special)(size_t position, DType) = nullptr) const;
  int64_t whole(size_t setting, int64_t lowest) const;
  bool in_pairs() const {
    const auto is_quantized = [](const Tensor& operand) { return operand.is_given && operand.dtype == DType::kInt8; };
    return has_pairs && operands[0].dtype == DType::kBFloat16 &&
           std::none_of(operands.begin(), operands.end(), is_quantized);
  }
};

class Contraction {
 public:
  virtual ~Contraction() = default;
  virtual void run() = 0;
};

// Each checks its request, and throws for a wrong one. The request must outlive the result.
using Prepare = std::unique_ptr<Contraction> (*)(const Request&);
std::unique_ptr<Contraction> prepare_matmul(const Request&);
std::unique_ptr<Contraction> prepare_convolution(const Request&);
std::unique_ptr<Contraction> prepare_pooling(const Request&);
std::unique_ptr<Contraction> prepare_attention(const Request&);
std::unique_ptr<Contraction> prepare_attention_backward(const Request&);
std::unique_ptr<Contraction> prepare_grouped_matmul(const Request&);
std::unique_ptr<Contraction> prepare_depthwise_backward(const Request&);
Prepare contraction_named(const std::string& name);

bool is_short_matmul(const Request&, int64_t shortest);

[[noreturn]] inline void refuse_request(const std::string& problem) { throw Error{Error::kValueError, problem}; }

// Costs count multiplications of the micro-kernel. Waking a thread for less than this costs more than it saves.
constexpr double kCostPerThread = 2e5;

inline thread_local Scratch microkernel_scratch;

// `work` takes a thread's queue, and so many floats of scratch memory.
template <class Work>
void run_tasks(const Execution& execution, int64_t threads, int64_t tasks, int64_t floats, Work work) {
  share_out(execution, threads, tasks, [&](Shares::Queue& queue) {
    auto* const scratch = reinterpret_cast<float*>(microkernel_scratch.reserve(4.0 * floats));
    if (!scratch) throw std::bad_alloc();
    work(queue, scratch);
    microkernel_scratch.trim();
  });
}

}  // namespace dvm
