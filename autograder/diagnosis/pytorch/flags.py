"""Notices an attribute that was meant to be `requires_grad`, but that PyTorch does not read."""

import re
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from autograder.diagnosis.events import FlagIgnored
from autograder.diagnosis.places import Place, here
from autograder.diagnosis.pytorch.records import Backward
from autograder.diagnosis.pytorch.scene import Scene

_LIKE_THE_FLAG = re.compile(r"re?qu?[a-z]{0,6}_?g[rad]{2,3}(ient)?s?_?")


class Flags:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._waiting: list[tuple[weakref.ref, Place, str, bool]] = []
        for owner in (nn.Module, nn.Parameter):
            scene.watch.around(owner, "__setattr__", self._set)
        scene.after_update.append(self._check)

    def _set(self, original: Callable, owner: Any, name: str, value: object) -> None:
        original(owner, name, value)
        if type(value) is bool and name != "training" and self._scene.can_look():
            is_like = _LIKE_THE_FLAG.fullmatch(name) or (name == "trainable" and isinstance(owner, nn.Parameter))
            if is_like and name in vars(owner) and len(self._waiting) < 1000:
                self._waiting.append((weakref.ref(owner), here(), name, value))

    def _check(self, updated: list[Tensor], sources: list[Backward]) -> None:
        waiting, self._waiting, moved = self._waiting, [], set(map(id, updated)) if self._waiting else set()
        for reference, place, name, value in waiting:
            if (owner := reference()) is None or vars(owner).get(name) is not value:
                continue
            tensors = [owner] if isinstance(owner, Tensor) else list(owner.parameters())
            # A module may keep such an attribute for itself, and set the real flags to match.
            is_ignored = all(tensor.requires_grad != value for tensor in tensors)
            if tensors and is_ignored and (value or not moved.isdisjoint(map(id, tensors))):
                self._scene.log.add(FlagIgnored(place, name, value, self._scene.leaf(tensors[0]).name))
