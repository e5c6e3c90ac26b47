"""`mstx-patch run`: become the job's own interpreter, set up to record once torch is imported.

The options travel in the environment and a `sitecustomize` module reads them. So the job has its own
`__main__`, tracebacks, signals and exit code, and the Python processes that it starts record too.
"""

import atexit
import glob
import importlib.util
import json
import os
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from ._faults import contained
from ._format import HEADER, encode, metadata
from ._observe import targets
from ._observe.imports import ImportWatcher
from ._options import Options, new_run_id
from ._record.job import Job, Start

_VARIABLE = "_MSTX_PATCH_RUN"
_BOOTSTRAP = Path(__file__).with_name("_bootstrap")
_NO_CALLS = (
    "the job used no data loader, backward pass, optimizer or checkpoint, and called no nn.Module with "
    "weights. Put `with mstx_patch.annotate(name):` around its work"
)
# With any of these, Python would not load the bootstrap.
_ISOLATING_FLAGS = ("-E", "-I", "-S")


def launch(command: list[str], options: Options, find_model: bool) -> NoReturn:
    """Replace this process by `python *command`."""
    request = {"options": asdict(options), "run": new_run_id(), "find_model": find_model, "pid": os.getpid()}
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

    jobs: list[Job] = []
    if request["pid"] == os.getpid():
        atexit.register(_explain_if_empty, options, request, jobs, Start())

    def start(_torch: object) -> None:
        from ._session import start_session

        jobs.append(
            start_session(options, request["run"], "auto" if request["find_model"] else None, watcher).job
        )

    watcher = ImportWatcher()
    # One of these may be what first imports torch.
    watcher.expect([*targets.SAVES, *targets.LOADS, *targets.EVALUATIONS])
    watcher.when_imported("torch", start)


def _explain_if_empty(options: Options, request: dict[str, Any], jobs: list[Job], started: Start) -> None:
    """As the job's first process ends: if none has written a trace, say why, now and in the folder."""
    assert options.directory is not None
    pattern = os.path.join(glob.escape(options.directory), f"rank*-{request['run']}-*.json")
    if request["pid"] != os.getpid() or glob.glob(pattern):
        return
    job = jobs[0] if jobs else Job(request["run"])
    reason = (job.why_never_on or _NO_CALLS) if jobs else "the job never imported torch"
    # A job that ends by raising before it has imported torch, as with --help, has said all that there is to
    # say. Python removes `__file__` from a script that has run to its end.
    if jobs or not (hasattr(sys.modules["__main__"], "__file__") or hasattr(sys, "last_value")):
        print(f"mstx-patch recorded nothing: {reason}.", file=sys.stderr)
    header = metadata(
        HEADER, os.getpid(), job.header(started, 0, forked=False, sync=False) | {"empty": reason}
    )
    with contained(f"write to {options.directory}"):
        path = Path(options.directory, f"{job.file_prefix()}-{os.getpid()}-0000.json")
        path.write_text(f"[\n{encode(header)}\n]\n")
