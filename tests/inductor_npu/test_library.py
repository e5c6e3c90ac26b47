"""`inductor-npu build`, and its libraries in programs without Python."""

import ctypes
import runpy
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch import nn
from torch.export import Dim

import dvm_fusion
from inductor_npu._cli import main
from tests.harness.contractions import small_cnn
from tests.harness.model_checks import assert_each_close
from tests.harness.models import build_model
from tests.harness.processes import REPOSITORY

EXAMPLES = REPOSITORY / "examples"


def program_of(source, folder, name):
    flags = "-std=c99", "-Wall", "-Werror", f"-I{folder}", f"-L{folder}", f"-l{name}", f"-Wl,-rpath,{folder}"
    subprocess.run(["cc", source, *flags, "-o", folder / "program"], check=True)
    libraries = subprocess.check_output(["ldd", folder / "program"], text=True)
    assert f"lib{name}.so" in libraries and "torch" not in libraries and "libpython" not in libraries
    return folder / "program"


@pytest.mark.parametrize(
    "name", ["tiny", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.slow)]
)
@torch.no_grad()
def test_the_example_generates_eagers_tokens(tmp_path, name):
    serve, ids = runpy.run_path(EXAMPLES / "serve.py"), torch.tensor([[5, 90, 41, 200, 7]])
    if name == "tiny":
        model = build_model("llama", layers=1, initializer_range=0.2)
    else:
        model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    serve["save_decoder"](serve["quantized"](model.eval()), tmp_path / "decoder.dvm", 16)
    assert main(["build", str(tmp_path / "decoder.dvm"), "-o", str(tmp_path / "out")]) == 0
    command = [
        program_of(EXAMPLES / "generate.c", tmp_path / "out", "decoder"),
        tmp_path / "out" / "decoder.weights",
    ]
    prompt = list(map(str, ids[0].tolist()))
    for _ in range(6):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
    assert list(map(int, subprocess.check_output([*command, "6", *prompt]).split())) == ids[0, 5:].tolist()
    for arguments, message in [
        (["20", *prompt], "out of"),
        (["1", *prompt * 4], "ids.shape[1] <= 15"),
        (["1", "99999"], "99999"),
    ]:
        done = subprocess.run([*command, *arguments], capture_output=True, text=True)
        assert done.returncode == 1 and message in done.stderr


class First(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net.eval()

    def forward(self, x):
        return self.net(x)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"])
@torch.no_grad()
def test_pretrained_models_run_from_c(tmp_path, name):
    is_text = "resnet" not in name
    model = First((hf.AutoModel if is_text else hf.AutoModelForImageClassification).from_pretrained(name))
    example, x = (
        torch.randint(1000, 9000, (n, 9 + n)) if is_text else torch.randn(n, 3, 224, 224) for n in (2, 1)
    )
    dynamic = {0: Dim.DYNAMIC, 1: Dim.AUTO}
    dvm_fusion.save(torch.export.export(model, (example,), dynamic_shapes=(dynamic,)), tmp_path / "net.dvm")
    assert main(["build", str(tmp_path / "net.dvm"), "-o", str(tmp_path)]) == 0
    program = program_of(Path(__file__).with_name("run_once.c"), tmp_path, "net")
    command = [program, tmp_path / "net.weights", *map(str, (*((0, 64) if is_text else (2, 32)), *x.shape))]
    answer = subprocess.check_output(command, input=x.numpy().tobytes())
    assert_each_close(torch.frombuffer(bytearray(answer), dtype=torch.float32), model(x).flatten())


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class Library:
    """Calls a library named "net" with torch's own DLPack tensors."""

    def __init__(self, folder):
        self.c, self.folder = ctypes.CDLL(str(folder / "libnet.so")), folder
        self.c.net_error.restype = ctypes.c_char_p

    def check(self, status):
        if status:
            raise ValueError(self.c.net_error().decode())

    def open(self, name="net.weights"):
        self.check(self.c.net_open(bytes(self.folder / name), ctypes.byref(model := ctypes.c_void_p())))
        return model

    def run(self, model, *tensors, outputs=3):
        pointer, capsule = (
            ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
                ("PyCapsule_GetPointer", ctypes.pythonapi)
            ),
            ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
                ("PyCapsule_New", ctypes.pythonapi)
            ),
        )
        held = [torch.utils.dlpack.to_dlpack(x) for x in tensors]
        inputs = (DLTensor * len(held))(*(DLTensor.from_address(pointer(x, b"dltensor")) for x in held))
        results = (ctypes.c_void_p * outputs)()
        self.check(
            self.c.net_run(model, inputs, ctypes.c_size_t(len(held)), results, ctypes.c_size_t(outputs))
        )
        return [torch.from_dlpack(capsule(each, VERSIONED, None)) for each in results]


