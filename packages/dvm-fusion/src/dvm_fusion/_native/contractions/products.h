// Matmuls with one left operand, cut into tasks. A convolution is such a matmul too.
#pragma once

#include "contractions/contraction.h"

namespace dvm {

// From one matrix of a batch to the next, along the batch's two dimensions.
struct BatchStrides {
  int64_t outer = 0, inner = 0;
};

// out = alpha a b' + beta bias
struct Product {
  Factor b;
  Matrix bias, out;
  int64_t columns;
  BatchStrides of_b, of_bias, of_out;
  std::optional<Dense> dense;  // the whole result, if it is so
};

struct Products {
  int64_t outer, inner;  // the batch
  int64_t rows, depth;
  Factor a;
  BatchStrides of_a;
  std::vector<Product> each;
  float alpha = 1, beta = 1;
  enum Side { kEither, kStrips, kPanels } side_of_a = kEither;
  int64_t block_unit = 32;  // a block of the depth is a multiple of this
};

std::unique_ptr<Contraction> prepare_products(const Request& request, Products products);

// Checks weights that were packed in advance for a result of so many columns.
Factor packed_factor(const Request& request, const Tensor& weights, int64_t columns, int64_t depth);

}  // namespace dvm
