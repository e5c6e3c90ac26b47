// From a sweep's instructions as they are written to those that run: chains, buffers and prefetching.
#pragma once

#include "vm/program.h"

namespace dvm {

// A null target leaves each instruction by itself. Compiled code may need any register at any time, and so no sharing.
void schedule(Program& program, jit::MakeTarget make_target, bool shares_buffers);

}  // namespace dvm
