#include "ops/winograd.h"

namespace dvm {
namespace {

constexpr int64_t kFewestChannels = 8, kFewestBFloat16Channels = 32;
// The costs of transforming one value, relative to a multiply-add of the micro-kernel.
constexpr double kImageCost = 4, kFilterCost = 3, kResultCost = 3;
constexpr int64_t kTilesPerTransform = 64;      // so many tiles make up for transforming the filters again
constexpr int64_t kMostTileFloats = 560 << 10;  // more would not fit into a thread's lasting scratch memory

double cost_of(int64_t side, int64_t tiles, int64_t inputs, int64_t outputs) {
  const double pairs = double(inputs) * outputs;
  return (side + 2) * (side + 2) *
         (tiles * (pairs + kImageCost * inputs + kResultCost * outputs) +
          kFilterCost * pairs * ceil_div(tiles, 2 * kTilesPerTransform));
}

class Thread final : public WinogradThread {
 public:
  Thread(const Request& request, const Dense* dense, float* memory)
      : request_(request), dense_(dense), epilogue_(request.epilogue, worker_scratch) {
    scratch = memory;
  }

  // Blocks that follow each other are joined, since the epilogue is faster on a long one.
  void run_epilogue(const void* corner, int64_t pixels, int64_t columns) override {
    if (!dense_) return;
    const Dense::Block block = dense_->block_at(request_.results[0].data, corner, pixels, columns);
    if (block.row == waiting_.row + waiting_.rows && block.column == waiting_.column &&
        block.columns == waiting_.columns) {
      waiting_.rows += block.rows;
      return;
    }
    flush(), waiting_ = block;
  }

  void flush() {
    if (waiting_.rows) epilogue_.run(std::exchange(waiting_, {}));
  }

