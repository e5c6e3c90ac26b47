// Working memory that a thread keeps between launches.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "vm/tiling.h"

namespace dvm {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kLastingScratch = 4 << 20;  // bytes; anything larger is freed after its launch

class Scratch {
 public:
  ~Scratch() { std::free(memory_); }

  // Null if there is not that much memory.
  char* reserve(double bytes) {
    if (bytes <= capacity_) return memory_;
    release();
    if (bytes > 0x1p56) return nullptr;
    const int64_t size = round_up(int64_t(bytes), kCacheLine);
    memory_ = static_cast<char*>(std::aligned_alloc(kCacheLine, size));
    if (!memory_) return nullptr;
    capacity_ = size;
    // Padding lanes are computed on too, and leftovers that read as subnormals would be slow.
    std::memset(memory_, 0, std::min(size, kLastingScratch));
    return memory_;
  }

  void trim() {
    if (capacity_ > kLastingScratch) release();
  }

 private:
  void release() {
    std::free(memory_);
    memory_ = nullptr;
    capacity_ = -1;
  }

  char* memory_ = nullptr;
  int64_t capacity_ = -1;
};

inline thread_local Scratch worker_scratch;

}  // namespace dvm
