// A plan's sizes, strides and scalars, and the arithmetic by which they follow from its symbols.
#pragma once

#include <optional>

#include "vm/description.h"
#include "vm/library.h"

namespace dvm {

struct Number {
  enum Kind : int8_t { kUnknown, kBool, kInteger, kReal } kind = kUnknown;
  Symbol value{};  // the integer of a real is 0

  static Number integer(int64_t value) { return {kInteger, {value, double(value)}}; }
  static Number real(double value) { return {kReal, {0, value}}; }
  static Number from(const Description& constant);

  // 0.0 and -0.0 differ, and a NaN is itself.
  bool operator==(const Number& other) const;
};

inline Scalar to_scalar(const Symbol& number, Type type) {
  Scalar scalar{number.real};
  if (type != Type::kDouble) scalar.integer = number.integer;
  return scalar;
}

// An expression in a plan's numbers. _ir/evaluate.py defines what it means.
class Formula {
 public:
  // It is described as a constant, or as a list of an operator's name and its operands. The operator "number" reads the
  // plan's number at a position below `numbers`.
  Formula(const Description& description, int numbers);

  // Gives nothing for an operator that it does not know, and where Python would raise or need a wider integer.
  std::optional<Number> evaluate(const std::vector<Number>& numbers) const;

 private:
  using Operator = std::optional<Number> (*)(const Number& a, const Number& b);

  Number constant_;
  int position_ = -1;
  Operator operator_ = nullptr;  // it is folded over the operands; a single one is given to it twice
  std::vector<Formula> operands_;
};

}  // namespace dvm
