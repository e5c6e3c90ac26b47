// Running kernels on torch's threads, and letting Ctrl-C stop them.
#pragma once

#include "python/python.h"

namespace dvm {

// `library` is the handle of libtorch_cpu.
void connect_to_threads(void* library);

// How many threads a large launch gets, if no other thread is running a plan. 0 in a forked child.
int64_t pool_threads();

// The most cores that the process may keep busy, whatever its affinity mask allows.
void set_cpu_quota(int64_t cores);
// Lets tests run more threads than the machine has cores. 0 undoes it.
void assume_cores(int64_t cores);

}  // namespace dvm
