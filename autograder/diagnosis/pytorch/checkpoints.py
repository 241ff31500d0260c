"""Compares the two runs of a function under `torch.utils.checkpoint`."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils import checkpoint

from autograder.diagnosis.events import SecondRun
from autograder.diagnosis.places import here
from autograder.diagnosis.pytorch.records import Leaf
from autograder.diagnosis.pytorch.scene import Scene, tensors_in

_CLOSELY = 20  # Backward passes.


def _random_state() -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


@contextmanager
def _parameters_used() -> Iterator[dict[int, Tensor]]:
    used: dict[int, Tensor] = {}

    def note(module: nn.Module, args: tuple) -> None:
        used.update((id(one), one) for one in module._parameters.values() if one is not None)

    with register_module_forward_pre_hook(note):
        yield used


class _Checkpoint:
    def __init__(self, scene: Scene, function: Callable, keeps_randomness: bool) -> None:
        self._scene, self._function, self._keeps_randomness = scene, function, keeps_randomness
        self.place, self._first = here(), set[int]()
        self.waiting: list[Leaf] = []
        self._drew = False

    @contextmanager
    def first_run(self) -> Iterator[None]:
        before = [] if self._keeps_randomness else _random_state()
        with _parameters_used() as used:
            yield
        self._first = set(used)
        self.waiting = [self._scene.leaf(one) for one in used.values() if one.requires_grad]
        self._drew = bool(before) and not all(map(torch.equal, before, _random_state()))

    def second_run(self, *args: Any, **kwargs: Any) -> Any:
        with _parameters_used() as used:
            try:
                return self._function(*args, **kwargs)
            finally:  # PyTorch stops this run with an exception, once it has what it needs.
                if self._drew:
                    self._scene.log.add(SecondRun(self.place, "randomness"))
                if used and self._first and self._first.isdisjoint(used):
                    self._scene.log.add(SecondRun(self.place, "layers"))


class Checkpoints:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        scene.watch.around(checkpoint, "_checkpoint_without_reentrant_generator", self._plain)
        scene.watch.around(checkpoint.CheckpointFunction, "apply", self._reentrant)

    def _is_due(self) -> bool:
        scene = self._scene
        return scene.can_look() and not scene.is_compiled and scene.log.backwards < _CLOSELY and torch.is_grad_enabled()

    def _plain(self, original: Callable, function: Callable, keeps: bool = True, *args: Any, **kwargs: Any) -> Any:
        if not self._is_due():
            return original(function, keeps, *args, **kwargs)

        def around_the_first_run() -> Generator:
            with (one := _Checkpoint(self._scene, function, keeps)).first_run():
                yield from original(one.second_run, keeps, *args, **kwargs)

        return around_the_first_run()

    def _reentrant(self, original: Callable, function: Callable, keeps: bool, *args: Any) -> Any:
        if not self._is_due():
            return original(function, keeps, *args)
        one, runs = _Checkpoint(self._scene, function, keeps), [function]
        with one.first_run():
            result = original(lambda *given: runs[-1](*given), keeps, *args)
        runs.append(one.second_run)
        if not any(tensor.requires_grad for tensor in tensors_in(args)):
            for leaf in one.waiting:
                leaf.cut_off_at = one.place
        return result
