#include "torch_bridge.h"

#include <dlfcn.h>
#include <pthread.h>

namespace dvm {
namespace {

// The parts of DLPack 1.x that are used here.
struct DLTensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

struct DLPackExchange {
  uint32_t major, minor;
  void* previous;
  void* unused[3];
  int (*view)(void* object, DLTensor* out);
};

constexpr int32_t kDLCPU = 1;
constexpr uint8_t kDLCodes[kDTypes] = {6, 1, 0, 0, 0, 0, 2, 4, 2, 2};

const DLPackExchange* exchange;
ParallelFor parallel_for;
int32_t (*get_thread_count)(uint32_t*);
PyObject *tensor_type, *is_neg, *profiler_globals, *profiler_flag, *record_function;

Owned imported(const char* module, const char* name) {
  return own(PyObject_GetAttrString(own(PyImport_ImportModule(module)).get(), name));
}

std::string attribute_text(PyObject* object, const char* name) {
  const Owned text = own(PyObject_Str(own(PyObject_GetAttrString(object, name)).get()));
  const char* utf8 = PyUnicode_AsUTF8AndSize(text.get(), nullptr);
  if (!utf8) throw PythonError{};
  return utf8;
}

}  // namespace

void connect_to_torch() {
  tensor_type = imported("torch", "Tensor").release();
  is_neg = own(PyObject_GetAttrString(tensor_type, "is_neg")).release();
  const Owned capsule = own(PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__"));
  exchange = static_cast<const DLPackExchange*>(PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api"));
  if (!exchange) throw PythonError{};
  if (exchange->major != 1 || !exchange->view) throw Error{Error::kValueError, "this torch has an unknown DLPack interface"};

  profiler_globals = imported("torch.autograd.profiler", "__dict__").release();
  profiler_flag = own(PyUnicode_InternFromString("_is_profiler_enabled")).release();
  record_function = imported("torch._C._profiler", "_RecordFunctionFast").release();

#if defined(__APPLE__)
  void* library = dlopen("libtorch_cpu.dylib", RTLD_LAZY | RTLD_NOLOAD);
#else
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
#endif
  parallel_for = reinterpret_cast<ParallelFor>(dlsym(library ? library : RTLD_DEFAULT, "torch_parallel_for"));
  get_thread_count = reinterpret_cast<decltype(get_thread_count)>(dlsym(library ? library : RTLD_DEFAULT, "torch_get_num_threads"));
  if (!parallel_for && PyErr_WarnEx(PyExc_RuntimeWarning, "torch's thread pool was not found: kernels run on one thread", 1))
    throw PythonError{};
  pthread_atfork(nullptr, nullptr, [] { parallel_for = nullptr; });
}

ParallelFor torch_threads() { return parallel_for; }

int64_t torch_thread_count() {
  uint32_t count = 1;
  return parallel_for && get_thread_count && !get_thread_count(&count) && count ? count : 1;
}

TensorView view_tensor(PyObject* object, size_t position, const TensorInfo& expected) {
  const auto refuse = [&](Error::Class type, const std::string& problem) {
    throw Error{type, "tensor " + std::to_string(position) + " " + problem};
  };
  if (!PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(tensor_type)))
    refuse(Error::kTypeError, "is a " + attribute_text(reinterpret_cast<PyObject*>(Py_TYPE(object)), "__name__") + ", not a Tensor");
  TensorView view{};
  DLTensor tensor;
  const bool viewed = exchange->view(object, &tensor) == 0;
  if (!viewed) PyErr_Clear();
  if (!viewed || tensor.device_type != kDLCPU)
    refuse(Error::kValueError, "must be a dense CPU tensor, but is " + attribute_text(object, "layout") + " " +
                                   attribute_text(object, "dtype") + " on " + attribute_text(object, "device"));
  const int bytes = dtype_bytes(expected.dtype);
  if (tensor.code != kDLCodes[int(expected.dtype)] || tensor.bits != 8 * bytes || tensor.lanes != 1)
    refuse(Error::kTypeError, "has dtype " + attribute_text(object, "dtype") + ", not torch." + dtype_name(expected.dtype));
  bool empty = false;
  for (int d = 0; d < tensor.ndim; ++d) empty |= tensor.shape[d] == 0;
  if (!tensor.data && !empty) refuse(Error::kValueError, "has no memory of its own: it is fake, freed or a wrapper");
  view.layout = {tensor.ndim, tensor.shape, tensor.strides};
  // DLPack drops the bit that marks a lazily negated view. A negated copy of its memory stands in.
  if (!empty && own(PyObject_CallFunctionObjArgs(is_neg, object, nullptr)).get() == Py_True) {
    if (expected.written) refuse(Error::kValueError, "is written, but is a negated view");
    long long span = 1;
    for (int d = 0; d < tensor.ndim; ++d) span += (tensor.shape[d] - 1) * tensor.strides[d];
    const Owned memory = own(PyObject_CallMethod(object, "as_strided", "(L)(i)", span, 1));
    view.copy = own(PyObject_CallMethod(memory.get(), "resolve_neg", nullptr));
    if (exchange->view(view.copy.get(), &tensor)) throw PythonError{};
  }
  view.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  return view;
}

bool profiler_is_running() { return PyDict_GetItem(profiler_globals, profiler_flag) == Py_True; }

ProfilerRange::ProfilerRange(PyObject* name, PyObject* const* tensors, size_t count, const char* description) {
  const Owned inputs = own(PyTuple_New(count));
  for (size_t t = 0; t < count; ++t) PyTuple_SetItem(inputs.get(), t, Py_NewRef(tensors[t]));
  const Owned keywords = own(description ? Py_BuildValue("{s:s}", "tensors", description) : PyDict_New());
  Owned range = own(PyObject_CallFunctionObjArgs(record_function, name, inputs.get(), keywords.get(), nullptr));
  own(PyObject_CallMethod(range.get(), "__enter__", nullptr));
  range_ = std::move(range);
}

ProfilerRange::~ProfilerRange() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  Py_XDECREF(PyObject_CallMethod(range_.get(), "__exit__", "OOO", Py_None, Py_None, Py_None));
  PyErr_Restore(type, value, traceback);
}

}  // namespace dvm
