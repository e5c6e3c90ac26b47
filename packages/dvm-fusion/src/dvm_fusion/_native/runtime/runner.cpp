#include "runtime/runner.h"

#include <algorithm>

#include "runtime/timeline.h"
#include "vm/team.h"

namespace dvm {
namespace {

constexpr size_t kRememberedShapes = 8;
constexpr int64_t kLaunchesForTeam = 4;
const std::string kBandsName = "dvm.bands";

// `value_at` gives a value's object.
template <class ValueAt>
std::vector<Number> read_symbols(const Evaluate& step, ValueAt value_at) {
  std::vector<Number> symbols;
  symbols.reserve(step.sources.size());
  for (const auto& [number, value, attribute, dimension] : step.sources)
    symbols.push_back(host::read_number(value_at(value).get(), attribute, dimension));
  return symbols;
}

// Whether the context has these values for the step's symbols. Floats are never sizes, so `sizes_only` ignores them.
bool holds(const Context& context, const Evaluate& step, const std::vector<Number>& symbols, bool sizes_only) {
  for (size_t s = 0; s < symbols.size(); ++s) {
    const Number& known = context.numbers()[step.sources[s].number];
    if (!(known == symbols[s] || (sizes_only && known.kind == Number::kReal))) return false;
  }
  return true;
}

// One call of a plan, as a visitor of its steps.
struct Visitor {
  Context& context;
  const std::vector<Step>& steps;
  const bool profiled = host::profiler_is_running();
  Timeline* const timeline = Timeline::current;
  size_t position = 0;
  bool is_in_team = false, needs_host = false;
  // These keep the operands and the code of deferred launches alive until their step ends.
  std::vector<host::Object> borrowed_copies{};
  std::vector<std::shared_ptr<const Library>> borrowed_libraries{};

  // The host's operators would find no threads while a team has them, so such a step waits for the team to end.
  bool can_call_host() { return needs_host = true, !is_in_team; }

  // Runs steps up to the next one that needs the host's threads.
  void run_stretch() {
    for (needs_host = false; !needs_host && position < steps.size(); position += !(needs_host && is_in_team)) {
      host::check_signals();
      const Step& step = steps[position];
      const auto run = [&] { std::visit(*this, step); };
      timeline ? timeline->time_step(run, [&] { return name_of(step); }) : run();
    }
  }

  // A contraction's name has the sizes of its first operand and its first result, once it has run.
  std::string name_of(const Step& step) const {
    if (const auto* launch = std::get_if<LaunchKernel>(&step)) return launch->kernel->name;
    if (const auto* fusion = std::get_if<HorizontalFusion>(&step)) return fusion->launches.at(0).kernel->name;
    if (std::holds_alternative<Bands>(step)) return kBandsName;
    const auto& prepared = context.steps[position].prepared;
    if (!prepared)
      return std::holds_alternative<Call>(step) || std::holds_alternative<Contract>(step) ? "ATen" : "runtime";
    std::string name = std::get<Contract>(step).name;
    for (const Tensor* tensor : {&prepared->request.operands[0], &prepared->request.results[0]})
      for (int d = 0; d < tensor->rank; ++d) name += (d ? "x" : " ") + std::to_string(tensor->sizes[d]);
    return name;
  }

  // Keeps one OpenMP region open across a stretch of steps if four or more of them ran in parallel last time.
  void run() {
    for (position = 1; position < steps.size();) {
      bool& wants_team = context.steps[position].wants_team;
      const int64_t before = parallel_launches;
      if ((is_in_team = wants_team && !timeline)) {
        std::exception_ptr error;
        Team::run(host::threads(), [&] {
          try {
            run_stretch();
          } catch (...) {
            error = caught();
          }
        });
        if (error) std::rethrow_exception(error);
      } else {
        run_stretch();
      }
      wants_team = parallel_launches - before >= kLaunchesForTeam;
    }
  }

  std::vector<host::Object> objects(const Positions& values) {
    std::vector<host::Object> found;
    for (const int value : values) found.push_back(value < 0 ? nullptr : context.object(value));
    return found;
  }

