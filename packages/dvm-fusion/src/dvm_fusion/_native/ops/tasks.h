// The interface between attention, pooling and the depthwise convolutions, and their kernels in each instruction set.
#pragma once

#include "gemm/tasks.h"

namespace dvm {

struct Span {
  int64_t first, count;
  DVM_INLINE int64_t end() const { return first + count; }
};

// What flex attention does to the scores of a task.
class ScoreMods {
 public:
  enum Block { kEmpty = 1, kPartial = 2, kFull = 4 };  // the kinds of block in a block mask
  // Returns all the kinds of block that these scores touch.
  virtual int blocks_in(Span queries, Span keys) const = 0;
  // Changes the scores in place. There is a row of `pitch` scores for each key, and at most kModPoints in all.
  virtual void apply(float* scores, int64_t pitch, Span queries, Span keys) = 0;

  const bool needs_scaled_scores;

 protected:
  explicit ScoreMods(bool needs_scaled_scores) : needs_scaled_scores(needs_scaled_scores) {}
  ~ScoreMods() = default;
};

// Some queries of one head: out = softmax(keep ? scale q k' + bias : fill) v. Each mask may be absent.
struct AttentionTask {
  const Microkernel* microkernel;
  Matrix q, k, v, bias, keep, out;
  Matrix log_sums;  // one column; may be absent
  int64_t first_query, queries, keys, head_size, value_size;
  float scale, fill;
  bool is_causal;
  bool zeroes_hidden_rows;  // a query that sees no key gives zeros, and not NaN
  ScoreMods* mods;          // may be null; with them, `log_sums` are to base 2, and minus infinity for a hidden row
  int64_t batch_number, head_number;
  // It has only some of the keys. Each row of `out` then has `part_pitch` floats: the sums before they are divided, and
  // at its end the largest score and the sum of the weights.
  bool is_part;

  DVM_INLINE bool has_few_queries() const {
    return !first_query && queries <= kGemvColumns && k.column_stride == 1 && v.column_stride == 1;
  }
};

DVM_INLINE int64_t part_pitch(int64_t value_size) { return (value_size + 31) / 16 * 16; }

constexpr int64_t kKeyBlock = 128;
constexpr int64_t kModPoints = kKeyBlock * kMostNR, kLongestFlex = 1 << 28;

// One head of queries in the backward of attention. `grad` is the gradient of `out`.
struct AttentionBackwardTask {
  Matrix q, k, v, bias, out, log_sums, grad;
  Matrix grad_q, grad_k, grad_v;                 // each may be absent
  int64_t queries, keys, head_size, value_size;  // the first two are the ends of this task's ranges
  float scale;
  bool is_causal;
  int64_t first_query = 0, first_key = 0;  // multiples of kKeyBlock
};

// A tile of a pooling, or of a convolution with narrow groups, for some channels of one image. In a stem, each output
// channel sums over all the `group` input channels, which are few.
struct SlidingWindowTask {
  enum Kind { kWeightedSum, kStem, kMaximum, kAverage } kind;
  const Windows* windows;
  Matrix image;          // gives only the first channel and the dtype
  int64_t group;         // the input channels, and the output channels, in a group; it divides a vector's lanes
  Matrix weights, bias;  // a row for each filter position and input channel of a group, and one row
  int64_t next_position, next_channel;  // the rows of the weights between those
  Matrix out;                           // a row for each output pixel
  int64_t top, left, height, width, channels;
  bool counts_padding;      // in an average
  float scale, zero_point;  // of an image of bytes, which is dequantized as it is read
  float divisor;            // 0: the number of pixels that count
  bool has_weights;         // the scratch memory still holds those of these channels
  OutputStage stage;
};

constexpr int64_t kSlidingWindowChannels = 64;  // the most in a task that copies its part of the image
constexpr int64_t kNarrowestStem = 12;          // pixels of a row of its result

// Some channels, of all images, in the backward of a depthwise convolution.
struct DepthwiseBackwardTask {
  struct Planes {
    Matrix first;
    int64_t image_stride, channel_stride;
    DVM_INLINE Matrix at(int64_t image, int64_t channel) const {
      return first.moved(image * image_stride + channel * channel_stride);
    }
  };
  const Windows* windows;
  int64_t images, channels;
  Planes grad, input, filters;
  Planes grad_input, grad_filters, grad_bias;  // each may be absent
};

// Some rows of one image, each pixel of which is the sum of the values that the windows over it have for it.
struct FoldTask {
  const Windows* windows;  // over the result
  Matrix values;           // a float32 row for each window, with all the channels of one filter position after another
  Matrix bias, out;        // one row, and a row for each pixel
  int64_t top, height;
  // In the gradient of an average, a window has one value for all its pixels, of any dtype and strides.
  bool is_average;
  int64_t values_pitch;  // from one row of those windows to the next
  bool counts_padding;   // in an average
  float divisor;         // 0: the number of pixels that count
};

constexpr int64_t kMostLanes = 16;

// The input pixels that each output is a weighted sum of, along one axis. Both tables have a row for each tap, which
// repeats its last pixel up to a multiple of kMostLanes.
struct Taps {
  int64_t count, pitch;
  const int32_t* pixels;
  const float* weights;
  int32_t most_fall = 0;  // no entry of `pixels` is further than this below an earlier one in its row
};

// Some rows of an interpolation, for one plane or for all the channels of one image.
struct InterpolationTask {
  Taps y, x;
  int64_t image_height, all_rows;  // the second is the result's; an adaptive average has these in the place of taps
  Matrix image, out;               // a row for each pixel, from the image's first and from the task's first on
  int64_t image_pitch, image_width, width, channels;
  int64_t top, height;
};

// Some tiles and some output channels of a 3 x 3 convolution by Winograd's algorithm.
struct WinogradTask {
  // The tiles, as windows whose stride is their side. Their `image_stride` is 1, so that they number the images.
  const Windows* tile_windows;
  Matrix image;  // gives only the first image and its dtype
  GemmOperand filters;
  bool has_channels_last_filters;
  int64_t packed_kr;  // the values in each element of `filters.matrix`, which is 2 where bfloat16 was packed in advance
  Matrix bias, out;   // one row, and a row for each output pixel of the first image
  int64_t image_stride, out_stride;
  int64_t height, width, all_columns;  // of the result
  int64_t first_tile, tiles, column, columns;
  OutputStage stage;
  int64_t most_tiles;  // in any task
  bool keeps_filters;  // each task has all the columns, and a thread transforms the filters only once
};

// What a thread keeps from one such task to the next.
class WinogradThread {
 public:
  // Is told of each run of output pixels that is complete.
  virtual void run_epilogue(const void* corner, int64_t pixels, int64_t columns) = 0;

