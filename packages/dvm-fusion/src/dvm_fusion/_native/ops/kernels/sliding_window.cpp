// Pooling, and convolution whose groups fit in a vector, as a depthwise one's do. Each channel has a lane.
//
// The tile's part of the image is first copied, with its padding, so the loops need no test for borders.
#include "gemm/kernels/output_stage.h"
#include "ops/tasks.h"

namespace dvm {
namespace {

constexpr int kMostOutputsAtOnce = 8;  // so many sums hide the latency of an FMA

// The input pixels that neighbouring outputs have at one filter position.
struct Seen {
  const float* first;
  int64_t next;
  DVM_INLINE const float* operator[](int output) const { return first + output * next; }
};

template <class Combine, int Outputs>
DVM_INLINE void each_output(Floats (&values)[Outputs], Seen seen, Combine combine) {
#pragma GCC unroll 8
  for (int p = 0; p < Outputs; ++p) values[p] = combine(values[p], seen[p]);
}

class SlidingWindow {
 public:
  SlidingWindow(const SlidingWindowTask& task, Allocator& scratch)
      : task_(task), y_(task.windows->y), x_(task.windows->x), pitch_(padded(task.channels)) {
    // A shorter row is computed as a whole batch of outputs too, and the rest is dropped.
    const int64_t width = most(task.width, kMostOutputsAtOnce);
    columns_ = x_.reach(task.width);
    patch_ = scratch.take(y_.reach(task.height) * columns_ + x_.reach(width) - columns_, pitch_);
    weights_ = scratch.take(task.windows->kernel_area() * task.group + 1, pitch_);
    results_ = scratch.take(task.height * task.width + kMostOutputsAtOnce, pitch_);
    vectors_ = Finisher::take_memory(scratch, task.channels);
  }

  void run() {
    read_patch();
    const Matrix out = task_.out.from(task_.top * x_.outputs + task_.left, 0);
    const bool in_place = out.has_float_rows() && task_.channels == pitch_ && task_.width >= kMostOutputsAtOnce - 1;
    if (in_place) results_ = rows_of(out);
    if (task_.kind == SlidingWindowTask::kMaximum) {
      slide([](int64_t) { return splat<Floats>(-__builtin_inff()); },
            [](auto& tops, Seen seen, int64_t, int64_t) __attribute__((always_inline)) {
              each_output(tops, seen, [](Floats top, const float* pixel) {
                const auto x = load<Floats>(pixel);
                return (x > top) | (x != x) ? x : top;
              });
            });
    } else if (task_.kind == SlidingWindowTask::kAverage) {
      slide([](int64_t) { return Floats{}; },
            [](auto& sums, Seen seen, int64_t, int64_t) __attribute__((always_inline)) {
              each_output(sums, seen, [](Floats sum, const float* pixel) { return sum + load<Floats>(pixel); });
            });
      divide();
    } else {
      convolve();
    }
    const int64_t pixels = task_.height * task_.width;
    if (task_.stage.changes_sums()) {
      Finisher(task_.stage, vectors_, task_.channels).store_block(out, results_, 0, pixels, task_.channels);
    } else if (!in_place) {
      write(out, results_, pixels, task_.channels);
    }
  }

 private:
  void read_patch() {
    const float outside = task_.kind == SlidingWindowTask::kMaximum ? -__builtin_inff() : 0;
    const int64_t top = y_.first(task_.top), left = x_.first(task_.left);
    const int64_t begin = least(most(-left, 0), columns_), end = most(least(x_.size - left, columns_), begin);
    const Matrix image{task_.image.data, task_.image.dtype, x_.pitch, task_.windows->channel_stride};
    for (int64_t y = top; y < top + y_.reach(task_.height); ++y) {
      const Rows row = patch_.from((y - top) * columns_, 0);
      if (y < 0 || y >= y_.size || begin == end || task_.channels < pitch_) {
        fill_floats(row.data, outside, columns_ * pitch_);
      } else {
        fill_floats(row.data, outside, begin * pitch_), fill_floats(row[end], outside, (columns_ - end) * pitch_);
      }
      if (y < 0 || y >= y_.size || begin == end) continue;
      read(row.from(begin, 0), image.moved(y * y_.pitch).from(left + begin, 0), end - begin, task_.channels);
      if (image.element_bytes() > 1) continue;
      const float scale = task_.scale, zero_point = task_.zero_point;
      for (float *at = row[begin], *const last = row[end]; at < last; at += kWidth)
        store(at, (load<Floats>(at) - zero_point) * scale);
    }
  }

