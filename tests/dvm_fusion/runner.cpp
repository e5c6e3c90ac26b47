// The runtime with a host that has neither Python nor torch. test_builds.py writes its input, as int64 words.
// First come the processor's features. Then each job is a plan's description, and the dtype, shape, strides and memory
// of each input. The answer to a job is the memory of the inputs afterwards.
#include "runtime/runner.h"

#include <cstdio>
#include <cstdlib>

using namespace dvm;
using Words = std::vector<int64_t>;

struct host::Opaque {
  int64_t dtype;
  Words shape, strides;
  std::vector<char> memory;
  int references = 1;
};

[[noreturn]] static void unsupported(const char* what) { throw Error{Error::kValueError, what}; }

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

Execution threads() { return {nullptr}; }
void check_signals() {}
Unlocked::Unlocked(bool) : state_(nullptr) {}
Unlocked::~Unlocked() noexcept(false) {}

}  // namespace dvm::host

template <class T = int64_t>
static T word() {
  T value;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) std::exit(0);
  return value;
}

template <class Read>
static auto list(Read read) {
  std::vector<decltype(read())> items(word());
  for (auto& each : items) each = read();
  return items;
}

static std::string text() {
  const std::vector<char> bytes = list(word<char>);
  return {bytes.begin(), bytes.end()};
}

static Description description() {
  const std::string kind = text();
  if (kind == "int") return {word()};
  if (kind == "float") return {word<double>()};
  if (kind == "str") return {text()};
  if (kind == "tuple") return {list(description)};
  if (kind == "dict") return {list([] { return std::pair<std::string, Description>{text(), description()}; })};
  if (kind == "result") return {std::any(Callback([](Context&) { return nullptr; }))};
  if (kind == "callback") return {std::any(Callback([](Context&) -> host::Object { unsupported("it called back"); }))};
  if (kind != "kernel") return {};
  const Words words = list(word<>);
  const Program program = decode(processor().instruction_sets.front(), words.data(), words.size());
  return {std::any(std::make_shared<Kernel>(Kernel{program, "kernel"}))};
}

int main() try {
  const std::vector<std::string> features = list(text);
  describe_processor({features.begin(), features.end()}, 0);
  for (;;) {
    Runner runner(description());
    const std::vector<host::Object> tensors =
        list([] { return host::Object(new host::Opaque{word(), list(word<>), list(word<>), list(word<char>)}); });
    std::vector<host::Object> inputs;
    for (const host::Object& tensor : tensors) inputs.push_back(host::share(tensor.get()));
    runner.run(std::move(inputs));
    for (const host::Object& tensor : tensors) std::fwrite(tensor->memory.data(), 1, tensor->memory.size(), stdout);
  }
} catch (const Error& error) {
  return std::fprintf(stderr, "%s: %s\n", error.step.c_str(), error.message.c_str()), 1;
}
