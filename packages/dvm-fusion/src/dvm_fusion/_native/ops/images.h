// What convolution and pooling share. An image of one dimension has a single row.
#pragma once

#include "ops/ops.h"

namespace dvm {

// A tensor's sizes and strides by image, channel, row and column.
struct Images {
  DType dtype;
  int64_t sizes[4], strides[4];

  Images(const Tensor& tensor, int rank);

  int64_t pixels() const { return sizes[2] * sizes[3]; }
  // The stride from pixel to pixel, if it is the same across the ends of rows.
  std::optional<int64_t> pixel_stride() const;
  // A matrix, without data, with a row for each pixel of an image and a column for each channel. Throws if there is
  // none.
  Matrix by_pixel() const;
  std::optional<Dense> dense() const;
};

// Reads the request's window. Its padding is that before the image; the one after it follows from the result's size.
Windows windows_of(const Request& request, const Images& in, const Images& out, int64_t height, int64_t width);

// The windows of a 1x1 convolution are the pixels of a smaller image, unless some lie in the padding before or after
// it. Returns the stride of those pixels.
std::optional<int64_t> pointwise_stride(Images in, const Windows& windows);

// Pooling, a stem, or a convolution in narrow groups, cut into tasks.
class SlidingWindows {
 public:
  // `whole` needs only what is particular to its kind. The windows have the result's channels.
  SlidingWindows(const Request& request, const Windows& windows, const Images& in, const Images& out,
                 const SlidingWindowTask& whole);
  SlidingWindows(const SlidingWindows&) = delete;

  const Windows& windows() const { return windows_; }
  // Without a band, it computes the whole result.
  void run(void* weights, void* bias, const Band* band);

 private:
  bool suits_depthwise_kernel() const;
  void cut_into_rows();
  void cut_into_patches();
  int64_t tiles_in(const Band& band) const;
  SlidingWindowTask task_at(int64_t number, const Band& band, int64_t images) const;

  const Request& request_;
  const Windows windows_;
  const Images in_, out_;
  SlidingWindowTask whole_;
  int64_t (*kernel_)(const SlidingWindowTask&, float*) = request_.set.op_kernels->sliding_window;
  int64_t threads_ = 1, channels_ = 0, height_, width_;  // the last three are a task's
  std::optional<Dense> dense_;
  bool has_epilogue_ = false, has_stage_ = false;
};

}  // namespace dvm
