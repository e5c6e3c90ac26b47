// dvm_fusion._vm: the Python face of the native core. _vm.pyi describes it.
#include <cstring>

#include "python/description.h"
#include "python/overlaps.h"
#include "python/recording.h"
#include "python/tapes.h"
#include "runtime/runner.h"
#include "runtime/timeline.h"
#include "vm/chain.h"

namespace dvm {
namespace {

// A Python object that shares a C++ one.
template <class T>
struct Holder {
  PyObject_HEAD std::shared_ptr<T> held;

  static inline PyTypeObject* type;

  static std::shared_ptr<T>& of(PyObject* self) { return reinterpret_cast<Holder*>(self)->held; }

  static PyObject* make(std::shared_ptr<T> held) {
    PyObject* self = own(PyType_GenericAlloc(type, 0)).release();
    new (&of(self)) std::shared_ptr<T>(std::move(held));
    return self;
  }

  static void free(PyObject* self) {
    of(self).~shared_ptr();
    PyObject_Free(self);
    Py_DECREF(type);
  }

  static Owned define(const char* name, PyType_Slot* slots) {
    PyType_Spec spec{name, sizeof(Holder), 0, Py_TPFLAGS_DEFAULT, slots};
    type = reinterpret_cast<PyTypeObject*>(own(PyType_FromSpec(&spec)).release());
    return share(reinterpret_cast<PyObject*>(type));
  }
};

void expect(bool holds, const std::string& what) {
  if (!holds) throw Error{Error::kTypeError, "expected " + what};
}

// ---- Kernel

std::shared_ptr<Kernel> kernel_of(PyObject* object) {
  expect(Py_TYPE(object) == Holder<Kernel>::type, "a Kernel");
  return Holder<Kernel>::of(object);
}

Use use_named(const std::string& name) {
  expect(name == "jit" || name == "plain" || name == "library", "'jit', 'plain' or 'library'");
  return name == "jit" ? Use::kJit : name == "plain" ? Use::kPlain : Use::kWithLibrary;
}

PyObject* new_kernel(PyTypeObject*, PyObject* args, PyObject*) {
  PyObject* bytecode;
  const char *name, *set, *use = "jit";
  if (!PyArg_ParseTuple(args, "sSs|s", &name, &bytecode, &set, &use)) return nullptr;
  return translating_errors(name, [&] {
    const size_t bytes = PyBytes_Size(bytecode);
    if (!bytes || bytes % sizeof(int64_t)) throw Error{Error::kValueError, "invalid bytecode: cut short"};
    std::vector<int64_t> words(bytes / sizeof(int64_t));
    std::memcpy(words.data(), PyBytes_AsString(bytecode), bytes);
    Kernel kernel{decode(instruction_set_named(set), words.data(), words.size(), use_named(use)), name};
    return Holder<Kernel>::make(std::make_shared<Kernel>(std::move(kernel)));
  });
}

Symbol to_symbol(PyObject* number) { return host::read_number(to_host(number), host::Attribute::kValue).value; }

// The tensors follow two other arguments.
Arguments with_tensors(const Kernel& kernel, PyObject* const* args, Py_ssize_t count, const char* leading) {
  const std::vector<TensorInfo>& tensors = kernel.program.tensors;
  if (size_t(count) != 2 + tensors.size())
    expect(false, leading + (" and " + std::to_string(tensors.size())) + " tensors");
  Arguments arguments;
  if (host::profiler_is_running()) arguments.profiled.emplace();
  for (size_t t = 0; t < tensors.size(); ++t) {
    arguments.add(host::view_tensor(to_host(args[2 + t]), t, tensors[t].dtype, tensors[t].written, arguments.copies));
    if (arguments.profiled) arguments.profiled->push_back(to_host(share(args[2 + t])));
  }
  return arguments;
}

Arguments for_the_vm(const Kernel& kernel, PyObject* const* args, Py_ssize_t count) {
  const Program& program = kernel.program;
  Arguments arguments = with_tensors(kernel, args, count, "sizes, scalars");
  arguments.sizes = vector_of(args[0], to_integer);
  const std::vector<Symbol> scalars = vector_of(args[1], to_symbol);
  if (arguments.sizes.size() != size_t(program.size_count) || scalars.size() != program.scalars.size())
    expect(false,
           std::to_string(program.size_count) + " sizes and " + std::to_string(program.scalars.size()) + " scalars");
  for (size_t s = 0; s < scalars.size(); ++s) arguments.scalars.push_back(to_scalar(scalars[s], program.scalars[s]));
  return arguments;
}

Library library_of(PyObject* description) {
  PyObject* kernel;
  long long wrapper, set_prof_enabled, tile, threads, layout;
  const char* key;
  expect(PyTuple_Check(description), "a library");
  if (!PyArg_ParseTuple(description, "OLLy(LLL)", &kernel, &wrapper, &set_prof_enabled, &key, &tile, &threads, &layout))
    throw PythonError{};
  return {kernel_of(kernel),
          reinterpret_cast<Wrapper>(wrapper),
          reinterpret_cast<void (*)(uint8_t)>(set_prof_enabled),
          key,
          {tile, threads, layout, nullptr}};
}

PyObject* launch_on_vm(Kernel& kernel, PyObject* const* args, Py_ssize_t count) {
  launch(kernel, kernel.cache, for_the_vm(kernel, args, count));
  Py_RETURN_NONE;
}

PyObject* describe_tiling(Kernel& kernel, PyObject* const* args, Py_ssize_t count) {
  const Arguments arguments = for_the_vm(kernel, args, count);
  const auto tiling = tiling_for(kernel.program, kernel.cache, arguments.sizes.data(), arguments.layouts.data(), 0);
  return Py_BuildValue("{s:i,s:L,s:L}", "across", tiling->across, "bands", static_cast<long long>(tiling->bands),
                       "chunks", static_cast<long long>(tiling->chunks));
}

PyObject* describe_chains(Kernel& kernel, PyObject* const*, Py_ssize_t) {
  const auto& chains = kernel.program.chains;
  return tuple_of(
             chains.size(),
             [&](size_t c) {
               return own(Py_BuildValue("(ni)", Py_ssize_t(chains[c]->members().size()), chains[c]->compiled_loops()));
             })
      .release();
}

PyObject* use_library(Kernel& kernel, PyObject* const* args, Py_ssize_t count) {
  expect(count == 1, "a library");
  Library library = library_of(args[0]);
  const auto alike = [](const TensorInfo& a, const TensorInfo& b) {
    return a.dtype == b.dtype && a.written == b.written;
  };
  const std::vector<TensorInfo>&ours = kernel.program.tensors, &theirs = library.kernel->program.tensors;
  expect(std::equal(ours.begin(), ours.end(), theirs.begin(), theirs.end(), alike), "a library for the same tensors");
  kernel.library = std::make_shared<const Library>(std::move(library));
  Py_RETURN_NONE;
}

PyObject* divert(Kernel& kernel, PyObject* const* args, Py_ssize_t count) {
  expect(count == 1, "True or False");
  kernel.is_diverted = checked(PyObject_IsTrue(args[0]));
  Py_RETURN_NONE;
}

template <PyObject* (*Method)(Kernel&, PyObject* const*, Py_ssize_t)>
PyObject* kernel_method(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Kernel& kernel = *Holder<Kernel>::of(self);
  return translating_errors(kernel.name.c_str(), [&] { return Method(kernel, args, count); });
}

PyMethodDef kernel_methods[] = {
    fast("launch", kernel_method<launch_on_vm>),    fast("tiling", kernel_method<describe_tiling>),
    fast("chains", kernel_method<describe_chains>), fast("use_library", kernel_method<use_library>),
    fast("divert", kernel_method<divert>),          {}};

PyType_Slot kernel_slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_kernel)},
                              {Py_tp_dealloc, reinterpret_cast<void*>(Holder<Kernel>::free)},
                              {Py_tp_methods, kernel_methods},
                              {}};

