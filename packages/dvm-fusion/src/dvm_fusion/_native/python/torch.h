// Gives the runtime torch's tensors and profiler without linking to torch, so that one build serves many versions.
#pragma once

#include <optional>

#include "python/threads.h"

namespace dvm {

void connect_to_torch();

// The bytes from a tensor's first element to its last, on any device.
struct Extent {
  int64_t device;
  uintptr_t begin, end;
};

// torch_npu's function that gives a tensor's format. It takes a reference to an at::Tensor.
using FormatOf = int64_t (*)(void* tensor);

// Appends a strided tensor's dtype, device, format, sizes and strides. False for any other object.
bool describe_tensor(PyObject* object, FormatOf format_of, std::vector<int64_t>& numbers);

// Nothing for an object that is no strided tensor, or has no memory.
std::optional<Extent> extent_of(PyObject* object);

}  // namespace dvm
