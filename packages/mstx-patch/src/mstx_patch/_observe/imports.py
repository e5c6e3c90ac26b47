"""Acting on a module when the job imports it, so that we never import it first."""

import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .._faults import contained

Action = Callable[[Any], object]


class ImportWatcher:
    """A finder for `sys.meta_path` that finds nothing itself."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Action]] = {}
        self.loading: set[str] = set()

    def expect(self, names: Iterable[str]) -> None:
        """Follow these imports from now on, for an action may be given while one of them is under way."""
        for name in names:
            self.when_imported(name, lambda _: None)

    def when_imported(self, name: str, action: Action) -> None:
        """Call `action` with the module: now if it is loaded, or else as soon as it is."""
        self._waiting.setdefault(name, []).append(action)
        if sys.modules.get(name) is not None and name not in self.loading:
            self.loaded(name)
        elif self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def loaded(self, name: str) -> None:
        for action in self._waiting.pop(name, ()):
            with contained(f"attach to {name}"):
                action(sys.modules[name])

    def close(self) -> None:
        self._waiting.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _NotifyingLoader(spec, self)
                return spec
        return None


class _NotifyingLoader(Loader):
    def __init__(self, spec: ModuleSpec, watcher: ImportWatcher) -> None:
        self._loader: Any = spec.loader
        self._spec = spec
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._watcher.loading.add(self._spec.name)
        try:
            self._loader.exec_module(module)
        finally:
            self._watcher.loading.discard(self._spec.name)
        self._watcher.loaded(self._spec.name)
