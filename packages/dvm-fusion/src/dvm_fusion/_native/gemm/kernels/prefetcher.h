// Brings blocks into L2 a few lines at a time, so that the wait for memory hides behind arithmetic.
#pragma once

#include "gemm/kernels/packing.h"

namespace dvm {
namespace {

// Prefetches a line for this core alone. Compilers emit x86's instruction only under a flag that we cannot set.
DVM_INLINE void fetch_for_writing(const void* address) {
#if defined(__AVX2__)
  asm("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

class Prefetcher {
 public:
  void clear() { count_ = current_ = lines_ = lines_per_turn_ = 0; }

  // A block with neither dense rows nor dense columns is left out, and so are those past the twelfth.
  void add(Matrix block, int64_t rows, int64_t columns, bool is_written = false) {
    if (block.column_stride != 1) {
      const int64_t length = rows;
      block = block.transposed(), rows = columns, columns = length;
    }
    if (!block.data || block.column_stride != 1 || rows <= 0 || columns <= 0 || count_ == kMostBlocks) return;
    const int64_t bytes = block.element_bytes();
    if (block.row_stride == columns) columns *= rows, rows = 1;
    const auto start = reinterpret_cast<uintptr_t>(block.data);
    blocks_[count_++] = {start / kLine * kLine,
                         start + columns * bytes,
                         start,
                         block.row_stride * bytes,
                         columns * bytes,
                         rows,
                         is_written};
    lines_ += rows * pieces(start % kLine + columns * bytes, kLine);
  }

  // Spreads all that was added over so many turns.
  void pace(int64_t turns) { lines_per_turn_ = least(pieces(lines_, most(turns, 1)), kMostLinesPerTurn); }

  DVM_INLINE void take_turn() {
    for (int64_t lines = lines_per_turn_; lines;) {
      Block& block = blocks_[current_];
      uintptr_t at = block.at;
      for (; lines && at < block.end; at += kLine, --lines) {
        const auto* line = reinterpret_cast<const void*>(at);
        block.is_written ? fetch_for_writing(line) : __builtin_prefetch(line, 0, 2);
      }
      block.at = at;
      if (at < block.end) return;
      block.run += block.pitch, block.at = block.run / kLine * kLine, block.end = block.run + block.length;
      if (!--block.runs && ++current_ == count_) lines = lines_per_turn_ = 0;
    }
  }

 private:
  static constexpr int64_t kLine = 64, kMostLinesPerTurn = 32, kMostBlocks = 12;
  struct Block {
    uintptr_t at, end, run;
    int64_t pitch, length, runs;
    bool is_written;
  } blocks_[kMostBlocks];
  int64_t count_ = 0, current_ = 0, lines_ = 0, lines_per_turn_ = 0;
};

struct Prefetchers {
  Prefetcher soon, later;       // for the next rows of A, and for the next block of B
  int64_t words_per_turn = 32;  // the micro-kernel gives each a turn after so many steps along K
  bool fetches_out = false;     // the micro-kernel's own result is not in cache yet
};

}  // namespace
}  // namespace dvm
