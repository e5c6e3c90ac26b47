"""The model file: other processes, processors and releases, and files that are damaged or made up."""

import json
import os
import random
import struct
import zlib
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn
from torch.export import Dim

import dvm_fusion
from dvm_fusion._entry.model import container, files
from tests.harness.compilers import assert_same_bits, watch
from tests.harness.contractions import small_cnn
from tests.harness.model_checks import assert_each_close
from tests.harness.processes import run_python

from .saved import reloaded

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A file's bytes, an argument and its result."""
    torch.manual_seed(0)
    model, x, path = small_cnn(), torch.randn(2, 3, 30, 31), tmp_path_factory.mktemp("saved") / "model.dvm"
    reloaded(path, model, (x,), dynamic=({0: Dim.DYNAMIC},), options={"cpu_matmul": True})
    return path.read_bytes(), x, model(x)


def with_fields(data, change):
    """The file after `change` has edited its fields, with their checksums put right."""
    (length,) = struct.unpack("<Q", data[:8])
    header = json.loads(data[8 : 8 + length])
    metadata = header["__metadata__"]
    fields = {name: json.loads(metadata[name]) for name in json.loads(metadata["checksums"])}
    change(fields)
    texts = {name: json.dumps(value) for name, value in fields.items()}
    metadata |= texts | {
        "checksums": json.dumps({name: zlib.crc32(text.encode()) for name, text in texts.items()})
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text + data[8 + length :]


LOADING = """
import sys, torch, dvm_fusion
result = dvm_fusion.load(sys.argv[1])(torch.ones(1, 3, 30, 31))
print(list(result.shape), [name for name in ("torch._dynamo", "transformers") if name in sys.modules])
"""


@pytest.mark.parametrize("has_plan", [True, False])
def test_a_new_process_needs_neither_dynamo_nor_the_models_code(path, saved, has_plan):
    path.write_bytes(
        saved[0] if has_plan else with_fields(saved[0], lambda fields: fields.update(cache=None))
    )
    assert run_python("-c", LOADING, path).stdout.strip() == "[1, 40] []"


def test_weights_are_mapped_from_the_file_on_cache_lines(path, saved, monkeypatch):
    path.write_bytes(saved[0])
    monkeypatch.setattr(files, "plan_program", None)  # the file's own plan is used
    lines = (loaded := dvm_fusion.load(path)) and Path("/proc/self/maps").read_text().splitlines()
    spans = [
        range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines if str(path) in line
    ]
    addresses = [weight.data_ptr() for weight in loaded._weights]
    assert addresses and all(any(at in span for span in spans) and at % 64 == 0 for at in addresses)
    assert os.fspath(Path(__file__).parents[2]).encode() not in saved[0]


def test_another_processor_plans_it_again(path, saved, instruction_set, monkeypatch):
    path.write_bytes(saved[0])
    monkeypatch.setenv("DVM_FUSION_ISA", instruction_set)
    activity = watch(dvm_fusion.load(path), saved[1])
    assert_each_close(activity.result, saved[2])
    assert activity.contractions and not activity.aten


def test_another_release_ignores_the_plan(path, saved):
    path.write_bytes(with_fields(saved[0], lambda fields: fields["cache"].update(key="another", plan="[99]")))
    assert_each_close(dvm_fusion.load(path)(saved[1]), saved[2])


def test_checking_is_switched_on_by_the_process_that_loads(path, saved, monkeypatch):
    path.write_bytes(saved[0])
    monkeypatch.setenv("DVM_FUSION_CHECK", str(path.parent / "bad"))
    activity = watch(dvm_fusion.load(path), saved[1])
    assert_each_close(activity.result, saved[2])
    assert activity.contractions and activity.aten


def test_the_sample_of_version_1_still_opens(our_contractions):
    """samples/make.py wrote it. Never write it again: a later format gets a sample of its own."""
    expected = safetensors.torch.load_file(SAMPLES / "results-1.safetensors")
    state = dvm_fusion.load(SAMPLES / "model-1.dvm").new_state()
    for call in ("first", "second"):
        activity = watch(state, expected[f"{call}.images"], {"ids": expected[f"{call}.ids"]}, scale=0.5)
        assert_each_close(activity.result, {name: expected[f"{call}.{name}"] for name in ("logits", "calls")})
        assert {"dvm::convolution", "dvm::matmul", "dvm::attention"} <= set(activity.contractions)


def test_saving_replaces_the_file_whole_or_not_at_all(path, monkeypatch):
    first, second, x = nn.Linear(64, 64), nn.Linear(64, 64), torch.randn(5, 64)
    old = reloaded(path, first, (x,))
    want, new = old(x), reloaded(path, second, (x,))
    assert_same_bits(old(x), want)

    def disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        reloaded(path, first, (x,))
    assert_same_bits(dvm_fusion.load(path)(x), new(x))
    assert [*path.parent.iterdir()] == [path]
    (usual := path.with_name("usual")).touch()
    assert path.stat().st_mode == usual.stat().st_mode


def test_paths_as_users_write_them(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    monkeypatch.chdir(path.parent)
    model, x = nn.Linear(3, 2), torch.ones(3)
    for name in ("~/mod èle", "relative.dvm"):
        assert_each_close(reloaded(name, model, (x,))(x), model(x))
    for name, problem in [("missing/model.dvm", "its folder does not exist"), (".", "it is a folder")]:
        with pytest.raises(OSError, match=problem):
            reloaded(name, model, (x,))
    for name, error in [("missing.dvm", FileNotFoundError), (".", IsADirectoryError)]:
        with pytest.raises(error):
            dvm_fusion.load(name)


def test_files_of_other_kinds_are_refused(path, saved):
    def refused(message):
        with pytest.raises(ValueError, match=f"cannot load {path}: .*{message}"):
            dvm_fusion.load(path)

    torch.save(nn.Linear(2, 2), path), refused("no safetensors file")
    safetensors.torch.save_file({"w": torch.ones(2)}, path), refused("dvm_fusion.save did not write it")
    (
        path.write_bytes(saved[0].replace(b'"version":"1"', b'"version":"2"')),
        refused("version 2.*upgrade dvm-fusion"),
    )
    for length in (0, 7, 100, len(saved[0]) // 2, len(saved[0]) - 1):
        path.write_bytes(saved[0][:length]), refused("cut short")
    path.write_bytes(saved[0] + b"more"), refused("damaged")
    with path.open("wb") as file:
        file.write(struct.pack("<Q", container.LARGEST_HEADER + 1) + b"{"), file.truncate(1 << 33)
    refused("too large")


@pytest.mark.parametrize(
    "name",
    [
        "aten.from_file.default",
        "aten.save.default",
        "builtins.eval",
        "os:system",
        "torch.load",
        "aten.__class__.__init__",
    ],
)
@pytest.mark.parametrize("field", ["graph", "plan"])
def test_a_file_cannot_name_code(path, saved, name, field):
    def change(fields):
        if field == "graph":
            fields["cache"], fields["graph"]["nodes"][-1]["op"] = None, name
        else:
            version, _, _ = json.loads(fields["cache"]["plan"])
            fields["cache"]["plan"] = json.dumps([version, [], {"function": [name]}])

    path.write_bytes(with_fields(saved[0], change))
    with pytest.raises(ValueError, match=r"may not name|unknown item function"):
        dvm_fusion.load(path)


@pytest.mark.parametrize("operands", [["__import__('os').abort()", 1], [{"tuple": ["1/0"]}], [10, 10**12]])
def test_an_expression_is_never_evaluated_as_code(path, saved, operands):
    bad = {"expression": "Pow", "of": operands}
    path.write_bytes(
        with_fields(saved[0], lambda fields: fields["signature"]["constraints"][0].update(condition=bad))
    )
    with pytest.raises(ValueError, match=r"takes only numbers|power is too large"):
        dvm_fusion.load(path)


def test_a_changed_byte_is_refused_or_does_no_harm(path, saved):
    (data, x, _), rng, refusals = saved, random.Random(0), 0
    path.write_bytes(data)
    want, header = dvm_fusion.load(path)(x), 8 + struct.unpack("<Q", data[:8])[0]
    for _ in range(150):
        damaged = bytearray(data)
        damaged[rng.randrange(rng.choice([header, len(data)]))] ^= 1 << rng.randrange(8)
        path.unlink(), path.write_bytes(damaged)
        try:
            loaded = dvm_fusion.load(path)
        except ValueError:
            refusals += 1
        else:
            assert_same_bits(loaded(x), want)
    assert refusals > 60


def _mutate(rng, value):
    """Changes one item somewhere inside a nest of JSON."""
    places = []
    pending = [value]
    while pending:
        nest = pending.pop()
        for key, item in nest.items() if isinstance(nest, dict) else enumerate(nest):
            places.append((nest, key))
            pending += [item] if isinstance(item, dict | list) else []
    nest, key = rng.choice(places)
    other, other_key = rng.choice(places)
    numbers = (
        [nest[key] + rng.choice([-1, 1, 16]), nest[key] * 2, 0, -1, 1 << 62] if type(nest[key]) is int else []
    )
    nest[key] = json.loads(json.dumps(rng.choice([None, [], other[other_key], *numbers * 3])))


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(200, 4000, 200))]
)
def test_made_up_fields_raise_and_never_crash(path, saved, first):
    refusals = 0
    for seed in range(first, first + 200):
        rng = random.Random(seed)

        def change(fields, rng=rng):
            name = rng.choice(["plan"] * 5 + ["graph", "signature", "tensors", "tensors"])
            if name == "plan":
                _mutate(rng, plan := json.loads(fields["cache"]["plan"]))
                fields["cache"]["plan"] = json.dumps(plan)
            else:
                _mutate(rng, fields[name])
                fields["cache"] = None if name == "graph" else fields["cache"]

        print(seed)
        path.unlink(missing_ok=True), path.write_bytes(with_fields(saved[0], change))
        try:
            loaded = dvm_fusion.load(path)
        except ValueError:
            refusals += 1
            continue
        try:
            loaded(saved[1])
        except (ValueError, TypeError, RuntimeError, LookupError, MemoryError):
            refusals += 1
    assert refusals > 80
