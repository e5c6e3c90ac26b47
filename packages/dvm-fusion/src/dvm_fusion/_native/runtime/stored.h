// Reads a description from the bytes that _stored.py writes, for a host without Python.
#pragma once

#include <cstring>
#include <string_view>

#include "runtime/context.h"

namespace dvm {

class StoredReader {
 public:
  // `results` makes a plan's result from the objects of its outputs.
  using MakeResults = host::Object (*)(std::vector<host::Object>);
  StoredReader(std::string_view bytes, MakeResults results) : rest_(bytes), results_(results) {}

  bool is_at_end() const { return rest_.empty(); }

  template <class T = int64_t>
  T word() {
    T value;
    return std::memcpy(&value, take(sizeof value).data(), sizeof value), value;
  }

  std::string text() { return std::string(take(word())); }

  template <class Read>
  auto list(Read read) {
    std::vector<decltype(read())> items;
    for (int64_t left = word(); left > 0; --left) items.push_back(read());
    return items;
  }

  std::vector<int64_t> words() {
    return list([&] { return word(); });
  }

  // Each description numbers its kernels afresh.
  Description description() { return kernels_.clear(), item(); }

 private:
  Description item() {
    switch (word<char>()) {
      case 'i':
        return {word()};
      case 'f':
        return {word<double>()};
      case 's':
        return {text()};
      case 't':
        return {list([&] { return item(); })};
      case 'd':
        return {list([&] { return std::pair<std::string, Description>{text(), item()}; })};
      case 'k':
        return {std::any(kernel())};
      case 'r':
        return {std::any(result(words()))};
      case 'c':
        return {std::any(Callback([](Context&) -> host::Object {
          throw Error{Error::kValueError, "these sizes would need Python, because they overflow or divide by zero"};
        }))};
      default:
        return {};
    }
  }

  std::string_view take(uint64_t count) {
    require_of_plan(count <= rest_.size(), "it is cut short");
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  // Layers repeat, so a kernel is stored once, and after that as its number.
  std::shared_ptr<Kernel> kernel() {
    const uint64_t number = word();
    if (number < kernels_.size()) return kernels_[number];
    const std::string name = text(), set = text();
    const std::vector<int64_t> code = words();
    return kernels_.emplace_back(new Kernel{decode(instruction_set_named(set), code.data(), code.size()), name});
  }

  Callback result(std::vector<int64_t> values) const {
    return [values, results = results_](Context& context) {
      std::vector<host::Object> objects;
      for (const int64_t value : values) objects.push_back(context.object(value));
      return results(std::move(objects));
    };
  }

  std::string_view rest_;
  const MakeResults results_;
  std::vector<std::shared_ptr<Kernel>> kernels_;
};

}  // namespace dvm
