// Pooling, and the tasks that it shares with convolutions in narrow groups.
#include "ops/images.h"

namespace dvm {
namespace {

constexpr int64_t kPatchFloats = 32 << 10;  // of a task's part of the image
constexpr int64_t kRowsFloats = 6 << 10;    // of a task's result, which then stays in L1 for the epilogue
constexpr int64_t kMostRowsChannels = 512, kFewPixels = 128;
constexpr int64_t kStemRows = 4;     // so many make up for copying the rows that two tasks share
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

  void run() override { sliding_->run(nullptr, nullptr, nullptr); }
  std::optional<Banding> banding() const override { return Banding{sliding_->windows().y, 1}; }
  void run_band(const Band& band) override { sliding_->run(nullptr, nullptr, &band); }

 private:
  std::optional<SlidingWindows> sliding_;
};

}  // namespace

SlidingWindows::SlidingWindows(const Request& request, const Windows& windows, const Images& in, const Images& out,
                               const SlidingWindowTask& whole)
    : request_(request), windows_(windows), in_(in), out_(out), whole_(whole) {
  const bool is_stem = whole.kind == SlidingWindowTask::kStem;
  if (in.sizes[1] != (is_stem ? whole.group : out.sizes[1])) refuse_request("the result does not fit the images");
  whole_.windows = &windows_, whole_.image.dtype = in.dtype, whole_.out = out.by_pixel();
  whole_.scale = request.settings["scale"].real(), whole_.zero_point = request.settings["zero_point"].real();
  if (!in.sizes[0] || !windows.channels || !windows.output_pixels()) return;
  const double elements = double(in.sizes[0]) * windows.channels * windows.output_pixels();
  threads_ = request.threads_for(elements * (windows.kernel_area() * whole.group + 6) * kCostPerInput);
  if (is_stem || suits_depthwise_kernel()) {
    kernel_ = is_stem ? request.set.op_kernels->stem : request.set.op_kernels->depthwise;
    cut_into_rows();
  } else {
    cut_into_patches();
  }
  Fused* const epilogue = request.epilogue;
  dense_ = out.dense();
  has_epilogue_ = epilogue && dense_ && !epilogue->has_reductions() && epilogue->split_into_blocks(*dense_, {0});
  has_stage_ = has_epilogue_ && whole_.out.column_stride == 1 && request.has_output_stage(*dense_);
}

bool SlidingWindows::suits_depthwise_kernel() const {
  const WindowAxis& x = windows_.x;
  return whole_.kind == SlidingWindowTask::kWeightedSum && whole_.group == 1 && in_.dtype == out_.dtype &&
         in_.dtype != DType::kFloat16 && windows_.channel_stride == 1 && whole_.out.column_stride == 1 &&
         windows_.channels % request_.set.gemm_kernels->lanes == 0 && x.dilation == 1 && x.stride <= 2 &&
         (x.kernel_size == 3 || x.kernel_size == 5 || x.kernel_size == 7);
}

// A small image is cut by its channels, so that each thread transposes only some of the weights.
void SlidingWindows::cut_into_rows() {
  const bool is_small = in_.sizes[0] * windows_.output_pixels() < kFewPixels;
  const int64_t blocks = std::max(ceil_div(windows_.channels, kMostRowsChannels), is_small ? threads_ : 1);
  channels_ = std::min(round_up(ceil_div(windows_.channels, blocks), 32), windows_.channels),
  width_ = windows_.x.outputs;
  height_ = std::clamp<int64_t>(request_.tuning.blocks * kRowsFloats / (width_ * channels_), 1, windows_.y.outputs);
  if (whole_.kind == SlidingWindowTask::kStem) height_ = std::min(std::max(height_, kStemRows), windows_.y.outputs);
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

void SlidingWindows::run(void* weights, void* bias, const Band* band) {
  if (!channels_) return;
  const Band whole_image{0, 0, windows_.y.outputs}, &rows = band ? *band : whole_image;
  const int64_t images = band ? 1 : in_.sizes[0];
  whole_.image.data = request_.operands[0].data, whole_.out.data = request_.results[0].data;
  whole_.weights.data = weights, whole_.bias.data = bias;
  whole_.stage = request_.output_stage(has_stage_ ? whole_.out.data : nullptr);
  const auto work = [&](Shares::Queue& queue, float* scratch) {
    Fused::Thread epilogue(request_.epilogue, worker_scratch);
    const void* last_weights = nullptr;
    for (int64_t number; queue.take(number);) {
      SlidingWindowTask task = task_at(number, rows, images);
      task.has_weights =
          std::exchange(last_weights, task.weights.data) == task.weights.data && task.weights.column_stride;
      kernel_(task, scratch);
      const void* const corner = task.out.from(task.top * windows_.x.outputs + task.left, 0).data;
      if (has_epilogue_ && !has_stage_)
        epilogue.run(dense_->block_at(whole_.out.data, corner, task.height * task.width, task.channels));
    }
  };
  const int64_t tasks = images * tiles_in(rows) * ceil_div(windows_.channels, channels_);
  run_tasks(request_.execution, threads_, tasks, kernel_(task_at(0, whole_image, 1), nullptr), work);
}

int64_t SlidingWindows::tiles_in(const Band& band) const {
  return ceil_div(windows_.x.outputs, width_) * ceil_div(band.height, height_);
}

// The tasks are numbered through the same rows of so many images.
SlidingWindowTask SlidingWindows::task_at(int64_t number, const Band& band, int64_t images) const {
  // Whole rows that follow each other share their weights, and patches share their lines of the image.
  const bool is_by_channel = kernel_ != request_.set.op_kernels->sliding_window;
  const int64_t blocks = ceil_div(windows_.channels, channels_), across = ceil_div(windows_.x.outputs, width_);
  const int64_t per_image = tiles_in(band), tiles = images * per_image;
  const int64_t tile = is_by_channel ? number % tiles : number / blocks, image = band.image + tile / per_image;
  const int64_t channel = (is_by_channel ? number / tiles : number % blocks) * channels_;
  SlidingWindowTask task = whole_;
  task.left = tile % across * width_, task.top = band.top + tile % per_image / across * height_;
  task.width = std::min(width_, windows_.x.outputs - task.left);
  task.height = std::min(height_, band.top + band.height - task.top);
  task.channels = std::min(channels_, windows_.channels - channel);
  task.image =
      task.image.moved(image * in_.strides[0] + (task.kind == SlidingWindowTask::kStem ? 0 : channel * in_.strides[1]));
  task.out = task.out.moved(image * out_.strides[0]).from(0, channel);
  task.weights = task.weights.from(0, channel), task.bias = task.bias.from(0, channel),
  task.stage = task.stage.from(channel);
  return task;
}

std::unique_ptr<Contraction> prepare_pooling(const Request& request) { return std::make_unique<Pooling>(request); }

}  // namespace dvm
