// What the runtime needs from the program that embeds it. That program defines these functions: python/host.cpp does
// so with Python and torch. Unless it says otherwise, the runtime runs under one lock of the host's, such as the GIL.
#pragma once

#include <memory>

#include "runtime/numbers.h"
#include "vm/driver.h"

namespace dvm::host {

// A tensor, a number or anything else that the host passes into a plan. The runtime only counts references to it.
struct Opaque;
void release(Opaque* object);
struct Release {
  void operator()(Opaque* object) const { release(object); }
};
using Object = std::unique_ptr<Opaque, Release>;
Object share(Opaque* object);

// Checks a tensor and returns its memory. If its values had to be copied first, `copies` keeps them alive.
Operand view_tensor(Opaque* tensor, size_t position, DType dtype, bool written, std::vector<Object>& copies);
// Strides that address nothing may differ.
bool has_layout(Opaque* tensor, const Layout& layout);
void* data_of(Opaque* tensor);  // for writing

Object empty_tensor(const Layout& layout, DType dtype);
Object view_of(Opaque* base, const Layout& layout, int64_t offset);
// A tensor over memory that the host does not own. It keeps `owner` alive.
Object tensor_over(const Operand& memory, DType dtype, std::shared_ptr<void> owner);
// A tensor that was made in inference mode cannot be written outside it.
bool in_inference_mode();

enum class Attribute { kValue, kSize, kStride };
// The number that an object is, or a tensor's size or stride along a dimension.
Number read_number(Opaque* object, Attribute attribute, int dimension = 0);

// The threads that a launch may use.
Execution threads();
// Is called between steps, and throws if the user wants the plan to stop.
void check_signals();

// Gives the host's lock up for as long as it lives.
class Unlocked {
 public:
  explicit Unlocked(bool wanted = true);
  Unlocked(const Unlocked&) = delete;
  ~Unlocked() noexcept(false);

 private:
  void* state_;
};

bool profiler_is_running();

// A range in the host's profiler. `description` may be null, and so may each tensor.
class ProfilerRange {
 public:
  ProfilerRange(const std::string& name, const std::vector<Object>& tensors, const char* description = nullptr);
  ~ProfilerRange();

 private:
  Object range_;
};

}  // namespace dvm::host
