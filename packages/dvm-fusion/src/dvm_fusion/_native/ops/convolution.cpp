// A convolution is a GEMM of its windows with its filters. The windows are never all in memory. Where the groups are
// narrower than a vector, as in a depthwise convolution, it is a sliding window with a lane for each channel instead.
// So is a stem, with its few input channels. Most 3 x 3 convolutions go to winograd.cpp.
#include "gemm/gemm.h"
#include "ops/quantized.h"
#include "ops/winograd.h"

namespace dvm {
namespace {

constexpr int64_t kFewestChannels = 8, kShortestRow = 3;  // that are worth copying as a run
constexpr int64_t kMostStemChannels = 4, kMostStemK = 256, kLargestStemPlane = 1 << 18;

// The stride along K, if each filter's values are evenly spaced with the channels innermost, or else outermost.
std::optional<int64_t> k_stride(const Images& filters, bool channels_last) {
  const std::optional<int64_t> position = filters.pixel_stride();
  if (!position || filters.sizes[1] == 1) return position;
  if (filters.pixels() == 1) return filters.strides[1];
  if (channels_last)
    return *position == filters.sizes[1] * filters.strides[1] ? std::optional(filters.strides[1]) : std::nullopt;
  return filters.strides[1] == filters.pixels() * *position ? position : std::nullopt;
}

// The rare filters that lie in neither order are copied at each run.
std::vector<char> contiguous_copy(const Images& filters, const void* data) {
  const int64_t* sizes = filters.sizes;
  const int64_t bytes = dtype_bytes(filters.dtype), count = sizes[0] * sizes[1] * filters.pixels();
  std::vector<char> copy(count * bytes);
  for (int64_t n = 0; n < count; ++n) {
    int64_t offset = 0;
    for (int64_t d = 3, rest = n; d >= 0; rest /= sizes[d--]) offset += rest % sizes[d] * filters.strides[d];
    std::memcpy(&copy[n * bytes], static_cast<const char*>(data) + offset * bytes, bytes);
  }
  return copy;
}

class Convolution final : public Contraction {
 public:
  explicit Convolution(const Request& request) : request_(request) {
    request.expect(3, 1, [](size_t at, DType dtype) { return !at && is_byte(dtype); });
    const Tensor &weights = request.operands[1], &bias = request.operands[2];
    const int rank = request.operands[0].rank;
    const Images in(request.operands[0], rank), out(request.results[0], rank);
    const int64_t groups = request.settings["groups"].integer(1), channels = in.sizes[1], count = out.sizes[1];
    const bool is_packed = !request.settings["packing"].is_none();
    const auto kernel_size = [&](int axis) {
      const int64_t given = request.settings["window"]["kernel_size"].at(axis).integer(is_packed);
      return given ? given : Images(weights, rank).sizes[2 + axis];
    };
    windows_ = windows_of(request, in, out, kernel_size(0), kernel_size(1));
    if (!channels || channels % groups || count % groups || (is_packed && groups > 1) ||
        (request.is_integer() ? groups > 1 : weights.dtype != out.dtype))
      refuse_request("the filters do not fit the images");
    bias.expect({count}, false, "a convolution"), request.expect_packable(in.dtype);
    if (is_packed) {
      prepare_as_gemm(in, out, packed_operand(request, weights, count, channels * windows_.kernel_area()), 1, true);
      return;
    }
    Images filters(weights, rank);
    const int64_t group = channels / groups;
    if (filters.sizes[0] != count || filters.sizes[1] != group || filters.sizes[2] != windows_.y.kernel_size ||
        filters.sizes[3] != windows_.x.kernel_size)
      refuse_request("the filters do not fit the images");
    if (!k_stride(filters, true) && !k_stride(filters, false)) {
      scattered_filters_ = filters;
      for (int64_t d = 3, stride = 1; d >= 0; stride *= filters.sizes[d--]) filters.strides[d] = stride;
    }
    const bool channels_last = k_stride(filters, true).has_value();
    const Matrix matrix{nullptr, filters.dtype, filters.strides[0], *k_stride(filters, channels_last)};
    if (request.is_integer() && !channels_last) refuse_request("int8 filters must be channels-last");
    const bool is_stem = groups == 1 && suits_stem_kernel(in, out);
    if (!is_stem && (request.is_integer() || count != channels || request.set.gemm_kernels->lanes % group ||
                     (groups == 1 && group > 1))) {
      prepare_as_gemm(in, out, {GemmOperand::kStrided, matrix, &windows_}, groups, channels_last);
      return;
    }
    SlidingWindowTask whole{};
    windows_.channels = count;
    whole.kind = is_stem ? SlidingWindowTask::kStem : SlidingWindowTask::kWeightedSum;
    whole.weights = matrix.transposed(), whole.bias = bias.matrix();
    whole.group = group, whole.next_position = channels_last ? group : 1;
    whole.next_channel = channels_last ? 1 : windows_.kernel_area();
    sliding_.emplace(request, windows_, in, out, whole);
  }

  void run() override { compute(nullptr); }
  void run_band(const Band& band) override { compute(&band); }

  std::optional<Banding> banding() const override {
    if (scattered_filters_ || (gemm_ && !gemm_->can_run_rows()) || (winograd_ && !winograd_->can_run_bands()))
      return std::nullopt;
    return Banding{windows_.y, winograd_ ? winograd_->side() : 1};
  }

