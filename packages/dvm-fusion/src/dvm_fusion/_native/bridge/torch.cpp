#include "bridge/torch.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>

#include "third_party/dlpack.h"
#include "vm/team.h"

namespace dvm {
namespace {

constexpr DLDataTypeCode kTypeCodes[kDTypes] = {kDLBool, kDLUInt,  kDLInt,    kDLInt,   kDLInt,
                                                kDLInt,  kDLFloat, kDLBfloat, kDLFloat, kDLFloat};

const DLPackExchangeAPI* exchange;
ParallelFor parallel_for;
int32_t (*get_thread_count)(uint32_t*);
PyObject *tensor_type, *is_neg, *empty_strided, *reinterpret, *inference_mode_enabled, *dtypes[kDTypes];
PyObject *profiler_globals, *profiler_flag, *record_function;

PyObject* imported(const char* module, const char* name) {
  return own(PyObject_GetAttrString(own(PyImport_ImportModule(module)).get(), name)).release();
}

std::string attribute_text(PyObject* object, const char* name) {
  return to_string(own(PyObject_Str(own(PyObject_GetAttrString(object, name)).get())).get());
}

bool is_tensor(PyObject* object) { return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(tensor_type)); }

DLTensor described(PyObject* tensor) {
  if (!is_tensor(tensor)) throw Error{Error::kTypeError, "expected a tensor"};
  DLTensor description;
  if (exchange->dltensor_from_py_object_no_sync(tensor, &description)) throw PythonError{};
  return description;
}

int64_t thread_count() {
  uint32_t count = 1;
  return parallel_for && get_thread_count && !get_thread_count(&count) && count ? Callers::share_of(count) : 1;
}

}  // namespace

