// Pooling, and the tasks that it shares with convolutions in narrow groups.
#include "ops/images.h"

namespace dvm {
namespace {

constexpr int64_t kPatchFloats = 32 << 10;  // of a task's part of the image
constexpr int64_t kBandFloats = 6 << 10;    // of a task's result, which then stays in L1 for the epilogue
constexpr int64_t kMostBandChannels = 512, kFewPixels = 128;
constexpr double kCostPerInput = 3;  // in each window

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
  suits_depthwise_kernel() ? cut_into_bands() : cut_into_patches();
  counts_[0] = ceil_div(windows.channels, channels_), counts_[1] = ceil_div(x.outputs, width_),
  counts_[2] = ceil_div(y.outputs, height_);
  tasks_ = in.sizes[0] * counts_[0] * counts_[1] * counts_[2];
  Fused* const epilogue = request.epilogue;
  dense_ = out.dense();
  has_epilogue_ = epilogue && dense_ && !epilogue->has_reductions() && epilogue->split_into_blocks(*dense_, {0});
}

bool SlidingWindows::suits_depthwise_kernel() const {
  const WindowAxis& x = windows_.x;
  return whole_.kind == SlidingWindowTask::kWeightedSum && whole_.group == 1 && in_.dtype == DType::kFloat32 &&
         windows_.channel_stride == 1 && whole_.out.has_float_rows() &&
         windows_.channels % request_.set.gemm_kernels->lanes == 0 && x.dilation == 1 && x.stride <= 2 &&
         (x.kernel_size == 3 || x.kernel_size == 5 || x.kernel_size == 7);
}

// A small image is cut by its channels, so that each thread transposes only some of the weights.
void SlidingWindows::cut_into_bands() {
  kernel_ = request_.set.op_kernels->depthwise;
  const bool is_small = in_.sizes[0] * windows_.output_pixels() < kFewPixels;
  const int64_t blocks = std::max(ceil_div(windows_.channels, kMostBandChannels), is_small ? threads_ : 1);
  channels_ = std::min(round_up(ceil_div(windows_.channels, blocks), 32), windows_.channels),
  width_ = windows_.x.outputs;
  height_ = std::clamp<int64_t>(request_.tuning.blocks * kBandFloats / (width_ * channels_), 1, windows_.y.outputs);
}

void SlidingWindows::cut_into_patches() {
  const WindowAxis &y = windows_.y, &x = windows_.x;
  channels_ = std::min(round_up(ceil_div(windows_.channels, ceil_div(windows_.channels, kSlidingWindowChannels)), 16),
                       windows_.channels);
  const int64_t pixels = request_.tuning.blocks * kPatchFloats / round_up(channels_, 16);
  const int64_t blocks = ceil_div(windows_.channels, channels_);
  const auto fitting = [](const WindowAxis& axis, int64_t room) {
    return std::clamp<int64_t>((room - axis.reach(1)) / axis.stride + 1, 1, axis.outputs);
  };
  // A tile is whole rows or a part of one, so that its output pixels follow each other.
  width_ = std::min(std::max(fitting(x, 4 * pixels / y.reach(1)), x.reach(1)), x.outputs);
  height_ = width_ < x.outputs ? 1 : std::max<int64_t>(fitting(y, pixels / x.reach(width_)), 4);
  const int64_t bands = std::max(ceil_div(y.outputs, height_), ceil_div(2 * threads_ - 1, in_.sizes[0] * blocks));
  height_ = ceil_div(y.outputs, bands);
}

void SlidingWindows::run(void* weights, void* bias) {
  if (!tasks_) return;
  whole_.image.data = request_.operands[0].data, whole_.out.data = request_.results[0].data;
  whole_.weights.data = weights, whole_.bias.data = bias;
  const auto work = [&](Shares::Queue& queue, float* scratch) {
    Fused::Thread epilogue(request_.epilogue, worker_scratch);
    const void* last_weights = nullptr;
    for (int64_t number; queue.take(number);) {
      SlidingWindowTask task = task_at(number);
      task.has_weights =
          std::exchange(last_weights, task.weights.data) == task.weights.data && task.weights.column_stride;
      kernel_(task, scratch);
      const void* const corner = task.out.from(task.top * windows_.x.outputs + task.left, 0).data;
      if (has_epilogue_)
        epilogue.run(dense_->block_at(whole_.out.data, corner, task.height * task.width, task.channels));
    }
  };
  run_tasks(request_.execution, threads_, tasks_, kernel_(task_at(0), nullptr), work);
}

SlidingWindowTask SlidingWindows::task_at(int64_t number) const {
  // Bands that follow each other share their weights, and patches share their lines of the image.
  const bool is_by_channel = kernel_ == request_.set.op_kernels->depthwise;
  const int64_t tiles = tasks_ / counts_[0], tile = is_by_channel ? number % tiles : number / counts_[0];
  const int64_t channel = (is_by_channel ? number / tiles : number % counts_[0]) * channels_;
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
