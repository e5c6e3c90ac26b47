#include "runner/runner.h"

#include <unistd.h>

#include <algorithm>
#include <optional>

#include "contractions/fused.h"
#include "vm/team.h"

namespace dvm {
namespace {

constexpr size_t kRememberedShapes = 8;
constexpr int64_t kLaunchesForTeam = 4;  // parallel ones in a row

// At exit, Python ends a daemon thread by unwinding it without the GIL. Nothing may be freed then.
std::exception_ptr caught() {
  while (!std::current_exception()) pause();
  return std::current_exception();
}

// `value_at` gives a value's object.
template <class ValueAt>
std::vector<Owned> read_symbols(const Evaluate& step, ValueAt value_at) {
  std::vector<Owned> symbols;
  symbols.reserve(step.sources.size());
  for (const auto& [number, value, method, dimension] : step.sources) {
    Owned object = value_at(value);
    if (method.get() != Py_None)
      object = own(PyObject_CallMethodObjArgs(object.get(), method.get(), dimension.get(), nullptr));
    symbols.push_back(std::move(object));
  }
  return symbols;
}

bool holds_all(const Context& context, const Evaluate& step, const std::vector<Owned>& symbols, bool sizes_only) {
  for (size_t s = 0; s < symbols.size(); ++s)
    if (!context.holds(step.sources[s].number, symbols[s].get(), sizes_only)) return false;
  return true;
}

// One call: a visitor of the steps.
struct Call {
  Context& context;
  const bool profiled = profiler_is_running();
  size_t position = 0;
  bool is_in_team = false, needs_torch = false;
  // What a contraction's operands and its neighbours' code live in.
  std::vector<Owned> borrowed_copies{};
  std::vector<std::shared_ptr<const Library>> borrowed_libraries{};

  // Torch's operators would find no threads while a team has them, so such a step then has to wait.
  bool can_call_torch() { return needs_torch = true, !is_in_team; }

  // Up to the next step that needs torch.
  void run_stretch(const std::vector<Step>& steps) {
    for (needs_torch = false; !needs_torch && position < steps.size(); position += !(needs_torch && is_in_team)) {
      checked(PyErr_CheckSignals());  // as Python does between two of eager's ops
      std::visit(*this, steps[position]);
    }
  }

  // A stretch gets a team if it went parallel often enough in the last call.
  void run(const std::vector<Step>& steps) {
    for (position = 1; position < steps.size();) {
      bool& wants_team = context.steps[position].wants_team;
      const int64_t before = parallel_launches;
      if ((is_in_team = wants_team)) {
        std::exception_ptr error;
        Team::run(on_torch_threads(), [&] {
          try {
            run_stretch(steps);
          } catch (...) {
            error = caught();
          }
        });
        if (error) std::rethrow_exception(error);
      } else {
        run_stretch(steps);
      }
      wants_team = parallel_launches - before >= kLaunchesForTeam;
    }
  }

  Owned build(const Argument& argument) {
    if (argument.kind == Argument::kConstant) return share(argument.object.get());
    if (argument.kind == Argument::kValue) return context.object(argument.position);
    if (argument.kind == Argument::kNumber) return context.number_object(argument.position);
    Owned items = tuple_of(argument.items.size(), [&](size_t i) { return build(argument.items[i]); });
    return argument.object.get() == Py_None ? std::move(items) : call(argument.object.get(), items.get());
  }

  Owned tensors(const Positions& values) {
    return tuple_of(values.size(),
                    [&](size_t i) { return values[i] < 0 ? share(Py_None) : context.object(values[i]); });
  }

  void evaluate(const Evaluate& step, std::vector<Owned> symbols) {
    if (context.steps[position].is_evaluated && holds_all(context, step, symbols, false)) return;
    // The numbers of later steps may follow from these symbols too.
    for (size_t later = position; later < context.steps.size(); ++later) context.steps[later].is_evaluated = false;
    const size_t known = step.known.size();
    const Owned all = tuple_of(known + symbols.size(), [&](size_t s) {
      return s < known ? context.number_object(step.known[s]) : share(symbols[s - known].get());
    });
    const Owned numbers = call(step.function.get(), all.get());
    for (size_t s = 0; s < symbols.size(); ++s) context.set_number(step.sources[s].number, std::move(symbols[s]));
    for (size_t n = 0; n < step.results.size(); ++n)
      context.set_number(step.results[n], share(PyTuple_GetItem(numbers.get(), n)));
    context.steps[position].is_evaluated = true;
  }

  void operator()(const Evaluate& step) {
    evaluate(step, read_symbols(step, [&](int value) { return context.object(value); }));
  }

  void operator()(const Conform& step) {
    const Owned tensor = context.object(step.value);
    const Layout layout = context.layout(step.value);
    if (has_layout(tensor.get(), layout)) return;
    const Owned shape = tuple_of(layout.sizes, layout.rank), strides = tuple_of(layout.strides, layout.rank);
    context.set(step.value, call(step.copy.get(), tensor.get(), shape.get(), strides.get()));
  }

