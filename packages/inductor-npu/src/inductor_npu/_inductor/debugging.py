"""The files that TORCH_COMPILE_DEBUG=1 adds to a graph's folder."""

from torch._inductor.virtualized import V

from dvm_fusion._extension import plan

from .._native.codegen import generate
from .._native.compiler import CannotCompile
from .._options import Options
from .._spec import KernelSpec
from .._summary import Summary


def write_debug_files(made: plan.Plan, summary: Summary, options: Options) -> None:
    files: dict[str, object] = {"inductor_npu_summary.txt": summary, "inductor_npu_plan.txt": made}
    specs = {
        KernelSpec.of(step, [body.values[value].layout for value in step.operands], options): body
        for body in made.with_bodies()
        for whole in body.steps
        for step in plan.parts_of(whole)
        if isinstance(step, plan.Launch)
    }
    for number, (spec, body) in enumerate(specs.items()):
        name = f"{spec.name}_{number}"
        examples = {binding.symbol: binding.example for binding in body.bindings}
        files[f"{name}.ir.txt"] = f"{spec}\n{spec.kernel}"
        try:
            files[f"{name}.cpp"] = generate(spec).source
        except CannotCompile as problem:
            files[f"{name}.cpp"] = f"// {problem}"
        files[f"{name}_benchmark.py"] = (
            '"""Times this kernel on the VM and as native code."""\n\n'
            "from inductor_npu._benchmark import benchmark\n\n"
            f"benchmark({spec.to_json()!r}, {[examples[symbol] for symbol in spec.symbols]!r})"
        )
    for name, text in files.items():
        with V.debug.fopen(name) as file:
            print(text, file=file)
