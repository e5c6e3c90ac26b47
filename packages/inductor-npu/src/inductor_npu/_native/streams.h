// What a generated sweep is made of. It keeps its values in the processor's registers, `N` lanes at
// a time, and reads and writes memory through streams that stand for the VM's instructions.
#pragma once

#include "handlers/handlers.h"
#include "handlers/reducers.h"

namespace dvm {
namespace {

template <class T, int N>
struct Pack {
  Vec<T> vectors[N / kLanes<Vec<T>>];
};

template <class T, int N>
DVM_INLINE Pack<T, N> read_pack(const T* from) {
  Pack<T, N> pack;
#pragma GCC unroll 16
  for (int lane = 0; lane < N; lane += kLanes<Vec<T>>) pack.vectors[lane / kLanes<Vec<T>>] = load<Vec<T>>(from + lane);
  return pack;
}

template <class T, int N>
DVM_INLINE void write_pack(T* to, const Pack<T, N>& pack) {
#pragma GCC unroll 16
  for (int lane = 0; lane < N; lane += kLanes<Vec<T>>) store(to + lane, pack.vectors[lane / kLanes<Vec<T>>]);
}

template <class T, int N>
DVM_INLINE Pack<T, N> repeated(T value) {
  Pack<T, N> pack;
#pragma GCC unroll 16
  for (Vec<T>& vector : pack.vectors) vector = splat<Vec<T>>(value);
  return pack;
}

template <class T, int N>
DVM_INLINE Pack<T, N> from_bits(int64_t bits) {
  const auto value = load<Scalar>(&bits);
  return repeated<T, N>(std::is_integral_v<T> ? T(value.integer) : T(value.real));
}

template <class T, int N>
DVM_INLINE Pack<T, N> uniform(const Frame& frame, int r) {
  return repeated<T, N>(*static_cast<const T*>(frame.registers[r].data));
}

template <class Op, class Out, int N, class... In>
DVM_INLINE Pack<Out, N> apply(const Pack<In, N>&... in) {
  constexpr int lanes = kVectorBytes / (sizeof(Out) == 8 || ((sizeof(In) == 8) || ...) ? 8 : 4);
  Pack<Out, N> out;
#pragma GCC unroll 16
  for (int lane = 0; lane < N; lane += lanes)
    store(reinterpret_cast<Out*>(&out) + lane,
          Op::apply(load<Vec<In, lanes>>(reinterpret_cast<const In*>(&in) + lane)...));
  return out;
}

// Rows of elements in order, or of one element repeated.
template <class Format>
class Reader {
  using Stored = typename Format::Stored;
  using Value = typename Format::Value;

 public:
  // What an interpreted instruction has left in a register.
  DVM_INLINE Reader(const Frame& frame, int r) { follow(frame, r); }

  // A load. The VM's handler gathers the tile if it does not lie in rows.
  DVM_INLINE Reader(Frame& frame, const Instruction& in) {
    const Cursor& cursor = frame.cursors[in.operand];
    const int64_t first = tile_origin(cursor, frame.tile), down = (frame.tile.rows - 1) * cursor.row_stride;
    if (uint64_t(cursor.column_stride) <= 1 &&
        covers(first, down, (frame.tile.columns - 1) * cursor.column_stride, cursor.span)) {
      row_ = static_cast<const Stored*>(cursor.data) + first;
      pitch_ = cursor.row_stride;
      step_ = cursor.column_stride * kBlock;
    } else if constexpr (Format::kAsIs) {
      in.handler(in, frame);
      follow(frame, in.result);
    }
  }

  DVM_INLINE bool works() const { return row_; }

  DVM_INLINE void start_row(Stored (&spare)[kBlock]) {
    next_ = step_ ? row_ : spare;
    if (!step_)
      for (Stored& lane : spare) lane = *row_;
    row_ += pitch_;
  }

  template <int N>
  DVM_INLINE Pack<Value, N> read(int lane) const {
    if constexpr (Format::kAsIs) {
      return read_pack<Value, N>(next_ + lane);
    } else {
      Value values[N];
      format::read_run<Format>(values, next_ + lane, N);
      return read_pack<Value, N>(values);
    }
  }

  DVM_INLINE void next_block() { next_ += step_; }
  DVM_INLINE void start_tail(reducer::Tail tail) { next_ -= step_ ? tail.first : 0; }

