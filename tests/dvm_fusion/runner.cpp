// The native core without Python, for other processors. test_builds.py writes its input, as lists of int64 words.
// A job is a contraction's name, its settings and its number of operands, or else no name, bytecode and sizes.
// Then come each tensor's shape, strides and memory. The answer is a status, and then the tensors' memory.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "contractions/contraction.h"

using Words = std::vector<int64_t>;

static int64_t word() {
  int64_t value;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) std::exit(0);
  return value;
}

static Words list() {
  Words words(word());
  for (int64_t& each : words) each = word();
  return words;
}

struct Given {
  int64_t dtype = word();
  Words shape = list(), strides = list();
  int64_t bytes = word();
  std::unique_ptr<char[]> memory{new char[bytes]};
  Given() {
    if (int64_t(std::fread(memory.get(), 1, bytes, stdin)) != bytes) std::abort();
  }
};

static int64_t launch(const Words& bytecode, const Words& sizes, const std::vector<Given>& tensors) {
  using namespace dvm;
  try {
    const Program program = decode(instruction_sets().front(), bytecode.data(), bytecode.size());
    // What the Python module checks.
    if (program.tensors.size() != tensors.size() || size_t(program.size_count) != sizes.size() ||
        program.scalars.size())
      return 1;
    std::vector<Layout> layouts;
    std::vector<void*> data;
    for (const Given& tensor : tensors) {
      if (int64_t(program.tensors[data.size()].dtype) != tensor.dtype) return 1;
      layouts.push_back({int(tensor.shape.size()), tensor.shape.data(), tensor.strides.data()});
      data.push_back(tensor.memory.get());
    }
    const Tiling tiling = make_tiling(program, sizes.data(), layouts.data(), 0);
    return execute(program, tiling, data.data(), nullptr, {nullptr}).fault != Fault::kNone;
  } catch (const Error&) {
    return 1;
  }
}

static int64_t contract(const Words& name, const Words& bits, size_t operand_count, const std::vector<Given>& all) {
  std::vector<double> settings(bits.size());
  std::memcpy(settings.data(), bits.data(), 8 * bits.size());
  std::vector<dvm::Tensor> operands, results;
  for (const Given& tensor : all) {
    dvm::Tensor& made = (operands.size() < operand_count ? operands : results).emplace_back();
    if (tensor.dtype < 0) continue;
    made.data = tensor.memory.get(), made.dtype = dvm::DType(tensor.dtype), made.is_given = true;
    made.layout = {int(tensor.shape.size()), tensor.shape.data(), tensor.strides.data()};
  }
  const dvm::Request request{
      *dvm::instruction_sets().front().microkernels, false, {nullptr}, settings, operands, results, nullptr, nullptr};
  dvm::contraction_named({name.begin(), name.end()})(request)->run();
  return 0;
}

int main() {
  for (;;) {
    const Words name = list(), words = list(), sizes = list();
    const std::vector<Given> tensors(word());
    const int64_t status = name.empty() ? launch(words, sizes, tensors) : contract(name, words, sizes[0], tensors);
    std::fwrite(&status, sizeof status, 1, stdout);
    for (const Given& tensor : tensors) std::fwrite(tensor.memory.get(), 1, tensor.bytes, stdout);
  }
}
