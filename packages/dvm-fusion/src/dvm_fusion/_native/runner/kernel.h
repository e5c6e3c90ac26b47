// A loop kernel in the VM, and one launch of it.
#pragma once

#include <optional>

#include "bridge/torch.h"
#include "vm/driver.h"

namespace dvm {

// The last tiling of one place that launches a kernel, and the sizes and strides it was made for.
// Guarded by the GIL, which a launch gives up: hence the shared pointer.
struct TilingCache {
  std::vector<int64_t> key;
  std::shared_ptr<const Tiling> tiling;
};

struct Library;

struct Kernel {
  Program program;
  Owned name;
  TilingCache cache{};                       // for launches from Python
  std::shared_ptr<const Library> library{};  // if set, a plan launches this instead
  int64_t profiler_switches = 0;             // how many of them this kernel's library has been told of

  bool is_diverted = false;  // a plan leaves its launches to Python
};

// Compiled code for a kernel. See vm/library.h.
struct Library {
  std::shared_ptr<Kernel> kernel;  // the instructions that the code refers to
  Wrapper wrapper;
  void (*set_prof_enabled)(uint8_t);
  std::string key;
  TilingData tiling;
};

// A launch's arguments. A plan fills the same one again and again, which allocates nothing.
struct Arguments {
  std::vector<int64_t> sizes;   // for the VM
  std::vector<Scalar> scalars;  // for the VM
  std::vector<Symbol> symbols;  // for a library, which works out the other two
  std::vector<void*> data;
  std::vector<Layout> layouts;
  std::vector<Owned> copies;
  Owned profiled;                            // the tensors as a tuple, while the profiler runs
  std::optional<Ready>* deferred = nullptr;  // if set, the launch is only left there

  void add(const Operand& operand) { data.push_back(operand.data), layouts.push_back(operand.layout); }
  void clear() {
    sizes.clear(), scalars.clear(), symbols.clear(), data.clear(), layouts.clear(), copies.clear(), profiled.reset();
    deferred = nullptr;
  }
};

Symbol to_symbol(PyObject* number);

inline Scalar to_scalar(const Symbol& number, Type type) {
  Scalar scalar{number.real};
  if (type != Type::kDouble) scalar.integer = number.integer;
  return scalar;
}

// A `tile` of 0 leaves that choice to the tiler.
std::shared_ptr<const Tiling> tiling_for(const Program& program, TilingCache& cache, const int64_t* sizes,
                                         const Layout* layouts, int64_t tile);

// Both an IndexError and a RuntimeError, because eager's operators differ in which they raise.
PyObject* index_error();

void raise_any(const Kernel& kernel, const Failure& failure);

void launch(const Kernel& kernel, TilingCache& cache, const Arguments& arguments);
void launch(const Library& library, TilingCache& cache, const Arguments& arguments);
std::vector<Failure> launch(const std::vector<Ready>& stack);

}  // namespace dvm
