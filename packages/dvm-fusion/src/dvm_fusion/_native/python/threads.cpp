#include "python/threads.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>

#include "runtime/timeline.h"
#include "vm/team.h"

namespace dvm {
namespace {

// Torch's pool is OpenMP's, and every OpenMP runtime exports GCC's entry point. Torch's own parallel_for would not do:
// it always starts all of its threads, and forbids writing a copy-on-write tensor while they run.
void (*gomp_parallel)(void (*body)(void*), void* context, unsigned threads, unsigned flags);
int (*omp_get_thread_num)();
int (*omp_get_num_procs)();  // counts the affinity mask, as it was before OMP_PROC_BIND pinned this thread
int32_t (*torch_get_num_threads)(uint32_t*);

std::atomic<int64_t> cpu_quota{INT64_MAX}, assumed_cores{0};
pthread_t main_thread;
PyObject* signal_module;

// Limits how often a question is asked whose answer costs a system call or the GIL.
class Every100Milliseconds {
 public:
  bool is_due() {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_) return false;
    next_ = now + std::chrono::milliseconds(100);
    return true;
  }

 private:
  std::chrono::steady_clock::time_point next_{};
};

// It stays the same from launch to launch, because OpenMP ends the threads that a region does not use.
int64_t pool_size() {
  thread_local Every100Milliseconds timer;
  thread_local int64_t allowed = 1;
  if (timer.is_due()) allowed = omp_get_num_procs();
  const int64_t cores = assumed_cores ? assumed_cores.load() : std::min(allowed, cpu_quota.load());
  if (Callers::cores != cores) Callers::cores = cores;
  uint32_t wanted = 1;
  torch_get_num_threads(&wanted);
  return std::clamp<int64_t>(wanted, 1, cores);
}

void in_parallel(int64_t members, ParallelBody body, void* context) {
  struct Region {
    int64_t members;
    ParallelBody body;
    void* context;
  } region{members, body, context};
  const auto start = [](void* erased) {
    const Region& own = *static_cast<Region*>(erased);
    if (const int member = omp_get_thread_num(); member < own.members) own.body(member, own.context);
  };
  gomp_parallel(start, &region, pool_size(), 0);
}

// Any other handler could see tensors that are half written, or return, so it waits for the end of the step.
bool ctrl_c_raises() {
  PyObject* handler = PyObject_CallMethod(signal_module, "getsignal", "i", SIGINT);
  PyObject* standard = handler ? PyObject_GetAttrString(signal_module, "default_int_handler") : nullptr;
  if (!standard) PyErr_Clear();
  const bool is_standard = standard && handler == standard;
  Py_XDECREF(handler), Py_XDECREF(standard);
  return is_standard;
}

bool take_ctrl_c() {
  static Every100Milliseconds timer;
  if (!pthread_equal(pthread_self(), main_thread) || !timer.is_due()) return false;
  const PyGILState_STATE gil = PyGILState_Ensure();
  const bool was_pressed = ctrl_c_raises() && PyOS_InterruptOccurred();
  PyGILState_Release(gil);
  return was_pressed;
}

}  // namespace

void connect_to_threads(void* library) {
  // The C module, whose functions run no bytecode, and so no signal handler.
  signal_module = own(PyImport_ImportModule("_signal")).release();
  const Owned main = own(PyObject_CallMethod(own(PyImport_ImportModule("threading")).get(), "main_thread", nullptr));
  main_thread = pthread_t(PyLong_AsUnsignedLong(own(PyObject_GetAttrString(main.get(), "ident")).get()));
  is_interrupted = take_ctrl_c;

  const auto find = [&](auto& function, const char* name) {
    return function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(library, name));
  };
  if (!find(omp_get_thread_num, "omp_get_thread_num") || !find(omp_get_num_procs, "omp_get_num_procs") ||
      !find(torch_get_num_threads, "torch_get_num_threads") || !find(gomp_parallel, "GOMP_parallel"))
    checked(PyErr_WarnEx(PyExc_RuntimeWarning, "torch's thread pool was not found: kernels run on one thread", 1));
  pthread_atfork(nullptr, nullptr, [] { gomp_parallel = nullptr, main_thread = pthread_self(); });
}

// As many of torch's threads as the process has cores for. A forked child gets one, since its parent's pool is gone.
Execution host::threads() {
  if (Timeline::current) return Timeline::execution();
  if (!gomp_parallel) return {nullptr};
  return Team::or_else({in_parallel, [] { return Callers::share_of(pool_size()); }});
}

// As Python does between two of eager's ops.
void host::check_signals() { checked(PyErr_CheckSignals()); }

host::Unlocked::Unlocked(bool wanted) : state_(wanted ? PyEval_SaveThread() : nullptr) {}

// At exit, Python ends a daemon thread from inside this call by unwinding its stack.
host::Unlocked::~Unlocked() noexcept(false) {
  if (state_) PyEval_RestoreThread(static_cast<PyThreadState*>(state_));
}

int64_t pool_threads() { return gomp_parallel ? pool_size() : 0; }

void set_cpu_quota(int64_t cores) { cpu_quota = std::max<int64_t>(cores, 1); }

void assume_cores(int64_t cores) { assumed_cores = std::max<int64_t>(cores, 0); }

}  // namespace dvm
