// A 3 x 3 convolution and the gradient of its filters by Winograd's algorithm, cut into tasks.
#pragma once

#include "gemm/gemm.h"
#include "ops/images.h"

namespace dvm {

bool suits_winograd(const Request& request, const Windows& windows);
// Tiles with so many outputs along a side, as windows of so many pixels.
Windows tiles_over(Windows windows, int64_t side, int64_t pixels);

// Does the work of the `direct` GEMM, with each filter's channels innermost. Null where that GEMM is faster. `pixels`
// are windows of one pixel over the result's gradient. A run sets `is_sound` to whether its result can be used.
std::unique_ptr<Gemm> prepare_winograd_gradient(const Request& request, const GemmProblem& direct,
                                                const Windows& windows, const Windows& pixels, bool& is_sound);

class WinogradTiles {
 public:
  // The side of the fastest tile that rounds little enough, or 0 where a GEMM of the windows is faster. It follows from
  // the shapes and the request's precision alone.
  static int64_t best_side(const Request& request, const Windows& windows, const Images& out);

  // `has_channels_last_filters` says how K runs through the filters.
  WinogradTiles(const Request& request, const Windows& windows, int64_t side, const Images& out,
                const GemmOperand& filters, bool has_channels_last_filters);
  WinogradTiles(const WinogradTiles&) = delete;

  int64_t side() const { return tile_windows_.y.stride; }
  bool can_run_bands() const { return !keeps_groups_whole_; }
  // Without a band, it computes the whole result.
  void run(void* filters, void* bias, const Band* band);

 private:
  void cut();
  int64_t tiles_per_group(int64_t most) const;
  WinogradTask task_at(int64_t number, Span tiles, int64_t blocks) const;

  const Request& request_;
  const Windows tile_windows_;
  WinogradTask whole_{};
  int64_t threads_ = 1, tile_blocks_ = 1, column_blocks_ = 1;
  int64_t unit_ = request_.microkernel.mr;  // of the tiles in a block
  std::optional<Dense> dense_;
  bool has_epilogue_ = false, has_stage_ = false, keeps_groups_whole_ = false;
};

}  // namespace dvm
