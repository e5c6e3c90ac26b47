#include "ops/images.h"

namespace dvm {

Images::Images(const Tensor& tensor, int rank) : dtype(tensor.dtype) {
  if (!tensor.is_given || tensor.rank != rank || (rank != 3 && rank != 4))
    refuse_request("images and filters have three dimensions, or all have four");
  const int from_end[4] = {rank, rank - 1, rank == 4 ? 2 : 5, 1};
  for (int d = 0; d < 4; ++d) sizes[d] = tensor.size(from_end[d]), strides[d] = tensor.stride(from_end[d]);
}

std::optional<int64_t> Images::pixel_stride() const {
  if (sizes[3] == 1) return strides[2];
  if (sizes[2] == 1 || strides[2] == sizes[3] * strides[3]) return strides[3];
  return std::nullopt;
}

Matrix Images::by_pixel() const {
  if (!pixel_stride()) refuse_request("the rows of a result lie apart");
  return {nullptr, dtype, *pixel_stride(), strides[1]};
}

std::optional<Dense> Images::dense() const {
  const int64_t images = sizes[0], channels = sizes[1], bytes = dtype_bytes(dtype);
  const auto lies = [&](int64_t channel, int64_t pixel) {
    return (images == 1 || strides[0] == std::max(channels * channel, pixels() * pixel)) &&
           (channels == 1 || strides[1] == channel) && (pixels() == 1 || pixel_stride() == pixel);
  };
  const int64_t pitch = std::max(pixel_stride().value_or(0), channels);
  if (channels > 1 && lies(1, pitch)) return Dense{bytes, images * pixels(), channels, false, pitch};
  if (lies(pixels(), 1)) return Dense{bytes, images * channels, pixels(), true};
  return std::nullopt;
}

std::optional<int64_t> pointwise_stride(Images in, const Windows& windows) {
  int dimension = 2;
  for (const WindowAxis& axis : {windows.y, windows.x}) {
    if (axis.kernel_size != 1 || axis.padding || axis.reach(axis.outputs) > in.sizes[dimension]) return std::nullopt;
    in.sizes[dimension] = axis.outputs, in.strides[dimension++] *= axis.stride;
  }
  return in.pixel_stride();
}

Windows windows_of(const Request& request, const Images& in, const Images& out, int64_t height, int64_t width) {
  const auto axis_at = [&](int axis, int64_t kernel_size) {
    const auto setting = [&](const char* name, int64_t lowest) {
      return request.settings["window"][name].at(axis).integer(lowest);
    };
    const WindowAxis made{in.sizes[2 + axis],    in.strides[2 + axis],   kernel_size,        setting("stride", 1),
                          setting("padding", 0), setting("dilation", 1), out.sizes[2 + axis]};
    if (kernel_size < 1 || kernel_size > INT32_MAX || made.outputs > INT32_MAX || made.reach(made.outputs) > INT32_MAX)
      refuse_request("the windows are empty, or reach over 2^31 pixels");
    return made;
  };
  if (in.sizes[0] != out.sizes[0] || (in.dtype != out.dtype && !is_byte(in.dtype) && out.dtype != DType::kFloat32))
    refuse_request("the result does not fit the images");
  return {axis_at(0, height), axis_at(1, width), in.sizes[1], in.strides[1], in.strides[0], in.sizes[1]};
}

}  // namespace dvm
