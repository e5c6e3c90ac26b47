// The contractions. Each function checks its request, throws for a wrong one, and prepares the step. The request must
// outlive the result.
#pragma once

#include <cmath>

#include "gemm/contraction.h"
#include "ops/tasks.h"

namespace dvm {

using Prepare = std::unique_ptr<Contraction> (*)(const Request&);
std::unique_ptr<Contraction> prepare_matmul(const Request&);
std::unique_ptr<Contraction> prepare_grouped_matmul(const Request&);
std::unique_ptr<Contraction> prepare_convolution(const Request&);
std::unique_ptr<Contraction> prepare_fold(const Request&);
std::unique_ptr<Contraction> prepare_filter_gradient(const Request&);
std::unique_ptr<Contraction> prepare_depthwise_backward(const Request&);
std::unique_ptr<Contraction> prepare_pooling(const Request&);
std::unique_ptr<Contraction> prepare_average_backward(const Request&);
std::unique_ptr<Contraction> prepare_interpolation(const Request&);
std::unique_ptr<Contraction> prepare_adaptive_average(const Request&);
std::unique_ptr<Contraction> prepare_attention(const Request&);
std::unique_ptr<Contraction> prepare_attention_backward(const Request&);

inline Prepare contraction_named(const std::string& name) {
  if (name == "matmul") return prepare_matmul;
  if (name == "grouped_matmul") return prepare_grouped_matmul;
  if (name == "convolution") return prepare_convolution;
  if (name == "fold") return prepare_fold;
  if (name == "filter_gradient") return prepare_filter_gradient;
  if (name == "depthwise_backward") return prepare_depthwise_backward;
  if (name == "pooling") return prepare_pooling;
  if (name == "average_backward") return prepare_average_backward;
  if (name == "adaptive_average") return prepare_adaptive_average;
  if (name == "interpolation") return prepare_interpolation;
  if (name == "attention") return prepare_attention;
  if (name == "attention_backward") return prepare_attention_backward;
  refuse_request("there is no contraction '" + name + "'");
}

inline float attention_scale(const Request& request) {
  const Description& scale = request.settings["scale"];
  return scale.is_none() ? 1 / std::sqrt(double(request.operands[0].size(1))) : scale.real();
}

}  // namespace dvm
