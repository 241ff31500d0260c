"""Follows a model's state from `state_dict` to where it is saved or loaded."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from autograder.diagnosis.events import Aliased, Load
from autograder.diagnosis.places import Place, here
from autograder.diagnosis.pytorch.records import ById
from autograder.diagnosis.pytorch.scene import Scene


@dataclass(frozen=True)
class _Taken:
    place: Place
    updates: int
    version: int


def _entries(value: Any, depth: int = 3) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping) and depth:
        for inner in value.values():
            yield from _entries(inner, depth - 1)


class Snapshots:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._log = scene, scene.log
        self._entries: ById[_Taken] = ById()
        self._latest: ById[_Taken] = ById()
        self._numbers: ById[int] = ById()
        self._loads = 0
        scene.after(nn.Module, "state_dict", self._taken)
        scene.after(nn.Module, "load_state_dict", self._loaded)
        scene.after(torch, "save", self._saved)

    def _taken(self, state: Mapping[str, Any], module: nn.Module, *args: object, **kwargs: object) -> None:
        place = here()
        for tensor in (one for one in _entries(state, 1) if not (one.is_inference() or isinstance(one, nn.Parameter))):
            self._latest.put(module, self._entries.put(tensor, _Taken(place, self._log.updates, tensor._version)))

    def _outdated(self, tensor: Tensor) -> _Taken | None:
        taken = self._entries.get(id(tensor))
        return taken if taken and taken.version != tensor._version and taken.updates < self._log.updates else None

    def _saved(self, _: None, obj: object = None, *args: object, **kwargs: object) -> None:
        if taken := next(filter(None, map(self._outdated, _entries(obj))), None):
            self._log.add(Aliased(taken.place, "saved"))

    def _loaded(self, result: Any, module: nn.Module, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        own = dict(module.named_parameters())
        given = {name: state_dict[name] for name in own if isinstance(state_dict.get(name), Tensor)}
        if not own or kwargs.get("assign"):
            return
        shared = [
            name for name, tensor in given.items() if tensor.numel() and tensor.data_ptr() == own[name].data_ptr()
        ]
        for name in given.keys() - shared:
            self._scene.leaf(own[name]).is_fixed = True
            if taken := self._outdated(given[name]):
                self._log.add(Aliased(taken.place, "loaded elsewhere"))
        if shared:
            taken = self._entries.get(id(given[shared[0]])) or self._latest.get(id(module))
            if (taken.updates if taken else 0) < self._log.updates:
                return self._log.add(Aliased(taken.place if taken else here(), "restored"))
        if id(module) not in self._numbers:
            self._numbers.put(module, self._loads)
        self._loads += 1
        # Loading counts as one write. More than that is an edit, made through the state dict.
        edited = [
            name
            for name in shared
            if (t := self._entries.get(id(given[name]))) and given[name]._version > t.version + 1
        ]
        unexpected, missing = (next(iter(keys), "") for keys in (result.unexpected_keys, result.missing_keys))
        matched = len(given) - len(shared) + len(edited) or sum(
            isinstance(state_dict.get(name), Tensor) and state_dict[name].data_ptr() != buffer.data_ptr()
            for name, buffer in module.named_buffers()
        )
        return self._log.add(Load(here(), self._numbers[id(module)], matched, unexpected, missing))
