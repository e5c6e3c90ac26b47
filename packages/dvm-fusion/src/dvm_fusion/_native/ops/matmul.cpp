// One or more matmuls with the same left operand.
#include "gemm/gemm.h"
#include "ops/ops.h"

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
    request.expect(1 + 2 * count, count, [](size_t at, DType dtype) { return at % 2 && dtype == DType::kInt8; });
    const Tensor& a = request.operands[0];
    const int64_t batch = request.results[0].size(3), m = a.size(2), k = a.size(1);
    const bool is_packed = !request.settings["packing"].is_none();
    a.expect({batch, m, k}, false, "a matmul"), request.expect_packable(a.dtype);
    GemmProblem problem{&request.microkernel, batch, 1, m, k, {GemmOperand::kStrided, a.matrix()}, {a.stride(3)}};
    problem.alpha = request.settings["alpha"].real(), problem.beta = request.settings["beta"].real();
    problem.orientation = is_packed ? GemmProblem::kAsGiven : GemmProblem::kEither;
    problem.prologue = request.prologue, problem.epilogue = request.epilogue;
    for (size_t p = 0; p < count; ++p) {
      const Tensor &b = request.operands[1 + 2 * p], &bias = request.operands[2 + 2 * p], &out = request.results[p];
      const int64_t n = out.size(1);
      if (!b.is_given || !out.is_given || (b.dtype != a.dtype && b.dtype != DType::kInt8))
        refuse_request("the operands of a matmul differ in dtype");
      out.expect({batch, m, n}, false, "a matmul"), bias.expect({batch, m, n}, true, "a matmul");
      request.expect_packable(b.dtype);
      if (!is_packed) b.expect({batch, k, n}, false, "a matmul");
      const GemmOperand right =
          is_packed ? packed_operand(request, b, n, k) : GemmOperand{GemmOperand::kStrided, b.matrix().transposed()};
      problem.products.push_back(
          {right, bias.matrix(), out.matrix(), n, {b.stride(3)}, {bias.stride(3)}, {out.stride(3)}, dense_of(out)});
    }
    gemm_ = prepare_gemm(request, std::move(problem));
  }

  void run() override {
    const std::vector<Tensor>&operands = request_.operands, &results = request_.results;
    data_.assign(1, operands[0].data);
    for (size_t p = 0; p < results.size(); ++p)
      data_.insert(data_.end(), {operands[1 + 2 * p].data, operands[2 + 2 * p].data, results[p].data});
    gemm_->run(data_);
  }

 private:
  const Request& request_;
  std::unique_ptr<Gemm> gemm_;
  std::vector<void*> data_;
};

}  // namespace

std::unique_ptr<Contraction> prepare_matmul(const Request& request) { return std::make_unique<Matmul>(request); }

}  // namespace dvm
