#include "runtime/kernel.h"

#include <algorithm>
#include <optional>

namespace dvm {
namespace {

// A shorter launch keeps the host's lock: giving it up costs time, and getting it back may cost much more.
constexpr double kWorkUnlocked = 1 << 15;

// Calls `visit` with each run of numbers that a tiling follows from, until it returns false.
template <class Visit>
bool visit_key(const Program& program, const int64_t* sizes, const Layout* layouts, int64_t tile, Visit visit) {
  if (!visit(&tile, 1) || !visit(sizes, program.size_count)) return false;
  return std::all_of(layouts, layouts + program.tensors.size(), [&](const Layout& layout) {
    const int64_t rank = layout.rank;
    return visit(&rank, 1) && visit(layout.sizes, rank) && visit(layout.strides, rank);
  });
}

void run(const Kernel& kernel, const std::shared_ptr<const Tiling>& tiling, void* const* tensors, const Scalar* scalars,
         const Execution& execution, std::optional<Ready>* deferred) {
  if (const Program& program = kernel.program; deferred) {
    *deferred = {&program, tiling, std::vector(tensors, tensors + program.tensors.size()),
                 std::vector(scalars, scalars + program.scalars.size()), execution};
    return;
  }
  Failure failure;
  {
    const host::Unlocked unlocked(tiling->work >= kWorkUnlocked);
    failure = execute(kernel.program, *tiling, tensors, scalars, execution);
  }
  raise_any(kernel, failure);
}

// What a library launches on.
struct HostStream : Stream {
  const Library& library;
  TilingCache& cache;
  const Arguments& arguments;
  std::optional<host::ProfilerRange> range{};
  std::exception_ptr error{};

  // No exception may pass through a library's C interface.
  template <class Body>
  static int guarded(Stream* stream, Body body) {
    HostStream& self = *static_cast<HostStream*>(stream);
    try {
      return body(self), 0;
    } catch (...) {
      return self.error = caught(), 1;
    }
  }

  static int launch_sweeps(Stream* stream, const int64_t* sizes, const Scalar* scalars, void* const* tensors,
                           const CompiledSweep* sweeps) {
    return guarded(stream, [&](HostStream& self) {
      const Kernel& kernel = *self.library.kernel;
      const TilingData& choice = self.library.tiling;
      Execution execution = host::threads();
      if (choice.threads == 1) execution.parallel = nullptr;
      execution.always_parallel = choice.threads == 2;
      execution.sweeps = sweeps;
      run(kernel, tiling_for(kernel.program, self.cache, sizes, self.arguments.layouts.data(), choice.tile), tensors,
          scalars, execution, self.arguments.deferred);
    });
  }

  static int push(Stream* stream, const char* name, const char* description) {
    return guarded(stream, [&](HostStream& self) {
      if (self.arguments.profiled) self.range.emplace(name, *self.arguments.profiled, description);
    });
  }

  static int pop(Stream* stream) {
    return guarded(stream, [](HostStream& self) { self.range.reset(); });
  }
};

// Kernels can share a library, so each one tells it of every change that any launch has seen.
void tell_of_profiler(const Library& library, bool running) {
  static int64_t switches = 0;
  switches += running != bool(switches % 2);
  if (library.kernel->profiler_switches == switches) return;
  library.kernel->profiler_switches = switches;
  library.set_prof_enabled(running);
}

}  // namespace

void raise_any(const Kernel& kernel, const Failure& failure) {
  if (failure.fault == Fault::kOutOfMemory) in_the_name_of(kernel.name, [] { throw std::bad_alloc(); });
  if (failure.fault == Fault::kDivisionByZero) throw Error{Error::kZeroDivisionError, "", kernel.name};
  if (failure.fault == Fault::kIndexOutOfRange)
    throw Error{Error::kIndexError,
                "index " + std::to_string(failure.index) + " is out of range for a dimension of size " +
                    std::to_string(failure.size),
                kernel.name};
}

std::shared_ptr<const Tiling> tiling_for(const Program& program, TilingCache& cache, const int64_t* sizes,
                                         const Layout* layouts, int64_t tile) {
  const int64_t* next = cache.key.data();
  // A rank comes before its sizes, so a key that is the same so far is long enough.
  const auto matches = [&](const int64_t* numbers, int64_t count) {
    for (int64_t i = 0; i < count; ++i)
      if (numbers[i] != *next++) return false;
    return true;
  };
  if (cache.tiling && visit_key(program, sizes, layouts, tile, matches)) return cache.tiling;
  cache.tiling = nullptr;
  cache.key.clear();
  visit_key(program, sizes, layouts, tile, [&](const int64_t* numbers, int64_t count) {
    return cache.key.insert(cache.key.end(), numbers, numbers + count), true;
  });
  return cache.tiling = std::make_shared<const Tiling>(make_tiling(program, sizes, layouts, tile));
}

void launch(const Kernel& kernel, TilingCache& cache, const Arguments& arguments) {
  std::optional<host::ProfilerRange> range;
  if (arguments.profiled) range.emplace(kernel.name, *arguments.profiled);
  run(kernel, tiling_for(kernel.program, cache, arguments.sizes.data(), arguments.layouts.data(), 0),
      arguments.data.data(), arguments.scalars.data(), host::threads(), arguments.deferred);
}

std::vector<Failure> launch(const std::vector<Ready>& launches) {
  const Execution execution = host::threads();
  const host::Unlocked unlocked(work_of(launches) >= kWorkUnlocked);
  return execute(launches, execution);
}

void launch(const Library& library, TilingCache& cache, const Arguments& arguments) {
  if (!arguments.deferred) tell_of_profiler(library, bool(arguments.profiled));
  const std::vector<TensorInfo>& tensors = library.kernel->program.tensors;
  std::vector<void*> pointers(tensors.size());
  const size_t inputs = std::count_if(tensors.begin(), tensors.end(), [](const TensorInfo& t) { return !t.written; });
  for (size_t t = 0, input = 0, output = inputs; t < tensors.size(); ++t)
    pointers[tensors[t].written ? output++ : input++] = arguments.data[t];
  TilingData tiling = library.tiling;
  tiling.symbols = arguments.symbols.data();
  HostStream stream{{HostStream::launch_sweeps, HostStream::push, HostStream::pop}, library, cache, arguments};
  if (!library.wrapper(pointers.data(), pointers.data() + inputs, nullptr, &tiling, &stream, library.key.c_str()))
    return;
  if (stream.error) std::rethrow_exception(stream.error);
  throw Error{Error::kValueError, "its library refused the launch: it was released, or is another kernel's"};
}

}  // namespace dvm
