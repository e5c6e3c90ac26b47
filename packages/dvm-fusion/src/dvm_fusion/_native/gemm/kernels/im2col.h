// A convolution's operands as those of a GEMM, a block at a time. A has a row for each output pixel, with the input
// values in that pixel's window.
#pragma once

#include "gemm/kernels/microkernel.h"

namespace dvm {
namespace {

template <class T>
DVM_INLINE void copy_spaced(T* to, const T* from, int64_t stride, int64_t count) {
  if (stride == 1) return copy_bytes(to, from, count * sizeof(T));
#if defined(__AVX512F__)
  if (stride == 2 && sizeof(T) > 1) {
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

// Neighbouring output pixels, in one row of one image.
struct Segment {
  int64_t at, count;
  int64_t image, top, left;  // the image's offset, and where the first window begins
};

// Cuts a range of output pixels into segments, and returns how many there are.
int64_t find_segments(Segment* segments, const Windows& windows, int64_t pixel, int64_t pixels) {
  const int64_t width = windows.x.outputs;
  int64_t image = pixel / windows.output_pixels(), row = pixel / width % windows.y.outputs, column = pixel % width;
  Segment* segment = segments;
  for (int64_t at = 0; at < pixels; at += segment++->count, column = 0) {
    *segment = {at, least(width - column, pixels - at), image * windows.image_stride, windows.y.first(row),
                windows.x.first(column)};
    if (++row == windows.y.outputs) row = 0, ++image;
  }
  return segment - segments;
}

// Some channels at one filter position. Their values of K are `first_k`, `first_k + k_step` and so on.
struct ChannelRun {
  int64_t dy, dx;  // from the window's corner
  int64_t channel, channels, first_k, k_step;
};

template <class Visit>
DVM_INLINE void for_each_run(const Windows& windows, int64_t first, int64_t end, Visit visit) {
  const int64_t area = windows.kernel_area(), block = windows.channel_block;
  const auto at_each_position = [&](auto run_at) __attribute__((always_inline)) {
    for (int64_t y = 0, position = 0; y < windows.y.kernel_size; ++y)
      for (int64_t x = 0; x < windows.x.kernel_size; ++x)
        if (const ChannelRun run = run_at(y * windows.y.dilation, x * windows.x.dilation, position++); run.channels > 0)
          visit(run);
  };
  if (block == 1) {
    const int64_t low = first / area, high = end / area;
    return at_each_position([&](int64_t dy, int64_t dx, int64_t position) {
      const int64_t channel = low + (low * area + position < first), past = high + (high * area + position < end);
      return ChannelRun{dy, dx, channel, past - channel, channel * area + position - first, area};
    });
  }
  for (int64_t channel = first / (block * area) * block; channel * area < end; channel += block) {
    const int64_t channels = least(block, windows.channels - channel);
    at_each_position([&](int64_t dy, int64_t dx, int64_t position) {
      const int64_t start = channel * area + position * channels, from = most(start, first);
      return ChannelRun{dy, dx, channel + from - start, least(start + channels, end) - from, from - first, 1};
    });
  }
}

// Each byte of the pixels outside an image. Quantized images are padded with their zero point.
DVM_INLINE uint8_t padding_byte(const GemmOperand& images) {
  return images.quantization ? int32_t(images.quantization->zero_point) : 0;
}

// Copies windows without converting them. `to` has a row for each output pixel, and dense rows or dense columns.
template <class T>
void im2col_as(Matrix to, const GemmOperand& from, int64_t pixel, int64_t first_k, int64_t pixels, int64_t k_count) {
  const Windows& windows = *from.windows;
  const WindowAxis vertical = windows.y, horizontal = windows.x;
  const int64_t next_pixel = horizontal.stride * horizontal.pitch, next_channel = windows.channel_stride;
  const auto padding = (Floats)splat<Vec<uint8_t>>(padding_byte(from));
  const auto pad = [=](T* at, int64_t values) __attribute__((always_inline)) {
    write_bytes(at, values * sizeof(T), [=](int64_t, int64_t) { return padding; });
  };
  Segment segments[kMostNR];
  const int64_t count = find_segments(segments, windows, pixel, pixels);
  for_each_run(windows, first_k, first_k + k_count, [&](const ChannelRun& run) {
    for (const Segment* segment = segments; segment != segments + count; ++segment) {
      const int64_t y = segment->top + run.dy, x = segment->left + run.dx, length = segment->count;
      int64_t begin = 0, end = uint64_t(y) < uint64_t(vertical.size) ? length : 0;  // the pixels inside the image
      while (begin < end && x + begin * horizontal.stride < 0) ++begin;
      while (begin < end && x + (end - 1) * horizontal.stride >= horizontal.size) --end;
      const int64_t offset = segment->image + y * vertical.pitch + x * horizontal.pitch + run.channel * next_channel;
      const T* source = static_cast<const T*>(from.matrix.data) + (begin < end ? offset + begin * next_pixel : 0);
      T* target = static_cast<T*>(to.from(segment->at, run.first_k).data);
      if (to.column_stride == 1) {
        const int64_t pitch = to.row_stride, channels = run.channels;
        for (int64_t p = 0; p < begin; ++p) pad(target + p * pitch, channels);
        for (int64_t p = end; p < length; ++p) pad(target + p * pitch, channels);
        if (next_channel == 1 && channels * sizeof(T) == 4 * kNR) {  // a row of a panel
          for (int64_t p = begin; p < end; ++p, source += next_pixel) std::memcpy(target + p * pitch, source, 4 * kNR);
        } else {
          for (int64_t p = begin; p < end; ++p, source += next_pixel)
            copy_spaced(target + p * pitch, source, next_channel, channels);
        }
        continue;
      }
      for (int64_t c = 0; c < run.channels; ++c, target += run.k_step * to.column_stride) {
        if (end - begin < length) pad(target, length);
        if (begin < end) copy_spaced(target + begin, source + c * next_channel, next_pixel, end - begin);
      }
    }
  });
}

inline void im2col(Matrix to, const GemmOperand& from, int64_t pixel, int64_t first_k, int64_t pixels,
                   int64_t k_count) {
  const auto copy = to.is_float()             ? im2col_as<float>
                    : to.element_bytes() == 2 ? im2col_as<uint16_t>
                                              : im2col_as<uint8_t>;
  copy(to, from, pixel, first_k, pixels, k_count);
}

// The same for windows that have a `row_unit`, such as those of a first layer with its three channels. Each row of a
// window is copied in whole vectors, so up to a vector past a row of `to` is overwritten.
inline void copy_window_rows(Matrix to, const GemmOperand& from, int64_t pixel, int64_t first_k, int64_t pixels,
                             int64_t k_count) {
  const Windows& windows = *from.windows;
  const WindowAxis vertical = windows.y, horizontal = windows.x;
  const int64_t bytes = to.element_bytes(), length = windows.row_unit() * horizontal.kernel_size;
  const int64_t unit = windows.row_unit() * bytes, step = horizontal.stride * unit, pitch = to.row_stride * bytes;
  const int64_t row_bytes = horizontal.size * unit;
  Segment segments[kMostMC];
  const int64_t count = find_segments(segments, windows, pixel, pixels);
  int64_t plane = first_k / length / vertical.kernel_size, dy = first_k / length % vertical.kernel_size;
  for (int64_t k = 0, skipped = first_k % length; k < k_count; k += length - skipped, skipped = 0) {
    const int64_t run = least(length - skipped, k_count - k) * bytes, reach = pieces(run, kVectorBytes) * kVectorBytes;
    for (const Segment* segment = segments; segment != segments + count; ++segment) {
      const int64_t y = segment->top + dy * vertical.dilation;
      const bool is_inside = uint64_t(y) < uint64_t(vertical.size);
      const char* const line =
          static_cast<const char*>(from.matrix.data) +
          (is_inside ? segment->image + plane * windows.channel_stride + y * vertical.pitch : 0) * bytes;
      // The vectors may run on into the next rows, but not past the image.
      const int64_t last =
          is_inside ? least(row_bytes - run, row_bytes + (vertical.size - 1 - y) * vertical.pitch * bytes - reach) : -1;
      char* target = static_cast<char*>(to.from(segment->at, k).data);
      for (int64_t left = segment->count, at = segment->left * unit + skipped * bytes; left;
           --left, at += step, target += pitch) {
        if (at >= 0 && at <= last) {
          store(target, load<Floats>(line + at));
          for (int64_t done = kVectorBytes; done < run; done += kVectorBytes) {
            store(target + done, load<Floats>(line + at + done));
            asm("" : "+r"(done));  // or the compiler would call memcpy
          }
          continue;
        }
        for (int64_t done = 0; done < run; done += kVectorBytes)
          store(target + done, splat<Vec<uint8_t>>(padding_byte(from)));
        const int64_t begin = most(at, 0), end = least(at + run, row_bytes);
        if (is_inside && begin < end) copy_bytes(target + begin - at, line + begin, end - begin);
      }
    }
    if (++dy == vertical.kernel_size) dy = 0, ++plane;
  }
}

constexpr int64_t kShortestRun = 32, kShortestByteRun = 16;  // in words
constexpr int64_t kMostIndirectRuns = kLongestSum / kShortestByteRun + 3;

// Points at the windows in place, which works where many channels lie side by side. Returns false if they need a copy.
// `padding` has kLongestSum words, which stand for the pixels outside the image.
template <class Row>
bool find_indirect_runs(IndirectRun* runs, const GemmOperand& from, int64_t pixel, int64_t first_k, int64_t pixels,
                        int64_t k_count, const float* padding) {
  constexpr int64_t kKR = Row::kKR;
  const Windows& windows = *from.windows;
  const WindowAxis vertical = windows.y, horizontal = windows.x;
  const int64_t block = windows.channel_block, last_block = (windows.channels - 1) % block + 1;
  const Matrix image{from.matrix.data, from.matrix.dtype, vertical.pitch | horizontal.pitch | windows.image_stride,
                     windows.channel_stride};
  if (last_block < (kKR == 4 ? kShortestByteRun : kShortestRun) * kKR || k_count > kLongestSum * kKR ||
      !Row::is_packed_a(image, block | last_block | first_k | k_count))
    return false;
  Segment segments[kMostMC];
  const int64_t count = find_segments(segments, windows, pixel, pixels);
  for_each_run(windows, first_k, first_k + k_count, [&](const ChannelRun& run) {
    runs->words = run.channels / kKR;
    const float** row = runs++->rows;
    for (const Segment* segment = segments; segment != segments + count; ++segment) {
      const int64_t y = segment->top + run.dy, line = segment->image + y * vertical.pitch + run.channel;
      for (int64_t p = 0, x = segment->left + run.dx; p < segment->count; ++p, x += horizontal.stride) {
        const bool is_inside = uint64_t(y) < uint64_t(vertical.size) && uint64_t(x) < uint64_t(horizontal.size);
        *row++ = is_inside ? from.matrix.floats() + (line + x * horizontal.pitch) / kKR : padding;
      }
    }
  });
  return true;
}

// Prefetches the pixels that no earlier row of windows has read. It only guesses where a row of outputs ends.
inline void prefetch_windows(Prefetcher& ahead, const GemmOperand& from, int64_t pixel, int64_t first_k, int64_t pixels,
                             int64_t k_count) {
  const Windows& windows = *from.windows;
  const WindowAxis &vertical = windows.y, &horizontal = windows.x;
  const int64_t block = windows.channel_block * windows.kernel_area(),
                channel = first_k / block * windows.channel_block;
  const int64_t channels = least(pieces(first_k + k_count, block) * windows.channel_block, windows.channels) - channel;
  Segment first;
  find_segments(&first, windows, pixel, 1);
  for (int64_t position = most(vertical.kernel_size - least(vertical.stride, 2), 0); position < vertical.kernel_size;
       ++position) {
    const int64_t y = first.top + position * vertical.dilation, x = most(first.left, 0);
    const int64_t offset = first.image + y * vertical.pitch + x * horizontal.pitch + channel * windows.channel_stride;
    const Matrix image{from.matrix.data, from.matrix.dtype,
                       horizontal.pitch * (horizontal.kernel_size > 1 ? 1 : horizontal.stride), windows.channel_stride};
    if (y >= 0 && y < vertical.size)
      ahead.add(image.moved(offset), pixels * (horizontal.kernel_size > 1 ? horizontal.stride : 1), channels);
  }
}

// Packs whole blocks of channels as B. Filters lie channel by channel, and are put into the order of the windows.
template <class Row>
void pack_filters(Rows to, const GemmOperand& from, int64_t row, int64_t first_k, int64_t rows, int64_t k_count,
                  float* spare) {
  constexpr int64_t kChannelsAtOnce = 16, kKR = Row::kKR;
  const int64_t area = from.windows->kernel_area(), block = from.windows->channel_block;
  const Rows source{spare, kWidth};
  for (int64_t r = 0; r < rows; r += kWidth) {
    clear_padding(source, least(kWidth, rows - r), least(block, kChannelsAtOnce) * area / kKR);
    for (int64_t k = 0; k < k_count; k += block * area) {
      const int64_t channels = least(block, (k_count - k) / area);
      for (int64_t first = 0; first < channels; first += kChannelsAtOnce) {
        const int64_t count = least(kChannelsAtOnce, channels - first);
        Row::pack_b(source, from.matrix.from(row + r, first_k + k + first * area), least(kWidth, rows - r),
                    count * area);
        for (int64_t position = 0; position < area; ++position) {
          float* target = to[(k + position * channels + first) / kKR] + r;
          for (int64_t at = position; at < count * area; at += kKR * area, target += to.pitch) {
            const auto half = [&](int64_t n) { return load<Words>(source[n >> 1]) >> (n & 1) * 16; };
            store(target, kKR == 1 ? load<Words>(source[at]) : (half(at) & 0xffff) | half(at + area) << 16);
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace dvm
