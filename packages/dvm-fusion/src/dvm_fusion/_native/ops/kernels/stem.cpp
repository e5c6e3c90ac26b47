// A convolution of very few input channels, such as a net's first. Copying out its windows for a GEMM would take as
// long as multiplying them. So each pixel is copied once, into padded planes, and broadcast from there.
#include "ops/kernels/filters.h"

namespace dvm {
namespace {

template <class Row>
class Stem {
 public:
  Stem(const SlidingWindowTask& task, Allocator& scratch) : task_(task), filters_(task, scratch, task.channels) {
    words_ = Row::kKR == 1 ? filters_.weights : scratch.take(k_, task.channels);
    offsets_ = reinterpret_cast<int32_t*>(scratch.take(1, k_).data);
    planes_ = scratch.take(task.group * height_, padded(x_.reach(task.width)));
  }

  void run() {
    for (int64_t c = 0; c < task_.group; ++c) read_plane(c);
    for (int64_t c = 0; c < task_.group; c += Row::kKR) {
      const bool is_last = c + 1 == task_.group;
      float* const plane = planes_[c * height_];
      if (Row::kKR == 2) pair_up(plane, plane, is_last ? nullptr : planes_[(c + 1) * height_], height_ * planes_.pitch);
      for (int64_t dy = 0, position = 0; dy < y_.kernel_size; ++dy) {
        for (int64_t dx = 0; dx < x_.kernel_size; ++dx, ++position) {
          const int64_t value = c * task_.next_channel + position * task_.next_position;
          const int64_t word = Row::kKR == 1 ? value : c / 2 * area_ + position;
          offsets_[word] = (c * height_ + dy * y_.dilation) * planes_.pitch + dx * x_.dilation;
          if (Row::kKR == 2 && !task_.has_weights)
            pair_up(words_[word], filters_.weights[value],
                    is_last ? nullptr : filters_.weights[value + task_.next_channel], task_.channels);
        }
      }
    }
    const auto convolve_as = [&](auto format) {
      using Format = decltype(format);
      x_.stride == 1 ? convolve<Format, 1>(0) : convolve<Format, 2>(0);
    };
    if constexpr (Row::kKR == 1) {
      with_format(task_.out.dtype, convolve_as);
    } else {
      convolve_as(format::bfloat16{});
    }
  }

 private:
  // Makes words of two channels in bfloat16, from whole vectors of widened values. A missing channel is all zeros.
  static void pair_up(float* to, const float* even, const float* odd, int64_t count) {
    for (int64_t at = 0; at < count; at += kWidth)
      store(to + at, load<Words>(even + at) >> 16 | (odd ? load<Words>(odd + at) : Words{}));
  }

  void read_plane(int64_t channel) {
    const int64_t top = y_.first(task_.top), left = x_.first(0), width = x_.reach(task_.width);
    const int64_t begin = least(-left, width), end = most(least(x_.size - left, width), begin);
    const Matrix plane{task_.image.moved(channel * task_.windows->channel_stride).data, task_.image.dtype, y_.pitch,
                       x_.pitch};
    for (int64_t y = top; y < top + height_; ++y) {
      const Rows row = planes_.from(channel * height_ + y - top, 0);
      if (y < 0 || y >= y_.size) {
        zero_bytes(row.data, 4 * width);
        continue;
      }
      zero_bytes(row.data, 4 * begin), zero_bytes(row.data + end, 4 * (width - end));
      read(row.from(0, begin), plane.from(y, 0), 1, end - begin);
    }
  }

  // Takes the output channels from this one on, in register tiles that are as wide as they can be.
  template <class Format, int Stride, int Vectors = kNRVectors>
  void convolve(int64_t channel) const {
    for (; channel + Vectors * kWidth <= task_.channels; channel += Vectors * kWidth)
      convolve_rows<Format, Stride, Vectors>(channel);
    if constexpr (Vectors > 1) convolve<Format, Stride, Vectors - 1>(channel);
  }

  template <class Format, int Stride, int Vectors>
  __attribute__((noinline)) void convolve_rows(int64_t channel) const {
    constexpr int kPixels = mr_for(Vectors);
    const Rows weights = words_.from(0, channel);
    const Finisher finisher = filters_.finisher;
    const int64_t k = k_, width = task_.width, out_pitch = task_.out.row_stride;
    for (int64_t y = 0; y < task_.height; ++y) {
      for (int64_t first = 0; first < width; first += kPixels) {
        const int64_t x = least(first, width - kPixels);  // the last tile ends with the row
        const float* const corner = planes_[y * y_.stride] + x * Stride;
        Floats sums[kPixels][Vectors] = {};
        for (int64_t at = 0; at < k; ++at) {
          const float* pixels = corner + offsets_[at];
          asm("" : "+r"(pixels));  // or the compiler would keep an address for each pixel
#pragma GCC unroll 32
          for (int n = 0; n < kPixels * Vectors; ++n) {
            Floats& sum = sums[n / Vectors][n % Vectors];
            const auto word = (Floats)splat<Words>(load<uint32_t>(pixels + n / Vectors * Stride));
            sum = Row::multiply_add(sum, word, load<Floats>(weights[at] + n % Vectors * kWidth));
          }
        }
        auto* const to =
            static_cast<typename Format::Stored*>(task_.out.data) + ((task_.top + y) * width + x) * out_pitch + channel;
#pragma GCC unroll 32
        for (int n = 0; n < kPixels * Vectors; ++n)
          sums[n / Vectors][n % Vectors] += load<Floats>(filters_.bias + channel + n % Vectors * kWidth);
        finisher.template store_tile<Format>(sums, to, out_pitch, channel);
      }
    }
  }

  const SlidingWindowTask& task_;
  const WindowAxis y_ = task_.windows->y, x_ = task_.windows->x;
  const int64_t height_ = y_.reach(task_.height), area_ = task_.windows->kernel_area();
  const int64_t k_ = pieces(task_.group, Row::kKR) * area_;  // in words
  const Filters filters_;
  Rows words_, planes_;  // the first has the weights as the row of the table multiplies them
  int32_t* offsets_;     // in the planes, from a window's corner to each of its values
};

static_assert(kMostMR <= kNarrowestStem);

template <class Row>
int64_t run_with(const SlidingWindowTask& task, float* memory) {
  Allocator scratch{memory};
  Stem<Row> stem(task, scratch);
  if (memory) stem.run();
  return scratch.used;
}

}  // namespace

int64_t DVM_ISA::stem(const SlidingWindowTask& task, float* memory) {
#if defined(DVM_HAS_BFLOAT16)
  if (task.stage.has_bfloat16_instructions && task.group > 1) return run_with<BFloat16>(task, memory);
#endif
  return run_with<Float32>(task, memory);
}

}  // namespace dvm