void connect_to_torch() {
  tensor_type = imported("torch", "Tensor");
  is_neg = own(PyObject_GetAttrString(tensor_type, "is_neg")).release();
  inference_mode_enabled = imported("torch", "is_inference_mode_enabled");
  for (int d = 0; d < kDTypes; ++d) dtypes[d] = imported("torch", dtype_name(DType(d)));
  // These cost half as much as torch.empty_strided and as_strided, which go through the dispatcher.
  empty_strided = imported("torch._C._dynamo.guards", "_empty_strided_cpu");
  reinterpret = imported("torch._C._dynamo.guards", "_reinterpret_tensor");

  const Owned capsule = own(PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__"));
  exchange = static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api"));
  if (!exchange) throw PythonError{};
  if (exchange->header.version.major != DLPACK_MAJOR_VERSION || !exchange->dltensor_from_py_object_no_sync)
    throw Error{Error::kValueError, "this torch has an unknown DLPack interface"};

  profiler_globals = imported("torch.autograd.profiler", "__dict__");
  profiler_flag = own(PyUnicode_InternFromString("_is_profiler_enabled")).release();
  record_function = imported("torch._C._profiler", "_RecordFunctionFast");

#if defined(__APPLE__)
  void* library = dlopen("libtorch_cpu.dylib", RTLD_LAZY | RTLD_NOLOAD);
#else
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
#endif
  if (!library) library = RTLD_DEFAULT;
  parallel_for = reinterpret_cast<ParallelFor>(dlsym(library, "torch_parallel_for"));
  get_thread_count = reinterpret_cast<decltype(get_thread_count)>(dlsym(library, "torch_get_num_threads"));
  if (!parallel_for)
    checked(PyErr_WarnEx(PyExc_RuntimeWarning, "torch's thread pool was not found: kernels run on one thread", 1));
  pthread_atfork(nullptr, nullptr, [] { parallel_for = nullptr; });
}

Execution on_torch_threads() { return Team::or_else({parallel_for, thread_count}); }

Operand view_tensor(PyObject* object, size_t position, DType dtype, bool written, std::vector<Owned>& copies) {
  const auto refuse = [&](Error::Class type, const std::string& problem) {
    throw Error{type, "tensor " + std::to_string(position) + " " + problem};
  };
  if (!is_tensor(object))
    refuse(Error::kTypeError,
           "is a " + attribute_text(reinterpret_cast<PyObject*>(Py_TYPE(object)), "__name__") + ", not a Tensor");
  DLTensor tensor;
  const bool viewed = exchange->dltensor_from_py_object_no_sync(object, &tensor) == 0;
  if (!viewed) PyErr_Clear();
  if (!viewed || tensor.device.device_type != kDLCPU)
    refuse(Error::kValueError, "must be a dense CPU tensor, but is " + attribute_text(object, "layout") + " " +
                                   attribute_text(object, "dtype") + " on " + attribute_text(object, "device"));
  if (tensor.dtype.code != kTypeCodes[int(dtype)] || tensor.dtype.bits != 8 * dtype_bytes(dtype) ||
      tensor.dtype.lanes != 1)
    refuse(Error::kTypeError, "has dtype " + attribute_text(object, "dtype") + ", not torch." + dtype_name(dtype));
  const Layout layout{tensor.ndim, tensor.shape, tensor.strides};
  const bool empty = std::count(layout.sizes, layout.sizes + layout.rank, 0);
  if (!tensor.data && !empty) refuse(Error::kValueError, "has no memory of its own: it is fake, freed or a wrapper");
  // DLPack drops the bit that marks a lazily negated view. A negated copy of its memory stands in.
  if (!empty && call(is_neg, object).get() == Py_True) {
    if (written) refuse(Error::kValueError, "is written, but is a negated view");
    const Owned memory =
        own(PyObject_CallMethod(object, "as_strided", "(L)(i)", static_cast<long long>(span_of(layout)), 1));
    copies.push_back(own(PyObject_CallMethod(memory.get(), "resolve_neg", nullptr)));
    return {data_of(copies.back().get()), layout};
  }
  return {static_cast<char*>(tensor.data) + tensor.byte_offset, layout};
}

bool has_layout(PyObject* object, const Layout& layout) {
  const DLTensor tensor = described(object);
  if (!std::equal(layout.sizes, layout.sizes + layout.rank, tensor.shape, tensor.shape + tensor.ndim)) return false;
  for (int d = 0; d < layout.rank; ++d)
    if (layout.sizes[d] > 1 && layout.strides[d] != tensor.strides[d]) return !span_of(layout);
  return true;
}

Owned empty_tensor(PyObject* shape, PyObject* strides, DType dtype) {
  return call(empty_strided, shape, strides, dtypes[int(dtype)]);
}

Owned reinterpret_tensor(PyObject* base, PyObject* shape, PyObject* strides, int64_t offset) {
  return call(reinterpret, base, shape, strides, own(PyLong_FromLongLong(offset)).get());
}

Owned tensor_over(const Operand& memory, DType dtype, std::shared_ptr<void> owner) {
  struct Managed : DLManagedTensorVersioned {
    std::shared_ptr<void> owner;
    std::vector<int64_t> sizes, strides;
  };
  const auto [rank, sizes, strides] = memory.layout;
  auto* managed = new Managed{{}, std::move(owner), {sizes, sizes + rank}, {strides, strides + rank}};
  managed->version = exchange->header.version;
  managed->deleter = [](DLManagedTensorVersioned* self) { delete static_cast<Managed*>(self); };
  const DLDataType type{uint8_t(kTypeCodes[int(dtype)]), uint8_t(8 * dtype_bytes(dtype)), 1};
  managed->dl_tensor = {memory.data, {kDLCPU, 0}, rank, type, managed->sizes.data(), managed->strides.data(), 0};
  void* tensor;
  if (exchange->managed_tensor_to_py_object_no_sync(managed, &tensor)) throw PythonError{};
  return own(static_cast<PyObject*>(tensor));
}

void* data_of(PyObject* object) {
  const DLTensor tensor = described(object);
  return static_cast<char*>(tensor.data) + tensor.byte_offset;
}

bool in_inference_mode() { return call(inference_mode_enabled).get() == Py_True; }

bool profiler_is_running() { return PyDict_GetItem(profiler_globals, profiler_flag) == Py_True; }

ProfilerRange::ProfilerRange(PyObject* name, PyObject* tensors, const char* description) {
  const Owned keywords = own(description ? Py_BuildValue("{s:s}", "tensors", description) : PyDict_New());
  Owned range = call(record_function, name, tensors, keywords.get());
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
