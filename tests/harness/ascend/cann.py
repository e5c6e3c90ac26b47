"""Building the simulated libraries, and reading their log."""

import ctypes
import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
from pathlib import Path

# Each chip's name and cube cores.
CHIPS = {"A2": ("Ascend910B1", 25), "A3": ("Ascend910_9391", 25), "A5": ("Ascend950PR_9599", 36)}
_OTHER_LIBRARIES = """hccl acl_op_compiler ge_runner graph acl_tdt_channel opapi nnopbase runtime msprofiler
ms_tools_ext mspti ascend_ml ascend_hal""".split()
_SOURCE = Path(__file__).with_name("cann.c")
# PyPI has no CPU build of torch, and torch_npu refuses to load beside one that has CUDA.
_HIDING_CUDA = """
import os
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
import torch
real, torch._C._get_accelerator = torch._C._get_accelerator, lambda *_: torch.device("cpu")
import torch_npu
torch._C._get_accelerator = real
"""
# Both register the same names of allocator settings, and a duplicate aborts. So each gets a list of its own.
_SEPARATE_SETTINGS = b"""
#include <string>
#include <unordered_set>
using Keys = std::unordered_set<std::string>;
namespace c10::CachingAllocator::AcceleratorAllocatorConfig {
Keys& getMutableKeys() { return *new Keys; }
}
"""


def _wanted_functions():
    wheel = Path(importlib.util.find_spec("torch_npu").origin).parent
    binaries = [*wheel.glob("_C*.so"), *wheel.glob("lib/lib*.so")]
    listing = subprocess.run(["nm", "-Du", *binaries], capture_output=True, text=True, check=True).stdout
    linked = re.findall(r" U ((?:acl|rt[A-Z]|Msprof)\w+)$", listing, re.MULTILINE)
    contents = (wheel / "lib" / "libtorch_npu.so").read_bytes()
    looked_up = re.findall(rb"\0((?:aclrt|aclnn|aclmdl|aclprof|aclSetCompileopt)\w*)(?=\0)", contents)
    return {*linked, *map(bytes.decode, looked_up)}


def _has_cuda():
    return "+cpu" not in importlib.metadata.version("torch") and platform.machine() == "x86_64"


def build(home):
    libraries = home / "lib64"
    for folder in (libraries, home / "runtime", home / "compiler", home / "opp"):
        folder.mkdir(parents=True, exist_ok=True)
    written = set(re.findall(r"^\w.*?(\w+)\(", _SOURCE.read_text(), re.MULTILINE))
    stubs = home / "stubs.c"
    # torch_npu looks for the aclnn ops even while tracing. They exist, but fail rather than compute nothing,
    # until `stub_operators` is called.
    lines = [
        f"int {name}(void) {{ return {'simulated_op_status' if 'aclnn' in name else 0}; }}"
        for name in sorted(_wanted_functions() - written)
    ]
    stubs.write_text("\n".join(["extern int simulated_op_status;", *lines]))
    shared = ["cc", "-shared", "-fPIC", "-o"]
    if _has_cuda():
        (home / "sitecustomize.py").write_text(_HIDING_CUDA)
        subprocess.run(
            [*shared, home / "preload.so", "-xc++", "-", "-lstdc++"], input=_SEPARATE_SETTINGS, check=True
        )
    subprocess.run([*shared, libraries / "libascendcl.so", _SOURCE, stubs], check=True)
    for name in _OTHER_LIBRARIES:
        link = [f"-L{libraries}", "-Wl,--no-as-needed", "-lascendcl"]
        subprocess.run([*shared, libraries / f"lib{name}.so", "-xc", os.devnull, *link], check=True)


def environment(home, chip, queue):
    name, cores = CHIPS[chip]
    return {
        "ASCEND_HOME_PATH": str(home),
        "ASCEND_OPP_PATH": str(home / "opp"),
        "LD_LIBRARY_PATH": os.pathsep.join(
            filter(None, [str(home / "lib64"), os.environ.get("LD_LIBRARY_PATH")])
        ),
        **({"LD_PRELOAD": str(home / "preload.so")} if _has_cuda() else {}),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")])),
        "SIMULATED_SOC": name,
        "SIMULATED_CUBE_CORES": str(cores),
        "TASK_QUEUE_ENABLE": str(queue),
        "TORCH_WARM_POOL": "0",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def is_simulated():
    return "SIMULATED_SOC" in os.environ


def stub_operators(is_stubbed):
    """Whether each of CANN's operators reports success. Either way it leaves its outputs as they were."""
    ctypes.c_int.in_dll(ctypes.CDLL("libascendcl.so"), "simulated_op_status").value = (
        0 if is_stubbed else 500001
    )


def hold_back(seconds):
    """The next launch takes that long. With a task queue, its caller goes on meanwhile."""
    ctypes.c_int.in_dll(ctypes.CDLL("libascendcl.so"), "simulated_delay").value = int(1000 * seconds)


def _finish_launches():
    import torch

    torch.npu.synchronize()


def launches(wait=True):
    if wait:
        _finish_launches()
    return ctypes.CDLL("libascendcl.so").simulated_launches()


def take_events():
    _finish_launches()
    take = ctypes.CDLL("libascendcl.so").simulated_take_events
    take.restype = ctypes.c_char_p
    return take().decode().splitlines()
