import pytest
import torch

from online_dispatch._config import MAX_BYTES, Config, FixedTolerance, load_config
from tests.online_dispatch.devices import aten, scaled

TEXT = """\
# für Ascend
aten_ops_blacklist:
  - mm
  - add_
npu_adjust_autograd:
  - to
tolerances:
  float32:
    rtol: 1e-3
    atol: 0.5
  aten.bmm: {rtol: 2}
"""
EXPECTED = Config(
    ["mm", "add_"], ["to"], {"float32": FixedTolerance(1e-3, 0.5)}, {"aten.bmm": FixedTolerance(2)}
)
SPELLINGS = {
    "plain": TEXT.encode(),
    "CRLF and BOM": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "a legacy encoding": TEXT.encode("cp1252"),
    "msprobe 1.1's key": TEXT.replace("autograd", "autogard").encode(),
    "a repeated name": TEXT.replace("- add_", "- add_\n  - mm\n  -").encode(),
    "a repeated key": (TEXT.replace("  - add_\n", "") + "aten_ops_blacklist: add_\n").encode(),
    "empty keys": (
        TEXT + "  float16:\n  mm: {atol: }\nnpu_adjust_autogard:\naten_ops_blacklist: ~\ntolerances: {}\n"
    ).encode(),
    "one line": TEXT.replace("\n  - mm\n  - add_", " mm, add_").encode(),
    "pasted spaces": TEXT.replace("  ", "\xa0 ").replace(": 0.5", ":\t0.5\t").encode(),
    "another name for the dtype": TEXT.replace("float32", "torch.FP32").encode(),
    "two documents": ("---\n" + TEXT.replace("tolerances", "---\ntolerances")).encode(),
}


@pytest.fixture
def config(tmp_path):
    def write(data):
        path = tmp_path / "config.yaml"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return path

    return write


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_it_is_read_as_people_type_and_save_it(config, spelling):
    assert load_config(config(SPELLINGS[spelling])) == EXPECTED


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "---\n"])
def test_an_empty_file_is_the_default(config, text):
    assert load_config(config(text)) == Config()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "\naten_op_blacklist: [mm]",
            "line 2: unknown key 'aten_op_blacklist'; did you mean 'aten_ops_blacklist'",
        ),
        ("steps: 3", "unknown key 'steps'; the keys are aten_ops_blacklist"),
        ("tolerances:\n  float32: {rtoll: 1}", "line 2: unknown key 'rtoll'; did you mean 'rtol'"),
        ("tolerances:\n  flaot32: {rtol: 1}", "did you mean 'float32'"),
        ("tolerances:\n  mm:\n    rtol: 0,001", "line 3: a tolerance must be a number .* not '0,001'"),
        ("tolerances:\n  mm: {rtol: -1}", "0 or more"),
        ("tolerances:\n  rtol: 0.1", "under a dtype or an op"),
        ("aten_ops_blacklist:\n\t- mm", "line 2: .*indent with spaces"),
        ("aten_ops_blacklist:\n  -mm\n  -add", "line 2: '-mm -add' is not an op name"),
        ("aten_ops_blacklist:\n  - *norm", "put quotes round"),
        ("aten_ops_blacklist: {mm: 1}", "must be a list"),
        ("- mm", "must hold `key: value` lines"),
        ("a: [" * 5000, "not readable YAML"),
        ("aten_ops_blacklist: !!python/object/apply:os.getcwd [[]]\nx: 1", "unknown key 'x'"),
        ("#" * (MAX_BYTES + 1), "too large"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named(config, text, words):
    with pytest.raises(ValueError, match=words):
        load_config(config(text))


def test_the_blacklist_and_the_tolerances_take_effect(checked, config):
    x = torch.rand(8, 8)

    def failures(text, factor=1.01):
        return len(
            checked(
                lambda: (x @ x, x.exp()),
                dict.fromkeys([aten.mm, aten.exp], scaled(factor)),
                config=config(text),
            ).failures
        )

    assert failures("") == 2
    assert failures("aten_ops_blacklist: [mm]") == 1
    assert failures("tolerances: {float32: {rtol: 2e-2}}") == 0
    assert failures("tolerances: {float16: {rtol: 2e-2}}") == 2
    assert failures("tolerances: {mm: {atol: 1e-3}, float32: {rtol: 2e-2}}") == 1
    assert failures("", factor=1 + 1e-6) == 0
    assert failures("tolerances: {float32: {rtol: 5e-7}}", factor=1 + 1e-6) == 2
