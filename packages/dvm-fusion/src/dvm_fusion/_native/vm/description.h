// A tree of plain data, in which a plan and the settings of its steps reach the core.
#pragma once

#include <algorithm>
#include <any>
#include <utility>
#include <variant>
#include <vector>

#include "vm/errors.h"

namespace dvm {

inline void require_of_plan(bool holds, const char* problem) {
  if (!holds) throw Error{Error::kValueError, std::string("invalid plan: ") + problem};
}

// Each accessor throws if the item is of another kind.
struct Description {
  using List = std::vector<Description>;
  using Record = std::vector<std::pair<std::string, Description>>;
  // An std::any holds a kernel or a callback.
  std::variant<std::monostate, int64_t, double, std::string, List, Record, std::any> item;

  bool is_none() const { return !item.index(); }
  const std::string& text() const { return expect(std::get_if<std::string>(&item), "expected a name"); }
  const List& list() const { return expect(std::get_if<List>(&item), "expected a list"); }
  bool flag() const { return integer(0, 2); }

  // It must lie from `first` up to, but not including, `end`.
  int64_t integer(int64_t first, int64_t end = INT32_MAX) const {
    const int64_t number = expect(std::get_if<int64_t>(&item), "expected an integer");
    return require_of_plan(number >= first && number < end, "a number is out of range"), number;
  }

  double real() const {
    const int64_t* whole = std::get_if<int64_t>(&item);
    return whole ? *whole : expect(std::get_if<double>(&item), "expected a number");
  }

  template <class T>
  const T& object() const {
    return expect(std::any_cast<T>(std::get_if<std::any>(&item)), "expected a kernel or a callback");
  }

  const Description& at(size_t position) const {
    return expect(position < list().size() ? &list()[position] : nullptr, "a list is too short");
  }

  const Description& operator[](const char* name) const {
    for (const auto& [key, value] : expect(std::get_if<Record>(&item), "expected a record"))
      if (key == name) return value;
    throw Error{Error::kValueError, std::string("invalid plan: a record has no field '") + name + "'"};
  }

  bool has(const char* name) const {
    const Record& record = expect(std::get_if<Record>(&item), "expected a record");
    return std::any_of(record.begin(), record.end(), [&](const auto& field) { return field.first == name; });
  }

  // The results of `convert` for each item of a list.
  template <class Convert>
  auto map(Convert convert) const {
    std::vector<decltype(convert(*this))> items;
    items.reserve(list().size());
    for (const Description& each : list()) items.push_back(convert(each));
    return items;
  }

 private:
  template <class T>
  static const T& expect(const T* found, const char* problem) {
    return require_of_plan(found, problem), *found;
  }
};

}  // namespace dvm
