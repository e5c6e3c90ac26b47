#include "gemm/contraction.h"

#include <cmath>

namespace dvm {

Tensor::Tensor(const Operand& operand, DType dtype)
    : data(operand.data), dtype(dtype), is_given(true), rank(operand.layout.rank) {
  if (rank > kMostDimensions) refuse_request("an operand has too many dimensions");
  span_of(operand.layout);  // refuses strides that are negative or too large
  std::copy_n(operand.layout.sizes, rank, sizes), std::copy_n(operand.layout.strides, rank, strides);
}

bool Tensor::has_layout(const Layout& layout) const {
  return layout.rank == rank && std::equal(sizes, sizes + rank, layout.sizes) &&
         std::equal(strides, strides + rank, layout.strides);
}

void Tensor::expect(std::initializer_list<int64_t> shape, bool broadcasts, const char* step) const {
  if (!is_given) return;
  int from_end = int(shape.size());
  if (rank > from_end) refuse_request(std::string("an operand of ") + step + " has too many dimensions");
  for (const int64_t expected : shape)
    if (const int64_t actual = size(from_end--); actual != expected && !(broadcasts && actual == 1))
      refuse_request(std::string("the shapes of ") + step + " do not fit");
}

void Request::expect(size_t operand_count, size_t result_count, bool (*is_special)(size_t, DType)) const {
  if (operands.size() != operand_count || results.size() != result_count || !operands[0].is_given ||
      (result_count == 1 && !results[0].is_given))
    refuse_request("a contraction has the wrong number of operands or results");
  if (is_integer()) return expect_integers();
  for (const auto* tensors : {&operands, &results}) {
    for (const Tensor& tensor : *tensors) {
      const bool is_excused = is_special && tensors == &operands && is_special(&tensor - &operands[0], tensor.dtype);
      if (tensor.is_given && !is_excused && tensor.dtype != DType::kFloat32 && tensor.dtype != DType::kBFloat16 &&
          tensor.dtype != DType::kFloat16)
        throw Error{Error::kTypeError, "a contraction takes float32, bfloat16 or float16"};
    }
  }
}

void Request::expect_integers() const {
  bool fits = is_byte(operands[0].dtype);
  for (size_t at = 1; at < operands.size(); ++at)
    fits &= !operands[at].is_given || operands[at].dtype == (at % 2 ? DType::kInt8 : DType::kInt32);
  for (const Tensor& result : results) fits &= result.dtype == DType::kInt32;
  if (!fits || !(settings.has("zero_point") && settings.has("packing")))
    throw Error{Error::kTypeError, "an integer matmul or convolution takes bytes and int8 weights, and gives int32"};
}

void Request::expect_packable(DType dtype) const {
  if (microkernel.operands != DType::kFloat32 && microkernel.operands != dtype && !is_integer())
    refuse_request(std::string("the micro-kernel '") + microkernel.name + "' cannot take " + dtype_name(dtype));
}

OutputStage Request::output_stage(const void* result) const {
  OutputStage made;
  made.has_bfloat16_instructions = microkernel.operands == DType::kBFloat16;
  if (!result) return made;
  const auto vector = [&](int t) {
    return t < 0 ? Matrix{} : Matrix{epilogue->data_of(t), epilogue->dtype_of(t), 0, 1};
  };
  made.mean = vector(stage->mean), made.scale = vector(stage->scale), made.shift = vector(stage->shift);
  if ((made.has_residual = stage->residual >= 0))
    made.residual =
        reinterpret_cast<uintptr_t>(epilogue->data_of(stage->residual)) - reinterpret_cast<uintptr_t>(result);
  made.low = stage->low, made.high = stage->high, made.clamps = made.low != -INFINITY || made.high != INFINITY;
  return made;
}

namespace {

// All the bits of the exponent are set in NaN and in the infinities, and in no other number.
template <class Bits>
bool has_full_exponent(const void* data, int64_t begin, int64_t end, Bits exponent) {
  Bits found = 0;
  for (int64_t at = begin; at < end; ++at) found |= (static_cast<const Bits*>(data)[at] & exponent) == exponent;
  return found;
}

}  // namespace

bool is_finite(const Request& request, size_t position) {
  constexpr int64_t kPiece = 32 << 10;
  const Tensor& tensor = request.operands[position];
  const int64_t count = tensor.is_given ? span_of({tensor.rank, tensor.sizes, tensor.strides}) : 0;
  const uint16_t half_exponent = tensor.dtype == DType::kFloat16 ? 0x7c00 : 0x7f80;
  std::atomic<bool> is_clean = true;
  share_out(request.execution, request.threads_for(4.0 * count), ceil_div(count, kPiece), [&](Shares::Queue& queue) {
    for (int64_t number; queue.take(number);) {
      const int64_t begin = number * kPiece, end = std::min(begin + kPiece, count);
      if (dtype_bytes(tensor.dtype) == 4
              ? has_full_exponent<uint32_t>(tensor.data, begin, end, 0x7f800000)
              : dtype_bytes(tensor.dtype) == 2 && has_full_exponent(tensor.data, begin, end, half_exponent))
        is_clean = false;
    }
  });
  return is_clean;
}

std::vector<const Microkernel*> microkernels_of(const InstructionSet& set) {
  std::vector<const Microkernel*> found;
  for (int64_t n = 0; n < set.gemm_kernels->microkernel_count; ++n) {
    const Microkernel& row = set.gemm_kernels->microkernels[n];
    if (!row.feature || processor().features.count(row.feature)) found.push_back(&row);
  }
  return found;
}

const Microkernel& microkernel_named(const InstructionSet& set, const std::string& name) {
  for (const Microkernel* row : microkernels_of(set))
    if (row->name == name) return *row;
  refuse_request("this processor has no micro-kernel '" + name + "'");
}

}  // namespace dvm
