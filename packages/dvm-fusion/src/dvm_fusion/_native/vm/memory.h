// The sizes of the system's cache lines and huge pages. Nothing depends on the size of an ordinary page.
#pragma once

#include <cstdint>

namespace dvm {

constexpr int64_t kLargestCacheLine = 128;  // for `alignas`, which cannot ask the system

// In bytes. It is at least the size of a vector.
extern const int64_t cache_line;

// Writing large new memory is bound by page faults, and a huge page takes one for hundreds.
void ask_for_huge_pages(void* memory, uintptr_t bytes);

}  // namespace dvm
