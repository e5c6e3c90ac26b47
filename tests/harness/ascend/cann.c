// The CANN functions that must do something. cann.py adds all others, which only report success.
// Device memory is host memory, and a launch is done when its call returns. Calls of interest go to a log.
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static char events[1 << 20];
static size_t events_length;
static pthread_mutex_t events_lock = PTHREAD_MUTEX_INITIALIZER;  // the task queue has a thread of its own
static long launches;
static int device = -1;
static uintptr_t handles = 0x1000;

static void note(const char* format, ...) {
  pthread_mutex_lock(&events_lock);
  if (events_length + 4096 > sizeof events) events_length = 0;
  va_list arguments;
  va_start(arguments, format);
  events_length += vsnprintf(events + events_length, 4096, format, arguments);
  va_end(arguments);
  pthread_mutex_unlock(&events_lock);
}

const char* simulated_take_events(void) {
  events[events_length] = 0;
  events_length = 0;
  return events;
}

long simulated_launches(void) { return launches; }

static int new_handle(void** handle) { return *handle = (void*)__atomic_add_fetch(&handles, 64, __ATOMIC_RELAXED), 0; }
static int cube_cores(void) { return atoi(getenv("SIMULATED_CUBE_CORES")); }

const char* aclrtGetSocName(void) { return getenv("SIMULATED_SOC"); }
const char* aclGetRecentErrMsg(void) { return ""; }
int aclrtGetDeviceCount(uint32_t* count) { return *count = getenv("SIMULATED_SECOND_DEVICE") ? 2 : 1, 0; }
int aclrtSetDevice(int id) { return device = id, 0; }
int aclrtGetDevice(int* id) { return device < 0 ? 107002 : (*id = device, 0); }
int aclrtGetCurrentContext(void** context) { return *context = &device, 0; }
int aclrtGetPrimaryCtxState(int id, uint32_t* flags, int* active) { return *active = device >= 0, 0; }
int aclrtGetLogicDevIdByUserDevId(int user, int* logic) { return *logic = user, 0; }
int aclrtGetDeviceInfo(uint32_t id, int what, int64_t* value) { return *value = what == 301 ? 8LL << 30 : cube_cores(), 0; }
int aclGetDeviceCapability(uint32_t id, int what, int64_t* value) {
  return *value = what == 2 ? 192 << 20 : cube_cores() * (what + 1), 0;
}
int aclrtGetResInCurrentThread(int type, uint32_t* value) { return *value = cube_cores() * (type + 1), 0; }
int aclrtGetDeviceResLimit(int id, int type, uint32_t* value) { return aclrtGetResInCurrentThread(type, value); }
int aclrtGetStreamResLimit(void* stream, int type, uint32_t* value) { return aclrtGetResInCurrentThread(type, value); }
int aclGetCannAttribute(int what, int* value) { return *value = 1, 0; }
size_t aclGetCompileoptSize(int what) { return 16; }
int aclGetCompileopt(int what, char* value, size_t length) { return snprintf(value, length, "disable"), 0; }
int aclsysGetVersionStr(char* package, char* version) { return strcpy(version, "9.1.0"), 0; }
int aclsysGetCANNVersion(int package, char* version) {
  return strcpy(version, "9.1.0"), strcpy(version + 128, "9"), strcpy(version + 192, "1"), strcpy(version + 256, "0"), 0;
}

int aclrtGetMemInfo(int what, size_t* unused, size_t* total) { return *unused = *total = 8ULL << 30, 0; }
int aclrtMalloc(void** memory, size_t size) { return posix_memalign(memory, 512, size); }
int aclrtMallocAlign32(void** memory, size_t size) { return aclrtMalloc(memory, size); }
int aclrtMallocHost(void** memory, size_t size) { return aclrtMalloc(memory, size); }
int aclrtMallocHostWithCfg(void** memory, size_t size) { return aclrtMalloc(memory, size); }
int aclrtFree(void* memory) { return free(memory), 0; }
int aclrtFreeHost(void* memory) { return free(memory), 0; }
int aclrtMemcpy(void* to, size_t room, const void* from, size_t count) { return memmove(to, from, count), 0; }
int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t count) { return aclrtMemcpy(to, room, from, count); }
int aclrtMemcpyAsyncWithCondition(void* to, size_t room, const void* from, size_t count) {
  return aclrtMemcpy(to, room, from, count);
}
int aclrtMemset(void* to, size_t room, int value, size_t count) { return memset(to, value, count), 0; }
int aclrtMemsetAsync(void* to, size_t room, int value, size_t count) { return aclrtMemset(to, room, value, count); }

int aclrtCreateStream(void** stream) { return new_handle(stream); }
int aclrtCreateStreamWithConfig(void** stream) { return new_handle(stream); }
int aclrtStreamQuery(void* stream, int* status) { return *status = 0, 0; }
int aclrtQueryEventWaitStatus(void* event, int* status) { return *status = 0, 0; }

// An event holds the time at which the device reaches it: at once, unless a test has kept its stream busy.
static void* busy_stream;
static double busy_until;

static double seconds(void) {
  struct timespec now;
  return clock_gettime(CLOCK_MONOTONIC, &now), now.tv_sec + now.tv_nsec / 1e9;
}

