// A convolution's operands as those of a matmul, a block at a time.
#pragma once

#include "microkernels/microkernel.h"

namespace dvm {
namespace {

template <class T>
DVM_INLINE void copy_spaced(T* to, const T* from, int64_t stride, int64_t count) {
  if (stride == 1) return copy_bytes(to, from, count * sizeof(T));
#if defined(__AVX512F__)
  if (stride == 2) {
    return write_bytes(to, count * sizeof(T), [=](int64_t at, int64_t bytes) __attribute__((always_inline)) {
      const char* source = reinterpret_cast<const char*>(from) + 2 * at;
      const int64_t spanned = 2 * bytes - sizeof(T);
      const auto low = (__m512i)load_bytes(source, spanned);
      const auto high = spanned > 64 ? (__m512i)load_bytes(source + 64, spanned - 64) : low;
      return (Floats)(sizeof(T) == 4
                          ? _mm512_permutex2var_epi32(low, (__m512i)(lane_numbers<Words>() * 2), high)
                          : _mm512_permutex2var_epi16(low, (__m512i)(lane_numbers<Vec<uint16_t>>() * 2), high));
    });
  }
#else
  if (stride == 2 && sizeof(T) == 4 && count >= kWidth) {
    return write_bytes(to, 4 * count, [=](int64_t at, int64_t) __attribute__((always_inline)) {
      const T* source = from + at / 2;
      const Floats low = load<Floats>(source), high = load<Floats>(source + kWidth - 1);  // ends with the last one
      Floats even;
#pragma GCC unroll 8
      for (int i = 0; i < kWidth; ++i) even[i] = 2 * i < kWidth ? low[2 * i] : high[2 * i + 1 - kWidth];
      return even;
    });
  }
#endif
  for (int64_t i = 0; i < count; ++i) to[i] = from[i * stride];
}

// Neighbouring places of the window, in one row of one image.
struct Segment {
  int64_t at, count;
  int64_t image, top, left;  // the image's offset, and where the first window begins
};

constexpr int64_t kMostPlaces = kMostPanelColumns;

int64_t find_segments(Segment* segments, const Windows& windows, int64_t place, int64_t places) {
  const int64_t width = windows.along.places;
  int64_t image = place / windows.places(), row = place / width % windows.down.places, column = place % width;
  Segment* segment = segments;
  for (int64_t at = 0; at < places; at += segment++->count, column = 0) {
    *segment = {at, least(width - column, places - at), image * windows.image_stride, windows.down.first(row),
                windows.along.first(column)};
    if (++row == windows.down.places) row = 0, ++image;
  }
  return segment - segments;
}

// Some channels at one tap. They are the terms `term`, `term + term_step` and so on.
struct Run {
  int64_t down, along;  // from the window's corner
  int64_t channel, channels, term, term_step;
};

template <class Visit>
DVM_INLINE void for_each_run(const Windows& windows, int64_t first, int64_t end, Visit visit) {
  const int64_t taps = windows.taps(), block = windows.channel_block;
  const auto at_each_tap = [&](auto run_at) __attribute__((always_inline)) {
    for (int64_t y = 0, tap = 0; y < windows.down.taps; ++y)
      for (int64_t x = 0; x < windows.along.taps; ++x)
        if (const Run run = run_at(y * windows.down.dilation, x * windows.along.dilation, tap++); run.channels > 0)
          visit(run);
  };
  if (block == 1) {
    const int64_t low = first / taps, high = end / taps;
    return at_each_tap([&](int64_t down, int64_t along, int64_t tap) {
      const int64_t channel = low + (low * taps + tap < first), past = high + (high * taps + tap < end);
      return Run{down, along, channel, past - channel, channel * taps + tap - first, taps};
    });
  }
  for (int64_t channel = first / (block * taps) * block; channel * taps < end; channel += block) {
    const int64_t channels = least(block, windows.channels - channel);
    at_each_tap([&](int64_t down, int64_t along, int64_t tap) {
      const int64_t start = channel * taps + tap * channels, from = most(start, first);
      return Run{down, along, channel + from - start, least(start + channels, end) - from, from - first, 1};
    });
  }
}

// Copies elements as they are. `to` has a row for each place, and its rows or its columns are dense.
template <class T>
void gather_as(Matrix to, const Factor& from, int64_t place, int64_t term, int64_t places, int64_t depth) {
  const Windows& windows = *from.windows;
  const Slide down = windows.down, along = windows.along;
  const int64_t next_place = along.step * along.stride, next_channel = windows.channel_stride;
  Segment segments[kMostPlaces];
  const int64_t count = find_segments(segments, windows, place, places);
  for_each_run(windows, term, term + depth, [&](const Run& run) {
    for (const Segment* segment = segments; segment != segments + count; ++segment) {
      const int64_t y = segment->top + run.down, x = segment->left + run.along, length = segment->count;
      int64_t begin = 0, end = uint64_t(y) < uint64_t(down.size) ? length : 0;  // the places inside the image
      while (begin < end && x + begin * along.step < 0) ++begin;
      while (begin < end && x + (end - 1) * along.step >= along.size) --end;
      const int64_t offset = segment->image + y * down.stride + x * along.stride + run.channel * next_channel;
      const T* source = static_cast<const T*>(from.matrix.data) + (begin < end ? offset + begin * next_place : 0);
      T* target = static_cast<T*>(to.from(segment->at, run.term).data);
      if (to.along == 1) {
        for (int64_t p = 0; p < length; ++p, target += to.down) {
          p >= begin&& p < end ? copy_spaced(target, source + (p - begin) * next_place, next_channel, run.channels)
                               : zero_bytes(target, run.channels * sizeof(T));
        }
        continue;
      }
      for (int64_t c = 0; c < run.channels; ++c, target += run.term_step * to.along) {
        if (end - begin < length) zero_bytes(target, length * sizeof(T));
        if (begin < end) copy_spaced(target + begin, source + c * next_channel, next_place, end - begin);
      }
    }
  });
}

DVM_INLINE void gather(Matrix to, const Factor& from, int64_t place, int64_t term, int64_t places, int64_t depth) {
  (to.is_float() ? gather_as<float> : gather_as<uint16_t>)(to, from, place, term, places, depth);
}

constexpr int64_t kShortestPiece = 32, kMostPieces = kLongestSum / kShortestPiece + 3;
const float kZeros[kLongestSum] = {};

// Where a tap has many channels side by side, the windows need no copy. False if they do.
template <class Terms>
bool find_pieces(Piece* pieces, const Factor& from, int64_t place, int64_t term, int64_t places, int64_t depth) {
  constexpr int64_t kTerms = Terms::kTerms;
  const Windows& windows = *from.windows;
  const Slide down = windows.down, along = windows.along;
  const int64_t block = windows.channel_block, last_block = (windows.channels - 1) % block + 1;
  const Matrix pixels{from.matrix.data, from.matrix.dtype, down.stride | along.stride | windows.image_stride,
                      windows.channel_stride};
  if (last_block < kShortestPiece * kTerms || depth > kLongestSum * kTerms ||
      !Terms::is_strip(pixels, block | last_block | term | depth))
    return false;
  Segment segments[kMostGroupRows];
  const int64_t count = find_segments(segments, windows, place, places);
  for_each_run(windows, term, term + depth, [&](const Run& run) {
    pieces->words = run.channels / kTerms;
    const float** row = pieces++->rows;
    for (const Segment* segment = segments; segment != segments + count; ++segment) {
      const int64_t y = segment->top + run.down, line = segment->image + y * down.stride + run.channel;
      for (int64_t p = 0, x = segment->left + run.along; p < segment->count; ++p, x += along.step) {
        const bool is_inside = uint64_t(y) < uint64_t(down.size) && uint64_t(x) < uint64_t(along.size);
        *row++ = is_inside ? from.matrix.floats() + (line + x * along.stride) / kTerms : kZeros;
      }
    }
  });
  return true;
}

// The pixels that no earlier row of windows has brought in. It only guesses where a row of places ends.
void fetch_windows(Prefetcher& ahead, const Factor& from, int64_t place, int64_t term, int64_t places, int64_t depth) {
  const Windows& windows = *from.windows;
  const Slide &down = windows.down, &along = windows.along;
  const int64_t block = windows.channel_block * windows.taps(), channel = term / block * windows.channel_block;
  const int64_t channels = least(pieces(term + depth, block) * windows.channel_block, windows.channels) - channel;
  Segment first;
  find_segments(&first, windows, place, 1);
  for (int64_t tap = most(down.taps - least(down.step, 2), 0); tap < down.taps; ++tap) {
    const int64_t y = first.top + tap * down.dilation, x = most(first.left, 0);
    const int64_t offset = first.image + y * down.stride + x * along.stride + channel * windows.channel_stride;
    const Matrix pixels{from.matrix.data, from.matrix.dtype, along.stride * (along.taps > 1 ? 1 : along.step),
                        windows.channel_stride};
    if (y >= 0 && y < down.size) ahead.add(pixels.moved(offset), places * (along.taps > 1 ? along.step : 1), channels);
  }
}

// Packs whole blocks of channels, whose terms lie channel by channel, in the order of the windows.
template <class Terms>
void pack_filters(Rows to, const Factor& from, int64_t row, int64_t term, int64_t rows, int64_t depth, float* spare) {
  constexpr int64_t kChannelsAtOnce = 16, kTerms = Terms::kTerms;
  const int64_t taps = from.windows->taps(), block = from.windows->channel_block;
  const Rows source{spare, kWidth};
  for (int64_t r = 0; r < rows; r += kWidth) {
    clear_padding(source, least(kWidth, rows - r), least(block, kChannelsAtOnce) * taps / kTerms);
    for (int64_t k = 0; k < depth; k += block * taps) {
      const int64_t channels = least(block, (depth - k) / taps);
      for (int64_t first = 0; first < channels; first += kChannelsAtOnce) {
        const int64_t count = least(kChannelsAtOnce, channels - first);
        Terms::read_panel(source, from.matrix.from(row + r, term + k + first * taps), least(kWidth, rows - r),
                          count * taps);
        for (int64_t tap = 0; tap < taps; ++tap) {
          float* target = to[(k + tap * channels + first) / kTerms] + r;
          for (int64_t at = tap; at < count * taps; at += kTerms * taps, target += to.pitch) {
            const auto half = [&](int64_t n) { return load<Words>(source[n >> 1]) >> (n & 1) * 16; };
            store(target, kTerms == 1 ? load<Words>(source[at]) : (half(at) & 0xffff) | half(at + taps) << 16);
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace dvm
