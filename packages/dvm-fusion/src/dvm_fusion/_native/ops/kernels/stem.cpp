// A convolution of very few input channels, such as a net's first. Copying out its windows for a GEMM would take as
// long as multiplying them. So each pixel is copied once, into padded planes, and broadcast from there.
#include "ops/kernels/filters.h"

namespace dvm {
namespace {

class Stem {
 public:
  Stem(const SlidingWindowTask& task, Allocator& scratch) : task_(task), filters_(task, scratch, task.channels) {
    offsets_ = reinterpret_cast<int32_t*>(scratch.take(1, filters_.k).data);
    planes_ = scratch.take(task.group * height_, x_.reach(task.width));
  }

  void run() {
    for (int64_t c = 0; c < task_.group; ++c) {
      read_plane(c);
      for (int64_t dy = 0, position = 0; dy < y_.kernel_size; ++dy)
        for (int64_t dx = 0; dx < x_.kernel_size; ++dx, ++position)
          offsets_[c * task_.next_channel + position * task_.next_position] =
              (c * height_ + dy * y_.dilation) * planes_.pitch + dx * x_.dilation;
    }
    with_format(task_.out.dtype, [&](auto format) {
      using Format = decltype(format);
      x_.stride == 1 ? convolve<Format, 1>(0) : convolve<Format, 2>(0);
    });
  }

 private:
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
    const Rows weights = filters_.weights.from(0, channel);
    const Finisher finisher = filters_.finisher;
    const int64_t k = filters_.k, width = task_.width, out_pitch = task_.out.row_stride;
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
            sum =
                mad(splat<Floats>(pixels[n / Vectors * Stride]), load<Floats>(weights[at] + n % Vectors * kWidth), sum);
          }
        }
        auto* const to =
            static_cast<typename Format::Stored*>(task_.out.data) + ((task_.top + y) * width + x) * out_pitch + channel;
#pragma GCC unroll 32
        for (int n = 0; n < kPixels * Vectors; ++n)
          sums[n / Vectors][n % Vectors] += load<Floats>(filters_.bias + channel + n % Vectors * kWidth);
        finisher.store_tile<Format>(sums, to, out_pitch, channel);
      }
    }
  }

  const SlidingWindowTask& task_;
  const WindowAxis y_ = task_.windows->y, x_ = task_.windows->x;
  const int64_t height_ = y_.reach(task_.height);
  const Filters filters_;
  Rows planes_;
  int32_t* offsets_;  // in the planes, from a window's corner to each of its values
};

static_assert(kMostMR <= kNarrowestStem);

}  // namespace

int64_t DVM_ISA::stem(const SlidingWindowTask& task, float* memory) {
  Allocator scratch{memory};
  Stem stem(task, scratch);
  if (memory) stem.run();
  return scratch.used;
}

}  // namespace dvm