// ---- Runner

PyObject* new_runner(PyTypeObject*, PyObject* args, PyObject*) {
  return translating_errors(
      "dvm", [&] { return Holder<Runner>::make(std::make_shared<Runner>(describe(args, kernel_of).at(0))); });
}

PyObject* run_boxed(PyObject* self, PyObject* args, PyObject*) {
  PyObject* list;
  if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &list)) return nullptr;
  return translating_errors("dvm", [&] {
    std::vector<host::Object> inputs(PyList_Size(list));
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = to_host(share(PyList_GetItem(list, i)));
    checked(PyList_SetSlice(list, 0, inputs.size(), nullptr));
    return from_host(Holder<Runner>::of(self)->run(std::move(inputs))).release();
  });
}

PyObject* run(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return translating_errors("dvm", [&] {
    std::vector<host::Object> inputs(count);
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = to_host(share(args[i]));
    return from_host(Holder<Runner>::of(self)->run(std::move(inputs))).release();
  });
}

PyMethodDef runner_methods[] = {fast("run", run), {}};

PyType_Slot runner_slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_runner)},
                              {Py_tp_dealloc, reinterpret_cast<void*>(Holder<Runner>::free)},
                              {Py_tp_call, reinterpret_cast<void*>(run_boxed)},
                              {Py_tp_methods, runner_methods},
                              {}};

// ---- The module

PyObject* launch_library(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return translating_errors("dvm", [&] {
    expect(count >= 2, "a library, symbols and tensors");
    const Library library = library_of(args[0]);
    Kernel& kernel = *library.kernel;
    return translating_errors(kernel.name.c_str(), [&] {
      Arguments arguments = with_tensors(kernel, args, count, "a library, symbols");
      arguments.symbols = vector_of(args[1], to_symbol);
      launch(library, kernel.cache, arguments);
      Py_RETURN_NONE;
    });
  });
}