 private:
  const Request& request_;
  const Dense* const dense_;
  Fused::Thread epilogue_;
  Dense::Block waiting_{};
};

}  // namespace

bool suits_winograd(const Request& request, const Windows& windows) {
  for (const WindowAxis& axis : {windows.y, windows.x})
    if (axis.kernel_size != 3 || axis.stride != 1 || axis.dilation != 1) return false;
  return !is_byte(request.operands[0].dtype);
}

Windows tiles_over(Windows windows, int64_t side, int64_t pixels) {
  for (WindowAxis* axis : {&windows.y, &windows.x})
    axis->kernel_size = pixels, axis->stride = side, axis->outputs = ceil_div(axis->outputs, side);
  return windows.image_stride = 1, windows;
}

int64_t WinogradTiles::best_side(const Request& request, const Windows& windows, const Images& out) {
  const int64_t inputs = windows.channels, outputs = out.sizes[1];
  if (!suits_winograd(request, windows) ||
      std::min(inputs, outputs) < (request.microkernel.kr > 1 ? kFewestBFloat16Channels : kFewestChannels) ||
      inputs % request.microkernel.kr)
    return 0;
  // The larger tile rounds several times as much, which is still far less than a result in half precision does.
  const int64_t largest = request.may_round || out.dtype != DType::kFloat32 ? 4 : 2;
  if (const Tuning::Algorithm chosen = request.tuning.algorithm)
    return chosen == Tuning::kDirect ? 0 : chosen == Tuning::kSmallTiles ? 2 : largest;
  int64_t best = 0;
  // The transformed values are float32, so a direct sum in bfloat16 has twice the products in each instruction.
  double lowest = 9.0 * out.sizes[0] * out.pixels() * inputs * outputs / request.microkernel.kr;
  for (int64_t side = 2; side <= largest; side += 2) {
    const int64_t tiles = out.sizes[0] * ceil_div(out.sizes[2], side) * ceil_div(out.sizes[3], side);
    if (const double cost = cost_of(side, tiles, inputs, outputs); cost < lowest) best = side, lowest = cost;
  }
  return best;
}

WinogradTiles::WinogradTiles(const Request& request, const Windows& windows, int64_t side, const Images& out,
                             const GemmOperand& filters, bool has_channels_last_filters)
    : request_(request), tile_windows_(tiles_over(windows, side, side + 2)), dense_(out.dense()) {
  whole_.tile_windows = &tile_windows_, whole_.image_stride = windows.image_stride;
  whole_.image.dtype = request.operands[0].dtype, whole_.bias = request.operands[2].matrix();
  whole_.filters = filters, whole_.has_channels_last_filters = has_channels_last_filters;
  whole_.packed_kr = filters.form == GemmOperand::kPacked ? request.microkernel.kr : 1;
  whole_.out = out.by_pixel(), whole_.out_stride = out.strides[0];
  whole_.height = out.sizes[2], whole_.width = out.sizes[3], whole_.all_columns = out.sizes[1];
  whole_.tiles = out.sizes[0] * tile_windows_.output_pixels();
  threads_ = request.threads_for(cost_of(side, whole_.tiles, windows.channels, whole_.all_columns));
  cut();
  Fused* const epilogue = request.epilogue;
  if (!epilogue || !dense_ || (epilogue->has_reductions() && dense_->is_transposed)) return;
  has_epilogue_ = keeps_groups_whole_ ? epilogue->split_into_groups(*dense_, {0})
                                      : (!epilogue->has_reductions() || column_blocks_ == 1) &&
                                            epilogue->split_into_blocks(*dense_, {0});
  has_stage_ = has_epilogue_ && whole_.out.column_stride == 1 && request.has_output_stage(*dense_);
}

// Where all the transformed filters fit into L2, each thread keeps them, and a few tiles at a time go past. Otherwise
// it keeps many transformed tiles, and transforms the filters as it needs them.
void WinogradTiles::cut() {
  const int64_t per_tile = tile_windows_.kernel_area() * tile_windows_.channels, room = request_.block_floats();
  const int64_t mr = request_.microkernel.mr, nr = request_.microkernel.nr, panels = ceil_div(whole_.all_columns, nr);
  whole_.keeps_filters = per_tile * panels * nr <= room;
  const int64_t tiles =
      whole_.keeps_filters ? std::clamp(room / 4 / per_tile / mr * mr, 2 * mr, 8 * mr)
                           : std::clamp(room / per_tile, std::clamp(kMostTileFloats / per_tile, mr, kTilesPerTransform),
                                        2 * kTilesPerTransform);
  tile_blocks_ = ceil_div(whole_.tiles, tiles);
  if (!whole_.keeps_filters) {
    // Rounding down gives longer blocks. A thread that is done can still help with another's columns.
    tile_blocks_ =
        std::max<int64_t>(whole_.tiles / tiles, ceil_div(whole_.tiles, std::max(kMostTileFloats / per_tile, mr)));
    column_blocks_ = std::clamp<int64_t>(ceil_div(int64_t(4 * threads_ * request_.tuning.tasks), tile_blocks_), 1,
                                         threads_ > 1 ? ceil_div(panels * nr, std::max<int64_t>(nr, 32)) : 1);
  }
  if (const int64_t group = tiles_per_group(std::min(2 * tiles, kMostTileFloats / per_tile)))
    keeps_groups_whole_ = true, unit_ = group, tile_blocks_ = std::min(tile_blocks_, whole_.tiles / group);
  whole_.most_tiles = ceil_div(ceil_div(whole_.tiles, unit_), tile_blocks_) * unit_;
  whole_.columns = std::min(ceil_div(panels, column_blocks_) * nr, whole_.all_columns);
  column_blocks_ = ceil_div(whole_.all_columns, whole_.columns);
}

// The fewest tiles that hold whole groups of the pixels that the epilogue reduces over, which are rows or images.
// Returns 0 if it has no such groups, or if that would be more than `most` tiles.
int64_t WinogradTiles::tiles_per_group(int64_t most) const {
  const int64_t pixels = request_.epilogue ? request_.epilogue->rows_per_group() : 0;
  const int64_t tiles = pixels == whole_.width                   ? tile_windows_.x.outputs
                        : pixels == whole_.width * whole_.height ? tile_windows_.output_pixels()
                                                                 : 0;
  return tiles <= most ? tiles : 0;
}

// The blocks of tiles are as even as whole units can be.
WinogradTask WinogradTiles::task_at(int64_t number, Span tiles, int64_t blocks) const {
  const int64_t block = number / column_blocks_;
  const auto start = [&](int64_t n) {
    return tiles.first + std::min(ceil_div(tiles.count, unit_) * n / blocks * unit_, tiles.count);
  };
  WinogradTask task = whole_;
  task.first_tile = start(block), task.tiles = start(block + 1) - task.first_tile;
  task.column = number % column_blocks_ * whole_.columns;
  task.columns = std::min(whole_.columns, whole_.all_columns - task.column);
  return task;
}

void WinogradTiles::run(void* filters, void* bias, const Band* band) {
  whole_.image.data = request_.operands[0].data, whole_.out.data = request_.results[0].data;
  whole_.filters.matrix.data = filters, whole_.bias.data = bias;
  whole_.stage = request_.output_stage(has_stage_ ? whole_.out.data : nullptr);
  const auto kernel = request_.set.op_kernels->winograd;
  const int64_t across = tile_windows_.x.outputs;
  const Span tiles = band ? Span{band->image * tile_windows_.output_pixels() + band->top / side() * across,
                                 ceil_div(band->height, side()) * across}
                          : Span{0, whole_.tiles};
  const int64_t blocks = band ? ceil_div(tiles.count, whole_.most_tiles) : tile_blocks_;
  const auto work = [&](Shares::Queue& queue, float* scratch) {
    Thread thread(request_, has_epilogue_ && !has_stage_ ? &*dense_ : nullptr, scratch);
    for (int64_t number; queue.take(number); thread.flush()) kernel(task_at(number, tiles, blocks), &thread);
  };
  run_tasks(request_.execution, threads_, blocks * column_blocks_, kernel(whole_, nullptr), work);
}

}  // namespace dvm
