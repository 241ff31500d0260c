"""Watches how one rank uses DDP and its sampler."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor, is_grad_enabled
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from autograder.diagnosis.events import Exchange, SameOrder
from autograder.diagnosis.places import here
from autograder.diagnosis.pytorch.gradients import walk
from autograder.diagnosis.pytorch.records import Backward, ById
from autograder.diagnosis.pytorch.scene import Scene


@dataclass
class _Wrapper:
    """What a DDP did since its last update. `is_waiting` says that its next backward pass will exchange gradients."""

    parameters: set[int]
    ran: bool = False
    synced: bool = False
    is_waiting: bool = False


class Ranks:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._log = scene, scene.log
        self._wrappers: ById[_Wrapper] = ById()
        self._orders: ById[tuple[int, int]] = ById()
        scene.after(DistributedDataParallel, "__init__", self._built)
        scene.after(DistributedDataParallel, "_pre_forward", self._forward)
        scene.watch.around(DistributedSampler, "__iter__", self._sample)
        scene.before_backward.append(self._backward)
        scene.after_update.append(self._update)

    def _built(self, _: None, ddp: DistributedDataParallel, *args: object, **kwargs: object) -> None:
        self._wrappers.put(ddp, _Wrapper(set(map(id, ddp.parameters()))))

    def _forward(self, _: object, ddp: DistributedDataParallel, *args: object, **kwargs: object) -> None:
        if (wrapper := self._wrappers.get(id(ddp))) and is_grad_enabled():
            wrapper.ran, wrapper.is_waiting = True, ddp.require_backward_grad_sync
            wrapper.synced |= wrapper.is_waiting

    def _backward(self, roots: list[Tensor], backward: Backward) -> None:
        for ddp, wrapper in self._wrappers.alive():
            is_too_late = wrapper.is_waiting and backward.stores and not ddp.require_backward_grad_sync
            if is_too_late and any(id(one) in wrapper.parameters for one, _ in walk(roots)[0]):
                self._log.add(Exchange(backward.place, "in no_sync"))
            wrapper.is_waiting = False

    def _update(self, updated: list[Tensor], sources: list[Backward]) -> None:
        for wrapper in self._wrappers.values() if sources and not self._scene.is_compiled else ():
            if not wrapper.parameters.isdisjoint(map(id, updated)):
                place = sources[-1].place
                self._log.add(
                    Exchange(place, "averaged" if wrapper.synced else "switched off" if wrapper.ran else "bypassed")
                )
                wrapper.ran = wrapper.synced = False

    def _sample(self, original: Callable, sampler: DistributedSampler) -> Iterator[int]:
        indices = original(sampler)
        return self._follow(indices, sampler) if self._scene.can_look() and sampler.shuffle else indices

    def _follow(self, indices: Iterator[int], sampler: DistributedSampler) -> Iterator[int]:
        place, updates, order = here(), self._log.updates, (sampler.seed, sampler.epoch)
        yield from indices
        if self._log.updates > updates:  # Otherwise it is for validation, where the order does not matter.
            if self._orders.get(id(sampler)) == order:
                self._log.add(SameOrder(place, order[1]))
            self._orders.put(sampler, order)
