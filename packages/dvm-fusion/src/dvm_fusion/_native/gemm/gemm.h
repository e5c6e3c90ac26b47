// A batch of GEMMs that share their left operand. Matmul and convolution are both made of these.
#pragma once

#include "gemm/contraction.h"

namespace dvm {

// The elements from one matrix of a batch to the next, along the batch's two dimensions.
struct BatchStrides {
  int64_t outer = 0, inner = 0;
};

// out = alpha A B' + beta bias
struct GemmProduct {
  GemmOperand b;
  Matrix bias, out;
  int64_t n;
  BatchStrides b_batch{}, bias_batch{}, out_batch{};
  std::optional<Dense> dense{};  // the whole result, if it is dense; an epilogue needs that
};

// The data of its matrices is ignored until it runs.
struct GemmProblem {
  const Microkernel* microkernel;
  int64_t outer, inner;  // the sizes of the batch
  int64_t m, k;
  GemmOperand a;
  BatchStrides a_batch{};
  std::vector<GemmProduct> products{};
  float alpha = 1, beta = 1;
  // A product may be computed as its transpose, which swaps the roles of A and B, unless one of them forbids it.
  enum Orientation { kEither, kAsGiven, kTransposed } orientation = kEither;
  int64_t k_unit = 32;  // a chunk of K is a multiple of this
  int64_t last_k = k;   // that of the last matrix along `inner`, where those are the parts of a longer K
  Fused *prologue = nullptr, *epilogue = nullptr;
};

class Gemm {
 public:
  virtual ~Gemm() = default;
  // `data` is that of A, and then of B, the bias and the result of each product.
  virtual void run(const std::vector<void*>& data) = 0;

  // Whether it can compute some rows alone, of the matrices at one position along the batch's outer dimension.
  virtual bool can_run_rows() const { return false; }
  virtual void run_rows(const std::vector<void*>&, int64_t /*outer*/, int64_t /*first*/, int64_t /*count*/) {}
};

// The request must outlive the result.
std::unique_ptr<Gemm> prepare_gemm(const Request& request, GemmProblem problem);
// The same, but never with K split among the threads.
std::unique_ptr<Gemm> prepare_tiled_gemm(const Request& request, GemmProblem problem);

// Null unless the problem is a batch of small matrices.
std::unique_ptr<Gemm> prepare_small_batch(const Request& request, const GemmProblem& problem);

// Completes a problem for which `multiply` gives so many dense float32 matrices, each with the sums over a part of K.
std::unique_ptr<Gemm> adding_parts(const Request& request, const GemmProblem& whole, int64_t parts,
                                   std::unique_ptr<Gemm> multiply);

// Checks weights that were packed in advance, as B of a product with these sizes.
GemmOperand packed_operand(const Request& request, const Tensor& weights, int64_t n, int64_t k);

}  // namespace dvm
