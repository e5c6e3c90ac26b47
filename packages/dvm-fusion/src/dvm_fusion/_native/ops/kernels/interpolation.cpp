// Interpolates between rows first, and then along the one row that this gives. The lanes hold a pixel's channels, or in
// a plane, neighbouring pixels.
#include "gemm/kernels/packing.h"
#include "ops/tasks.h"

namespace dvm {
namespace {

static_assert(kWidth <= kMostLanes);

template <int Count, class Term>
DVM_INLINE Floats weighted_sum(Term term) {
  const auto first = term(0);
  Floats sum = first.value * first.weight;
#pragma GCC unroll 3
  for (int tap = 1; tap < Count; ++tap) sum = mad(term(tap).value, term(tap).weight, sum);
  return sum;
}

struct Term {
  Floats value, weight;
};

class Interpolator {
 public:
  Interpolator(const InterpolationTask& task, Allocator& scratch) : task_(task) {
    copies_ = scratch.take(task.y.count, length_);
    between_ = scratch.take(1, length_ + kWidth).data;
    staged_ = scratch.take(1, padded(task.width * pitch_)).data;
  }

  void run() {
    int64_t copied[4] = {-1, -1, -1, -1};
    for (int64_t y = 0; y < task_.height; ++y) {
      // Neighbouring rows differ in their remainders, so none takes the place of another that is needed.
      const float* rows[4];
      for (int64_t tap = 0; tap < task_.y.count; ++tap) {
        const int64_t row = task_.y.pixels[tap * task_.y.pitch + task_.top + y], slot = row % task_.y.count;
        rows[tap] = read_row(row, copies_[slot], copied[slot] == row), copied[slot] = row;
      }
      const float* const weights = task_.y.weights + task_.top + y;
      task_.y.count == 1   ? down<1>(rows, weights)
      : task_.y.count == 2 ? down<2>(rows, weights)
                           : down<4>(rows, weights);
      const Matrix out = task_.out.from(y * task_.width, 0);
      if (task_.channels == 1) {
        task_.x.count == 2 ? along_plane<2>() : along_plane<4>();
        write(out.transposed(), {staged_, 0}, 1, task_.width);
        continue;
      }
      const bool is_in_place = out.has_float_rows() && task_.channels == pitch_;
      const Rows to = is_in_place ? rows_of(out) : Rows{staged_, pitch_};
      task_.x.count == 2 ? along_pixels<2>(to) : along_pixels<4>(to);
      if (!is_in_place) write(out, to, task_.width, task_.channels);
    }
  }

 private:
  const float* read_row(int64_t row, float* copy, bool is_copied) const {
    const Matrix from = task_.image.moved(row * task_.image_pitch);
    const bool is_plane = task_.channels == 1;
    if (from.is_float() && from.row_stride == pitch_ && (is_plane || from.column_stride == 1) &&
        task_.image_width * task_.channels == length_)
      return from.floats();
    if (is_copied) return copy;
    // Lanes without a value are computed on too, and subnormal leftovers would be slow.
    if (task_.image_width * task_.channels != length_) zero_bytes(copy, 4 * length_);
    is_plane ? read({copy, 0}, from.transposed(), 1, task_.image_width)
             : read({copy, pitch_}, from, task_.image_width, task_.channels);
    return copy;
  }

  template <int Count>
  void down(const float* const (&rows)[4], const float* weights) const {
    Floats factors[Count];
    for (int tap = 0; tap < Count; ++tap) factors[tap] = splat<Floats>(weights[tap * task_.y.pitch]);
    float* const to = between_;
    for (int64_t at = 0, length = length_; at < length; at += kWidth)
      store(to + at, weighted_sum<Count>([&](int tap) { return Term{load<Floats>(rows[tap] + at), factors[tap]}; }));
  }

  template <int Count>
  void along_pixels(Rows to) const {
    const Taps taps = task_.x;
    const Rows between{between_, pitch_};
    for (int64_t x = 0, width = task_.width; x < width; ++x) {
      const float* pixels[Count];
      Floats factors[Count];
      for (int tap = 0; tap < Count; ++tap)
        pixels[tap] = between[taps.pixels[tap * taps.pitch + x]],
        factors[tap] = splat<Floats>(taps.weights[tap * taps.pitch + x]);
      for (int64_t c = 0; c < between.pitch; c += kWidth)
        store(to[x] + c,
              weighted_sum<Count>([&](int tap) { return Term{load<Floats>(pixels[tap] + c), factors[tap]}; }));
    }
  }

  // Where the image is enlarged, the pixels of a vector of outputs lie within one vector.
  static DVM_INLINE Floats gather(const float* row, const int32_t* pixels, int32_t most_fall) {
    const int32_t lowest = most(pixels[0] - most_fall, 0);
    if (pixels[kWidth - 1] + most_fall - lowest < kWidth)
      return pick_lanes(load<Floats>(row + lowest), load<Integers>(pixels) - lowest);
    Floats values;
    for (int lane = 0; lane < kWidth; ++lane) values[lane] = row[pixels[lane]];
    return values;
  }

  template <int Count>
  void along_plane() const {
    const Taps taps = task_.x;
    float *const from = between_, *const to = staged_;
    for (int64_t x = 0, width = task_.width; x < width; x += kWidth) {
      store(to + x, weighted_sum<Count>([&](int tap) {
              return Term{gather(from, taps.pixels + tap * taps.pitch + x, taps.most_fall),
                          load<Floats>(taps.weights + tap * taps.pitch + x)};
            }));
    }
  }

  const InterpolationTask& task_;
  const int64_t pitch_ = task_.channels == 1 ? 1 : padded(task_.channels), length_ = padded(task_.image_width * pitch_);
  Rows copies_;  // of the image's rows, where they cannot be read in place
  float *between_, *staged_;
};

}  // namespace

int64_t DVM_ISA::interpolation(const InterpolationTask& task, float* memory) {
  Allocator scratch{memory};
  Interpolator interpolator(task, scratch);
  if (memory) interpolator.run();
  return scratch.used;
}

}  // namespace dvm
