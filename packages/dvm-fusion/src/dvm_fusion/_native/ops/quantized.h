// Checks the operands that say what quantized values stand for, and describes them to a GEMM. The GEMM points into
// these objects, so they must stay in place. Call `bind` before each run, since the operands' memory may have moved.
#pragma once

#include "gemm/gemm.h"

namespace dvm {

// Weights that are decoded to float32.
class QuantizedWeights {
 public:
  static constexpr size_t kOperands = 6;

  // `operands` are the codes, the bias, the scales, the zero points, the offsets and the groups of one product.
  QuantizedWeights(const Request& request, const Tensor* operands, int64_t n, int64_t k);

  GemmOperand operand() const;
  void bind();

 private:
  const Tensor* operands_;
  const int64_t k_;
  Quantization how_;
};

// The zero points of an integer matmul or convolution. Those of the weights come in the place of each product's bias.
class IntegerZeroPoints {
 public:
  IntegerZeroPoints(const Request& request, GemmProblem& problem);

  void bind();

 private:
  const Request& request_;
  Quantization of_a_;
  std::vector<Quantization> of_weights_;
};

}  // namespace dvm
