// What the handlers have in common. They are compiled once for each instruction set, DVM_ISA.
#pragma once

#include "machine.h"
#include "simd.h"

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
  const Type sources[] = {kType<Sources>..., Type::kNone, Type::kNone, Type::kNone, Type::kNone};
  return table.opcodes[table.count++] = {
             name, kind, kType<Result>, {sources[0], sources[1], sources[2], sources[3]}, cost, handler, {}, {}};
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
  r.step = 0;
}

template <class T>
DVM_INLINE T* claim_home(Register& r) {
  r.data = r.home;
  r.step = kBlock;
  return static_cast<T*>(r.home);
}

// A register's tile with every element written out.
template <class T>
DVM_INLINE const T* expanded(const Register& r, Frame& frame) {
  const T* data = static_cast<const T*>(r.data);
  if (r.step) return data;
  fill(static_cast<T*>(frame.spare), *data, frame.tile.count);
  return static_cast<const T*>(frame.spare);
}

DVM_INLINE int64_t corner(const Cursor& cursor, const Tile& tile) {
  return cursor.origin + tile.row * cursor.row_stride + tile.column * cursor.column_stride;
}

DVM_INLINE bool within(int64_t offset, int64_t span) { return uint64_t(offset) < uint64_t(span); }

DVM_INLINE bool covers(int64_t first, int64_t down, int64_t along, int64_t span) {
  return within(first, span) && within(first + down, span) && within(first + along, span) &&
         within(first + down + along, span);
}

DVM_INLINE bool in_order(const Cursor& cursor, const Tile& tile) {
  return cursor.column_stride == 1 && (tile.rows == 1 || cursor.row_stride == tile.columns);
}

DVM_INLINE void* kept_tile(const Instruction& in, const Frame& frame) {
  return frame.kept + in.operand * frame.kept_pitch;
}

// Where an instruction writes a whole tile: if it can, where the next one would copy it to.
template <class T>
DVM_INLINE T* claim_destination(const Instruction& in, Frame& frame) {
  Register& r = frame.registers[in.result];
  T* to = claim_home<T>(r);
  if (!in.aimed) return to;
  const Instruction& next = (&in)[1];
  if (next.opcode->kind == Kind::kKeep) {
    to = static_cast<T*>(kept_tile(next, frame));
  } else if (const Cursor& cursor = frame.cursors[next.operand];
             frame.tile.reach == frame.tile.count && in_order(cursor, frame.tile)) {
    to = static_cast<T*>(cursor.data) + corner(cursor, frame.tile);
  }
  r.data = to;
  return to;
}

}  // namespace
}  // namespace dvm
