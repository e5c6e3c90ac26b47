// Reading the square tiles of an image, a vector of channels at a time, for Winograd's transforms.
#pragma once

#include "gemm/kernels/im2col.h"

namespace dvm {
namespace {

// The rows of pixels that a segment's tiles cover, as float32. A pixel outside the image is all zeros.
template <int Side>
struct Patch {
  const float *rows[Side], *zeros;  // each row begins at column `begin`, and is null outside the image
  int64_t pitch, begin, end;

  // Room for the patch of so many tiles, in case it cannot be read in place.
  static Rows take_memory(Allocator& scratch, const Windows& tiles, int64_t count, int64_t channels) {
    return scratch.take(Side * tiles.x.reach(least(count, tiles.x.outputs)) + 1, padded(channels));
  }

  // `image` gives the first channel of the segment's image, and its dtype.
  Patch(Matrix image, const Windows& tiles, const Segment& segment, int64_t channels, Rows memory)
      : rows{}, zeros(memory.data) {
    const int64_t reach = tiles.x.reach(segment.count);
    image.row_stride = tiles.x.pitch, image.column_stride = tiles.channel_stride;
    const bool is_in_place = image.has_float_rows() && channels % kWidth == 0;
    pitch = is_in_place ? image.row_stride : memory.pitch;
    begin = least(most(-segment.left, 0), reach), end = most(least(tiles.x.size - segment.left, reach), begin);
    zero_bytes(memory.data, 4 * memory.pitch);
    for (int row = 0; row < Side && begin < end; ++row) {
      const int64_t y = segment.top + row;
      if (y < 0 || y >= tiles.y.size) continue;
      const Matrix from = image.moved(y * tiles.y.pitch).from(segment.left + begin, 0);
      const Rows copy = memory.from(1 + row * reach, 0);
      rows[row] = is_in_place ? from.floats() : copy.data;
      if (is_in_place) continue;
      clear_padding(copy, channels, end - begin);
      read(copy, from, end - begin, channels);
    }
  }

  DVM_INLINE bool has(int row, int64_t column) const { return rows[row] && column >= begin && column < end; }
  DVM_INLINE const float* at(int row, int64_t column) const {
    return has(row, column) ? rows[row] + (column - begin) * pitch : zeros;
  }

  // Calls `visit` with a function that gives the channels of each pixel of the tile that begins at this column.
  template <class Visit>
  DVM_INLINE void with_tile(int64_t left, Visit visit) const {
    if (has(0, left) && has(Side - 1, left + Side - 1)) {
      const float* const corner = at(0, left);
      const int64_t down = rows[1] - rows[0], along = pitch;
      return visit([=](int row, int column) { return corner + row * down + column * along; });
    }
    const float* pixels[Side][Side];
    for (int n = 0; n < Side * Side; ++n) pixels[n / Side][n % Side] = at(n / Side, left + n % Side);
    visit([&](int row, int column) { return pixels[row][column]; });
  }
};

// A row of `to` is for one position of a transformed square and one chunk of channels, and holds that chunk of each
// tile in turn. This calls `visit` for each vector of channels, with a source for its pixels and a sink for its square.
template <int Square, int Side, class Visit>
DVM_INLINE void for_each_vector(const Patch<Side>& patch, int64_t left, int64_t channels, Rows to, int64_t chunk,
                                Visit visit) {
  patch.with_tile(left, [&](auto pixel_at) __attribute__((always_inline)) {
    for (int64_t c = 0; c < channels; to.data += Square * Square * to.pitch) {
      float* at = to.data;
      for (const int64_t end = least(c + chunk, channels); c < end; c += kWidth, at += kWidth) {
        visit([&](int row, int column)
                  __attribute__((always_inline)) { return load<Floats>(pixel_at(row, column) + c); },
              [&](int row, int column, Floats value)
                  __attribute__((always_inline)) { store(at + (row * Square + column) * to.pitch, value); });
      }
    }
  });
}

}  // namespace
}  // namespace dvm
