// One task of a Winograd convolution. The tiles and the filters are transformed, each position of the transformed
// square is a GEMM over the input channels, and the sums are transformed back.
//
// The transforms add neighbouring pixels together, so a huge pixel or an infinity would spoil outputs that it has no
// part in. Such tiles are computed again, directly.
#include "ops/kernels/patches.h"
#include "ops/kernels/winograd_transforms.h"
#include "ops/tasks.h"

namespace dvm {
namespace {

template <class Tile>
class Winograd {
 public:
  Winograd(const WinogradTask& task, WinogradThread* thread, Allocator& scratch) : task_(task), thread_(thread) {
    const int64_t tiles = task.most_tiles;
    // The 16 floats keep the positions of a tile from sharing cache sets.
    tiles_ = scratch.take(chunks_ * kArea, tiles * chunk_ + 16);
    filters_ =
        scratch.take((task.keeps_filters ? pieces(task.all_columns, kNR) * chunks_ : 1) * kArea, chunk_ * kNR + 16);
    sums_ = scratch.take(kArea, tiles * kNR + 16);
    taps_ = scratch.take(9 * chunk_, kNR);
    patch_ = Patch<kSide>::take_memory(scratch, windows_, tiles, channels_);
    staged_ = scratch.take(is_in_place_ ? 0 : tiles * kOutputs * kOutputs, padded(task.columns));
    vectors_ = Finisher::take_memory(scratch, task.columns);
    states_ = reinterpret_cast<State*>(scratch.take(1, tiles).data);
    segments_ = reinterpret_cast<Segment*>(scratch.take(tiles, sizeof(Segment) / 4).data);
  }

  void run() {
    segments_end_ = segments_ + find_segments(segments_, windows_, task_.first_tile, task_.tiles);
    if (thread_->transformed_tile != task_.first_tile) transform_tiles();
    thread_->transformed_tile = task_.first_tile;
    if (task_.keeps_filters) prefetch_images();
    bool is_sound = true;
    for (int64_t column = 0; column < task_.columns; column += kNR) multiply(column), is_sound &= finish(column);
    thread_->has_filters = task_.keeps_filters;
    if (!is_sound) compute_directly();
    const Finisher finisher(task_.stage.from(task_.column), vectors_, task_.columns);
    for (const Segment* segment = segments_; segment != segments_end_; ++segment) hand_over(*segment, finisher);
  }

 private:
  static constexpr int kSide = Tile::kInputs, kOutputs = Tile::kOutputs, kArea = kSide * kSide;
  static constexpr int64_t kLongestChunk = kNR == 16 && kOutputs == 2 ? 128 : 64;

  enum State : int32_t { kSound, kNotFinite, kUneven };

  // The nine filter positions of some input channels, each as a panel.
  struct Taps {
    Rows first;
    int64_t next;
    bool has_pairs = false;  // each word has two channels in bfloat16
    Rows operator[](int tap) const { return {first.data + tap * next, first.pitch}; }
  };

  // Where a segment's outputs go.
  struct Target {
    Rows first;
    int64_t next_row, height, width;
    int64_t top, left;
  };

  int64_t length_of(int64_t chunk) const { return least(chunk_, windows_.channels - chunk * chunk_); }
  int64_t width_at(int64_t column) const { return least(kNR, task_.columns - column); }

  Patch<kSide> read_patch(const Segment& segment) const {
    return {task_.image.moved(segment.image * task_.image_stride), windows_, segment, windows_.channels, patch_};
  }

