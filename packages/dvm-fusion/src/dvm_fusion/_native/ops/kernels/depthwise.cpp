// The usual depthwise convolutions, on channels-last images that are read in place. Each channel has a lane.
// A pixel is loaded once for all the outputs of a batch that see it, and the padding is skipped.
#include "ops/kernels/filters.h"

namespace dvm {
namespace {

template <class Format, int Width, int Stride, int Outputs>
void convolve_rows(const SlidingWindowTask& task, const Filters& filters) {
  const Rows weights = filters.weights;
  const Finisher finisher = filters.finisher;
  constexpr int kReach = (Outputs - 1) * Stride + Width;
  const WindowAxis y = task.windows->y, x = task.windows->x;
  const int64_t channels = task.channels, next_row = y.dilation * y.pitch, out_pitch = task.out.row_stride;
  const auto* const image = static_cast<const typename Format::Stored*>(task.image.data);
  auto* const out = static_cast<typename Format::Stored*>(task.out.data);
  const float* const bias = filters.bias;
  for (int64_t row = task.top; row < task.top + task.height; ++row) {
    const int64_t top = y.first(row), first = top < 0 ? pieces(-top, y.dilation) : 0;
    const int64_t end = least(y.kernel_size, top < y.size ? pieces(y.size - top, y.dilation) : 0);
    for (int64_t output = 0; output < x.outputs; output += Outputs) {
      const int64_t left = x.first(output), count = x.outputs - output;
      const auto columns_before = [&](int64_t column) { return (1u << least(most(column - left, 0), kReach)) - 1; };
      uint32_t inside = columns_before(x.size) & ~columns_before(0);
      const int64_t corner = (top + first * y.dilation) * y.pitch + left * x.pitch;
      for (int64_t c = 0; c < channels; c += kWidth) {
        Floats sums[Outputs][1];
#pragma GCC unroll 8
        for (auto& sum : sums) sum[0] = load<Floats>(bias + c);
        for (int64_t dy = first, line = corner + c; dy < end; ++dy, line += next_row) {
          Floats factors[Width];
#pragma GCC unroll 7
          for (int dx = 0; dx < Width; ++dx) factors[dx] = load<Floats>(weights[dy * Width + dx] + c);
          // Both keep the compiler from holding a test and an address for each column, in registers that it lacks.
          int64_t at = line;
          asm("" : "+r"(inside));
#pragma GCC unroll 21
          for (int column = 0; column < kReach; ++column, at += x.pitch) {
            asm("" : "+r"(at));
            if (__builtin_expect(!(inside >> column & 1), 0)) continue;
            const auto pixel = load_widened<Format>(image + at);
#pragma GCC unroll 7
            for (int dx = 0; dx < Width; ++dx)
              if (const int n = (column - dx) / Stride; column >= dx && (column - dx) % Stride == 0 && n < Outputs)
                sums[n][0] = mad(pixel, factors[dx], sums[n][0]);
          }
        }
        auto* const to = out + (row * x.outputs + output) * out_pitch + c;
        finisher.store_tile<Format>(sums, to, out_pitch, c, count);
      }
    }
  }
}

template <class Format, int Width>
void convolve_with_width(const SlidingWindowTask& task, const Filters& filters) {
  const WindowAxis& x = task.windows->x;
  if (pieces(x.outputs, 7) == pieces(x.outputs, 8))
    return (x.stride == 1 ? convolve_rows<Format, Width, 1, 7> : convolve_rows<Format, Width, 2, 7>)(task, filters);
  (x.stride == 1 ? convolve_rows<Format, Width, 1, 8> : convolve_rows<Format, Width, 2, 8>)(task, filters);
}

}  // namespace

int64_t DVM_ISA::depthwise(const SlidingWindowTask& task, float* memory) {
  Allocator scratch{memory};
  const int64_t width = task.windows->x.kernel_size;
  const Filters filters(task, scratch, task.channels + 16);
  if (!memory) return scratch.used;
  const auto convolve = [&](auto format) {
    using Format = decltype(format);
    (width == 3   ? convolve_with_width<Format, 3>
     : width == 5 ? convolve_with_width<Format, 5>
                  : convolve_with_width<Format, 7>)(task, filters);
  };
  task.image.is_float() ? convolve(format::float32{}) : convolve(format::bfloat16{});
  return scratch.used;
}

}  // namespace dvm
