// What one thread does at a time for a contraction. Terms are summed in float32, in an order that follows
// from the whole step's shapes and strides, so it does not matter who computes an element.
#pragma once

#include "vm/machine.h"

namespace dvm {

// float32, bfloat16 or float16. A mask may be bool, and weights int8.
struct Matrix {
  void* data;
  DType dtype;
  int64_t down, along;  // strides

  bool is_float() const { return dtype == DType::kFloat32; }
  int64_t element_bytes() const { return is_float() ? 4 : dtype == DType::kBool || dtype == DType::kInt8 ? 1 : 2; }
  bool has_float_rows() const { return is_float() && along == 1; }
  float* floats() const { return static_cast<float*>(data); }
  Matrix transposed() const { return {data, dtype, along, down}; }

  // A matrix that is absent stays so.
  Matrix moved(int64_t elements) const {
    return {data ? static_cast<char*>(data) + elements * element_bytes() : data, dtype, down, along};
  }
  Matrix from(int64_t row, int64_t column) const { return moved(row * down + column * along); }
};

// How a window slides along one axis of an image.
struct Slide {
  int64_t size, stride;  // of the image
  int64_t taps, step, padding, dilation, places;

  int64_t first(int64_t place) const { return place * step - padding; }
  int64_t reach(int64_t count) const { return (count - 1) * step + (taps - 1) * dilation + 1; }
};

struct Windows {
  Slide down, along;
  int64_t channels, channel_stride, image_stride;
  // A window's terms come in blocks of so many channels, and within a block tap by tap.
  int64_t channel_block;

  int64_t taps() const { return down.taps * along.taps; }
  int64_t places() const { return down.places * along.places; }
};

// An operand of a matmul, with a column for each term.
struct Factor {
  enum Form {
    kMatrix,
    kPanels,    // packed in advance; `down` is the distance from one panel to the next
    kWindows,   // a row for each place of a window; the matrix gives only the first image and its dtype
    kFilters,   // its terms lie channel by channel, and are packed in the order of the windows
    kComputed,  // by the prologue, a block at a time
  } form;
  Matrix matrix;
  const Windows* windows = nullptr;
};

// out = alpha a b' + beta bias, where the bias may be absent. The rows of `a` are read an element at a time, in
// place if they can be. Those of `b` are packed side by side, and read as vectors.
struct MatmulTask {
  Factor a, b;
  Matrix bias, out;
  int64_t row, column, rows, columns;  // this task's part of `out`
  int64_t depth;
  int64_t block;  // so many terms are summed one after another
  int64_t slab;   // and so many, a whole number of blocks, are packed at a time
  float alpha, beta;
  bool in_pairs;  // of bfloat16, which the processor multiplies as they are

  bool is_scaled() const { return alpha != 1 || beta != 1; }
  bool sums_in_place() const { return out.has_float_rows() && !is_scaled(); }
};

// What a thread brings to its matmul tasks. Places are those in the task's matrices.
class MatmulThread {
 public:
  virtual Matrix compute(int64_t row, int64_t term, int64_t rows, int64_t depth) = 0;
  virtual void finish(int64_t row, int64_t column, int64_t rows, int64_t columns) = 0;

  float* scratch = nullptr;     // kMatmulScratch of them
  int64_t rows_per_finish = 0;  // the least that is worth a call
  Matrix beside_out{};          // what `finish` reads or writes at the same places; may be absent
  struct {
    const void* data;
    int64_t down, along, column, columns, term;
  } packed{};  // what the scratch memory still holds

 protected:
  ~MatmulThread() = default;
};

constexpr int64_t kGroupRows = 24;           // a whole number of strips, and of squares to transpose
constexpr int64_t kMostGroupRows = 26;       // a last row or two join the group before them
constexpr int64_t kThinColumns = 3;          // up to so many, `a` is streamed through and nothing is packed
constexpr int64_t kBlockWords = 1152;        // the most in a block, where a word is a float or a pair
constexpr int64_t kMostColumns = 1024;       // of a task
constexpr int64_t kPackedWords = 1 << 17;    // the most in a slab of a task's columns
constexpr int64_t kStagedWords = 1 << 18;    // for sums that wait for another slab, and cannot wait in `out`
constexpr int64_t kComputedWords = 1 << 16;  // for a prologue's block, at the end of the scratch memory
constexpr int64_t kMatmulScratch = 10 << 16, kThinScratch = 50 << 10;

struct Span {
  int64_t first, count;
  int64_t end() const { return first + count; }
};

// What flex attention does to the scores of a task.
class ScoreMods {
 public:
  enum Block { kEmpty = 1, kPartial = 2, kFull = 4 };  // of the block mask
  // All the kinds that these scores touch.
  virtual int blocks_in(Span queries, Span keys) const = 0;
  // There is a row of `pitch` scores for each key, and at most kModPoints in all.
  virtual void apply(float* scores, int64_t pitch, Span queries, Span keys) = 0;

