// Instructions that add a tile to a reduction.
#include "handlers/handlers.h"
#include "handlers/reducers.h"

namespace dvm {
namespace {

template <class Reduction, class T = typename Reduction::Value>
void reduce_tile(const Instruction& in, Frame& frame) {
  const Rows<T> rows = rows_of<T>(frame.registers[in.sources[0]], frame);
  const auto term = [&](int64_t r, int64_t c) { return load<Vec<T>>(rows.first + r * rows.pitch + c); };
  using Lanes = reducer::Lanes<Reduction>;
  constexpr int width = kLanes<typename Lanes::V>;
  const Tile tile = frame.tile;
  auto* totals =
      reinterpret_cast<typename Reduction::Accumulator*>(frame.accumulators + in.operand * frame.accumulator_pitch);
  const auto add_block = [&](Lanes& lanes, int64_t r, int64_t c) __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (int v = 0; v < Lanes::kVectors; ++v) lanes.add(v, term(r, c + v * width));
  };
  const auto add_tail = [&](Lanes& lanes, int64_t r, reducer::Tail tail) __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (int v = 0; v < Lanes::kVectors; ++v) lanes.add_tail(tail, v, term(r, tail.start + v * width));
  };
  const reducer::Tail tail(tile.columns);
  if (frame.across && 2 * tile.columns <= kBlock) {
    // Such short rows follow one another in a register, so a block that starts at one takes in the next.
    const int64_t abreast = kBlock / tile.columns;
    for (int64_t r = 0; r < tile.rows;) {
      Lanes lanes;
      for (int block = 0; block < kFoldedRows && r < tile.rows; ++block, r += abreast) {
        if (r + abreast <= tile.rows) {
          add_block(lanes, r, 0);
        } else {
          add_tail(lanes, r, reducer::Tail((tile.rows - r) * tile.columns));
        }
      }
      lanes.join_rows(totals + tile.column, abreast, tile.columns);
    }
    return;
  }
  if (frame.across) {
    for (int64_t first = 0; first < tile.rows; first += kFoldedRows) {
      const int64_t end = first + kFoldedRows < tile.rows ? first + kFoldedRows : tile.rows;
      for (int64_t c = 0; c < tile.columns; c += kBlock) {
        Lanes lanes;
        for (int64_t r = first; r < end; ++r) add_block(lanes, r, tail.moved(c));
        lanes.join_columns(totals + tile.column, c, tail);
      }
    }
    return;
  }
  for (int64_t r = 0; r < tile.rows; ++r) {
    Lanes lanes;
    int64_t c = 0;
    for (; c + kBlock <= tile.columns; c += kBlock) add_block(lanes, r, c);
    if (c < tile.columns) add_tail(lanes, r, tail);
    Reduction::absorb(totals[tile.row + r], lanes.fold());
  }
}

template <class Reduction>
void add(OpcodeTable& table, const char* name) {
  using T = typename Reduction::Value;
  using Accumulator = typename Reduction::Accumulator;
  static_assert(sizeof(Accumulator) <= kAccumulatorBytes);
  Reducer& reducer = declare<T, T>(table, name, Kind::kReduce, reduce_tile<Reduction>).reducer;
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
  add<reducer::sum<T>>(table, "sum"), add<reducer::prod<T>>(table, "prod");
  add<reducer::max<T>>(table, "max"), add<reducer::min<T>>(table, "min");
}

}  // namespace

void DVM_ISA::add_reductions(OpcodeTable& table) {
  add_all<float>(table), add_all<double>(table), add_all<int32_t>(table), add_all<int64_t>(table);
}

}  // namespace dvm
