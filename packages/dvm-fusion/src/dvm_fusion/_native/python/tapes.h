// Launching on an NPU without Python: finding the tape that was recorded for such tensors, and playing it.
// _targets/ascend/tape.py records them.
#pragma once

#include "python/python.h"

namespace dvm {

PyObject* play_tape(PyObject*, PyObject* const* args, Py_ssize_t count);

}  // namespace dvm
