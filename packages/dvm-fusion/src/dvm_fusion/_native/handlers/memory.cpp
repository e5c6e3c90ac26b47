// Instructions that bring values into registers and take them out again.
#include "handlers/handlers.h"
#include "simd/formats.h"
#include "simd/transpose.h"

namespace dvm {
namespace {

constexpr int kShortRow = 8;  // below this, looping down the columns has less overhead

template <class Format>
constexpr bool kTransposable = Format::kAsIs && sizeof(typename Format::Value) == 4;

// Elements outside the tensor read as zero. Only the unused side of a `where` gets there.
template <class Format>
void read_clipped(typename Format::Value* to, const Cursor& cursor, int64_t first, const Tile& tile) {
  const auto* data = static_cast<const typename Format::Stored*>(cursor.data);
  const int64_t columns = tile.columns, stride = cursor.column_stride, span = cursor.span;
  for (int64_t r = 0; r < tile.rows; ++r, to += columns, first += cursor.row_stride) {
    if (stride == 1 && (first <= -columns || first >= span)) {
      fill<typename Format::Value>(to, 0, columns);
    } else if (stride == 1) {
      const int64_t begin = first < 0 ? -first : 0, end = first + columns > span ? span - first : columns;
      fill<typename Format::Value>(to, 0, begin);
      format::read_run<Format>(to + begin, data + (first + begin), end - begin);
      fill<typename Format::Value>(to + end, 0, columns - end);
    } else {
      for (int64_t c = 0, at = first; c < columns; ++c, at += stride)
        to[c] = within(at, span) ? Format::read(data[at]) : 0;
    }
  }
}

// The compiler turns a stride that it knows into shuffles. These come of flips, pairs and colour channels.
template <class Format>
DVM_INLINE void read_strided(typename Format::Value* __restrict to, const typename Format::Stored* __restrict from,
                             int64_t stride, int64_t count) {
  const auto read = [&](int64_t known) __attribute__((always_inline)) {
    for (int64_t i = 0; i < count; ++i) to[i] = Format::read(from[i * known]);
  };
  if (!std::is_same_v<typename Format::Value, float>) return read(stride);
  stride == -1 ? read(-1) : stride == 2 ? read(2) : stride == 3 ? read(3) : stride == 4 ? read(4) : read(stride);
}

// Repeats the first `period` elements. It may write up to a vector past `count`.
template <class T>
DVM_INLINE void repeat(T* to, int64_t period, int64_t count) {
  constexpr int lanes = kLanes<Vec<T>>;
  int64_t distance = period, at = period;
  while (distance < 4 * lanes) distance += period;
  for (; at < count && at < distance; ++at) to[at] = to[at - period];
  for (; at < count; at += lanes) store(to + at, load<Vec<T>>(to + at - distance));
}

// A tile that lies inside its tensor, but not in order.
template <class Format>
void read_rows(Register& result, const typename Format::Stored* __restrict from, const Cursor& cursor, Tile tile) {
  using T = typename Format::Value;
  const int64_t down = cursor.row_stride, along = cursor.column_stride, columns = tile.columns;
  if (along == 0) return set_by_row<T>(result, tile, [&](int64_t r) { return Format::read(from[r * down]); });
  T* __restrict const to = claim_home<T>(result);
  if (Format::kAsIs && along == 1 && has_long_rows(tile)) {
    result.data = from, result.skip = down - columns;
    return;
  }
  const int64_t rows = down ? tile.rows : 1;
  if constexpr (kTransposable<Format>) {
    if (down == 1 && rows >= kSquare && columns >= kSquare) return transpose(to, columns, from, along, rows, columns);
    if (down == 1 && is_few(rows) && along == rows) return separate(to, from, rows, columns);
    if (down == 1 && is_few(columns)) return interleave(to, from, along, columns, rows);
  }
  if (along == 1 && columns >= kShortRow) {
    for (int64_t r = 0; r < rows; ++r) format::read_run<Format>(to + r * columns, from + r * down, columns);
  } else if (columns < kShortRow) {
    for (int64_t c = 0; c < columns; ++c)
      for (int64_t r = 0; r < rows; ++r) to[r * columns + c] = Format::read(from[r * down + c * along]);
  } else {
    for (int64_t r = 0; r < rows; ++r) read_strided<Format>(to + r * columns, from + r * down, along, columns);
  }
  if (rows == tile.rows) return;
  if (!has_long_rows(tile)) return repeat(to, columns, tile.count);
  result.skip = -columns;
}

template <class Format>
DVM_INLINE void read_tile(Register& r, const Cursor& cursor, int64_t first, const Tile& tile) {
  using T = typename Format::Value;
  const auto* data = static_cast<const typename Format::Stored*>(cursor.data);
  if (in_order(cursor, tile) && covers(first, 0, tile.reach - 1, cursor.span)) {
    T* const home = claim_home<T>(r);
    if constexpr (Format::kAsIs) {
      r.data = data + first;
    } else {
      format::read_run<Format>(home, data + first, tile.count);
    }
    return;
  }
  const int64_t down = (tile.rows - 1) * cursor.row_stride, along = (tile.columns - 1) * cursor.column_stride;
  if (!down && !along) return set_uniform<T>(r, within(first, cursor.span) ? Format::read(data[first]) : 0);
  if (!covers(first, down, along, cursor.span)) return read_clipped<Format>(claim_home<T>(r), cursor, first, tile);
  if (in_order(cursor, tile)) return format::read_run<Format>(claim_home<T>(r), data + first, tile.count);
  read_rows<Format>(r, data + first, cursor, tile);
}

template <class Format>
void load_tile(const Instruction& in, Frame& frame) {
  const Cursor& cursor = frame.cursors[in.operand];
  const Tile& tile = frame.tile;
  const int64_t first = tile_origin(cursor, tile);
  Register& r = frame.registers[in.result];
  if (r.loader == &in && r.loaded_from == first && r.loaded_rows == tile.rows && r.loaded_columns == tile.columns)
    return;
  read_tile<Format>(r, cursor, first, tile);
  if (in.recurs && !cursor.updated)
    r.loader = &in, r.loaded_from = first, r.loaded_rows = tile.rows, r.loaded_columns = tile.columns;
}

// Whether a row that is moved by these offsets lies in one piece inside its tensor.
DVM_INLINE bool is_one_run(const Cursor& cursor, int64_t first, const int64_t* moves, int64_t along, int64_t columns) {
  if (cursor.column_stride != 1 || moves[(columns - 1) * along] != *moves) return false;
  int64_t differences = 0;
  for (int64_t c = 0; c < columns * along; ++c) differences |= moves[c] ^ moves[0];
  return !differences && covers(first + *moves, 0, columns - 1, cursor.span);
}

template <class Visit>
DVM_INLINE void for_each_place(const Cursor& cursor, int64_t first, const int64_t* moves, int64_t along,
                               int64_t columns, Visit visit) {
  const auto run = [&](int64_t stride, int64_t step) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int64_t c = 0; c < columns; ++c) {
      const int64_t at = first + c * stride + moves[c * step];
      visit(c, at, within(at, cursor.span));
    }
  };
  along && !cursor.column_stride ? run(0, 1) : run(cursor.column_stride, along);
}

