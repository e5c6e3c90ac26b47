"""The native tier: its bits, its tuning, its C interface, and how kernels get there."""

import ctypes
import itertools
import json
import os
import subprocess
import threading
import time

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch.utils._sympy.functions import FloorDiv, Max, Min, ModularIndexing, PythonMod

from inductor_npu import NpuInductorAutoTuneKernel, NpuInductorKernel, _runtime
from inductor_npu._native import background, compiler, expressions, library
from inductor_npu._native.kernels import _CHOICES, Tiling
from tests.harness.compilers import assert_same_bits, check, copied, tensors_in
from tests.harness.processes import run_python


def compiled(fn, dynamic=False, **options):
    return torch.compile(
        fn, backend="inductor_npu", options=options, dynamic=dynamic, isolate_recompiles=True
    )


def norm(x, y):
    return F.layer_norm(x + y, x.shape[-1:]).softmax(-1)


def in_place(x, y):
    return x.mul_(y).add_(1).sum(-1)


PROGRAMS = {
    "rows": (norm, torch.float32),
    "columns": (lambda x, y: ((x * y).tanh().sum(0), x.amax(0)), torch.float32),
    "one value": (lambda x, y: (x * y).var(), torch.float32),
    "half precision": (lambda x, y: F.gelu(x + y[0], approximate="tanh").to(torch.float16), torch.bfloat16),
    "mixed widths": (lambda x, y: ((x > y).long() * 7 // 2 + x.argmax(-1, True), x.exp() / y), torch.float64),
    "gather and cat": (lambda x, y: torch.cat([x[y[:, 0].abs().long()], -y], 1) * y.shape[0], torch.float32),
    "transposed": (lambda x, y: x.t().contiguous().sin() + y.t(), torch.float32),
    "in place": (in_place, torch.float32),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_both_tiers_give_the_same_bits_with_every_tiling(name, kernels):
    fn, dtype = PROGRAMS[name]
    on_vm, native = compiled(fn, True, tier="vm"), compiled(fn, True, tier="native", autotune=False)
    for shape in [(70, 1024), (33, 64), (300, 1100), (9, 13)]:
        args = torch.randn(shape).to(dtype), torch.randn(shape).to(dtype)
        expected = tensors_in(on_vm(*(inputs := copied(args))), inputs)
        native(*copied(args))
        libraries = [kernel for kernel in kernels if kernel.tier == "native"]
        assert libraries
        for choice in itertools.product(*_CHOICES.values()):
            for each in libraries:
                each.compiled._tiling = Tiling(**dict(zip(_CHOICES, choice, strict=True)))
                each.native.use_library(each.compiled._handle)
            assert_same_bits((native(*(inputs := copied(args))), inputs), expected)


def test_the_generated_loop_does_the_work(monkeypatch, empty_cache):
    generate = library.generate

    def with_a_fault(spec):
        generated = generate(spec)
        return generated._replace(source=generated.source.replace("op::mul", "op::add"))

    monkeypatch.setattr(library, "generate", with_a_fault)
    assert compiled(lambda x: x * 5, tier="native")(torch.ones(4, 64)).unique().tolist() == [6]


@pytest.mark.parametrize(("vm_seconds", "tier"), [(2.0, "native"), (0.5, "vm")])
def test_hot_kernel_is_swapped_in_if_it_is_faster(vm_seconds, tier, monkeypatch, kernels, empty_cache):
    monkeypatch.setattr(_runtime, "HOT_SECONDS", 0)
    monkeypatch.setattr(
        "inductor_npu._native.kernels.race",
        lambda launches, _: [vm_seconds if launch == kernels[0].on_vm else 1.0 for launch in launches],
    )
    fn, x = compiled(lambda x: x.exp() * 2, tier="auto"), torch.randn(8, 64)
    results = [fn(x) for _ in range(_runtime.HOT_LAUNCHES - 1)]
    assert not empty_cache.exists()
    results.append(fn(x))
    assert kernels[0].tier == "vm"
    while not background.is_idle():
        time.sleep(0.05)
    results += [fn(x), fn(x)]
    assert kernels[0].tier == tier
    assert_same_bits(results, results[:1] * len(results))


def test_max_autotune_compiles_from_the_first_launch(kernels, empty_cache, monkeypatch):
    monkeypatch.delenv("INDUCTOR_NPU_TIER")
    fn = torch.compile(lambda x: x.exp() * 3, backend="inductor_npu", mode="max-autotune")
    fn(torch.ones(3))
    assert kernels[0]._library.result().generated.kernel_key.startswith("inductor_npu_exp_mul")


def test_tuning_leaves_mutated_arguments_alone_and_is_stored(kernels, empty_cache):
    check("inductor_npu", in_place, (torch.randn(9, 64), torch.randn(9, 64)), options={"tier": "native"})
    assert all(type(kernel.compiled) is NpuInductorAutoTuneKernel for kernel in kernels)
    stored = [json.loads(path.read_text()) for path in empty_cache.glob("v1/*/tuning-*.json")]
    assert sorted(record["tiling"] for record in stored) == sorted(list(k.compiled._tiling) for k in kernels)


def test_without_a_compiler_auto_stays_on_the_vm_and_says_so_once(monkeypatch, kernels):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(_runtime, "HOT_SECONDS", 0)
    fn, x = compiled(lambda x: (x.exp() @ x).sin(), tier="auto"), torch.randn(8, 8)
    with pytest.warns(RuntimeWarning, match=r"stays on the VM: no C\+\+ compiler was found") as said:
        for _ in range(_runtime.HOT_LAUNCHES + 2):
            torch.testing.assert_close(fn(x), (x.exp() @ x).sin())
            while not background.is_idle():
                time.sleep(0.01)
    assert (len(said), [kernel.tier for kernel in kernels]) == (1, ["vm", "vm"])
    with pytest.raises(RuntimeError, match="tried no-such-compiler"):
        compiled(torch.cos, tier="native")(x)


def test_process_never_waits_for_a_compile_at_exit(tmp_path, empty_cache):
    compiler, pid_file = tmp_path / "endless", tmp_path / "pid"
    compiler.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exit\necho $$ > {pid_file}\nexec sleep 1000\n')
    compiler.chmod(0o700)
    script = f"""
import os, torch
fn = torch.compile(torch.exp, backend="inductor_npu")
while not os.path.exists({str(pid_file)!r}) or not os.path.getsize({str(pid_file)!r}):
    fn(torch.ones(100_000))
"""
    run_python("-c", script, env={"CXX": str(compiler), "INDUCTOR_NPU_TIER": "auto"}, timeout=200)
    state = subprocess.run(
        ["ps", "-o", "stat=", "-p", pid_file.read_text().strip()], capture_output=True, text=True
    )
    assert state.stdout.strip()[:1] in ("", "Z")


SECOND_PROCESS = """
import sys, torch
from inductor_npu._native import kernels
work = []
compiles = lambda event, args: event == "subprocess.Popen" and "-shared" in args[1]
sys.addaudithook(lambda *call: compiles(*call) and work.append("compile"))
race = kernels.race
kernels.race = lambda *args: work.append("tune") or race(*args)
fn, x = torch.compile(lambda x: x.exp() + 1, backend="inductor_npu"), torch.ones(3, 64)
fn(x)
print(sorted(set(work)))
if sys.argv[1] == "profile":
    with torch.profiler.profile(record_shapes=True) as profile:
        fn(x)
    ours = [event for event in profile.events() if event.name.startswith("inductor_npu")]
    print([(event.name, event.input_shapes, event.kwinputs) for event in ours])
"""


def test_second_process_compiles_and_tunes_nothing_and_can_profile(empty_cache):
    first, second = (
        run_python("-c", SECOND_PROCESS, job, env={"INDUCTOR_NPU_TIER": "native"}).stdout.splitlines()
        for job in ("run", "profile")
    )
    assert first == ["['compile', 'tune']"]
    description = {"tensors": "float32[3, 64], float32[3, 64]"}
    assert second == ["[]", str([("inductor_npu_exp_add", [[3, 64], [3, 64]], description)])]


def test_profiling_flag_is_set_only_on_a_change(kernels):
    fn, x = compiled(lambda x: x.cos() - 2, tier="native"), torch.ones(5)
    fn(x)
    instructions, wrapper, setter, *rest = kernels[0].compiled._handle
    calls, function = [], ctypes.PYFUNCTYPE(None, ctypes.c_uint8)
    spy = function(lambda on: calls.append(on) or function(setter)(on))
    kernels[0].native.use_library((instructions, wrapper, ctypes.cast(spy, ctypes.c_void_p).value, *rest))
    fn(x)
    with torch.profiler.profile() as profile:
        fn(x), fn(x)
    fn(x), fn(x)
    assert calls == [True, False]
    assert [event.name for event in profile.events()].count("inductor_npu_cos_sub") == 2


def test_models_that_share_a_library_log_to_their_own_files(tmp_path, kernels):
    paths = [tmp_path / "first %s.log", tmp_path / "second 'ü'.log", None]
    models = [compiled(lambda x: x.sqrt() * 3, True, tier="native", debug_log=path) for path in paths]
    for model in models:
        model(torch.ones(2, 7))
    assert len({id(kernel.compiled._exports) for kernel in kernels}) == 1

    def work(model, rows):
        for _ in range(50):
            model(torch.ones(rows, 7))
            models[2](torch.ones(9, 7))

    threads = [threading.Thread(target=work, args=pair) for pair in zip(models, (3, 4), strict=False)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for path, rows in zip(paths, (3, 4), strict=False):
        first, *lines = path.read_text().splitlines()
        assert first.startswith("inductor_npu_sqrt_mul(float32[2, 7], float32[2, 7]) tile=")
        assert [line.split(")")[0] for line in lines] == [
            f"inductor_npu_sqrt_mul(float32[{rows}, 7], float32[{rows}, 7]"
        ] * 50


def test_library_has_a_c_interface_and_needs_no_torch(kernels, empty_cache):
    fn = compiled(lambda x: x.log() + 4, tier="native", autotune=False)
    fn(torch.ones(3))
    kernel, (path,) = kernels[0].compiled, empty_cache.glob("v1/*/kernel.so")
    assert type(kernel) is NpuInductorKernel
    symbols = subprocess.run(["nm", "-D", path], capture_output=True, text=True, check=True).stdout
    exported = {line.split()[-1] for line in symbols.splitlines() if " T " in line}
    assert exported == {"init", "wrapper", "release", "set_prof_enabled", "set_debug_log_path"}
    assert not any(word in symbols for word in ("torch", "c10", "Py"))
    loaded, key = ctypes.CDLL(str(path)), kernel._key
    assert loaded.init(ctypes.c_int64(library.INTERFACE + 1), key) == 1
    assert loaded.init(ctypes.c_int64(library.INTERFACE), b"another kernel") == 1
    assert loaded.release(key) == 0
    with pytest.raises(ValueError, match="its library refused the launch"):
        fn(torch.ones(3))


def test_shape_expressions_keep_pythons_division(tmp_path):
    a, b = sympy.symbols("a b", integer=True)
    forms = {
        FloorDiv(a, b): lambda a, b: a // b,
        PythonMod(a, b): lambda a, b: a % b,
        sympy.Mod(a - 3, b): lambda a, b: (a - 3) % b,
        ModularIndexing(a, 2, b): lambda a, b: a // 2 % b,
        Max(a, -2) * Min(b, a, 1) - a**3: lambda a, b: max(a, -2) * min(b, a, 1) - a**3,
    }
    prints = "".join(f'printf("%ld ", long({expressions.to_cpp(e, {a: "a", b: "b"})}));' for e in forms)
    source = tmp_path / "main.cpp"
    source.write_text(
        '#include <stdio.h>\n#include "shapes.h"\nusing namespace dvm;\nint main() {'
        f"for (int64_t a = -9; a < 10; ++a) for (int64_t b = -4; b < 5; ++b) if (b) {{ {prints} }} }}"
    )
    folder = expressions.__file__.removesuffix("expressions.py")
    subprocess.run(["c++", "-std=c++17", f"-I{folder}", source, "-o", tmp_path / "main"], check=True)
    printed = subprocess.run([tmp_path / "main"], capture_output=True, text=True, check=True).stdout
    pairs = [(a, b) for a in range(-9, 10) for b in range(-4, 5) if b]
    assert list(map(int, printed.split())) == [python(*pair) for pair in pairs for python in forms.values()]


@pytest.mark.parametrize("is_waited_for", [False, True])
def test_compiler_has_the_lowest_priority_unless_it_is_waited_for(tmp_path, is_waited_for):
    fake = compiler.Compiler(("sh", "-c", "sleep 1; nice; cat /proc/self/autogroup; exit 1"), "")
    with pytest.raises(compiler.CannotCompile) as failure:
        fake.build(tmp_path / "source", tmp_path / "library", is_waited_for=is_waited_for)
    assert f"status 1: {os.nice(0) if is_waited_for else 19}\n" in str(failure.value)
    assert ("nice 19" in str(failure.value)) is (os.path.exists("/proc/self/autogroup") and not is_waited_for)
