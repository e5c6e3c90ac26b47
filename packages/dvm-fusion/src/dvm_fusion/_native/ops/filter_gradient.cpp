// The gradient of a convolution's filters. It is a GEMM whose K runs over the output pixels of all images: A has a row
// for each output channel, and B one for each value of a window.
#include "ops/winograd.h"

namespace dvm {
namespace {

constexpr double kReorderingCost = 16;  // of one element

// Windows whose values are the rows of a GEMM's operand. It is read in place if its pixels are evenly spaced.
GemmOperand operand_of(const Images& images, const Windows& windows) {
  const std::optional<int64_t> stride = pointwise_stride(images, windows);
  if (stride && (images.sizes[0] == 1 || images.strides[0] == windows.output_pixels() * *stride))
    return {GemmOperand::kStrided, {nullptr, images.dtype, images.strides[1], *stride}};
  const bool has_pixel_runs = windows.channel_block == 1;
  return {GemmOperand::kWindowValues, {nullptr, images.dtype, !has_pixel_runs, has_pixel_runs}, &windows};
}

template <class T>
void transpose_filter(T* __restrict to, const T* __restrict from, int64_t rows, int64_t columns) {
  for (int64_t r = 0; r < rows; ++r)
    for (int64_t c = 0; c < columns; ++c) to[r * columns + c] = from[c * rows + r];
}

class FilterGradient final : public Contraction {
 public:
  explicit FilterGradient(const Request& request) : request_(request) {
    request.expect(2, 1);
    const int rank = request.operands[0].rank;
    const Images grad(request.operands[0], rank), in(request.operands[1], rank), out(request.results[0], rank);
    const int64_t groups = request.settings["groups"].integer(1), channels = out.sizes[1], count = out.sizes[0];
    windows_ = windows_of(request, in, grad, out.sizes[2], out.sizes[3]);
    if (!channels || channels * groups != in.sizes[1] || count != grad.sizes[1] || count % groups || !out.dense() ||
        out.dtype != in.dtype || out.dtype != grad.dtype)
      refuse_request("the filters do not fit the images");
    request.expect_packable(in.dtype);
    const int64_t m = count / groups, n = channels * out.pixels();
    // A window's values are listed in the order that suits the images. Each filter is then put into its own order.
    const bool lists_channels_last = in.strides[1] == 1;
    windows_.channels = channels, windows_.channel_block = lists_channels_last ? channels : 1;
    has_channels_last_result_ = !out.dense()->is_transposed;
    const auto pointwise = [&](int axis) {
      return WindowAxis{grad.sizes[axis], grad.strides[axis], 1, 1, 0, 1, grad.sizes[axis]};
    };
    pixels_ = {pointwise(2), pointwise(3), m, grad.strides[1], grad.strides[0], grad.strides[1] == 1 ? m : 1};

    GemmProblem problem{&request.microkernel, groups, 1, m, in.sizes[0] * grad.pixels(), operand_of(grad, pixels_)};
    problem.a_batch.outer = m * grad.strides[1];
    GemmProduct& product =
        problem.products.emplace_back(GemmProduct{operand_of(in, windows_), {}, {nullptr, out.dtype, n, 1}, n});
    product.b_batch.outer = channels * in.strides[1], product.out_batch.outer = m * n;
    winograd_ = prepare_winograd_gradient(request, problem, windows_, pixels_, is_sound_);
    gemm_ = prepare_gemm(request, std::move(problem));
  }

  void run() override {
    const std::vector<void*> data{request_.operands[0].data, request_.operands[1].data, nullptr,
                                  request_.results[0].data};
    if (winograd_) winograd_->run(data);
    if (!is_sound_) gemm_->run(data);
    const bool is_channels_last = is_sound_ || windows_.channel_block > 1;
    if (windows_.channels == 1 || windows_.kernel_area() == 1 || is_channels_last == has_channels_last_result_) return;
    const int64_t rows = is_channels_last ? windows_.channels : windows_.kernel_area();
    request_.results[0].dtype == DType::kFloat32 ? reorder<uint32_t>(rows) : reorder<uint16_t>(rows);
  }

 private:
  // Transposes each filter into so many rows.
  template <class T>
  void reorder(int64_t rows) const {
    const Tensor& out = request_.results[0];
    const int64_t count = out.sizes[0], length = windows_.channels * windows_.kernel_area();
    const auto work = [&](Shares::Queue& queue, float* scratch) {
      for (int64_t number; queue.take(number);) {
        T* const filter = static_cast<T*>(out.data) + number * length;
        std::memcpy(scratch, filter, length * sizeof(T));
        transpose_filter(filter, reinterpret_cast<T*>(scratch), rows, length / rows);
      }
    };
    run_tasks(request_.execution, request_.threads_for(kReorderingCost * count * length), count, length, work);
  }

  const Request& request_;
  Windows windows_, pixels_;  // over the images, and of one pixel each over the gradient
  bool has_channels_last_result_, is_sound_ = false;
  std::unique_ptr<Gemm> gemm_, winograd_;
};

}  // namespace

std::unique_ptr<Contraction> prepare_filter_gradient(const Request& request) {
  return std::make_unique<FilterGradient>(request);
}

}  // namespace dvm