  // Whether each pixel of these tiles has a channel that is not far below the largest value among them.
  bool is_even(const Patch<kSide>& patch, int64_t first_tile, int64_t tiles) const {
    const int64_t begin = most(first_tile * kOutputs, patch.begin), channels = channels_, pitch = patch.pitch;
    const int64_t pixels = least(first_tile * kOutputs + windows_.x.reach(tiles), patch.end) - begin;
    const auto magnitudes = [](const float* at) { return magnitudes_of(load<Floats>(at)); };
    const int64_t runs = pitch == channels ? 1 : pixels, length = pixels / most(runs, 1) * channels;
    Integers top{};
    for (int row = 0; row < kSide; ++row) {
      const float* run = patch.at(row, begin);
      for (int64_t left = patch.has(row, begin) ? runs : 0; left > 0; --left, run += pitch)
#pragma GCC unroll 4
        for (int64_t c = 0; c < length; c += kWidth) top = kLarger(top, magnitudes(run + c));
    }
    const int32_t too_small = fold_lanes(top, kLarger) - kWidestRange;
    for (int row = 0; row < kSide; ++row) {
      const float* pixel = patch.at(row, begin);
      for (int64_t p = 0, count = patch.has(row, begin) ? pixels : 0; p < count; ++p, pixel += pitch)
        for (int64_t c = 0; !any(magnitudes(pixel + c) > too_small);)
          if ((c += kWidth) == channels) return false;
    }
    return true;
  }

  // The sink of `visit` fills the row `slot` of the GEMMs' A.
  template <class Visit>
  DVM_INLINE void visit_tile(const Patch<kSide>& patch, int64_t tile, int64_t slot, Visit visit) const {
    for_each_vector<kSide>(patch, tile * kOutputs, channels_, tiles_.from(0, slot * chunk_), chunk_, visit);
  }

  __attribute__((noinline)) void transform_tiles() {
    for (const Segment* segment = segments_; segment != segments_end_; ++segment) {
      const auto patch = read_patch(*segment);
      const bool are_all_even = is_even(patch, 0, segment->count);
      for (int64_t tile = 0; tile < segment->count; ++tile) {
        states_[segment->at + tile] = are_all_even || is_even(patch, tile, 1) ? kSound : kUneven;
        visit_tile(patch, tile, segment->at + tile, [](auto source, auto sink) __attribute__((always_inline)) {
          transform_square(Tile::image, source, sink);
        });
      }
    }
  }

  // The filters of one panel and chunk, as a block for each run of their values. It returns the number of blocks.
  int filter_blocks(Matrix (&blocks)[9], int64_t column, int64_t chunk) const {
    const GemmOperand& filters = task_.filters;
    const int64_t channel = chunk * chunk_;
    if (!task_.has_channels_last_filters) return blocks[0] = filters.matrix.from(column, 9 * channel), 1;
    const Matrix panel = filters.form == GemmOperand::kPacked
                             ? Matrix{filters.matrix.from(column / kNR, 0).data, DType::kFloat32, 1, kNR}
                             : filters.matrix.from(column, 0);
    for (int tap = 0; tap < 9; ++tap) blocks[tap] = panel.from(0, (tap * windows_.channels + channel) / kr_);
    return 9;
  }

  Taps read_taps(int64_t column, int64_t chunk) {
    Matrix blocks[9];
    const int count = filter_blocks(blocks, task_.column + column, chunk);
    if (task_.filters.form == GemmOperand::kPacked)
      return {{blocks[0].floats(), kNR}, windows_.channels / kr_ * kNR, kr_ == 2};
    const int64_t length = length_of(chunk), k = 9 / count * length;
    clear_padding(taps_, width_at(column), 9 * length);
    for (int block = 0; block < count; ++block)
      Float32::pack_b(taps_.from(block * k, 0), blocks[block], width_at(column), k);
    return count == 1 ? Taps{{taps_.data, 9 * kNR}, kNR} : Taps{taps_, length * kNR};
  }

  void prefetch_filters(int64_t column, int64_t chunk) {
    Prefetcher& ahead = prefetchers_.later;
    ahead.clear();
    if (chunk == chunks_) chunk = 0, column += kNR;
    if (thread_->has_filters || task_.column + column >= task_.all_columns) return;
    Matrix blocks[9];
    const int count = filter_blocks(blocks, task_.column + column, chunk);
    for (int block = 0; block < count; ++block)
      ahead.add(blocks[block], least(kNR, task_.all_columns - task_.column - column),
                9 / count * length_of(chunk) / kr_);
    ahead.pace(kArea * turns_a_position());
  }

