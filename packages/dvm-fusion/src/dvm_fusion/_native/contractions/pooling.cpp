// Pooling, and with it convolution in narrow groups.
#include "contractions/images.h"

namespace dvm {
namespace {

constexpr int64_t kPatchFloats = 32 << 10;  // of a task's part of the image
constexpr double kCostPerTap = 3;

class Stencils final : public Contraction {
 public:
  Stencils(const Request& request, const Windows& windows, const Images& in, const Images& out, StencilTask whole,
           std::vector<char> keep)
      : request_(request), windows_(windows), in_(in), out_(out), whole_(whole), keep_(std::move(keep)) {
    whole_.windows = &windows_, whole_.image = {in.data, in.dtype, 0, 0}, whole_.out = out.by_pixel();
    const Slide &down = windows.down, &along = windows.along;
    if (!in.sizes[0] || !windows.channels || !windows.places()) return;
    const double elements = double(in.sizes[0]) * windows.channels * windows.places();
    threads_ =
        threads_for(request.execution, elements * (windows.taps() * whole.group + 6) * kCostPerTap / kCostPerThread);
    // A tile is whole rows or a part of one, so that its places are in order.
    channels_ = std::min(round_up(ceil_div(windows.channels, ceil_div(windows.channels, kStencilChannels)), 16),
                         windows.channels);
    const int64_t pixels = kPatchFloats / round_up(channels_, 16), depths = ceil_div(windows.channels, channels_);
    const auto fitting = [](const Slide& slide, int64_t room) {
      return std::clamp<int64_t>((room - slide.reach(1)) / slide.step + 1, 1, slide.places);
    };
    width_ = std::min(std::max(fitting(along, 4 * pixels / down.reach(1)), along.reach(1)), along.places);
    height_ = width_ < along.places ? 1 : std::max<int64_t>(fitting(down, pixels / along.reach(width_)), 4);
    const int64_t bands = std::max(ceil_div(down.places, height_), ceil_div(2 * threads_ - 1, in.sizes[0] * depths));
    height_ = ceil_div(down.places, bands);
    counts_[0] = depths, counts_[1] = ceil_div(along.places, width_), counts_[2] = ceil_div(down.places, height_);
    tasks_ = in.sizes[0] * counts_[0] * counts_[1] * counts_[2];
    Fused* const epilogue = request.epilogue;
    dense_ = out.dense();
    finishes_ = epilogue && dense_ && !epilogue->has_reductions() && epilogue->split_over({*dense_});
  }

  void run() override {
    if (!tasks_) return;
    const auto slide = request_.kernels.slide;
    run_tasks(request_.execution, threads_, tasks_, slide(task_at(0), nullptr),
              [&](Shares::Queue& queue, float* scratch) {
                Fused::Thread epilogue(request_.epilogue, worker_scratch);
                for (int64_t number; queue.take(number);) {
                  const StencilTask task = task_at(number);
                  slide(task, scratch);
                  const void* const corner = task.out.from(task.top * windows_.along.places + task.left, 0).data;
                  if (finishes_) epilogue.run(dense_->block_at(corner, task.height * task.width, task.channels));
                }
              });
  }

 private:
  StencilTask task_at(int64_t number) const {
    const int64_t channel = number % counts_[0] * channels_, tile = number / counts_[0];
    const int64_t image = tile / counts_[1] / counts_[2];
    StencilTask task = whole_;
    task.left = tile % counts_[1] * width_, task.top = tile / counts_[1] % counts_[2] * height_;
    task.width = std::min(width_, windows_.along.places - task.left);
    task.height = std::min(height_, windows_.down.places - task.top);
    task.channels = std::min(channels_, windows_.channels - channel);
    task.image = task.image.moved(image * in_.strides[0] + channel * in_.strides[1]);
    task.out = task.out.moved(image * out_.strides[0]).from(0, channel);
    task.weights = task.weights.from(0, channel), task.bias = task.bias.from(0, channel);
    return task;
  }

  const Request& request_;
  const Windows windows_;
  const Images in_, out_;
  StencilTask whole_;
  const std::vector<char> keep_;
  int64_t threads_ = 1, tasks_ = 0, channels_, height_, width_;
  int64_t counts_[3];  // of tasks through the channels, along a row, and down
  std::optional<Dense> dense_;
  bool finishes_ = false;
};

}  // namespace

std::unique_ptr<Contraction> prepare_stencil(const Request& request, const Windows& windows, const Images& in,
                                             const Images& out, StencilTask whole, std::vector<char> keep) {
  if (in.sizes[1] != out.sizes[1]) refuse_request("the result does not fit the images");
  return std::make_unique<Stencils>(request, windows, in, out, whole, std::move(keep));
}

std::unique_ptr<Contraction> prepare_pooling(const Request& request) {
  request.expect(11, 1, 1);
  const Images in(request.operands[0], 4), out(request.results[0], 4);
  StencilTask whole{};
  whole.group = 1;
  whole.kind = request.whole(8, 0) ? StencilTask::kAverage : StencilTask::kMaximum;
  whole.counts_padding = request.whole(9, 0), whole.divisor = request.settings[10];
  return prepare_stencil(request, windows_of(request, in, out, request.whole(6, 1), request.whole(7, 1)), in, out,
                         whole);
}

}  // namespace dvm
