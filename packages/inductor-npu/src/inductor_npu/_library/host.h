// The runtime's host in a program that has neither Python nor torch. One source file of a library includes it.
#pragma once

#include <omp.h>

#include <chrono>
#include <mutex>

#include "runtime/host.h"
#include "vm/team.h"

namespace dvm {

using Words = std::vector<int64_t>;

// A tensor, a number, a plan's results, or a range in the profiler.
struct host::Opaque {
  DType dtype{};
  Words shape{}, strides{};
  char* data = nullptr;
  std::shared_ptr<void> owner{};
  int64_t number = 0;
  std::vector<Object> items{};
  std::string name{};
  int references = 1;  // guarded by the lock

  Layout layout() const { return {int(shape.size()), shape.data(), strides.data()}; }
};

namespace library {

// It stands for Python's GIL. A step gives it up while it computes.
inline std::mutex lock;
inline std::atomic<int> threads{0};  // 0: OpenMP's default

using Report = void (*)(const char* step, double seconds, void* user);
inline Report report = nullptr;
inline void* report_user = nullptr;

inline int64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// It stays the same from launch to launch, because OpenMP ends the threads that a region does not use.
inline int64_t pool_size() {
  static const int cores = Callers::cores = omp_get_num_procs(), usual = omp_get_max_threads();
  return std::min(threads ? threads.load() : usual, cores);
}

inline void in_parallel(int64_t members, ParallelBody body, void* context) {
#pragma omp parallel num_threads(pool_size())
  if (const int member = omp_get_thread_num(); member < members) body(member, context);
}

}  // namespace library

namespace host {

void release(Opaque* object) {
  if (!--object->references) delete object;
}

Object share(Opaque* object) { return ++object->references, Object(object); }

Operand view_tensor(Opaque* tensor, size_t, DType dtype, bool, std::vector<Object>&) {
  require_of_plan(tensor->dtype == dtype, "a tensor has the wrong dtype");
  return {tensor->data, tensor->layout()};
}

// A call has given each argument its traced layout before the plan runs.
bool has_layout(Opaque*, const Layout&) { return true; }

void* data_of(Opaque* tensor) { return tensor->data; }

Object tensor_over(const Operand& memory, DType dtype, std::shared_ptr<void> owner) {
  const auto [rank, sizes, strides] = memory.layout;
  return Object(new Opaque{dtype, Words(sizes, sizes + rank), Words(strides, strides + rank),
                           static_cast<char*>(memory.data), std::move(owner)});
}

Object empty_tensor(const Layout& layout, DType dtype) {
  constexpr int64_t kAlignment = 256;  // as DLPack asks
  const std::shared_ptr<void> memory(
      std::aligned_alloc(kAlignment, round_up(span_of(layout) * dtype_bytes(dtype) + 1, kAlignment)), std::free);
  if (!memory) throw std::bad_alloc();
  return tensor_over({memory.get(), layout}, dtype, memory);
}

Object view_of(Opaque* base, const Layout& layout, int64_t offset) {
  return tensor_over({base->data + offset * dtype_bytes(base->dtype), layout}, base->dtype, base->owner);
}

bool in_inference_mode() { return false; }

Number read_number(Opaque* object, Attribute attribute, int dimension) {
  if (attribute == Attribute::kValue) return Number::integer(object->number);
  return Number::integer((attribute == Attribute::kSize ? object->shape : object->strides).at(dimension));
}

Execution threads() {
  return Team::or_else({library::in_parallel, [] { return Callers::share_of(library::pool_size()); }});
}

void check_signals() {}

Unlocked::Unlocked(bool wanted) : state_(wanted ? this : nullptr) {
  if (state_) library::lock.unlock();
}

Unlocked::~Unlocked() noexcept(false) {
  if (state_) library::lock.lock();
}

bool profiler_is_running() { return library::report; }

ProfilerRange::ProfilerRange(const std::string& name, const std::vector<Object>&, const char*) : range_(new Opaque) {
  range_->name = name, range_->number = library::nanoseconds();
}

ProfilerRange::~ProfilerRange() {
  if (library::report)
    library::report(range_->name.c_str(), (library::nanoseconds() - range_->number) * 1e-9, library::report_user);
}

}  // namespace host
}  // namespace dvm
