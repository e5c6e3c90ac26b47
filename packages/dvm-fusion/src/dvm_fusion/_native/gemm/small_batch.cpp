// A batch of small matrices. Each is too little work for a task, so a task takes a run of them.
#include "gemm/gemm.h"

namespace dvm {
namespace {

constexpr int64_t kTaskFloats = 4 << 10;  // of the results, which then stay in L1 for the epilogue
constexpr double kCostPerMatrix = 800;

class SmallBatch final : public Gemm {
 public:
  SmallBatch(const Request& request, GemmProblem problem) : request_(request), problem_(std::move(problem)) {
    const GemmProduct& product = problem_.products[0];
    const double cost = kCostPerMatrix + (problem_.m + 8) * round_up(product.n, 16) * (problem_.k + 4);
    threads_ = request.threads_for(problem_.outer * cost);
    run_ = std::clamp<int64_t>(kTaskFloats / (problem_.m * product.n), 1, ceil_div(problem_.outer, threads_));
    has_epilogue_ = problem_.epilogue && product.dense && problem_.epilogue->split_into_blocks(*product.dense, {0});
  }

  void run(const std::vector<void*>& data) override {
    GemmProduct& product = problem_.products[0];
    problem_.a.matrix.data = data[0], product.b.matrix.data = data[1], product.bias.data = data[2],
    product.out.data = data[3];
    const int64_t m = problem_.m, n = product.n;
    const auto work = [&](Shares::Queue& queue, float* scratch) {
      Fused::Thread epilogue(problem_.epilogue, worker_scratch);
      for (int64_t number; queue.take(number);) {
        const int64_t first = number * run_, count = std::min(run_, problem_.outer - first);
        const auto from = [&](Matrix matrix, BatchStrides by) {
          return Batched{matrix.moved(first * by.outer), by.outer};
        };
        request_.set.gemm_kernels->small_batch(
            {from(problem_.a.matrix, problem_.a_batch), from(product.b.matrix, product.b_batch),
             from(product.bias, product.bias_batch), from(product.out, product.out_batch), count, m, n, problem_.k},
            scratch);
        if (!has_epilogue_) continue;
        const int64_t rows = m * n / product.dense->columns;  // a convolution's result may lie transposed
        epilogue.run({first * rows, 0, count * rows, product.dense->columns});
      }
    };
    run_tasks(request_.execution, threads_, ceil_div(problem_.outer, run_), kGemmScratch, work);
  }

 private:
  const Request& request_;
  GemmProblem problem_;
  int64_t threads_, run_;
  bool has_epilogue_;
};

}  // namespace

std::unique_ptr<Gemm> prepare_small_batch(const Request& request, const GemmProblem& problem) {
  const GemmProduct& product = problem.products[0];
  const bool is_plain = problem.products.size() == 1 && problem.a.form == GemmOperand::kStrided &&
                        product.b.form == GemmOperand::kStrided && problem.alpha == 1 && problem.beta == 1 &&
                        problem.microkernel->operands == DType::kFloat32;
  const int64_t shortest = std::min({problem.m, product.n, problem.k}),
                longest = std::max({problem.m, product.n, problem.k});
  // A few long rows are better streamed through the GEMV.
  const bool is_gemv = std::min(problem.m, product.n) <= kGemvColumns && problem.k >= kShortestStream;
  const bool is_small = shortest > 0 && longest <= kLargestSmallSide && !is_gemv;
  return is_plain && is_small && problem.outer > 1 && problem.inner == 1
             ? std::make_unique<SmallBatch>(request, problem)
             : nullptr;
}

}  // namespace dvm
