// What the native core throws. The Python binding turns each into an exception of the matching class.
#pragma once

#include <string>

namespace dvm {

struct Error {
  enum Class { kValueError, kTypeError, kIndexError, kZeroDivisionError, kMemoryError } type;
  std::string message;
  std::string step{};  // the name of the kernel or step that failed, once that is known
};

// Thrown out of a launch that the user has stopped.
struct Interrupted {};

}  // namespace dvm
