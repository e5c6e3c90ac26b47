#include "python/description.h"

namespace dvm {
namespace {

// How to build an argument of a call from the state of a running plan.
class Argument {
 public:
  explicit Argument(PyObject* description) {
    const char* kind;
    PyObject *object, *items = nullptr;
    require_of_plan(PyTuple_Check(description), "an argument is no tuple");
    if (!PyArg_ParseTuple(description, "sO|O", &kind, &object, &items)) throw PythonError{};
    const std::string name = kind;
    kind_ = name == "value" ? kValue : name == "number" ? kNumber : items ? kTuple : kConstant;
    if (kind_ == kValue || kind_ == kNumber) position_ = to_integer(object);
    if (items) items_ = vector_of(items, [](PyObject* item) { return Argument(item); });
    object_ = share(object);
  }

  Owned build(Context& context) const {
    if (kind_ == kConstant) return share(object_.get());
    if (kind_ == kTuple) {
      Owned items = tuple_of(items_.size(), [&](size_t i) { return items_[i].build(context); });
      return object_.get() == Py_None ? std::move(items) : call(object_.get(), items.get());
    }
    const int64_t end = kind_ == kValue ? context.value_count() : int64_t(context.numbers().size());
    require_of_plan(position_ >= 0 && position_ < end, "an argument's position is out of range");
    if (kind_ == kValue) return from_host(context.object(position_));
    const auto [kind, number] = context.numbers()[position_];
    require_of_plan(kind != Number::kUnknown, "a number is used before it is known");
    return own(kind == Number::kReal   ? PyFloat_FromDouble(number.real)
               : kind == Number::kBool ? PyBool_FromLong(number.integer)
                                       : PyLong_FromLongLong(number.integer));
  }

 private:
  enum { kConstant, kValue, kNumber, kTuple } kind_;
  Owned object_;  // the constant, or what a tuple is passed through; None for nothing
  int64_t position_ = 0;
  std::vector<Argument> items_;
};

// Without a function, it returns its arguments.
Callback callback_of(PyObject* list) {
  struct PythonCall {
    Owned function;
    Argument arguments, keywords;
  };
  require_of_plan(PyList_Size(list) == 3, "a callback needs a function, arguments and keywords");
  const std::shared_ptr<const PythonCall> parts(new PythonCall{
      share(PyList_GetItem(list, 0)), Argument(PyList_GetItem(list, 1)), Argument(PyList_GetItem(list, 2))});
  return [parts](Context& context) {
    Owned arguments = parts->arguments.build(context);
    if (parts->function.get() == Py_None) return to_host(std::move(arguments));
    const Owned keywords = parts->keywords.build(context);
    const bool has_keywords = keywords.get() != Py_None;
    require_of_plan(PyTuple_Check(arguments.get()) && (!has_keywords || PyDict_Check(keywords.get())),
                    "a call needs a tuple and a dictionary");
    return to_host(own(PyObject_Call(parts->function.get(), arguments.get(), has_keywords ? keywords.get() : nullptr)));
  };
}

}  // namespace

Description describe(PyObject* object, std::shared_ptr<Kernel> (*kernel_of)(PyObject*)) {
  if (object == Py_None) return {};
  if (PyLong_Check(object)) return {to_integer(object)};
  if (PyFloat_Check(object)) return {PyFloat_AsDouble(object)};
  if (PyUnicode_Check(object)) return {to_string(object)};
  if (PyTuple_Check(object)) return {vector_of(object, [&](PyObject* item) { return describe(item, kernel_of); })};
  if (!PyDict_Check(object)) return {PyList_Check(object) ? std::any(callback_of(object)) : kernel_of(object)};
  Description::Record record;
  PyObject *key, *value;
  for (Py_ssize_t at = 0; PyDict_Next(object, &at, &key, &value);)
    record.emplace_back(to_string(key), describe(value, kernel_of));
  return {std::move(record)};
}

}  // namespace dvm
