// Pooling, and convolution whose groups fit in a vector, as a depthwise one's do. Each channel has a lane.
//
// The tile's part of the image is first copied, with its padding, so the loops need no test for borders.
#include "microkernels/packing.h"

namespace dvm {
namespace {

constexpr int kPlacesAtOnce = kVectorBytes == 32 ? 4 : 8;
using Batch = Floats[kPlacesAtOnce];

template <class Combine>
DVM_INLINE auto each_place(Combine combine) {
  return [=](Batch& values, const Batch& seen, int64_t tap, int64_t channel) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int p = 0; p < kPlacesAtOnce; ++p) values[p] = combine(values[p], seen[p], tap, channel);
  };
}

DVM_INLINE Floats pick_lanes(Floats x, Bits<Floats> lanes) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((__m512i)lanes, x);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(x, (__m256i)lanes);
#else
  return Floats{x[lanes[0]], x[lanes[1]], x[lanes[2]], x[lanes[3]]};
#endif
}

class Stencil {
 public:
  Stencil(const StencilTask& task, Allocator& scratch)
      : task_(task), down_(task.windows->down), along_(task.windows->along), pitch_(padded(task.channels)) {
    // The last places of a row are computed in a whole batch too, and then dropped.
    const int64_t width = pieces(task.width, kPlacesAtOnce) * kPlacesAtOnce;
    columns_ = along_.reach(task.width);
    patch_ = scratch.take(down_.reach(task.height) * columns_ + along_.reach(width) - columns_, pitch_);
    weights_ = scratch.take(task.windows->taps() * task.group + 1, pitch_);
    results_ = scratch.take(task.height * task.width + kPlacesAtOnce, pitch_);
  }

  void run() {
    read_patch();
    if (task_.kind == StencilTask::kMaximum) {
      slide([](int64_t) { return splat<Floats>(-__builtin_inff()); },
            each_place([](Floats top, Floats x, int64_t, int64_t) { return (x > top) | (x != x) ? x : top; }));
    } else if (task_.kind == StencilTask::kAverage) {
      slide([](int64_t) { return Floats{}; },
            each_place([](Floats sum, Floats x, int64_t, int64_t) { return sum + x; }));
      divide();
    } else {
      convolve();
    }
    write(task_.out.from(task_.top * along_.places + task_.left, 0), results_, task_.height * task_.width,
          task_.channels);
  }

 private:
  void read_patch() {
    const float outside = task_.kind == StencilTask::kMaximum ? -__builtin_inff() : 0;
    const int64_t top = down_.first(task_.top), left = along_.first(task_.left);
    const int64_t begin = least(most(-left, 0), columns_), end = most(least(along_.size - left, columns_), begin);
    const Matrix image{task_.image.data, task_.image.dtype, along_.stride, task_.windows->channel_stride};
    for (int64_t y = top; y < top + down_.reach(task_.height); ++y) {
      const Rows row = patch_.from((y - top) * columns_, 0);
      if (y < 0 || y >= down_.size || begin == end || task_.channels < pitch_) {
        fill_floats(row.data, outside, columns_ * pitch_);
      } else {
        fill_floats(row.data, outside, begin * pitch_), fill_floats(row[end], outside, (columns_ - end) * pitch_);
      }
      if (y >= 0 && y < down_.size && begin < end)
        read(row.from(begin, 0), image.moved(y * down_.stride).from(left + begin, 0), end - begin, task_.channels);
    }
  }

  void convolve() {
    const int64_t group = task_.group, terms = task_.windows->taps() * group;
    const Rows weights = weights_;
    zero_bytes(weights.data, 4 * (terms + 1) * pitch_);
    read(weights, task_.weights, terms, task_.channels);
    if (task_.bias.data) read(weights.from(terms, 0), task_.bias, 1, task_.channels);
    const auto bias = [=](int64_t c) { return load<Floats>(weights[terms] + c); };
    const auto weight = [=, next = task_.next_tap](int64_t tap, int64_t c) { return weights[tap * next] + c; };
    if (group == 1)
      return slide(bias, each_place([=](Floats sum, Floats x, int64_t tap, int64_t c) {
                     return mad(x, load<Floats>(weight(tap, c)), sum);
                   }));
    const Bits<Floats> first_of_group = lane_numbers<Bits<Floats>>() & -int32_t(group);
    slide(bias, [=, next = task_.next_channel * pitch_](Batch& sums, const Batch& x, int64_t tap, int64_t c) {
      for (int32_t n = 0; n < group; ++n) {
        const Floats factor = load<Floats>(weight(tap, c) + n * next);
#pragma GCC unroll 8
        for (int p = 0; p < kPlacesAtOnce; ++p) sums[p] = mad(pick_lanes(x[p], first_of_group + n), factor, sums[p]);
      }
    });
  }

  template <class Start, class Combine>
  DVM_INLINE void slide(Start start, Combine combine) {
    const int64_t next_place = along_.step * pitch_, next_tap = along_.dilation * pitch_;
    const int64_t height = task_.height, width = task_.width;
    const Rows patch = patch_, results = results_;
    for (int64_t y = 0; y < height; ++y) {
      for (int64_t x = 0; x < width; x += kPlacesAtOnce) {
        for (int64_t c = 0; c < patch.pitch; c += kWidth) {
          Batch values, seen;
#pragma GCC unroll 8
          for (Floats& value : values) value = start(c);
          for (int64_t i = 0, tap = 0; i < down_.taps; ++i) {
            const float* pixel = patch[(y * down_.step + i * down_.dilation) * columns_ + x * along_.step] + c;
            for (int64_t j = 0; j < along_.taps; ++j, ++tap, pixel += next_tap) {
#pragma GCC unroll 8
              for (int p = 0; p < kPlacesAtOnce; ++p) seen[p] = load<Floats>(pixel + p * next_place);
              combine(values, seen, tap, c);
            }
          }
#pragma GCC unroll 8
          for (int p = 0; p < kPlacesAtOnce; ++p) store(results[y * width + x + p] + c, values[p]);
        }
      }
    }
  }

  int64_t taps_that_count(const Slide& slide, int64_t place) const {
    const int64_t margin = task_.counts_padding ? slide.padding : 0, first = slide.first(place);
    return least(first + slide.taps, slide.size + margin) - most(first, -margin);
  }

  void divide() {
    for (int64_t y = 0; y < task_.height; ++y) {
      for (int64_t x = 0; x < task_.width; ++x) {
        const float count = taps_that_count(down_, task_.top + y) * taps_that_count(along_, task_.left + x);
        float* const sums = results_[y * task_.width + x];
        for (int64_t c = 0; c < pitch_; c += kWidth)
          store(sums + c, load<Floats>(sums + c) / (task_.divisor ? task_.divisor : count));
      }
    }
  }

  const StencilTask& task_;
  const Slide down_, along_;
  const int64_t pitch_;
  int64_t columns_;                 // of the patch
  Rows patch_, weights_, results_;  // a row for each pixel, tap or place
};

}  // namespace

int64_t DVM_ISA::slide(const StencilTask& task, float* memory) {
  Allocator scratch{memory};
  Stencil stencil(task, scratch);
  if (memory) stencil.run();
  return scratch.used;
}

}  // namespace dvm