// A load whose element offsets are moved by a register's.
template <class Format>
void gather_tile(const Instruction& in, Frame& frame) {
  const Cursor cursor = frame.cursors[in.operand];
  const Tile tile = frame.tile;
  const Register& source = frame.registers[in.sources[0]];
  auto [moves, pitch] = rows_as_held<int64_t>(source, tile);
  const int64_t along = source.step != 0;
  int64_t first = tile_origin(cursor, tile);
  if (!along && !pitch) return read_tile<Format>(frame.registers[in.result], cursor, first + *moves, tile);
  const auto* data = static_cast<const typename Format::Stored*>(cursor.data);
  auto* to = claim_home<typename Format::Value>(frame.registers[in.result]);
  for (int64_t r = 0; r < tile.rows; ++r, first += cursor.row_stride, to += tile.columns, moves += pitch) {
    if (is_one_run(cursor, first, moves, along, tile.columns)) {
      format::read_run<Format>(to, data + (first + *moves), tile.columns);
      continue;
    }
    for_each_place(cursor, first, moves, along, tile.columns, [&](int64_t c, int64_t at, bool is_inside) {
      to[c] = __builtin_expect(is_inside, 1) ? Format::read(data[at]) : 0;
    });
  }
}

// The planner has checked that every store stays inside its tensor.
template <class Format>
void store_tile(const Instruction& in, Frame& frame) {
  const Cursor& cursor = frame.cursors[in.operand];
  const Tile& tile = frame.tile;
  auto* to = static_cast<typename Format::Stored*>(cursor.data) + tile_origin(cursor, tile);
  const Register& source = frame.registers[in.sources[0]];
  const int64_t rows = tile.rows, columns = tile.columns, down = cursor.row_stride, along = cursor.column_stride;
  if (!source.step && !source.skip && in_order(cursor, tile)) {
    const auto value = Format::write(*static_cast<const typename Format::Value*>(source.data));
    for (int64_t i = 0, count = tile.count; i < count; ++i) to[i] = value;
    return;
  }
  const auto [from, pitch] = rows_of<typename Format::Value>(source, frame);
  if (static_cast<const void*>(from) == to && along == 1 && (rows == 1 || pitch == down)) return;
  if constexpr (kTransposable<Format>) {
    if (down == 1 && rows >= kSquare && columns >= kSquare) return transpose(to, along, from, pitch, columns, rows);
    if (down == 1 && is_few(rows) && along == rows) return interleave(to, from, pitch, rows, columns);
  }
  if (in_order(cursor, tile) && pitch == columns) {
    format::write_run<Format>(to, from, tile.count);
  } else if (columns < kShortRow) {
    for (int64_t c = 0; c < columns; ++c)
      for (int64_t r = 0; r < rows; ++r) to[r * down + c * along] = Format::write(from[r * pitch + c]);
  } else if (along == 1) {
    for (int64_t r = 0; r < rows; ++r) format::write_run<Format>(to + r * down, from + r * pitch, columns);
  } else {
    for (int64_t r = 0; r < rows; ++r)
      for (int64_t c = 0; c < columns; ++c) to[r * down + c * along] = Format::write(from[r * pitch + c]);
  }
}