  // Prefetches this task's outputs, and the rows of pixels that the next task is the first to read.
  void prefetch_images() {
    Prefetcher& ahead = prefetchers_.soon;
    const Segment& last = segments_end_[-1];
    const Matrix image{task_.image.data, task_.image.dtype, windows_.x.pitch, windows_.channel_stride};
    if (segments_end_ - segments_ > 2 || !is_in_place_) return;
    for (const Segment* segment = segments_; segment != segments_end_; ++segment) {
      const Target target = target_of(*segment);
      for (int64_t y = 0; y < target.height; ++y)
        ahead.add(matrix_of(target.first.from(y * target.next_row, 0)), target.width, task_.columns, true);
    }
    for (int64_t y = last.top + 2; y < last.top + kSide; ++y)
      ahead.add(image.moved(last.image * task_.image_stride + y * windows_.y.pitch)
                    .from(last.left + last.count * kOutputs, 0),
                task_.tiles * kOutputs, windows_.channels);
    ahead.pace(kArea * turns_a_position() * chunks_ * pieces(task_.columns, kNR));
  }

  // Prefetches the A of the GEMM after this one, where the transformed tiles are too many for L2.
  void prefetch_tiles(int64_t position) {
    Prefetcher& ahead = prefetchers_.soon;
    ahead.clear();
    ahead.add(matrix_of({tiles_[(position + 1) % (chunks_ * kArea)], chunk_}), task_.tiles, chunk_);
    ahead.pace(turns_a_position());
  }

  int64_t turns_a_position() const {
    return pieces(task_.tiles, mr_for(kNRVectors)) * pieces(chunk_, prefetchers_.words_per_turn);
  }

  template <bool HasPairs>
  static DVM_INLINE Floats load_tap(Taps taps, int tap, int64_t channel, int64_t column) {
    if constexpr (!HasPairs) return load<Floats>(taps[tap][channel] + column);
    const auto pairs = load<Words>(taps[tap][channel / 2] + column);
    return (Floats)(channel % 2 ? pairs & 0xffff0000 : pairs << 16);
  }

  // The same taps as float32 panels.
  Taps widened(Taps taps, int64_t length) {
    if (!taps.has_pairs) return taps;
    for (int64_t row = 0; row < 9 * length; ++row)
      for (int64_t c = 0; c < kNR; c += kWidth)
        store(taps_[row] + c, load_tap<true>(taps, row / length, row % length, c));
    return {taps_, length * kNR};
  }

  template <bool HasPairs>
  __attribute__((noinline)) static void transform_filters(Rows to, Taps taps, int64_t length, int64_t width) {
    for (int64_t channel = 0; channel < length; ++channel) {
      for (int64_t c = 0; c < width; c += kWidth) {
        transform_square(
            Tile::filter,
            [&](int row, int column)
                __attribute__((always_inline)) { return load_tap<HasPairs>(taps, 3 * row + column, channel, c); },
            [&](int row, int column, Floats value)
                __attribute__((always_inline)) { store(to[row * kSide + column] + channel * kNR + c, value); });
      }
    }
  }

  // Leaves the transformed results of one panel in `sums_`.
  void multiply(int64_t column) {
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const Rows filters = filters_.from(task_.keeps_filters ? (column / kNR * chunks_ + chunk) * kArea : 0, 0);
      if (!thread_->has_filters) {
        const Taps taps = read_taps(column, chunk);
        (taps.has_pairs ? transform_filters<true> : transform_filters<false>)(filters, taps, length_of(chunk),
                                                                              width_at(column));
      }
      prefetch_filters(column, chunk + 1);
      for (int at = 0; at < kArea; ++at) {
        const Rows sums{sums_[at], kNR};
        if (!task_.keeps_filters && chunks_ > 1) prefetch_tiles(chunk * kArea + at);
        macrokernel<Float32>({{tiles_[chunk * kArea + at], chunk_}}, {{filters[at], kNR}, 0}, chunk ? sums : Rows{},
                             sums, task_.tiles, padded(width_at(column)), length_of(chunk), prefetchers_);
      }
    }
  }

