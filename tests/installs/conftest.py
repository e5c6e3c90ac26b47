import os
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from .environment import Environment


def with_dependencies(name, extras=(), found=None):
    """An installed distribution and all that it requires, by name."""
    found = {} if found is None else found
    distribution = found[canonicalize_name(name)] = metadata.distribution(name)
    for needed in map(Requirement, distribution.requires or ()):
        applies = not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ("", *extras))
        if applies and (needed.extras or canonicalize_name(needed.name) not in found):
            with_dependencies(needed.name, needed.extras, found)
    return found


@pytest.fixture(scope="session")
def torch_folder(tmp_path_factory):
    """Links to this environment's torch and to what torch requires, and to nothing else.

    Every package declares torch, and a copy for each test could be several GB.
    """
    folder, site = tmp_path_factory.mktemp("torch"), Path(sysconfig.get_path("purelib"))
    files = [file for distribution in with_dependencies("torch").values() for file in distribution.files]
    for name in {file.parts[0] for file in files} - {"..", "__pycache__"}:
        (folder / name).symlink_to(site / name)
    return folder


@pytest.fixture
def environment(tmp_path, torch_folder, tmp_path_factory):
    # pip keeps what it builds from a commit, so the VM is compiled once for the two packages that need it.
    pip_cache = tmp_path_factory.getbasetemp() / "pip-cache"
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    return Environment(tmp_path, torch_folder, inherited | {"PIP_CACHE_DIR": str(pip_cache)})
