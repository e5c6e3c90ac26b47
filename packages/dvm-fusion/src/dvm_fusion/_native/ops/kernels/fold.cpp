// Adds each window's values to the pixels that it covers, which is the second half of a transposed convolution.
#include "gemm/kernels/packing.h"
#include "ops/tasks.h"

namespace dvm {

// A row of the result is summed in scratch memory. Each pixel gets its terms in the order of the filter positions.
int64_t DVM_ISA::fold(const FoldTask& task, float* memory) {
  const WindowAxis y = task.windows->y, x = task.windows->x;
  const int64_t channels = task.windows->channels, pitch = padded(channels), whole = channels / kWidth * kWidth;
  Allocator scratch{memory};
  const Rows bias = scratch.take(1, pitch), sums = scratch.take(x.size, pitch);
  if (!memory) return scratch.used;
  zero_bytes(bias.data, 4 * pitch);
  if (task.bias.data) read(bias, task.bias, 1, channels);
  for (int64_t row = task.top; row < task.top + task.height; ++row) {
    for (int64_t column = 0; column < x.size; ++column) copy_bytes(sums[column], bias.data, 4 * pitch);
    for (int64_t dy = 0; dy < y.kernel_size; ++dy) {
      const int64_t below = row + y.padding - dy * y.dilation;
      if (below < 0 || below % y.stride || below / y.stride >= y.outputs) continue;
      for (int64_t dx = 0; dx < x.kernel_size; ++dx) {
        const Rows values =
            rows_of(task.values).from(below / y.stride * x.outputs, (dy * x.kernel_size + dx) * channels);
        for (int64_t window = 0, column = x.first(0) + dx * x.dilation; window < x.outputs;
             ++window, column += x.stride) {
          if (uint64_t(column) >= uint64_t(x.size)) continue;
          float* const to = sums[column];
          const float* const from = values[window];
          for (int64_t c = 0; c < whole; c += kWidth) store(to + c, load<Floats>(to + c) + load<Floats>(from + c));
          for (int64_t c = whole; c < channels; ++c) to[c] += from[c];
        }
      }
    }
    write(task.out.from(row * x.size, 0), sums, x.size, channels);
  }
  return scratch.used;
}

}  // namespace dvm
