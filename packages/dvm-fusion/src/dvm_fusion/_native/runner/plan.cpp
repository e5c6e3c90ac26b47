#include "runner/plan.h"

namespace dvm {
namespace {

void require(bool holds, const char* problem) {
  if (!holds) throw Error{Error::kValueError, std::string("invalid plan: ") + problem};
}

// The items of a tuple, one after the other.
class Fields {
 public:
  explicit Fields(PyObject* tuple) : tuple_(tuple) { require(PyTuple_Check(tuple), "a record is no tuple"); }

  PyObject* next() {
    require(at_ < PyTuple_Size(tuple_), "a record is cut short");
    return PyTuple_GetItem(tuple_, at_++);
  }

  Owned object() { return share(next()); }
  int position(int64_t end, int64_t first = 0) { return within(next(), first, end); }

  Positions positions(int64_t end, int64_t first = 0) {
    return vector_of(next(), [&](PyObject* item) { return within(item, first, end); });
  }

 private:
  static int within(PyObject* object, int64_t first, int64_t end) {
    const int64_t number = to_integer(object);
    require(number >= first && number < end, "a position is out of range");
    return int(number);
  }

  PyObject* tuple_;
  Py_ssize_t at_ = 0;
};

struct Decoder {
  std::shared_ptr<Kernel> (*kernel_of)(PyObject*);
  int numbers = 0, values = 0;

  Value value(Fields in) const {
    const std::string kind = to_string(in.next());
    require(kind == "external" || kind == "buffer" || kind == "view", "a value of an unknown kind");
    Value value{kind == "view"     ? Value::kView
                : kind == "buffer" ? Value::kBuffer
                                   : Value::kExternal,
                in.position(kDTypes, kind == "buffer" ? 0 : -1),
                in.positions(numbers),
                in.positions(numbers),
                0,
                0};
    require(value.shape.size() == value.strides.size(), "a shape and its strides differ in length");
    if (value.kind == Value::kView) value.base = in.position(values), value.offset = in.position(numbers);
    return value;
  }

  Argument argument(Fields in) const {
    const std::string kind = to_string(in.next());
    if (kind == "constant") return {Argument::kConstant, in.object(), 0, {}};
    if (kind == "value") return {Argument::kValue, nullptr, in.position(values), {}};
    if (kind == "number") return {Argument::kNumber, nullptr, in.position(numbers), {}};
    require(kind == "tuple", "an argument of an unknown kind");
    return {Argument::kTuple, in.object(), 0,
            vector_of(in.next(), [&](PyObject* item) { return argument(Fields(item)); })};
  }

  LaunchKernel launch(Fields in, size_t supplied = 0) const {
    LaunchKernel made{kernel_of(in.next()),  in.object(),           in.positions(values),
                      in.positions(numbers), in.positions(numbers), in.positions(numbers)};
    const Program& program = made.kernel->program;
    require(supplied + made.operands.size() == program.tensors.size() &&
                made.sizes.size() == size_t(program.size_count) && made.scalars.size() == program.scalars.size(),
            "a launch does not fit its kernel");
    return made;
  }

  Contract contract(Fields in) const {
    const auto real = [](PyObject* item) { return checked(PyFloat_AsDouble(item)); };
    const auto set = [](PyObject* name) { return name == Py_None ? nullptr : &instruction_set_named(to_string(name)); };
    const auto fused = [&](PyObject* item, size_t supplied = 0) {
      return item == Py_None ? std::nullopt : std::optional(launch(Fields(item), supplied));
    };
    Contract made{in.object(),
                  contraction_named(to_string(in.next())),
                  vector_of(in.next(), real),
                  in.positions(values, -1),
                  in.positions(values, -1),
                  in.positions(kDTypes),
                  set(in.next()),
                  bool(in.position(2)),
                  in.object(),
                  in.position(INT32_MAX),
                  fused(in.next()),
                  fused(in.next()),
                  {fused(in.next(), kSuppliedToMods), fused(in.next(), kSuppliedToMods)}};
    for (const std::optional<LaunchKernel>& mod : made.mods) {
      if (!mod) continue;
      const Program& program = mod->kernel->program;
      require(program.axes.size() == 1 && !program.has_reduced_axes, "a mod is no plain loop");
      for (size_t t = 0; t < program.tensors.size(); ++t) {
        const TensorInfo& tensor = program.tensors[t];
        require(tensor.written == !t && (t >= kSuppliedToMods || tensor.dtype == (t ? DType::kInt32 : DType::kFloat32)),
                "a mod does not take scores and their places");
      }
    }
    require(made.dtypes.size() == made.operands.size() + made.results.size(), "a contraction lacks dtypes");
    require(made.library.get() == Py_None ? bool(made.set)
                                          : made.operands.size() == 3 && made.results.size() == 1 &&
                                                std::min({made.operands[0], made.operands[1], made.results[0]}) >= 0,
            "only a single matmul can go to the library");
    require(!made.has_pairs || (made.set && made.set->multiplies_pairs), "this processor does not multiply bfloat16");
    return made;
  }

  Step step(Fields in) const {
    const std::string kind = to_string(in.next());
    if (kind == "evaluate") {
      const auto source = [&](PyObject* item) {
        Fields own(item);
        return Evaluate::Source{own.position(numbers), own.position(values), own.object(), own.object()};
      };
      return Evaluate{vector_of(in.next(), source), in.positions(numbers), in.object(), in.positions(numbers)};
    }
    if (kind == "conform") return Conform{in.position(values), in.object()};
    if (kind == "launch") return launch(in);
    if (kind == "stack") return LaunchStack{vector_of(in.next(), [&](PyObject* item) { return launch(Fields(item)); })};
    if (kind == "contract") return contract(in);
    if (kind == "call")
      return CallPython{in.object(), argument(Fields(in.next())), argument(Fields(in.next())), in.position(values)};
    require(kind == "free", "a step of an unknown kind");
    return Free{in.positions(values)};
  }
};

}  // namespace

Plan decode_plan(PyObject* description, std::shared_ptr<Kernel> (*kernel_of)(PyObject*)) {
  Fields in(description);
  Decoder decoder{kernel_of};
  Plan plan;
  plan.inputs = in.position(INT32_MAX);
  plan.numbers = decoder.numbers = in.position(INT32_MAX);
  plan.values = vector_of(in.next(), [&](PyObject* item) {
    Value value = decoder.value(Fields(item));  // a view's base comes before it
    return ++decoder.values, value;
  });
  plan.steps = vector_of(in.next(), [&](PyObject* item) { return decoder.step(Fields(item)); });
  plan.result = decoder.argument(Fields(in.next()));
  plan.arena_order = in.positions(decoder.values, -decoder.values);
  plan.arena_limit = to_integer(in.next());

  require(plan.inputs <= decoder.values, "more inputs than values");
  require(!plan.steps.empty() && std::holds_alternative<Evaluate>(plan.steps[0]), "it does not begin with its sizes");
  for (const Evaluate::Source& source : std::get<Evaluate>(plan.steps[0]).sources)
    require(source.value < plan.inputs, "its first sizes are not read from its inputs");
  for (const Value& value : plan.values)
    require(value.kind != Value::kView ||
                (plan.values[value.base].kind != Value::kView && plan.values[value.base].dtype == value.dtype),
            "a view of a view, or of another dtype");
  for (const int event : plan.arena_order)
    require(plan.values[event < 0 ? ~event : event].kind == Value::kBuffer, "only buffers live in the arena");
  return plan;
}

}  // namespace dvm
