#include "vm/tiling.h"

#include <algorithm>
#include <cstdlib>

namespace dvm {
namespace {

constexpr int64_t kLargest = int64_t{1} << 56;  // keeps all later arithmetic far from overflow
constexpr int64_t kTaskElements = 8192;         // enough to hide the cost of starting a task
constexpr int64_t kCachedElements = 8192;       // of a band that is swept again, to stay near L1
constexpr int64_t kCachedAcross = 1 << 16;      // the same across rows, to stay in L2
constexpr int64_t kChunkElements = 1 << 15;     // enough to hide the cost of merging a chunk
constexpr int64_t kEnoughTasks = 64;            // unless they can be long
constexpr int64_t kEnoughLongTasks = 512;
constexpr int64_t kLongSweep = 256;  // elements for each point of a band, whose partial results have to be merged
constexpr int64_t kEnoughOrderedTasks = 4;
constexpr int64_t kShortReduction = 8;
constexpr int64_t kMostInterleaved = 4;  // so many rows are stored side by side with shuffles
constexpr int64_t kTransposedRows = 32;
constexpr int64_t kScannedRows = 4;           // side by side
constexpr int64_t kAcrossColumns = 256;       // leaves a tile a few rows to fold before they are widened
constexpr int64_t kRegisterBytes = 16 << 10;  // of a tile's registers, so that they and the operands stay in L1
constexpr int64_t kSmallestTile = 256;

[[noreturn]] void refuse(const std::string& message) { throw Error{Error::kValueError, message}; }

int64_t bounded(int64_t value) {
  if (value > kLargest || value < -kLargest) refuse("a size or stride is too large");
  return value;
}

int64_t times(int64_t a, int64_t b) {
  int64_t product;
  return bounded(__builtin_mul_overflow(a, b, &product) ? INT64_MAX : product);
}

template <class Size>
std::string shape_text(size_t rank, Size size) {
  std::string text = "[";
  for (size_t d = 0; d < rank; ++d) text += (d ? ", " : "") + std::to_string(size(d));
  return text + "]";
}

int64_t checked_span(int which, const TensorInfo& info, const Layout& layout, const int64_t* sizes) {
  bool matches = size_t(layout.rank) == info.shape.size();
  for (int d = 0; matches && d < layout.rank; ++d) matches = layout.sizes[d] == sizes[info.shape[d]];
  if (!matches)
    refuse("tensor " + std::to_string(which) + " has shape " +
           shape_text(layout.rank, [&](size_t d) { return layout.sizes[d]; }) + ", not " +
           shape_text(info.shape.size(), [&](size_t d) { return sizes[info.shape[d]]; }));
  return span_of(layout);
}

int64_t tile_for_registers(const Program& program) {
  int64_t bytes = 0, tile = kTile;
  for (const RegisterInfo& info : program.registers) bytes += info.buffered ? type_bytes(info.type) : 0;
  while (tile > kSmallestTile && tile * bytes > kRegisterBytes) tile /= 2;
  return tile;
}

class Tiler {
 public:
  Tiler(const Program& program, const int64_t* sizes, const Layout* tensors, int64_t tile) : program_(program) {
    if (tile && (tile < kSmallestTile || tile > kTaskElements || tile % kBlock))
      refuse("no tile can have " + std::to_string(tile) + " elements");
    tiling_.tile = program.has_reduced_axes ? kTile : tile ? tile : tile_for_registers(program);
    axis_count_ = int(program.axes.size());
    int64_t elements = 1;
    for (int a = 0; a < axis_count_; ++a) {
      extents_[a] = sizes[program.axes[a].size];
      if (extents_[a] < 0) refuse("an axis has the negative size " + std::to_string(extents_[a]));
      elements = times(elements, std::max<int64_t>(extents_[a], 1));
    }
    tiling_.spans.resize(program.tensors.size());
    for (size_t t = 0; t < program.tensors.size(); ++t)
      tiling_.spans[t] = checked_span(int(t), program.tensors[t], tensors[t], sizes);
    tiling_.accesses.resize(program.accesses.size());
    for (size_t i = 0; i < program.accesses.size(); ++i)
      locate(program.accesses[i], tiling_.accesses[i], sizes, tensors);
  }

  Tiling run() {
    Axes parallel = ordered_axes(false), swept = ordered_axes(true);
    bool transposed = false;
    if (program_.has_reduced_axes) {
      tiling_.across = parallel.count && swept.count && should_go_across(parallel.last(), swept.last());
    } else if (parallel.count) {
      swept.ids[swept.count++] = parallel.ids[--parallel.count];
      transposed = bring_transposed_axis_last(parallel, swept.last());
      if (!transposed) move_short_repeat_outward(parallel, swept.ids[0]);
    }
    lay_out(parallel, swept);
    choose_tiles(transposed);
    choose_tasks();
    return std::move(tiling_);
  }

 private:
  struct Axes {
    int ids[kMaxAxes];  // outermost first
    int count = 0;
    int last() const { return ids[count - 1]; }
  };

