"""Python imports this at start-up under `mstx-patch run`, which puts this folder on PYTHONPATH."""

import importlib
import importlib.util
import os
import sys


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    # The job may start some other Python, in which we are not installed.
    if importlib.util.find_spec("mstx_patch"):
        from mstx_patch._launch import record_when_torch_is_imported

        record_when_torch_is_imported()


def _run_the_sitecustomize_that_this_one_hides() -> None:
    this = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    try:
        _start()
    finally:
        _run_the_sitecustomize_that_this_one_hides()
