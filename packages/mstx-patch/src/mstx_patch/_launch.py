"""`mstx-patch run`: become the job's own interpreter, set up to record once torch is imported.

The options travel in the environment and a `sitecustomize` module reads them. So the job has its own
`__main__`, tracebacks, signals and exit code, and the Python processes that it starts record too.
"""

import importlib.util
import json
import os
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from ._observe.imports import ImportWatcher
from ._options import Options, new_run_id

_VARIABLE = "_MSTX_PATCH_RUN"
_BOOTSTRAP = Path(__file__).with_name("_bootstrap")
# With any of these, Python would not load the bootstrap.
_ISOLATING_FLAGS = ("-E", "-I", "-S")


def launch(command: list[str], options: Options, find_model: bool) -> NoReturn:
    """Replace this process by `python *command`."""
    request = {"options": asdict(options), "run": new_run_id(), "find_model": find_model}
    search_path = os.pathsep.join(filter(None, [str(_BOOTSTRAP), os.environ.get("PYTHONPATH")]))
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    flags = [flag for flag in flags if flag not in _ISOLATING_FLAGS]
    if getattr(sys.stdout, "write_through", False):
        flags.append("-u")  # torchrun starts its ranks so.
    os.execve(
        sys.executable,
        [sys.executable, *flags, *command],
        os.environ | {_VARIABLE: json.dumps(request), "PYTHONPATH": search_path},
    )


def torch_npu_lacks_cann() -> bool:
    autoloads = os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1"
    return autoloads and "ASCEND_HOME_PATH" not in os.environ and bool(importlib.util.find_spec("torch_npu"))


def record_when_torch_is_imported() -> None:
    if _VARIABLE not in os.environ:
        return
    request = json.loads(os.environ[_VARIABLE])
    options = Options(**request["options"])
    if options.signal is not None:
        # Until there is a recording to switch, the signal must not kill the job.
        signal.signal(options.signal, lambda *_: None)

    def start(_torch: object) -> None:
        from ._session import start_session

        watcher.close()
        start_session(options, request["run"], "auto" if request["find_model"] else None)

    watcher = ImportWatcher()
    watcher.when_imported("torch", start)
