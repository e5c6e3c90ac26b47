#include "launch.h"

#include <sys/mman.h>

#include <algorithm>
#include <optional>

namespace dvm {
namespace {

constexpr uintptr_t kHugePage = 2 << 20;

void expect_tuple(PyObject* object, size_t count, const char* what) {
  if (!PyTuple_Check(object) || size_t(PyTuple_Size(object)) != count)
    throw Error{Error::kTypeError, "expected a tuple of " + std::to_string(count) + " " + what};
}

void expect_arguments(const Kernel& kernel, Py_ssize_t count, size_t leading, const char* what) {
  const size_t tensors = kernel.program.tensors.size();
  if (size_t(count) != leading + tensors)
    throw Error{Error::kTypeError, std::string("expected ") + what + " and " + std::to_string(tensors) + " tensors"};
}

int64_t integer_at(PyObject* tuple, size_t i) { return checked(PyLong_AsLongLong(PyTuple_GetItem(tuple, i))); }

// Everything that a plan follows from: the tile, the sizes, and each tensor's rank, shape and strides.
class PlanKey {
 public:
  explicit PlanKey(Kernel& kernel) : kernel_(kernel) {
    words_.reserve(kernel.plan_key.size());
    words_.resize(1 + kernel.program.size_count);
  }

  void set_tile(int64_t tile) { words_[0] = tile; }
  int64_t* sizes() { return words_.data() + 1; }

  void set_sizes(PyObject* tuple) {
    expect_tuple(tuple, kernel_.program.size_count, "sizes");
    for (int i = 0; i < kernel_.program.size_count; ++i) sizes()[i] = integer_at(tuple, i);
  }

  void add(const Layout& layout) {
    words_.push_back(layout.rank);
    words_.insert(words_.end(), layout.sizes, layout.sizes + layout.rank);
    words_.insert(words_.end(), layout.strides, layout.strides + layout.rank);
  }

  std::shared_ptr<const Plan> plan() {
    if (kernel_.plan && words_ == kernel_.plan_key) return kernel_.plan;
    std::vector<Layout> layouts(kernel_.program.tensors.size());
    const int64_t* next = sizes() + kernel_.program.size_count;
    for (Layout& layout : layouts) {
      layout = {int(next[0]), next + 1, next + 1 + next[0]};
      next += 1 + 2 * layout.rank;
    }
    kernel_.plan = std::make_shared<const Plan>(make_plan(kernel_.program, sizes(), layouts.data(), words_[0]));
    kernel_.plan_key.swap(words_);
    ++kernel_.plans_made;
    return kernel_.plan;
  }

 private:
  Kernel& kernel_;
  std::vector<int64_t> words_;
};

[[noreturn]] void raise(const Kernel& kernel, const Failure& failure) {
  if (failure.fault == Fault::kOutOfMemory) throw std::bad_alloc();
  if (failure.fault == Fault::kDivisionByZero) {
    PyErr_Format(PyExc_RuntimeError, "ZeroDivisionError in %U", kernel.name.get());  // as eager words it
  } else {
    PyErr_Format(PyExc_IndexError, "%U: index %lld is out of range for a dimension of size %lld", kernel.name.get(),
                 static_cast<long long>(failure.index), static_cast<long long>(failure.size));
  }
  throw PythonError{};
}

struct Call : Stream {
  Kernel& kernel;
  PyObject* const* objects;
  PlanKey key{kernel};
  std::vector<void*> data = std::vector<void*>(kernel.program.tensors.size());
  std::vector<Owned> copies{};
  Execution execution{torch_threads(), torch_thread_count};
  std::optional<ProfilerRange> range{};

  Call(Kernel& called, PyObject* const* tensors) : Stream{}, kernel(called), objects(tensors) {
    for (size_t t = 0; t < data.size(); ++t) {
      TensorView view = view_tensor(objects[t], t, kernel.program.tensors[t]);
      data[t] = view.data;
      key.add(view.layout);
      if (view.copy) copies.push_back(std::move(view.copy));
    }
  }

  void run(void* const* tensors, const Scalar* scalars) {
    const std::shared_ptr<const Plan> plan = key.plan();
    ++kernel.launches;
    PyThreadState* thread = PyEval_SaveThread();
    for (size_t t = 0; t < data.size(); ++t)
      if (const TensorInfo& info = kernel.program.tensors[t]; info.written)
        ask_for_huge_pages(tensors[t], plan->spans[t] * dtype_bytes(info.dtype));
    const Failure failure = execute(kernel.program, *plan, tensors, scalars, execution);
    PyEval_RestoreThread(thread);
    if (failure.fault != Fault::kNone) raise(kernel, failure);
  }

  // No exception may pass through a library's C interface.
  template <class Body>
  static int for_library(Stream* stream, Body body) {
    Call& call = *static_cast<Call*>(stream);
    return !translating_errors(call.kernel.name.get(), [&] { return body(call), Py_None; });
  }

