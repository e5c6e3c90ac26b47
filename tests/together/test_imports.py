"""What each package may import, read from its source."""

import ast
import sys
from importlib.metadata import packages_distributions

import pytest
import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.harness.processes import REPOSITORY

FOLDERS = {path.name.replace("-", "_"): path for path in sorted(REPOSITORY.glob("packages/*"))}
BETWEEN_PACKAGES = {"inductor_npu": {"dvm_fusion._extension"}}


def imported_by(source):
    """Absolute imports at any depth, including `import_module` of a literal name."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, level=0):
                yield module
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")) and name[0] != ".":
                    yield name


def imports_of(package):
    files = (FOLDERS[package] / "src").rglob("*.py")
    return {name for file in files for name in imported_by(file.read_text())}


def top_level(name):
    return name.partition(".")[0]


def distributions(requirements):
    return {canonicalize_name(Requirement(line).name) for line in requirements}


def test_the_reader_finds_every_kind_of_import():
    source = (
        "import a.b, c\nfrom . import own\ndef late():\n    from d.e import f\n"
        "    importlib.import_module('g'), importlib.import_module('.own', __name__), __import__('h')"
    )
    assert set(imported_by(source)) == {"a.b", "c", "d.e", "g", "h"}


@pytest.mark.parametrize("package", FOLDERS)
def test_imports_between_packages(package):
    siblings = {name for name in imports_of(package) if top_level(name) in FOLDERS.keys() - {package}}
    assert siblings == BETWEEN_PACKAGES.get(package, set())


@pytest.mark.parametrize("package", FOLDERS)
def test_dependencies_are_what_is_imported(package):
    project = tomllib.loads((FOLDERS[package] / "pyproject.toml").read_text())["project"]
    # The interpreter's start-up hook is the user's own module, if there is one.
    own = {package, "sitecustomize", *sys.stdlib_module_names}
    providers = packages_distributions()
    imported = {
        canonicalize_name(providers.get(module, [module])[0])
        for module in set(map(top_level, imports_of(package))) - own
    }
    # torch_npu is only an extra: without CANN, its presence breaks `import torch`.
    assert imported - {"torch-npu"} == distributions(project["dependencies"])
    assert distributions(project["optional-dependencies"]["npu"]) & {"torch-npu", "dvm-fusion"}