#define DVM_COMBINATION(name, ...)         \
  struct name {                            \
    template <class T>                     \
    static DVM_INLINE T next(T old, T x) { \
      return __VA_ARGS__;                  \
    }                                      \
  };
DVM_COMBINATION(Sum, old + x)
DVM_COMBINATION(Product, old* x)
DVM_COMBINATION(Highest, (x > old) | (x != x) ? x : old)
DVM_COMBINATION(Lowest, (x < old) | (x != x) ? x : old)

// A store whose element offsets are moved by a register's. After a bad index, those mean nothing.
// `Combine` makes the new element from the old one, unless it is void.
template <class Format, class Combine>
void scatter_tile(const Instruction& in, Frame& frame) {
  if (frame.failure.fault != Fault::kNone) return;
  const Cursor cursor = frame.cursors[in.operand];
  const Tile tile = frame.tile;
  const Register& offsets = frame.registers[in.sources[1]];
  auto [from, pitch] = rows_of<typename Format::Value>(frame.registers[in.sources[0]], frame);
  auto [moves, move_pitch] = rows_as_held<int64_t>(offsets, tile);
  const int64_t along = offsets.step != 0;
  auto* const data = static_cast<typename Format::Stored*>(cursor.data);
  int64_t first = tile_origin(cursor, tile);
  const auto put = [](typename Format::Stored& to, typename Format::Value x) {
    if constexpr (!std::is_void_v<Combine>) x = Combine::next(Format::read(to), x);
    to = Format::write(x);
  };
  for (int64_t r = 0; r < tile.rows; ++r, first += cursor.row_stride, from += pitch, moves += move_pitch) {
    if (!is_one_run(cursor, first, moves, along, tile.columns)) {
      for_each_place(cursor, first, moves, along, tile.columns,
                     [&, from = from](int64_t c, int64_t at, bool is_inside) {
                       if (__builtin_expect(is_inside, 1)) put(data[at], from[c]);
                     });
    } else if (auto* const to = data + (first + *moves); std::is_void_v<Combine>) {
      format::write_run<Format>(to, from, tile.columns);
    } else {
      for (int64_t c = 0; c < tile.columns; ++c) put(to[c], from[c]);
    }
  }
}

void index_tile(const Instruction& in, Frame& frame) {
  const Cursor cursor = frame.cursors[in.operand];
  const Tile tile = frame.tile;
  int64_t first = tile_origin(cursor, tile);
  if ((tile.rows == 1 || !cursor.row_stride) && (tile.columns == 1 || !cursor.column_stride))
    return set_uniform(frame.registers[in.result], first);
  Register& result = frame.registers[in.result];
  if (!cursor.column_stride)
    return set_by_row<int64_t>(result, tile, [&](int64_t r) { return first + r * cursor.row_stride; });
  int64_t* to = claim_home<int64_t>(result);
  if (!cursor.row_stride && has_long_rows(tile)) result.skip = -tile.columns;
  for (int64_t r = 0; r < (result.skip ? 1 : tile.rows); ++r, first += cursor.row_stride, to += tile.columns)
    for (int64_t c = 0; c < tile.columns; ++c) to[c] = first + c * cursor.column_stride;
}

// index < 0, which is how concatenation and padding choose a side.
void index_is_negative(const Instruction& in, Frame& frame) {
  const Cursor cursor = frame.cursors[in.operand];
  const Tile tile = frame.tile;
  int64_t first = tile_origin(cursor, tile);
  const int64_t down = (tile.rows - 1) * cursor.row_stride, along = (tile.columns - 1) * cursor.column_stride;
  const int corners = (first < 0) + (first + down < 0) + (first + along < 0) + (first + down + along < 0);
  if (corners % 4 == 0) return set_uniform<int32_t>(frame.registers[in.result], corners ? -1 : 0);
  int32_t* to = claim_home<int32_t>(frame.registers[in.result]);
  const bool alike = !cursor.row_stride && has_long_rows(tile);
  if (alike) frame.registers[in.result].skip = -tile.columns;
  for (int64_t r = 0; r < (alike ? 1 : tile.rows); ++r, first += cursor.row_stride, to += tile.columns) {
    if (cursor.column_stride == 1) {
      const int64_t negatives = first >= 0 ? 0 : first <= -tile.columns ? tile.columns : -first;
      fill(to, -1, negatives);
      fill(to + negatives, 0, tile.columns - negatives);
    } else {
      for (int64_t c = 0; c < tile.columns; ++c) to[c] = -(first + c * cursor.column_stride < 0);
    }
  }
}

