// The gradients of a depthwise convolution, one channel of one image at a time, with the lanes along its rows.
//
// The padded image is split into *phases*: the pixels that lie a whole number of strides apart. Each filter
// position (*tap*) then sees one phase, shifted, so no loop here has a stride.
#include "gemm/kernels/packing.h"
#include "ops/tasks.h"
#include "simd/vmath.h"

namespace dvm {
namespace {

struct Phases {
  const WindowAxis& axis;
  int64_t most_shift = (axis.kernel_size - 1) * axis.dilation / axis.stride;
  int64_t extent = most(axis.outputs + most_shift, pieces(axis.padding + axis.size, axis.stride));

  int64_t of(int64_t tap) const { return tap * axis.dilation % axis.stride; }
  int64_t shift(int64_t tap) const { return tap * axis.dilation / axis.stride; }
  // The part of a phase that is no padding: where it starts, the pixel there, and its length.
  int64_t start(int64_t phase) const { return pieces(most(axis.padding - phase, 0), axis.stride); }
  int64_t pixel(int64_t phase) const { return start(phase) * axis.stride + phase - axis.padding; }
  int64_t count(int64_t phase) const { return pieces(most(axis.size - pixel(phase), 0), axis.stride); }
};

class Planes {
 public:
  Planes(const DepthwiseBackwardTask& task, Allocator& scratch) : task_(task) {
    const int64_t margin = y_.most_shift * pitch_ + x_.most_shift;
    zeroed_ = scratch.take(1, margin + area_ * (1 + y_.axis.stride * x_.axis.stride));
    grad_ = {zeroed_.from(0, margin).data, pitch_}, phases_ = {grad_.from(0, area_).data, area_};
    sums_ = {scratch.take(1, area_).data, pitch_};
    taps_ = reinterpret_cast<Tap*>(scratch.take(count_, sizeof(Tap) / 4).data);
    filters_ = scratch.take(task.channels, count_);
    totals_ = reinterpret_cast<double*>(scratch.take(task.channels, 2 * (count_ + 1)).data);
  }

  void run() {
    const int64_t width = x_.axis.kernel_size;
    zero_bytes(zeroed_.data, 4 * zeroed_.pitch), zero_bytes(totals_, 8 * task_.channels * (count_ + 1));
    for (int64_t t = 0; t < count_; ++t)
      taps_[t] = {y_.of(t / width) * x_.axis.stride + x_.of(t % width),
                  y_.shift(t / width) * pitch_ + x_.shift(t % width)};
    for (int64_t c = 0; c < task_.channels; ++c)
      read({filters_[c], width}, task_.filters.at(0, c), y_.axis.kernel_size, width);
    for (int64_t n = 0; n < task_.images; ++n) {
      for (int64_t c = 0; c < task_.channels; ++c) {
        read(grad_, task_.grad.at(n, c), y_.axis.outputs, x_.axis.outputs);
        if (task_.grad_input.first.data) spread(filters_[c], task_.grad_input.at(n, c));
        if (task_.grad_filters.first.data) correlate(task_.input.at(n, c), totals_ + c * (count_ + 1));
        if (task_.grad_bias.first.data) totals_[c * (count_ + 1) + count_] += sum_of_grad();
      }
    }
    for (int64_t c = 0; c < task_.channels; ++c) {
      const double* const totals = totals_ + c * (count_ + 1);
      for (int64_t t = 0; t < count_; ++t) filters_[c][t] = totals[t];
      if (task_.grad_filters.first.data)
        write(task_.grad_filters.at(0, c), {filters_[c], width}, y_.axis.kernel_size, width);
      if (float total = totals[count_]; task_.grad_bias.first.data) write(task_.grad_bias.at(0, c), {&total, 0}, 1, 1);
    }
  }

 private:
  static constexpr int kSideBySide = 8;  // vectors

  struct Tap {
    int64_t phase, shift;
  };

  // `visit` gets each phase's number, its pixels in `image`, where those begin in the phase, and their shape.
  template <class Visit>
  void for_each_phase(Matrix image, Visit visit) const {
    const int64_t stride_y = y_.axis.stride, stride_x = x_.axis.stride;
    for (int64_t y = 0; y < stride_y; ++y) {
      for (int64_t x = 0; x < stride_x; ++x) {
        if (!y_.count(y) || !x_.count(x)) continue;
        Matrix pixels = image.from(y_.pixel(y), x_.pixel(x));
        pixels.row_stride *= stride_y, pixels.column_stride *= stride_x;
        visit(y * stride_x + x, pixels, y_.start(y) * pitch_ + x_.start(x), y_.count(y), x_.count(x));
      }
    }
  }

