"""Each block of docs/recipes.md against eager. `make test-recipes` installs the libraries."""

import functools
import re

import pytest
import torch

import dvm_fusion
from tests.harness.compilers import watch
from tests.harness.docs import code_blocks
from tests.harness.processes import REPOSITORY

PAGE = "docs/recipes.md"
RECIPES = re.findall(r"(?m)^## (.*)", (REPOSITORY / PAGE).read_text())


def run(setup, block):
    names = {}
    exec(code_blocks(PAGE, "python")[0] + setup, names)
    activity = watch(exec, block, names)
    return torch.as_tensor(names["result"]), activity


@functools.cache
def in_eager(setup, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dvm_fusion, "fuse", lambda fn: fn)
        result, activity = run(setup, block)
    assert not activity.kernels
    return result


@pytest.mark.parametrize("way", ["fuse", "compile"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe(recipe, way, fresh_compiler, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    setup, fused, compiled = code_blocks(f"{PAGE}#{recipe}", "python")
    result, activity = run(setup, fused if way == "fuse" else compiled)
    torch.testing.assert_close(result, in_eager(setup, fused), rtol=1e-4, atol=1e-4)
    assert activity.kernels
    if recipe in ("Trainer", "Lightning"):
        assert any("backward" in name for name in activity.kernels)
    if recipe in ("generate", "diffusers", "timm"):  # Whisper's encoder alone has convolutions
        assert "dvm::convolution" in activity.contractions