  Context::Tilings& tilings(size_t kernel) {
    std::vector<Context::Tilings>& all = context.steps[position].tilings;
    if (all.size() <= kernel) all.resize(kernel + 1);
    return all[kernel];
  }

  void evaluate(const Evaluate& step, const std::vector<Number>& symbols) {
    if (context.steps[position].is_evaluated && holds(context, step, symbols, false)) return;
    // The numbers of later steps may follow from these symbols too.
    for (size_t later = position; later < context.steps.size(); ++later) context.steps[later].is_evaluated = false;
    for (size_t s = 0; s < symbols.size(); ++s) context.set_number(step.sources[s].number, symbols[s]);
    for (const auto& [number, formula, otherwise] : step.results) {
      const std::optional<Number> found = formula.evaluate(context.numbers());
      context.set_number(number, found ? *found : host::read_number(otherwise(context).get(), host::Attribute::kValue));
    }
    context.steps[position].is_evaluated = true;
  }

  void operator()(const Evaluate& step) {
    evaluate(step, read_symbols(step, [&](int value) { return context.object(value); }));
  }

  void operator()(const Conform& step) {
    if (!host::has_layout(context.object(step.value).get(), context.layout(step.value)))
      context.set(step.value, step.copy(context));
  }

  // If `deferred` is given, the launch is only left there.
  void launch_natively(const LaunchKernel& step, Context::Tilings& tilings, std::optional<Ready>* deferred = nullptr) {
    const Kernel& kernel = *step.kernel;
    const std::vector<Number>& numbers = context.numbers();
    Arguments& arguments = context.arguments;
    in_the_name_of(kernel.name, [&] {
      for (const int operand : step.operands) {
        const size_t t = arguments.data.size();
        const TensorInfo& info = kernel.program.tensors[t];
        arguments.add(context.operand(operand, t, info.dtype, info.written));
      }
      arguments.deferred = deferred;
      if (profiled && !deferred) arguments.profiled = objects(step.operands);
      if (const std::shared_ptr<const Library> library = kernel.library) {
        for (const int symbol : step.symbols) arguments.symbols.push_back(numbers[symbol].value);
        if (tilings.library_kernel.lock() != library->kernel)
          tilings.in_library = {}, tilings.library_kernel = library->kernel;
        launch(*library, tilings.in_library, arguments);
        if (deferred) borrowed_libraries.push_back(library);
      } else {
        for (const int size : step.sizes) arguments.sizes.push_back(numbers[size].value.integer);
        for (size_t s = 0; s < step.scalars.size(); ++s)
          arguments.scalars.push_back(to_scalar(numbers[step.scalars[s]].value, kernel.program.scalars[s]));
        launch(kernel, tilings.on_vm, arguments);
      }
    });
    if (deferred) keep_copies();
    arguments.clear();
  }

  void keep_copies() {
    for (host::Object& copy : context.arguments.copies) borrowed_copies.push_back(std::move(copy));
    context.arguments.copies.clear();
  }

  void launch_alone(const LaunchKernel& step, Context::Tilings& tilings) {
    step.kernel->is_diverted ? void(step.diverted(context)) : launch_natively(step, tilings);
  }

  Ready make_ready(const LaunchKernel& step, Context::Tilings& tilings) {
    std::optional<Ready> ready;
    launch_natively(step, tilings, &ready);
    return std::move(*ready);
  }

  void operator()(const LaunchKernel& step) { launch_alone(step, tilings(0)); }

  void operator()(const HorizontalFusion& step) {
    std::vector<Ready> launches;
    std::vector<Kernel*> kernels;
    Positions operands;
    for (size_t k = 0; k < step.launches.size(); ++k) {
      const LaunchKernel& each = step.launches[k];
      if (each.kernel->is_diverted) {
        each.diverted(context);
        continue;
      }
      launches.push_back(make_ready(each, tilings(k))), kernels.push_back(each.kernel.get());
      if (profiled) operands.insert(operands.end(), each.operands.begin(), each.operands.end());
    }
    std::optional<host::ProfilerRange> range;
    if (profiled && !launches.empty()) range.emplace(kernels[0]->name, objects(operands));
    const std::vector<Failure> failures = launch(launches);
    borrowed_copies.clear(), borrowed_libraries.clear();
    for (size_t k = 0; k < launches.size(); ++k) raise_any(*kernels[k], failures[k]);
  }