  const bool needs_scaled_scores;

 protected:
  explicit ScoreMods(bool needs_scaled_scores) : needs_scaled_scores(needs_scaled_scores) {}
  ~ScoreMods() = default;
};

// Some queries of one head: out = softmax(keep ? scale q k' + bias : fill) v. Each mask may be absent.
struct AttentionTask {
  Matrix q, k, v, bias, keep, out;
  Matrix log_sums;  // one column; may be absent
  int64_t first_query, queries, keys, head, value_head;
  float scale, fill;
  bool is_causal;
  bool zeroes_hidden_rows;  // which are NaN otherwise
  bool in_pairs;
  ScoreMods* mods = nullptr;  // with them, `log_sums` are to base 2, and minus infinity for a hidden row
  int64_t batch_number = 0, head_number = 0;
};

constexpr int64_t kKeyBlock = 128, kMostPanelColumns = 64;
constexpr int64_t kModPoints = kKeyBlock * kMostPanelColumns, kLongestFlex = 1 << 28;

// One head of queries in the backward of attention. `grad` is the gradient of `out`.
struct GradientTask {
  Matrix q, k, v, bias, out, log_sums, grad;
  Matrix of_q, of_k, of_v;  // each may be absent
  int64_t queries, keys, head, value_head;
  float scale;
  bool is_causal;
};

// A tile of a pooling, or of a convolution with narrow groups, for some channels of one image.
struct StencilTask {
  enum Kind { kWeightedSum, kMaximum, kAverage } kind;
  const Windows* windows;
  Matrix image;                    // gives only the first channel and the dtype
  int64_t group;                   // so many channels come in and go out together; it divides a vector's lanes
  Matrix weights, bias;            // a row for each term, and one row
  int64_t next_tap, next_channel;  // from one row of the weights to another
  Matrix out;                      // a row for each place
  int64_t top, left, height, width, channels;
  bool counts_padding;  // of an average
  float divisor;        // 0: the number of taps that count
};

constexpr int64_t kStencilChannels = 64;

// Some channels in the backward of a depthwise convolution.
struct PlaneTask {
  struct Planes {
    Matrix first;
    int64_t image_stride, channel_stride;
    Matrix at(int64_t image, int64_t channel) const {
      return first.moved(image * image_stride + channel * channel_stride);
    }
  };
  const Windows* windows;
  int64_t images, channels;
  Planes grad, images_in, filters;
  Planes of_images, of_filters, of_bias;  // each may be absent
};

// All that is written for each instruction set.
struct Microkernels {
  int64_t lanes, panel_columns, packed_words;
  // `next` is the task that this thread will probably get next, or null.
  void (*multiply)(const MatmulTask& task, const MatmulTask* next, MatmulThread& thread);
  void (*multiply_thin)(const MatmulTask& task, float* scratch);
  // These return the floats of scratch memory that they need, and do nothing else if it is null.
  int64_t (*attend)(const AttentionTask& task, const AttentionTask* next, float* scratch);
  int64_t (*attend_backward)(const GradientTask* group, int64_t heads, float* scratch);  // which share k and v
  int64_t (*slide)(const StencilTask& task, float* scratch);
  int64_t (*depthwise_backward)(const PlaneTask& task, float* scratch);
};

#ifdef DVM_ISA
namespace DVM_ISA {
void multiply_thin(const MatmulTask&, float*);
int64_t attend(const AttentionTask&, const AttentionTask*, float*);
int64_t attend_backward(const GradientTask*, int64_t, float*);
int64_t slide(const StencilTask&, float*);
int64_t depthwise_backward(const PlaneTask&, float*);
}  // namespace DVM_ISA
#endif

}  // namespace dvm
