#include "contractions/contraction.h"

namespace dvm {

void Tensor::expect(std::initializer_list<int64_t> shape, bool broadcasts, const char* step) const {
  if (!is_given) return;
  int from_end = int(shape.size());
  if (layout.rank > from_end) refuse_request(std::string("an operand of ") + step + " has too many dimensions");
  for (const int64_t expected : shape)
    if (const int64_t actual = size(from_end--); actual != expected && !(broadcasts && actual == 1))
      refuse_request(std::string("the shapes of ") + step + " do not fit");
  span_of(layout);
}

void Request::expect(size_t setting_count, size_t operand_count, size_t result_count,
                     bool (*is_special)(size_t, DType)) const {
  if (settings.size() != setting_count || operands.size() != operand_count || results.size() != result_count ||
      !operands[0].is_given || (result_count == 1 && !results[0].is_given))
    refuse_request("a contraction has the wrong number of settings, operands or results");
  for (const auto* tensors : {&operands, &results}) {
    for (const Tensor& tensor : *tensors) {
      const bool is_excused = is_special && tensors == &operands && is_special(&tensor - &operands[0], tensor.dtype);
      if (tensor.is_given && !is_excused && tensor.dtype != DType::kFloat32 && tensor.dtype != DType::kBFloat16 &&
          tensor.dtype != DType::kFloat16)
        throw Error{Error::kTypeError, "a contraction takes float32, bfloat16 or float16"};
    }
  }
}

int64_t Request::whole(size_t setting, int64_t lowest) const {
  if (!(settings[setting] >= lowest && settings[setting] <= INT32_MAX))
    refuse_request("a contraction's setting is out of range");
  return int64_t(settings[setting]);
}

Prepare contraction_named(const std::string& name) {
  if (name == "matmul") return prepare_matmul;
  if (name == "convolution") return prepare_convolution;
  if (name == "pooling") return prepare_pooling;
  if (name == "attention") return prepare_attention;
  if (name == "attention_backward") return prepare_attention_backward;
  if (name == "grouped_matmul") return prepare_grouped_matmul;
  if (name == "depthwise_backward") return prepare_depthwise_backward;
  refuse_request("there is no contraction '" + name + "'");
}

}  // namespace dvm
