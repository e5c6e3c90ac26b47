// A GEMM with a small result and a long K has too few tiles for the threads, so K is cut into parts. One batch of GEMMs
// computes each part's sums, and a second adds those up. The parts follow from the shape alone, and so do the bits.
#include "gemm/gemm.h"

namespace dvm {
namespace {

constexpr int64_t kEnoughParts = 64, kLargestSide = 512, kShortestGemvPart = 1 << 14;

bool can_split(const GemmOperand& operand) {
  return operand.form == GemmOperand::kStrided || operand.form == GemmOperand::kWindowValues;
}

// The elements from one part to the next. A task finds its part of an image's windows by their number instead.
int64_t part_stride(const GemmOperand& operand, int64_t k) {
  return operand.form == GemmOperand::kStrided ? k * operand.matrix.column_stride : 0;
}

// A part is several times as long as the result's sides, which makes adding the parts cost next to nothing.
int64_t parts_of(const GemmProblem& problem) {
  const GemmProduct& product = problem.products[0];
  const int64_t side = std::max({problem.m, product.n, kLargestSide / 2});
  const bool is_plain = can_split(problem.a) && can_split(product.b);
  if (problem.microkernel->accumulator != DType::kFloat32) return 1;
  if (!is_plain || problem.products.size() > 1 || problem.inner != 1 || !problem.outer || side > kLargestSide) return 1;
  // A GEMV is bound by memory, and streams long rows faster than short ones.
  const int64_t shortest = std::min(problem.m, product.n) <= kGemvColumns ? kShortestGemvPart : 8 * side;
  int64_t parts = 1;  // a power of two divides evenly among the usual numbers of threads
  while (2 * parts * problem.outer <= kEnoughParts && 2 * parts * shortest <= problem.k) parts *= 2;
  return parts;
}

class SumOfParts final : public Gemm {
 public:
  SumOfParts(const Request& request, const GemmProblem& whole, int64_t parts, std::unique_ptr<Gemm> multiply)
      : floats_(whole.outer * parts * whole.m * whole.products[0].n), multiply_(std::move(multiply)) {
    const GemmProduct& product = whole.products[0];
    const int64_t m = whole.m, n = product.n;
    // Each row of the result is a row of ones times the parts' rows, so scaling, bias and epilogue need no new code.
    const GemmOperand ones{GemmOperand::kStrided, {nullptr, DType::kFloat32, 0, 0}};
    GemmProblem second{microkernels_of(request.set).back(), whole.outer, m, 1, parts, ones};
    second.alpha = whole.alpha, second.beta = whole.beta, second.epilogue = whole.epilogue;
    GemmProduct& total = second.products.emplace_back(product);
    total.b = {GemmOperand::kStrided, {nullptr, DType::kFloat32, 1, m * n}}, total.b_batch = {parts * m * n, n};
    total.bias_batch.inner = product.bias.row_stride, total.out_batch.inner = product.out.row_stride;
    add_ = prepare_tiled_gemm(request, std::move(second));
  }

  void run(const std::vector<void*>& data) override {
    const std::unique_ptr<float[]> sums(new float[floats_]);
    float one = 1;
    multiply_->run({data[0], data[1], nullptr, sums.get()});
    add_->run({&one, sums.get(), data[2], data[3]});
  }

 private:
  int64_t floats_;
  std::unique_ptr<Gemm> multiply_, add_;
};

std::unique_ptr<Gemm> split_k(const Request& request, const GemmProblem& whole, int64_t parts) {
  const GemmProduct& product = whole.products[0];
  const int64_t m = whole.m, n = product.n, k = ceil_div(whole.k, parts * whole.k_unit) * whole.k_unit;
  parts = ceil_div(whole.k, k);
  GemmProblem first{whole.microkernel, whole.outer, parts, m, k, whole.a};
  first.last_k = whole.k - (parts - 1) * k;
  first.a_batch = {whole.a_batch.outer, part_stride(whole.a, k)};
  const BatchStrides b_batch{product.b_batch.outer, part_stride(product.b, k)};
  first.products = {{product.b, {}, {nullptr, DType::kFloat32, n, 1}, n, b_batch, {}, {parts * m * n, m * n}}};
  return adding_parts(request, whole, parts, prepare_tiled_gemm(request, std::move(first)));
}

}  // namespace

std::unique_ptr<Gemm> adding_parts(const Request& request, const GemmProblem& whole, int64_t parts,
                                   std::unique_ptr<Gemm> multiply) {
  return std::make_unique<SumOfParts>(request, whole, parts, std::move(multiply));
}

std::unique_ptr<Gemm> prepare_gemm(const Request& request, GemmProblem problem) {
  if (std::unique_ptr<Gemm> small = prepare_small_batch(request, problem)) return small;
  // A prologue computes blocks of a single matrix, which saves more than the split would.
  const int64_t parts = request.has_prologue ? 1 : parts_of(problem);
  if (parts > 1) return split_k(request, problem, parts);
  return prepare_tiled_gemm(request, std::move(problem));
}

}  // namespace dvm