  void divert(const LaunchKernel& step) {
    const size_t count = step.operands.size();
    const Owned arguments = tuple_of(count + step.symbols.size(), [&](size_t i) {
      return i < count ? context.object(step.operands[i]) : context.number_object(step.symbols[i - count]);
    });
    own(PyObject_Call(step.diverted.get(), arguments.get(), nullptr));
  }

  void launch_natively(const LaunchKernel& step, Context::Tilings& tilings, std::optional<Ready>* deferred = nullptr) {
    const Kernel& kernel = *step.kernel;
    Arguments& arguments = context.arguments;
    for (const int operand : step.operands) {
      const size_t t = arguments.data.size();
      const TensorInfo& info = kernel.program.tensors[t];
      arguments.add(context.operand(operand, t, info.dtype, info.written));
    }
    arguments.deferred = deferred;
    if (profiled && !deferred) arguments.profiled = tensors(step.operands);
    if (const std::shared_ptr<const Library> library = kernel.library) {
      for (const int symbol : step.symbols) arguments.symbols.push_back(context.number(symbol));
      if (tilings.library_kernel.lock() != library->kernel)
        tilings.in_library = {}, tilings.library_kernel = library->kernel;
      launch(*library, tilings.in_library, arguments);
      if (deferred) borrowed_libraries.push_back(library);
    } else {
      for (const int size : step.sizes) arguments.sizes.push_back(context.number(size).integer);
      for (size_t s = 0; s < step.scalars.size(); ++s)
        arguments.scalars.push_back(to_scalar(context.number(step.scalars[s]), kernel.program.scalars[s]));
      launch(kernel, tilings.on_vm, arguments);
    }
    if (deferred) keep_copies();
    arguments.clear();
  }

  void keep_copies() {
    for (Owned& copy : context.arguments.copies) borrowed_copies.push_back(std::move(copy));
  }

  template <class Body>
  static void in_the_name_of(PyObject* name, Body body) {
    try {
      body();
    } catch (const Error&) {
      translating_errors(name, []() -> PyObject* { throw; });
      throw PythonError{};
    }
  }

  void launch_alone(const LaunchKernel& step, Context::Tilings& tilings) {
    if (step.kernel->is_diverted) return divert(step);
    in_the_name_of(step.kernel->name.get(), [&] { launch_natively(step, tilings); });
  }

  void operator()(const LaunchKernel& step) { launch_alone(step, context.steps[position].kernel); }

  Ready make_ready(const LaunchKernel& step, Context::Tilings& tilings) {
    std::optional<Ready> ready;
    in_the_name_of(step.kernel->name.get(), [&] { launch_natively(step, tilings, &ready); });
    return std::move(*ready);
  }

  void operator()(const LaunchStack& step) {
    std::vector<Context::Tilings>& tilings = context.steps[position].stack;
    tilings.resize(step.launches.size());
    std::vector<Ready> stack;
    std::vector<Kernel*> kernels;
    Positions operands;
    for (size_t k = 0; k < tilings.size(); ++k) {
      const LaunchKernel& each = step.launches[k];
      if (each.kernel->is_diverted) {
        divert(each);
        continue;
      }
      stack.push_back(make_ready(each, tilings[k])), kernels.push_back(each.kernel.get());
      if (profiled) operands.insert(operands.end(), each.operands.begin(), each.operands.end());
    }
    std::optional<ProfilerRange> range;
    if (profiled && !stack.empty()) range.emplace(kernels[0]->name.get(), tensors(operands).get());
    const std::vector<Failure> failures = launch(stack);
    borrowed_copies.clear(), borrowed_libraries.clear();
    for (size_t k = 0; k < stack.size(); ++k) raise_any(*kernels[k], failures[k]);
  }

  // A prologue, an epilogue or a mod. It is launched alone unless the contraction splits it, and while it is
  // diverted.
  struct Neighbour {
    Call& call;
    const std::optional<LaunchKernel>& step;
    Context::Tilings& tilings;
    std::optional<Fused> fused{};

    Fused* offer() {
      if (!step || step->kernel->is_diverted) return nullptr;
      return &fused.emplace(call.make_ready(*step, tilings));
    }

    Fused* offer_as_mod() {
      if (!step) return nullptr;
      static const int64_t points = kModPoints, unit = 1;
      for (const int rank : {1, 0, 0, 1, 1}) call.context.arguments.add({nullptr, {rank, &points, &unit}});
      fused.emplace(call.make_ready(*step, tilings)).split_by_threads();
      return &*fused;
    }

    bool is_split() const { return fused && fused->is_split(); }

    void launch_unless_split() const {
      if (step && !is_split()) call.launch_alone(*step, tilings);
    }

    // Its time is the contraction's, so the profiler only marks that it ran there.
    void finish() {
      if (!is_split()) return;
      std::optional<ProfilerRange> range;
      if (call.profiled) range.emplace(step->kernel->name.get(), call.tensors(step->operands).get());
      raise_any(*step->kernel, fused->finish());
    }
  };

