// The gradient of 3 x 3 filters by Winograd's algorithm, cut into tasks. The cut follows from the shapes alone.
#include "ops/winograd.h"

namespace dvm {
namespace {

constexpr int64_t kFewestChannels = 16, kFewestTiles = 32;
constexpr int64_t kEnoughTasks = 16, kShortestPart = 192;  // the second counts tiles

// It stands for the GEMM of the windows, whose operands are the gradient and the images.
class WinogradGradient final : public Gemm {
 public:
  WinogradGradient(const Request& request, const Windows& windows, const Windows& pixels, int64_t images,
                   bool& is_sound)
      : request_(request),
        tile_windows_(tiles_over(windows, 2, 4)),
        grad_windows_(tiles_over(pixels, 2, 2)),
        is_sound_(is_sound) {
    const DType dtype = request.results[0].dtype;
    const auto block_of = [](int64_t count) { return round_up(ceil_div(count, ceil_div(count, kGradientBlock)), 16); };
    whole_ = {&tile_windows_,
              &grad_windows_,
              {nullptr, dtype, 0, 0},
              {nullptr, dtype, 0, 0},
              {nullptr, dtype, 9 * windows.channels, 1},
              windows.image_stride,
              pixels.image_stride,
              block_of(windows.channels),
              block_of(pixels.channels),
              {0, images * tile_windows_.output_pixels()}};
    across_ = ceil_div(windows.channels, whole_.inputs), blocks_ = across_ * ceil_div(pixels.channels, whole_.outputs);
    while (parts * blocks_ < kEnoughTasks && 2 * parts * kShortestPart <= whole_.tiles.count) parts *= 2;
    if (parts > 1) whole_.out.dtype = DType::kFloat32;
    threads_ = request.threads_for(16.0 * whole_.tiles.count * windows.channels * pixels.channels);
  }

  void run(const std::vector<void*>& data) override {
    whole_.grad.data = data[0], whole_.image.data = data[1], whole_.out.data = data[3];
    const auto kernel = request_.set.op_kernels->winograd_gradient;
    std::atomic<bool> are_all_sound{true};
    const auto work = [&](Shares::Queue& queue, float* scratch) {
      bool is_sound = true;
      for (int64_t number; is_sound && queue.take(number);) kernel(task_at(number), scratch, &is_sound);
      if (!is_sound) are_all_sound = false;
    };
    run_tasks(request_.execution, threads_, parts * blocks_, kernel(whole_, nullptr, nullptr), work);
    is_sound_ = are_all_sound;
  }

  int64_t parts = 1;

 private:
  WinogradGradientTask task_at(int64_t number) const {
    const int64_t part = number / blocks_, input = number % across_ * whole_.inputs;
    const int64_t output = number % blocks_ / across_ * whole_.outputs, tiles = whole_.tiles.count;
    WinogradGradientTask task = whole_;
    task.tiles = {tiles * part / parts, tiles * (part + 1) / parts - tiles * part / parts};
    task.inputs = std::min(task.inputs, tile_windows_.channels - input);
    task.outputs = std::min(task.outputs, grad_windows_.channels - output);
    task.image = task.image.moved(input * tile_windows_.channel_stride);
    task.grad = task.grad.moved(output * grad_windows_.channel_stride);
    task.out = task.out.from(part * grad_windows_.channels + output, input);
    return task;
  }

  const Request& request_;
  const Windows tile_windows_, grad_windows_;
  bool& is_sound_;
  WinogradGradientTask whole_;
  int64_t across_, blocks_, threads_;
};

}  // namespace

std::unique_ptr<Gemm> prepare_winograd_gradient(const Request& request, const GemmProblem& direct,
                                                const Windows& windows, const Windows& pixels, bool& is_sound) {
  const int64_t images = request.operands[0].sizes[0], tiles = images * tiles_over(windows, 2, 4).output_pixels();
  // A few pixels at the end of each row or column can leave most of the tiles half empty.
  if (!suits_winograd(request, windows) || request.microkernel.kr > 1 || direct.outer > 1 ||
      std::min(windows.channels, pixels.channels) < kFewestChannels || tiles < kFewestTiles ||
      20 * tiles > 9 * direct.k)
    return nullptr;
  auto made = std::make_unique<WinogradGradient>(request, windows, pixels, images, is_sound);
  const int64_t parts = made->parts;
  return parts > 1 ? adding_parts(request, direct, parts, std::move(made)) : std::move(made);
}

}  // namespace dvm
