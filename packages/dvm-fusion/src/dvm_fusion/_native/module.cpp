// dvm_fusion._vm: the Python face of the virtual machine. _vm.pyi describes it.
#include "torch_bridge.h"

#include <sys/mman.h>

#include <cstring>

namespace dvm {
namespace {

constexpr uintptr_t kHugePage = 2 << 20;

struct Kernel {
  Program program;
  Owned name;
  // The last plan, and the sizes and strides it was made for. Guarded by the GIL.
  std::shared_ptr<const Plan> plan;
  std::vector<int64_t> plan_key;
  int64_t plans_made = 0, launches = 0;
};

struct KernelObject {
  PyObject_HEAD Kernel* kernel;
};

Kernel& unwrap(PyObject* self) { return *reinterpret_cast<KernelObject*>(self)->kernel; }

template <class Body>
PyObject* translating_errors(PyObject* name, Body body) {
  try {
    return body();
  } catch (const Error& error) {
    PyErr_Format(error.type == Error::kTypeError ? PyExc_TypeError : PyExc_ValueError, "%V: %s", name, "dvm",
                 error.message.c_str());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const PythonError&) {
  }
  return nullptr;
}

template <class T>
T checked(T value) {
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

void expect_tuple(PyObject* object, size_t count, const char* what) {
  if (!PyTuple_Check(object) || size_t(PyTuple_Size(object)) != count)
    throw Error{Error::kTypeError, "expected a tuple of " + std::to_string(count) + " " + what};
}

void append_integers(std::vector<int64_t>& to, PyObject* tuple) {
  for (Py_ssize_t i = 0, count = checked(PyTuple_Size(tuple)); i < count; ++i)
    to.push_back(checked(PyLong_AsLongLong(PyTuple_GetItem(tuple, i))));
}

// Starts a plan's key with the launch's sizes. Each tensor then adds its rank, sizes and strides.
std::vector<int64_t> start_key(const Kernel& kernel, PyObject* const* args, Py_ssize_t count) {
  const size_t tensors = kernel.program.tensors.size();
  if (size_t(count) != 2 + tensors)
    throw Error{Error::kTypeError, "expected sizes, scalars and " + std::to_string(tensors) + " tensors"};
  expect_tuple(args[0], kernel.program.size_count, "sizes");
  std::vector<int64_t> key;
  key.reserve(kernel.plan_key.size());
  append_integers(key, args[0]);
  return key;
}

std::shared_ptr<const Plan> plan_for(Kernel& kernel, std::vector<int64_t>& key) {
  if (kernel.plan && key == kernel.plan_key) return kernel.plan;
  std::vector<Layout> layouts(kernel.program.tensors.size());
  const int64_t* next = key.data() + kernel.program.size_count;
  for (Layout& layout : layouts) {
    layout = {int(next[0]), next + 1, next + 1 + next[0]};
    next += 1 + 2 * layout.rank;
  }
  kernel.plan = std::make_shared<const Plan>(make_plan(kernel.program, key.data(), layouts.data()));
  kernel.plan_key.swap(key);
  ++kernel.plans_made;
  return kernel.plan;
}

// Writing a large new tensor is bound by page faults, and a huge page takes one for 512.
void ask_for_huge_pages(const Program& program, const Plan& plan, void* const* tensors) {
#ifdef MADV_HUGEPAGE
  for (size_t t = 0; t < program.tensors.size(); ++t) {
    const uintptr_t bytes = plan.spans[t] * dtype_bytes(program.tensors[t].dtype);
    if (!program.tensors[t].written || bytes < 4 * kHugePage) continue;
    const auto start = reinterpret_cast<uintptr_t>(tensors[t]);
    const uintptr_t first = (start + kHugePage - 1) & ~(kHugePage - 1), end = (start + bytes) & ~(kHugePage - 1);
    madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
  }
#endif
}

PyObject* raise(const Kernel& kernel, const Failure& failure) {
  if (failure.fault == Fault::kOutOfMemory) return PyErr_NoMemory();
  if (failure.fault == Fault::kDivisionByZero)  // as eager words it
    return PyErr_Format(PyExc_RuntimeError, "ZeroDivisionError in %U", kernel.name.get());
  return PyErr_Format(PyExc_IndexError, "%U: index %lld is out of range for a dimension of size %lld", kernel.name.get(),
                      static_cast<long long>(failure.index), static_cast<long long>(failure.size));
}

PyObject* launch(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Kernel& kernel = unwrap(self);
  return translating_errors(kernel.name.get(), [&]() -> PyObject* {
    const Program& program = kernel.program;
    const ProfilerRange range(kernel.name.get());
    std::vector<int64_t> key = start_key(kernel, args, count);

    expect_tuple(args[1], program.scalars.size(), "scalars");
    std::vector<Scalar> scalars(program.scalars.size());
    for (size_t i = 0; i < scalars.size(); ++i) {
      PyObject* item = PyTuple_GetItem(args[1], i);
      if (program.scalars[i] == Type::kDouble) {
        scalars[i].real = checked(PyFloat_AsDouble(item));
      } else {
        scalars[i].integer = checked(PyLong_AsLongLong(item));
      }
    }

    std::vector<void*> data(program.tensors.size());
    std::vector<Owned> copies;
    for (size_t t = 0; t < data.size(); ++t) {
      TensorView view = view_tensor(args[2 + t], t, program.tensors[t]);
      const Layout& layout = view.layout;
      data[t] = view.data;
      key.push_back(layout.rank);
      key.insert(key.end(), layout.sizes, layout.sizes + layout.rank);
      key.insert(key.end(), layout.strides, layout.strides + layout.rank);
      if (view.copy) copies.push_back(std::move(view.copy));
    }

    const std::shared_ptr<const Plan> plan = plan_for(kernel, key);
    ++kernel.launches;
    PyThreadState* thread = PyEval_SaveThread();
    ask_for_huge_pages(program, *plan, data.data());
    const Failure failure = execute(program, *plan, data.data(), scalars.data(), torch_threads());
    PyEval_RestoreThread(thread);
    if (failure.fault != Fault::kNone) return raise(kernel, failure);
    Py_RETURN_NONE;
  });
}

PyObject* plan(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Kernel& kernel = unwrap(self);
  return translating_errors(kernel.name.get(), [&] {
    std::vector<int64_t> key = start_key(kernel, args, count);
    for (Py_ssize_t t = 2; t < count; ++t) {
      const Owned shape = own(PyObject_GetAttrString(args[t], "shape"));
      const Owned strides = own(PyObject_CallMethod(args[t], "stride", nullptr));
      key.push_back(checked(PyTuple_Size(shape.get())));
      expect_tuple(strides.get(), key.back(), "strides");
      append_integers(key, shape.get());
      append_integers(key, strides.get());
    }
    const std::shared_ptr<const Plan> made = plan_for(kernel, key);
    return Py_BuildValue("{s:O,s:L,s:L,s:L}", "across", made->across ? Py_True : Py_False, "bands",
                         static_cast<long long>(made->bands), "chunks", static_cast<long long>(made->chunks), "tile",
                         static_cast<long long>(made->band_step * made->inner_step));
  });
}

PyObject* new_kernel(PyTypeObject* type, PyObject* args, PyObject*) {
  PyObject *name, *bytecode;
  const char* wanted;
  if (!PyArg_ParseTuple(args, "USs", &name, &bytecode, &wanted)) return nullptr;
  return translating_errors(name, [&] {
    const size_t bytes = PyBytes_Size(bytecode);
    if (!bytes || bytes % sizeof(int64_t)) throw Error{Error::kValueError, "invalid bytecode: cut short"};
    std::vector<int64_t> words(bytes / sizeof(int64_t));
    std::memcpy(words.data(), PyBytes_AsString(bytecode), bytes);
    for (const InstructionSet& set : instruction_sets()) {
      if (std::strcmp(set.name, wanted)) continue;
      auto kernel = std::make_unique<Kernel>();
      kernel->program = decode(set.table, words.data(), words.size());
      kernel->name = own(Py_NewRef(name));
      Owned self = own(PyType_GenericAlloc(type, 0));
      reinterpret_cast<KernelObject*>(self.get())->kernel = kernel.release();
      return self.release();
    }
    throw Error{Error::kValueError, std::string("this processor has no instruction set '") + wanted + "'"};
  });
}

void free_kernel(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  delete &unwrap(self);
  PyObject_Free(self);
  Py_DECREF(type);
}

template <class Item>
Owned tuple_of(size_t count, Item item) {
  Owned tuple = own(PyTuple_New(count));
  for (size_t i = 0; i < count; ++i) PyTuple_SetItem(tuple.get(), i, own(item(i)).release());
  return tuple;
}

PyObject* describe(const Opcode& opcode) {
  std::string sources;
  for (const Type type : opcode.sources)
    if (type != Type::kNone) sources += char(type);
  const bool has_dtype = opcode.kind == Kind::kLoad || opcode.kind == Kind::kStore;
  return Py_BuildValue("(sCss)", opcode.name, int(opcode.result), sources.c_str(), has_dtype ? dtype_name(opcode.dtype) : "");
}

template <class Function>
PyCFunction method(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

PyMethodDef kernel_methods[] = {
    {"launch", method(launch), METH_FASTCALL, nullptr}, {"plan", method(plan), METH_FASTCALL, nullptr}, {}};

PyGetSetDef kernel_fields[] = {
    {"plans_made", [](PyObject* self, void*) { return PyLong_FromLongLong(unwrap(self).plans_made); }, {}, {}, {}},
    {"launches", [](PyObject* self, void*) { return PyLong_FromLongLong(unwrap(self).launches); }, {}, {}, {}},
    {}};

PyType_Slot kernel_slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_kernel)},
                              {Py_tp_dealloc, reinterpret_cast<void*>(free_kernel)},
                              {Py_tp_methods, kernel_methods},
                              {Py_tp_getset, kernel_fields},
                              {}};

PyType_Spec kernel_spec = {"dvm_fusion._vm.Kernel", sizeof(KernelObject), 0, Py_TPFLAGS_DEFAULT, kernel_slots};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "dvm_fusion._vm", nullptr, -1, {}, {}, {}, {}, {}};

}  // namespace
}  // namespace dvm

PyMODINIT_FUNC PyInit__vm() {
  using namespace dvm;
  return translating_errors(nullptr, [] {
    connect_to_torch();
    Owned module = own(PyModule_Create(&definition));
    const auto offer = [&](const char* name, Owned value) { checked(PyModule_AddObjectRef(module.get(), name, value.get())); };
    const auto& sets = instruction_sets();
    const OpcodeTable& table = sets.front().table;
    offer("Kernel", own(PyType_FromSpec(&kernel_spec)));
    offer("INSTRUCTION_SETS", tuple_of(sets.size(), [&](size_t i) { return PyUnicode_FromString(sets[i].name); }));
    offer("OPCODES", tuple_of(table.count, [&](size_t i) { return describe(table.opcodes[i]); }));
    offer("DTYPES", tuple_of(kDTypes, [](size_t i) { return PyUnicode_FromString(dtype_name(DType(i))); }));
    offer("MAX_AXES", own(PyLong_FromLong(kMaxAxes)));
    return module.release();
  });
}
