#include "bridge/torch.h"

#include <dlfcn.h>

#include <algorithm>

#include "third_party/dlpack.h"

namespace dvm {
namespace {

constexpr DLDataTypeCode kTypeCodes[kDTypes] = {kDLBool, kDLUInt,  kDLInt,    kDLInt,   kDLInt,
                                                kDLInt,  kDLFloat, kDLBfloat, kDLFloat, kDLFloat};

const DLPackExchangeAPI* exchange;
PyObject *tensor_type, *is_neg, *empty_strided, *reinterpret, *inference_mode_enabled, *dtypes[kDTypes];
PyObject *profiler_globals, *profiler_flag, *record_function;

// Tensors are read through torch's stable C interface. DLPack would ask for a pointer to write through, which counts
// as a change of a frozen weight.
template <class Result>
using Getter = int32_t (*)(void* tensor, Result* result);
Getter<int64_t> get_dim, get_storage_offset;
Getter<int64_t*> get_sizes, get_strides;
Getter<int32_t> get_dtype, get_layout, get_device_type, get_device_index;
Getter<void*> get_const_data, get_mutable_data;
size_t (*element_size)(int32_t dtype);
int32_t strided_code, cpu_code, dtype_codes[kDTypes];

// The interface takes the address of an at::Tensor, which follows the header of its Python object.
void* handle_of(PyObject* tensor) { return tensor + 1; }

template <class Result>
Result get(Getter<Result> getter, PyObject* tensor) {
  Result result;
  if (getter(handle_of(tensor), &result)) throw Error{Error::kValueError, "a tensor has no plain memory or sizes"};
  return result;
}

Layout layout_of(PyObject* tensor) {
  return {int(get(get_dim, tensor)), get(get_sizes, tensor), get(get_strides, tensor)};
}

// Null if it is fake, freed or a wrapper.
void* memory_of(PyObject* tensor, bool written) {
  void* const data = get(written ? get_mutable_data : get_const_data, tensor);
  const uintptr_t offset = get(get_storage_offset, tensor) * element_size(get(get_dtype, tensor));
  return reinterpret_cast<uintptr_t>(data) == offset ? nullptr : data;
}

void connect_to_tensors(void* library) {
  const auto find = [&](auto& function, const std::string& name) {
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(library, name.c_str()));
    if (!function) throw Error{Error::kValueError, "this torch has no " + name};
  };
  const auto code = [&](const std::string& name) {
    int32_t (*function)();
    return find(function, "aoti_torch_" + name), function();
  };
  find(get_dim, "aoti_torch_get_dim"), find(get_storage_offset, "aoti_torch_get_storage_offset");
  find(get_sizes, "aoti_torch_get_sizes"), find(get_strides, "aoti_torch_get_strides");
  find(get_dtype, "aoti_torch_get_dtype"), find(get_layout, "aoti_torch_get_layout");
  find(get_device_type, "aoti_torch_get_device_type"), find(get_device_index, "aoti_torch_get_device_index");
  find(get_const_data, "torch_get_const_data_ptr"), find(get_mutable_data, "torch_get_mutable_data_ptr");
  find(element_size, "aoti_torch_dtype_element_size");
  strided_code = code("layout_strided"), cpu_code = code("device_type_cpu");
  for (int d = 0; d < kDTypes; ++d) dtype_codes[d] = code(std::string("dtype_") + dtype_name(DType(d)));
  const Owned sample = call(tensor_type);
  if (*static_cast<void**>(handle_of(sample.get())) !=
      PyLong_AsVoidPtr(own(PyObject_GetAttrString(sample.get(), "_cdata")).get()))
    throw Error{Error::kValueError, "this torch lays its tensor objects out in an unknown way"};
}

PyObject* imported(const char* module, const char* name) {
  return own(PyObject_GetAttrString(own(PyImport_ImportModule(module)).get(), name)).release();
}

std::string attribute_text(PyObject* object, const char* name) {
  return to_string(own(PyObject_Str(own(PyObject_GetAttrString(object, name)).get())).get());
}

bool is_tensor(PyObject* object) { return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(tensor_type)); }

bool is_strided(PyObject* object) { return is_tensor(object) && get(get_layout, object) == strided_code; }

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
  if (exchange->header.version.major != DLPACK_MAJOR_VERSION)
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
  connect_to_tensors(library);
  connect_to_threads(library);
}

Operand view_tensor(PyObject* object, size_t position, DType dtype, bool written, std::vector<Owned>& copies) {
  const auto refuse = [&](Error::Class type, const std::string& problem) {
    throw Error{type, "tensor " + std::to_string(position) + " " + problem};
  };
  if (!is_tensor(object))
    refuse(Error::kTypeError,
           "is a " + attribute_text(reinterpret_cast<PyObject*>(Py_TYPE(object)), "__name__") + ", not a Tensor");
  if (!is_strided(object) || get(get_device_type, object) != cpu_code)
    refuse(Error::kValueError, "must be a dense CPU tensor, but is " + attribute_text(object, "layout") + " " +
                                   attribute_text(object, "dtype") + " on " + attribute_text(object, "device"));
  if (get(get_dtype, object) != dtype_codes[int(dtype)])
    refuse(Error::kTypeError, "has dtype " + attribute_text(object, "dtype") + ", not torch." + dtype_name(dtype));
  const Layout layout = layout_of(object);
  if (std::count(layout.sizes, layout.sizes + layout.rank, 0)) return {nullptr, layout};
  void* const data = memory_of(object, written);
  if (!data) refuse(Error::kValueError, "has no memory of its own: it is fake, freed or a wrapper");
  // The memory of a lazily negated view holds the opposite values. A negated copy of it stands in.
  if (call(is_neg, object).get() == Py_True) {
    if (written) refuse(Error::kValueError, "is written, but is a negated view");
    const Owned memory =
        own(PyObject_CallMethod(object, "as_strided", "(L)(i)", static_cast<long long>(span_of(layout)), 1));
    copies.push_back(own(PyObject_CallMethod(memory.get(), "resolve_neg", nullptr)));
    return {data_of(copies.back().get()), layout};
  }
  return {data, layout};
}

std::optional<Extent> extent_of(PyObject* object) {
  if (!is_strided(object)) return std::nullopt;
  const auto begin = reinterpret_cast<uintptr_t>(memory_of(object, false));
  if (!begin) return std::nullopt;
  return Extent{get(get_device_type, object) * 256 + get(get_device_index, object), begin,
                begin + span_of(layout_of(object)) * element_size(get(get_dtype, object))};
}

bool has_layout(PyObject* object, const Layout& layout) {
  if (!is_strided(object)) throw Error{Error::kTypeError, "expected a tensor"};
  const Layout real = layout_of(object);
  if (!std::equal(layout.sizes, layout.sizes + layout.rank, real.sizes, real.sizes + real.rank)) return false;
  for (int d = 0; d < layout.rank; ++d)
    if (layout.sizes[d] > 1 && layout.strides[d] != real.strides[d]) return !span_of(layout);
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

void* data_of(PyObject* object) { return get(get_mutable_data, object); }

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