  // Computes the image's gradient. All rows are taken as one, since zeros lie between those of `grad_`.
  void spread(const float* filter, Matrix grad_image) const {
    for_each_phase(grad_image, [&](int64_t phase, Matrix pixels, int64_t start, int64_t rows, int64_t columns) {
      for (int64_t at = 0; at < (rows - 1) * pitch_ + columns; at += kSideBySide * kWidth) {
        Floats sums[kSideBySide] = {};
        for (int64_t t = 0; t < count_; ++t) {
          if (taps_[t].phase != phase) continue;
          const float* const grad = grad_.data + start + at - taps_[t].shift;
#pragma GCC unroll 8
          for (int v = 0; v < kSideBySide; ++v)
            sums[v] = mad(load<Floats>(grad + v * kWidth), splat<Floats>(filter[t]), sums[v]);
        }
#pragma GCC unroll 8
        for (int v = 0; v < kSideBySide; ++v) store(sums_.data + at + v * kWidth, sums[v]);
      }
      write(pixels, sums_, rows, columns);
    });
  }

  template <int Taps>
  void correlate_taps(int64_t first, double* totals) const {
    const float* seen[Taps];
    for (int t = 0; t < Taps; ++t) {
      const Tap& tap = taps_[least(first + t, count_ - 1)];
      seen[t] = phases_[tap.phase] + tap.shift;
    }
    const int64_t outputs = x_.axis.outputs, whole = outputs / kWidth * kWidth;
    // Zeros times what lies past the last output might be NaN.
    const auto is_place = lane_numbers<Floats>() < float(outputs - whole);
    Floats sums[Taps] = {};
    for (int64_t row = 0; row < y_.axis.outputs * pitch_; row += pitch_) {
      const auto add = [&](int64_t at, auto keep) __attribute__((always_inline)) {
        const Floats grad = keep(load<Floats>(grad_.data + at));
#pragma GCC unroll 9
        for (int t = 0; t < Taps; ++t) sums[t] = mad(keep(load<Floats>(seen[t] + at)), grad, sums[t]);
      };
      for (int64_t at = row; at < row + whole; at += kWidth) add(at, [](Floats x) { return x; });
      if (whole < outputs) add(row + whole, [&](Floats x) { return is_place ? x : Floats{}; });
    }
#pragma GCC unroll 9
    for (int t = 0; t < Taps; ++t)
      if (first + t < count_) totals[first + t] += fold_lanes(sums[t], kAdd);
  }

  void correlate(Matrix image, double* totals) const {
    for_each_phase(image, [&](int64_t phase, Matrix pixels, int64_t start, int64_t rows, int64_t columns) {
      read({phases_[phase] + start, pitch_}, pixels, rows, columns);
    });
    for (int64_t first = 0; first < count_; first += 9)
      count_ - first <= 4 ? correlate_taps<4>(first, totals) : correlate_taps<9>(first, totals);
  }

  float sum_of_grad() const {
    Floats sums[kSideBySide] = {};
    for (int64_t at = 0; at < y_.axis.outputs * pitch_; at += kSideBySide * kWidth)
      for (int v = 0; v < kSideBySide; ++v) sums[v] += load<Floats>(grad_.data + at + v * kWidth);
    for (int v = 1; v < kSideBySide; ++v) sums[0] += sums[v];
    return fold_lanes(sums[0], kAdd);
  }

  const DepthwiseBackwardTask& task_;
  const Phases y_{task_.windows->y}, x_{task_.windows->x};
  const int64_t count_ = task_.windows->kernel_area(), pitch_ = x_.extent;
  const int64_t area_ = y_.extent * pitch_ + kSideBySide * kWidth;  // with room to run over
  Rows zeroed_, grad_, phases_, sums_, filters_;
  Tap* taps_;
  double* totals_;  // for each channel: of each tap, and of the bias
};

}  // namespace

int64_t DVM_ISA::depthwise_backward(const DepthwiseBackwardTask& task, float* memory) {
  Allocator scratch{memory};
  Planes planes(task, scratch);
  if (memory) planes.run();
  return scratch.used;
}

}  // namespace dvm
