#include "python/torch.h"

#include <dlfcn.h>

#include <algorithm>

#include "third_party/dlpack.h"

namespace dvm {
namespace {

constexpr DLDataTypeCode kTypeCodes[kDTypes] = {kDLBool,  kDLUInt,  kDLInt,           kDLInt,
                                                kDLInt,   kDLInt,   kDLFloat,         kDLBfloat,
                                                kDLFloat, kDLFloat, kDLFloat8_e4m3fn, kDLFloat8_e5m2};

const DLPackExchangeAPI* exchange;
PyObject *tensor_type, *is_neg, *empty_strided, *reinterpret, *inference_mode_enabled, *dtypes[kDTypes];
PyObject *profiler_globals, *profiler_flag, *fast_range, *any_range;

// Tensors are read through torch's stable C interface. DLPack would ask for a pointer to write through, which counts
// as a change of a frozen weight.
template <class Result>
using Getter = int32_t (*)(void* tensor, Result* result);
Getter<int64_t> get_dim, get_storage_offset;
Getter<int64_t*> get_sizes, get_strides;
Getter<int32_t> get_dtype, get_layout, get_device_type, get_device_index;
Getter<void*> get_const_data, get_mutable_data;
bool (*has_observers)();  // of torch's RecordFunction, as torch_npu's profiler is one
size_t (*element_size)(int32_t dtype);
int32_t strided_code, cpu_code, npu_code, dtype_codes[kDTypes];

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
  npu_code = code("device_type_privateuse1");
  find(has_observers, "_ZN2at12hasCallbacksEv");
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

// Torch has asked the cpuinfo library.
void describe_this_processor() {
  const Owned found = call(Owned(imported("torch.cpu", "get_capabilities")).get());
  const Owned items = own(PyList_AsTuple(own(PyMapping_Items(found.get())).get()));
  std::set<std::string> features;
  int64_t l2_bytes = 0;
  for (PyObject* item : vector_of(items.get(), [](PyObject* each) { return each; })) {
    const std::string name = to_string(PyTuple_GetItem(item, 0));
    if (PyTuple_GetItem(item, 1) == Py_True) features.insert(name);
    if (name == "l2_cache_size") l2_bytes = to_integer(PyTuple_GetItem(item, 1));
  }
  describe_processor(std::move(features), l2_bytes);
}

}  // namespace

void connect_to_torch() {
  describe_this_processor();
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
  fast_range = imported("torch._C._profiler", "_RecordFunctionFast");
  any_range = imported("torch.profiler", "record_function");

#if defined(__APPLE__)
  void* library = dlopen("libtorch_cpu.dylib", RTLD_LAZY | RTLD_NOLOAD);
#else
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
#endif
  if (!library) library = RTLD_DEFAULT;
  connect_to_tensors(library);
  connect_to_threads(library);
}

void host::release(Opaque* object) { Py_DECREF(from_host(object)); }

host::Object host::share(Opaque* object) { return to_host(dvm::share(from_host(object))); }

Operand host::view_tensor(Opaque* tensor, size_t position, DType dtype, bool written, std::vector<Object>& copies) {
  PyObject* const object = from_host(tensor);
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
  // This comes before the memory is asked for: inside `fuse`, the call has a deferred tensor computed.
  const bool is_negated = call(is_neg, object).get() == Py_True;
  const Layout layout = layout_of(object);
  if (std::count(layout.sizes, layout.sizes + layout.rank, 0)) return {nullptr, layout};
  void* const data = memory_of(object, written);
  if (!data) refuse(Error::kValueError, "has no memory of its own: it is fake, freed or a wrapper");
  // The memory of a lazily negated view holds the opposite values. A negated copy of it stands in.
  if (is_negated) {
    if (written) refuse(Error::kValueError, "is written, but is a negated view");
    const Owned memory =
        own(PyObject_CallMethod(object, "as_strided", "(L)(i)", static_cast<long long>(span_of(layout)), 1));
    copies.push_back(to_host(own(PyObject_CallMethod(memory.get(), "resolve_neg", nullptr))));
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

bool describe_tensor(PyObject* object, FormatOf format_of, std::vector<int64_t>& numbers) {
  if (!is_strided(object)) return false;
  const auto [rank, sizes, strides] = layout_of(object);
  const int32_t device = get(get_device_type, object);
  const int64_t format = device == npu_code ? format_of(handle_of(object)) : 0;
  numbers.insert(numbers.end(), {rank, get(get_dtype, object), device, get(get_device_index, object), format});
  numbers.insert(numbers.end(), sizes, sizes + rank);
  numbers.insert(numbers.end(), strides, strides + rank);
  return true;
}

bool host::has_layout(Opaque* tensor, const Layout& layout) {
  PyObject* const object = from_host(tensor);
  if (!is_strided(object)) throw Error{Error::kTypeError, "expected a tensor"};
  const Layout real = layout_of(object);
  if (!std::equal(layout.sizes, layout.sizes + layout.rank, real.sizes, real.sizes + real.rank)) return false;
  for (int d = 0; d < layout.rank; ++d)
    if (layout.sizes[d] > 1 && layout.strides[d] != real.strides[d]) return !span_of(layout);
  return true;
}

host::Object host::empty_tensor(const Layout& layout, DType dtype) {
  const Owned shape = tuple_of(layout.sizes, layout.rank), strides = tuple_of(layout.strides, layout.rank);
  return to_host(call(empty_strided, shape.get(), strides.get(), dtypes[int(dtype)]));
}

host::Object host::view_of(Opaque* base, const Layout& layout, int64_t offset) {
  const Owned shape = tuple_of(layout.sizes, layout.rank), strides = tuple_of(layout.strides, layout.rank);
  return to_host(
      call(reinterpret, from_host(base), shape.get(), strides.get(), own(PyLong_FromLongLong(offset)).get()));
}

Number host::read_number(Opaque* source, Attribute attribute, int dimension) {
  PyObject* const object = from_host(source);
  if (attribute == Attribute::kValue) {
    if (PyFloat_Check(object)) return Number::real(PyFloat_AsDouble(object));
    return {PyBool_Check(object) ? Number::kBool : Number::kInteger, Number::integer(to_integer(object)).value};
  }
  if (!is_strided(object) || dimension >= layout_of(object).rank)
    throw Error{Error::kTypeError, "expected a tensor with a dimension " + std::to_string(dimension)};
  return Number::integer(get(attribute == Attribute::kSize ? get_sizes : get_strides, object)[dimension]);
}

host::Object host::tensor_over(const Operand& memory, DType dtype, std::shared_ptr<void> owner) {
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
  return to_host(own(static_cast<PyObject*>(tensor)));
}

void* host::data_of(Opaque* tensor) { return get(get_mutable_data, from_host(tensor)); }

bool host::in_inference_mode() { return call(inference_mode_enabled).get() == Py_True; }

static bool torchs_profiler_is_running() { return PyDict_GetItem(profiler_globals, profiler_flag) == Py_True; }

bool host::profiler_is_running() { return torchs_profiler_is_running() || has_observers(); }

host::ProfilerRange::ProfilerRange(const std::string& name, const std::vector<Object>& tensors,
                                   const char* description) {
  const Owned inputs = tuple_of(
      tensors.size(), [&](size_t t) { return dvm::share(tensors[t] ? from_host(tensors[t].get()) : Py_None); });
  const Owned keywords = own(description ? Py_BuildValue("{s:s}", "tensors", description) : PyDict_New());
  const Owned text = own(PyUnicode_FromString(name.c_str()));
  // The fast kind of range is seen by torch's own profiler alone.
  Owned range = torchs_profiler_is_running() ? call(fast_range, text.get(), inputs.get(), keywords.get())
                                             : call(any_range, text.get());
  own(PyObject_CallMethod(range.get(), "__enter__", nullptr));
  range_ = to_host(std::move(range));
}

host::ProfilerRange::~ProfilerRange() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  Py_XDECREF(PyObject_CallMethod(from_host(range_.get()), "__exit__", "OOO", Py_None, Py_None, Py_None));
  PyErr_Restore(type, value, traceback);
}

}  // namespace dvm
