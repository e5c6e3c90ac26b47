// A convolution is a matmul of its windows with its filters. The windows are never all in memory.
#include <utility>

#include "contractions/images.h"
#include "contractions/products.h"

namespace dvm {
namespace {

constexpr int64_t kFewestChannels = 8;  // that are worth copying as a run

// Whether the terms of each filter lie evenly spaced, with the channels innermost or outermost. Gives the spacing.
std::optional<int64_t> term_stride(const Images& filters, bool channels_last) {
  const std::optional<int64_t> tap = filters.pixel_stride();
  if (!tap || filters.sizes[1] == 1) return tap;
  if (filters.pixels() == 1) return filters.strides[1];
  if (channels_last)
    return *tap == filters.sizes[1] * filters.strides[1] ? std::optional(filters.strides[1]) : std::nullopt;
  return filters.strides[1] == filters.pixels() * *tap ? tap : std::nullopt;
}

// For the rare filters that lie in neither order.
std::vector<char> make_contiguous(Images& filters) {
  const int64_t* sizes = filters.sizes;
  const int64_t bytes = dtype_bytes(filters.dtype), count = sizes[0] * sizes[1] * filters.pixels();
  std::vector<char> copy(count * bytes);
  for (int64_t n = 0; n < count; ++n) {
    int64_t offset = 0;
    for (int64_t d = 3, rest = n; d >= 0; rest /= sizes[d--]) offset += rest % sizes[d] * filters.strides[d];
    std::memcpy(&copy[n * bytes], static_cast<char*>(filters.data) + offset * bytes, bytes);
  }
  filters.data = copy.data();
  for (int64_t d = 3, stride = 1; d >= 0; stride *= sizes[d--]) filters.strides[d] = stride;
  return copy;
}

// Windows of one tap are the pixels of a smaller image, unless some lie in the padding before or after it.
std::optional<int64_t> plain_pixel_stride(Images in, const Windows& windows) {
  int axis = 2;
  for (const Slide& slide : {windows.down, windows.along}) {
    if (slide.taps != 1 || slide.padding || slide.reach(slide.places) > in.sizes[axis]) return std::nullopt;
    in.sizes[axis] = slide.places, in.strides[axis++] *= slide.step;
  }
  return in.pixel_stride();
}

class Convolution final : public Contraction {
 public:
  Convolution(const Request& request, const Windows& windows, const Images& in, const Images& out, Images filters,
              std::vector<char> keep, int64_t groups, bool is_packed)
      : windows_(windows), keep_(std::move(keep)) {
    const int64_t channels = windows_.channels /= groups, columns = out.sizes[1] / groups;
    const int64_t taps = windows.taps(), depth = channels * taps, places = windows.places();
    Products all{in.sizes[0],
                 groups,
                 places,
                 depth,
                 {Factor::kWindows, {in.data, in.dtype, 0, 1}, &windows_},
                 {in.strides[0], channels * in.strides[1]},
                 {}};
    const Matrix bias = request.operands[2].matrix(), result = out.by_pixel();
    Product product{
        {},         bias, result, columns, {}, {0, columns * bias.along}, {out.strides[0], columns * result.along},
        out.dense()};

    const std::optional<int64_t> tap_by_tap = is_packed ? 1 : term_stride(filters, true);
    windows_.channel_block = tap_by_tap ? channels : 1;
    if (is_packed) {
      product.b = packed_factor(request, request.operands[1], columns, depth);
    } else {
      const int64_t spacing = tap_by_tap ? *tap_by_tap : *term_stride(filters, false);
      product.b = {Factor::kMatrix, {filters.data, filters.dtype, filters.strides[0], spacing}, &windows_};
      product.of_b.inner = columns * filters.strides[0];
    }

    // The rows of several images are taken as one matrix where they can be, so that the filters are packed once.
    bool joins_images = out.strides[0] == places * result.down;
    if (const std::optional<int64_t> stride = plain_pixel_stride(in, windows)) {
      all.a = {Factor::kMatrix, {in.data, in.dtype, *stride, in.strides[1]}};
      all.side_of_a = is_packed ? Products::kStrips : Products::kEither;
      joins_images &= in.strides[0] == places * *stride;
    } else {
      const bool has_runs = in.strides[1] == 1 && channels >= kFewestChannels;
      const bool is_strips = is_packed || (has_runs && (tap_by_tap || block_the_channels(request, all, product)));
      all.side_of_a = is_strips ? Products::kStrips : Products::kPanels;
      joins_images &= is_strips;
    }
    if (joins_images) all.rows *= std::exchange(all.outer, 1);
    all.each.push_back(product);
    products_ = prepare_products(request, std::move(all));
  }

  void run() override { products_->run(); }

 private:
  // The filters lie channel by channel and the images pixel by pixel. Blocks of channels suit both.
  bool block_the_channels(const Request& request, Products& all, Product& product) {
    const int64_t terms = request.in_pairs() ? 2 : 1, taps = windows_.taps();
    int64_t block = 64 * terms;
    while (block * taps > kBlockWords / 2 * terms) block /= 2;
    if (block < kFewestChannels || windows_.channels % terms) return false;
    windows_.channel_block = block, all.block_unit = block * taps, product.b.form = Factor::kFilters;
    return true;
  }

  Windows windows_;
  const std::vector<char> keep_;
  std::unique_ptr<Contraction> products_;
};

}  // namespace

std::unique_ptr<Contraction> prepare_convolution(const Request& request) {
  request.expect(10, 3, 1);
  const int rank = request.operands[0].layout.rank;
  const Images in(request.operands[0], rank), out(request.results[0], rank);
  const int64_t groups = request.whole(8, 1), channels = in.sizes[1], count = out.sizes[1];
  const bool is_packed = request.whole(9, 0);
  const Tensor &weights = request.operands[1], &bias = request.operands[2];
  const auto taps = [&](int axis) {
    return is_packed || request.whole(6 + axis, 0) ? request.whole(6 + axis, 1) : Images(weights, rank).sizes[2 + axis];
  };
  const Windows windows = windows_of(request, in, out, taps(0), taps(1));
  if (!channels || channels % groups || count % groups || (is_packed && groups > 1) || weights.dtype != in.dtype)
    refuse_request("the filters do not fit the images");
  bias.expect({count}, false, "a convolution");
  if (is_packed) return std::make_unique<Convolution>(request, windows, in, out, in, std::vector<char>(), 1, true);

  Images filters(weights, rank);
  if (filters.sizes[0] != count || filters.sizes[1] != channels / groups || filters.sizes[2] != windows.down.taps ||
      filters.sizes[3] != windows.along.taps)
    refuse_request("the filters do not fit the images");
  std::vector<char> keep;
  if (!term_stride(filters, true) && !term_stride(filters, false)) keep = make_contiguous(filters);
  const int64_t group = channels / groups;
  if (count != channels || request.kernels.lanes % group || (groups == 1 && group > 1))
    return std::make_unique<Convolution>(request, windows, in, out, filters, std::move(keep), groups, false);
  StencilTask whole{};
  whole.kind = StencilTask::kWeightedSum, whole.bias = bias.matrix();
  const std::optional<int64_t> tap_by_tap = term_stride(filters, true);
  whole.weights = {filters.data, filters.dtype, tap_by_tap ? *tap_by_tap : *term_stride(filters, false),
                   filters.strides[0]};
  whole.group = group, whole.next_tap = tap_by_tap ? group : 1, whole.next_channel = tap_by_tap ? 1 : windows.taps();
  return prepare_stencil(request, windows, in, out, whole, std::move(keep));
}

}  // namespace dvm
