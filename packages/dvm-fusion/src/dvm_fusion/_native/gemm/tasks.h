// The interface between the GEMM driver and the kernels of each instruction set. A task is what one thread computes
// at a time. The order of its sums follows from the whole step's shapes and strides, so it does not matter which
// thread computes an element.
#pragma once

#include "gemm/quantization.h"

namespace dvm {

// A row of the table in kernels/table.h, as code outside the kernels sees it.
struct Microkernel {
  const char* name;
  const char* feature;  // what the processor needs besides the instruction set, or null
  DType operands;       // the format that it multiplies; int8 includes uint8, and float32 widens any as it packs
  DType accumulator;
  int64_t mr, nr;  // the rows of A and the columns of B in a register tile of full width
  int64_t kr;      // the values of K in a 32-bit word, which is the unit of packing
  int position;    // in the table
};

// A or B. Both have a column for each value of K, so B is held as its transpose.
struct GemmOperand {
  enum Form {
    kStrided,
    kPacked,  // in advance, as panels of NR columns; `row_stride` is the words from one panel to the next
    kIm2col,  // a row for each window of an image; the matrix gives only the first image and its dtype
    // The transpose of that, whose K runs over the windows. The matrix's stride is 1 along the one of its dimensions
    // that lies in runs in the image, and 0 along the other.
    kWindowValues,
    kFilters,    // K runs channel by channel in memory, and packing puts it into the order of the windows
    kPrologue,   // the prologue computes it, a block at a time
    kQuantized,  // the matrix has rows of bytes, which are decoded to float32
  } form;
  Matrix matrix;
  const Windows* windows = nullptr;
  const Quantization* quantization = nullptr;
  int64_t first_window = 0;  // of kWindowValues, where K is a part of a longer one
};

// What a kernel does to its sums as it stores them: clamp((sums - mean) * scale + shift + residual, low, high).
struct OutputStage {
  Matrix mean{}, scale{}, shift{};  // one row each; any may be absent
  bool has_residual = false, clamps = false;
  uintptr_t residual = 0;  // the bytes from each element of the result to the residual's
  float low = 0, high = 0;
  bool has_bfloat16_instructions = false;  // which round in one step

  DVM_INLINE bool has_vectors() const { return mean.data || scale.data || shift.data; }
  DVM_INLINE bool changes_sums() const { return has_vectors() || has_residual || clamps; }
  DVM_INLINE OutputStage from(int64_t column) const {
    OutputStage moved = *this;
    moved.mean = mean.from(0, column), moved.scale = scale.from(0, column), moved.shift = shift.from(0, column);
    return moved;
  }
};

// out = alpha A B' + beta bias, where the bias may be absent. The micro-kernel broadcasts the elements of A, which it
// reads in place if it can. B is packed, and read as vectors.
struct GemmTask {
  const Microkernel* microkernel;
  GemmOperand a, b;
  Matrix bias, out;
  int64_t row, column, rows, columns;  // this task's part of `out`
  int64_t k;
  int64_t k_chunk;  // so many products are summed in registers, and then added to the result
  int64_t kc;       // so many values of K are packed at a time; a multiple of `k_chunk`
  float alpha, beta;

  DVM_INLINE bool is_integer() const { return microkernel->accumulator == DType::kInt32; }
  DVM_INLINE bool is_scaled() const { return alpha != 1 || beta != 1; }
  DVM_INLINE bool sums_in_place() const {
    return out.dtype == microkernel->accumulator && out.column_stride == 1 && !is_scaled();
  }
};

// Matrices that lie so many elements apart.
struct Batched {
  Matrix first;
  int64_t next;
  DVM_INLINE Matrix operator[](int64_t number) const { return first.moved(number * next); }
};

// The same as a GemmTask for each of so many whole matrices, in float32 and with no scaling.
struct SmallBatchTask {
  Batched a, b, bias, out;
  int64_t count, m, n, k;
};

constexpr int64_t kLargestSmallSide = 64;

// What a thread keeps from one task to the next. Coordinates are those in the task's matrices.
class GemmThread {
 public:
  // Computes a block of the operand whose form is kPrologue, and returns where it is.
  virtual Matrix run_prologue(int64_t row, int64_t first_k, int64_t rows, int64_t k) = 0;
  // Is told of each block of the result that is complete.
  virtual void run_epilogue(int64_t row, int64_t column, int64_t rows, int64_t columns) = 0;

  float* scratch = nullptr;       // kGemmScratch floats
  int64_t rows_per_epilogue = 0;  // the fewest that are worth a call
  Matrix epilogue_operand{};      // a tensor that lies like `out` and is worth prefetching; may be absent
  OutputStage stage{};            // for the columns of `out`, or for its rows if `is_across`
  bool is_across = false;
  struct {
    const void* data;
    int64_t row_stride, column_stride, column, columns, first_k, k;
  } packed{};  // the block of B that the scratch memory still holds

 protected:
  ~GemmThread() = default;
};

constexpr int64_t kMC = 24;          // rows of A taken at a time: a multiple of every MR, and of a transposed square
constexpr int64_t kMostMC = 26;      // a last row or two join the rows before them
constexpr int64_t kMostNR = 64;      // on any instruction set
constexpr int64_t kMostNC = 1024;    // the columns of a task
constexpr int64_t kGemvColumns = 3;  // up to so many columns, A is streamed through and nothing is packed
constexpr int64_t kShortestStream = 32;        // a GEMV needs runs of so many elements
constexpr int64_t kQuantizedGemvColumns = 16;  // the same for quantized weights
constexpr int64_t kChunkWords = 1152;          // the most in `k_chunk`

// The parts of a thread's scratch memory, in words.
constexpr int64_t kPackedWords = 1 << 17;    // a KC x NC block of B
constexpr int64_t kStagedWords = 1 << 18;    // sums that wait for the next KC block, and cannot wait in `out`
constexpr int64_t kPrologueWords = 1 << 16;  // a block that the prologue computes; it comes last
constexpr int64_t kGemmScratch = 10 << 16, kGemvScratch = 50 << 10;

struct GemmKernels {
  int64_t lanes;                    // the floats in a vector
  const Microkernel* microkernels;  // the best for a dtype comes first, and the last one takes any
  int64_t microkernel_count;
  // `next` is the task that this thread will probably get next, or null.
  void (*gemm)(const GemmTask& task, const GemmTask* next, GemmThread& thread);
  void (*gemv)(const GemmTask& task, float* scratch);
  void (*small_batch)(const SmallBatchTask& task, float* scratch);
};

#ifdef DVM_ISA
namespace DVM_ISA {
void gemv(const GemmTask&, float*);
// Finishes sums that are in memory. The stage's vectors are rows of floats; see kernels/output_stage.h.
void store_block(const OutputStage& stage, float* vectors, int64_t pitch, Matrix out, Matrix sums, int64_t rows,
                 int64_t columns);
void quantized_gemv(const GemmTask&, float*);
// Decodes a block of up to kChunkWords columns. Each row is written to the end of its last block of codes.
void dequantize(float* to, int64_t pitch, const GemmOperand& weights, int64_t row, int64_t first_k, int64_t rows,
                int64_t k);
}  // namespace DVM_ISA
#endif

}  // namespace dvm