  Matrix out_at(const Segment& segment, int64_t y, int64_t x) const {
    return task_.out.moved(segment.image * task_.out_stride).from(y * task_.width + x, task_.column);
  }

  Target target_of(const Segment& segment) const {
    const int64_t top = segment.top + windows_.y.padding, left = segment.left + windows_.x.padding;
    const int64_t width = least(segment.count * kOutputs, task_.width - left);
    const Rows first =
        is_in_place_ ? rows_of(out_at(segment, top, left)) : staged_.from(segment.at * kOutputs * kOutputs, 0);
    return {first, is_in_place_ ? task_.width : width, least(kOutputs, task_.height - top), width, top, left};
  }

  void read_bias(float (&bias)[kNR], int64_t column) const {
    zero_bytes(bias, sizeof bias);
    if (task_.bias.data) read({bias, kNR}, task_.bias.from(0, task_.column + column), 1, width_at(column));
  }

  // Transforms one panel's sums into outputs. Returns false if a tile has to be computed directly.
  __attribute__((noinline)) bool finish(int64_t column) {
    float bias[kNR];
    read_bias(bias, column);
    const int64_t width = width_at(column), next_position = sums_.pitch;
    bool is_sound = true;
    for (const Segment* segment = segments_; segment != segments_end_; ++segment) {
      const Target target = target_of(*segment);
      const int64_t along = target.first.pitch, down = target.next_row * along;
      for (int64_t tile = 0; tile < segment->count; ++tile) {
        const float* const sums = sums_.data + (segment->at + tile) * kNR;
        float* const to = target.first[tile * kOutputs] + column;
        Floats zeros{};  // it becomes NaN if an output is not finite
        const auto store_within = [&](auto height, auto length) __attribute__((always_inline)) {
          for (int64_t c = 0; c < width; c += kWidth) {
            transform_square(
                Tile::result,
                [&](int y, int x)
                    __attribute__((always_inline)) { return load<Floats>(sums + (y * kSide + x) * next_position + c); },
                [&](int y, int x, Floats value) __attribute__((always_inline)) {
                  value /= float(Tile::kDivisor), zeros = mad(value, 0.0f, zeros);
                  if (y < height && x < length) store(to + y * down + x * along + c, value + load<Floats>(bias + c));
                });
          }
        };
        const int64_t length = target.width - tile * kOutputs;
        target.height == kOutputs&& length >= kOutputs ? store_within(Known<kOutputs>{}, Known<kOutputs>{})
                                                       : store_within(target.height, length);
        State& state = states_[segment->at + tile];
        if (any(zeros != zeros) && state == kSound) state = kNotFinite;
        is_sound &= state == kSound;
      }
    }
    return is_sound;
  }

  template <class Visit>
  void for_each_unsound(const Segment& segment, int64_t& slot, Visit visit) const {
    for (int64_t tile = 0; tile < segment.count; ++tile)
      if (states_[segment.at + tile] != kSound) visit(tile, slot++);
  }

