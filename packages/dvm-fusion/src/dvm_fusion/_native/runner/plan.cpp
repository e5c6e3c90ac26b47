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
    if (kind == "launch") {
      LaunchKernel launch{kernel_of(in.next()),  in.object(),           in.positions(values),
                          in.positions(numbers), in.positions(numbers), in.positions(numbers)};
      const Program& program = launch.kernel->program;
      require(launch.operands.size() == program.tensors.size() && launch.sizes.size() == size_t(program.size_count) &&
                  launch.scalars.size() == program.scalars.size(),
              "a launch does not fit its kernel");
      return launch;
    }
    if (kind == "matmul") {
      Multiply multiply{in.positions(values), in.position(values), in.object(), nullptr};
      require(multiply.operands.size() == 2 || multiply.operands.size() == 3, "a matmul has two or three operands");
      if (PyObject* set = in.next(); set != Py_None) multiply.set = &instruction_set_named(to_string(set));
      return multiply;
    }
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
  for (const Step& step : plan.steps)
    if (const auto* multiply = std::get_if<Multiply>(&step))
      require(plan.values[multiply->result].dtype >= 0, "a matmul's result has no dtype");
  for (const int event : plan.arena_order)
    require(plan.values[event < 0 ? ~event : event].kind == Value::kBuffer, "only buffers live in the arena");
  return plan;
}

}  // namespace dvm
