"""Finds a product of two zeros, from which neither factor can get a gradient."""

from torch import Tensor

from autograder.diagnosis.events import DeadProduct
from autograder.diagnosis.places import Place, path_here
from autograder.diagnosis.pytorch.records import Backward
from autograder.diagnosis.pytorch.scene import Operation, Scene

_UPDATES = 10


class Products:
    def __init__(self, scene: Scene) -> None:
        self._log = scene.log
        self._always: set[tuple[Place, ...]] | None = None
        self._now: set[tuple[Place, ...]] = set()
        for name in ("linear", "matmul", "mm", "bmm", "conv1d", "conv2d"):
            scene.on_operation[name].append(self._product)
        scene.after_update.append(self._update)

    def _product(self, operation: Operation) -> None:
        if self._always is None or self._always:
            factors = operation.tensors[1::-1]
            if all(one.requires_grad and one.numel() for one in factors) and not any(one.any() for one in factors):
                self._now.add(path_here())

    def _update(self, updated: list[Tensor], sources: list[Backward]) -> None:
        self._always, self._now = self._now if self._always is None else self._always & self._now, set()
        if self._log.updates + 1 >= _UPDATES:
            for path in self._always:
                self._log.add(DeadProduct(path[0], _UPDATES))
            self._always = set()
