"""What an answer leaves behind: hooks, modes, and a model that may no longer train."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals
from torch.utils._pytree import tree_leaves

from autograder.checking import (
    Mistake,
    expect,
    expect_close,
    expect_no_hooks_left,
    expect_same_modes,
    expect_type,
    expect_unchanged,
    fail,
)
from autograder.checking.compare import describe, sentence
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import HOOKS_LEFT, INPUT_CHANGED, REQUIRES_GRAD_CHANGED
from autograder.checking.verdict import CaseFailed
from autograder.lessons import mistakes as shared
from autograder.lessons.hooks.mistakes import NOT_DETACHED, OTHER_MODE, WRONG_CONTAINER
from autograder.lessons.hooks.models import PlannedError, PlannedRuntimeError, Tripwire, gradients, stored_gradients
from autograder.lessons.mistakes import GRADIENTS_LEFT

T = TypeVar("T")

LEFT_AFTER_ERROR = Mistake(
    "hooks-left-after-error",
    "A hook is still registered after an error.",
    "An error skips the lines that follow it. Remove hooks in a `finally` block, which always runs.",
)
ERROR_SWALLOWED = shared.ERROR_SWALLOWED.because(
    "Clean up, but let the error through: use `finally`, with no `except` and no `return` in it."
)
GRADIENTS_OFF = shared.GRADIENTS_SWITCHED_OFF.because(
    "`requires_grad_(False)` and `torch.set_grad_enabled(False)` stay in effect after you return. `with "
    "torch.no_grad():` ends with its block."
)
CALLED_FORWARD = Mistake(
    "called-forward",
    "The model's layers ran, but the model's own hooks did not.",
    "`model.forward(x)` skips the hooks of `model` itself, and so does calling its layers one by one. Call `model(x)`.",
)
RAN_AGAIN = shared.RAN_AGAIN.because(
    "Each pass costs time, draws new Dropout masks and updates BatchNorm. Register all the hooks first, and "
    "then run the model once."
)
NO_HANDLE = Mistake(
    "no-handle",
    "The caller gets no handle to remove your hook with.",
    "Each `register_...` method returns a handle. Return that, not the hook.",
)
MODEL_DIFFERS = Mistake(
    "model-still-altered",
    "The model does not compute what it did before your code ran.",
    "Whatever you put on a module, such as a new `forward`, stays there until you take it away again.",
)

NO_TRACE = "no hook of yours is left, other hooks stay, and gradients still flow"
NO_TRACE_AFTER_ERROR = "an error reaches the caller, and leaves no trace either"
_GLOBAL_HOOKS = ("forward_pre", "forward", "backward_pre", "backward")


def _nothing(*_: object) -> None:
    return None


def _add_bystanders(model: nn.Module, backward: bool) -> None:
    """Hooks that belong to somebody else."""
    for module in model.modules():
        module.register_forward_pre_hook(_nothing)
        module.register_forward_hook(_nothing)
        if backward:
            module.register_full_backward_hook(_nothing)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.register_hook(_nothing)
            parameter.register_post_accumulate_grad_hook(_nothing)


@contextmanager
def expect_same_flags(model: nn.Module, x: Tensor) -> Iterator[None]:
    before, needed_gradient = [(n, p, p.requires_grad) for n, p in model.named_parameters()], x.requires_grad
    yield
    expect(x.requires_grad == needed_gradient, "`x.requires_grad` is not what it was.", INPUT_CHANGED)
    expect(torch.is_grad_enabled(), "Autograd is switched off.", GRADIENTS_OFF)
    for name, parameter, trains in before:
        expect(parameter.requires_grad or not trains, f"`{name}` no longer requires a gradient.", GRADIENTS_OFF)
        expect(trains or not parameter.requires_grad, f"`{name}` was frozen, and now is not.", REQUIRES_GRAD_CHANGED)


@contextmanager
def _expect_run_in_own_modes(model: nn.Module) -> Iterator[None]:
    switched: list[str] = []

    def watch(name: str, training: bool, module: nn.Module, _: object) -> None:
        if module.training != training:
            owner = f"`{name}`" if name else "The model"
            switched.append(f"{owner} was given with `training={training}`, but it ran with `training={not training}`.")

    for name, module in model.named_modules():
        module.register_forward_pre_hook(partial(watch, name, module.training))
    yield
    expect(not switched, "".join(switched[:1]), OTHER_MODE)


@contextmanager
def expect_no_trace(
    model: nn.Module, x: Tensor, *, backward: bool = False, trains: bool = False, stores: bool = False
) -> Iterator[None]:
    """After the block, `model` must have the same hooks, modes and weights, and give the usual gradients on `x`.

    `backward` gives the model backward hooks to keep too. `trains` lets the weights change, and `stores` each `.grad`.
    """
    usual = None if trains else gradients(model, model(x).sum())
    _add_bystanders(model, backward)
    with (
        nullcontext() if stores or trains else expect_same_gradients(model, x),
        expect_same_flags(model, x),
        _expect_run_in_own_modes(model),
        nullcontext() if trains else expect_unchanged(model=model, x=x),
        expect_same_modes(model),
        expect_no_hooks_left(model),
    ):
        yield
    for kind in _GLOBAL_HOOKS:
        expect(not getattr(module_globals, f"_global_{kind}_hooks"), "A hook for all modules is left.", HOOKS_LEFT)
    expect(not x._backward_hooks, "`x` has a hook that it did not have before.", HOOKS_LEFT)

    usual = usual or gradients(model, model(x).sum())
    model.zero_grad()
    with otherwise(MODEL_DIFFERS):
        loss = model(x).sum()
        expect(loss.requires_grad, "In the next forward pass, the model's output has no gradient.")
        loss.backward()
        expect_close(stored_gradients(model), usual, "the gradients of the next backward pass")


@contextmanager
def _failing(model: nn.Module, stage: str, error: type[PlannedError] = PlannedRuntimeError) -> Iterator[list[str]]:
    """Yields a list that gets an item each time that the model, or a copy of it, raises its error."""
    errors: list[str] = []
    tripwire = next(module for module in model.modules() if isinstance(module, Tripwire))
    tripwire.fails_in, tripwire.error, tripwire.on_trip = stage, error, lambda: errors.append(stage)
    yield errors
    tripwire.fails_in = ""


def expect_no_trace_after_error(
    model: nn.Module, x: Tensor, call: Callable[[], object], *stages: str, stores: bool = False
) -> None:
    """`call` runs the answer on a model that raises an error in its "forward" or "backward" pass."""
    trials = [(stage, PlannedRuntimeError, "an error") for stage in stages]
    with expect_no_trace(model, x, stores=stores):
        for stage, error, words in [*trials, (stages[0], PlannedError, "an error that is not a RuntimeError")]:
            given = f"The model raised {words} in its {stage} pass"
            try:
                with expect_no_hooks_left(model), _failing(model, stage, error) as errors, suppress(PlannedError):
                    call()
                    expect(errors, f"Your code did not run the whole {stage} pass of the model.")
                    fail(f"{given}, but your code raised none.", ERROR_SWALLOWED)
            except CaseFailed as failure:
                if failure.finding.mistake != HOOKS_LEFT:
                    raise
                fail(f"{given}. {failure.finding.evidence}", LEFT_AFTER_ERROR)


def run_failing_passes(model: nn.Module, x: Tensor) -> None:
    """For answers that return a handle: their hooks live through errors, and must still be removable."""
    for stage in ("forward", "backward"):
        with _failing(model, stage), suppress(PlannedError):
            model(x).sum().backward()


def remove(handle: object, what: str = "the result") -> None:
    # A list has a `remove` too.
    method = None if isinstance(handle, list | set) else getattr(handle, "remove", None)
    expect(callable(method), f"{sentence(what)} is {describe(handle)}; it should be a handle.", NO_HANDLE)
    assert method is not None
    method()


@contextmanager
def expect_one_call(model: nn.Module, inner: nn.Module) -> Iterator[None]:
    """The block must call `model` once. `inner` is a layer that runs once in each pass."""
    calls: list[str] = []
    model.register_forward_pre_hook(lambda *_: calls.append("model"))
    inner.register_forward_pre_hook(lambda *_: calls.append("inner"))
    yield
    count = calls.count("model")
    expect(count or "inner" not in calls, "A hook on the model itself was never called.", CALLED_FORWARD)
    expect(count == 1, f"The model ran {count} times; it should run once.", RAN_AGAIN if count else None)


@contextmanager
def expect_same_gradients(model: nn.Module, x: Tensor) -> Iterator[None]:
    """Gives every second parameter a gradient, so that both adding and clearing show."""
    for parameter in list(model.parameters())[::2]:
        parameter.grad = torch.ones_like(parameter)
    before = {name: None if one is None else one.clone() for name, one in stored_gradients(model).items()}
    yield
    with otherwise(GRADIENTS_LEFT):
        expect_close(stored_gradients(model), before, "the stored gradients")
    expect(x.grad is None, "`x.grad` was None, and now holds a gradient.", GRADIENTS_LEFT)


def expect_container(value: object, kind: type[T], what: str = "the result") -> T:
    with otherwise(WRONG_CONTAINER if isinstance(value, list | tuple | dict | Iterator) else None):
        return expect_type(value, kind, what)


def used_legacy_hook(model: nn.Module) -> bool:
    """A module remembers which kind of backward hook it was given, even after the hook is removed."""
    return any(module._is_full_backward_hook is False for module in model.modules())


def expect_detached(result: object) -> None:
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor):
            expect(not leaf.requires_grad, f"{sentence(describe(leaf))} has `requires_grad=True`.", NOT_DETACHED)