 private:
  DVM_INLINE void follow(const Frame& frame, int r) {
    row_ = static_cast<const Stored*>(frame.registers[r].data);
    step_ = frame.registers[r].step;
    pitch_ = (step_ ? frame.tile.columns : 0) + frame.registers[r].skip;
  }

  const Stored* row_ = nullptr;
  const Stored* next_;
  int64_t pitch_, step_;
};

// A store, or a keep. A row's partial block goes through a buffer: the lanes that are not its own are written already.
template <class Format>
class Writer {
  using Stored = typename Format::Stored;
  using Value = typename Format::Value;

 public:
  DVM_INLINE Writer(const Frame& frame, const Instruction& in, Stored (&tail)[kBlock]) : tail_(tail) {
    if (in.opcode->kind == Kind::kKeep) {
      first_ = static_cast<Stored*>(kept_tile(in, frame));
      pitch_ = frame.tile.columns;
    } else if (const Cursor& cursor = frame.cursors[in.operand]; cursor.column_stride == 1) {
      first_ = static_cast<Stored*>(cursor.data) + tile_origin(cursor, frame.tile);
      pitch_ = cursor.row_stride;
    }
  }

  DVM_INLINE bool works() const { return first_; }
  DVM_INLINE void start_row(int64_t row) { row_ = uintptr_t(first_ + row * pitch_); }
  DVM_INLINE void start_tail(reducer::Tail tail) { row_ = uintptr_t(tail_) - tail.whole * sizeof(Stored); }

  template <int N>
  DVM_INLINE void write(int64_t column, int lane, const Pack<Value, N>& pack) const {
    Stored* to = reinterpret_cast<Stored*>(row_ + (column + lane) * sizeof(Stored));
    if constexpr (Format::kAsIs) {
      write_pack(to, pack);
    } else {
      Value values[N];
      write_pack(values, pack);
      format::write_run<Format>(to, values, N);
    }
  }

  DVM_INLINE void end_row(const Tile& tile, int64_t row) const {
    if (const int64_t rest = tile.columns % kBlock)
      std::memcpy(first_ + row * pitch_ + tile.columns - rest, tail_ + kBlock - rest, rest * sizeof(Stored));
  }

 private:
  Stored* first_ = nullptr;
  Stored* tail_;
  uintptr_t row_;
  int64_t pitch_ = 0;
};

// A tile's part in a reduction, in the order that reducers.h defines.
template <class Reduction, bool Across>
class Folder {
  using T = typename Reduction::Value;
  using Lanes = reducer::Lanes<Reduction>;

 public:
  // Across, each block of columns has its running results here.
  using Memory = Vec<T>[Across ? kPiece / kLanes<Vec<T>> : 1];

  DVM_INLINE Folder(const Frame& frame, const Instruction& in, Memory& memory)
      : totals_(reinterpret_cast<typename Reduction::Accumulator*>(frame.accumulators +
                                                                   in.operand * frame.accumulator_pitch)),
        memory_(reinterpret_cast<Lanes*>(memory)),
        columns_(frame.tile.columns) {}

  DVM_INLINE void start_row(int64_t row) {
    lanes_ = Lanes();
    if (Across && row % kFoldedRows == 0)
      for (int64_t c = 0; c < columns_; c += kBlock) memory_[c / kBlock] = Lanes();
  }

  template <int N>
  DVM_INLINE void write(int64_t column, int lane, const Pack<T, N>& pack) {
    constexpr int width = kLanes<Vec<T>>;
    if (Across || __builtin_expect(column + kBlock <= columns_, 1)) {
#pragma GCC unroll 16
      for (int v = 0; v < N / width; ++v)
        (Across ? memory_[column / kBlock] : lanes_).add(lane / width + v, pack.vectors[v]);
    } else {
#pragma GCC unroll 16
      for (int v = 0; v < N / width; ++v) lanes_.add_tail(reducer::Tail(columns_), lane / width + v, pack.vectors[v]);
    }
  }

  DVM_INLINE void end_row(const Tile& tile, int64_t row) {
    if constexpr (!Across) {
      Reduction::absorb(totals_[tile.row + row], lanes_.fold());
    } else if (row + 1 == tile.rows || (row + 1) % kFoldedRows == 0) {
      for (int64_t c = 0; c < columns_; c += kBlock)
        memory_[c / kBlock].join_columns(totals_ + tile.column, c, reducer::Tail(columns_));
    }
  }

 private:
  typename Reduction::Accumulator* totals_;
  Lanes* memory_;
  int64_t columns_;
  Lanes lanes_;
};

}  // namespace
}  // namespace dvm
