// The operands that kernels see: strided matrices, and the windows that slide over an image.
#pragma once

#include "vm/machine.h"

namespace dvm {

// Its dtype is float32, bfloat16 or float16. A mask may be bool, and quantized values are bytes, whose sums are int32.
// `data` is null if it is absent.
struct Matrix {
  void* data;
  DType dtype;
  int64_t row_stride, column_stride;  // in elements

  DVM_INLINE bool is_float() const { return dtype == DType::kFloat32; }
  DVM_INLINE int64_t element_bytes() const {
    return is_float() || dtype == DType::kInt32 ? 4 : dtype == DType::kBFloat16 || dtype == DType::kFloat16 ? 2 : 1;
  }
  DVM_INLINE bool has_float_rows() const { return is_float() && column_stride == 1; }
  DVM_INLINE float* floats() const { return static_cast<float*>(data); }
  DVM_INLINE Matrix transposed() const { return {data, dtype, column_stride, row_stride}; }

  // The matrix that starts so many elements later. An absent one stays absent.
  DVM_INLINE Matrix moved(int64_t elements) const {
    return {data ? static_cast<char*>(data) + elements * element_bytes() : data, dtype, row_stride, column_stride};
  }
  DVM_INLINE Matrix from(int64_t row, int64_t column) const { return moved(row * row_stride + column * column_stride); }
};

// How a window slides along one axis of an image.
struct WindowAxis {
  int64_t size, pitch;  // the image's pixels along this axis, and the elements from one to the next
  int64_t kernel_size, stride, padding, dilation;
  int64_t outputs;  // the output pixels along this axis

  // The first input pixel of an output's window. It is negative in the padding.
  DVM_INLINE int64_t first(int64_t output) const { return output * stride - padding; }
  // The input pixels that so many neighbouring outputs span.
  DVM_INLINE int64_t reach(int64_t count) const { return (count - 1) * stride + (kernel_size - 1) * dilation + 1; }
  // The pixels that an average divides by. What hangs over the padding never counts.
  DVM_INLINE int64_t counted(int64_t output, bool counts_padding) const {
    const int64_t margin = counts_padding ? padding : 0, begin = first(output), end = begin + kernel_size;
    return (end < size + margin ? end : size + margin) - (begin > -margin ? begin : -margin);
  }
};

struct Windows {
  WindowAxis y, x;
  int64_t channels, channel_stride, image_stride;
  // As a row of a GEMM, a window lists blocks of so many channels, and within a block one filter position after
  // another.
  int64_t channel_block;

  DVM_INLINE int64_t kernel_area() const { return y.kernel_size * x.kernel_size; }
  // The values of K for each column of a window, if those of a whole row lie side by side in the image. Otherwise 0.
  DVM_INLINE int64_t row_unit() const {
    const int64_t unit = channel_block >= channels ? channels : channel_block == 1;
    return x.dilation == 1 && x.pitch == unit && (unit == 1 || channel_stride == 1) ? unit : 0;
  }
  DVM_INLINE int64_t output_pixels() const { return y.outputs * x.outputs; }
};

}  // namespace dvm
