"""Gives a case a known state, whatever the kernel's is, and then puts the kernel's state back."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as module_globals
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from autograder.checking.precision import full_float32

_generators_are_kept = ContextVar("generators_are_kept", default=False)
_GLOBAL_HOOKS: list[dict] = [
    _global_optimizer_pre_hooks,
    _global_optimizer_post_hooks,
    *(v for name, v in vars(module_globals).items() if name.startswith("_global_") and isinstance(v, dict)),
]


def _default_device() -> torch.device | None:
    # None is not the same as "cpu": a default device slows every torch call, even if it is the CPU.
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context.device if context else None


_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], object], Any]] = [
    (torch.get_default_dtype, torch.set_default_dtype, torch.float32),
    (_default_device, torch.set_default_device, None),
    (torch.is_grad_enabled, torch.set_grad_enabled, True),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled, False),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, False),
    # The tensors are tiny: more threads only cost time, and change the order of sums.
    (torch.get_num_threads, torch.set_num_threads, 1),
]


def _change(get: Callable[[], Any], put: Callable[[Any], object], value: Any) -> None:
    if get() != value:
        put(value)


def _refill(hooks: dict, saved: dict) -> None:
    hooks.clear()
    hooks.update(saved)


def _nest(depth: int) -> int:
    """Sets the number of open `autocast` blocks, and returns what it was."""
    before = torch.autocast_increment_nesting() - 1
    while torch.autocast_decrement_nesting() > 0:
        pass
    for _ in range(depth):
        torch.autocast_increment_nesting()
    return before


@contextmanager
def kept_generators() -> Iterator[None]:
    """Only the outermost block puts them back. NumPy's is slow to copy, so a check does that once for all its cases."""
    with ExitStack() as undo:
        if not _generators_are_kept.get():
            undo.callback(_generators_are_kept.reset, _generators_are_kept.set(True))
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            undo.callback(torch.set_rng_state, torch.get_rng_state())
        yield


@contextmanager
def known_state(seed: int, device: torch.device) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.autocast(device.type, enabled=False))
        # An answer's block must count as the outermost, or it would keep its copies of the weights from step to step.
        undo.callback(_nest, _nest(0))
        undo.enter_context(full_float32())
        for get, put, value in _SETTINGS:
            undo.callback(_change, get, put, get())
            _change(get, put, value)
        for hooks in _GLOBAL_HOOKS:
            undo.callback(_refill, hooks, dict(hooks))
            hooks.clear()

        undo.enter_context(kept_generators())
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
