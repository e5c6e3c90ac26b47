"""The native tier: its bits, its tuning, its C interface, and how kernels get there."""

import ctypes
import itertools
import json
import subprocess
import threading
from collections import Counter

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch.utils._sympy.functions import FloorDiv, Max, Min, ModularIndexing, PythonMod

from inductor_npu import NpuInductorAutoTuneKernel, NpuInductorKernel
from inductor_npu._native import expressions, library
from inductor_npu._native.kernels import _CHOICES, Tiling
from tests.harness.compilers import assert_same_bits, check, copied, tensors_in
from tests.harness.contractions import steps_of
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


def max_autotune(fn):
    return torch.compile(fn, backend="inductor_npu", mode="max-autotune", isolate_recompiles=True)


@pytest.mark.parametrize(("vm_seconds", "tier"), [(2.0, "native"), (0.5, "vm")])
def test_max_autotune_takes_native_code_if_it_is_faster(vm_seconds, tier, monkeypatch, kernels, empty_cache):
    monkeypatch.delenv("INDUCTOR_NPU_TIER")
    monkeypatch.setattr(
        "inductor_npu._native.kernels.race",
        lambda launches, _: [vm_seconds if launch == kernels[0].on_vm else 1.0 for launch in launches],
    )
    fn, x = max_autotune(lambda x: x.exp() * 2), torch.randn(8, 64)
    results = [fn(x)]
    assert kernels[0].tier == tier
    assert_same_bits([*results, fn(x)], [compiled(lambda x: x.exp() * 2, tier="vm")(x)] * 2)


def test_default_tier_is_the_vm_and_keeps_its_epilogues(kernels, empty_cache, monkeypatch):
    monkeypatch.delenv("INDUCTOR_NPU_TIER")
    fn, x = compiled(lambda x: (x @ x).tanh(), cpu_matmul=True), torch.randn(300, 300)
    assert all(steps_of(fn, x) == Counter(matmul=1, inside=1) for _ in range(40))
    assert (kernels[0].tier, empty_cache.exists()) == ("vm", False)


def test_tuning_leaves_mutated_arguments_alone_and_is_stored(kernels, empty_cache):
    check("inductor_npu", in_place, (torch.randn(9, 64), torch.randn(9, 64)), options={"tier": "native"})
    assert all(type(kernel.compiled) is NpuInductorAutoTuneKernel for kernel in kernels)
    stored = [json.loads(path.read_text()) for path in empty_cache.glob("v1/*/tuning-*.json")]
    assert sorted(record["tiling"] for record in stored) == sorted(list(k.compiled._tiling) for k in kernels)


def test_without_a_compiler_max_autotune_stays_on_the_vm_and_says_so_once(monkeypatch, kernels):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.delenv("INDUCTOR_NPU_TIER")
    fn, x = max_autotune(lambda x: (x.exp() @ x).sin()), torch.randn(8, 8)
    with pytest.warns(RuntimeWarning, match=r"stays on the VM: no C\+\+ compiler was found") as said:
        torch.testing.assert_close([fn(x), fn(x)], [(x.exp() @ x).sin()] * 2)
    assert (len(said), [kernel.tier for kernel in kernels]) == (1, ["vm", "vm"])
    with pytest.raises(RuntimeError, match="tried no-such-compiler"):
        compiled(torch.cos, tier="native")(x)


def test_thread_that_outlives_the_main_one_can_compile(empty_cache):
    script = """
import threading, torch
def work():
    threading.main_thread().join()
    print(compiled(torch.zeros(3)).tolist())
torch.compile(torch.sin, backend="inductor_npu")(torch.zeros(3))
compiled = torch.compile(torch.exp, backend="inductor_npu", options={"tier": "native"})
threading.Thread(target=work).start()
"""
    assert run_python("-c", script).stdout == "[1.0, 1.0, 1.0]\n"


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
