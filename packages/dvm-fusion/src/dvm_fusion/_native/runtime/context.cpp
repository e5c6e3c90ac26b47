#include "runtime/context.h"

namespace dvm {
namespace {

[[noreturn]] void refuse(int value, const char* problem) {
  throw Error{Error::kValueError, "invalid plan: value " + std::to_string(value) + " " + problem};
}

}  // namespace

Context::Context(const Plan& plan)
    : steps(plan.steps.size()), plan_(plan), numbers_(plan.numbers), slots_(plan.values.size()) {}

void Context::set_number(int position, const Number& number) {
  version_ += number.value.integer != numbers_[position].value.integer;
  numbers_[position] = number;
}

void Context::begin_call() {
  if (arena_version_ != version_) lay_out_arena();
  if (arena_bytes_) arena_ = take_arena(arena_bytes_);
  inference_mode_ = -1;
}

void Context::end_call() {
  arguments.clear();
  for (Slot& slot : slots_) slot.object.reset();
  if (arena_) return_arena(std::move(arena_), plan_.arena_limit);
}

void Context::lay_out_arena() {
  arena_version_ = -1;
  Placement placement(plan_.arena_limit);
  for (const int event : plan_.arena_order) {
    if (event < 0) {
      placement.remove(slots_[~event].arena_offset);
    } else {
      Slot& slot = current(event);
      const int64_t bytes = slot.span * dtype_bytes(DType(plan_.values[event].dtype));
      slot.arena_offset = placement.place(bytes);
    }
  }
  arena_bytes_ = placement.bytes();
  arena_version_ = version_;
}

Context::Slot& Context::current(int index) {
  Slot& slot = slots_[index];
  if (slot.version == version_) return slot;
  const Value& value = plan_.values[index];
  const size_t rank = value.shape.size();
  slot.dimensions.resize(2 * rank);
  bool changed = false;
  for (size_t d = 0; d < 2 * rank; ++d) {
    const int64_t now = numbers_[d < rank ? value.shape[d] : value.strides[d - rank]].value.integer;
    changed |= now != slot.dimensions[d];
    slot.dimensions[d] = now;
  }
  if (changed) slot.over_arena.reset();
  slot.span = span_of({int(rank), slot.dimensions.data(), slot.dimensions.data() + rank});
  if (value.kind == Value::kView && slot.span) {
    const int64_t offset = numbers_[value.offset].value.integer;
    if (offset < 0 || offset > current(value.base).span - slot.span) refuse(index, "reaches outside its base");
  }
  slot.version = version_;
  return slot;
}

Layout Context::layout(int value) {
  const std::vector<int64_t>& dimensions = current(value).dimensions;
  const int rank = int(dimensions.size() / 2);
  return {rank, dimensions.data(), dimensions.data() + rank};
}

// A buffer outside the arena is allocated when it is first needed.
host::Opaque* Context::tensor_of_base(int index) {
  if (slots_[index].object) return slots_[index].object.get();
  const Value& value = plan_.values[index];
  if (value.kind != Value::kBuffer) refuse(index, "is used outside its lifetime");
  Slot& slot = current(index);
  slot.object = host::empty_tensor(layout(index), DType(value.dtype));
  slot.data = host::data_of(slot.object.get());
  ask_for_huge_pages(slot.data, slot.span * dtype_bytes(DType(value.dtype)));
  return slot.object.get();
}

void* Context::memory_of_buffer(int index) {
  const Slot& slot = slots_[index];
  if (slot.arena_offset >= 0) return arena_->base + slot.arena_offset;
  tensor_of_base(index);
  return slot.data;
}

Operand Context::operand(int index, size_t position, DType dtype, bool written) {
  const Value& value = plan_.values[index];
  if (value.kind == Value::kExternal)
    return host::view_tensor(tensor_of_base(index), position, dtype, written, arguments.copies);
  if (value.dtype != int(dtype)) refuse(index, "has the wrong dtype for its step");
  if (value.kind == Value::kBuffer) return {memory_of_buffer(index), layout(index)};
  void* base = plan_.values[value.base].kind == Value::kBuffer ? memory_of_buffer(value.base)
                                                               : operand(value.base, position, dtype, written).data;
  const int64_t offset = current(index).span ? numbers_[value.offset].value.integer : 0;
  return {static_cast<char*>(base) + offset * dtype_bytes(dtype), layout(index)};
}

host::Object Context::object(int index) {
  const Value& value = plan_.values[index];
  const int base = value.kind == Value::kView ? value.base : index;
  if (slots_[base].arena_offset < 0) {
    if (base == index) return host::share(tensor_of_base(index));
    return host::view_of(tensor_of_base(base), layout(index), numbers_[value.offset].value.integer);
  }
  const Operand memory = operand(index, 0, DType(value.dtype), false);
  if (inference_mode_ < 0) inference_mode_ = host::in_inference_mode();
  Slot& slot = slots_[index];
  if (!slot.over_arena || slot.over_arena_data != memory.data || slot.is_inference_tensor != bool(inference_mode_)) {
    slot.over_arena = host::tensor_over(memory, DType(value.dtype), arena_);
    slot.over_arena_data = memory.data, slot.is_inference_tensor = inference_mode_;
  }
  return host::share(slot.over_arena.get());
}

}  // namespace dvm
