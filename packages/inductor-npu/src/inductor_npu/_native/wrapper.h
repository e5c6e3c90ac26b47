// A generated library's C interface. The library defines `Generated` and then includes this.
#pragma once

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>

#include <atomic>

namespace dvm {
namespace {

std::atomic<int> users{0};
std::atomic<bool> profiling{false};
thread_local char debug_log_path[PATH_MAX];

bool is_ours(const char* kernel_key) { return kernel_key && !strcmp(kernel_key, Generated::kKey); }

void append_to_log(const char* tensors, const TilingData& tiling, int status) {
  FILE* log = fopen(debug_log_path, "a");
  if (!log) return;
  fprintf(log, "%s(%s) tile=%" PRId64 " threads=%" PRId64 " layout=%" PRId64 " %s\n", Generated::kName, tensors,
          tiling.tile, tiling.threads, tiling.layout, status ? "failed" : "ok");
  fclose(log);
}

}  // namespace
}  // namespace dvm

#define DVM_EXPORT extern "C" __attribute__((visibility("default")))

// All return 0 for success. Each `init` is matched by one `release`.
DVM_EXPORT int init(int64_t interface, const char* kernel_key) {
  if (interface != dvm::kLibraryInterface || !dvm::is_ours(kernel_key)) return 1;
  ++dvm::users;
  return 0;
}

DVM_EXPORT int release(const char* kernel_key) {
  if (!dvm::is_ours(kernel_key) || dvm::users <= 0) return 1;
  --dvm::users;
  return 0;
}

DVM_EXPORT void set_prof_enabled(uint8_t enabled) { dvm::profiling = enabled; }

// For the calling thread. Null switches the log off.
DVM_EXPORT void set_debug_log_path(const char* path) {
  snprintf(dvm::debug_log_path, PATH_MAX, "%s", path ? path : "");
}

// A CPU kernel takes its scratch memory from the stream's threads, and has no workspaces.
DVM_EXPORT int wrapper(void* const* inputs, void* const* outputs, void* const* /* workspaces */,
                       const dvm::TilingData* tiling, dvm::Stream* stream, const char* kernel_key) {
  using namespace dvm;
  if (users <= 0 || !is_ours(kernel_key)) return 1;
  const bool profiled = profiling, logged = debug_log_path[0];
  char tensors[Generated::kDescriptionBytes];
  if (profiled || logged) Generated::describe(tensors, tiling->symbols);
  if (profiled && stream->range_push(stream, Generated::kName, tensors)) return 1;
  const int status = Generated::launch(inputs, outputs, *tiling, stream);
  if (profiled) stream->range_pop(stream);
  if (logged) append_to_log(tensors, *tiling, status);
  return status;
}
