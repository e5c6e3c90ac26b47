// A vector type that records what is done to it. Run on it, the functions of math/ spell themselves out in the
// JIT's primitives, which is why the JIT's code gives the same bits as the C++ compiler's.
#pragma once

#include "jit/loop.h"
#include "simd/formats.h"

namespace dvm {
namespace {

using jit::Primitive;

thread_local jit::Loop* traced_loop;

int record_constant(uint32_t bits) {
  std::vector<jit::Node>& nodes = traced_loop->nodes;
  for (size_t n = 0; n < nodes.size(); ++n)
    if (nodes[n].primitive == Primitive::kConstant && nodes[n].immediate == bits) return int(n);
  nodes.push_back({Primitive::kConstant, {-1, -1, -1}, bits});
  return int(nodes.size()) - 1;
}

// What `splat` and the NaN check of a maximum leave behind. -1 if there is nothing to simplify.
int simplified(Primitive primitive, int a, int b) {
  const std::vector<jit::Node>& nodes = traced_loop->nodes;
  if (b == 0 && (primitive == Primitive::kOr || primitive == Primitive::kIntSub)) return a;
  if (b < 0 || nodes[a].primitive != Primitive::kConstant || nodes[b].primitive != Primitive::kConstant) return -1;
  const uint32_t x = nodes[a].immediate, y = nodes[b].immediate;
  if (primitive == Primitive::kSub && b == 0) return a;
  if (primitive == Primitive::kXor) return record_constant(x ^ y);
  if (primitive == Primitive::kIntSub) return record_constant(x - y);
  if (primitive == Primitive::kUnequal) return record_constant(-uint32_t(load<float>(&x) != load<float>(&y)));
  return -1;
}

int record(Primitive primitive, int a, int b = -1, int c = -1, uint32_t immediate = 0) {
  if (const int known = simplified(primitive, a, b); known >= 0) return known;
  std::vector<jit::Node>& nodes = traced_loop->nodes;
  jit::Node node{primitive, {a, b, c}, immediate};
  for (const int arg : node.args) node.varies |= arg >= 0 && nodes[arg].varies;
  nodes.push_back(node);
  return int(nodes.size()) - 1;
}

template <class T>
struct Traced {
  using Mask = Traced<int32_t>;
  static constexpr bool kFloat = std::is_same_v<T, float>;

  int node = 0;

  Traced() = default;
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Traced(Number number) {
    const T lane = T(number);
    node = record_constant(load<uint32_t>(&lane));
  }
  template <class Other>
  explicit Traced(Traced<Other> bits) : node(bits.node) {}
  T operator[](int) const;  // tells `Lane` the type

  static Traced at(int node) {
    Traced value;
    return value.node = node, value;
  }

  static Traced of(Primitive real, Primitive whole, Traced a, Traced b) {
    return at(record(kFloat ? real : whole, a.node, b.node));
  }

  friend Traced operator+(Traced a, Traced b) { return of(Primitive::kAdd, Primitive::kIntAdd, a, b); }
  friend Traced operator-(Traced a, Traced b) { return of(Primitive::kSub, Primitive::kIntSub, a, b); }
  friend Traced operator*(Traced a, Traced b) { return of(Primitive::kMul, Primitive::kIntMul, a, b); }
  friend Traced operator/(Traced a, Traced b) { return at(record(Primitive::kDiv, a.node, b.node)); }
  friend Traced operator&(Traced a, Traced b) { return at(record(Primitive::kAnd, a.node, b.node)); }
  friend Traced operator|(Traced a, Traced b) { return at(record(Primitive::kOr, a.node, b.node)); }
  friend Traced operator^(Traced a, Traced b) { return at(record(Primitive::kXor, a.node, b.node)); }
  friend Traced operator~(Traced a) { return a ^ -1; }
  friend Traced operator-(Traced a) { return kFloat ? a ^ -0.0 : 0 - a; }
  friend Traced operator<<(Traced a, int by) { return at(record(Primitive::kShiftLeft, a.node, -1, -1, by)); }
  friend Traced operator>>(Traced a, int by) {
    return at(record(std::is_signed_v<T> ? Primitive::kShiftRightSigned : Primitive::kShiftRight, a.node, -1, -1, by));
  }

  friend Mask operator==(Traced a, Traced b) { return Mask(of(Primitive::kEqual, Primitive::kIntEqual, a, b)); }
  friend Mask operator!=(Traced a, Traced b) {
    return kFloat ? Mask::at(record(Primitive::kUnequal, a.node, b.node)) : ~(a == b);
  }
  friend Mask operator<(Traced a, Traced b) {
    return Mask::at(kFloat ? record(Primitive::kLess, a.node, b.node) : record(Primitive::kIntGreater, b.node, a.node));
  }
  friend Mask operator>(Traced a, Traced b) { return b < a; }
  friend Mask operator<=(Traced a, Traced b) {
    return kFloat ? Mask::at(record(Primitive::kAtMost, a.node, b.node)) : ~(b < a);
  }

  friend Traced blend(Mask mask, Traced a, Traced b) {
    return at(record(Primitive::kSelect, mask.node, a.node, b.node));
  }
  friend Traced fused(Traced a, Traced b, Traced c) { return at(record(Primitive::kFma, a.node, b.node, c.node)); }
  friend Traced root(Traced a) { return at(record(Primitive::kSqrt, a.node)); }
  friend Traced larger(Traced a, Traced b) {
    return kFloat ? at(record(Primitive::kLarger, a.node, b.node)) : blend(b > a, b, a);
  }
  friend Traced smaller(Traced a, Traced b) {
    return kFloat ? at(record(Primitive::kSmaller, a.node, b.node)) : blend(b < a, b, a);
  }
};

// It passes for a vector of one lane.
template <>
struct VectorOf<float, 1> {
  using type = Traced<float>;
};
template <>
struct VectorOf<int32_t, 1> {
  using type = Traced<int32_t>;
};
template <>
struct VectorOf<uint32_t, 1> {
  using type = Traced<uint32_t>;
};

// Every processor that the JIT supports has FMA.
template <class B, class C>
Traced<float> mad(Traced<float> a, B b, C c) {
  return fused(a, b, c);
}

template <class T, class From>
Traced<T> convert(Traced<From> v) {
  if constexpr (std::is_same_v<T, From>) {
    return v;
  } else {
    return Traced<T>::at(record(std::is_same_v<T, float> ? Primitive::kToFloat : Primitive::kToInt, v.node));
  }
}

Traced<uint32_t> round_bfloat16(Traced<float> v) {
  return traced_loop->has_mask_registers ? Traced<uint32_t>::at(record(Primitive::kRoundBFloat16, v.node))
                                         : format::bfloat16::rounded_bits<Traced<uint32_t>>(v);
}

namespace format {

template <>
DVM_INLINE Traced<float> narrow<bfloat16>(Traced<float> v) {
  return Traced<float>(round_bfloat16(v) & 0xffff0000);
}

template <>
DVM_INLINE Traced<float> narrow<float16>(Traced<float> v) {
  return Traced<float>::at(record(Primitive::kAsFloat16, v.node));
}

}  // namespace format
}  // namespace
}  // namespace dvm
