"""The wheel's build hook."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeBuild(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        extension = runpy.run_path(str(Path(self.root, "build_native.py")))["build"]()
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["artifacts"] += [f"/src/dvm_fusion/{extension.name}", "/src/dvm_fusion/*.a"]
        build_data |= {"pure_python": False, "tag": f"cp310-abi3-{platform}"}
