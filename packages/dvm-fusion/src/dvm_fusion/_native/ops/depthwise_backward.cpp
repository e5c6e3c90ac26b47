#include "ops/images.h"

namespace dvm {
namespace {

constexpr int64_t kLargestPlane = int64_t{1} << 32;  // with its padding

// A task is some channels of all images, so no two threads add to one sum.
class DepthwiseBackward final : public Contraction {
 public:
  explicit DepthwiseBackward(const Request& request) : request_(request) {
    request.expect(3, 3);
    const int rank = request.operands[0].rank;
    const Images grad(request.operands[0], rank), in(request.operands[1], rank), filters(request.operands[2], rank);
    windows_ = windows_of(request, in, grad, filters.sizes[2], filters.sizes[3]);
    channels_ = in.sizes[1];
    if (grad.sizes[1] != channels_ || filters.sizes[0] != channels_ || filters.sizes[1] != 1)
      refuse_request("the filters do not fit the images");
    const auto padded = [](const WindowAxis& axis) {
      return double(axis.size) + axis.padding + axis.reach(axis.outputs + 2);
    };
    if (padded(windows_.y) * padded(windows_.x) > 4.0 * kLargestPlane) refuse_request("an image is too large");
    const auto gradient = [&](const Tensor& result, const Images& of, bool are_filters) {
      if (!result.is_given) return Planes{};
      const Images images(result, rank);
      if (!std::equal(of.sizes, of.sizes + 4, images.sizes)) refuse_request("a gradient does not fit its tensor");
      return planes_of(images, are_filters);
    };
    const Tensor& grad_bias = request.results[2];
    grad_bias.expect({channels_}, false, "a convolution");
    whole_ = {&windows_,
              in.sizes[0],
              0,
              planes_of(grad, false),
              planes_of(in, false),
              planes_of(filters, true),
              gradient(request.results[0], in, false),
              gradient(request.results[1], filters, true),
              {grad_bias.matrix(), 0, grad_bias.stride(1)}};
    const double cost = 8.0 * in.sizes[0] * channels_ * (grad.pixels() + 16) * (windows_.kernel_area() + 8);
    threads_ = request.threads_for(cost);
    block_ = std::clamp<int64_t>(channels_ / (4 * threads_), 1, 16);
  }

  void run() override {
    if (!channels_) return;
    const auto backward = request_.set.op_kernels->depthwise_backward;
    run_tasks(request_.execution, threads_, ceil_div(channels_, block_), backward(task_at(0), nullptr),
              [&](Shares::Queue& queue, float* scratch) {
                for (int64_t number; queue.take(number);) backward(task_at(number), scratch);
              });
  }

 private:
  using Planes = DepthwiseBackwardTask::Planes;

  static Planes planes_of(const Images& images, bool are_filters) {
    const Matrix first{nullptr, images.dtype, images.strides[2], images.strides[3]};
    return {first, images.strides[0], images.strides[are_filters ? 0 : 1]};
  }

  DepthwiseBackwardTask task_at(int64_t number) const {
    DepthwiseBackwardTask task = whole_;
    task.channels = std::min(block_, channels_ - number * block_);
    Planes* const all[] = {&task.grad,       &task.input,        &task.filters,
                           &task.grad_input, &task.grad_filters, &task.grad_bias};
    for (int t = 0; t < 6; ++t) {
      all[t]->first.data = (t < 3 ? request_.operands : request_.results)[t % 3].data;
      all[t]->first = all[t]->at(0, number * block_);
    }
    return task;
  }

  const Request& request_;
  Windows windows_;
  DepthwiseBackwardTask whole_;
  int64_t channels_, threads_, block_;
};

}  // namespace

std::unique_ptr<Contraction> prepare_depthwise_backward(const Request& request) {
  return std::make_unique<DepthwiseBackward>(request);
}

}  // namespace dvm
