"""The parse shell's commands that need CANN's `msaccucmp.py`: `dc`, `cad`, and `vc` on binary dumps."""

import os
import re
import stat
import subprocess
import sys
from pathlib import Path

from .._console import counted
from .._errors import InputError

_TOOL = "msaccucmp.py"
_IN_TOOLKIT = Path("tools", "operator_cmp", "compare", _TOOL)
_STANDARD_TOOLKIT = "/usr/local/Ascend/ascend-toolkit/latest"
_KERNEL_DUMP = re.compile(r"[^.]+\.(?P<op>[^.].*)\.\d+\.\d+\.(?P<timestamp>\d+)")


def find_tool(given: Path | None) -> Path:
    homes = (os.environ.get("ASCEND_TOOLKIT_HOME"), os.environ.get("ASCEND_HOME_PATH"), _STANDARD_TOOLKIT)
    places = [Path(home, _IN_TOOLKIT) for home in homes if home]
    if given:
        places = [given / _TOOL if given.is_dir() else given]
    tool = next((place for place in places if place.is_file()), None)
    if tool is None:
        raise InputError(
            f"this needs CANN's converter {_TOOL}, which is not at {' or '.join(map(str, places))}. "
            "Install the CANN toolkit and source its set_env.sh, or give the file with --msaccucmp_path."
        )
    if tool.name != _TOOL:
        raise InputError(f"{tool} is not CANN's converter, which is called {_TOOL}")
    status = tool.stat()
    if status.st_mode & stat.S_IWOTH or (hasattr(os, "geteuid") and status.st_uid not in (0, os.geteuid())):
        raise InputError(f"{tool} is not run: it must be yours or root's, and not writable by everyone")
    return tool.absolute()


def _run(tool: Path, action: str, source: Path, out_dir: Path, *options: str | Path) -> None:
    out_dir.mkdir(parents=True, exist_ok=True)
    # Absolute, so that no file's name can be taken for an option.
    flag = "-d" if action == "convert" else "-m"
    command = [sys.executable, tool, action, flag, source.absolute(), *options, "-out", out_dir.absolute()]
    sys.stdout.flush()
    if code := subprocess.run(command, stdin=subprocess.DEVNULL, check=False).returncode:
        raise InputError(f"{_TOOL} {action} failed on {source} with exit status {code}")


def compare(tool: Path, mine: Path, golden: Path, out_dir: Path) -> None:
    _run(tool, "compare", mine, out_dir, "-g", golden.absolute())
    print(f"Results are in {out_dir}")


def convert(tool: Path, source: Path, layout: str | None, out_dir: Path) -> None:
    _run(tool, "convert", source, out_dir, *(("-f", layout) if layout else ()))
    files = sorted(
        path for path in out_dir.glob("*.npy") if source.is_dir() or path.name.startswith(source.name)
    )
    print(*files, f"{counted(len(files), 'npy file')} in {out_dir}", sep="\n")


def convert_tree(tool: Path, root: Path, out_dir: Path) -> bool:
    """Returns whether every dump was converted."""
    files = sorted(path for path in root.rglob("*") if path.is_file()) if root.is_dir() else [root]
    dumps = [(path, name) for path in files if (name := _KERNEL_DUMP.fullmatch(path.name))]
    if not dumps:
        raise InputError(f"{root} holds no file named <op type>.<op name>.<task>.<stream>.<timestamp>")
    converted = 0
    for path, name in dumps:
        try:
            _run(tool, "convert", path, out_dir / name["op"] / name["timestamp"])
            converted += 1
        except InputError as error:
            print(f"Warning: {error}")
    print(f"Converted {converted} of {counted(len(dumps), 'dump')} into {out_dir}")
    return converted == len(dumps)
