// Averages over windows that differ in size. The lanes hold a pixel's channels, or in a plane, neighbouring pixels.
#include "gemm/kernels/packing.h"
#include "ops/tasks.h"

namespace dvm {
namespace {

// The pixels along one axis that an output averages, as ATen chooses them.
Span window_of(int64_t output, int64_t outputs, int64_t pixels) {
  const int64_t first = output * pixels / outputs;
  return {first, pieces((output + 1) * pixels, outputs) - first};
}

class Averager {
 public:
  Averager(const InterpolationTask& task, Allocator& scratch) : task_(task) {
    copy_ = scratch.take(1, length_).data, between_ = scratch.take(1, is_plane_ ? length_ : 0).data;
    sums_ = scratch.take(task.width, pitch_);
    columns_ = reinterpret_cast<Span*>(scratch.take(task.width, sizeof(Span) / 4).data);
  }

  void run() {
    // Lanes without a value are added too, and subnormal leftovers would be slow.
    if (!is_in_place_) zero_bytes(copy_, 4 * length_);
    for (int64_t x = 0; x < task_.width; ++x) columns_[x] = window_of(x, task_.width, task_.image_width);
    for (int64_t y = 0; y < task_.height; ++y) {
      const Span rows = window_of(task_.top + y, task_.all_rows, task_.image_height);
      const Matrix out = task_.out.from(y * task_.width, 0);
      zero_bytes(sums_.data, 4 * task_.width * pitch_);
      if (is_plane_) {
        zero_bytes(between_, 4 * length_);
        for (int64_t row = rows.first; row < rows.end(); ++row) add_to_between(read_row(row));
        add_columns<float>(between_, rows.count), write(out.transposed(), sums_, 1, task_.width);
        continue;
      }
      for (int64_t row = rows.first; row < rows.end(); ++row)
        add_columns<Floats>(read_row(row), row + 1 == rows.end() ? rows.count : 0);
      write(out, sums_, task_.width, task_.channels);
    }
  }

 private:
  const float* read_row(int64_t row) const {
    const Matrix from = task_.image.moved(row * task_.image_pitch);
    if (is_in_place_) return from.floats();
    is_plane_ ? read({copy_, 0}, from.transposed(), 1, task_.image_width)
              : read({copy_, pitch_}, from, task_.image_width, task_.channels);
    return copy_;
  }

  void add_to_between(const float* row) const {
    float* const sums = between_;
    const int64_t count = task_.image_width;
    int64_t at = 0;
    for (; at + kWidth <= count; at += kWidth) store(sums + at, load<Floats>(sums + at) + load<Floats>(row + at));
    if (at < count) store(sums + at, load<Floats>(sums + at) + load_bytes(row + at, 4 * (count - at)));
  }

  // A value is one pixel of a plane, or a vector of one pixel's channels. The last row of a window brings the number of
  // its `rows`, and the sums are then divided.
  template <class Value>
  void add_columns(const float* row, int64_t rows) const {
    const Rows sums = sums_;
    for (int64_t x = 0; x < task_.width; ++x) {
      const Span columns = columns_[x];
      for (int64_t c = 0; c < sums.pitch; c += sizeof(Value) / 4) {
        Value sum{};
        for (int64_t column = columns.first; column < columns.end(); ++column)
          sum += load<Value>(row + column * sums.pitch + c);
        sum += load<Value>(sums[x] + c);
        store(sums[x] + c, rows ? sum / float(rows * columns.count) : sum);
      }
    }
  }

  const InterpolationTask& task_;
  const bool is_plane_ = task_.channels == 1;
  const int64_t pitch_ = is_plane_ ? 1 : padded(task_.channels), length_ = padded(task_.image_width * pitch_);
  const bool is_in_place_ = task_.image.is_float() && task_.image.row_stride == pitch_ &&
                            (is_plane_ || (task_.image.column_stride == 1 && task_.channels == pitch_));
  float *copy_, *between_;  // a row that cannot be read in place, and the sum of a plane's rows
  Rows sums_;
  Span* columns_;  // of each output's window
};

}  // namespace

int64_t DVM_ISA::adaptive_average(const InterpolationTask& task, float* memory) {
  Allocator scratch{memory};
  Averager averager(task, scratch);
  if (memory) averager.run();
  return scratch.used;
}

}  // namespace dvm
