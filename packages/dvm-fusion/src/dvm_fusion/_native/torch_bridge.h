// Reaches torch's tensors, threads and profiler without linking to it, so that one build serves
// many torch versions.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>

#include "driver.h"

namespace dvm {

// Thrown when a Python exception is already set.
struct PythonError {};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

inline Owned own(PyObject* object) {
  if (!object) throw PythonError{};
  return Owned(object);
}

void connect_to_torch();

// Null in a forked child, whose parent's thread pool is gone.
ParallelFor torch_threads();
int64_t torch_thread_count();

struct TensorView {
  void* data;
  Layout layout;  // points into the tensor
  Owned copy;     // set if the tensor had to be resolved
};

TensorView view_tensor(PyObject* object, size_t position, const TensorInfo& expected);

bool profiler_is_running();

// A range in torch.profiler. `description` may be null.
class ProfilerRange {
 public:
  ProfilerRange(PyObject* name, PyObject* const* tensors, size_t count, const char* description);
  ~ProfilerRange();

 private:
  Owned range_;
};

}  // namespace dvm
