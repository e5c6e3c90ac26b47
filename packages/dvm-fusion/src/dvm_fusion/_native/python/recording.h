// The part of `fuse` that runs for every call: finding what was recorded for the same function and types before, and
// recording that again. In Python it took 13 us a call. _entry/eager/ owns all the objects that it reads and changes.
#pragma once

#include "python/python.h"

namespace dvm {

// _vm.pyi describes them.
extern PyMethodDef recording_functions[];

}  // namespace dvm
