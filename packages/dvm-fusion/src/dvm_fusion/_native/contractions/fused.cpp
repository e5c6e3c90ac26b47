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
  if (p.across || inner != p.band_axis + 1 || p.sizes[inner] % columns) return false;
  if (has_reductions()) return p.sizes[inner] == columns && p.chunks == 1;
  if (program_.sweeps.size() != 1) return false;
  if (p.sizes[inner] == columns) return true;
  p.sizes[inner] /= columns, p.sizes[inner + 1] = columns;
  for (TiledAccess& access : p.accesses)
    access.strides[inner + 1] = access.strides[inner], access.strides[inner] *= columns;
  ++p.band_axis, ++p.inner_axis;
  return true;
}

// Whether each point touches the matrix at its own element, and nowhere else.
bool Fused::walks(const Dense& matrix) const {
  for (size_t a = 0; a < program_.accesses.size(); ++a) {
    const AccessInfo& info = program_.accesses[a];
    const TiledAccess& access = tiling_.accesses[a];
    if (info.tensor < 0 || !overlaps(info.tensor, matrix.data, matrix.rows * matrix.columns * matrix.element_bytes))
      continue;
    if (tensors_[info.tensor] != matrix.data || access.offset || info.clipped || info.scope != Scope::kSweep ||
        dtype_bytes(program_.tensors[info.tensor].dtype) != matrix.element_bytes)
      return false;
    int64_t elements = 1;
    for (int axis = tiling_.inner_axis; axis >= 0; elements *= tiling_.sizes[axis--])
      if (tiling_.sizes[axis] != 1 && access.strides[axis] != elements) return false;
  }
  return true;
}

bool Fused::split_over(const std::vector<Dense>& matrices) {
  if (matrices.empty() || !matrices[0].rows || !matrices[0].columns || !cut_rows(matrices[0].columns)) return false;
  int64_t rows = 1;
  for (int axis = 0; axis <= tiling_.band_axis; ++axis) rows *= tiling_.sizes[axis];
  for (const Dense& matrix : matrices)
    if (matrix.rows != rows || matrix.columns != matrices[0].columns || !walks(matrix)) return false;
  launch_.emplace(program_, tiling_, tensors_.data(), scalars_.data(), execution_);
  return true;
}

}  // namespace dvm