  // The pixels of the unsound tiles take the place of the transformed ones, and each output is a sum of nine GEMMs.
  __attribute__((noinline)) void compute_directly() {
    int64_t count = 0;
    thread_->transformed_tile = -1;
    for (const Segment* segment = segments_; segment != segments_end_; ++segment) {
      const auto patch = read_patch(*segment);
      for_each_unsound(*segment, count, [&](int64_t tile, int64_t slot) {
        visit_tile(patch, tile, slot, [](auto source, auto sink) {
          for (int at = 0; at < kArea; ++at) sink(at / kSide, at % kSide, source(at / kSide, at % kSide));
        });
      });
    }
    for (int64_t column = 0; column < task_.columns; column += kNR) {
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        const Taps taps = widened(read_taps(column, chunk), length_of(chunk));
        for (int at = 0; at < kOutputs * kOutputs * 9; ++at) {
          const int output = at / 9, tap = at % 9, y = output / kOutputs + tap / 3, x = output % kOutputs + tap % 3;
          const Rows sums{sums_[output], kNR};
          macrokernel<Float32>({{tiles_[chunk * kArea + y * kSide + x], chunk_}}, {taps[tap], 0},
                               chunk || tap ? sums : Rows{}, sums, count, padded(width_at(column)), length_of(chunk),
                               prefetchers_);
        }
      }
      replace_outputs(column);
    }
  }

  // Whether a tile has an output that is not finite depends on the task's columns. So only those outputs are replaced,
  // and the others keep their bits however the columns are cut.
  void replace_outputs(int64_t column) {
    float bias[kNR];
    read_bias(bias, column);
    int64_t count = 0;
    for (const Segment* segment = segments_; segment != segments_end_; ++segment) {
      const Target target = target_of(*segment);
      for_each_unsound(*segment, count, [&](int64_t tile, int64_t slot) {
        for (int64_t output = 0; output < target.height * kOutputs; ++output) {
          const int64_t x = tile * kOutputs + output % kOutputs;
          for (int64_t c = 0; c < width_at(column) && x < target.width; c += kWidth) {
            float* const to = target.first[output / kOutputs * target.next_row + x] + column + c;
            const Floats old = load<Floats>(to),
                         direct = load<Floats>(sums_[output] + slot * kNR + c) + load<Floats>(bias + c);
            store(to, states_[segment->at + tile] == kUneven ? direct : old * 0.0f == 0.0f ? old : direct);
          }
        }
      });
    }
  }

  void hand_over(const Segment& segment, const Finisher& finisher) {
    const Target target = target_of(segment);
    const int64_t at_once = target.width == task_.width ? target.height : 1;
    for (int64_t y = 0; y < target.height; y += at_once) {
      const Matrix out = out_at(segment, target.top + y, target.left);
      const Rows sums = target.first.from(y * target.next_row, 0);
      if (out.column_stride != 1) {
        write(out, sums, at_once * target.width, task_.columns);
      } else if (!is_in_place_ || task_.stage.changes_sums()) {
        finisher.store_block(out, sums, 0, at_once * target.width, task_.columns);
      }
      thread_->run_epilogue(out.data, at_once * target.width, task_.columns);
    }
  }

  const WinogradTask& task_;
  WinogradThread* const thread_;
  const Windows& windows_ = *task_.tile_windows;
  // The input channels are summed in chunks, whose transformed filters fit into L2.
  const int64_t channels_ = padded(windows_.channels), chunks_ = pieces(channels_, kLongestChunk);
  const int64_t chunk_ = padded(pieces(channels_, chunks_));
  const int64_t kr_ = task_.packed_kr;
  const bool is_in_place_ = task_.out.has_float_rows() && task_.all_columns % kWidth == 0;
  Rows tiles_, filters_, sums_;  // each has a row for each position, with a matrix in it
  Rows taps_, patch_, staged_, vectors_;
  State* states_;
  Segment *segments_, *segments_end_ = nullptr;
  Prefetchers prefetchers_;
};

template <class Tile>
int64_t run_with(const WinogradTask& task, WinogradThread* thread) {
  Allocator scratch{thread ? thread->scratch : nullptr};
  Winograd<Tile> winograd(task, thread, scratch);
  if (thread) winograd.run();
  return scratch.used;
}

}  // namespace

int64_t DVM_ISA::winograd(const WinogradTask& task, WinogradThread* thread) {
  if (task.tile_windows->x.stride == 2) return run_with<Tile2>(task, thread);
  return task.out.is_float() ? run_with<Tile4>(task, thread) : run_with<WholeTile4>(task, thread);
}

}  // namespace dvm