  void offer_stream() {
    launch = [](Stream* stream, const int64_t* sizes, const Scalar* scalars, void* const* tensors,
                const CompiledSweep* sweeps) {
      return for_library(stream, [&](Call& call) {
        std::copy_n(sizes, call.kernel.program.size_count, call.key.sizes());
        call.execution.sweeps = sweeps;
        call.run(tensors, scalars);
      });
    };
    range_push = [](Stream* stream, const char* name, const char* tensors) {
      return for_library(stream, [&](Call& call) {
        call.range.emplace(own(PyUnicode_FromString(name)).get(), call.objects, call.data.size(), tensors);
      });
    };
    range_pop = [](Stream* stream) { return for_library(stream, [](Call& call) { call.range.reset(); }); };
  }
};

}  // namespace

void ask_for_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < 4 * kHugePage) return;
  const auto start = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t first = (start + kHugePage - 1) & ~(kHugePage - 1), end = (start + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

PyObject* launch(Kernel& kernel, PyObject* const* args, Py_ssize_t count) {
  const Program& program = kernel.program;
  expect_arguments(kernel, count, 2, "sizes, scalars");
  expect_tuple(args[1], program.scalars.size(), "scalars");
  std::vector<Scalar> scalars(program.scalars.size());
  for (size_t i = 0; i < scalars.size(); ++i) {
    if (program.scalars[i] == Type::kDouble) {
      scalars[i].real = checked(PyFloat_AsDouble(PyTuple_GetItem(args[1], i)));
    } else {
      scalars[i].integer = integer_at(args[1], i);
    }
  }
  Call call(kernel, args + 2);
  call.key.set_sizes(args[0]);
  if (profiler_is_running()) call.range.emplace(kernel.name.get(), call.objects, call.data.size(), nullptr);
  call.run(call.data.data(), scalars.data());
  Py_RETURN_NONE;
}

PyObject* launch_through(Kernel& kernel, PyObject* const* args, Py_ssize_t count) {
  expect_arguments(kernel, count, 3, "a library, a tiling, symbols");
  expect_tuple(args[0], 2, "facts about the library");
  expect_tuple(args[1], 3, "tiling numbers");
  const auto wrapper = reinterpret_cast<Wrapper>(integer_at(args[0], 0));
  const char* kernel_key = PyBytes_AsString(PyTuple_GetItem(args[0], 1));
  if (!kernel_key) throw PythonError{};
  std::vector<Symbol> symbols(checked(PyTuple_Size(args[2])));
  for (size_t i = 0; i < symbols.size(); ++i) {
    PyObject* item = PyTuple_GetItem(args[2], i);
    symbols[i] = {PyFloat_Check(item) ? 0 : integer_at(args[2], i), checked(PyFloat_AsDouble(item))};
  }
  const TilingData tiling{integer_at(args[1], 0), integer_at(args[1], 1), integer_at(args[1], 2), symbols.data()};

  Call call(kernel, args + 3);
  call.key.set_tile(tiling.tile);
  if (tiling.threads == 1) call.execution.parallel_for = nullptr;
  call.execution.always_parallel = tiling.threads == 2;
  call.offer_stream();
  std::vector<void*> inputs_then_outputs;
  inputs_then_outputs.reserve(call.data.size());
  size_t inputs = 0;
  for (const bool written : {false, true}) {
    inputs = inputs_then_outputs.size();
    for (size_t t = 0; t < call.data.size(); ++t)
      if (kernel.program.tensors[t].written == written) inputs_then_outputs.push_back(call.data[t]);
  }
  void* const* pointers = inputs_then_outputs.data();
  if (!wrapper(pointers, pointers + inputs, nullptr, &tiling, &call, kernel_key)) Py_RETURN_NONE;
  if (PyErr_Occurred()) throw PythonError{};
  throw Error{Error::kValueError, "its library refused the launch: it was released, or is another kernel's"};
}

PyObject* plan(Kernel& kernel, PyObject* const* args, Py_ssize_t count) {
  expect_arguments(kernel, count, 2, "sizes, scalars");
  PlanKey key(kernel);
  key.set_sizes(args[0]);
  for (Py_ssize_t t = 2; t < count; ++t) {
    const Owned shape = own(PyObject_GetAttrString(args[t], "shape"));
    const Owned strides = own(PyObject_CallMethod(args[t], "stride", nullptr));
    const size_t rank = checked(PyTuple_Size(shape.get()));
    expect_tuple(strides.get(), rank, "strides");
    std::vector<int64_t> numbers(2 * rank);
    for (size_t d = 0; d < rank; ++d) numbers[d] = integer_at(shape.get(), d), numbers[rank + d] = integer_at(strides.get(), d);
    key.add({int(rank), numbers.data(), numbers.data() + rank});
  }
  const std::shared_ptr<const Plan> made = key.plan();
  return Py_BuildValue("{s:O,s:L,s:L}", "across", made->across ? Py_True : Py_False, "bands",
                       static_cast<long long>(made->bands), "chunks", static_cast<long long>(made->chunks));
}

}  // namespace dvm
