// How one launch walks its iteration space. A tiling follows from sizes and strides alone, never
// from the number of threads, so results have the same bits however the tasks are shared out.
//
// A task takes a *band* of points along one parallel axis and *sweeps* it over the reduced axes, a
// tile at a time. A kernel without reduced axes sweeps its innermost axis instead. When bands are
// few and long, the sweep is cut into *chunks*, which can be tasks of their own.
#pragma once

#include "vm/program.h"

namespace dvm {

struct Layout {
  int rank;
  const int64_t* sizes;
  const int64_t* strides;
};

// The elements from the first to past the last, or 0 if there are none. Throws for a negative stride.
int64_t span_of(const Layout& layout);

struct Operand {
  void* data;
  Layout layout;
};

struct TiledAccess {
  int64_t offset;
  int64_t strides[kMaxAxes + 2];  // by tiled axis
};

struct Tiling {
  // In order: the outer parallel axes, the band's axis, the outer swept axes, the inner swept axis.
  int64_t sizes[kMaxAxes + 2];
  int band_axis, inner_axis;
  int swapped_axis;  // if not 0, this axis and the one before it are not in the order of their memory
  std::vector<TiledAccess> accesses;
  std::vector<int64_t> spans;  // by tensor
  int64_t tile;                // the most elements in a tile
  bool across;                 // a tile's columns run along the band
  int64_t band;                // points in a band
  int64_t band_step;           // of which a tile takes this many
  int64_t inner_step;          // and this many along the inner swept axis
  int64_t bands_per_line, bands;
  int64_t steps_per_line, steps;  // tiles in a sweep
  int64_t chunk_steps, chunks;
  double work;  // in additions, roughly
};

// A `tile` of 0 leaves that choice to the tiler.
Tiling make_tiling(const Program& program, const int64_t* sizes, const Layout* tensors, int64_t tile);

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace dvm