  // Points a request's tensors at this call's memory. Returns whether they have the layouts that they had before.
  bool bind(const Contract& step, Request& request) {
    bool is_same = true;
    for (size_t at = 0, count = step.operands.size(); at < step.dtypes.size(); ++at) {
      const bool is_result = at >= count;
      const int value = is_result ? step.results[at - count] : step.operands[at];
      if (value < 0) continue;
      Tensor& tensor = is_result ? request.results[at - count] : request.operands[at];
      const Operand memory = context.operand(value, at, DType(step.dtypes[at]), is_result);
      if (!tensor.is_given || !tensor.has_layout(memory.layout))
        tensor = {memory, DType(step.dtypes[at])}, is_same = false;
      tensor.data = memory.data;
    }
    keep_copies();
    return is_same;
  }

  // Nothing if the step lacks that part, or it is diverted and so has to run by itself.
  std::optional<Ready> ready_part(const Contract& step, int part) {
    const std::optional<LaunchKernel>& kernel = step.parts[part];
    const bool is_mod = part == Contract::kScoreMod || part == Contract::kMaskMod;
    if (!kernel || (!is_mod && kernel->kernel->is_diverted)) return std::nullopt;
    static const int64_t points = kModPoints, unit = 1;
    if (is_mod)
      for (const int rank : {1, 0, 0, 1, 1}) context.arguments.add({nullptr, {rank, &points, &unit}});
    return make_ready(*kernel, tilings(part));
  }

  // Returns the step, ready to run on this call's tensors. It is prepared again only if a size, a stride, the precision
  // or the number of threads has changed.
  PreparedContraction* prepare(const Contract& step) {
    std::unique_ptr<PreparedContraction>& own = context.steps[position].prepared;
    if (!own) {
      own.reset(new PreparedContraction{
          {*step.set, *step.microkernel, step.settings, 0, step.parts[Contract::kPrologue].has_value(), step.stage},
          step.prepare});
      own->request.operands.resize(step.operands.size()), own->request.results.resize(step.results.size());
    }
    // Should anything below throw, no contraction is left that does not fit the request.
    std::unique_ptr<Contraction> contraction = std::move(own->contraction);
    Request& request = own->request;
    if (!bind(step, request)) contraction.reset();
    request.execution = host::threads();
    const int64_t threads = threads_for(request.execution, Shares::kMost);
    if (std::exchange(request.threads, threads) != threads) contraction.reset();
    const bool may_round =
        step.may_round && host::read_number(step.may_round(context).get(), host::Attribute::kValue).value.integer;
    if (std::exchange(request.may_round, may_round) != may_round) contraction.reset();
    std::optional<Ready> ready[Contract::kParts];
    for (int part = 0; part < Contract::kParts; ++part) {
      const std::optional<Fused>& fused = own->parts[part];
      if ((ready[part] = ready_part(step, part)) ? !fused || !fused->suits(*ready[part]) : fused.has_value())
        contraction.reset();
    }
    if (!contraction) {
      Fused** const offers[] = {&request.prologue, &request.mods[0], &request.mods[1], &request.epilogue};
      for (int part = 0; part < Contract::kParts; ++part) {
        own->parts[part].reset();
        *offers[part] = ready[part] ? &own->parts[part].emplace(*ready[part], step.parts[part]->links) : nullptr;
      }
      if (!request.results.empty()) request.tuning = step.tuning.suiting(request.results[0].elements(), threads);
      ++own->version, contraction = step.prepare(request);
    }
    for (int part = 0; part < Contract::kParts; ++part)
      if (ready[part]) own->parts[part]->begin(std::move(*ready[part]));
    own->contraction = std::move(contraction);
    return own.get();
  }

  // A part's time is the contraction's, so the profiler only marks that it ran there.
  void finish(const LaunchKernel& part, Fused& fused) {
    std::optional<host::ProfilerRange> mark;
    if (profiled) mark.emplace(part.kernel->name, objects(part.operands));
    raise_any(*part.kernel, fused.finish());
  }