static double idle_at(void* stream) { return stream == busy_stream && busy_until > seconds() ? busy_until : seconds(); }
void simulated_work(void* stream, double length) { busy_until = idle_at(stream) + length, busy_stream = stream; }
int aclrtCreateEvent(double** event) { return *event = calloc(1, sizeof(double)), 0; }
int aclrtCreateEventWithFlag(double** event) { return aclrtCreateEvent(event); }
int aclrtCreateEventExWithFlag(double** event) { return aclrtCreateEvent(event); }
int aclrtRecordEvent(double* event, void* stream) { return *event = idle_at(stream), 0; }
int aclrtQueryEventStatus(double* event, int* status) { return *status = *event <= seconds(), 0; }
int aclrtEventElapsedTime(float* ms, double* start, double* end) { return *ms = (*end - *start) * 1e3, 0; }
int aclrtSynchronizeEvent(double* event) {
  double left = *event - seconds();
  if (left > 0) note("wait for an event\n"), usleep(left * 1e6);
  return 0;
}

static void *capturing, *captured;  // a stream, and its graph
int aclmdlRICaptureBegin(void* stream) { return capturing = stream, new_handle(&captured); }
int aclmdlRICaptureEnd(void* stream, void** graph) { return capturing = NULL, *graph = captured, 0; }
int aclmdlRICaptureGetInfo(void* stream, int* status, void** graph) {
  if (graph) *graph = captured;
  return *status = capturing && stream == capturing, 0;
}
int aclmdlRIExecuteAsync(void) { return note("replay\n"), 0; }
// A capture cannot wait for the device.
int aclrtSynchronizeDevice(void) { return capturing ? 107027 : 0; }
int aclrtSynchronizeDeviceWithTimeout(void) { return aclrtSynchronizeDevice(); }
int aclrtSynchronizeStream(void* stream) { return capturing && stream == capturing ? 107027 : 0; }
int aclrtSynchronizeStreamWithTimeout(void* stream) { return aclrtSynchronizeStream(stream); }

int rtDevBinaryRegister(void* binary, void** handle) { return new_handle(handle); }
int aclrtBinaryLoadFromData(void* data, size_t length, void* options, void** handle) { return new_handle(handle); }
int aclrtBinaryGetFunction(void* binary, const char* name, void** handle) { return new_handle(handle); }
int aclrtGetFunctionAddr(void* function, void** cube, void** vector) { return new_handle(cube) | new_handle(vector); }
int aclrtGetHardwareSyncAddr(void** address) { return new_handle(address); }
int rtGetC2cCtrlAddr(void** address) { return new_handle(address); }

int simulated_delay;  // the next launch takes so many milliseconds, and holds back those behind it
int aclrtLaunchKernelWithHostArgs(void* function, uint32_t blocks, void* stream) {
  usleep(1000 * __atomic_exchange_n(&simulated_delay, 0, __ATOMIC_RELAXED));
  return ++launches, note("%s %lu\n", stream == capturing ? "capture" : "launch", (unsigned long)stream), 0;
}

// An op that reaches these, or an aclnn function, computes nothing. Unless a test has asked for such stubs,
// it must not look as if it had.
int simulated_op_status = 500001;
int aclopCompileAndExecute(void) { return simulated_op_status; }
int aclopCompileAndExecuteV2(void) { return simulated_op_status; }

// The profiler tells each part of the runtime when it starts and stops, and each then reports its own launches.
typedef int (*Listener)(uint32_t kind, void* command, uint32_t bytes);
static Listener listeners[16];
static int listener_count, is_profiling;

static void tell(Listener listener) {
  struct {
    uint64_t switches, more_switches;
    uint32_t device_count, devices[64], model, type;
    char rest[1 << 14];
  } command = {~0ULL, .type = is_profiling ? 1 : 2};
  listener(1, &command, sizeof command);
}

static int switch_profiler(int is_on) {
  is_profiling = is_on;
  for (int i = 0; i < listener_count; ++i) tell(listeners[i]);
  return 0;
}

int aclprofStart(void) { return switch_profiler(1); }
int aclprofStop(void) { return switch_profiler(0); }
int aclprofCreateConfig(void) { return 1; }  // any handle
int MsprofRegisterCallback(uint32_t module, Listener listener) {
  listeners[listener_count++] = listener;
  if (is_profiling) tell(listener);
  return 0;
}

struct __attribute__((packed)) TensorReport {
  uint16_t magic, level;
  uint32_t type, thread, bytes;
  uint64_t time, name;
  uint32_t count;
  struct {
    uint32_t is_output, format, dtype, shape[8];
  } tensors[5];
};

uint64_t MsprofGetHashId(const char* text, size_t length) { return (uint64_t)strndup(text, length); }
int MsprofReportApi(uint32_t flag, const uint64_t* api) { return note("report %s\n", (char*)api[4]), 0; }
int MsprofReportAdditionalInfo(uint32_t flag, const struct TensorReport* report) {
  for (uint32_t t = 0; report->type == 1 && t < report->count; ++t) {
    note("%s %u", report->tensors[t].is_output ? "output" : "input", report->tensors[t].dtype);
    for (int d = 0; d < 8 && report->tensors[t].shape[d]; ++d) note(d ? "x%u" : ":%u", report->tensors[t].shape[d]);
    note("\n");
  }
  return 0;
}

uint64_t mstxRangeStartA(const char* message) { return note("mstx start %s\n", message), handles += 64; }
uint64_t mstxDomainRangeStartA(void* domain, const char* message) { return mstxRangeStartA(message); }
void mstxRangeEnd(uint64_t id) { note("mstx end\n"); }
void mstxDomainRangeEnd(void* domain, uint64_t id) { mstxRangeEnd(id); }
void mstxMarkA(const char* message) { note("mstx mark %s\n", message); }
void mstxDomainMarkA(void* domain, const char* message) { mstxMarkA(message); }
void* mstxDomainCreateA(const char* name) { return strdup(name); }
