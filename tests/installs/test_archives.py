"""What the sdists and wheels hold. `make dist` itself audits the native wheel's symbols."""

import email
import platform
import re
import tarfile
import zipfile

import pytest

from tests.harness.processes import REPOSITORY

from .archives import PACKAGES, archive, import_name, version

pytestmark = pytest.mark.parametrize("package", PACKAGES)


def wheel(package):
    return zipfile.ZipFile(archive(package, ".whl"))


def test_only_dvm_fusion_is_native(package):
    tags = archive(package, ".whl").stem.split("-", 2)[2]
    libraries = [name for name in wheel(package).namelist() if ".so" in name]
    if package == "dvm-fusion":
        assert re.fullmatch(rf"cp310-abi3-(manylinux\w+_{platform.machine()}\.?)+", tags)
        assert libraries == ["dvm_fusion/_vm.abi3.so"]
    else:
        assert (tags, libraries) == ("py3-none-any", [])


def test_the_wheel_has_its_types_and_licence(package):
    files, info = wheel(package), f"{import_name(package)}-{version(package)}.dist-info"
    assert {name.partition("/")[0] for name in files.namelist()} == {import_name(package), info}
    assert f"{import_name(package)}/py.typed" in files.namelist()
    assert files.read(f"{info}/licenses/LICENSE") == (REPOSITORY / "LICENSE").read_bytes()
    fields = email.message_from_bytes(files.read(f"{info}/METADATA"))
    assert fields["License-Expression"] == "Apache-2.0"
    assert "Typing :: Typed" in fields.get_all("Classifier")
    assert fields.get_payload().startswith(f"# {package}\n")


def test_the_sdist_has_nothing_built(package):
    with tarfile.open(archive(package, ".tar.gz")) as sdist:
        names = [name.partition("/")[2] for name in sdist.getnames()]
    assert {"LICENSE", "README.md", "pyproject.toml"} <= set(names)
    assert not [name for name in names if name.endswith((".so", ".o", ".pyc"))]
