#include "contractions/fused.h"

namespace dvm {

bool Fused::overlaps(size_t tensor, const void* data, int64_t bytes) const {
  const auto ours = reinterpret_cast<uintptr_t>(tensors_[tensor]), theirs = reinterpret_cast<uintptr_t>(data);
  return ours < theirs + bytes && theirs < ours + tiling_.spans[tensor] * dtype_bytes(program_.tensors[tensor].dtype);
}

bool Fused::touches(const void* data, int64_t bytes) const {
  for (size_t t = 0; t < tensors_.size(); ++t)
    if (overlaps(t, data, bytes)) return true;
  return false;
}

bool Fused::stores_only(const void* data) const {
  for (size_t t = 0; t < tensors_.size(); ++t)
    if (program_.tensors[t].written && (tensors_[t] != data || program_.tensors[t].read)) return false;
  return true;
}

// The tiler merges what axes it can, so its swept axis may run through many rows.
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

bool Fused::is_in_order(size_t access) const {
  const AccessInfo& info = program_.accesses[access];
  const TiledAccess& tiled = tiling_.accesses[access];
  int64_t elements = 1;
  for (int axis = tiling_.inner_axis; axis >= 0; elements *= tiling_.sizes[axis--])
    if (tiling_.sizes[axis] != 1 && tiled.strides[axis] != elements) return false;
  return !tiled.offset && !info.clipped && info.scope == Scope::kSweep;
}

// Whether each point touches the matrix at its own element, and nowhere else.
bool Fused::walks(const Dense& matrix) const {
  for (size_t a = 0; a < program_.accesses.size(); ++a) {
    const int t = program_.accesses[a].tensor;
    if (t < 0 || !overlaps(t, matrix.data, matrix.rows * matrix.columns * matrix.element_bytes)) continue;
    if (tensors_[t] != matrix.data || dtype_bytes(program_.tensors[t].dtype) != matrix.element_bytes || !is_in_order(a))
      return false;
  }
  return true;
}

Matrix Fused::companion(const Dense& matrix) const {
  for (size_t a = 0; a < program_.accesses.size(); ++a) {
    const int t = program_.accesses[a].tensor;
    if (t >= 0 && tensors_[t] != matrix.data && dtype_bytes(program_.tensors[t].dtype) == matrix.element_bytes &&
        is_in_order(a))
      return {tensors_[t], program_.tensors[t].dtype, 0, 0};
  }
  return {};
}

int64_t Fused::points() const {
  int64_t count = 1;
  for (int axis = 0; axis <= tiling_.band_axis; ++axis) count *= tiling_.sizes[axis];
  return count;
}

bool Fused::split_by_rows(const Dense& matrix) {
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
  launch_.emplace(program_, tiling_, tensors_.data(), scalars_.data(), execution_);
  return true;
}

void Fused::run_on(std::initializer_list<void*> own, int64_t points) {
  thread_local std::vector<void*> tensors;
  tensors = tensors_;
  std::copy(own.begin(), own.end(), tensors.begin());
  Launch launch(program_, tiling_, tensors.data(), scalars_.data(), execution_);
  Worker(launch).run_block(0, 0, 1, points);
  if (launch.failed) launch_->fail(launch.failure);
}

bool Fused::split_over(const std::vector<Dense>& matrices) {
  if (matrices.empty() || !matrices[0].rows || !matrices[0].columns || !cut_rows(matrices[0].columns)) return false;
  for (const Dense& matrix : matrices)
    if (matrix.rows != points() || matrix.columns != matrices[0].columns || !walks(matrix)) return false;
  launch_.emplace(program_, tiling_, tensors_.data(), scalars_.data(), execution_);
  return true;
}

}  // namespace dvm