  // Finds an access's strides along the program's axes, and checks that it stays in its tensor.
  void locate(const AccessInfo& info, TiledAccess& access, const int64_t* sizes, const Layout* tensors) const {
    for (const Term& term : info.terms) {
      int64_t& total = term.axis < 0 ? access.offset : access.strides[term.axis];
      total =
          bounded(total + times(sizes[term.size], info.tensor >= 0 ? tensors[info.tensor].strides[term.dimension] : 1));
    }
    int64_t lowest = access.offset, highest = access.offset;
    bool runs = true, repeats = false;
    for (int a = 0; a < axis_count_; ++a) {
      const int64_t distance = times(access.strides[a], std::max<int64_t>(extents_[a] - 1, 0));
      (distance < 0 ? lowest : highest) += distance;
      if (info.scope == Scope::kSweep || (info.scope == Scope::kRow && !program_.axes[a].reduced)) {
        runs &= extents_[a] > 0;
        repeats |= extents_[a] > 1 && !distance;
      }
    }
    if (!runs || info.clipped || !(info.loaded || info.stored)) return;
    if (lowest < 0 || highest >= tiling_.spans[info.tensor])
      refuse("tensor " + std::to_string(info.tensor) + " is too small for this launch");
    if (info.stored && repeats)
      refuse("tensor " + std::to_string(info.tensor) + " is written, but several of its elements share memory");
  }

  // Positive if memory is nearer along `a` than along `b`: by the first store that can tell, or the first load.
  int nearer(int a, int b) const {
    for (const bool stores : {true, false}) {
      for (size_t i = 0; i < tiling_.accesses.size(); ++i) {
        const AccessInfo& info = program_.accesses[i];
        if (info.scope != Scope::kSweep || !(stores ? info.stored : info.loaded)) continue;
        const int64_t along_a = std::abs(tiling_.accesses[i].strides[a]),
                      along_b = std::abs(tiling_.accesses[i].strides[b]);
        if (along_a && along_b && along_a != along_b) return along_a < along_b ? 1 : -1;
      }
    }
    return 0;
  }

  // One kind of axes in memory order, with neighbours merged where every access allows it.
  Axes ordered_axes(bool reduced) {
    Axes sorted, merged;
    for (int a = 0; a < axis_count_; ++a) {
      if (program_.axes[a].reduced != reduced || extents_[a] == 1) continue;
      int at = sorted.count++;
      for (; at && !(reduced && program_.is_ordered()) && nearer(sorted.ids[at - 1], a) > 0; --at)
        sorted.ids[at] = sorted.ids[at - 1];
      sorted.ids[at] = a;
    }
    for (int i = 0; i < sorted.count; ++i) {
      const int inner = sorted.ids[i];
      const auto continues = [&](const TiledAccess& access) {
        return access.strides[merged.last()] == access.strides[inner] * extents_[inner];
      };
      if (merged.count && std::all_of(tiling_.accesses.begin(), tiling_.accesses.end(), continues))
        extents_[inner] *= extents_[merged.ids[--merged.count]];
      merged.ids[merged.count++] = inner;
    }
    return merged;
  }

  bool should_go_across(int parallel, int reduced) const {
    if (extents_[reduced] < kShortReduction) return extents_[parallel] > extents_[reduced];
    return nearer(parallel, reduced) > 0;
  }

  // A tensor that is strided along the inner axis and dense along another is read in squarish tiles.
  bool bring_transposed_axis_last(Axes& parallel, int inner) const {
    for (size_t i = 0; i < tiling_.accesses.size(); ++i) {
      const int64_t* strides = tiling_.accesses[i].strides;
      if (!(program_.accesses[i].loaded || program_.accesses[i].stored) || std::abs(strides[inner]) <= 1) continue;
      int* const end = parallel.ids + parallel.count;
      int* const dense = std::find_if(parallel.ids, end, [&](int a) { return strides[a] == 1; });
      if (dense == end) continue;
      std::rotate(dense, dense + 1, end);
      return true;
    }
    return false;
  }

  // Where each element or row is repeated a few times, as in upsampling, a tile's rows would be short or few.
  void move_short_repeat_outward(Axes& parallel, int& inner) {
    const auto swap_if_repeated = [&](int& axis, int& outer, int64_t most) {
      const auto repeats = [&](const TiledAccess& access) { return !access.strides[axis] && access.strides[outer]; };
      const bool is_short = extents_[axis] <= most && extents_[outer] >= kShortReduction;
      return is_short && std::any_of(tiling_.accesses.begin(), tiling_.accesses.end(), repeats) &&
             (std::swap(axis, outer), true);
    };
    if (!parallel.count) return;
    int* const band = parallel.ids + parallel.count - 1;
    const int64_t few_rows = std::min(kShortReduction, kTile / 2 / std::max<int64_t>(extents_[inner], 1));
    if (swap_if_repeated(inner, *band, kMostInterleaved)) {
      tiling_.swapped_axis = parallel.count;
    } else if (parallel.count > 1 && swap_if_repeated(*band, band[-1], few_rows)) {
      tiling_.swapped_axis = parallel.count - 1;
    }
  }

