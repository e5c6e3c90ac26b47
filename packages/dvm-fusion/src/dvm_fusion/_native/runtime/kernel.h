// A loop kernel in the VM, and one launch of it.
#pragma once

#include <unistd.h>

#include <exception>

#include "runtime/host.h"

namespace dvm {

// The last tiling of one place that launches a kernel, and the sizes and strides it was made for.
// It is guarded by the host's lock, which a launch gives up; hence the shared pointer.
struct TilingCache {
  std::vector<int64_t> key;
  std::shared_ptr<const Tiling> tiling;
};

struct Library;

struct Kernel {
  Program program;
  std::string name;
  TilingCache cache{};                       // for launches outside a plan
  std::shared_ptr<const Library> library{};  // if set, a plan launches this instead
  int64_t profiler_switches = 0;             // how many of them this kernel's library has been told of

  bool is_diverted = false;  // a plan leaves its launches to the host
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
  std::vector<host::Object> copies;
  std::optional<std::vector<host::Object>> profiled;  // the tensors, while the profiler runs
  std::optional<Ready>* deferred = nullptr;           // if set, the launch is only left there

  void add(const Operand& operand) { data.push_back(operand.data), layouts.push_back(operand.layout); }
  void clear() {
    sizes.clear(), scalars.clear(), symbols.clear(), data.clear(), layouts.clear(), copies.clear(), profiled.reset();
    deferred = nullptr;
  }
};

// Returns the exception that is being handled. At exit, Python ends a daemon thread by unwinding it without the GIL,
// with no such exception. Nothing may be freed then, so the thread stops here.
inline std::exception_ptr caught() {
  while (!std::current_exception()) pause();
  return std::current_exception();
}

// Runs `body`, and names the step in an error that has no name yet.
template <class Body>
void in_the_name_of(const std::string& step, Body body) {
  try {
    body();
  } catch (Error& error) {
    if (error.step.empty()) error.step = step;
    throw;
  } catch (const std::bad_alloc&) {
    throw Error{Error::kMemoryError, "the system has no memory left for a kernel to work in", step};
  }
}

// A `tile` of 0 leaves that choice to the tiler.
std::shared_ptr<const Tiling> tiling_for(const Program& program, TilingCache& cache, const int64_t* sizes,
                                         const Layout* layouts, int64_t tile);

void raise_any(const Kernel& kernel, const Failure& failure);

void launch(const Kernel& kernel, TilingCache& cache, const Arguments& arguments);
void launch(const Library& library, TilingCache& cache, const Arguments& arguments);
std::vector<Failure> launch(const std::vector<Ready>& launches);

}  // namespace dvm
