// What convolution and pooling share. An image of one dimension has a single row.
#pragma once

#include "contractions/contraction.h"

namespace dvm {

// A tensor by image, channel, row and column.
struct Images {
  void* data;
  DType dtype;
  int64_t sizes[4], strides[4];

  Images(const Tensor& tensor, int rank);

  // The stride from pixel to pixel, if there is one.
  std::optional<int64_t> pixel_stride() const;
  int64_t pixels() const { return sizes[2] * sizes[3]; }
  // A row for each pixel of the first image, and a column for each channel. Throws if there is no such view.
  Matrix by_pixel() const;
  std::optional<Dense> dense() const;
};

// The first six settings are the steps, the paddings and the dilations, each down and then along.
// A padding is that before the image. The one after it follows from the result's size.
Windows windows_of(const Request& request, const Images& in, const Images& out, int64_t height, int64_t width);

// For all channels of the first image.
std::unique_ptr<Contraction> prepare_stencil(const Request& request, const Windows& windows, const Images& in,
                                             const Images& out, StencilTask whole, std::vector<char> keep = {});

}  // namespace dvm