VERSIONED = b"dltensor_versioned"


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = small_cnn()
        self.register_buffer("calls", torch.tensor([7.0]))

    def forward(self, x, named, scale):
        self.calls += 1
        (total,) = named.values()
        logits = self.net(x) * scale
        total += logits
        return logits.t(), None, logits[:, 1::2], self.calls


KEY = "*/ odd /* name ??/ é {0}"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, model, batch = tmp_path_factory.mktemp("library"), Counting(), Dim("batch", max=9)
    example = torch.randn(2, 3, 30, 31), {KEY: torch.zeros(2, 40)}, 3
    program = torch.export.export(model, example, dynamic_shapes=({0: batch}, {KEY: {0: batch}}, Dim.DYNAMIC))
    dvm_fusion.save(program, folder / "my model.dvm")
    assert main(["build", str(folder / "my model.dvm"), "-o", str(folder), "--name", "net"]) == 0
    return Library(folder), model


def test_sizes_strides_updates_and_states(built):
    library, model = built

    def converse(batch):
        opened = library.open()
        for calls in (8, 9, 8):
            x, total = torch.randn(batch, 31, 30, 3).transpose(1, 3), torch.ones(40, batch).t()
            got, logits = library.run(opened, x, total, torch.tensor(2)), model.net(x) * 2
            assert_each_close(
                [*got, total], [logits.t(), logits[:, 1::2], torch.tensor([calls * 1.0]), logits + 1]
            )
            assert all(each.is_contiguous() for each in got)
            if calls == 9:
                library.check(library.c.net_reset(opened))
        library.c.net_close(opened)

    list(ThreadPoolExecutor(3).map(converse, [1, 2, 9]))


def test_profiling_is_switched_at_run_time(built):
    library, steps = built[0], []
    opened, arguments = library.open(), (torch.randn(2, 3, 30, 31), torch.ones(2, 40), torch.tensor(2))
    report = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_double, ctypes.c_void_p)(
        lambda *step: steps.append(step)
    )
    results = []
    for function, threads in ((None, 1), (report, 2), (None, 0)):
        library.c.net_set_profiler(function, None), library.c.net_set_threads(threads)
        results.append(library.run(opened, *arguments)[0])
    assert [seconds > 0 for name, seconds, _ in steps if name == b"dvm::convolution"] == [True] * 4
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, torch.ones(2, 3, 30, 31).double(), "x must have the dtype float32"),
        (0, torch.ones(3, 30, 31), "x must have 4 dimensions, not 3"),
        (0, torch.ones(2, 3, 30, 32), "x.shape[3] must be 31, not 32"),
        (1, torch.ones(3, 40), f"named[{KEY!r}].shape[0] must be 2, not 3"),
        (
            slice(2),
            [torch.ones(10, 3, 30, 31), torch.ones(10, 40)],
            "the model was exported for x.shape[0] <= 9",
        ),
        (slice(2, 3), [], "the model takes 3 inputs, and gives 3 outputs"),
    ],
)
def test_the_argument_that_fails_is_named(built, position, value, message):
    arguments = [torch.ones(2, 3, 30, 31), torch.ones(2, 40), torch.tensor(2)]
    arguments[position] = value
    with pytest.raises(ValueError) as caught:
        built[0].run(built[0].open(), *arguments)
    assert str(caught.value) == message


def test_other_weights_are_refused(built):
    library = built[0]
    data = (library.folder / "net.weights").read_bytes()
    for changed in (data[:-1], data[:-1] + b"?"):
        (library.folder / "other").write_bytes(changed)
        with pytest.raises(ValueError, match="cut short, or holds other weights"):
            library.open("other")
    with pytest.raises(ValueError, match=r"cannot open .*No such file"):
        library.open("missing")


def test_what_cannot_be_built_is_refused(tmp_path, capsys, built, monkeypatch):
    class Sorting(nn.Module):
        def forward(self, x):
            return x.sort().values + 1

    def refused(message, *arguments):
        assert main(["build", *map(str, arguments), "-o", str(tmp_path / "out")]) == 1
        assert message in capsys.readouterr().err

    dvm_fusion.save(torch.export.export(Sorting(), (torch.ones(3),)), tmp_path / "sorting.dvm")
    refused(
        f"aten.sort.default at test_library.py:{Sorting.forward.__code__.co_firstlineno + 1}",
        tmp_path / "sorting.dvm",
    )
    refused("No such file", tmp_path / "missing.dvm")
    refused("no safetensors file", __file__)
    refused("choose another with --name", shutil.copy(built[0].folder / "my model.dvm", tmp_path / "1.dvm"))
    monkeypatch.setattr("sys.platform", "darwin")
    refused("only on Linux", tmp_path / "1.dvm")
    assert not (tmp_path / "out").exists()
