#include "python/recording.h"

#include <optional>

namespace dvm {
namespace {

// What `connect_recording` was given.
PyObject *plain_tensor, *watched, *plain_classes, *singletons, *device, *size_class, *unrecordable, *storage_of,
    *refuse_pointers, *is_grad_enabled, *metadata_functions;

// The fields of some named tuples in _entry/eager/macros.py and trace.py.
enum { kRecorder, kMacros, kRepeatable, kSettings, kLock, kWithoutDispatch, kWithoutFunctions };  // Tools
enum { kCalls, kWiring, kSlots, kOutputs, kContainer, kAreViews };                                // Macro
enum { kSlot, kSpec, kRoot, kRootSpec, kAllocate, kIsCpu };                                       // Output
enum { kEntries, kMade, kTraceCalls, kOperands };                                                 // Trace.tables

#define DVM_NAME(text)                                              \
  ([] {                                                             \
    static PyObject* const name = PyUnicode_InternFromString(text); \
    return name;                                                    \
  }())
#define DVM_GET(object, text) own(PyObject_GetAttr(object, DVM_NAME(text)))

PyObject* type_of(PyObject* object) { return reinterpret_cast<PyObject*>(Py_TYPE(object)); }
Owned number(int64_t value) { return own(PyLong_FromLongLong(value)); }
void append(PyObject* list, PyObject* value) { checked(PyList_Append(list, value)); }

// Enters an object into a table of the trace, which goes by `id`.
Owned enter(PyObject* table, PyObject* object, PyObject* slot, PyObject* spec) {
  Owned entry = own(PyTuple_Pack(3, own(PyWeakref_NewRef(object, nullptr)).get(), slot, spec));
  checked(PyDict_SetItem(table, own(PyLong_FromVoidPtr(object)).get(), entry.get()));
  return entry;
}

Owned name_tensor(PyObject* entries, PyObject* tensor, PyObject* slot, PyObject* spec) {
  if (type_of(tensor) == plain_tensor) checked(PyObject_SetAttr(tensor, DVM_NAME("__class__"), watched));
  return enter(entries, tensor, slot, spec);
}

// One call of a function or an operator. Use it under the recorder's lock.
class Call {
 public:
  Call(PyObject* tools, PyObject* function, PyObject* args, PyObject* kwargs)
      : tools_(tools),
        function_(function),
        args_(args),
        kwargs_(kwargs),
        trace_(DVM_GET(item(tools, kRecorder), "trace")),
        tables_(DVM_GET(trace_.get(), "tables")) {
    key_.reserve(256);
    put('@', function);
    PyObject* const settings = item(tools, kSettings);
    for (Py_ssize_t at = 0, count = PyTuple_Size(settings); at < count; ++at) add(result_of(item(settings, at)).get());
    for (Py_ssize_t at = 0, count = PyTuple_Size(args); at < count; ++at) add(item(args, at));
    PyObject *name, *value;
    for (Py_ssize_t at = 0; kwargs && PyDict_Next(kwargs, &at, &name, &value);) key_ += '=', add(name), add(value);
    if (item(tools, kWithoutFunctions) == Py_None && needs_gradients()) key_ += 'g';
  }

  // It holds addresses, so whatever is kept under it must keep the function and the types of the tensors alive.
  Owned key() const { return own(PyBytes_FromStringAndSize(key_.data(), key_.size())); }

  Owned field_of_entries(Py_ssize_t field) const {
    return tuple_of(tensors_.size(), [&](size_t at) { return share(item(tensors_[at].entry.get(), field)); });
  }

  // Appends the macro's calls to the trace, and returns what the function would.
  Owned record(PyObject* macro) const {
    if (!PyTuple_Size(item(macro, kOutputs))) return share(tensors_.at(0).object.get());
    const int64_t first = to_integer(DVM_GET(trace_.get(), "slots").get());
    Owned result = results(macro, first);
    PyObject *const calls = item(macro, kCalls), *const wiring = item(macro, kWiring);
    for (Py_ssize_t at = 0, count = PyTuple_Size(calls); at < count; ++at) append(table(kTraceCalls), item(calls, at));
    for (Py_ssize_t at = 0, count = PyTuple_Size(wiring); at < count; ++at) {
      const int64_t place = to_integer(item(wiring, at));
      append(table(kOperands), place >= 0 ? item(tensors_.at(place).entry.get(), 1) : number(first + ~place).get());
    }
    checked(PyObject_SetAttr(trace_.get(), DVM_NAME("slots"), number(first + to_integer(item(macro, kSlots))).get()));
    // A trace that is to run after its next call waits for one that computes.
    const int64_t most = to_integer(DVM_GET(trace_.get(), "most_calls").get());
    if (PyList_Size(table(kTraceCalls)) >= most && (most || item(macro, kAreViews) != Py_True))
      own(PyObject_CallMethodObjArgs(item(tools_, kRecorder), DVM_NAME("flush_as_due"), nullptr));
    return result;
  }

