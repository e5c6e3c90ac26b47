// The interface between the VM and a library that was compiled for one kernel.
//
// The library works out the launch's sizes and hands the VM its own code for each sweep. The VM
// still tiles the launch and walks the tiles, so both give the same bits.
#pragma once

#include "vm/machine.h"

namespace dvm {

constexpr int64_t kLibraryInterface = 2;

struct CompiledSweep {
  int64_t interpreted;  // this many of the sweep's instructions run first
  // Does the work of all the others, or returns false if the tile does not suit it.
  bool (*rest)(Frame& frame, const Instruction* instructions);
};

struct Symbol {
  int64_t integer;
  double real;
};

struct TilingData {
  int64_t tile;     // elements, for a kernel without reductions; 0: the tiler's choice
  int64_t threads;  // 0: by the amount of work; 1: the caller's alone; 2: all of torch's
  int64_t layout;   // which of the library's ways of ordering its vectors
  const Symbol* symbols;
};

// The CPU's counterpart of a device's stream. Its functions return 0 for success.
struct Stream {
  int (*launch)(Stream*, const int64_t* sizes, const Scalar* scalars, void* const* tensors, const CompiledSweep*);
  int (*range_push)(Stream*, const char* name, const char* tensors);
  int (*range_pop)(Stream*);
};

using Wrapper = int (*)(void* const* inputs, void* const* outputs, void* const* workspaces, const TilingData*, Stream*,
                        const char* kernel_key);

}  // namespace dvm
