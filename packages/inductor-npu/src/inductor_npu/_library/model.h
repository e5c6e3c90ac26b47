// A model behind a C interface. The generated wrapper supplies its plan, and the checks of its arguments.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#if defined(__linux__)
#include <sys/auxv.h>
#endif

#include "_library/host.h"
#include "runtime/runner.h"
#include "runtime/stored.h"
#include "third_party/dlpack.h"

namespace dvm::library {

// In the order of DType.
constexpr DLDataType kDLTypes[kDTypes] = {{kDLBool, 8, 1},   {kDLUInt, 8, 1},          {kDLInt, 8, 1},
                                          {kDLInt, 16, 1},   {kDLInt, 32, 1},          {kDLInt, 64, 1},
                                          {kDLFloat, 16, 1}, {kDLBfloat, 16, 1},       {kDLFloat, 32, 1},
                                          {kDLFloat, 64, 1}, {kDLFloat8_e4m3fn, 8, 1}, {kDLFloat8_e5m2, 8, 1}};

[[noreturn]] inline void refuse(const std::string& problem) { throw Error{Error::kValueError, problem}; }

inline char* data_of(const DLTensor& tensor) { return static_cast<char*>(tensor.data) + tensor.byte_offset; }

inline void expect_tensor(const DLTensor& tensor, const std::string& name, int dtype, int rank) {
  const DLDataType wanted = kDLTypes[dtype];
  if (tensor.device.device_type != kDLCPU) refuse(name + " must be on the CPU");
  if (tensor.dtype.code != wanted.code || tensor.dtype.bits != wanted.bits || tensor.dtype.lanes != 1)
    refuse(name + " must have the dtype " + dtype_name(DType(dtype)));
  if (tensor.ndim != rank)
    refuse(name + " must have " + std::to_string(rank) + " dimensions, not " + std::to_string(tensor.ndim));
  if (rank && (!tensor.shape || *std::min_element(tensor.shape, tensor.shape + rank) < 0))
    refuse(name + " has no valid shape");
  if (!tensor.data && !std::count(tensor.shape, tensor.shape + rank, 0)) refuse(name + " has no data");
}

inline void expect_size(const char* name, int64_t given, int64_t wanted) {
  if (given != wanted)
    refuse(std::string(name) + " must be " + std::to_string(wanted) + ", not " + std::to_string(given));
}

// What follows from a call's arguments.
struct Bound {
  struct Tensor {
    const DLTensor& given;
    int dtype;
    Words strides;  // those that the plan expects
    bool is_written;
  };
  Words symbols;
  std::vector<Tensor> tensors;
};

struct Definition {
  std::string_view plan;
  size_t inputs, outputs;
  Bound (*bind)(const DLTensor* inputs);  // throws for an argument that does not fit
};

inline Words strides_of(const DLTensor& tensor) {
  Words strides(tensor.ndim);
  for (int64_t d = tensor.ndim - 1, dense = 1; d >= 0; dense *= tensor.shape[d--])
    strides[d] = tensor.strides ? tensor.strides[d] : dense;
  return strides;
}

inline void copy_elements(const host::Opaque& to, const host::Opaque& from, size_t dimension = 0, int64_t at = 0,
                          int64_t source = 0) {
  const int64_t bytes = dtype_bytes(to.dtype);
  if (dimension == to.shape.size()) return void(std::memcpy(to.data + at * bytes, from.data + source * bytes, bytes));
  for (int64_t i = 0; i < to.shape[dimension]; ++i)
    copy_elements(to, from, dimension + 1, at + i * to.strides[dimension], source + i * from.strides[dimension]);
}

inline void describe_this_processor() {
  std::set<std::string> features;
#if defined(__x86_64__)
#define DVM_FEATURE(name, ours) \
  if (__builtin_cpu_supports(name)) features.insert(ours)
  DVM_FEATURE("avx2", "avx2");
  DVM_FEATURE("fma", "fma3");
  DVM_FEATURE("avx2", "f16c");
  DVM_FEATURE("avx512f", "avx512_f");
  DVM_FEATURE("avx512dq", "avx512_dq");
  DVM_FEATURE("avx512bw", "avx512_bw");
  DVM_FEATURE("avx512vl", "avx512_vl");
  DVM_FEATURE("avx512vnni", "avx512_vnni");
  DVM_FEATURE("avx512bf16", "avx512_bf16");
#if __GNUC__ >= 11 || __clang_major__ >= 19
  DVM_FEATURE("avxvnni", "avx_vnni");
#endif
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kDotProduct = 1 << 20, kBFloat16 = 1 << 14;  // older C libraries have no names for them
  if (getauxval(AT_HWCAP) & kDotProduct) features.insert("dot");
  if (getauxval(AT_HWCAP2) & kBFloat16) features.insert("bf16");
#endif
#ifdef _SC_LEVEL2_CACHE_SIZE
  describe_processor(std::move(features), sysconf(_SC_LEVEL2_CACHE_SIZE));
#else
  describe_processor(std::move(features), 0);
#endif
}

// The file ends with a digest of its contents, which ties it to the library that was built with it.
inline std::shared_ptr<void> map_weights(const std::string& path, int64_t bytes, const std::string& digest) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) refuse("cannot open " + path + ": " + std::strerror(errno));
  struct stat facts;
  const bool fits = !fstat(file, &facts) && facts.st_size == bytes;
  void* const memory = fits ? mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, file, 0) : MAP_FAILED;
  close(file);
  const std::shared_ptr<void> mapping(memory, [bytes](void* own) { own == MAP_FAILED || munmap(own, bytes); });
  if (fits && memory == MAP_FAILED) throw std::bad_alloc();
  if (!fits || digest.compare(0, digest.size(), static_cast<char*>(memory) + bytes - digest.size(), digest.size()))
    refuse(path + " is cut short, or holds other weights than this library was built with");
  return mapping;
}

