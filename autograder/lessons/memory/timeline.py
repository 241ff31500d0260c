"""Measures training steps for the lesson's pictures."""

import time
from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autograder.lessons.memory.meter import Meter

KINDS = ("weights", "optimizer state", "gradients", "made by the forward pass", "temporary")


def bytes_along(
    model: nn.Module, optimizer: Optimizer, loss_of: Callable[[], Tensor], steps: int = 1
) -> tuple[dict[str, list[int]], list[tuple[int, str]]]:
    """Trains for `steps` steps. Gives the bytes of each kind at each operation, and where each call begins."""
    weights, state, gradients, forward, temporary = KINDS
    calls = []

    def held_by_the_optimizer() -> list[object]:
        return [value for values in optimizer.state.values() for value in values.values()]

    optimizer.zero_grad()
    with Meter() as meter:
        meter.label(weights, [*model.parameters(), *model.buffers()])
        meter.label(state, held_by_the_optimizer())
        for _ in range(steps):
            calls.append((meter.operations, "forward"))
            meter.kind = forward
            loss = loss_of()
            calls.append((meter.operations, "backward"))
            meter.kind = temporary
            loss.backward()
            meter.label(gradients, [parameter.grad for parameter in model.parameters()])
            calls.append((meter.operations, "step"))
            optimizer.step()
            meter.label(state, held_by_the_optimizer())
            optimizer.zero_grad()
    changes = {kind: [0] * (meter.operations + 2) for kind in KINDS}
    for one in meter.allocations:
        changes[one.kind][one.start] += one.size
        if one.end is not None:
            changes[one.kind][one.end] -= one.size
    return {kind: list(accumulate(steps)) for kind, steps in changes.items()}, calls


def seconds_for(loss_of: Callable[[], Tensor], device: torch.device) -> float:
    """The time of a forward and a backward pass. Run them once before, to warm up."""
    wait = torch.get_device_module(device).synchronize
    times = []
    for _ in range(2):
        wait()
        start = time.perf_counter()
        loss_of().backward()
        wait()
        times.append(time.perf_counter() - start)
    return min(times)