  std::vector<Tensor> native_tensors(const Contract& step, bool written) {
    const Positions& values = written ? step.results : step.operands;
    std::vector<Tensor> found(values.size());
    for (size_t t = 0, at = written * step.operands.size(); t < values.size(); ++t, ++at)
      if (const auto dtype = DType(step.dtypes[at]); values[t] >= 0)
        found[t] = {context.operand(values[t], at, dtype, written), dtype, true};
    keep_copies();
    context.arguments.clear();
    return found;
  }

  void call_library(const Contract& step) {
    Positions operands{step.operands[2], step.operands[0], step.operands[1]};
    if (operands[0] < 0) operands.erase(operands.begin());
    const Owned out = own(Py_BuildValue("{s:O}", "out", context.object(step.results[0]).get()));
    own(PyObject_Call(step.library.get(), tensors(operands).get(), out.get()));
  }

  // False if it leaves the work to the library.
  bool contract(const Contract& step, Neighbour& prologue, Neighbour& epilogue) {
    const std::vector<Tensor> operands = native_tensors(step, false), results = native_tensors(step, true);
    Request request{*step.set->microkernels,
                    step.has_pairs,
                    on_torch_threads(),
                    step.settings,
                    operands,
                    results,
                    nullptr,
                    nullptr};
    if (step.library.get() != Py_None && is_short_matmul(request, step.shortest)) return false;
    request.prologue = prologue.offer(), request.epilogue = epilogue.offer();
    std::vector<Context::Tilings>& tilings = context.steps[position].stack;
    tilings.resize(2);
    Neighbour score_mod{*this, step.mods[0], tilings[0]}, mask_mod{*this, step.mods[1], tilings[1]};
    request.mods[0] = score_mod.offer_as_mod(), request.mods[1] = mask_mod.offer_as_mod();
    std::unique_ptr<Contraction> contraction;
    in_the_name_of(step.name.get(), [&] { contraction = step.prepare(request); });
    prologue.launch_unless_split();
    std::optional<ProfilerRange> range;
    if (profiled) range.emplace(step.name.get(), tensors(step.operands).get());
    {
      const WithoutGil released;
      contraction->run();
    }
    for (Neighbour* each : {&prologue, &score_mod, &mask_mod, &epilogue}) each->finish();
    return true;
  }

  void operator()(const Contract& step) {
    Context::StepState& state = context.steps[position];
    Neighbour prologue{*this, step.prologue, state.prologue}, epilogue{*this, step.epilogue, state.kernel};
    if (!step.set || !contract(step, prologue, epilogue)) {
      if (!can_call_torch()) return;
      prologue.launch_unless_split(), call_library(step);
    }
    epilogue.launch_unless_split();
    borrowed_copies.clear(), borrowed_libraries.clear();
  }

  void operator()(const CallPython& step) {
    if (!can_call_torch()) return;
    const Owned arguments = build(step.arguments), keywords = build(step.keywords);
    if (!PyTuple_Check(arguments.get()) || !(keywords.get() == Py_None || PyDict_Check(keywords.get())))
      throw Error{Error::kTypeError, "invalid plan: a call needs a tuple and a dictionary"};
    context.set(step.result, own(PyObject_Call(step.function.get(), arguments.get(),
                                               keywords.get() == Py_None ? nullptr : keywords.get())));
  }

  void operator()(const Free& step) {
    for (const int value : step.values) context.set(value, nullptr);
  }
};

}  // namespace

std::unique_ptr<Context> Runner::take_context(const std::vector<Owned>& symbols) {
  auto found = std::find_if(idle_.begin(), idle_.end(), [&](const auto& context) {
    return holds_all(*context, std::get<Evaluate>(plan_.steps[0]), symbols, true);
  });
  if (found == idle_.end() && idle_.size() < kRememberedShapes) return std::make_unique<Context>(plan_);
  if (found == idle_.end()) found = idle_.begin();
  std::unique_ptr<Context> context = std::move(*found);
  idle_.erase(found);
  return context;
}

void Runner::return_context(std::unique_ptr<Context> context) {
  context->end_call();
  if (idle_.size() < kRememberedShapes) idle_.push_back(std::move(context));
}

Owned Runner::run(std::vector<Owned> inputs) {
  if (inputs.size() != size_t(plan_.inputs))
    throw Error{Error::kTypeError,
                "a plan takes " + std::to_string(plan_.inputs) + " inputs, but got " + std::to_string(inputs.size())};
  const Evaluate& first = std::get<Evaluate>(plan_.steps[0]);
  std::vector<Owned> symbols = read_symbols(first, [&](int value) { return share(inputs[value].get()); });
  std::unique_ptr<Context> context = take_context(symbols);
  const Callers callers;
  Owned result;
  try {
    Call call{*context};
    call.evaluate(first, std::move(symbols));
    context->begin_call();
    for (int value = 0; value < plan_.inputs; ++value) context->set(value, std::move(inputs[value]));
    call.run(plan_.steps);
    result = call.build(plan_.result);
  } catch (...) {
    caught();
    return_context(std::move(context));
    throw;
  }
  return_context(std::move(context));
  return result;
}

}  // namespace dvm
