// A matmul for each group of rows, or of K, as the experts of a mixture need. The groups' ends are data, so each
// group's GEMM is prepared when the step runs.
#include "gemm/gemm.h"
#include "ops/ops.h"

namespace dvm {
namespace {

class GroupedMatmul final : public Contraction {
 public:
  explicit GroupedMatmul(const Request& request) : request_(request) {
    request.expect(3, 1, [](size_t at, DType) { return at == 2; });
    const Tensor &a = request.operands[0], &b = request.operands[1], &ends = request.operands[2];
    if (!b.is_given || b.dtype != a.dtype || !ends.is_given ||
        (ends.dtype != DType::kInt32 && ends.dtype != DType::kInt64))
      refuse_request("a grouped matmul takes two matrices of one dtype, and integers");
    request.expect_packable(a.dtype);
    groups_ = ends.size(1), m_ = a.size(2), k_ = a.size(1), n_ = b.size(1), cuts_rows_ = b.rank == 3;
    a.expect({m_, k_}, false, "a grouped matmul"), ends.expect({groups_}, false, "a grouped matmul");
    b.expect({cuts_rows_ ? groups_ : 1, k_, n_}, false, "a grouped matmul");
    request.results[0].expect({cuts_rows_ ? 1 : groups_, m_, n_}, false, "a grouped matmul");
  }

  void run() override {
    const Tensor &b = request_.operands[1], &out = request_.results[0];
    const Matrix a = request_.operands[0].matrix();
    int64_t start = 0;
    for (int64_t group = 0, end; group < groups_; ++group, start = end) {
      end = end_of(group, start);
      if (cuts_rows_) {
        multiply(a.from(start, 0), b.matrix().moved(group * b.stride(3)), out.matrix().from(start, 0), end - start, k_);
      } else {
        multiply(a.from(0, start), b.matrix().from(start, 0), out.matrix().moved(group * out.stride(3)), m_,
                 end - start);
      }
    }
    // With K = 0, the rows of no group become zeros.
    if (cuts_rows_) multiply(a, b.matrix(), out.matrix().from(start, 0), m_ - start, 0);
  }

 private:
  int64_t end_of(int64_t group, int64_t start) const {
    const Tensor& ends = request_.operands[2];
    const int64_t at = group * ends.stride(1), length = cuts_rows_ ? m_ : k_;
    const int64_t end =
        ends.dtype == DType::kInt32 ? static_cast<int32_t*>(ends.data)[at] : static_cast<int64_t*>(ends.data)[at];
    if (end < start || end > length)
      refuse_request("group " + std::to_string(group) + " ends at " + std::to_string(end) + ", which is not from " +
                     std::to_string(start) + " to " + std::to_string(length));
    return end;
  }

  void multiply(Matrix a, Matrix b, Matrix out, int64_t m, int64_t k) const {
    if (!m) return;
    GemmProblem problem{&request_.microkernel, 1, 1, m, k, {GemmOperand::kStrided, a}};
    problem.products = {{{GemmOperand::kStrided, b.transposed()}, {}, out, n_}};
    prepare_gemm(request_, std::move(problem))->run({a.data, b.data, nullptr, out.data});
  }

  const Request& request_;
  int64_t groups_, m_, n_, k_;
  bool cuts_rows_;
};

}  // namespace

std::unique_ptr<Contraction> prepare_grouped_matmul(const Request& request) {
  return std::make_unique<GroupedMatmul>(request);
}

}  // namespace dvm
