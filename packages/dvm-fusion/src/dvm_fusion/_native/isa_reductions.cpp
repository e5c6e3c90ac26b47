// Instructions that add a tile to a reduction.
#include "handlers.h"
#include "reducers.h"

namespace dvm {
namespace {

template <class Reduction, class T>
DVM_INLINE T fold_row(const T* from, int64_t count) {
  using Lanes = reducer::Lanes<Reduction>;
  using V = Vec<T>;
  Lanes lanes;
  for (; count >= kBlock; count -= kBlock, from += kBlock)
#pragma GCC unroll 16
    for (int v = 0; v < Lanes::kVectors; ++v) lanes.add(v, load<V>(from + v * kLanes<V>));
  if (count)
#pragma GCC unroll 16
    for (int v = 0; v < Lanes::kVectors; ++v) lanes.add_first(count, v, load<V>(from + v * kLanes<V>));
  return lanes.fold();
}

template <class Reduction>
void add(OpcodeTable& table, const char* name) {
  using T = typename Reduction::Value;
  using Accumulator = typename Reduction::Accumulator;
  static_assert(sizeof(Accumulator) <= kAccumulatorBytes);

  const Handler handler = [](const Instruction& in, Frame& frame) {
    const Tile tile = frame.tile;
    const T* __restrict from = expanded<T>(frame.registers[in.sources[0]], frame);
    auto* __restrict totals = reinterpret_cast<Accumulator*>(frame.accumulators + in.operand * frame.accumulator_pitch);
    for (int64_t r = 0; r < tile.rows; ++r, from += tile.columns) {
      if (frame.across) {
        for (int64_t c = 0; c < tile.columns; ++c) Reduction::absorb(totals[c], from[c]);
      } else {
        Reduction::absorb(totals[tile.row + r], fold_row<Reduction>(from, tile.columns));
      }
    }
  };
  Reducer& reducer = declare<T, T>(table, name, Kind::kReduce, handler).reducer;
  reducer.reset = [](void* totals, int64_t count) {
    for (int64_t i = 0; i < count; ++i) static_cast<Accumulator*>(totals)[i] = Reduction::kIdentity;
  };
  reducer.merge = [](void* totals, const void* later, int64_t count) {
    for (int64_t i = 0; i < count; ++i)
      Reduction::absorb(static_cast<Accumulator*>(totals)[i], static_cast<const Accumulator*>(later)[i]);
  };
  reducer.finish = [](void* values, const void* totals, int64_t count) {
    for (int64_t i = 0; i < count; ++i)
      static_cast<T*>(values)[i] = Reduction::finish(static_cast<const Accumulator*>(totals)[i]);
  };
}

template <class T>
void add_all(OpcodeTable& table) {
  add<reducer::sum<T>>(table, "sum");
  add<reducer::prod<T>>(table, "prod");
  add<reducer::max<T>>(table, "max");
  add<reducer::min<T>>(table, "min");
}

}  // namespace

void DVM_ISA::add_reductions(OpcodeTable& table) {
  add_all<float>(table), add_all<double>(table), add_all<int32_t>(table), add_all<int64_t>(table);
}

}  // namespace dvm