  float* scratch = nullptr;
  int64_t transformed_tile = -1;  // the first of those that the scratch memory holds
  bool has_filters = false;

 protected:
  ~WinogradThread() = default;
};

// Some output and input channels of the gradient of 3 x 3 filters, summed over some tiles.
struct WinogradGradientTask {
  const Windows *tile_windows, *grad_windows;  // over the images and over the result's gradient; see WinogradTask
  Matrix image, grad;                          // each gives only the task's first channel and the dtype
  Matrix out;  // a row for each filter, with all the channels of one filter position after another
  int64_t image_stride, grad_stride;
  int64_t inputs, outputs;
  Span tiles;
};

constexpr int64_t kGradientBlock = 64;  // the most inputs, and outputs, in such a task

// Those with `scratch` or `thread` return the floats of scratch memory that they need, and do nothing else if it is
// null.
struct OpKernels {
  int64_t (*attention)(const AttentionTask& task, const AttentionTask* next, float* scratch);
  // Counts the keys up to the last one that a query sees. The rest of a cache is not read, unless a query sees nothing.
  int64_t (*filled_keys)(const AttentionTask& task);
  // Makes a task's result from those of its parts, which lie one after the other.
  void (*merge_attention)(const AttentionTask& task, float* first, int64_t parts);
  int64_t (*attention_backward)(const AttentionBackwardTask* group, int64_t heads, float* scratch);  // with one k and v
  int64_t (*sliding_window)(const SlidingWindowTask& task, float* scratch);
  // The same for whole rows of a depthwise convolution that `SlidingWindows::suits_depthwise_kernel`.
  int64_t (*depthwise)(const SlidingWindowTask& task, float* scratch);
  int64_t (*stem)(const SlidingWindowTask& task, float* scratch);  // likewise, for whole vectors of channels
  int64_t (*depthwise_backward)(const DepthwiseBackwardTask& task, float* scratch);
  int64_t (*fold)(const FoldTask& task, float* scratch);
  int64_t (*interpolation)(const InterpolationTask& task, float* scratch);
  int64_t (*adaptive_average)(const InterpolationTask& task, float* scratch);
  int64_t (*winograd)(const WinogradTask& task, WinogradThread* thread);
  // `is_sound` turns false if the result has to be computed directly instead.
  int64_t (*winograd_gradient)(const WinogradGradientTask& task, float* scratch, bool* is_sound);
};

#ifdef DVM_ISA
namespace DVM_ISA {
int64_t attention_gemv(const AttentionTask&, float*);
int64_t filled_keys(const AttentionTask&);
void merge_attention(const AttentionTask&, float*, int64_t);
int64_t attention_backward(const AttentionBackwardTask*, int64_t, float*);
int64_t sliding_window(const SlidingWindowTask&, float*);
int64_t depthwise(const SlidingWindowTask&, float*);
int64_t stem(const SlidingWindowTask&, float*);
int64_t depthwise_backward(const DepthwiseBackwardTask&, float*);
int64_t fold(const FoldTask&, float*);
int64_t interpolation(const InterpolationTask&, float*);
int64_t adaptive_average(const InterpolationTask&, float*);
int64_t winograd(const WinogradTask&, WinogradThread*);
int64_t winograd_gradient(const WinogradGradientTask&, float*, bool*);
}  // namespace DVM_ISA
#endif

}  // namespace dvm
