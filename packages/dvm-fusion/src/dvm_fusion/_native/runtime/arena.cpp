#include "runtime/arena.h"

#include <sys/mman.h>

#include <algorithm>

#include "vm/scratch.h"

namespace dvm {
namespace {

constexpr int64_t kSmallestArena = 1 << 20;

std::vector<std::shared_ptr<Arena>> idle;  // the one used last, and so likeliest in cache, is last

}  // namespace

Arena::Arena(int64_t bytes) : capacity(bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED)
    throw Error{Error::kMemoryError,
                "the system refused " + std::to_string(bytes) +
                    " bytes for the arena, which holds a graph's intermediate values. Use smaller inputs, or lower "
                    "the option 'arena_mb'"};
  base = static_cast<char*>(memory);
}

Arena::~Arena() { munmap(base, capacity); }

void Arena::discard() { madvise(base, capacity, MADV_DONTNEED); }

std::shared_ptr<Arena> take_arena(int64_t bytes) {
  std::shared_ptr<Arena> arena;
  if (!idle.empty()) arena = std::move(idle.back()), idle.pop_back();
  if (!arena || arena->capacity < bytes) {
    if (arena) arena->discard();
    // Spare addresses cost no memory, and let a growing sequence stay in the same arena.
    arena = std::make_shared<Arena>(round_up(bytes + bytes / 2, kSmallestArena));
  }
  if (bytes > arena->used) ask_for_huge_pages(arena->base, arena->used = bytes);
  return arena;
}

void return_arena(std::shared_ptr<Arena> arena, int64_t limit) {
  if (!idle.empty() && idle_arena_bytes() + arena->used > limit) return arena->discard();
  idle.push_back(std::move(arena));
}

int64_t idle_arena_bytes() {
  int64_t total = 0;
  for (const auto& arena : idle) total += arena->used;
  return total;
}

void empty_idle_arenas() {
  for (const auto& arena : idle) arena->discard();
  idle.clear();
}

int64_t Placement::place(int64_t bytes) {
  bytes = round_up(std::max<int64_t>(bytes, 1), cache_line);
  // The smallest gap that holds it, or else the end.
  size_t best = live_.size();
  const auto start = [&](size_t gap) { return gap ? live_[gap - 1].end : 0; };
  for (int64_t gap = 0, least = INT64_MAX; gap < int64_t(live_.size()); ++gap)
    if (const int64_t room = live_[gap].start - start(gap); room >= bytes && room < least) best = gap, least = room;
  const int64_t offset = start(best);
  if (bytes > limit_ - offset) return -1;
  live_.insert(live_.begin() + best, {offset, offset + bytes});
  highest_ = std::max(highest_, offset + bytes);
  return offset;
}

void Placement::remove(int64_t offset) {
  const auto starts_there = [&](const Block& block) { return block.start == offset; };
  live_.erase(std::remove_if(live_.begin(), live_.end(), starts_there), live_.end());
}

}  // namespace dvm