  // Runs the next steps together and skips them, or else leaves them to run one after the other.
  void operator()(const Bands& step) {
    const size_t own = position;
    std::vector<PreparedContraction*> layers;
    while (layers.size() < step.layers.size()) {
      const Contract& layer = std::get<Contract>(steps[++position]);
      in_the_name_of(layer.name, [&] { layers.push_back(prepare(layer)); });
    }
    std::unique_ptr<PreparedBands>& bands = context.steps[own].bands;
    if (!bands || !bands->is_current()) bands = std::make_unique<PreparedBands>(step, layers);
    if (!bands->is_worthwhile()) return void(position = own);
    std::optional<host::ProfilerRange> range;
    if (profiled) range.emplace(kBandsName, std::vector<host::Object>());
    in_the_name_of(kBandsName, [&] {
      const host::Unlocked unlocked;
      bands->run();
    });
    for (size_t at = 0; at < layers.size(); ++at) {
      const Contract& layer = std::get<Contract>(steps[own + 1 + at]);
      std::optional<host::ProfilerRange> mark;
      if (profiled) mark.emplace(layer.name, objects(layer.operands));
      if (Fused* epilogue = layers[at]->request.epilogue) finish(*layer.parts[Contract::kEpilogue], *epilogue);
    }
    borrowed_copies.clear(), borrowed_libraries.clear();
  }

  void operator()(const Contract& step) {
    PreparedContraction* prepared = nullptr;
    if (step.set) in_the_name_of(step.name, [&] { prepared = prepare(step); });
    if (prepared && step.unless_finite >= 0 && !is_finite(prepared->request, step.unless_finite)) prepared = nullptr;
    if (!prepared && !can_call_host()) return;
    const auto is_split = [&](int part) {
      return prepared && prepared->parts[part] && prepared->parts[part]->is_split();
    };
    const auto launch_unless_split = [&](int part) {
      if (step.parts[part] && !is_split(part)) launch_alone(*step.parts[part], tilings(part));
    };
    launch_unless_split(Contract::kPrologue);
    if (prepared) {
      std::optional<host::ProfilerRange> range;
      if (profiled) range.emplace(step.name, objects(step.operands));
      in_the_name_of(step.name, [&] {
        const host::Unlocked unlocked;
        prepared->contraction->run();
      });
      for (int part = 0; part < Contract::kParts; ++part)
        if (is_split(part)) finish(*step.parts[part], *prepared->parts[part]);
    } else {
      step.library(context);
    }
    launch_unless_split(Contract::kEpilogue);
    borrowed_copies.clear(), borrowed_libraries.clear();
  }

  void operator()(const Call& step) {
    if (can_call_host()) context.set(step.result, step.function(context));
  }

  void operator()(const Free& step) {
    for (const int value : step.values) context.set(value, nullptr);
  }
};

}  // namespace

// Prefers an idle context with these sizes, then a new one, and then the one that has been idle longest.
std::unique_ptr<Context> Runner::take_context(const std::vector<Number>& symbols) {
  auto found = std::find_if(idle_.begin(), idle_.end(), [&](const auto& context) {
    return holds(*context, std::get<Evaluate>(plan_.steps[0]), symbols, true);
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

host::Object Runner::run(std::vector<host::Object> inputs) {
  if (inputs.size() != size_t(plan_.inputs))
    throw Error{Error::kTypeError,
                "a plan takes " + std::to_string(plan_.inputs) + " inputs, but got " + std::to_string(inputs.size())};
  const Evaluate& first = std::get<Evaluate>(plan_.steps[0]);
  const std::vector<Number> symbols = read_symbols(first, [&](int value) { return host::share(inputs[value].get()); });
  std::unique_ptr<Context> context = take_context(symbols);
  const Callers callers;
  host::Object result;
  try {
    Visitor visitor{*context, plan_.steps};
    visitor.evaluate(first, symbols);
    context->begin_call();
    for (int value = 0; value < plan_.inputs; ++value) context->set(value, std::move(inputs[value]));
    visitor.run();
    result = plan_.result(*context);
  } catch (...) {
    caught();
    return_context(std::move(context));
    throw;
  }
  return_context(std::move(context));
  return result;
}

}  // namespace dvm
