// Kernels are compiled once for each instruction set, and all those builds are linked into one library. The linker
// would keep a single copy of an inline function, and so could give AVX code to a processor without it. Every function
// that kernels use is therefore in an unnamed namespace, or is always inlined with this macro.
#pragma once

#define DVM_INLINE inline __attribute__((always_inline))
