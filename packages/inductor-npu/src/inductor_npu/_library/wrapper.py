"""The source of a model's library: its C header, and the C++ behind that."""

from collections.abc import Iterator
from typing import Any

import sympy

from dvm_fusion._extension import TensorType, model_arguments, model_program, primitives, vm

from .._native.expressions import to_cpp

_HEADER = """\
/* Made by `inductor-npu build`.
 *
 * The inputs, in order:
{inputs}
 * The outputs, in order:
{outputs}
 */
#ifndef {NAME}_MODEL_H
#define {NAME}_MODEL_H

#include "dlpack.h"

#ifdef __cplusplus
extern "C" {{
#endif

enum {{ {NAME}_INPUTS = {input_count}, {NAME}_OUTPUTS = {output_count} }};

/* A function that gives an int gives 0 for success. After a failure, {name}_error says what was wrong. */
typedef struct {name}_model {name}_model;

/* Maps the weights. Each opened model has a state of its own, if the program updates buffers. */
int {name}_open(const char* weights_path, {name}_model** model);
void {name}_close({name}_model* model);

/* The inputs may have any strides. The outputs are contiguous, and yours to free with their deleters.
 * Threads may run a model at once unless it has a state. */
int {name}_run({name}_model* model, const DLTensor* inputs, size_t input_count,
    DLManagedTensorVersioned** outputs, size_t output_count);

/* Puts the state back as it was saved. */
int {name}_reset({name}_model* model);

/* This thread's last error. */
const char* {name}_error(void);

/* The most threads that a call uses. 0 is OpenMP's default. */
void {name}_set_threads(int threads);

/* While `report` is not NULL, it hears of each step as that ends.
 * It must call no function of this library. */
void {name}_set_profiler(void (*report)(const char* step, double seconds, void* user), void* user);

#ifdef __cplusplus
}}
#endif
#endif
"""

_SOURCE = """\
// Made by `inductor-npu build`.
#pragma GCC visibility push(default)
#include "{name}.h"
#pragma GCC visibility pop

#include "_library/model.h"
#include "_native/shapes.h"

using namespace dvm;
using namespace dvm::library;

static Bound bind_arguments(const DLTensor* in) {{
{checks}
}}

static const char kPlan[] =
{plan};

static const Definition kDefinition{{
    {{kPlan, sizeof kPlan - 1}}, {NAME}_INPUTS, {NAME}_OUTPUTS, bind_arguments}};

struct {name}_model : Model {{
  using Model::Model;
}};

static Model& opened({name}_model* model) {{
  if (!model) refuse("the model is NULL");
  return *model;
}}

int {name}_open(const char* path, {name}_model** model) {{
  return guarded([&] {{
    if (!path || !model) refuse("the path or the place for the model is NULL");
    *model = nullptr, *model = new {name}_model(kDefinition, path);
  }});
}}

void {name}_close({name}_model* model) {{
  guarded([&] {{ delete model; }});
}}

int {name}_run({name}_model* model, const DLTensor* inputs, size_t input_count,
    DLManagedTensorVersioned** outputs, size_t output_count) {{
  return guarded([&] {{ opened(model).run(inputs, input_count, outputs, output_count); }});
}}

int {name}_reset({name}_model* model) {{
  return guarded([&] {{ opened(model).reset(); }});
}}

const char* {name}_error(void) {{ return last_error.c_str(); }}

void {name}_set_threads(int count) {{ library::threads = std::max(count, 0); }}

void {name}_set_profiler(Report function, void* user) {{
  guarded([&] {{ report = function, report_user = user; }});
}}
"""
_BYTES = [chr(n) if 32 <= n < 127 and chr(n) not in '"\\?' else f"\\{n:03o}" for n in range(256)]


def _literal(data: str | bytes) -> str:
    return '"' + "".join(map(_BYTES.__getitem__, data.encode() if isinstance(data, str) else data)) + '"'


def dtype_number(dtype: Any) -> int:
    if (name := primitives.dtype_name(dtype)) not in vm.DTYPES:
        raise ValueError(f"a library cannot hold tensors of the dtype {name}")
    return vm.DTYPES.index(name)


def _inputs(signature: model_program.Signature) -> list[tuple[int, str, Any]]:
    """Each input's position among the leaves, its name and its type. A constant is no input."""
    leaves = enumerate(zip(signature.paths, signature.leaves, strict=True))
    return [(at, path, leaf) for at, (path, leaf) in leaves if isinstance(leaf, TensorType | sympy.Basic)]


def _checks(signature: model_program.Signature) -> Iterator[str]:
    """The body of the function that reads the symbols, and checks the arguments against them."""
    names = {symbol: f"s{number}" for number, symbol in enumerate(signature.symbols)}
    sizes, values, tensors = {}, {}, []
    for number, (at, path, leaf) in enumerate(_inputs(signature)):
        given, is_tensor = f"in[{number}]", isinstance(leaf, TensorType)
        dtype = dtype_number(leaf.dtype) if is_tensor else vm.DTYPES.index("int64")
        yield f"expect_tensor({given}, {_literal(path)}, {dtype}, {leaf.rank if is_tensor else 0});"
        for dim, (name, size) in enumerate(model_program.named_sizes(path, leaf).items()):
            sizes[name] = size
            values[name] = (
                f"{given}.shape[{dim}]" if is_tensor else f"*reinterpret_cast<int64_t*>(data_of({given}))"
            )
        if is_tensor:
            strides = ", ".join(to_cpp(stride, names) for stride in leaf.strides)
            tensors.append(
                f"{{{given}, {dtype}, Words{{{strides}}}, {str(at in signature.written).lower()}}}"
            )
    for symbol, name, offset, step in model_arguments.definitions(sizes):
        rest = f"{values[name]} - {to_cpp(offset, names)}"
        yield f"const int64_t {names[symbol]} = floor_div({rest}, {to_cpp(step, names)});"
    for name, size in sizes.items():
        yield f"expect_size({_literal(name)}, {values[name]}, {to_cpp(size, names)});"
    for condition, text in signature.constraints:
        yield f"if (!{to_cpp(condition, names)}) refuse({_literal(f'the model was exported for {text}')});"
    yield f"return {{Words{{{', '.join(names.values())}}}, {{{', '.join(tensors)}}}}};"


def _described(named: list[tuple[str, Any]]) -> str:
    """Lines of a comment. A name cannot end that."""
    texts = (
        f"{name}: {primitives.dtype_name(kind.dtype)}{list(kind.shape)}"
        if isinstance(kind, TensorType)
        else f"{name}: an int64 with no dimensions"
        for name, kind in named
    )
    return "\n".join(
        " *   " + ascii(text).strip("'\"").replace("*/", "* /").replace("/*", "/ *") for text in texts
    )


def header(name: str, signature: model_program.Signature, outputs: list[tuple[str, TensorType]]) -> str:
    inputs = [(path, leaf) for _, path, leaf in _inputs(signature)]
    lists = {"inputs": _described(inputs), "outputs": _described(outputs)}
    return _HEADER.format(
        name=name, NAME=name.upper(), input_count=len(inputs), output_count=len(outputs), **lists
    )


def source(name: str, signature: model_program.Signature, plan: bytes) -> str:
    lines = (_literal(plan[at : at + 4096]) for at in range(0, len(plan), 4096))
    checks = "\n".join(f"  {line}" for line in _checks(signature))
    return _SOURCE.format(name=name, NAME=name.upper(), checks=checks, plan="\n".join(lines))
