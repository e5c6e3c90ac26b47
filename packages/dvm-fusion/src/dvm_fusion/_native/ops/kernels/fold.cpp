// Adds each window's values to the pixels that it covers. That is the second half of a transposed convolution, and the
// gradient of an average.
#include "gemm/kernels/microkernel.h"
#include "ops/tasks.h"

namespace dvm {
namespace {

// A row of the result is summed in scratch memory.
class Folder {
 public:
  Folder(const FoldTask& task, Allocator& scratch) : task_(task) {
    bias_ = scratch.take(1, pitch_), sums_ = scratch.take(x_.size, pitch_);
    grads_ = scratch.take(task.is_average ? x_.outputs : 0, pitch_);
  }

  void run() {
    zero_bytes(bias_.data, 4 * pitch_);
    if (task_.bias.data) read(bias_, task_.bias, 1, channels_);
    for (int64_t row = task_.top; row < task_.top + task_.height; ++row) {
      for (int64_t column = 0; column < x_.size; ++column) copy_bytes(sums_[column], bias_.data, 4 * pitch_);
      // The last filter position comes first, so that a row of windows is still held when the next row needs it.
      for (int64_t dy = y_.kernel_size; dy--;) {
        const int64_t below = row + y_.padding - dy * y_.dilation, windows = below / y_.stride;
        if (below < 0 || below % y_.stride || windows >= y_.outputs) continue;
        task_.is_average ? add_gradients(windows) : add_values(windows, dy);
      }
      write(task_.out.from(row * x_.size, 0), sums_, x_.size, channels_);
    }
  }

 private:
  // Calls `add` with each window of a row, a column of its filter, and the column of the result that this covers.
  template <class Add>
  DVM_INLINE void for_each_covered(Add add) const {
    const WindowAxis x = x_;
    for (int64_t dx = 0; dx < x.kernel_size; ++dx)
      for (int64_t window = 0, column = x.first(0) + dx * x.dilation; window < x.outputs; ++window, column += x.stride)
        if (uint64_t(column) < uint64_t(x.size)) add(window, dx, column);
  }

  void add_values(int64_t windows, int64_t dy) const {
    const int64_t channels = channels_, whole = channels / kWidth * kWidth;
    const Rows sums = sums_, values = rows_of(task_.values).from(windows * x_.outputs, dy * x_.kernel_size * channels);
    for_each_covered([=](int64_t window, int64_t dx, int64_t column) __attribute__((always_inline)) {
      float* const to = sums[column];
      const float* const from = values[window] + dx * channels;
      for (int64_t c = 0; c < whole; c += kWidth) store(to + c, load<Floats>(to + c) + load<Floats>(from + c));
      for (int64_t c = whole; c < channels; ++c) to[c] += from[c];
    });
  }

  void add_gradients(int64_t windows) {
    if (windows != held_) read_gradients(held_ = windows);
    const Rows sums = sums_, grads = grads_;
    for_each_covered([=](int64_t window, int64_t, int64_t column) __attribute__((always_inline)) {
      for (int64_t c = 0; c < sums.pitch; c += kWidth)
        store(sums[column] + c, load<Floats>(sums[column] + c) + load<Floats>(grads[window] + c));
    });
  }

  // Reads those of one row of windows, divided as their sums were.
  void read_gradients(int64_t windows) const {
    const bool counts_padding = task_.counts_padding;
    clear_padding(grads_, channels_, x_.outputs);
    read(grads_, task_.values.moved(windows * task_.values_pitch), x_.outputs, channels_);
    for (int64_t window = 0; window < x_.outputs; ++window) {
      const float divisor =
          task_.divisor ? task_.divisor : y_.counted(windows, counts_padding) * x_.counted(window, counts_padding);
      for (float *at = grads_[window], *const end = at + pitch_; at < end; at += kWidth)
        store(at, load<Floats>(at) / divisor);
    }
  }

  const FoldTask& task_;
  const WindowAxis y_ = task_.windows->y, x_ = task_.windows->x;
  const int64_t channels_ = task_.windows->channels, pitch_ = padded(channels_);
  Rows bias_, sums_, grads_;
  int64_t held_ = -1;  // the row of windows whose gradients those are
};

}  // namespace

int64_t DVM_ISA::fold(const FoldTask& task, float* memory) {
  Allocator scratch{memory};
  Folder folder(task, scratch);
  if (memory) folder.run();
  return scratch.used;
}

}  // namespace dvm
