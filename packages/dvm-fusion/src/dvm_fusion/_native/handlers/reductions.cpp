// Instructions that add a tile to a reduction.
#include "handlers/handlers.h"
#include "handlers/reducers.h"
#include "handlers/widener.h"
#include "math/formulas.h"

namespace dvm {
namespace {

// `term(row, column)` is a vector of what is reduced.
template <class Reduction, class Term>
DVM_INLINE void reduce_tile(const Instruction& in, const Frame& frame, Term term) {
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
      for (int block = 0; block < reducer::kFoldedRows && r < tile.rows; ++block, r += abreast) {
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
    for (int64_t first = 0; first < tile.rows; first += reducer::kFoldedRows) {
      const int64_t end = first + reducer::kFoldedRows < tile.rows ? first + reducer::kFoldedRows : tile.rows;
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

template <class T>
constexpr bool kWidens = kHasWidener && std::is_same_v<T, float>;

// The terms of a float register that may be narrow, or the same along a row.
DVM_INLINE auto widened(const Register& r, const Tile& tile) {
  const auto [first, pitch] = rows_as_held<char>(r, tile);
  return [first = first, pitch = pitch, along = -int64_t(r.step != 0), widener = Widener(r)](
             int64_t row, int64_t column) { return widener(first, row * pitch + (column & along)); };
}

template <class Reduction, class T>
void reduce_register(const Instruction& in, Frame& frame) {
  const Register& source = frame.registers[in.sources[0]];
  if constexpr (kWidens<T>)
    if (source.narrow) return reduce_tile<Reduction>(in, frame, widened(source, frame.tile));
  const Rows<T> rows = rows_of<T>(source, frame);
  reduce_tile<Reduction>(in, frame,
                         [&](int64_t r, int64_t c) { return load<Vec<T>>(rows.first + r * rows.pitch + c); });
}

// A superinstruction: the terms are computed on the way, and never stored.
template <class Reduction, class Op, class T>
void reduce_results(const Instruction& in, Frame& frame) {
  const Register &first = frame.registers[in.sources[0]], &second = frame.registers[in.sources[1]];
  if constexpr (kWidens<T>) {
    if (first.narrow || second.narrow) {
      const auto a = widened(first, frame.tile), b = widened(second, frame.tile);
      return reduce_tile<Reduction>(in, frame, [&](int64_t r, int64_t c) { return Op::apply(a(r, c), b(r, c)); });
    }
  }
  const Rows<T> a = rows_of<T>(first, frame), b = rows_as_held<T>(second, frame.tile);
  const auto run = [&](int64_t along) __attribute__((always_inline)) {
    reduce_tile<Reduction>(in, frame, [&](int64_t r, int64_t c) {
      return Op::apply(load<Vec<T>>(a.first + r * a.pitch + c), load<Vec<T>>(b.first + r * b.pitch + c * along));
    });
  };
  second.step ? run(1) : run(0);
}

template <class Reduction, class... Sources>
void add(OpcodeTable& table, const char* name, Handler handler) {
  using T = typename Reduction::Value;
  using Accumulator = typename Reduction::Accumulator;
  static_assert(sizeof(Accumulator) <= kAccumulatorBytes);
  Opcode& opcode = declare<T, Sources...>(table, name, Kind::kReduce, handler, sizeof...(Sources));
  opcode.widens = kWidens<T>;
  Reducer& reducer = opcode.reducer;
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

struct Summing {
  static constexpr const char* kName = "sum";
};

template <class Formula, class T>
void add_sum_of(OpcodeTable& table) {
  const char* name = formula::kNameOf<formula::Call<Summing, Formula>>.text;
  add<reducer::sum<T>, T, T>(table, name, reduce_results<reducer::sum<T>, Formula, T>);
}

template <class T>
void add_all(OpcodeTable& table) {
  add<reducer::sum<T>, T>(table, "sum", reduce_register<reducer::sum<T>, T>);
  add<reducer::prod<T>, T>(table, "prod", reduce_register<reducer::prod<T>, T>);
  add<reducer::max<T>, T>(table, "max", reduce_register<reducer::max<T>, T>);
  add<reducer::min<T>, T>(table, "min", reduce_register<reducer::min<T>, T>);
  if constexpr (std::is_floating_point_v<T>) {
    using namespace formula;
    add_sum_of<Mul<V<0>, V<1>>, T>(table);
    add_sum_of<Mul<Sub<V<0>, V<1>>, Sub<V<0>, V<1>>>, T>(table);
  }
}

}  // namespace

void DVM_ISA::add_reductions(OpcodeTable& table) {
  add_all<float>(table), add_all<double>(table), add_all<int32_t>(table), add_all<int64_t>(table);
}

}  // namespace dvm
