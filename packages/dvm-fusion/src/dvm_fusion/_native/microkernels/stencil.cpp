// Pooling, and convolution whose groups fit in a vector, as a depthwise one's do. Each channel has a lane.
//
// The tile's part of the image is first copied, with its padding, so the loops need no test for borders.
#include "microkernels/packing.h"

namespace dvm {
namespace {

constexpr int kMostPlacesAtOnce = 8;  // so many sums hide the latency of an FMA

// What one tap sees from neighbouring places.
struct Seen {
  const float* first;
  int64_t next;
  DVM_INLINE const float* operator[](int place) const { return first + place * next; }
};

template <class Combine, int Places>
DVM_INLINE void each_place(Floats (&values)[Places], Seen seen, Combine combine) {
#pragma GCC unroll 8
  for (int p = 0; p < Places; ++p) values[p] = combine(values[p], seen[p]);
}

// Each lane picks from its own group, which is narrower than the vector.
DVM_INLINE Floats pick_lanes(Floats x, Bits<Floats> lanes) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((__m512i)lanes, x);
#elif defined(__AVX2__)
  return _mm256_permutevar_ps(x, (__m256i)lanes);
#else
  return Floats{x[lanes[0]], x[lanes[1]], x[lanes[2]], x[lanes[3]]};
#endif
}

class Stencil {
 public:
  Stencil(const StencilTask& task, Allocator& scratch)
      : task_(task), down_(task.windows->down), along_(task.windows->along), pitch_(padded(task.channels)) {
    // A shorter row is computed as a whole batch of places too, and the rest is dropped.
    const int64_t width = most(task.width, kMostPlacesAtOnce);
    columns_ = along_.reach(task.width);
    patch_ = scratch.take(down_.reach(task.height) * columns_ + along_.reach(width) - columns_, pitch_);
    weights_ = scratch.take(task.windows->taps() * task.group + 1, pitch_);
    results_ = scratch.take(task.height * task.width + kMostPlacesAtOnce, pitch_);
  }

  void run() {
    read_patch();
    const Matrix out = task_.out.from(task_.top * along_.places + task_.left, 0);
    const bool in_place = out.has_float_rows() && task_.channels == pitch_ && task_.width >= kMostPlacesAtOnce - 1;
    if (in_place) results_ = rows_of(out);
    if (task_.kind == StencilTask::kMaximum) {
      slide([](int64_t) { return splat<Floats>(-__builtin_inff()); },
            [](auto& tops, Seen seen, int64_t, int64_t) __attribute__((always_inline)) {
              each_place(tops, seen, [](Floats top, const float* pixel) {
                const auto x = load<Floats>(pixel);
                return (x > top) | (x != x) ? x : top;
              });
            });
    } else if (task_.kind == StencilTask::kAverage) {
      slide([](int64_t) { return Floats{}; },
            [](auto& sums, Seen seen, int64_t, int64_t) __attribute__((always_inline)) {
              each_place(sums, seen, [](Floats sum, const float* pixel) { return sum + load<Floats>(pixel); });
            });
      divide();
    } else {
      convolve();
    }
    if (!in_place) write(out, results_, task_.height * task_.width, task_.channels);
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
    const int64_t next_tap = task_.next_tap * pitch_, next_channel = task_.next_channel * pitch_;
    // `spread` gives each lane the nth channel of its group.
    const auto in_groups = [&](auto count, auto spread) __attribute__((always_inline)) {
      slide(bias, [=](auto& sums, Seen seen, int64_t tap, int64_t c) __attribute__((always_inline)) {
        for (int32_t n = 0; n < count; ++n) {
          const auto factor = load<Floats>(weights.data + tap * next_tap + n * next_channel + c);
          each_place(sums, seen, [&](Floats sum, const float* pixel) { return mad(spread(pixel, n), factor, sum); });
        }
      });
    };
    const Bits<Floats> first_of_group = lane_numbers<Bits<Floats>>() & -int32_t(group);
    if (group == 1) {
      in_groups(std::integral_constant<int, 1>{}, [](const float* pixel, int32_t) { return load<Floats>(pixel); });
    } else if (group == kWidth) {
      in_groups(kWidth, [](const float* pixel, int32_t n) { return splat<Floats>(pixel[n]); });
    } else {
      in_groups(group,
                [=](const float* pixel, int32_t n) { return pick_lanes(load<Floats>(pixel), first_of_group + n); });
    }
  }

  template <class Start, class Combine>
  void slide(Start start, Combine combine) {
    constexpr int kFewer = kMostPlacesAtOnce - 1;
    pieces(task_.width, kFewer) == pieces(task_.width, kMostPlacesAtOnce) ? slide_by<kFewer>(start, combine)
                                                                          : slide_by<kMostPlacesAtOnce>(start, combine);
  }

  template <int Places, class Start, class Combine>
  __attribute__((noinline)) void slide_by(Start start, Combine combine) {
    const int64_t next_place = along_.step * pitch_, next_tap = along_.dilation * pitch_;
    const int64_t across = along_.taps, taps = down_.taps * across;
    const int64_t next_row = down_.dilation * columns_ * pitch_ - (across - 1) * next_tap;
    const int64_t height = task_.height, width = task_.width;
    const Rows patch = patch_, results = results_;
    for (int64_t y = 0; y < height; ++y) {
      for (int64_t first = 0; first < width; first += Places) {
        const int64_t x = most(least(first, width - Places), 0);  // the last batch ends with the row
        const float* const corner = patch[y * down_.step * columns_ + x * along_.step];
        float* const to = results[y * width + x];
        for (int64_t c = 0; c < patch.pitch; c += kWidth) {
          Floats values[Places];
#pragma GCC unroll 8
          for (Floats& value : values) value = start(c);
          const float* pixel = corner + c;
          for (int64_t tap = 0, end = across; tap < taps;) {
            combine(values, Seen{pixel, next_place}, tap, c);
            const bool ends_row = ++tap == end;
            pixel += ends_row ? next_row : next_tap, end += ends_row * across;
          }
#pragma GCC unroll 8
          for (int p = 0; p < Places; ++p) store(to + p * results.pitch + c, values[p]);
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
