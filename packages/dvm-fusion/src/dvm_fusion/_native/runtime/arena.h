// Memory for the values that never leave a plan, kept from one call to the next.
//
// A call has an arena to itself, so threads and nested calls each get their own. The idle ones are
// shared by all plans and guarded by the host's lock. They have none of their own, so a fork can come at any time.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "vm/memory.h"

namespace dvm {

class Arena {
 public:
  explicit Arena(int64_t capacity);
  Arena(const Arena&) = delete;
  ~Arena();

  // Gives the pages back. The addresses stay valid, because a tensor over them may still exist.
  void discard();

  char* base;
  const int64_t capacity;
  int64_t used = 0;  // the most that a call has asked for
};

std::shared_ptr<Arena> take_arena(int64_t bytes);
// Keeps it for the next call, unless the idle arenas would then hold more than `limit` together.
void return_arena(std::shared_ptr<Arena> arena, int64_t limit);
int64_t idle_arena_bytes();
void empty_idle_arenas();

// Gives values their offsets, in the order in which they come and go.
class Placement {
 public:
  explicit Placement(int64_t limit) : limit_(limit) {}

  int64_t place(int64_t bytes);  // -1 if it would pass the limit
  void remove(int64_t offset);
  int64_t bytes() const { return highest_; }

 private:
  struct Block {
    int64_t start, end;
  };
  const int64_t limit_;
  std::vector<Block> live_;  // in order
  int64_t highest_ = 0;
};

}  // namespace dvm
