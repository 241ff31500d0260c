"""Watches whichever framework the code uses, from the moment that it is imported, and reports at the end."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from autograder.diagnosis.events import Ending, Log
from autograder.diagnosis.watching import Watch

_WATCHERS = {"torch": "pytorch", "keras": "tape"}


class _OnImport(importlib.abc.MetaPathFinder):
    """A script may set variables before it imports a framework, so we must not import one first."""

    def __init__(self, watch: Watch) -> None:
        self._watch, self._waiting, self._depth = watch, dict(_WATCHERS), 0

    def attach(self) -> None:
        for name in [name for name in self._waiting if name in sys.modules and self._watch.is_on]:
            watcher = self._waiting.pop(name)
            self._watch.safely(
                lambda name=watcher: importlib.import_module(f"{__package__}.{name}").attach(self._watch)
            )

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in (*self._waiting, "tensorflow") else None
        if spec is None or spec.loader is None:
            return None
        loader, run = spec.loader, spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            self._depth += 1  # Keras and TensorFlow import each other.
            try:
                run(module)
            finally:
                self._depth -= 1
            if not self._depth:
                self.attach()

        loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def start(limit: int | None = None) -> Watch:
    watch = Watch(limit)
    sys.meta_path.insert(0, finder := _OnImport(watch))
    watch.undo.callback(sys.meta_path.remove, finder)
    finder.attach()
    return watch


def finish(watch: Watch, ending: Ending) -> Log:
    watch.log.ending, watch.is_on = ending, False
    watch.undo.close()
    for summary in watch.summaries:
        watch.safely(summary)
    return watch.log
