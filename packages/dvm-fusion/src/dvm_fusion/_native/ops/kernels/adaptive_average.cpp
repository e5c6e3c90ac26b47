// Averages over windows that differ in size. The rows of a window are added up first, and then the columns of that sum.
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
    copy_ = scratch.take(1, length_).data, sums_ = scratch.take(1, length_).data;
    staged_ = scratch.take(1, task.width * pitch_).data;
    columns_ = reinterpret_cast<Span*>(scratch.take(task.width, sizeof(Span) / 4).data);
  }

  void run() {
    zero_bytes(copy_, 4 * length_);  // lanes without a value are added too, and subnormal leftovers would be slow
    for (int64_t x = 0; x < task_.width; ++x) columns_[x] = window_of(x, task_.width, task_.image_width);
    for (int64_t y = 0; y < task_.height; ++y) {
      const Span rows = window_of(task_.top + y, task_.all_rows, task_.image_height);
      zero_bytes(sums_, 4 * length_);
      for (int64_t row = rows.first; row < rows.end(); ++row) add_row(row);
      const Matrix out = task_.out.from(y * task_.width, 0);
      if (task_.channels == 1) {
        average_columns<float>(rows.count), write(out.transposed(), {staged_, 0}, 1, task_.width);
      } else {
        average_columns<Floats>(rows.count), write(out, {staged_, pitch_}, task_.width, task_.channels);
      }
    }
  }

 private:
  void add_row(int64_t row) const {
    const Matrix from = task_.image.moved(row * task_.image_pitch);
    const bool is_plane = task_.channels == 1;
    const bool is_in_place = from.is_float() && from.row_stride == pitch_ &&
                             (is_plane || (from.column_stride == 1 && task_.channels == pitch_));
    if (!is_in_place)
      is_plane ? read({copy_, 0}, from.transposed(), 1, task_.image_width)
               : read({copy_, pitch_}, from, task_.image_width, task_.channels);
    const float* const values = is_in_place ? from.floats() : copy_;
    float* const sums = sums_;
    const int64_t count = task_.image_width * pitch_;
    int64_t at = 0;
    for (; at + kWidth <= count; at += kWidth) store(sums + at, load<Floats>(sums + at) + load<Floats>(values + at));
    if (at < count) store(sums + at, load<Floats>(sums + at) + load_bytes(values + at, 4 * (count - at)));
  }

  // A value is one pixel of a plane, or a vector of one pixel's channels.
  template <class Value>
  void average_columns(int64_t rows) const {
    const Rows sums{sums_, pitch_}, to{staged_, pitch_};
    for (int64_t x = 0; x < task_.width; ++x) {
      const Span columns = columns_[x];
      for (int64_t c = 0; c < sums.pitch; c += sizeof(Value) / 4) {
        Value sum{};
        for (int64_t column = columns.first; column < columns.end(); ++column) sum += load<Value>(sums[column] + c);
        store(to[x] + c, sum / float(rows * columns.count));
      }
    }
  }

  const InterpolationTask& task_;
  const int64_t pitch_ = task_.channels == 1 ? 1 : padded(task_.channels), length_ = padded(task_.image_width * pitch_);
  float *copy_, *sums_, *staged_;  // the first holds a row of the image that cannot be read in place
  Span* columns_;                  // of each output's window
};

}  // namespace

int64_t DVM_ISA::adaptive_average(const InterpolationTask& task, float* memory) {
  Allocator scratch{memory};
  Averager averager(task, scratch);
  if (memory) averager.run();
  return scratch.used;
}

}  // namespace dvm
