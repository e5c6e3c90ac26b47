// The state of one call of a plan: its numbers, each value's memory, and what each step has prepared.
//
// A context outlives its call, and serves the next one with the same sizes. Layouts, tilings, contractions and the
// tensors over the arena are then ready.
#pragma once

#include "runtime/arena.h"
#include "runtime/bands.h"

namespace dvm {

class Context {
 public:
  explicit Context(const Plan& plan);

  const std::vector<Number>& numbers() const { return numbers_; }
  void set_number(int position, const Number& number);

  void begin_call();  // once the sizes of the inputs are known
  void end_call();

  int value_count() const { return int(slots_.size()); }
  void set(int value, host::Object object) { slots_[value].object = std::move(object); }
  host::Object object(int value);
  Operand operand(int value, size_t position, DType dtype, bool written);
  Layout layout(int value);

  struct Tilings {
    TilingCache on_vm, in_library;
    std::weak_ptr<Kernel> library_kernel;  // which the second cache belongs to
  };
  struct StepState {
    bool is_evaluated = false, wants_team = false;
    std::vector<Tilings> tilings;  // for each of its kernels
    std::unique_ptr<PreparedContraction> prepared;
    std::unique_ptr<PreparedBands> bands;
  };
  std::vector<StepState> steps;
  Arguments arguments;

 private:
  struct Slot {
    host::Object object;   // during a call
    void* data = nullptr;  // of a buffer's tensor

    int64_t version = -1;             // of the numbers that the fields below follow from
    std::vector<int64_t> dimensions;  // the shape, and then the strides
    int64_t span = 0;
    int64_t arena_offset = -1;

    host::Object over_arena;
    void* over_arena_data = nullptr;
    bool is_inference_tensor = false;
  };

  Slot& current(int value);
  void lay_out_arena();
  void* memory_of_buffer(int value);
  host::Opaque* tensor_of_base(int value);

  const Plan& plan_;
  std::vector<Number> numbers_;
  std::vector<Slot> slots_;
  int64_t version_ = 0, arena_version_ = -1, arena_bytes_ = 0;
  std::shared_ptr<Arena> arena_;
  int inference_mode_ = -1;  // not asked yet in this call
};

}  // namespace dvm
