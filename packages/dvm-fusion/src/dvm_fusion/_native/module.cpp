// dvm_fusion._vm: the Python face of the virtual machine. _vm.pyi describes it.
#include "launch.h"
#include "matmul.h"

#include <cstring>

namespace dvm {
namespace {

struct KernelObject {
  PyObject_HEAD Kernel* kernel;
};

Kernel& unwrap(PyObject* self) { return *reinterpret_cast<KernelObject*>(self)->kernel; }

PyObject* new_kernel(PyTypeObject* type, PyObject* args, PyObject*) {
  PyObject *name, *bytecode;
  const char* wanted;
  if (!PyArg_ParseTuple(args, "USs", &name, &bytecode, &wanted)) return nullptr;
  return translating_errors(name, [&] {
    const size_t bytes = PyBytes_Size(bytecode);
    if (!bytes || bytes % sizeof(int64_t)) throw Error{Error::kValueError, "invalid bytecode: cut short"};
    std::vector<int64_t> words(bytes / sizeof(int64_t));
    std::memcpy(words.data(), PyBytes_AsString(bytecode), bytes);
    auto kernel = std::make_unique<Kernel>();
    kernel->program = decode(instruction_set_named(wanted).table, words.data(), words.size());
    kernel->name = own(Py_NewRef(name));
    Owned self = own(PyType_GenericAlloc(type, 0));
    reinterpret_cast<KernelObject*>(self.get())->kernel = kernel.release();
    return self.release();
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

template <PyObject* (*Method)(Kernel&, PyObject* const*, Py_ssize_t)>
PyMethodDef method(const char* name) {
  const auto function = +[](PyObject* self, PyObject* const* args, Py_ssize_t count) {
    return translating_errors(unwrap(self).name.get(), [&] { return Method(unwrap(self), args, count); });
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)), METH_FASTCALL, nullptr};
}

PyMethodDef kernel_methods[] = {
    method<launch>("launch"), method<launch_through>("launch_through"), method<plan>("plan"), {}};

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

PyObject* call_multiply(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return translating_errors(nullptr, [&] { return multiply(args, count); });
}

PyMethodDef functions[] = {
    {"multiply", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_multiply)), METH_FASTCALL, nullptr}, {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "dvm_fusion._vm", nullptr, -1, functions, {}, {}, {}, {}};

bool is_amd() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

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
    offer("SMALLEST_PRODUCT", own(Py_BuildValue("(iii)", int(kFewestRows), int(kLeastDepth), int(kFewestColumns))));
    offer("IS_AMD", own(PyBool_FromLong(is_amd())));
    return module.release();
  });
}