// Its methods run under the lock.
class Model {
 public:
  Model(const Definition& definition, const std::string& weights) : Model(definition, read(definition.plan), weights) {}

  void reset() {
    for (const auto& [own, first] : state_) {
      const int64_t bytes = span_of(own->layout()) * dtype_bytes(own->dtype);
      first ? std::memcpy(own->data, first, bytes) : std::memset(own->data, 0, bytes);
    }
  }

  void run(const DLTensor* inputs, size_t input_count, DLManagedTensorVersioned** outputs, size_t output_count) {
    if (input_count != definition_.inputs || output_count != definition_.outputs || (input_count && !inputs) ||
        (output_count && !outputs))
      refuse("the model takes " + std::to_string(definition_.inputs) + " inputs, and gives " +
             std::to_string(definition_.outputs) + " outputs");
    if (is_running_ && !state_.empty())
      refuse("this model has a state, and is running on another thread: open it once for each");
    const Bound bound = definition_.bind(inputs);
    std::vector<host::Object> arguments;
    std::vector<std::pair<host::Object, host::Object>> written_copies;
    for (const int64_t symbol : bound.symbols) arguments.emplace_back(new host::Opaque)->number = symbol;
    for (const Bound::Tensor& tensor : bound.tensors) {
      const Words strides = strides_of(tensor.given);
      const Layout wanted{tensor.given.ndim, tensor.given.shape, tensor.strides.data()};
      bool fits = true;
      for (int d = 0; d < wanted.rank; ++d) fits &= wanted.sizes[d] <= 1 || strides[d] == wanted.strides[d];
      const Layout own{wanted.rank, wanted.sizes, fits ? wanted.strides : strides.data()};
      host::Object given = host::tensor_over({data_of(tensor.given), own}, DType(tensor.dtype), nullptr);
      arguments.push_back(fits ? std::move(given) : host::empty_tensor(wanted, given->dtype));
      if (fits) continue;
      copy_elements(*arguments.back(), *given);
      if (tensor.is_written) written_copies.emplace_back(std::move(given), host::share(arguments.back().get()));
    }
    for (const host::Object& tensor : tensors_) arguments.push_back(host::share(tensor.get()));
    const std::shared_ptr<void> running(&(is_running_ = true), [](bool* flag) { *flag = false; });
    const host::Object results = runner_.run(std::move(arguments));
    for (const auto& [given, copy] : written_copies) copy_elements(*given, *copy);
    for (size_t at = 0; at < output_count; ++at) outputs[at] = hand_over(*results->items[at]);
  }

 private:
  Model(const Definition& definition, const Description& description, const std::string& path)
      : definition_(definition), runner_(description) {
    const auto mapping = map_weights(path, description["bytes"].integer(1, INT64_MAX), description["digest"].text());
    const auto numbers = [](const Description& list) {
      return list.map([](const Description& n) { return n.integer(0, INT64_MAX); });
    };
    for (const Description& each : description["tensors"].list()) {
      const Words shape = numbers(each["shape"]), strides = numbers(each["strides"]);
      const Layout layout{int(shape.size()), shape.data(), strides.data()};
      const auto dtype = DType(each["dtype"].integer(0, kDTypes));
      char* const data =
          each["offset"].is_none() ? nullptr : static_cast<char*>(mapping.get()) + each["offset"].integer(0, INT64_MAX);
      const bool is_state = each["is_state"].flag();
      tensors_.push_back(is_state ? host::empty_tensor(layout, dtype)
                                  : host::tensor_over({data, layout}, dtype, nullptr));
      if (is_state) state_.emplace_back(tensors_.back().get(), data);
    }
    mapping_ = mapping;
    reset();
  }

  static Description read(std::string_view plan) {
    static std::once_flag once;
    std::call_once(once, describe_this_processor);
    return StoredReader(plan,
                        [](std::vector<host::Object> items) {
                          host::Object results(new host::Opaque);
                          return results->items = std::move(items), std::move(results);
                        })
        .description();
  }

  static DLManagedTensorVersioned* hand_over(const host::Opaque& tensor) {
    struct Result {
      DLManagedTensorVersioned managed;
      Words shape, strides;
      std::shared_ptr<void> memory;
    };
    Result* const own = new Result{{}, tensor.shape, tensor.strides, tensor.owner};
    own->managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}, own->managed.manager_ctx = own;
    own->managed.deleter = [](DLManagedTensorVersioned* self) { delete static_cast<Result*>(self->manager_ctx); };
    own->managed.dl_tensor = {tensor.data,
                              {kDLCPU, 0},
                              int(own->shape.size()),
                              kDLTypes[int(tensor.dtype)],
                              own->shape.data(),
                              own->strides.data(),
                              0};
    return &own->managed;
  }

  const Definition& definition_;
  Runner runner_;
  std::shared_ptr<void> mapping_;
  std::vector<host::Object> tensors_;                         // the state, and then the weights
  std::vector<std::pair<host::Opaque*, const char*>> state_;  // with its first values, or null for zeros
  bool is_running_ = false;
};

inline thread_local std::string last_error;

// Runs a function of the C interface. Returns 0, or 1 after it has set `last_error`.
template <class Body>
int guarded(Body body) {
  const std::lock_guard held(lock);
  try {
    return body(), 0;
  } catch (const Error& error) {
    last_error = error.step.empty() ? error.message : error.step + ": " + error.message;
  } catch (const std::bad_alloc&) {
    last_error = "the system has no memory left";
  } catch (const std::exception& error) {
    last_error = error.what();
  }
  return 1;
}

}  // namespace dvm::library