PyObject* overlaps(PyObject*, PyObject* args) {
  PyObject* inputs;
  const char* is_written;
  Py_ssize_t count;
  if (!PyArg_ParseTuple(args, "O!y#", &PyTuple_Type, &inputs, &is_written, &count)) return nullptr;
  return translating_errors("dvm", [&] {
    expect(count == PyTuple_Size(inputs), "a flag for each input");
    const std::vector<Overlap> found = find_overlaps(vector_of(inputs, extent_of), is_written);
    return tuple_of(found.size(), [&](size_t i) { return tuple_of(found[i].data(), found[i].size()); }).release();
  });
}

PyObject* time_shares(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return translating_errors("dvm", [&] {
    expect(count == 2 && !Timeline::current, "a number of threads and a function, and no timing under way");
    Timeline timeline(std::max<int64_t>(to_integer(args[0]), 1));
    own(PyObject_CallNoArgs(args[1]));
    const auto describe_step = [&](size_t s) {
      const Timeline::Step& step = timeline.steps[s];
      const Owned launches = tuple_of(step.launches.size(), [&](size_t l) {
        return tuple_of(step.launches[l].size(),
                        [&](size_t m) { return own(PyFloat_FromDouble(step.launches[l][m])); });
      });
      return own(Py_BuildValue("(sdO)", step.name.c_str(), step.seconds, launches.get()));
    };
    return tuple_of(timeline.steps.size(), describe_step).release();
  });
}

template <void (*Set)(int64_t)>
PyObject* setter(PyObject*, PyObject* number) {
  return translating_errors("dvm", [&] { return Set(to_integer(number)), Py_NewRef(Py_None); });
}

PyMethodDef functions[] = {
    fast("launch_library", launch_library),
    fast("play_tape", play_tape),
    fast("time_shares", time_shares),
    {"overlaps", overlaps, METH_VARARGS, nullptr},
    {"set_cpu_quota", setter<set_cpu_quota>, METH_O, nullptr},
    {"assume_cores", setter<assume_cores>, METH_O, nullptr},
    {"pool_threads", [](PyObject*, PyObject*) { return PyLong_FromLongLong(pool_threads()); }, METH_NOARGS, nullptr},
    {"arena_bytes", [](PyObject*, PyObject*) { return PyLong_FromLongLong(idle_arena_bytes()); }, METH_NOARGS,
     "arena_bytes()\n--\n\nThe bytes that compiled graphs keep between calls for their intermediate values."},
    {"empty_cache", [](PyObject*, PyObject*) { return empty_idle_arenas(), Py_NewRef(Py_None); }, METH_NOARGS,
     "empty_cache()\n--\n\nGive back the memory that `arena_bytes` counts. The next call takes what it needs again."},
    {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "dvm_fusion._vm", nullptr, -1, functions, {}, {}, {}, {}};

Owned describe_opcode(const Opcode& opcode) {
  std::string sources;
  for (const Type type : opcode.sources)
    if (type != Type::kNone) sources += char(type);
  const bool has_dtype = opcode.kind == Kind::kLoad || opcode.kind == Kind::kStore;
  return own(Py_BuildValue("(sCss)", opcode.name, int(opcode.result), sources.c_str(),
                           has_dtype ? dtype_name(opcode.dtype) : ""));
}

Owned describe_microkernels(const InstructionSet& set) {
  const std::vector<const Microkernel*> rows = microkernels_of(set);
  return tuple_of(rows.size(), [&](size_t r) {
    const Microkernel& row = *rows[r];
    return own(Py_BuildValue("(ssii)", row.name, dtype_name(row.operands), int(row.nr), int(row.kr)));
  });
}

}  // namespace
}  // namespace dvm

PyMODINIT_FUNC PyInit__vm() {
  using namespace dvm;
  return translating_errors("dvm", [] {
    connect_to_torch();
    Owned module = own(PyModule_Create(&definition));
    checked(PyModule_AddFunctions(module.get(), recording_functions));
    const auto offer = [&](const char* name, Owned value) {
      checked(PyModule_AddObjectRef(module.get(), name, value.get()));
    };
    const auto text = [](const char* utf8) { return own(PyUnicode_FromString(utf8)); };
    const auto& sets = processor().instruction_sets;
    const OpcodeTable& table = sets.front().table;
    offer("Kernel", Holder<Kernel>::define("dvm_fusion._vm.Kernel", kernel_slots));
    offer("Runner", Holder<Runner>::define("dvm_fusion._vm.Runner", runner_slots));
    offer("INSTRUCTION_SETS", tuple_of(sets.size(), [&](size_t i) { return text(sets[i].name); }));
    offer("OPCODES", tuple_of(table.count, [&](size_t i) { return describe_opcode(table.opcodes[i]); }));
    offer("DTYPES", tuple_of(kDTypes, [&](size_t i) { return text(dtype_name(DType(i))); }));
    offer("IndexOutOfRange", share(index_error()));
    offer("MAX_AXES", own(PyLong_FromLong(kMaxAxes)));
    offer("GEMV_COLUMNS", own(PyLong_FromLong(kGemvColumns)));
    offer("QUANTIZED_GEMV_COLUMNS", own(PyLong_FromLong(kQuantizedGemvColumns)));
    offer("MICROKERNELS", tuple_of(sets.size(), [&](size_t i) { return describe_microkernels(sets[i]); }));
    return module.release();
  });
}