  void lay_out(const Axes& parallel, const Axes& swept) {
    int order[kMaxAxes + 2], count = 0;
    for (const Axes* axes : {&parallel, &swept}) {
      if (!axes->count) order[count++] = -1;
      for (int i = 0; i < axes->count; ++i) order[count++] = axes->ids[i];
      (axes == &parallel ? tiling_.band_axis : tiling_.inner_axis) = count - 1;
    }
    for (int a = 0; a < count; ++a) tiling_.sizes[a] = order[a] < 0 ? 1 : extents_[order[a]];
    for (TiledAccess& access : tiling_.accesses) {
      const TiledAccess by_program_axis = access;
      for (int a = 0; a < count; ++a) access.strides[a] = order[a] < 0 ? 0 : by_program_axis.strides[order[a]];
    }
  }

  int64_t product(int first, int end) const {
    int64_t result = 1;
    for (int a = first; a < end; ++a) result *= tiling_.sizes[a];
    return result;
  }

  void choose_tiles(bool transposed) {
    Tiling& p = tiling_;
    const int64_t line = std::max<int64_t>(p.sizes[p.band_axis], 1),
                  inner = std::max<int64_t>(p.sizes[p.inner_axis], 1);
    const int64_t swept = std::max<int64_t>(product(p.band_axis + 1, p.inner_axis + 1), 1);
    const bool repeated = program_.sweeps.size() > 1;
    if (p.across) {
      const int64_t widest =
          repeated ? std::clamp<int64_t>(kCachedAcross / swept / kBlock * kBlock, kBlock, kPiece) : kPiece;
      p.band = std::min(line, widest);
      // An ordered sweep is never cut, so only narrower bands make more tasks.
      while (program_.is_ordered() && p.band >= 2 * kAcrossColumns &&
             product(0, p.band_axis) * ceil_div(line, p.band) < kEnoughOrderedTasks)
        p.band = round_up(ceil_div(p.band, 2), kBlock);
      p.band_step = std::min(p.band, std::max(kAcrossColumns, kTile / inner / kBlock * kBlock));
      p.inner_step = std::min(inner, kTile / p.band_step);
    } else {
      const int64_t rows = transposed ? std::min({line, kTransposedRows, p.tile / kBlock}) : 1;
      const int64_t piece = program_.scans ? kTile / kScannedRows : kPiece;
      p.inner_step = std::min(inner, program_.has_reduced_axes ? piece : p.tile / rows / kBlock * kBlock);
      p.band_step = std::min(line, p.tile / p.inner_step);
      const int64_t wanted = (repeated ? kCachedElements : kTaskElements) / swept;
      p.band = std::min(line, std::max<int64_t>(std::min<int64_t>(wanted, kPiece) / p.band_step, 1) * p.band_step);
    }
    p.bands_per_line = ceil_div(p.sizes[p.band_axis], p.band);
    p.bands = product(0, p.band_axis) * p.bands_per_line;
    p.steps_per_line = ceil_div(p.sizes[p.inner_axis], p.inner_step);
    p.steps = product(p.band_axis + 1, p.inner_axis) * p.steps_per_line;
  }

  void choose_tasks() {
    Tiling& p = tiling_;
    int64_t chunks = 1;
    const int64_t elements = p.band * product(p.band_axis + 1, p.inner_axis + 1);
    const auto is_worth_halving = [&] {
      const int64_t tasks = chunks * p.bands, half = elements / chunks / 2;
      if (tasks < kEnoughTasks) return half >= (program_.has_reduced_axes ? kChunkElements : kTaskElements / 4);
      return tasks < kEnoughLongTasks && half >= std::max(kChunkElements, kLongSweep * p.band);
    };
    // A power of two divides evenly among the usual numbers of threads.
    while (p.bands && !program_.is_ordered() && is_worth_halving()) chunks *= 2;
    p.chunk_steps = std::max<int64_t>(ceil_div(p.steps, chunks), 1);
    p.chunks = std::max<int64_t>(ceil_div(p.steps, p.chunk_steps), 1);
    p.work = 0;
    for (const Section& sweep : program_.sweeps) p.work += double(sweep.cost) * product(0, p.inner_axis + 1);
    for (const Section& row : program_.rows) p.work += double(row.cost) * product(0, p.band_axis + 1);
  }

  const Program& program_;
  Tiling tiling_{};
  int axis_count_;
  int64_t extents_[kMaxAxes];
};

}  // namespace

int64_t span_of(const Layout& layout) {
  int64_t span = 1;
  for (int d = 0; d < layout.rank; ++d) {
    if (layout.sizes[d] <= 0) return 0;
    if (layout.strides[d] < 0) refuse("a tensor has a negative stride");
    span = bounded(span + times(layout.sizes[d] - 1, layout.strides[d]));
  }
  return span;
}

Tiling make_tiling(const Program& program, const int64_t* sizes, const Layout* tensors, int64_t tile) {
  return Tiler(program, sizes, tensors, tile).run();
}

}  // namespace dvm
