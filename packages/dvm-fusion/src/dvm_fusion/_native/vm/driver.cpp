#include "vm/driver.h"

#include <algorithm>
#include <atomic>

#include "vm/scratch.h"

namespace dvm {
namespace {

constexpr double kWorkPerThread = 1 << 17;   // waking a thread for less costs more than it saves
constexpr int64_t kUncachedBytes = 4 << 20;  // prefetching a smaller tensor only costs time

thread_local Scratch launch_scratch;

Tile make_tile(int64_t row, int64_t column, int64_t rows, int64_t columns) {
  const int64_t count = rows * columns;
  return {row, column, rows, columns, count, count + std::max<int64_t>(kBlock - columns, 0)};
}

// What all threads of a launch share.
struct Launch {
  const Program& program;
  const Tiling& tiling;
  void* const* tensors;
  const Scalar* scalars;
  const Execution& execution;

  // When a reduction is cut into chunks, each sweep is a stage of its own, and what one stage
  // leaves for the next lives here rather than with a thread.
  bool staged = tiling.chunks > 1 && program.has_reduced_axes;
  size_t stage = 0;
  char* accumulators = nullptr;
  char* kept = nullptr;

  int64_t accumulator_pitch = round_up(tiling.band * kAccumulatorBytes, kCacheLine);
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

  void fail(Failure cause) {
    if (!failed.exchange(true)) failure = cause;
  }
};

class Worker {
 public:
  explicit Worker(Launch& launch) : launch_(launch), program_(launch.program), tiling_(launch.tiling) {
    const size_t registers = program_.registers.size(), accesses = program_.accesses.size();
    const int64_t table_bytes =
        round_up(registers * sizeof(Register) + accesses * (sizeof(Cursor) + sizeof(int64_t)), kCacheLine);
    int64_t buffer_bytes = (tiling_.tile + kBlock) * 8;
    for (const RegisterInfo& info : program_.registers) buffer_bytes += bytes_of(info);
    const double own_bytes = launch.staged ? 0 : launch.accumulator_bytes + launch.kept_bytes;
    char* memory = worker_scratch.reserve(table_bytes + buffer_bytes + own_bytes);
    if (!memory) {
      frame_.failure.fault = Fault::kOutOfMemory;
      return;
    }
    frame_.across = tiling_.across;
    frame_.interpreted = !launch.execution.sweeps;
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
      frame_.registers[r] = {memory, 0, 0, memory, false, nullptr, 0, 0, 0};
    frame_.accumulators = memory;
    kept_ = launch.staged ? nullptr : memory + launch.accumulator_bytes;
    for (size_t a = 0; a < accesses; ++a) frame_.cursors[a] = cursor_for(program_.accesses[a], tiling_.accesses[a]);
    run_once(program_.prologue);
  }

  ~Worker() {
    if (!healthy()) launch_.fail(frame_.failure);
    worker_scratch.trim();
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
    const int64_t band = tiling_.across ? task % tiling_.bands : task / tiling_.chunks;
    const int64_t chunk = tiling_.across ? task / tiling_.bands : task % tiling_.chunks;
    if (launch_.staged) return run_stage(band, chunk, stage);
    enter_band(band);
    for (size_t s = 0; s < sweeps; ++s) {
      run_rows(program_.rows[s]);
      sweep(s, chunk);
      finish_reductions(program_.sweeps[s]);
    }
    run_rows(program_.rows[sweeps]);
  }

