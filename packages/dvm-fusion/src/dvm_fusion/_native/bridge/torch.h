// Reaches torch's tensors and profiler without linking to it, so that one build serves
// many torch versions.
#pragma once

#include <optional>

#include "bridge/threads.h"

namespace dvm {

void connect_to_torch();

// The layout points into the tensor. If its values had to be copied first, `copies` keeps them alive.
Operand view_tensor(PyObject* tensor, size_t position, DType dtype, bool written, std::vector<Owned>& copies);

// The bytes from a tensor's first element to its last, on any device.
struct Extent {
  int64_t device;
  uintptr_t begin, end;
};

// Nothing for an object that is no strided tensor, or has no memory.
std::optional<Extent> extent_of(PyObject* object);

// Strides that address nothing may differ.
bool has_layout(PyObject* tensor, const Layout& layout);

Owned empty_tensor(PyObject* shape, PyObject* strides, DType dtype);
Owned reinterpret_tensor(PyObject* base, PyObject* shape, PyObject* strides, int64_t offset);
// A tensor over memory that torch does not own. It keeps `owner` alive.
Owned tensor_over(const Operand& memory, DType dtype, std::shared_ptr<void> owner);
void* data_of(PyObject* tensor);  // for writing

bool in_inference_mode();
bool profiler_is_running();

// A range in torch.profiler. `description` may be null.
class ProfilerRange {
 public:
  ProfilerRange(PyObject* name, PyObject* tensors, const char* description = nullptr);
  ~ProfilerRange();

 private:
  Owned range_;
};

}  // namespace dvm
