#include "ops/quantized.h"

namespace dvm {
namespace {

bool is_any_of(DType dtype, std::initializer_list<DType> dtypes) {
  return std::count(dtypes.begin(), dtypes.end(), dtype);
}

Quantization::Codes codes_of(DType dtype, int64_t bits, bool is_signed) {
  if (is_any_of(dtype, {DType::kUInt8, DType::kInt8, DType::kInt16, DType::kInt32, DType::kInt64})) {
    if (bits == 4) return is_signed ? Quantization::kInt4 : Quantization::kUInt4;
    if (bits == 8) return is_signed ? Quantization::kInt8 : Quantization::kUInt8;
  }
  if (bits == 8 && dtype == DType::kFloat8E4M3) return Quantization::kFloat8E4M3;
  if (bits == 8 && dtype == DType::kFloat8E5M2) return Quantization::kFloat8E5M2;
  throw Error{Error::kTypeError, "quantized weights are integers of 4 or 8 bits, or float8"};
}

}  // namespace

QuantizedWeights::QuantizedWeights(const Request& request, const Tensor* operands, int64_t n, int64_t k)
    : operands_(operands), k_(k) {
  const Description& settings = request.settings["quantization"];
  const Tensor& codes = operands[0];
  how_.codes = codes_of(codes.dtype, settings["bits"].integer(0), settings["is_signed"].flag());
  how_.zero_point = settings["zero_point"].real();
  const std::string& rounding = settings["rounding"].text();
  how_.rounding = rounding == "bfloat16" ? DType::kBFloat16 : rounding == "float16" ? DType::kFloat16 : DType::kFloat32;
  if (const int64_t group = settings["group"].integer(0)) how_.group = group;
  const int64_t per_element = how_.codes_per_byte() * dtype_bytes(codes.dtype);
  const bool has_whole_blocks = k % (how_.codes_per_byte() == 2 ? kCodeBlock : per_element) == 0;
  if (!has_whole_blocks || (how_.group < k && how_.group % kCodeBlock) || (codes.size(2) > 1 && codes.stride(2) != 1))
    refuse_request("quantized weights must have whole blocks of 32 codes side by side");
  if (request.microkernel.operands != DType::kFloat32) refuse_request("quantized weights are multiplied in float32");
  codes.expect({k / per_element, n}, false, "a matmul");
  for (const Tensor* factors = operands + 2; factors != operands + 5; ++factors) {
    factors->expect({ceil_div(k, how_.group), n}, true, "a matmul");
    if (!is_any_of(factors->dtype, {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kInt8, DType::kUInt8}))
      throw Error{Error::kTypeError, "scales and zero points are float32, bfloat16, float16 or bytes"};
  }
  const Tensor& groups = operands[5];
  groups.expect({k}, false, "a matmul");
  if (groups.is_given && (groups.dtype != DType::kInt32 || groups.stride(1) != (k > 1)))
    refuse_request("the groups of quantized weights are contiguous int32");
}

GemmOperand QuantizedWeights::operand() const {
  const Tensor& codes = operands_[0];
  return {
      GemmOperand::kQuantized, {nullptr, DType::kUInt8, codes.stride(1) * dtype_bytes(codes.dtype), 1}, nullptr, &how_};
}

void QuantizedWeights::bind() {
  const Tensor* factors = operands_ + 2;
  for (Matrix* matrix : {&how_.scales, &how_.zero_points, &how_.offsets}) *matrix = factors++->matrix().transposed();
  how_.uneven_groups = nullptr;
  if (!operands_[5].is_given) return;
  const auto* const groups = static_cast<const int32_t*>(operands_[5].data);
  const int64_t count = ceil_div(k_, how_.group);
  int32_t differences = 0;
  for (int32_t group = 0; group < count; ++group)
    for (int64_t k = group * how_.group, end = std::min(k + how_.group, k_); k < end; ++k)
      differences |= groups[k] ^ group;
  if (!differences) return;
  if (std::any_of(groups, groups + k_, [=](int32_t group) { return group < 0 || group >= count; }))
    refuse_request("a group of quantized weights is out of range");
  how_.uneven_groups = groups;
}

IntegerZeroPoints::IntegerZeroPoints(const Request& request, GemmProblem& problem)
    : request_(request), of_weights_(problem.products.size()) {
  const bool is_signed = problem.a.matrix.dtype == DType::kInt8;
  if (problem.alpha != 1 || problem.beta != 1) refuse_request("an integer product cannot be scaled");
  of_a_.zero_point = request.settings["zero_point"].integer(is_signed ? -128 : 0, is_signed ? 128 : 256);
  if (of_a_.zero_point) problem.a.quantization = &of_a_;
  // The micro-kernels take zero points and unsigned bytes only in the roles that they are given here.
  bool is_symmetric = is_signed && !of_a_.zero_point;
  for (size_t p = 0; p < of_weights_.size(); ++p) {
    const Tensor& given = request.operands[2 + 2 * p];
    given.expect({problem.products[p].n}, false, "an integer product");
    if (given.is_given) problem.products[p].b.quantization = &of_weights_[p], is_symmetric = false;
  }
  if (!is_symmetric) problem.orientation = GemmProblem::kAsGiven;
}

// Symmetric weights come with zero points too. Those are all 0, and the GEMM need not spend time on them.
void IntegerZeroPoints::bind() {
  for (size_t p = 0; p < of_weights_.size(); ++p) {
    const Tensor& given = request_.operands[2 + 2 * p];
    const auto* values = static_cast<const int32_t*>(given.data);
    int32_t bits = 0;
    for (int64_t n = 0, count = given.is_given * given.size(1), stride = given.stride(1); n < count; ++n)
      bits |= values[n * stride];
    of_weights_[p].zero_points = bits ? given.matrix().transposed() : Matrix{};
  }
}

}  // namespace dvm
