// One thread's part in a launch: it walks tiles, and runs the instructions on each.
#pragma once

#include <algorithm>
#include <atomic>

#include "vm/driver.h"
#include "vm/scratch.h"

namespace dvm {

// What all threads of a launch share.
struct Launch {
  Launch(const Program& program, const Tiling& tiling, void* const* tensors, const Scalar* scalars,
         const Execution& execution)
      : program(program), tiling(tiling), tensors(tensors), scalars(scalars), execution(execution) {}

  const Program& program;
  const Tiling& tiling;
  void* const* tensors;
  const Scalar* scalars;
  const Execution& execution;

  // When the chunks of a reduction are tasks, each sweep is a stage of its own, and what one stage leaves for the next
  // lives here rather than with a thread. Stages give up the cache between sweeps, so where there are bands enough, a
  // task takes all the chunks of one. It merges them in the same order, and so gives the same bits.
  bool is_chunked_reduction = tiling.chunks > 1 && program.has_reduced_axes;
  bool staged = is_chunked_reduction &&
                (program.sweeps.size() == 1 || (execution.parallel && tiling.bands < 2 * execution.threads()));
  int64_t tasks_per_band = is_chunked_reduction && !staged ? 1 : tiling.chunks;
  int64_t tasks = tiling.bands * tasks_per_band;
  size_t stage = 0;
  char* accumulators = nullptr;
  char* kept = nullptr;

  int64_t accumulator_pitch = round_up(tiling.band * kAccumulatorBytes, cache_line);
  int64_t accumulator_bytes = accumulator_pitch * program.accumulators;
  int64_t kept_tile_bytes = round_up(make_tile(0, 0, tiling.across ? tiling.inner_step : tiling.band_step,
                                               tiling.across ? tiling.band_step : tiling.inner_step)
                                         .reach,
                                     kBlock) *
                            program.kept_width;
  int64_t kept_pitch = ceil_div(tiling.band, tiling.band_step) * tiling.steps * kept_tile_bytes;
  double kept_bytes =
      double(ceil_div(tiling.band, tiling.band_step)) * tiling.steps * kept_tile_bytes * program.kept_slots;

  std::atomic<bool> failed{false};
  Failure failure{};

  char* partial(int64_t band, int64_t chunk) const {
    return accumulators + (band * tiling.chunks + chunk) * accumulator_bytes;
  }

  // Adds one chunk's partial results to those of the chunks before it.
  void merge(const Section& sweep, char* total, const char* partial, int64_t points) const {
    for (const int i : sweep.reductions) {
      const Instruction& in = sweep.instructions[i];
      const int64_t offset = in.operand * accumulator_pitch;
      in.opcode->reducer.merge(total + offset, partial + offset, points);
    }
  }

  void fail(Failure cause) {
    if (!failed.exchange(true)) failure = cause;
  }
};

class Worker {
 public:
  explicit Worker(Launch& launch, Scratch& scratch = worker_scratch)
      : launch_(launch), program_(launch.program), tiling_(launch.tiling), scratch_(scratch) {
    const size_t registers = program_.registers.size(), accesses = program_.accesses.size();
    const int64_t table_bytes =
        round_up(registers * sizeof(Register) + accesses * (sizeof(Cursor) + sizeof(int64_t)), cache_line);
    int64_t buffer_bytes = (tiling_.tile + kBlock) * 8;
    for (const RegisterInfo& info : program_.registers) buffer_bytes += bytes_of(info);
    const int64_t accumulator_bytes = launch.accumulator_bytes * (launch.is_chunked_reduction ? 2 : 1);
    const double own_bytes = launch.staged ? 0 : accumulator_bytes + launch.kept_bytes;
    char* memory = scratch.reserve(table_bytes + buffer_bytes + own_bytes);
    if (!memory) {
      frame_.failure.fault = Fault::kOutOfMemory;
      return;
    }
    frame_.across = tiling_.across;
    frame_.scalars = launch.scalars;
    frame_.accumulator_pitch = launch.accumulator_pitch;
    frame_.kept_pitch = launch.kept_pitch;
    frame_.registers = reinterpret_cast<Register*>(memory);
    frame_.cursors = reinterpret_cast<Cursor*>(frame_.registers + registers);
    band_origins_ = reinterpret_cast<int64_t*>(frame_.cursors + accesses);
    memory += table_bytes;
    frame_.spare = memory;
    memory += (tiling_.tile + kBlock) * 8;
    for (size_t r = 0; r < registers; memory += bytes_of(program_.registers[r++]))
      frame_.registers[r] = {memory, 0, 0, memory, nullptr, 0, 0, 0};
    for (size_t r = 0; r < registers; ++r)
      if (const int lender = program_.registers[r].lender; lender >= 0)
        frame_.registers[r].home = frame_.registers[lender].home;
    frame_.accumulators = memory;
    kept_ = launch.staged ? nullptr : memory + accumulator_bytes;
    for (size_t a = 0; a < accesses; ++a) frame_.cursors[a] = cursor_for(program_.accesses[a], tiling_.accesses[a]);
    run_once(program_.prologue);
  }

