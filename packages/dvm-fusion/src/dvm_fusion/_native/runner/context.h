// The state of one call of a plan: its numbers, and each value's memory.
//
// A context outlives its call, and serves the next one with the same sizes. Layouts, tilings and the
// tensors over the arena are then ready.
#pragma once

#include "runner/arena.h"
#include "runner/plan.h"

namespace dvm {

class Context {
 public:
  explicit Context(const Plan& plan);

  const Symbol& number(int position) const { return numbers_[position].native; }
  Owned number_object(int position) const;
  // Whether that number has this value. Floats are never sizes, so `sizes_only` takes any for equal.
  bool holds(int position, PyObject* number, bool sizes_only) const;
  void set_number(int position, Owned number);

  void begin_call();  // once the sizes of the inputs are known
  void end_call();

  void set(int value, Owned object) { slots_[value].object = std::move(object); }
  Owned object(int value);
  Operand operand(int value, size_t position, DType dtype, bool written);
  Layout layout(int value);

  struct Tilings {
    TilingCache on_vm, in_library;
    std::weak_ptr<Kernel> library_kernel;  // which the second cache belongs to
  };
  struct StepState {
    bool is_evaluated = false, wants_team = false;
    Tilings kernel, prologue;  // an epilogue has the first
    std::vector<Tilings> stack;
  };
  std::vector<StepState> steps;
  Arguments arguments;

 private:
  struct Number {
    Owned object;
    Symbol native;
  };

  struct Slot {
    Owned object;          // during a call
    void* data = nullptr;  // of a buffer's tensor

    int64_t version = -1;             // of the numbers that the fields below follow from
    std::vector<int64_t> dimensions;  // the shape, and then the strides
    int64_t span = 0;
    Owned shape, strides;
    int64_t arena_offset = -1;

    Owned over_arena;
    void* over_arena_data = nullptr;
    bool is_inference_tensor = false;
  };

  Slot& current(int value);
  void lay_out_arena();
  void* memory_of_buffer(int value);
  PyObject* tensor_of_base(int value);
  void make_tuples(Slot& slot);

  const Plan& plan_;
  std::vector<Number> numbers_;
  std::vector<Slot> slots_;
  int64_t version_ = 0, arena_version_ = -1, arena_bytes_ = 0;
  std::shared_ptr<Arena> arena_;
  int inference_mode_ = -1;  // not asked yet in this call
};

}  // namespace dvm
