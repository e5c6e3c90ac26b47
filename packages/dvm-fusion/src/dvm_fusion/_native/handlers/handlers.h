// What the handlers have in common. They are compiled once for each instruction set, DVM_ISA.
#pragma once

#include "simd/simd.h"
#include "vm/machine.h"

namespace dvm {
namespace {

struct Bool;  // tells a mask from an int32 in a signature

template <class T>
using Held = std::conditional_t<std::is_same_v<T, Bool>, int32_t, T>;

template <class T>
constexpr Type kType = std::is_same_v<T, float>     ? Type::kFloat
                       : std::is_same_v<T, double>  ? Type::kDouble
                       : std::is_same_v<T, int32_t> ? Type::kInt
                       : std::is_same_v<T, int64_t> ? Type::kLong
                       : std::is_same_v<T, Bool>    ? Type::kBool
                                                    : Type::kNone;

template <class Result, class... Sources>
Opcode& declare(OpcodeTable& table, const char* name, Kind kind, Handler handler, int cost = 1) {
  if (table.count == OpcodeTable::kCapacity) __builtin_trap();
  static_assert(sizeof...(Sources) <= kMaxSources);
  Opcode& opcode =
      table.opcodes[table.count++] = {name, kind, kType<Result>, {kType<Sources>...}, cost, false, handler, {}, {}};
  for (int k = sizeof...(Sources); k < kMaxSources; ++k) opcode.sources[k] = Type::kNone;
  return opcode;
}

// May write up to a vector past `count`, which a register's buffer allows for.
template <class T>
DVM_INLINE void fill(T* to, T value, int64_t count) {
  const auto lanes = splat<Vec<T>>(value);
  for (int64_t i = 0; i < count; i += kLanes<Vec<T>>) store(to + i, lanes);
}

template <class T>
DVM_INLINE void set_uniform(Register& r, T value) {
  fill(static_cast<T*>(r.home), value, kBlock);
  r.data = r.home;
  r.step = r.skip = 0;
  r.loader = nullptr;
}

// Whether a register's rows may lie apart.
DVM_INLINE bool has_long_rows(const Tile& tile) { return tile.rows > 1 && tile.columns >= kBlock; }

// Whether it holds one row, which stands for all.
DVM_INLINE bool repeats_a_row(const Register& r, const Tile& tile) { return r.skip == (r.step ? -tile.columns : 0); }

// Gives each row one value, `value_of(row)`.
template <class T, class ValueOf>
DVM_INLINE void set_by_row(Register& r, const Tile& tile, ValueOf value_of) {
  T* to = claim_home<T>(r);
  if (has_long_rows(tile)) r.step = 0, r.skip = kBlock;
  const int64_t length = r.step ? tile.columns : kBlock;
  for (int64_t row = 0; row < tile.rows; ++row) fill<T>(to + row * length, value_of(row), length);
}

template <class T>
struct Rows {
  const T* first;
  int64_t pitch;
};

template <class T>
DVM_INLINE Rows<T> rows_as_held(const Register& r, const Tile& tile) {
  return {static_cast<const T*>(r.data), (r.step ? tile.columns : 0) + r.skip};
}

// A register's tile with every element written out, row after row.
template <class T>
DVM_INLINE const T* expanded(const Register& r, Frame& frame) {
  const Tile tile = frame.tile;
  const auto [from, pitch] = rows_as_held<T>(r, tile);
  T* const to = static_cast<T*>(frame.spare);
  if (!r.skip) return r.step ? from : (fill(to, *from, tile.count), to);
  for (int64_t row = 0; row < tile.rows; ++row) {
    if (r.step) std::memcpy(to + row * tile.columns, from + row * pitch, tile.columns * sizeof(T));
    if (!r.step) fill(to + row * tile.columns, from[row * pitch], tile.columns);
  }
  return to;
}

// The same, but the rows may stay apart.
template <class T>
DVM_INLINE Rows<T> rows_of(const Register& r, Frame& frame) {
  return r.step ? rows_as_held<T>(r, frame.tile) : Rows<T>{expanded<T>(r, frame), frame.tile.columns};
}

// Where an instruction writes a whole tile: if it can, where the next one would copy it to.
template <class T>
DVM_INLINE T* claim_destination(const Instruction& in, Frame& frame) {
  Register& r = frame.registers[in.result];
  T* to = claim_home<T>(r);
  if (!in.forwarded) return to;
  const Instruction& next = (&in)[1];
  if (next.opcode->kind == Kind::kKeep) {
    to = static_cast<T*>(kept_tile(next, frame));
  } else if (const Cursor& cursor = frame.cursors[next.operand]; cursor.column_stride == 1) {
    const Tile& tile = frame.tile;
    // A block that is moved back is computed twice, which an update in place would notice.
    if (tile.columns < kBlock || (cursor.updated && tile.columns % kBlock)) return to;
    to = static_cast<T*>(cursor.data) + tile_origin(cursor, tile);
    r.skip = tile.rows > 1 ? cursor.row_stride - tile.columns : 0;
  }
  r.data = to;
  return to;
}

}  // namespace
}  // namespace dvm
