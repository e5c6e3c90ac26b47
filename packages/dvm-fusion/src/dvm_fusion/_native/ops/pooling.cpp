// Pooling, and the tasks that it shares with convolutions in narrow groups.
#include "ops/images.h"

namespace dvm {
namespace {

constexpr int64_t kPatchFloats = 32 << 10;  // of a task's part of the image
constexpr double kCostPerInput = 3;         // in each window

class Pooling final : public Contraction {
 public:
  explicit Pooling(const Request& request) {
    request.expect(1, 1, [](size_t, DType dtype) { return is_byte(dtype); });
    const Description &settings = request.settings, &size = settings["window"]["kernel_size"];
    const Images in(request.operands[0], 4), out(request.results[0], 4);
    SlidingWindowTask whole{};
    whole.group = 1;
    whole.kind = settings["averages"].flag() ? SlidingWindowTask::kAverage : SlidingWindowTask::kMaximum;
    whole.counts_padding = settings["counts_padding"].flag(), whole.divisor = settings["divisor"].real();
    sliding_.emplace(request, windows_of(request, in, out, size.at(0).integer(1), size.at(1).integer(1)), in, out,
                     whole);
  }

  void run() override { sliding_->run(nullptr, nullptr); }

 private:
  std::optional<SlidingWindows> sliding_;
};

}  // namespace

SlidingWindows::SlidingWindows(const Request& request, const Windows& windows, const Images& in, const Images& out,
                               const SlidingWindowTask& whole)
    : request_(request), windows_(windows), in_(in), out_(out), whole_(whole) {
  if (in.sizes[1] != out.sizes[1]) refuse_request("the result does not fit the images");
  whole_.windows = &windows_, whole_.image.dtype = in.dtype, whole_.out = out.by_pixel();
  whole_.scale = request.settings["scale"].real(), whole_.zero_point = request.settings["zero_point"].real();
  const WindowAxis &y = windows.y, &x = windows.x;
  if (!in.sizes[0] || !windows.channels || !windows.output_pixels()) return;
  const double elements = double(in.sizes[0]) * windows.channels * windows.output_pixels();
  threads_ = request.threads_for(elements * (windows.kernel_area() * whole.group + 6) * kCostPerInput);
  channels_ = std::min(round_up(ceil_div(windows.channels, ceil_div(windows.channels, kSlidingWindowChannels)), 16),
                       windows.channels);
  const int64_t pixels = kPatchFloats / round_up(channels_, 16), blocks = ceil_div(windows.channels, channels_);
  const auto fitting = [](const WindowAxis& axis, int64_t room) {
    return std::clamp<int64_t>((room - axis.reach(1)) / axis.stride + 1, 1, axis.outputs);
  };
  // A tile is whole rows or a part of one, so that its output pixels follow each other.
  width_ = std::min(std::max(fitting(x, 4 * pixels / y.reach(1)), x.reach(1)), x.outputs);
  height_ = width_ < x.outputs ? 1 : std::max<int64_t>(fitting(y, pixels / x.reach(width_)), 4);
  const int64_t bands = std::max(ceil_div(y.outputs, height_), ceil_div(2 * threads_ - 1, in.sizes[0] * blocks));
  height_ = ceil_div(y.outputs, bands);
  counts_[0] = blocks, counts_[1] = ceil_div(x.outputs, width_), counts_[2] = ceil_div(y.outputs, height_);
  tasks_ = in.sizes[0] * counts_[0] * counts_[1] * counts_[2];
  Fused* const epilogue = request.epilogue;
  dense_ = out.dense();
  has_epilogue_ = epilogue && dense_ && !epilogue->has_reductions() && epilogue->split_into_blocks(*dense_, {0});
}

void SlidingWindows::run(void* weights, void* bias) {
  if (!tasks_) return;
  whole_.image.data = request_.operands[0].data, whole_.out.data = request_.results[0].data;
  whole_.weights.data = weights, whole_.bias.data = bias;
  const auto kernel = request_.set.op_kernels->sliding_window;
  const auto work = [&](Shares::Queue& queue, float* scratch) {
    Fused::Thread epilogue(request_.epilogue, worker_scratch);
    for (int64_t number; queue.take(number);) {
      const SlidingWindowTask task = task_at(number);
      kernel(task, scratch);
      const void* const corner = task.out.from(task.top * windows_.x.outputs + task.left, 0).data;
      if (has_epilogue_)
        epilogue.run(dense_->block_at(whole_.out.data, corner, task.height * task.width, task.channels));
    }
  };
  run_tasks(request_.execution, threads_, tasks_, kernel(task_at(0), nullptr), work);
}

SlidingWindowTask SlidingWindows::task_at(int64_t number) const {
  const int64_t channel = number % counts_[0] * channels_, tile = number / counts_[0];
  const int64_t image = tile / counts_[1] / counts_[2];
  SlidingWindowTask task = whole_;
  task.left = tile % counts_[1] * width_, task.top = tile / counts_[1] % counts_[2] * height_;
  task.width = std::min(width_, windows_.x.outputs - task.left);
  task.height = std::min(height_, windows_.y.outputs - task.top);
  task.channels = std::min(channels_, windows_.channels - channel);
  task.image = task.image.moved(image * in_.strides[0] + channel * in_.strides[1]);
  task.out = task.out.moved(image * out_.strides[0]).from(0, channel);
  task.weights = task.weights.from(0, channel), task.bias = task.bias.from(0, channel);
  return task;
}

std::unique_ptr<Contraction> prepare_pooling(const Request& request) { return std::make_unique<Pooling>(request); }

}  // namespace dvm
