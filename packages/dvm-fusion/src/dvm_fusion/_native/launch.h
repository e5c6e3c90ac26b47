// One call from Python: its tensors are checked, planned for and run.
#pragma once

#include "torch_bridge.h"

namespace dvm {

struct Kernel {
  Program program;
  Owned name;
  // The last plan, and the sizes and strides it was made for. Guarded by the GIL.
  std::shared_ptr<const Plan> plan;
  std::vector<int64_t> plan_key;
  int64_t plans_made = 0, launches = 0;
};

// Runs `body`, and turns whatever it throws into a Python exception and a null result.
template <class Body>
PyObject* translating_errors(PyObject* name, Body body) {
  try {
    return body();
  } catch (const Error& error) {
    PyErr_Format(error.type == Error::kTypeError ? PyExc_TypeError : PyExc_ValueError, "%V: %s", name, "dvm",
                 error.message.c_str());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const PythonError&) {
  }
  return nullptr;
}

template <class T>
T checked(T value) {
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

// Writing a large new tensor is bound by page faults, and a huge page takes one for 512.
void ask_for_huge_pages(void* memory, uintptr_t bytes);

PyObject* multiply(PyObject* const* args, Py_ssize_t count);

// The methods of _vm.Kernel.
PyObject* launch(Kernel& kernel, PyObject* const* args, Py_ssize_t count);
PyObject* launch_through(Kernel& kernel, PyObject* const* args, Py_ssize_t count);
PyObject* plan(Kernel& kernel, PyObject* const* args, Py_ssize_t count);

}  // namespace dvm