 private:
  // Without a band, it computes the whole result.
  void compute(const Band* band) {
    void *filters = request_.operands[1].data, *const bias = request_.operands[2].data;
    std::vector<char> copy;
    if (zero_points_) zero_points_->bind();
    if (scattered_filters_) copy = contiguous_copy(*scattered_filters_, filters), filters = copy.data();
    if (winograd_) return winograd_->run(filters, bias, band);
    if (sliding_) return sliding_->run(filters, bias, band);
    const std::vector<void*> data{request_.operands[0].data, filters, zero_points_ ? nullptr : bias,
                                  request_.results[0].data};
    if (!band) return gemm_->run(data);
    const int64_t top = band->top + (joins_images_ ? band->image * windows_.y.outputs : 0), width = windows_.x.outputs;
    gemm_->run_rows(data, joins_images_ ? 0 : band->image, top * width, band->height * width);
  }

  bool suits_stem_kernel(const Images& in, const Images& out) const {
    const WindowAxis &y = windows_.y, &x = windows_.x;
    return !is_byte(in.dtype) && in.sizes[1] <= kMostStemChannels &&
           in.sizes[1] * windows_.kernel_area() <= kMostStemK && out.strides[1] == 1 &&
           out.sizes[1] % request_.set.gemm_kernels->lanes == 0 && x.stride <= 2 && x.outputs >= kNarrowestStem &&
           y.reach(kNarrowestStem) * x.reach(x.outputs) <= kLargestStemPlane &&
           !(request_.epilogue && request_.epilogue->has_reductions());
  }

  // The batch is the images times the groups. `channels_last` says how K runs through the filters.
  void prepare_as_gemm(const Images& in, const Images& out, const GemmOperand& filters, int64_t groups,
                       bool channels_last) {
    if (is_byte(in.dtype) && !request_.is_integer())
      refuse_request("only a depthwise convolution dequantizes its images");
    if (const int64_t side = groups == 1 ? WinogradTiles::best_side(request_, windows_, out) : 0) {
      winograd_.emplace(request_, windows_, side, out, filters, channels_last);
      return;
    }
    const int64_t channels = windows_.channels /= groups, n = out.sizes[1] / groups, m = windows_.output_pixels();
    const bool is_packed = filters.form == GemmOperand::kPacked;
    windows_.channel_block = channels_last ? channels : 1;
    const GemmOperand windows{GemmOperand::kIm2col, {nullptr, in.dtype, 0, 1}, &windows_};
    GemmProblem problem{&request_.microkernel, in.sizes[0], groups, m, channels * windows_.kernel_area(), windows};
    problem.a_batch = {in.strides[0], channels * in.strides[1]}, problem.epilogue = request_.epilogue;
    const Matrix bias = request_.operands[2].matrix(), result = out.by_pixel();
    GemmProduct& product = problem.products.emplace_back(GemmProduct{filters, bias, result, n});
    product.b_batch.inner = n * filters.matrix.row_stride, product.bias_batch.inner = n * bias.column_stride;
    product.out_batch = {out.strides[0], n * result.column_stride}, product.dense = out.dense();

    // The rows of several images are taken as one matrix where they can be, so that the filters are packed once.
    joins_images_ = out.strides[0] == m * result.row_stride;
    if (const std::optional<int64_t> stride = pointwise_stride(in, windows_)) {
      problem.a = {GemmOperand::kStrided, {nullptr, in.dtype, *stride, in.strides[1]}};
      problem.orientation = is_packed ? GemmProblem::kAsGiven : GemmProblem::kEither;
      joins_images_ &= in.strides[0] == m * *stride;
    } else {
      // A few channels will do where they lie side by side across a window's columns, as do the columns of a plane.
      const bool has_runs = in.strides[1] == 1 &&
                            (channels >= kFewestChannels || (windows_.x.pitch == channels && windows_.x.dilation == 1));
      const bool suits_result =
          result.column_stride == 1 && windows_.row_unit() * windows_.x.kernel_size >= kShortestRow;
      const bool windows_are_a = is_packed || request_.is_integer() || suits_result ||
                                 (has_runs && (channels_last || block_the_channels(problem)));
      problem.orientation = windows_are_a ? GemmProblem::kAsGiven : GemmProblem::kTransposed;
      joins_images_ &= windows_are_a;
    }
    if (request_.is_integer()) zero_points_.emplace(request_, problem);
    if (joins_images_) problem.m *= std::exchange(problem.outer, 1);
    gemm_ = prepare_gemm(request_, std::move(problem));
  }

  // Orders K by blocks of channels, which suits filters that lie channel by channel with images that lie pixel by
  // pixel.
  bool block_the_channels(GemmProblem& problem) {
    const int64_t kr = request_.microkernel.kr, area = windows_.kernel_area();
    int64_t block = 64 * kr;
    while (block * area > kChunkWords / 2 * kr) block /= 2;
    if (block < kFewestChannels || windows_.channels % kr) return false;
    windows_.channel_block = block, problem.k_unit = block * area, problem.products[0].b.form = GemmOperand::kFilters;
    return true;
  }

  const Request& request_;
  Windows windows_;
  bool joins_images_ = false;
  std::optional<Images> scattered_filters_;
  std::optional<IntegerZeroPoints> zero_points_;
  std::unique_ptr<Gemm> gemm_;
  std::optional<WinogradTiles> winograd_;
  std::optional<SlidingWindows> sliding_;
};

}  // namespace

std::unique_ptr<Contraction> prepare_convolution(const Request& request) {
  return std::make_unique<Convolution>(request);
}

}  // namespace dvm
