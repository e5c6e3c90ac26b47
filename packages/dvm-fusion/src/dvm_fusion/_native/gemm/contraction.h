// What the steps for matmul, convolution, pooling and attention share. _ir/contractions.py defines their operands and
// what they compute. A step is prepared once for its sizes and strides, and then runs on any data.
#pragma once

#include "gemm/fused.h"
#include "gemm/tuning.h"
#include "vm/shares.h"

namespace dvm {

inline bool is_byte(DType dtype) { return dtype == DType::kInt8 || dtype == DType::kUInt8; }

// An operand or a result. Its dimensions are counted from the end, and those that it lacks have size 1.
struct Tensor {
  static constexpr int kMostDimensions = 4;

  Tensor() = default;  // absent
  Tensor(const Operand& operand, DType dtype);

  bool has_layout(const Layout& layout) const;
  int64_t size(int from_end) const { return from_end <= rank ? sizes[rank - from_end] : 1; }
  // It is 0 for a dimension of size 1, which makes that broadcast.
  int64_t stride(int from_end) const { return size(from_end) == 1 ? 0 : strides[rank - from_end]; }
  double elements() const { return double(size(1)) * size(2) * size(3) * size(4); }
  // Its last two dimensions.
  Matrix matrix() const { return {data, dtype, stride(2), stride(1)}; }

  // Throws unless it is absent or has this shape.
  void expect(std::initializer_list<int64_t> shape, bool broadcasts, const char* step) const;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  bool is_given = false;
  int rank = 0;
  int64_t sizes[kMostDimensions] = {}, strides[kMostDimensions] = {};
};

// All that a step is prepared for. Between runs, only the tensors' data and the execution may change.
struct Request {
  const InstructionSet& set;
  const Microkernel& microkernel;
  const Description& settings;  // the fields of its class in _ir/contractions.py
  int64_t threads;              // the most that it may use
  bool has_prologue;            // in the plan, even if `prologue` is null because that kernel has to run by itself
  std::optional<StageOperands> stage{};  // if the epilogue may run as one
  std::vector<Tensor> operands{}, results{};
  Fused *prologue = nullptr, *epilogue = nullptr;
  Fused* mods[2] = {};  // flex attention's score_mod and mask_mod
  Execution execution{};
  bool may_round = false;  // the user has asked for speed at the cost of some of float32's precision
  Tuning tuning{};

  // Throws unless the counts are right, and each dtype is one that we multiply. `is_special` excuses an operand.
  void expect(size_t operand_count, size_t result_count, bool (*is_special)(size_t position, DType) = nullptr) const;
  // Throws unless the micro-kernel can take an operand of this dtype.
  void expect_packable(DType dtype) const;

  bool is_integer() const { return microkernel.accumulator == DType::kInt32; }
  void expect_integers() const;

  // Whether the kernels can apply the epilogue themselves, once it has been split into blocks of this result. That
  // follows from sizes and strides alone, since it rounds less than the epilogue would.
  bool has_output_stage(const Dense& result) const { return stage && !is_integer() && epilogue->fits(*stage, result); }
  // For this run, with the data of that result. Given null, the stage only stores.
  OutputStage output_stage(const void* result) const;

  // How many threads are worth waking. A cost counts the multiply-adds that the micro-kernel would do in that time.
  int64_t threads_for(double cost) const {
    if (tuning.threads) return tuning.threads == Tuning::kOneThread ? 1 : threads;
    return std::clamp<double>(cost / 2e5, 1, threads);
  }
  // The floats in a block that is meant to stay in L2, of which it takes half.
  int64_t block_floats() const { return tuning.blocks * processor().l2_bytes / 8; }
};

// Some rows of one image of a result.
struct Band {
  int64_t image, top, height;
};

// How a step's bands follow from the rows of its images.
struct Banding {
  WindowAxis y;
  int64_t unit;  // a band begins at a multiple of so many rows, and ends at one or with the image
};

class Contraction {
 public:
  virtual ~Contraction() = default;
  virtual void run() = 0;

  // A step that has a banding can compute a band by itself, with the same bits. It reads only the rows under the band.
  virtual std::optional<Banding> banding() const { return std::nullopt; }
  virtual void run_band(const Band&) {}
};

// Whether an operand holds no NaN and no infinity. Any gaps between its elements are read too.
bool is_finite(const Request& request, size_t position);

// The rows of the table that this processor can run.
std::vector<const Microkernel*> microkernels_of(const InstructionSet& set);
const Microkernel& microkernel_named(const InstructionSet& set, const std::string& name);

[[noreturn]] inline void refuse_request(const std::string& problem) { throw Error{Error::kValueError, problem}; }

inline thread_local Scratch contraction_scratch;

// Each thread calls `work` with its queue of tasks, and so many floats of scratch memory.
template <class Work>
void run_tasks(const Execution& execution, int64_t threads, int64_t tasks, int64_t floats, Work work) {
  share_out(execution, threads, tasks, [&](Shares::Queue& queue) {
    auto* const scratch = reinterpret_cast<float*>(contraction_scratch.reserve(4.0 * floats));
    if (!scratch) throw std::bad_alloc();
    work(queue, scratch);
    contraction_scratch.trim();
  });
}

}  // namespace dvm