  ~Worker() {
    if (!healthy()) launch_.fail(frame_.failure);
    scratch_.trim();
  }

  bool healthy() const { return frame_.failure.fault == Fault::kNone; }

  void run_once(const Section& section) {
    frame_.tile = make_tile(0, 0, 1, 1);
    run(section);
  }

  void run_task(int64_t task) {
    const size_t sweeps = program_.sweeps.size(), stage = launch_.stage;
    if (launch_.staged && stage == sweeps) return run_stage(task, 0, stage);
    // Neighbouring tasks take neighbouring memory.
    const int64_t band = tiling_.across ? task % tiling_.bands : task / launch_.tasks_per_band;
    const int64_t chunk = tiling_.across ? task / tiling_.bands : task % launch_.tasks_per_band;
    if (launch_.staged) return run_stage(band, chunk, stage);
    enter_band(band);
    run_band(chunk);
  }

  // For a tiling with one swept axis. Its positions are the columns, and the parallel points are the rows.
  // A kernel with reductions must be given whole rows. `into` is dense memory that takes the stores, or null.
  // If `first` is given, `into` lies as the stored tensor does from that element on, and has so many `elements`.
  void run_block(int64_t row, int64_t column, int64_t rows, int64_t columns, void* into = nullptr, int64_t first = -1,
                 int64_t elements = 0) {
    const int64_t line = tiling_.sizes[tiling_.band_axis];
    for (int64_t done = 0; done < rows && healthy(); done += band_size_) {
      enter_points((row + done) / line, (row + done) % line,
                   program_.has_reduced_axes ? std::min(tiling_.band, rows - done) : rows - done);
      if (program_.has_reduced_axes) {
        run_band(0);
        continue;
      }
      for (size_t a = 0; a < program_.accesses.size(); ++a) {
        Cursor& cursor = frame_.cursors[a];
        cursor.origin += column * cursor.column_stride, cursor.ahead = 0;
        if (!into || !program_.accesses[a].stored) continue;
        cursor.data = into;
        if (first >= 0) {
          cursor.span = elements, cursor.origin -= first;
        } else {
          cursor.span = rows * columns, cursor.origin = done * columns, cursor.row_stride = columns;
        }
      }
      const int64_t width = std::min(columns, tiling_.tile), height = tiling_.tile / width;
      for (int64_t r = 0; r < band_size_; r += height) {
        for (int64_t c = 0; c < columns; c += width) {
          frame_.tile = make_tile(r, c, std::min(height, band_size_ - r), std::min(width, columns - c));
          run_tile(0);
        }
      }
    }
  }

  // For a tiling that goes across rows, and whose sweep is one chunk. It runs some points of one line.
  void run_across(int64_t line, int64_t first, int64_t count) {
    for (size_t a = 0; a < program_.accesses.size(); ++a) frame_.cursors[a].ahead = 0;
    for (int64_t done = 0; done < count && healthy(); done += band_size_)
      enter_points(line, first + done, std::min(tiling_.band, count - done)), run_band(0);
  }

 private:
  static constexpr int64_t kUncachedBytes = 4 << 20;  // prefetching a smaller tensor only costs time

