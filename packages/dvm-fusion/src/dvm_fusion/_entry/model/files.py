"""`save` and `load`."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..._ir import serialize
from ..._loader import LoadedPlan
from ..._options import Options
from ..._version import __version__
from ..collector import collector_paused
from . import container, graph_format
from .exported import from_exported
from .loaded import Model
from .planning import Planned, cache_key, plan_program
from .program import Program
from .vocabulary import EXPRESSIONS, function_named, name_of

# The other options belong to a machine, and are read from the environment of the process that loads the file.
_SAVED_OPTIONS = "arena_mb", "cpu_matmul", "fallback_random", "freezing", "layout_optimization"
_VOCABULARY = serialize.Vocabulary(name_of, function_named, EXPRESSIONS)


def _cache(planned: Planned, key: str | None) -> dict[str, Any] | None:
    objects: list[Any] = []
    text = serialize.to_json(planned.plan, objects, _VOCABULARY)
    return {"key": key, "plan": text, "weights": list(planned.weights)} if key and not objects else None


def save(
    program: torch.export.ExportedProgram,
    path: str | os.PathLike[str],
    options: Mapping[str, Any] | None = None,
) -> None:
    """Writes a program that `torch.export.export` has made, with its weights, as one file for `load`.

    The options are those of the backend, except that `freezing` is on unless it is switched off.
    """
    if not isinstance(program, torch.export.ExportedProgram):
        raise TypeError(
            f"save takes the result of torch.export.export(model, args), not a {type(program).__name__}"
        )
    given = {"freezing": True} | {name: value for name, value in (options or {}).items() if value is not None}
    settings, target = Options.read(given), Path(path).expanduser().resolve()
    if not target.parent.is_dir() or target.is_dir():
        raise OSError(
            f"cannot save as {path}: "
            + ("it is a folder" if target.is_dir() else "its folder does not exist")
        )
    try:
        whole = from_exported(program)
        graph, signature = (
            graph_format.write_graph(whole.graph),
            graph_format.write_signature(whole.signature),
        )
    except graph_format.Unsavable as error:
        raise ValueError(f"this program cannot be saved: {error}") from None
    # The plan is made from what the file holds, as it would be on another processor.
    planned = plan_program(whole._replace(graph=graph_format.read_graph(graph)), settings)
    cache = _cache(planned, cache_key(settings))
    fields = {
        "writer": f"dvm-fusion {__version__}, torch {torch.__version__}",
        "options": {name: given[name] for name in _SAVED_OPTIONS if name in given},
        "graph": graph,
        "signature": signature,
        "state": list(whole.state),
        "weights": list(whole.weights),
        "cache": cache,
    }
    container.write(target, fields, whole.state | whole.weights | (planned.weights if cache else {}))


def _options(file: container.Reader) -> Options:
    saved = file.field("options")
    return Options.read({name: saved[name] for name in _SAVED_OPTIONS if name in saved})


def _tensors(file: container.Reader, names: Iterable[str]) -> dict[str, torch.Tensor]:
    return {name: file.tensor(name) for name in names}


def _program(file: container.Reader) -> Program:
    graph, signature = (
        graph_format.read_graph(file.field("graph")),
        graph_format.read_signature(file.field("signature")),
    )
    return Program(
        graph, signature, _tensors(file, file.field("state")), _tensors(file, file.field("weights"))
    )


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[container.Reader]:
    Options.read()  # a mistake in the environment is not the file's
    try:
        with torch.inference_mode(False), torch.no_grad(), collector_paused():
            yield container.Reader(Path(path).expanduser())
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    except (OSError, MemoryError):  # these are the machine's faults, and already name their cause
        raise
    except Exception as error:  # fields that do not fit together can fail anywhere, and in any way
        raise ValueError(f"cannot load {path}: it is damaged ({type(error).__name__}: {error})") from error


def read_program(path: str | os.PathLike[str]) -> tuple[Program, Options]:
    with _opened(path) as file:
        return _program(file), _options(file)


def load(path: str | os.PathLike[str]) -> Model:
    """Opens a file that `save` has written. It runs no code from the file, and needs none of the model's."""
    with _opened(path) as file:
        options, cache = _options(file), file.field("cache")
        if cache and cache["key"] == cache_key(options):
            signature, state = (
                graph_format.read_signature(file.field("signature")),
                _tensors(file, file.field("state")),
            )
            plan, weights = (
                serialize.from_json(cache["plan"], vocabulary=_VOCABULARY),
                _tensors(file, cache["weights"]),
            )
        else:
            _, signature, state, _ = program = _program(file)
            plan, weights = plan_program(program, options)
        return Model(LoadedPlan(plan, options), signature, state, list(weights.values()))
