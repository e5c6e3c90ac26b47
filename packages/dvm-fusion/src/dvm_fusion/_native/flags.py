"""Compiler flags that bear on results. The VM and code that must match it are both built with them."""

from pathlib import Path

HEADERS = Path(__file__).parent
CORE = HEADERS.parent / "libdvm_core.a"  # the runtime and all kernels, without a host
FLAGS = [
    "-std=c++17",
    "-O3",
    "-fPIC",
    "-fvisibility=hidden",
    "-ffp-contract=off",  # results must not depend on what the compiler chooses to fuse
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-fwrapv",  # torch's integers wrap
    "-Wall",
    "-Wextra",
    "-Wno-psabi",
]
# By folder. Handlers gain if the vectors of a block are interleaved and short copies stay inline.
# A contraction would then spill its sums, and on Arm GCC interleaves unless it is told not to.
GCC_TUNING = {
    "handlers": ["-fschedule-insns", "-fsched-pressure", "-fno-tree-loop-distribute-patterns"],
    "kernels": ["-fno-schedule-insns"],
}
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
# The last flag quiets a false alarm inside GCC 12's own header.
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-Wno-uninitialized"]
INSTRUCTION_SET_FLAGS = {"avx2": AVX2, "avx512": AVX512}
