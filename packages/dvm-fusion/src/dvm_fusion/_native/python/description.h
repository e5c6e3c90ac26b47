// Turning the description of a plan from Python objects into the runtime's tree.
#pragma once

#include "python/python.h"
#include "runtime/context.h"

namespace dvm {

// A dictionary becomes a record, and a tuple a list. A Python list is a callback: a function, its arguments and its
// keywords, each given as `_loader.py` builds arguments. `kernel_of` unwraps any other object, which is a _vm.Kernel.
Description describe(PyObject* object, std::shared_ptr<Kernel> (*kernel_of)(PyObject*));

}  // namespace dvm
