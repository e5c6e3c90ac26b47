// Working memory that a thread keeps between launches.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "vm/memory.h"
#include "vm/tiling.h"

namespace dvm {

constexpr int64_t kLastingScratch = 4 << 20;  // bytes; anything larger is freed after its launch

class Scratch {
 public:
  ~Scratch() { std::free(block_); }

  // Null if there is not that much memory.
  char* reserve(double bytes) {
    if (bytes <= capacity_) return memory_;
    release();
    if (bytes > 0x1p56) return nullptr;
    // Padding lanes are computed on too, and leftovers that read as subnormals would be slow. `calloc` leaves new pages
    // alone, so a thread pays only for those that it uses, and they lie on its own NUMA node.
    const int64_t size = round_up(int64_t(bytes), cache_line), with_slack = size + cache_line;
    block_ = size <= kLastingScratch ? std::calloc(with_slack, 1) : std::malloc(with_slack);
    if (!block_) return nullptr;
    memory_ = reinterpret_cast<char*>(round_up(reinterpret_cast<intptr_t>(block_), cache_line)), capacity_ = size;
    if (size > kLastingScratch) std::memset(memory_, 0, kLastingScratch);
    return memory_;
  }

  void trim() {
    if (capacity_ > kLastingScratch) release();
  }

 private:
  void release() {
    std::free(block_);
    block_ = memory_ = nullptr;
    capacity_ = -1;
  }

  void* block_ = nullptr;
  char* memory_ = nullptr;  // the first whole cache line in it
  int64_t capacity_ = -1;
};

inline thread_local Scratch worker_scratch;

}  // namespace dvm
