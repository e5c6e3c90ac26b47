// One or more matmuls with the same left operand.
#include <deque>

#include "ops/ops.h"
#include "ops/quantized.h"

namespace dvm {
namespace {

std::optional<Dense> dense_of(const Tensor& out) {
  const int64_t batch = out.size(3), rows = out.size(2), columns = out.size(1);
  const auto has = [&](int from_end, int64_t stride) {
    return out.size(from_end) == 1 || out.stride(from_end) == stride;
  };
  if (!has(1, 1) || !has(2, columns) || !has(3, rows * columns)) return std::nullopt;
  return Dense{dtype_bytes(out.dtype), batch * rows, columns, false};
}

class Matmul final : public Contraction {
 public:
  explicit Matmul(const Request& request) : request_(request) {
    const size_t count = std::max<size_t>(request.results.size(), 1);
    const bool is_packed = !request.settings["packing"].is_none();
    const bool is_quantized = !request.settings["quantization"].is_none();
    per_product_ = is_quantized ? QuantizedWeights::kOperands : 2;
    // `QuantizedWeights` checks the dtypes of the codes and of their factors.
    request.expect(
        1 + per_product_ * count, count,
        is_quantized ? +[](size_t at, DType) { return at && at % QuantizedWeights::kOperands != 2; }
                     : +[](size_t at, DType dtype) { return at % 2 && dtype == DType::kInt8; });
    const Tensor& a = request.operands[0];
    const int64_t batch = request.results[0].size(3), m = a.size(2), k = a.size(1);
    a.expect({batch, m, k}, false, "a matmul"), request.expect_packable(a.dtype);
    GemmProblem problem{&request.microkernel, batch, 1, m, k, {GemmOperand::kStrided, a.matrix()}, {a.stride(3)}};
    problem.alpha = request.settings["alpha"].real(), problem.beta = request.settings["beta"].real();
    problem.orientation = is_packed ? GemmProblem::kAsGiven : GemmProblem::kEither;
    problem.prologue = request.prologue, problem.epilogue = request.epilogue;
    for (size_t p = 0; p < count; ++p) {
      const Tensor* const own = &request.operands[1 + per_product_ * p];
      const Tensor &b = own[0], &bias = own[1], &out = request.results[p];
      const int64_t n = out.size(1);
      if (!b.is_given || !out.is_given || (b.dtype != a.dtype && b.dtype != DType::kInt8 && !is_quantized))
        refuse_request("the operands of a matmul differ in dtype");
      out.expect({batch, m, n}, false, "a matmul"), bias.expect({batch, m, n}, true, "a matmul");
      request.expect_packable(b.dtype);
      GemmOperand right{GemmOperand::kStrided, b.matrix().transposed()};
      if (is_quantized) {
        right = weights_.emplace_back(request, own, n, k).operand();
      } else if (is_packed) {
        right = packed_operand(request, b, n, k);
      } else {
        b.expect({batch, k, n}, false, "a matmul");
      }
      problem.products.push_back(
          {right, bias.matrix(), out.matrix(), n, {b.stride(3)}, {bias.stride(3)}, {out.stride(3)}, dense_of(out)});
    }
    if (request.is_integer()) zero_points_.emplace(request, problem);
    gemm_ = prepare_gemm(request, std::move(problem));
  }

  void run() override {
    const std::vector<Tensor>&operands = request_.operands, &results = request_.results;
    for (QuantizedWeights& weights : weights_) weights.bind();
    if (zero_points_) zero_points_->bind();
    data_.assign(1, operands[0].data);
    for (size_t p = 0, at = 1; p < results.size(); ++p, at += per_product_)
      data_.insert(data_.end(), {operands[at].data, zero_points_ ? nullptr : operands[at + 1].data, results[p].data});
    gemm_->run(data_);
  }

 private:
  const Request& request_;
  size_t per_product_;  // of the operands
  std::deque<QuantizedWeights> weights_;
  std::optional<IntegerZeroPoints> zero_points_;
  std::unique_ptr<Gemm> gemm_;
  std::vector<void*> data_;
};

}  // namespace

std::unique_ptr<Contraction> prepare_matmul(const Request& request) { return std::make_unique<Matmul>(request); }

}  // namespace dvm