 private:
  int64_t bytes_of(const RegisterInfo& info) const {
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
    int64_t position[kMaxAxes + 2];
    const int axis = tiling_.band_axis;
    position[axis] = band % tiling_.bands_per_line * tiling_.band;
    band_size_ = std::min(tiling_.band, tiling_.sizes[axis] - position[axis]);
    unravel(band / tiling_.bands_per_line, 0, axis, position);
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

  void run_compiled(const Section& section, const CompiledSweep& compiled) {
    const Instruction* const first = section.instructions.data();
    const Instruction* in = first;
    for (; in != first + compiled.interpreted; ++in) in->handler(*in, frame_);
    if (compiled.rest(frame_, first)) return;
    for (; in != first + section.instructions.size(); ++in) in->handler(*in, frame_);
  }

  void sweep(size_t which, int64_t chunk) {
    const Section& section = program_.sweeps[which];
    const CompiledSweep* compiled = launch_.execution.sweeps;
    for (const int i : section.reductions) {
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
          compiled ? run_compiled(section, compiled[which]) : run(section);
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
  Frame frame_{};
  int64_t* band_origins_ = nullptr;
  int64_t band_size_ = 0;
  char* kept_ = nullptr;
};

// Each thread starts on a share of its own, which is the same from launch to launch and so stays in
// its cache. One that is done helps the others, since cores are seldom equally fast.
class Shares {
 public:
  Shares(Launch& launch, int64_t tasks, int64_t count) : launch_(launch), tasks_(tasks), count_(count) {
    for (int64_t s = 0; s < count; ++s) shares_[s].next.store(start(s), std::memory_order_relaxed);
  }

  static void work(int64_t own, int64_t, void* context) {
    Shares& all = *static_cast<Shares*>(context);
    Worker worker(all.launch_);
    for (int64_t n = 0; n < all.count_; ++n) {
      const int64_t s = (own + n) % all.count_, end = all.start(s + 1);
      while (worker.healthy()) {
        const int64_t task = all.shares_[s].next.fetch_add(1, std::memory_order_relaxed);
        if (task >= end) break;
        worker.run_task(task);
      }
    }
  }

  static constexpr int64_t kMost = 256;

 private:
  int64_t start(int64_t share) const { return tasks_ / count_ * share + std::min(share, tasks_ % count_); }

  Launch& launch_;
  const int64_t tasks_, count_;
  struct alignas(kCacheLine) {
    std::atomic<int64_t> next;
  } shares_[kMost];
};

void run_tasks(Launch& launch, int64_t tasks, double work) {
  const Execution& execution = launch.execution;
  const double worthwhile = execution.always_parallel ? tasks : std::min<double>(work / kWorkPerThread, tasks);
  const int64_t threads = worthwhile < 2 || !execution.parallel_for
                              ? 1
                              : std::min({double(execution.threads()), worthwhile, double(Shares::kMost)});
  if (threads > 1) {
    Shares shares(launch, tasks, threads);
    if (execution.parallel_for(0, threads, 1, Shares::work, &shares)) launch.fail({Fault::kOutOfMemory});
  } else if (tasks) {
    Worker worker(launch);
    for (int64_t task = 0; task < tasks && worker.healthy(); ++task) worker.run_task(task);
  }
}

void merge_chunks(const Launch& launch, const Section& sweep) {
  const Tiling& tiling = launch.tiling;
  for (int64_t band = 0; band < tiling.bands; ++band) {
    const int64_t points =
        std::min(tiling.band, tiling.sizes[tiling.band_axis] - band % tiling.bands_per_line * tiling.band);
    for (const int i : sweep.reductions) {
      const Instruction& in = sweep.instructions[i];
      const int64_t offset = in.operand * launch.accumulator_pitch;
      for (int64_t chunk = 1; chunk < tiling.chunks; ++chunk)
        in.opcode->reducer.merge(launch.partial(band, 0) + offset, launch.partial(band, chunk) + offset, points);
    }
  }
}

void run_in_stages(Launch& launch) {
  const Tiling& tiling = launch.tiling;
  const auto& sweeps = launch.program.sweeps;
  const int64_t tasks = tiling.bands * tiling.chunks;
  launch.accumulators =
      launch_scratch.reserve(kCacheLine + tasks * launch.accumulator_bytes + tiling.bands * launch.kept_bytes);
  if (!launch.accumulators) return launch.fail({Fault::kOutOfMemory});
  launch.kept = launch.accumulators + tasks * launch.accumulator_bytes;
  for (; launch.stage < sweeps.size() && !launch.failed; ++launch.stage) {
    run_tasks(launch, tasks, tiling.work / sweeps.size());
    if (!launch.failed) merge_chunks(launch, sweeps[launch.stage]);
  }
  if (!launch.failed) run_tasks(launch, tiling.bands, 0);
  launch_scratch.trim();
}

}  // namespace

Failure execute(const Program& program, const Tiling& tiling, void* const* tensors, const Scalar* scalars,
                const Execution& execution) {
  Launch launch{program, tiling, tensors, scalars, execution};
  if (launch.staged) {
    run_in_stages(launch);
  } else {
    run_tasks(launch, tiling.bands * tiling.chunks, tiling.work);
  }
  if (!launch.failed && !program.epilogue.instructions.empty()) {
    Worker worker(launch);
    if (worker.healthy()) worker.run_once(program.epilogue);
  }
  return launch.failure;
}

}  // namespace dvm
