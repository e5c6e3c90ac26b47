#include "vm/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#if defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace dvm {

const int64_t cache_line = [] {
  int64_t bytes = 0;
#if defined(__APPLE__)
  size_t length = sizeof bytes;
  sysctlbyname("hw.cachelinesize", &bytes, &length, nullptr, 0);
#elif defined(_SC_LEVEL1_DCACHE_LINESIZE)
  bytes = std::max(sysconf(_SC_LEVEL1_DCACHE_LINESIZE), sysconf(_SC_LEVEL3_CACHE_LINESIZE));
#endif
  return std::max<int64_t>(bytes, 64);
}();

void ask_for_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  // It is 2 MB on x86, and 512 MB on an Arm system with pages of 64 KB.
  static const uintptr_t page = [] {
    uintptr_t size = 0;
    std::ifstream("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size") >> size;
    return size;
  }();
  if (!page || bytes < 4 * page) return;
  const auto start = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t first = (start + page - 1) / page * page, end = (start + bytes) / page * page;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace dvm
