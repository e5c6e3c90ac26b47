// What a generated sweep is made of. It keeps its values in the processor's registers, `N` lanes at
// a time, and reads and writes memory through streams that stand for the VM's instructions.
#pragma once

#include "handlers.h"
#include "reducers.h"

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
    store(reinterpret_cast<Out*>(&out) + lane, Op::apply(load<Vec<In, lanes>>(reinterpret_cast<const In*>(&in) + lane)...));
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
    const int64_t first = corner(cursor, frame.tile), down = (frame.tile.rows - 1) * cursor.row_stride;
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

 private:
  DVM_INLINE void follow(const Frame& frame, int r) {
    row_ = static_cast<const Stored*>(frame.registers[r].data);
    step_ = frame.registers[r].step;
    pitch_ = step_ ? frame.tile.columns : 0;
  }

  const Stored* row_ = nullptr;
  const Stored* next_;
  int64_t pitch_, step_;
};

// A store, or a keep.
template <class Format>
class Writer {
  using Stored = typename Format::Stored;
  using Value = typename Format::Value;

 public:
  DVM_INLINE Writer(const Frame& frame, const Instruction& in) {
    if (in.opcode->kind == Kind::kKeep) {
      first_ = static_cast<Stored*>(kept_tile(in, frame));
      pitch_ = frame.tile.columns;
    } else if (const Cursor& cursor = frame.cursors[in.operand]; cursor.column_stride == 1) {
      first_ = static_cast<Stored*>(cursor.data) + corner(cursor, frame.tile);
      pitch_ = cursor.row_stride;
    }
  }

  DVM_INLINE bool works() const { return first_; }

  template <int N>
  DVM_INLINE void write(int64_t row, int64_t column, int lane, const Pack<Value, N>& pack) const {
    Stored* to = first_ + row * pitch_ + column + lane;
    if constexpr (Format::kAsIs) {
      write_pack(to, pack);
    } else {
      Value values[N];
      write_pack(values, pack);
      format::write_run<Format>(to, values, N);
    }
  }

 private:
  Stored* first_ = nullptr;
  int64_t pitch_ = 0;
};

// One row's part in a reduction, in the order that reducers.h defines.
template <class Reduction, bool Across>
class Folder {
  using T = typename Reduction::Value;
  using Accumulator = typename Reduction::Accumulator;

 public:
  DVM_INLINE Folder(const Frame& frame, const Instruction& in)
      : totals_(reinterpret_cast<Accumulator*>(frame.accumulators + in.operand * frame.accumulator_pitch)) {}

  template <int N>
  DVM_INLINE void write(int64_t, int64_t column, int lane, const Pack<T, N>& pack) {
    if constexpr (Across) {
      T values[N];
      write_pack(values, pack);
      for (int i = 0; i < N; ++i) Reduction::absorb(totals_[column + lane + i], values[i]);
    } else {
#pragma GCC unroll 16
      for (int v = 0; v < N / kLanes<Vec<T>>; ++v) lanes_.add(lane / kLanes<Vec<T>> + v, pack.vectors[v]);
    }
  }

  DVM_INLINE void end_row(int64_t point) {
    if constexpr (!Across) Reduction::absorb(totals_[point], lanes_.fold());
  }

 private:
  Accumulator* totals_;
  reducer::Lanes<Reduction> lanes_;
};

}  // namespace
}  // namespace dvm
