// The loop of an instruction that computes one register from others, lane by lane.
#pragma once

#include "handlers/handlers.h"
#include "handlers/widener.h"
#include "math/ops.h"

namespace dvm {
namespace {

#ifdef DVM_SOFTWARE_FMA
constexpr bool kIsLastResort = true;  // few processors need this build, so it is kept small
#else
constexpr bool kIsLastResort = false;
#endif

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

// `Likely` has a bit for each operand that is often the same along a row. Floats, which take most of
// the time, get a loop for each set of those, in which they stay in the processor's registers.
template <class Op, int Cost, int Likely, class Out, class... In>
class Mapping {
  static constexpr auto kOperands = std::index_sequence_for<In...>{};
  static constexpr int kCount = sizeof...(In), kAll = (1 << kCount) - 1, kLanes = kVectorBytes / kWidest<Out, In...>;
  static constexpr bool kUnrolled = Cost < kSeries || (Cost == kSeries && kWidest<In...> == 4);
  static constexpr bool kSpecialised =
      !kIsLastResort && kUnrolled && kWidest<Out, In...> == 4 && (std::is_same_v<In, float> || ...);

 public:
  static constexpr bool kWidens = kHasWidener && kSpecialised;

  static void handle(const Instruction& in, Frame& frame) {
    if constexpr (kWidens)
      for (int k = 0; k < kCount; ++k)
        if (frame.registers[in.sources[k]].narrow) return handle_narrow(in, frame);
    Mapping().template run<false>(in, frame, kOperands);
  }

 private:
  static __attribute__((noinline)) void handle_narrow(const Instruction& in, Frame& frame) {
    Mapping().template run<true>(in, frame, kOperands);
  }

  template <bool Narrow, class T>
  static DVM_INLINE Vec<T, kLanes> read(const Widener& widener, const char* from, int64_t at) {
    if constexpr (Narrow && std::is_same_v<T, float>) {
      return widener(from, at);
    } else {
      return load<Vec<T, kLanes>>(from + at * sizeof(T));
    }
  }

  template <bool Narrow, size_t... K>
  DVM_INLINE void run(const Instruction& in, Frame& frame, std::index_sequence<K...>) {
    const Register* const sources[] = {frame.registers + in.sources[K]...};
    Register& result = frame.registers[in.result];
    const int uniform = ((!sources[K]->step << K) | ...);
    const bool apart = (sources[K]->skip | ...);
    if (uniform == kAll) {
      to_ = claim_home<Out>(result);
      result.step = 0, result.skip = apart ? kBlock : 0;
      rows_ = apart ? frame.tile.rows : 1, length_ = to_pitch_ = kBlock;
    } else {
      to_ = claim_destination<Out>(in, frame);
      rows_ = apart || result.skip ? frame.tile.rows : 1;
      length_ = rows_ > 1 ? frame.tile.columns : frame.tile.count;
      to_pitch_ = length_ + result.skip;
    }
    ((from_[K] = static_cast<const char*>(sources[K]->data)), ...);
    ((pitches_[K] = ((sources[K]->step ? length_ : 0) + sources[K]->skip) *
                    (Narrow ? element_bytes<In>(*sources[K]) : int64_t(sizeof(In)))),
     ...);
    const Widener wideners[] = {Widener(*sources[K])...};

    Prefetcher prefetcher;
    if constexpr (Cost > kCheap) prefetcher.prepare(in, frame);
    if constexpr (kSpecialised)
      if (uniform != kAll && !(uniform & ~Likely))
        return run_with<Narrow, Likely>(uniform, wideners, prefetcher, kOperands);
    const int64_t masks[] = {-int64_t(sources[K]->step != 0)...};
    for (; rows_; --rows_, to_ += to_pitch_, ((from_[K] += pitches_[K]), ...)) {
      for_each_block(length_, [&](int64_t at) __attribute__((always_inline)) {
        prefetcher.next_block();
        write_block(to_ + at, [&](int lane) __attribute__((always_inline)) {
          return Op::apply(read<Narrow, In>(wideners[K], from_[K], (at & masks[K]) + lane)...);
        });
      });
    }
  }

  template <bool Narrow, int Uniform, size_t... K>
  DVM_INLINE void run_with(int uniform, const Widener* wideners, Prefetcher& prefetcher, std::index_sequence<K...>) {
    if constexpr (Uniform != 0)
      if (uniform != Uniform) return run_with<Narrow, (Uniform - 1) & Likely>(uniform, wideners, prefetcher, kOperands);
    if constexpr (Uniform != kAll) {
      for (; rows_; --rows_, to_ += to_pitch_, ((from_[K] += pitches_[K]), ...)) {
        const Floats same[] = {load<Floats>(from_[K])...};
        for_each_block(length_, [&](int64_t at) __attribute__((always_inline)) {
          prefetcher.next_block();
          write_block(to_ + at, [&](int lane) __attribute__((always_inline)) {
            return Op::apply(Uniform >> K & 1 ? (Vec<In>)same[K]
                                              : read<Narrow, In>(wideners[K], from_[K], at + lane)...);
          });
        });
      }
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

  Out* to_;
  const char* from_[kCount];
  int64_t rows_, length_, to_pitch_, pitches_[kCount];
};

template <class Op, int Cost, class Out, class... In>
void add(OpcodeTable& table, const char* name) {
  constexpr int all_but_the_first = (1 << sizeof...(In)) - 2;  // the assembler sees to that order where it may
  using Loop = Mapping<Op, Cost, all_but_the_first, Held<Out>, Held<In>...>;
  Opcode& opcode = declare<Out, In...>(table, name, Kind::kCompute, Loop::handle, Cost);
  opcode.leaves_memory_idle = Cost > kCheap, opcode.widens = Loop::kWidens;
}

}  // namespace
}  // namespace dvm
