"""Calls an answer on several simulated ranks. It needs no processes and no sockets, so it works in the grader."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from unittest.mock import patch

import torch.distributed as dist
import torch.distributed.nn.functional  # noqa: F401  Imported by a rank, it would keep that rank's group as its default.
from torch import nn
from torch._C._distributed_c10d import _register_process_group, _unregister_process_group
from torch.distributed.distributed_c10d import _world
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import _get_current_function_mode_stack

from autograder.checking import Answer, Draw, Exercise, Mistake, expect
from autograder.checking.exercise import Case
from autograder.checking.verdict import NotChecked
from autograder.lessons.scale.group import Exchange, SimulatedGroup
from autograder.lessons.scale.mistakes import NOT_WAITED_FOR, OUT_OF_STEP
from autograder.lessons.scale.turns import Turns

T = TypeVar("T")


class OnTheCpu(Exercise):
    """Data loading and gloo's ranks use the CPU, also on a machine that has a GPU."""

    def run_case(self, case: Case, answer: Answer, draw: Draw) -> None:
        if draw.device.type != "cpu":
            raise NotChecked("this exercise runs on the CPU")
        case.run(answer, draw)


@contextmanager
def _registered(groups: list[SimulatedGroup]) -> Iterator[None]:
    """Makes the entries that `init_process_group` would. A group of the learner's own is back afterwards."""
    entries: list[tuple[dict, Any]] = [
        (_world.pg_map, ("gloo", None)),
        (_world.pg_backend_config, "cpu:gloo"),
        (_world.pg_group_ranks, {rank: rank for rank in range(len(groups))}),
    ]
    with ExitStack() as undo:
        undo.callback(setattr, _world, "default_pg", _world.default_pg)
        for table, value in entries:
            undo.enter_context(patch.dict(table, dict.fromkeys(groups, value)))
        undo.enter_context(patch.dict(_world.pg_names, {group: group.group_name for group in groups}))
        for group in groups:  # The functional collectives find a group by its name.
            _register_process_group(group.group_name, group)
            undo.callback(_unregister_process_group, group.group_name)
        yield


def on_ranks(size: int, work: Callable[[int], T], out_of_step: Mistake = OUT_OF_STEP) -> list[T]:
    """The result of `work(rank)` on each rank. A hang ends the case with the mistake `out_of_step`."""
    turns = Turns(size, lambda rank: setattr(_world, "default_pg", groups[rank]), out_of_step)
    exchange = Exchange(turns)
    groups = [SimulatedGroup(rank, exchange) for rank in range(size)]
    modes = _get_current_function_mode_stack()  # Each thread has its own, and one of them makes a GPU mean the CPU.
    results: dict[int, T] = {}

    def run(rank: int) -> None:
        with ExitStack() as stack:
            for mode in modes if rank else ():
                stack.enter_context(mode)
            results[rank] = work(rank)
        is_pending = any(one.is_pending for one in groups[rank].works)
        expect(not is_pending, f"Rank {rank} returned while one of its calls was still under way.", NOT_WAITED_FOR)

    with _registered(groups):
        turns.run(run)
    return [results[rank] for rank in range(size)]


@contextmanager
def as_another_process(answer: Answer) -> Iterator[None]:
    """The answer sees another process id and a later time, and `hash` gives other numbers for text."""

    def salted(value: object) -> int:
        if isinstance(value, tuple):
            return hash(tuple(salted(part) if isinstance(part, tuple | str | bytes) else part for part in value))
        return hash((value, 1)) if isinstance(value, str | bytes) else hash(value)

    names, now, process = getattr(answer, "__globals__", {}), time.time, os.getpid()
    with ExitStack() as undo:
        undo.enter_context(patch.object(os, "getpid", lambda: process + 1))
        undo.enter_context(patch.object(time, "time", lambda: now() + 61))
        if names.setdefault("hash", salted) is salted:  # Not in `builtins`, where it would break libraries' dicts.
            undo.callback(names.pop, "hash")
        yield


def values_sent() -> int:
    """How many values the rank that calls this has put into collectives, other than broadcasts."""
    group = dist.group.WORLD
    assert isinstance(group, SimulatedGroup)
    return group.values_sent.total() - group.values_sent["broadcast"]


def wrapped(model: nn.Module) -> DistributedDataParallel:
    """The real class. The ranks of a check start from equal weights, so it need not copy them."""
    return DistributedDataParallel(model, init_sync=False).train(model.training)
