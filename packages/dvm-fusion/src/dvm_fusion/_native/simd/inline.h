// Kernels are compiled once for each instruction set, and all those builds are linked into one library. The linker
// would keep a single copy of an inline function, and so could give AVX code to a processor without it. Every function
// that kernels use is therefore in an unnamed namespace, or is always inlined with this macro.
#pragma once

#if defined(__clang__) ? __clang_major__ < 14 : __GNUC__ < 10
#error "dvm-fusion needs GCC 10, Clang 14 or a later one. Install one, and name it in the variable CXX."
#endif

#define DVM_INLINE inline __attribute__((always_inline))