 private:
  struct Tensor {
    Owned object, entry;
  };

  PyObject* table(Py_ssize_t which) const { return item(tables_.get(), which); }

  bool needs_gradients() const {
    if (result_of(is_grad_enabled).get() == Py_True)
      for (const Tensor& tensor : tensors_)
        if (DVM_GET(tensor.object.get(), "requires_grad").get() == Py_True) return true;
    return false;
  }

  template <class Value>
  void put(char kind, Value value) {
    key_ += kind;
    key_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  [[noreturn]] static void refuse(PyObject* value) {
    PyErr_Format(unrecordable, "it takes a %U", DVM_GET(type_of(value), "__name__").get());
    throw PythonError{};
  }

  void add(PyObject* value, int depth = 0) {
    PyObject* const type = type_of(value);
    if (PyBool_Check(value)) return key_.push_back(value == Py_True ? 'y' : 'n');
    if (PyFloat_CheckExact(value)) return put('f', PyFloat_AsDouble(value));
    if (PyLong_CheckExact(value)) {
      int overflow;
      put('i', PyLong_AsLongLongAndOverflow(value, &overflow));
      return overflow ? refuse(value) : void();
    }
    if (type == watched || PyDict_GetItem(plain_classes, type)) return add_tensor(value);
    if (checked(PySet_Contains(singletons, type))) return put('@', value);
    if (type == device) return put('d', PyObject_Hash(value));  // made of its type and index
    if (PyUnicode_CheckExact(value)) {
      const std::string text = to_string(value);
      return put('s', text.size()), void(key_ += text);
    }
    if (depth < 4 && PySlice_Check(value)) {
      key_ += ':';
      for (PyObject* name : {DVM_NAME("start"), DVM_NAME("stop"), DVM_NAME("step")})
        add(own(PyObject_GetAttr(value, name)).get(), depth + 1);
    } else if (depth < 4 && (PyTuple_CheckExact(value) || PyList_CheckExact(value) || type == size_class)) {
      const Py_ssize_t count = PySequence_Size(value);
      put(PyList_CheckExact(value) ? '[' : '(', count);
      for (Py_ssize_t at = 0; at < count; ++at) add(own(PySequence_GetItem(value, at)).get(), depth + 1);
    } else {
      refuse(value);
    }
  }

  void add_tensor(PyObject* tensor) {
    PyObject* const known = PyDict_GetItem(table(kEntries), own(PyLong_FromVoidPtr(tensor)).get());
    Owned entry = known && result_of(item(known, 0)).get() == tensor
                      ? share(known)
                      : own(PyObject_CallMethodObjArgs(item(tools_, kRecorder), DVM_NAME("meet"), tensor, nullptr));
    put('t', item(entry.get(), 2));
    tensors_.push_back({share(tensor), std::move(entry)});
  }

  Owned new_tensor(PyObject* output, int64_t first) const {
    Owned tensor = result_of(item(output, kAllocate));
    if (item(output, kIsCpu) == Py_True) call(refuse_pointers, tensor.get());
    const Owned root = number(first + to_integer(item(output, kRoot)));
    enter(table(kMade), call(storage_of, tensor.get()).get(), root.get(), item(output, kRootSpec));
    return tensor;
  }

  Owned results(PyObject* macro, int64_t first) const {
    PyObject *const outputs = item(macro, kOutputs), *const container = item(macro, kContainer);
    Owned views;
    if (item(macro, kAreViews) == Py_True) {  // the function itself makes them, so that autograd knows them as views
      const Within unrecorded(item(tools_, kWithoutDispatch));
      views = own(PyObject_Call(function_, args_, kwargs_));
    }
    const auto make = [&](size_t at) {
      PyObject* const output = item(outputs, at);
      if (output == Py_None) return share(Py_None);
      Owned tensor = !views                 ? new_tensor(output, first)
                     : container == Py_None ? share(views.get())
                                            : own(PySequence_GetItem(views.get(), at));
      const Owned slot = number(first + to_integer(item(output, kSlot)));
      name_tensor(table(kEntries), tensor.get(), slot.get(), item(output, kSpec));
      return tensor;
    };
    if (container == Py_None) return make(0);
    const Owned made = tuple_of(PyTuple_Size(outputs), make);
    return views ? std::move(views) : call(container, made.get());
  }

  PyObject *tools_, *function_, *args_, *kwargs_;
  Owned trace_, tables_;
  std::string key_;
  std::vector<Tensor> tensors_;
};

// Null if the call must take the long way.
Owned repeat(PyObject* mode, PyObject* tools, PyObject* function, PyObject* args, PyObject* kwargs) {
  Owned found;
  try {
    const Within locked(item(tools, kLock));
    const Call call(tools, function, args, kwargs);
    found.reset(Py_XNewRef(PyDict_GetItem(item(tools, kMacros), call.key().get())));
    if (!found) return nullptr;
    if (PyTuple_Check(found.get())) return call.record(found.get());
  } catch (const PythonError&) {
    if (!PyErr_ExceptionMatches(unrecordable)) throw;
    PyErr_Clear();
    return nullptr;
  }
  // A function that has no macro has a shortcut to its operators.
  return call(found.get(), mode, function, args, (kwargs ? share(kwargs) : own(PyDict_New())).get());
}

// Both kinds of mode are called as (mode, function, types, args, kwargs), where the last two may be missing.
template <bool kIsFunctionMode>
PyObject* intercept(PyObject*, PyObject* const* given, Py_ssize_t count) {
  return translating_errors("fuse", [&] {
    if (count < 3) throw Error{Error::kTypeError, "expected a mode, a function and types"};
    PyObject *const mode = given[0], *const function = given[1], *const types = given[2];
    const Owned args = own(count > 3 ? PySequence_Tuple(given[3]) : PyTuple_New(0));
    PyObject* const kwargs = count > 4 && PyDict_Check(given[4]) ? given[4] : nullptr;
    if (kIsFunctionMode && checked(PySet_Contains(metadata_functions, function)))
      return PyObject_Call(function, args.get(), kwargs);
    const Owned tools = DVM_GET(mode, "tools");
    if (checked(PySet_Contains(item(tools.get(), kRepeatable), function))) {
      // Torch takes a mode off while it calls it, but the function mode would hear what the other asks of a tensor.
      std::optional<Within> unheard;
      if (!kIsFunctionMode) unheard.emplace(item(tools.get(), kWithoutFunctions));
      if (Owned result = repeat(mode, tools.get(), function, args.get(), kwargs)) return result.release();
    }
    const Owned keywords = kwargs ? share(kwargs) : own(PyDict_New());
    return PyObject_CallMethodObjArgs(mode, DVM_NAME("take_long_way"), function, types, args.get(), keywords.get(),
                                      nullptr);
  });
}

PyObject* connect(PyObject*, PyObject* given) {
  if (!PyArg_ParseTuple(given, "OOO!OOOOOOOO", &plain_tensor, &watched, &PyDict_Type, &plain_classes, &singletons,
                        &device, &size_class, &unrecordable, &storage_of, &refuse_pointers, &is_grad_enabled,
                        &metadata_functions))
    return nullptr;
  Py_INCREF(given);
  Py_RETURN_NONE;
}

// With a macro it records the call, and without one it describes it.
PyObject* describe_or_record(PyObject*, PyObject* given) {
  PyObject *tools, *function, *args, *kwargs, *macro = nullptr;
  if (!PyArg_ParseTuple(given, "O!OO!O!|O!", &PyTuple_Type, &tools, &function, &PyTuple_Type, &args, &PyDict_Type,
                        &kwargs, &PyTuple_Type, &macro))
    return nullptr;
  return translating_errors("fuse", [&] {
    const Call call(tools, function, args, kwargs);
    if (macro) return call.record(macro).release();
    return PyTuple_Pack(3, call.key().get(), call.field_of_entries(1).get(), call.field_of_entries(2).get());
  });
}

PyObject* name(PyObject*, PyObject* given) {
  PyObject *entries, *tensor, *slot, *spec;
  if (!PyArg_ParseTuple(given, "O!OOO", &PyDict_Type, &entries, &tensor, &slot, &spec)) return nullptr;
  return translating_errors("fuse", [&] { return name_tensor(entries, tensor, slot, spec).release(); });
}

}  // namespace

PyMethodDef recording_functions[] = {{"connect_recording", connect, METH_VARARGS, nullptr},
                                     {"describe_call", describe_or_record, METH_VARARGS, nullptr},
                                     {"record_call", describe_or_record, METH_VARARGS, nullptr},
                                     {"name_tensor", name, METH_VARARGS, nullptr},
                                     fast("intercept_function", intercept<true>),
                                     fast("intercept_operator", intercept<false>),
                                     {}};

}  // namespace dvm
