// The second half of a transposed convolution, or the gradient of an average, cut into bands of rows.
#include "ops/images.h"

namespace dvm {
namespace {

constexpr double kCostPerValue = 8;
constexpr int64_t kBandFloats = 16 << 10;  // so that a band is still in cache for the epilogue

class Fold final : public Contraction {
 public:
  Fold(const Request& request, bool is_average) : request_(request) {
    request.expect(is_average ? 1 : 2, 1);
    const int rank = request.operands[0].rank;
    const Images values(request.operands[0], rank), out(request.results[0], rank);
    const Description& size = request.settings["window"]["kernel_size"];
    windows_ = windows_of(request, out, values, size.at(0).integer(1), size.at(1).integer(1));
    whole_.is_average = is_average, whole_.windows = &windows_, whole_.out = out.by_pixel();
    is_average ? describe_gradients(values, out) : describe_values(values, out);
    if (!out.sizes[0] || !out.sizes[1] || !out.pixels()) return;
    values_stride_ = values.strides[0], out_stride_ = out.strides[0], dense_ = out.dense();
    threads_ = request.threads_for(kCostPerValue * out.sizes[0] *
                                   (values.sizes[1] * values.pixels() + out.sizes[1] * out.pixels()));
    whole_.height = std::clamp<int64_t>(kBandFloats / (out.sizes[1] * out.sizes[3]), 1,
                                        ceil_div(out.sizes[2], ceil_div(threads_, out.sizes[0])));
    bands_ = ceil_div(out.sizes[2], whole_.height), tasks_ = out.sizes[0] * bands_;
    Fused* const epilogue = request.epilogue;
    has_epilogue_ = epilogue && dense_ && !epilogue->has_reductions() && epilogue->split_into_blocks(*dense_, {0});
  }

  void run() override {
    if (!tasks_) return;
    whole_.values.data = request_.operands[0].data;
    if (!whole_.is_average) whole_.bias.data = request_.operands[1].data;
    whole_.out.data = request_.results[0].data;
    const auto kernel = request_.set.op_kernels->fold;
    const auto work = [&](Shares::Queue& queue, float* scratch) {
      Fused::Thread epilogue(request_.epilogue, worker_scratch);
      for (int64_t number; queue.take(number);) {
        FoldTask task = whole_;
        task.values = task.values.moved(number / bands_ * values_stride_);
        task.out = task.out.moved(number / bands_ * out_stride_);
        task.top = number % bands_ * task.height, task.height = std::min(task.height, windows_.y.size - task.top);
        kernel(task, scratch);
        const void* const corner = task.out.from(task.top * windows_.x.size, 0).data;
        if (has_epilogue_)
          epilogue.run(dense_->block_at(whole_.out.data, corner, task.height * windows_.x.size, windows_.channels));
      }
    };
    run_tasks(request_.execution, threads_, tasks_, kernel(whole_, nullptr), work);
  }

 private:
  void describe_values(const Images& values, const Images& out) {
    whole_.values = values.by_pixel(), whole_.bias = request_.operands[1].matrix();
    request_.operands[1].expect({out.sizes[1]}, false, "a fold");
    if (double(out.sizes[1]) * windows_.kernel_area() != values.sizes[1] || values.dtype != DType::kFloat32 ||
        values.strides[1] > 1 || (!values.strides[1] && values.sizes[1] > 1))
      refuse_request("a fold takes float32 values that are channels-last, with a set for each filter position");
  }

  void describe_gradients(const Images& grad, const Images& out) {
    if (grad.sizes[1] != out.sizes[1]) refuse_request("the result does not fit the gradient");
    whole_.values = {nullptr, grad.dtype, grad.strides[3], grad.strides[1]}, whole_.values_pitch = grad.strides[2];
    whole_.counts_padding = request_.settings["counts_padding"].flag(),
    whole_.divisor = request_.settings["divisor"].real();
  }

  const Request& request_;
  Windows windows_;
  FoldTask whole_{};
  int64_t values_stride_ = 0, out_stride_ = 0, threads_ = 1, bands_ = 0, tasks_ = 0;
  std::optional<Dense> dense_;
  bool has_epilogue_ = false;
};

}  // namespace

std::unique_ptr<Contraction> prepare_fold(const Request& request) { return std::make_unique<Fold>(request, false); }

std::unique_ptr<Contraction> prepare_average_backward(const Request& request) {
  return std::make_unique<Fold>(request, true);
}

}  // namespace dvm
