"""The files that TORCH_COMPILE_DEBUG=1 adds for each kernel."""

from torch._inductor.virtualized import V

from .._native.codegen import generate
from .._native.compiler import CannotCompile
from .._spec import KernelSpec


def write_debug_files(name: str, spec: KernelSpec) -> None:
    try:
        source = generate(spec).source
    except CannotCompile as problem:
        source = f"// {problem}"
    values = [
        int(V.graph.sizevars.optimization_hint(symbol)) if symbol.is_integer else 1.0
        for symbol in spec.symbols
    ]
    script = (
        '"""Times this kernel on the VM and as native code."""\n\n'
        "from inductor_npu._benchmark import benchmark\n\n"
        f"benchmark({spec.to_json()!r}, {values!r})"
    )
    for suffix, text in ((".ir.txt", f"{spec}\n{spec.kernel}"), (".cpp", source), ("_benchmark.py", script)):
        with V.debug.fopen(name + suffix) as file:
            print(text, file=file)