  void run_band(int64_t chunk) {
    const size_t sweeps = program_.sweeps.size();
    for (size_t s = 0; s < sweeps; ++s) {
      run_rows(program_.rows[s]);
      sweep(s, chunk);
      if (launch_.is_chunked_reduction) add_later_chunks(s);
      finish_reductions(program_.sweeps[s]);
    }
    run_rows(program_.rows[sweeps]);
  }

  void add_later_chunks(size_t which) {
    char* const total = frame_.accumulators;
    frame_.accumulators += launch_.accumulator_bytes;
    for (int64_t chunk = 1; chunk < tiling_.chunks; ++chunk)
      sweep(which, chunk), launch_.merge(program_.sweeps[which], total, frame_.accumulators, band_size_);
    frame_.accumulators = total;
  }

  int64_t bytes_of(const RegisterInfo& info) const {
    if (info.lender >= 0) return 0;
    return (info.scope == Scope::kUniform ? kBlock : tiling_.tile + kBlock) * type_bytes(info.type);
  }

  Cursor cursor_for(const AccessInfo& info, const TiledAccess& access) const {
    Cursor cursor{nullptr, 0, access.offset, access.strides[tiling_.band_axis], access.strides[tiling_.inner_axis],
                  0,       0, false};
    if (tiling_.across || info.scope == Scope::kRow) std::swap(cursor.row_stride, cursor.column_stride);
    if (info.tensor < 0) return cursor;
    const TensorInfo& tensor = program_.tensors[info.tensor];
    cursor.data = launch_.tensors[info.tensor], cursor.span = tiling_.spans[info.tensor];
    cursor.element_bytes = dtype_bytes(tensor.dtype), cursor.updated = tensor.read && tensor.written;
    if (cursor.column_stride == 1 && cursor.span * cursor.element_bytes >= kUncachedBytes) cursor.ahead = lead(cursor);
    return cursor;
  }

  // How far ahead the memory lies that an access needs next.
  int64_t lead(const Cursor& cursor) const {
    if (tiling_.across)
      return tiling_.band_step == tiling_.band && cursor.row_stride == tiling_.band ? tiling_.tile : 0;
    if (program_.sweeps.size() > 1 && !launch_.staged) return cursor.row_stride * tiling_.band;
    return tiling_.steps_per_line > 1 ? tiling_.inner_step : cursor.row_stride * tiling_.band_step;
  }

  void run(const Section& section) {
    for (const Instruction& in : section.instructions) in.handler(in, frame_);
  }

  // Recomputes the band's row values from the earlier stages' results, and sweeps one chunk.
  void run_stage(int64_t band, int64_t chunk, size_t stage) {
    enter_band(band);
    frame_.accumulators = launch_.partial(band, 0);
    for (size_t s = 0; s < stage; ++s) {
      run_rows(program_.rows[s]);
      finish_reductions(program_.sweeps[s]);
    }
    run_rows(program_.rows[stage]);
    if (stage == program_.sweeps.size()) return;
    frame_.accumulators = launch_.partial(band, chunk);
    kept_ = launch_.kept + band * launch_.kept_pitch * program_.kept_slots;
    sweep(stage, chunk);
  }

  void enter_band(int64_t band) {
    enter_points(band / tiling_.bands_per_line, band % tiling_.bands_per_line * tiling_.band, tiling_.band);
  }

  // Up to `count` of them, along the band's axis.
  void enter_points(int64_t line, int64_t first, int64_t count) {
    int64_t position[kMaxAxes + 2];
    const int axis = tiling_.band_axis;
    position[axis] = first;
    band_size_ = std::min(count, tiling_.sizes[axis] - first);
    unravel(line, 0, axis, position);
    for (size_t a = 0; a < tiling_.accesses.size(); ++a)
      frame_.cursors[a].origin = band_origins_[a] = tiling_.accesses[a].offset + distance(a, 0, axis + 1, position);
  }

  void enter_line(const Section& section, int64_t line) {
    int64_t position[kMaxAxes + 2];
    const int first = tiling_.band_axis + 1;
    if (first == tiling_.inner_axis) return;
    unravel(line, first, tiling_.inner_axis, position);
    for (const int a : section.accesses)
      frame_.cursors[a].origin = band_origins_[a] + distance(a, first, tiling_.inner_axis, position);
  }

