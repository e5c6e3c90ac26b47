// The runtime with a host that has neither Python nor torch. standalone.py writes its input.
// First come the number of threads and the processor's features. If nothing follows, it lists its micro-kernels. Else
// each job is a plan's description, and the dtype, shape, strides and memory of each input. The answer to a job is the
// memory of the inputs afterwards.
#include "runtime/runner.h"

#include <cstdio>
#include <iostream>
#include <thread>

#include "runtime/stored.h"
#include "vm/team.h"

using namespace dvm;
using Words = std::vector<int64_t>;

struct host::Opaque {
  int64_t dtype;
  Words shape, strides;
  std::vector<char> memory;
  int references = 1;
};

[[noreturn]] static void unsupported(const char* what) { throw Error{Error::kValueError, what}; }

static int64_t thread_count;

static void in_parallel(int64_t members, ParallelBody body, void* context) {
  std::vector<std::thread> others;
  for (int64_t member = 1; member < members; ++member) others.emplace_back(body, member, context);
  body(0, context);
  for (std::thread& thread : others) thread.join();
}

namespace dvm::host {

void release(Opaque* object) {
  if (!--object->references) delete object;
}
Object share(Opaque* object) { return ++object->references, Object(object); }

Operand view_tensor(Opaque* tensor, size_t, DType dtype, bool, std::vector<Object>&) {
  if (tensor->dtype != int(dtype)) unsupported("a tensor has the wrong dtype");
  return {tensor->memory.data(), {int(tensor->shape.size()), tensor->shape.data(), tensor->strides.data()}};
}
bool has_layout(Opaque* tensor, const Layout& layout) {
  return tensor->strides == Words(layout.strides, layout.strides + layout.rank);
}
void* data_of(Opaque* tensor) { return tensor->memory.data(); }
Object empty_tensor(const Layout& layout, DType dtype) {
  return Object(new Opaque{int(dtype), Words(layout.sizes, layout.sizes + layout.rank),
                           Words(layout.strides, layout.strides + layout.rank),
                           std::vector<char>(span_of(layout) * dtype_bytes(dtype))});
}
Number read_number(Opaque* tensor, Attribute attribute, int dimension) {
  return Number::integer((attribute == Attribute::kSize ? tensor->shape : tensor->strides).at(dimension));
}

// Only callbacks and the profiler need these.
Object view_of(Opaque*, const Layout&, int64_t) { unsupported("a view became a tensor"); }
Object tensor_over(const Operand&, DType, std::shared_ptr<void>) { unsupported("the arena became a tensor"); }
bool in_inference_mode() { return false; }
bool profiler_is_running() { return false; }
ProfilerRange::ProfilerRange(const std::string&, const std::vector<Object>&, const char*) {}
ProfilerRange::~ProfilerRange() {}

Execution threads() {
  return Team::or_else({in_parallel, [] { return thread_count; }});
}
void check_signals() {}
Unlocked::Unlocked(bool) : state_(nullptr) {}
Unlocked::~Unlocked() noexcept(false) {}

}  // namespace dvm::host

int main() try {
  const std::string input(std::istreambuf_iterator<char>(std::cin), {});
  StoredReader reader(input, [](std::vector<host::Object>) { return host::Object(); });
  thread_count = reader.word();
  const std::vector<std::string> features = reader.list([&] { return reader.text(); });
  describe_processor({features.begin(), features.end()}, 0);
  if (reader.is_at_end())
    for (const Microkernel* row : microkernels_of(processor().instruction_sets.front()))
      std::printf("%s %s %d %d\n", row->name, dtype_name(row->operands), int(row->nr), int(row->kr));
  while (!reader.is_at_end()) {
    Runner runner(reader.description());
    const std::vector<host::Object> tensors = reader.list([&] {
      return host::Object(new host::Opaque{reader.word(), reader.words(), reader.words(),
                                           reader.list([&] { return reader.word<char>(); })});
    });
    // A plan keeps its threads together only from its second call on.
    for (int64_t calls = thread_count > 1 ? 2 : 1; calls--;) {
      std::vector<host::Object> inputs;
      for (const host::Object& tensor : tensors) inputs.push_back(host::share(tensor.get()));
      runner.run(std::move(inputs));
    }
    for (const host::Object& tensor : tensors) std::fwrite(tensor->memory.data(), 1, tensor->memory.size(), stdout);
  }
} catch (const Error& error) {
  return std::fprintf(stderr, "%s: %s\n", error.step.c_str(), error.message.c_str()), 1;
}
