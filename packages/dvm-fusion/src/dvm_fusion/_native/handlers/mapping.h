// The loop of an instruction that computes one register from others, lane by lane.
#pragma once

#include "handlers/handlers.h"
#include "simd/ops.h"

namespace dvm {
namespace {

template <class... T>
constexpr int kWidest = ((sizeof(T) == 8) || ...) ? 8 : 4;

class Prefetcher {
 public:
  DVM_INLINE void prepare(const Instruction& in, const Frame& frame) {
    for (int p = 0; p < in.prefetch_count; ++p) {
      const Cursor& cursor = frame.cursors[in.prefetches[p]];
      if (!cursor.ahead) continue;
      next_[count_] = uintptr_t(cursor.data) + (tile_origin(cursor, frame.tile) + cursor.ahead) * cursor.element_bytes;
      steps_[count_++] = kBlock * cursor.element_bytes;
    }
  }

  DVM_INLINE void next_block() {
    for (int p = 0; p < count_; next_[p] += steps_[p], ++p) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_[p]));
      __builtin_prefetch(reinterpret_cast<const void*>(next_[p] + 64));
    }
  }

 private:
  uintptr_t next_[kMaxPrefetches];
  int64_t steps_[kMaxPrefetches];
  int count_ = 0;
};

template <class Visit>
DVM_INLINE void for_each_block(int64_t length, Visit visit) {
  const int64_t last = length > kBlock ? length - kBlock : 0;
  for (int64_t at = 0;; at = last) {
    do visit(at);
    while ((at += kBlock) <= last);
    if (at >= length) return;
  }
}

template <class Op, int Cost, class Out, class... In>
class Mapping {
  static constexpr int kLanes = kVectorBytes / kWidest<Out, In...>;
  static constexpr bool kUnrolled = Cost < kSeries || (Cost == kSeries && kWidest<In...> == 4);

 public:
  static void handle(const Instruction& in, Frame& frame) { run(in, frame, std::index_sequence_for<In...>{}); }

 private:
  template <size_t... K>
  static DVM_INLINE void run(const Instruction& in, Frame& frame, std::index_sequence<K...>) {
    const Register* const sources[] = {frame.registers + in.sources[K]...};
    Register& result = frame.registers[in.result];
    const bool apart = (sources[K]->skip | ...);
    Out* to;
    int64_t rows, length, to_pitch;
    if ((!sources[K]->step && ...)) {
      to = claim_home<Out>(result);
      result.step = 0, result.skip = apart ? kBlock : 0;
      rows = apart ? frame.tile.rows : 1, length = to_pitch = kBlock;
    } else if (apart && (repeats_a_row(*sources[K], frame.tile) && ...)) {
      to = claim_home<Out>(result);
      rows = 1, length = to_pitch = frame.tile.columns, result.skip = -length;
    } else {
      to = claim_destination<Out>(in, frame);
      rows = apart || result.skip ? frame.tile.rows : 1;
      length = rows > 1 ? frame.tile.columns : frame.tile.count;
      to_pitch = length + result.skip;
    }
    const char* from[] = {static_cast<const char*>(sources[K]->data)...};
    const int64_t pitches[] = {((sources[K]->step ? length : 0) + sources[K]->skip) * int64_t(sizeof(In))...};
    const int64_t masks[] = {-int64_t(sources[K]->step != 0)...};
    Prefetcher prefetcher;
    if constexpr (Cost > kCheap) prefetcher.prepare(in, frame);
    for (; rows; --rows, to += to_pitch, ((from[K] += pitches[K]), ...)) {
      for_each_block(length, [&](int64_t at) __attribute__((always_inline)) {
        prefetcher.next_block();
        write_block(to + at, [&](int lane) __attribute__((always_inline)) {
          return Op::apply(load<Vec<In, kLanes>>(from[K] + ((at & masks[K]) + lane) * sizeof(In))...);
        });
      });
    }
  }

  template <class Compute>
  static DVM_INLINE void write_block(Out* to, Compute compute) {
    if constexpr (kUnrolled) {
      // Storing last lets the compiler interleave the vectors' dependency chains.
      Vec<Out, kLanes> block[kBlock / kLanes];
#pragma GCC unroll 16
      for (int v = 0; v < kBlock / kLanes; ++v) block[v] = compute(v * kLanes);
#pragma GCC unroll 16
      for (int v = 0; v < kBlock / kLanes; ++v) store(to + v * kLanes, block[v]);
    } else {
#pragma GCC unroll 1
      for (int lane = 0; lane < kBlock; lane += kLanes) store(to + lane, compute(lane));
    }
  }
};

template <class Op, int Cost, class Out, class... In>
void add(OpcodeTable& table, const char* name) {
  const Handler handler = Mapping<Op, Cost, Held<Out>, Held<In>...>::handle;
  declare<Out, In...>(table, name, Kind::kCompute, handler, Cost).leaves_memory_idle = Cost > kCheap;
}

}  // namespace
}  // namespace dvm