  void unravel(int64_t index, int first, int end, int64_t* position) const {
    for (int axis = end - 1; axis >= first; index /= tiling_.sizes[axis--])
      position[axis] = index % tiling_.sizes[axis];
  }

  int64_t distance(size_t access, int first, int end, const int64_t* position) const {
    int64_t total = 0;
    for (int axis = first; axis < end; ++axis) total += position[axis] * tiling_.accesses[access].strides[axis];
    return total;
  }

  void run_rows(const Section& section) {
    frame_.tile = make_tile(0, 0, 1, band_size_);
    run(section);
  }

  void run_tile(size_t sweep) {
    const Section& section = program_.sweeps[sweep];
    const CompiledSweep* const sweeps = launch_.execution.sweeps;
    if (!sweeps || frame_.tile.columns < kBlock || size_t(sweeps[sweep].interpreted) == section.instructions.size()) {
      for (const Instruction& in : section.scheduled) in.handler(in, frame_);
      return;
    }
    const CompiledSweep& compiled = sweeps[sweep];
    const Instruction* const first = section.instructions.data();
    const Instruction* in = first;
    for (; in != first + compiled.interpreted; ++in) in->handler(*in, frame_);
    if (compiled.rest(frame_, first)) return;
    for (; in != first + section.instructions.size(); ++in) in->handler(*in, frame_);
  }

  void sweep(size_t which, int64_t chunk) {
    const Section& section = program_.sweeps[which];
    for (const int i : section.accumulating) {
      const Instruction& in = section.instructions[i];
      in.opcode->reducer.reset(frame_.accumulators + in.operand * frame_.accumulator_pitch, band_size_);
    }
    const int64_t first = chunk * tiling_.chunk_steps, end = std::min(first + tiling_.chunk_steps, tiling_.steps);
    if (first >= end) return;
    const int64_t inner = tiling_.sizes[tiling_.inner_axis];
    const int64_t first_line = first / tiling_.steps_per_line,
                  first_along = first % tiling_.steps_per_line * tiling_.inner_step;
    // Along rows, a tile's points finish their sweep before the next begin. Across, all advance together.
    const int64_t together = tiling_.across ? band_size_ : tiling_.band_step;
    const int64_t kept_by_points = tiling_.steps * launch_.kept_tile_bytes;
    char* kept = kept_;
    for (int64_t first_point = 0; first_point < band_size_; first_point += together, kept += kept_by_points) {
      const int64_t end_point = std::min(first_point + together, band_size_);
      int64_t line = first_line, along = first_along;
      enter_line(section, line);
      for (int64_t step = first; step < end; ++step, along += tiling_.inner_step) {
        if (along >= inner) along = 0, enter_line(section, ++line);
        const int64_t length = std::min(tiling_.inner_step, inner - along);
        frame_.kept = kept + step * launch_.kept_tile_bytes;
        for (int64_t point = first_point; point < end_point;
             point += tiling_.band_step, frame_.kept += kept_by_points) {
          const int64_t points = std::min(tiling_.band_step, end_point - point);
          frame_.tile =
              tiling_.across ? make_tile(along, point, length, points) : make_tile(point, along, points, length);
          run_tile(which);
        }
      }
    }
  }

  void finish_reductions(const Section& section) {
    for (const int i : section.reductions) {
      const Instruction& in = section.instructions[i];
      Register& result = frame_.registers[in.result];
      in.opcode->reducer.finish(result.home, frame_.accumulators + in.operand * frame_.accumulator_pitch, band_size_);
      result.step = kBlock;
    }
  }

  Launch& launch_;
  const Program& program_;
  const Tiling& tiling_;
  Scratch& scratch_;
  Frame frame_{};
  int64_t* band_origins_ = nullptr;
  int64_t band_size_ = 0;
  char* kept_ = nullptr;
};

// Once all threads are done.
inline Failure finish(Launch& launch) {
  if (!launch.failed && !launch.program.epilogue.instructions.empty()) {
    Worker worker(launch);
    if (worker.healthy()) worker.run_once(launch.program.epilogue);
  }
  return launch.failure;
}

}  // namespace dvm
