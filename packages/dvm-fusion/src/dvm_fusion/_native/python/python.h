// References and errors, on Python's stable ABI.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>

#include "runtime/host.h"

namespace dvm {

// Thrown when a Python exception is already set.
struct PythonError {};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

inline Owned own(PyObject* object) {
  if (!object) throw PythonError{};
  return Owned(object);
}

inline Owned share(PyObject* object) { return own(Py_XNewRef(object)); }

template <class T>
T checked(T value) {
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

inline int64_t to_integer(PyObject* object) { return checked(PyLong_AsLongLong(object)); }

inline std::string to_string(PyObject* text) {
  const char* utf8 = PyUnicode_AsUTF8AndSize(text, nullptr);
  if (!utf8) throw PythonError{};
  return utf8;
}

template <class... Arguments>
Owned call(PyObject* function, Arguments... arguments) {
  return own(PyObject_CallFunctionObjArgs(function, arguments..., nullptr));
}

// `item(i)` gives an Owned.
template <class Item>
Owned tuple_of(size_t count, Item item) {
  Owned tuple = own(PyTuple_New(count));
  for (size_t i = 0; i < count; ++i) PyTuple_SetItem(tuple.get(), i, item(i).release());
  return tuple;
}

inline Owned tuple_of(const int64_t* numbers, size_t count) {
  return tuple_of(count, [&](size_t i) { return own(PyLong_FromLongLong(numbers[i])); });
}

// `convert` gets each item of a tuple.
template <class Convert>
auto vector_of(PyObject* tuple, Convert convert) {
  if (!PyTuple_Check(tuple)) throw Error{Error::kTypeError, "expected a tuple"};
  std::vector<decltype(convert(tuple))> items;
  items.reserve(PyTuple_Size(tuple));
  for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); ++i) items.push_back(convert(PyTuple_GetItem(tuple, i)));
  return items;
}

inline PyObject* item(PyObject* tuple, Py_ssize_t position) { return PyTuple_GetItem(tuple, position); }
inline Owned result_of(PyObject* function) { return own(PyObject_CallNoArgs(function)); }

// A `with` block, for the pair of a context's `__enter__` and `__exit__`.
class Within {
 public:
  explicit Within(PyObject* methods) : exit_(item(methods, 1)) { result_of(item(methods, 0)); }
  ~Within() {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(PyObject_CallFunctionObjArgs(exit_, Py_None, Py_None, Py_None, nullptr));
    PyErr_Restore(type, value, traceback);
  }

 private:
  PyObject* exit_;
};

using FastCall = PyObject* (*)(PyObject* self, PyObject* const* args, Py_ssize_t count);

inline PyMethodDef fast(const char* name, FastCall function) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)), METH_FASTCALL, nullptr};
}

// The runtime holds Python's objects under a type of its own.
inline PyObject* from_host(host::Opaque* object) { return reinterpret_cast<PyObject*>(object); }
inline Owned from_host(host::Object object) { return Owned(from_host(object.release())); }
inline host::Opaque* to_host(PyObject* object) { return reinterpret_cast<host::Opaque*>(object); }
inline host::Object to_host(Owned object) { return host::Object(to_host(object.release())); }

// Both an IndexError and a RuntimeError, because eager's operators differ in which they raise.
inline PyObject* index_error() {
  static PyObject* const type =
      own(PyErr_NewException("dvm_fusion._vm.IndexOutOfRange",
                             own(PyTuple_Pack(2, PyExc_IndexError, PyExc_RuntimeError)).get(), nullptr))
          .release();
  return type;
}

// Runs `body`, and turns whatever it throws into a Python exception and a null result.
template <class Body>
PyObject* translating_errors(const char* name, Body body) {
  try {
    return body();
  } catch (const Error& error) {
    const char* const step = error.step.empty() ? name : error.step.c_str();
    if (error.type == Error::kZeroDivisionError)
      return PyErr_Format(PyExc_RuntimeError, "ZeroDivisionError in %s", step);  // as eager words it
    PyErr_Format(error.type == Error::kTypeError     ? PyExc_TypeError
                 : error.type == Error::kIndexError  ? index_error()
                 : error.type == Error::kMemoryError ? PyExc_MemoryError
                                                     : PyExc_ValueError,
                 "%s: %s", step, error.message.c_str());
  } catch (const std::bad_alloc&) {
    PyErr_Format(PyExc_MemoryError, "%s: the system has no memory left for a kernel to work in", name);
  } catch (const Interrupted&) {
    PyErr_SetNone(PyExc_KeyboardInterrupt);
  } catch (const PythonError&) {
  }
  return nullptr;
}

}  // namespace dvm
