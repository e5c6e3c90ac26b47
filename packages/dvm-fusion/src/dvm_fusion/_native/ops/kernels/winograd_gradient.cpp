// A block of the gradient of 3 x 3 filters, by the adjoint of Winograd's F(2 x 2, 3 x 3). Each position of the
// transformed square is a GEMM whose K runs over the tiles.
#include "ops/kernels/patches.h"
#include "ops/kernels/winograd_transforms.h"
#include "ops/tasks.h"

namespace dvm {
namespace {

constexpr int64_t kTilesAtOnce = 48, kGradPitch = kGradientBlock + 16;
constexpr int kArea = 16;

// The transformed gradient has a row for each tile, and the micro-kernel reads it in place as its transpose.
struct Transposing : Float32 {};
template <>
constexpr int64_t kStepOfA<Transposing> = kGradPitch;

template <int Side, class Transform>
__attribute__((noinline)) void transform_tiles(Matrix image, int64_t image_stride, const Windows& windows, Span tiles,
                                               int64_t channels, Rows memory, Rows to, int64_t chunk,
                                               Transform transform) {
  Segment segments[kTilesAtOnce];
  const int64_t count = find_segments(segments, windows, tiles.first, tiles.count);
  for (const Segment* segment = segments; segment != segments + count; ++segment) {
    const Patch<Side> patch(image.moved(segment->image * image_stride), windows, *segment, channels, memory);
    for (int64_t tile = 0; tile < segment->count; ++tile)
      for_each_vector<4>(patch, 2 * tile, channels, to.from(0, (segment->at + tile) * chunk), chunk, transform);
  }
}

// Returns false if a value is not finite, or if those at one filter position dwarf those at another. The transforms
// mix the positions, so the small ones would then be spoiled.
bool finish(const WinogradGradientTask& task, Rows sums, Rows taps) {
  Integers tops[9] = {};
  for (int64_t row = 0; row < task.outputs; ++row) {
    for (int64_t c = 0; c < task.inputs; c += kWidth) {
      transform_square(
          Tile2::filter_adjoint,
          [&](int y, int x)
              __attribute__((always_inline)) { return load<Floats>(sums[4 * y + x] + row * kGradientBlock + c); },
          [&](int y, int x, Floats value) __attribute__((always_inline)) {
            tops[3 * y + x] = kLarger(tops[3 * y + x], magnitudes_of(value));
            store(taps[3 * y + x] + c, value);
          });
    }
    write({task.out.from(row, 0).data, task.out.dtype, task.tile_windows->channels, 1}, taps, 9, task.inputs);
  }
  int64_t high = 0, low = INT32_MAX;
  for (const Integers top : tops)
    high = most(high, fold_lanes(top, kLarger)), low = least(low, fold_lanes(top, kLarger));
  return high < kInfiniteMagnitude && high - low < kWidestRange;
}

}  // namespace

int64_t DVM_ISA::winograd_gradient(const WinogradGradientTask& task, float* memory, bool* is_sound) {
  Allocator scratch{memory};
  const Rows sums = scratch.take(kArea, kGradientBlock * kGradientBlock + 16), taps = scratch.take(9, kGradientBlock);
  const Rows images = scratch.take(kGradientBlock / kNR * kArea, kTilesAtOnce * kNR + 16);
  const Rows grads = scratch.take(kArea, kTilesAtOnce * kGradPitch + 16);
  const Rows patch = Patch<4>::take_memory(scratch, *task.tile_windows, kTilesAtOnce, kGradientBlock);
  if (!memory) return scratch.used;
  const int64_t at_once = pieces(task.tiles.count, pieces(task.tiles.count, kTilesAtOnce));
  Prefetchers none;
  for (int64_t done = 0; done < task.tiles.count; done += at_once) {
    const Span tiles{task.tiles.first + done, least(at_once, task.tiles.count - done)};
    transform_tiles<4>(task.image, task.image_stride, *task.tile_windows, tiles, task.inputs, patch, images, kNR,
                       [](auto source, auto sink)
                           __attribute__((always_inline)) { transform_square(Tile2::image, source, sink); });
    transform_tiles<2>(task.grad, task.grad_stride, *task.grad_windows, tiles, task.outputs, patch, grads, kGradPitch,
                       [](auto source, auto sink)
                           __attribute__((always_inline)) { transform_square(Tile2::result_adjoint, source, sink); });
    for (int at = 0; at < kArea; ++at) {
      const Rows own{sums[at], kGradientBlock};
      macrokernel<Transposing>({{grads[at], 1}}, {{images[at], kNR}, kArea * images.pitch}, done ? own : Rows{}, own,
                               task.outputs, padded(task.inputs), tiles.count, none);
    }
  }
  *is_sound = finish(task, sums, taps);
  return scratch.used;
}

}  // namespace dvm
