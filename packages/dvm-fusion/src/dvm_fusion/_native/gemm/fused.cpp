#include "gemm/fused.h"

namespace dvm {

StageOperands::StageOperands(const Description& described, size_t tensors)
    : mean(described["mean"].integer(-1, tensors)),
      scale(described["scale"].integer(-1, tensors)),
      shift(described["shift"].integer(-1, tensors)),
      residual(described["residual"].integer(-1, tensors)),
      low(described["low"].real()),
      high(described["high"].real()) {}

// A block's points must be in the order of their memory, even where a launch of its own is faster in another.
Fused::Fused(const Ready& ready, const std::vector<int>& links)
    : program_(*ready.program), links_(links), original_(ready.tiling), tiling_(*original_) {
  if (const int axis = tiling_.swapped_axis) {
    std::swap(tiling_.sizes[axis], tiling_.sizes[axis - 1]);
    for (TiledAccess& access : tiling_.accesses) std::swap(access.strides[axis], access.strides[axis - 1]);
  }
}

bool Fused::stores_only(int link) const {
  for (size_t t = 0; t < links_.size(); ++t)
    if (program_.tensors[t].written && (links_[t] != link || program_.tensors[t].read)) return false;
  return true;
}

// Makes the tiling's swept axis one row long. The tiler merges what axes it can, so it may run through many rows.
bool Fused::cut_rows(int64_t columns) {
  Tiling& p = tiling_;
  const int inner = p.inner_axis;
  if (program_.scatters || p.across || inner != p.band_axis + 1 || p.sizes[inner] % columns) return false;
  if (has_reductions()) return p.sizes[inner] == columns && p.chunks == 1;
  if (program_.sweeps.size() != 1) return false;
  if (p.sizes[inner] == columns) return true;
  p.sizes[inner] /= columns, p.sizes[inner + 1] = columns;
  for (TiledAccess& access : p.accesses)
    access.strides[inner + 1] = access.strides[inner], access.strides[inner] *= columns;
  ++p.band_axis, ++p.inner_axis;
  return true;
}

// Whether the access has the nth point at the nth element of rows that begin so far apart.
bool Fused::is_in_order(size_t access, int64_t pitch) const {
  const AccessInfo& info = program_.accesses[access];
  const TiledAccess& tiled = tiling_.accesses[access];
  // In memory the columns are innermost. Across rows, they are the band's axis, and the swept axis comes next.
  const int columns = tiling_.across ? tiling_.band_axis : tiling_.inner_axis;
  if (tiling_.sizes[columns] != 1 && tiled.strides[columns] != 1) return false;
  int64_t elements = pitch;
  for (int axis = tiling_.inner_axis; axis >= 0; --axis) {
    if (axis == columns) continue;
    if (tiling_.sizes[axis] != 1 && tiled.strides[axis] != elements) return false;
    elements *= tiling_.sizes[axis];
  }
  return !tiled.offset && !info.clipped && info.scope == Scope::kSweep;
}

// Whether the access goes in order through a tensor that lies as the matrix does.
bool Fused::walks(size_t access, const Dense& matrix) const {
  return is_in_order(access, matrix.pitch) &&
         dtype_bytes(dtype_of(program_.accesses[access].tensor)) == matrix.element_bytes;
}

bool Fused::walks_in_order(int tensor) const {
  for (size_t a = 0; a < program_.accesses.size(); ++a)
    if (program_.accesses[a].tensor == tensor && !is_in_order(a, tiling_.sizes[tiling_.inner_axis])) return false;
  return true;
}

int Fused::companion(const Dense& matrix) const {
  for (size_t a = 0; a < program_.accesses.size(); ++a)
    if (const int t = program_.accesses[a].tensor; t >= 0 && links_[t] < 0 && walks(a, matrix)) return t;
  return -1;
}

bool Fused::fits(const StageOperands& stage, const Dense& matrix) const {
  for (size_t a = 0; a < program_.accesses.size(); ++a) {
    const int t = program_.accesses[a].tensor;
    if (t < 0 || (dtype_of(t) != DType::kFloat32 && dtype_of(t) != DType::kBFloat16 && dtype_of(t) != DType::kFloat16))
      return false;
    if (links_[t] >= 0) continue;
    const int linked = std::max_element(links_.begin(), links_.end()) - links_.begin();
    const bool suits = t == stage.residual ? walks(a, matrix) && dtype_of(t) == dtype_of(linked) : is_row_vector(a);
    if (!suits) return false;
  }
  return !matrix.is_transposed;
}

// Whether the access has the nth element for the nth column of every row.
bool Fused::is_row_vector(size_t access) const {
  const TiledAccess& tiled = tiling_.accesses[access];
  for (int axis = 0; axis <= tiling_.inner_axis; ++axis)
    if (tiling_.sizes[axis] != 1 && tiled.strides[axis] != (axis == tiling_.inner_axis)) return false;
  return !tiled.offset && !program_.accesses[access].clipped;
}

int64_t Fused::points() const {
  int64_t count = 1;
  for (int axis = 0; axis <= tiling_.band_axis; ++axis) count *= tiling_.sizes[axis];
  return count;
}

bool Fused::split_into_rows(const Dense& matrix) {
  const Tiling& p = tiling_;
  if (has_reductions() || program_.scatters || !points() || !matrix.rows || points() % matrix.rows) return false;
  const int64_t per_row = points() / matrix.rows, piece = matrix.columns / per_row;
  for (size_t a = 0; a < program_.accesses.size(); ++a) {
    if (!program_.accesses[a].stored) continue;
    const TiledAccess& store = p.accesses[a];
    int64_t elements = piece;
    for (int axis = p.band_axis; axis >= 0; elements *= p.sizes[axis--])
      if (p.sizes[axis] != 1 && store.strides[axis] != elements) return false;
    const int64_t last = store.offset + (p.sizes[p.inner_axis] - 1) * store.strides[p.inner_axis];
    if (program_.accesses[a].scope != Scope::kSweep || std::min(store.offset, last) < 0 ||
        std::max(store.offset, last) >= piece || piece * per_row != matrix.columns)
      return false;
  }
  points_per_row_ = per_row;
  return is_split_ = true;
}

bool Fused::are_in_order(const Dense& matrix, const std::vector<int>& links) const {
  for (size_t a = 0; a < program_.accesses.size(); ++a) {
    const int t = program_.accesses[a].tensor;
    if (t >= 0 && std::count(links.begin(), links.end(), links_[t]) && !walks(a, matrix)) return false;
  }
  return true;
}

bool Fused::split_into_blocks(const Dense& matrix, const std::vector<int>& links) {
  if (!matrix.rows || !matrix.columns || !cut_rows(matrix.columns) || matrix.rows != points()) return false;
  return is_split_ = are_in_order(matrix, links);
}

bool Fused::split_into_groups(const Dense& matrix, const std::vector<int>& links) {
  const Tiling& p = tiling_;
  if (!rows_per_group() || program_.is_ordered() || p.inner_axis != p.band_axis + 1 || p.chunks > 1) return false;
  if (p.sizes[p.band_axis] != matrix.columns || points() * rows_per_group() != matrix.rows * matrix.columns)
    return false;
  return is_split_ = are_in_order(matrix, links);
}

void Fused::begin(Ready ready) {
  ready_ = std::move(ready);
  launch_.emplace(program_, tiling_, ready_.tensors.data(), ready_.scalars.data(), ready_.execution);
}

void Fused::run_on(std::initializer_list<void*> own, int64_t points) {
  thread_local std::vector<void*> tensors;
  tensors = ready_.tensors;
  std::copy(own.begin(), own.end(), tensors.begin());
  Launch launch(program_, tiling_, tensors.data(), ready_.scalars.data(), ready_.execution);
  Worker(launch).run_block(0, 0, 1, points);
  if (launch.failed) launch_->fail(launch.failure);
}

}  // namespace dvm
