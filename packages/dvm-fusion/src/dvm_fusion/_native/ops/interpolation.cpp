// Linear and cubic interpolation. The pixels and weights of each output row and column are worked out once.
// An adaptive average is cut into the same tasks.
#include "ops/images.h"

namespace dvm {
namespace {

constexpr int64_t kFewChannels = 8;
constexpr double kCostPerValue = 12;
constexpr int64_t kTaskFloats = 6 << 10;  // so that a task's result is still in L1 for the epilogue

// Keys' kernel with a = -0.75, at this distance from its centre.
float cubic_weight(double x) { return x <= 1 ? (1.25 * x - 2.25) * x * x + 1 : -0.75 * (x - 1) * (x - 2) * (x - 2); }

class TapTable {
 public:
  // Positions are rounded to float32 as ATen rounds them, which decides the outputs that an infinity reaches.
  // With several `channels`, the table has an entry for each of them, and counts elements instead of pixels.
  TapTable(int64_t taps, int64_t inputs, int64_t outputs, int64_t channels, bool aligns_corners, double scale)
      : taps_(taps), pitch_(round_up(outputs * channels, kMostLanes)), pixels_(taps * pitch_), weights_(taps * pitch_) {
    const float step = aligns_corners ? outputs > 1 ? float(inputs - 1) / (outputs - 1) : 0
                       : scale > 0    ? float(1 / scale)
                                      : float(inputs) / outputs;
    const bool only_copies = taps < 4 && inputs == outputs;
    for (int64_t at = 0; at < pitch_; ++at) {
      const int64_t output = std::min(at / channels, outputs - 1);
      float position = only_copies ? output : aligns_corners ? step * output : std::fma(step, output + 0.5f, -0.5f);
      if (taps < 4) position = std::max(position, 0.0f);
      const int64_t before = std::min<double>(std::floor(position), inputs - 1);
      const float fraction = std::min(position - before, 1.0f);
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int64_t distance = only_copies ? 0 : tap - (taps == 4);
        pixels_[tap * pitch_ + at] = std::clamp<int64_t>(before + distance, 0, inputs - 1) * channels + at % channels;
        weights_[tap * pitch_ + at] = taps == 4 ? cubic_weight(std::abs(distance - double(fraction)))
                                      : tap     ? fraction
                                                : 1 - fraction;
      }
    }
  }

  Taps taps() const { return {taps_, pitch_, pixels_.data(), weights_.data()}; }

 private:
  int64_t taps_, pitch_;
  std::vector<int32_t> pixels_;
  std::vector<float> weights_;
};

class Interpolation final : public Contraction {
 public:
  Interpolation(const Request& request, bool averages)
      : request_((request.expect(1, 1), request)),
        in_(request.operands[0], request.operands[0].rank),
        out_(request.results[0], request.operands[0].rank),
        kernel_(averages ? request.set.op_kernels->adaptive_average : request.set.op_kernels->interpolation) {
    if (in_.sizes[0] != out_.sizes[0] || in_.sizes[1] != out_.sizes[1] || !in_.pixels() || !out_.pixels() ||
        std::max({in_.sizes[2], in_.sizes[3], out_.sizes[2], out_.sizes[3]}) > INT32_MAX / kFewChannels)
      refuse_request("the result does not fit the images");
    // A few channels would leave most lanes idle, so a row of such pixels is taken as a row of a plane.
    channels_ = out_.strides[1] == 1 ? std::max<int64_t>(out_.sizes[1], 1) : 1;
    const bool is_interleaved = !averages && channels_ < kFewChannels && in_.strides[1] == 1 &&
                                in_.strides[3] == channels_ && out_.strides[3] == channels_;
    const int64_t merged = is_interleaved ? channels_ : 1, width = out_.sizes[3];
    const Description& settings = request.settings;
    for (int axis = 0; axis < 2 && !averages; ++axis) {
      const int64_t taps = !axis && request.operands[0].rank == 3 ? 1 : settings["is_cubic"].flag() ? 4 : 2;
      tables_.emplace_back(taps, in_.sizes[2 + axis], out_.sizes[2 + axis], axis ? merged : 1,
                           settings["aligns_corners"].flag(), settings["scales"].at(axis).real());
    }
    if (!averages) whole_.y = tables_[0].taps(), whole_.x = tables_[1].taps();
    whole_.image_height = in_.sizes[2], whole_.all_rows = out_.sizes[2], whole_.out = out_.by_pixel();
    whole_.image = {nullptr, in_.dtype, in_.strides[3], in_.strides[1]}, whole_.image_pitch = in_.strides[2];
    whole_.image_width = in_.sizes[3] * merged, whole_.width = width * merged, whole_.channels = channels_ / merged;
    whole_.x.most_fall = merged - 1;
    if (is_interleaved) whole_.image.row_stride = whole_.out.row_stride = 1;
    if (!out_.sizes[0] || !out_.sizes[1]) return;
    const int64_t pixels =
        averages ? std::max(in_.pixels() / out_.sizes[2], width) : width;  // for each row of the result
    whole_.height = std::clamp<int64_t>(kTaskFloats / (pixels * channels_), 1, out_.sizes[2]);
    bands_ = ceil_div(out_.sizes[2], whole_.height), planes_ = out_.sizes[1] / channels_;
    threads_ = request.threads_for(kCostPerValue * request.results[0].elements() * pixels / width);
    Fused* const epilogue = request.epilogue;
    dense_ = out_.dense();
    has_epilogue_ = epilogue && dense_ && !epilogue->has_reductions() && epilogue->split_into_blocks(*dense_, {0});
  }

  void run() override {
    whole_.image.data = request_.operands[0].data, whole_.out.data = request_.results[0].data;
    const auto work = [&](Shares::Queue& queue, float* scratch) {
      Fused::Thread epilogue(request_.epilogue, worker_scratch);
      for (int64_t number; queue.take(number);) {
        const int64_t image = number / bands_ / planes_, plane = number / bands_ % planes_;
        InterpolationTask task = whole_;
        task.top = number % bands_ * task.height, task.height = std::min(task.height, out_.sizes[2] - task.top);
        task.image = task.image.moved(image * in_.strides[0]).from(0, plane);
        task.out = task.out.moved(image * out_.strides[0]).from(task.top * task.width, plane);
        kernel_(task, scratch);
        if (has_epilogue_)
          epilogue.run(dense_->block_at(whole_.out.data, task.out.data, task.height * out_.sizes[3], channels_));
      }
    };
    run_tasks(request_.execution, threads_, out_.sizes[0] * planes_ * bands_, kernel_(whole_, nullptr), work);
  }

 private:
  const Request& request_;
  const Images in_, out_;
  int64_t (*const kernel_)(const InterpolationTask&, float*);
  std::vector<TapTable> tables_;  // for the rows and for the columns
  InterpolationTask whole_{};
  int64_t threads_ = 1, channels_, planes_ = 0, bands_ = 0;
  std::optional<Dense> dense_;
  bool has_epilogue_ = false;
};

}  // namespace

std::unique_ptr<Contraction> prepare_interpolation(const Request& request) {
  return std::make_unique<Interpolation>(request, false);
}

std::unique_ptr<Contraction> prepare_adaptive_average(const Request& request) {
  return std::make_unique<Interpolation>(request, true);
}

}  // namespace dvm