template <class T>
void constant(const Instruction& in, Frame& frame) {
  const auto value = load<Scalar>(&in.operand);
  set_uniform(frame.registers[in.result], std::is_integral_v<T> ? T(value.integer) : T(value.real));
}

template <class T>
void scalar(const Instruction& in, Frame& frame) {
  set_uniform(frame.registers[in.result], load<T>(frame.scalars + in.operand));
}

template <class T>
void spread(const Instruction& in, Frame& frame) {
  const Register& source = frame.registers[in.sources[0]];
  Register& r = frame.registers[in.result];
  const T* values = static_cast<const T*>(source.data);
  const Tile tile = frame.tile;
  if (!source.step) return set_uniform(r, *values);
  if (!frame.across && tile.rows == 1) return set_uniform(r, values[tile.row]);
  if (!frame.across) return set_by_row<T>(r, tile, [&](int64_t row) { return values[tile.row + row]; });
  Cursor cursor{};
  cursor.column_stride = 1;
  read_rows<format::Plain<T, T>>(r, values + tile.column, cursor, tile);
}

template <class T>
void keep(const Instruction& in, Frame& frame) {
  const T* from = expanded<T>(frame.registers[in.sources[0]], frame);
  if (void* to = kept_tile(in, frame); to != from) std::memcpy(to, from, frame.tile.count * sizeof(T));
}

void recall(const Instruction& in, Frame& frame) {
  claim_home<char>(frame.registers[in.result]);
  frame.registers[in.result].data = kept_tile(in, frame);
}

template <class Format, class T = typename Format::Value>
void add_format(OpcodeTable& table, DType dtype) {
  declare<T>(table, "load", Kind::kLoad, load_tile<Format>).dtype = dtype;
  declare<T, int64_t>(table, "gather", Kind::kLoad, gather_tile<Format>, 4).dtype = dtype;
  declare<void, T>(table, "store", Kind::kStore, store_tile<Format>).dtype = dtype;
  const auto scatter = [&](const char* name, Handler handler) {
    declare<void, T, int64_t>(table, name, Kind::kStore, handler, 4).dtype = dtype;
  };
  scatter("scatter", scatter_tile<Format, void>);
  if constexpr (!std::is_same_v<T, Bool>) {
    scatter("scatter_sum", scatter_tile<Format, Sum>), scatter("scatter_prod", scatter_tile<Format, Product>);
    scatter("scatter_max", scatter_tile<Format, Highest>), scatter("scatter_min", scatter_tile<Format, Lowest>);
  }
}

template <class T>
void add_moves(OpcodeTable& table) {
  declare<T>(table, "constant", Kind::kConstant, constant<Held<T>>);
  declare<T, T>(table, "spread", Kind::kSpread, spread<Held<T>>, 0);
  declare<void, T>(table, "keep", Kind::kKeep, keep<Held<T>>, 0);
  declare<T>(table, "recall", Kind::kRecall, recall, 0);
}

}  // namespace

void DVM_ISA::add_memory(OpcodeTable& table) {
  add_format<format::boolean, Bool>(table, DType::kBool);
  add_format<format::uint8>(table, DType::kUInt8);
  add_format<format::int8>(table, DType::kInt8);
  add_format<format::int16>(table, DType::kInt16);
  add_format<format::int32>(table, DType::kInt32);
  add_format<format::int64>(table, DType::kInt64);
  add_format<format::float16>(table, DType::kFloat16);
  add_format<format::bfloat16>(table, DType::kBFloat16);
  add_format<format::float32>(table, DType::kFloat32);
  add_format<format::float64>(table, DType::kFloat64);
  add_moves<float>(table), add_moves<double>(table), add_moves<int32_t>(table), add_moves<int64_t>(table);
  add_moves<Bool>(table);
  declare<double>(table, "scalar", Kind::kScalar, scalar<double>);
  declare<int64_t>(table, "scalar", Kind::kScalar, scalar<int64_t>);
  declare<int64_t>(table, "index", Kind::kIndex, index_tile);
  declare<Bool>(table, "is_negative", Kind::kIndex, index_is_negative);
}

}  // namespace dvm
