#include "jit/recipes.h"

#include <map>
#include <string>

#include "jit/traced.h"
// After the overloads that it must see.
#include "simd/ops.h"

namespace dvm {
namespace {

using jit::Loop;
using jit::Recipe;
using Recipes = std::map<std::pair<std::string, Type>, Recipe>;  // by name, and the last operand's type

template <class Op, class T, size_t... K>
int follow(Loop& loop, const int* operands) {
  traced_loop = &loop;
  return Op::apply(Traced<T>::at(operands[K])...).node;
}

// A mask is all ones or all zeros, so its sign need not be looked at.
int where(Loop& loop, const int* operands) {
  traced_loop = &loop;
  return record(Primitive::kSelect, operands[0], operands[1], operands[2]);
}

template <class T, class... Ops>
void unary(Recipes& recipes, Type type) {
  ((recipes[{Ops::kName, type}] = follow<Ops, T, 0>), ...);
}

template <class T, class... Ops>
void binary(Recipes& recipes, Type type) {
  ((recipes[{Ops::kName, type}] = follow<Ops, T, 0, 1>), ...);
}

template <class T>
void numbers(Recipes& recipes, Type type) {
  unary<T, op::neg, op::abs, op::to_float32, op::to_int32>(recipes, type);
  binary<T, op::add, op::sub, op::mul, op::maximum, op::minimum, op::eq, op::ne, op::lt, op::le>(recipes, type);
}

Recipes all_recipes() {
  Recipes recipes;
  numbers<float>(recipes, Type::kFloat), numbers<int32_t>(recipes, Type::kInt);
  unary<float, op::sqrt, op::round, op::floor, op::ceil, op::trunc, op::as_bfloat16, op::as_float16, op::exp,
        op::exp_nonpositive, op::exp2, op::expm1, op::log, op::log2, op::log1p, op::tanh, op::sigmoid, op::erf>(
      recipes, Type::kFloat);
  binary<float, op::div, op::copysign>(recipes, Type::kFloat);
  recipes[{"fma", Type::kFloat}] = follow<op::fma, float, 0, 1, 2>;
  unary<int32_t, op::as_int16, op::as_int8, op::as_uint8>(recipes, Type::kInt);
  for (const Type type : {Type::kInt, Type::kBool}) {
    unary<int32_t, op::bit_not>(recipes, type);
    binary<int32_t, op::bit_and, op::bit_or, op::bit_xor>(recipes, type);
  }
  for (const Type type : {Type::kFloat, Type::kInt, Type::kBool})
    unary<int32_t, op::copy>(recipes, type), recipes[{"where", type}] = where;
  return recipes;
}

struct Reduction {
  const char* name;
  Primitive combine;
  float identity;
  bool loses_nan;
};

constexpr Reduction kReductions[] = {{"sum", Primitive::kAdd, 0, false},
                                     {"prod", Primitive::kMul, 1, false},
                                     {"max", Primitive::kLarger, -__builtin_inff(), true},
                                     {"min", Primitive::kSmaller, __builtin_inff(), true}};

const Reduction* reduction_of(const Opcode& opcode) {
  for (const Reduction& reduction : kReductions)
    if (opcode.result == Type::kFloat && !std::strcmp(opcode.name, reduction.name)) return &reduction;
  return nullptr;
}

}  // namespace

int jit::constant(Loop& loop, uint32_t bits) { return traced_loop = &loop, record_constant(bits); }

int jit::input(Loop& loop, int port, bool varies) {
  loop.ports[port].skips = true;
  loop.nodes.push_back({Primitive::kInput, {-1, -1, -1}, uint32_t(port), varies});
  return int(loop.nodes.size()) - 1;
}

int jit::mask_of_bytes(Loop& loop, int bytes) {
  traced_loop = &loop;
  return (Traced<int32_t>::at(bytes) > 0).node;
}

int jit::detached(Loop& loop, int value) {
  traced_loop = &loop;
  return loop.nodes[value].primitive == Primitive::kInput ? record(Primitive::kAnd, value, value) : value;
}

Recipe jit::recipe_for(const Opcode& opcode) {
  static const Recipes& recipes = *new Recipes(all_recipes());  // never freed: kernels may outlive static destructors
  if (opcode.kind != Kind::kCompute) return nullptr;
  const auto found = recipes.find({opcode.name, opcode.sources[opcode.source_count() - 1]});
  return found == recipes.end() ? nullptr : found->second;
}

void jit::store(Loop& loop, int port, int value) {
  traced_loop = &loop;
  Port& to = loop.ports[port];
  to.skips = to.streams = true;
  if (to.format == Format::kBFloat16) value = round_bfloat16(Traced<float>::at(value)).node;
  loop.nodes.push_back({Primitive::kStore, {value, -1, -1}, uint32_t(port), true});
}

bool jit::can_accumulate(const Opcode& reduction) { return reduction_of(reduction); }

void jit::accumulate(Loop& loop, const Opcode& opcode, int port, int value, int own_lanes) {
  traced_loop = &loop;
  const Reduction& reduction = *reduction_of(opcode);
  const int identity = Traced<float>(reduction.identity).node;
  loop.ports[port].skips = true, loop.ports[port].identity = identity;
  for (const Blocks blocks : {Blocks::kWhole, Blocks::kLast}) {
    const int term = blocks == Blocks::kWhole ? value : record(Primitive::kSelect, own_lanes, value, identity);
    const auto add = [&](Primitive combine, int what) {
      loop.nodes.push_back({Primitive::kAccumulate, {what, -1, -1}, uint32_t(port), true, combine, blocks});
    };
    add(reduction.combine, term);
    if (reduction.loses_nan) add(Primitive::kOr, record(Primitive::kUnequal, term, term));
  }
}

}  // namespace dvm
