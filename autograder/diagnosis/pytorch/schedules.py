"""Counts the steps of each scheduler beside those of its optimizer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from autograder.diagnosis.events import Schedule
from autograder.diagnosis.places import Place, here
from autograder.diagnosis.pytorch.records import ById, Held
from autograder.diagnosis.pytorch.scene import Scene


@dataclass
class _Record:
    place: Place
    kind: str
    held: Held
    horizon: int
    began: int
    is_new: bool
    steps: int = 0
    early: int = 0
    rises: int = 0
    rate: float = 0.0


def _horizon(scheduler: LRScheduler) -> int:
    if inner := getattr(scheduler, "_schedulers", None):
        last = _horizon(inner[-1])
        return last and last + max(getattr(scheduler, "_milestones", [0]))
    numbers = (getattr(scheduler, name, 0) for name in ("T_max", "total_steps", "total_iters"))
    return int(next(filter(None, numbers), 0))


class Schedules:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._depth = scene, 0
        self._records: ById[_Record] = ById()
        self._all: list[_Record] = []
        for kind in {
            kind for kind in vars(lr_scheduler).values() if isinstance(kind, type) and issubclass(kind, LRScheduler)
        }:
            for name, look in (("__init__", self._made), ("step", self._stepped), ("load_state_dict", self._loaded)):
                if name in vars(kind):
                    scene.watch.around(kind, name, self._outermost(look))
        scene.watch.summaries.append(self._summarise)

    def _outermost(self, look: Callable[[Any], None]) -> Callable[..., Any]:
        def wrapper(original: Callable, scheduler: LRScheduler, *args: Any, **kwargs: Any) -> Any:
            self._depth += 1
            try:
                result = original(scheduler, *args, **kwargs)
            finally:
                self._depth -= 1
            if not self._depth:
                self._scene.look(look, scheduler)
            return result

        return wrapper

    def _made(self, scheduler: LRScheduler, is_new: bool = True) -> None:
        held = self._scene.held(scheduler.optimizer, here)
        is_new &= scheduler.last_epoch <= 0
        record = _Record(
            here(), type(scheduler).__name__, held, _horizon(scheduler) * is_new, held.steps + held.skipped, is_new
        )
        self._all = [*self._all[-199:], self._records.put(scheduler, record)]

    def _loaded(self, scheduler: LRScheduler) -> None:
        if record := self._records.get(id(scheduler)):
            record.is_new, record.horizon = False, 0

    def _stepped(self, scheduler: LRScheduler) -> None:
        if id(scheduler) not in self._records:
            self._made(scheduler, is_new=False)
        record = self._records[id(scheduler)]
        record.place, record.steps = here() if not record.steps else record.place, record.steps + 1
        record.early += record.is_new and record.held.steps + record.held.skipped == 0
        rate = float(scheduler.optimizer.param_groups[0]["lr"])
        record.rises, record.rate = record.rises + (rate > record.rate), rate

    def _summarise(self) -> None:
        for one in self._all:
            held, others = one.held, [other for other in self._all if other.held is one.held and other is not one]
            if not one.steps and (any(other.steps for other in others) or not one.is_new):
                continue  # It is a part of another, or was only looked at.
            is_orphan = any(leaf.stepped_by and leaf.stepped_by.number > held.number for leaf in held.leaves)
            updates = held.steps + held.skipped - one.began
            horizon, is_rising = 0 if any(o.steps for o in others) else one.horizon, one.rises == one.steps > 1
            self._scene.log.add(
                Schedule(one.place, one.kind, one.steps, updates, horizon, one.early, held.dead, is_rising, is_orphan)
            )