  void convolve() {
    const int64_t group = task_.group, count_k = task_.windows->kernel_area() * group;
    const Rows weights = weights_;
    zero_bytes(weights.data, 4 * (count_k + 1) * pitch_);
    read(weights, task_.weights, count_k, task_.channels);
    if (task_.bias.data) read(weights.from(count_k, 0), task_.bias, 1, task_.channels);
    const auto bias = [=](int64_t c) { return load<Floats>(weights[count_k] + c); };
    const int64_t next_position = task_.next_position * pitch_, next_channel = task_.next_channel * pitch_;
    // `spread` gives each lane the nth channel of its group.
    const auto in_groups = [&](auto count, auto spread) __attribute__((always_inline)) {
      slide(bias, [=](auto& sums, Seen seen, int64_t position, int64_t c) __attribute__((always_inline)) {
        for (int32_t n = 0; n < count; ++n) {
          const auto factor = load<Floats>(weights.data + position * next_position + n * next_channel + c);
          each_output(sums, seen, [&](Floats sum, const float* pixel) { return mad(spread(pixel, n), factor, sum); });
        }
      });
    };
    const Bits<Floats> first_of_group = lane_numbers<Bits<Floats>>() & -int32_t(group);
    if (group == 1) {
      in_groups(Known<1>{}, [](const float* pixel, int32_t) { return load<Floats>(pixel); });
    } else if (group == kWidth) {
      in_groups(kWidth, [](const float* pixel, int32_t n) { return splat<Floats>(pixel[n]); });
    } else {
      in_groups(group, [=](const float* pixel, int32_t n) {
        return pick_lanes<true>(load<Floats>(pixel), first_of_group + n);
      });
    }
  }

  template <class Start, class Combine>
  void slide(Start start, Combine combine) {
    constexpr int kFewer = kMostOutputsAtOnce - 1;
    pieces(task_.width, kFewer) == pieces(task_.width, kMostOutputsAtOnce)
        ? slide_by<kFewer>(start, combine)
        : slide_by<kMostOutputsAtOnce>(start, combine);
  }

  template <int Outputs, class Start, class Combine>
  __attribute__((noinline)) void slide_by(Start start, Combine combine) {
    const int64_t next_output = x_.stride * pitch_, next_position = x_.dilation * pitch_;
    const int64_t across = x_.kernel_size, area = y_.kernel_size * across;
    const int64_t next_row = y_.dilation * columns_ * pitch_ - (across - 1) * next_position;
    const int64_t height = task_.height, width = task_.width;
    const Rows patch = patch_, results = results_;
    for (int64_t y = 0; y < height; ++y) {
      for (int64_t first = 0; first < width; first += Outputs) {
        const int64_t x = most(least(first, width - Outputs), 0);  // the last batch ends with the row
        const float* const corner = patch[y * y_.stride * columns_ + x * x_.stride];
        float* const to = results[y * width + x];
        for (int64_t c = 0; c < patch.pitch; c += kWidth) {
          Floats values[Outputs];
#pragma GCC unroll 8
          for (Floats& value : values) value = start(c);
          const float* pixel = corner + c;
          for (int64_t position = 0, end = across; position < area;) {
            combine(values, Seen{pixel, next_output}, position, c);
            const bool ends_row = ++position == end;
            pixel += ends_row ? next_row : next_position, end += ends_row * across;
          }
#pragma GCC unroll 8
          for (int p = 0; p < Outputs; ++p) store(to + p * results.pitch + c, values[p]);
        }
      }
    }
  }

  void divide() {
    for (int64_t y = 0; y < task_.height; ++y) {
      for (int64_t x = 0; x < task_.width; ++x) {
        const float count =
            y_.counted(task_.top + y, task_.counts_padding) * x_.counted(task_.left + x, task_.counts_padding);
        float* const sums = results_[y * task_.width + x];
        for (int64_t c = 0; c < pitch_; c += kWidth)
          store(sums + c, load<Floats>(sums + c) / (task_.divisor ? task_.divisor : count));
      }
    }
  }

  const SlidingWindowTask& task_;
  const WindowAxis y_, x_;
  const int64_t pitch_;
  int64_t columns_;                 // of the patch
  Rows patch_, weights_, results_;  // a row for each input pixel, weight or output pixel
  Rows vectors_;                    // of the output stage
};

}  // namespace

int64_t DVM_ISA::sliding_window(const SlidingWindowTask& task, float* memory) {
  Allocator scratch{memory};
  SlidingWindow window(task, scratch);
  if (memory) window.run();
  return scratch.used;
}

}  // namespace dvm
