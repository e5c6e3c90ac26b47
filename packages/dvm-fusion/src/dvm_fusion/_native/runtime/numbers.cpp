#include "runtime/numbers.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

namespace dvm {
namespace {

using Result = std::optional<Number>;
using In = const Number&;

bool are_integers(In a, In b) { return a.kind == Number::kInteger && b.kind == Number::kInteger; }
bool can_divide(In a, In b) { return are_integers(a, b) && b.value.integer && a.value.integer != INT64_MIN; }
Result whole(double rounded) { return std::abs(rounded) < 0x1p53 ? Result(Number::integer(rounded)) : std::nullopt; }

Result add(In a, In b) {
  if (!are_integers(a, b)) return Number::real(a.value.real + b.value.real);
  int64_t sum;
  return __builtin_add_overflow(a.value.integer, b.value.integer, &sum) ? Result() : Number::integer(sum);
}

Result multiply(In a, In b) {
  if (!are_integers(a, b)) return Number::real(a.value.real * b.value.real);
  int64_t product;
  return __builtin_mul_overflow(a.value.integer, b.value.integer, &product) ? Result() : Number::integer(product);
}

// The remainder has the divisor's sign, as in Python.
Result modulo(In a, In b) {
  if (!can_divide(a, b)) return {};
  const int64_t rest = a.value.integer % b.value.integer;
  return Number::integer(rest && (rest < 0) != (b.value.integer < 0) ? rest + b.value.integer : rest);
}

Result floor_divide(In a, In b) {
  if (!can_divide(a, b)) return {};
  const int64_t x = a.value.integer, y = b.value.integer;
  return Number::integer(x / y - (x % y && (x < 0) != (y < 0)));
}

// Python divides larger integers without rounding them to doubles first.
Result true_divide(In a, In b) {
  const bool is_exact = std::abs(a.value.real) < 0x1p53 && std::abs(b.value.real) < 0x1p53;
  return is_exact && b.value.real ? Number::real(a.value.real / b.value.real) : Result();
}

Result power(In a, In b) {
  if (!are_integers(a, b)) {
    const double result = std::pow(a.value.real, b.value.real);
    return std::isfinite(result) ? Number::real(result) : Result();
  }
  if (b.value.integer < 0 || b.value.integer > 63) return {};
  Result result = Number::integer(1);
  for (int64_t n = 0; result && n < b.value.integer; ++n) result = multiply(*result, a);
  return result;
}

const std::map<std::string, Result (*)(In, In)> kOperators = {
    {"add", add},
    {"mul", multiply},
    {"mod", modulo},
    {"floordiv", floor_divide},
    {"truediv", true_divide},
    {"pow", power},
    {"sym_max", [](In a, In b) { return are_integers(a, b) ? a.value.integer < b.value.integer ? b : a : Result(); }},
    {"sym_min", [](In a, In b) { return are_integers(a, b) ? a.value.integer < b.value.integer ? a : b : Result(); }},
    {"sym_float", [](In a, In) { return Result(Number::real(a.value.real)); }},
    {"trunc", [](In a, In) { return whole(std::trunc(a.value.real)); }},
    {"floor", [](In a, In) { return whole(std::floor(a.value.real)); }},
    {"ceil", [](In a, In) { return whole(std::ceil(a.value.real)); }},
};

}  // namespace

Number Number::from(const Description& constant) {
  const int64_t* whole = std::get_if<int64_t>(&constant.item);
  return whole ? integer(*whole) : real(constant.real());
}

bool Number::operator==(const Number& other) const {
  return kind == other.kind && !std::memcmp(&value, &other.value, sizeof value);
}

Formula::Formula(const Description& description, int numbers) {
  if (!std::holds_alternative<Description::List>(description.item)) {
    constant_ = Number::from(description);
  } else if (const std::string& name = description.at(0).text(); name == "number") {
    position_ = description.at(1).integer(0, numbers);
  } else if (const auto found = kOperators.find(name); found != kOperators.end()) {
    operator_ = found->second;
    do operands_.emplace_back(description.at(operands_.size() + 1), numbers);
    while (operands_.size() + 1 < description.list().size());
  }
}

std::optional<Number> Formula::evaluate(const std::vector<Number>& numbers) const {
  if (!operator_) {
    const Number& leaf = position_ < 0 ? constant_ : numbers[position_];
    return leaf.kind >= Number::kInteger ? leaf : Result();
  }
  Result result = operands_[0].evaluate(numbers);
  if (result && operands_.size() == 1) return operator_(*result, *result);
  for (size_t n = 1; result && n < operands_.size(); ++n) {
    const Result next = operands_[n].evaluate(numbers);
    result = next ? operator_(*result, *next) : next;
  }
  return result;
}

}  // namespace dvm
