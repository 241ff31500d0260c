"""What the checks of this lesson share."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autograder.checking import (
    Answer,
    Mistake,
    expect,
    expect_close,
    expect_gradient,
    expect_type,
    fail,
    matches,
)
from autograder.checking.compare import describe, difference
from autograder.checking.mistakes import INPUT_CHANGED
from autograder.checking.verdict import CaseFailed
from autograder.lessons.gather.mistakes import NEVER_FILLED
from autograder.lessons.mistakes import (
    EXTRA_AXIS,
    NAN_GRADIENT,
    RESULT_IS_PYTHON_VALUE,
    SQUEEZED_TOO_MUCH,
    VALUES_RIGHT_GRADIENT_WRONG,
)

# For each mistake, a function that gives the results it can produce. It is called only after a failure.
Signatures = Mapping[Mistake, Callable[[], list[Tensor]]]
# For each mistake, a test of whether its headline is true of the answer. It is called only after a failure.
Probes = Mapping[Mistake, Callable[[], object]]
_JUNK = 1e30


def call(answer: Answer, **inputs: object) -> Tensor:
    """Passes the inputs by position, and none of them may change. The names are for the message."""
    before = [
        (name, one, one.detach().clone(), one.requires_grad) for name, one in inputs.items() if isinstance(one, Tensor)
    ]
    result = answer(*inputs.values())
    for name, tensor, values, flag in before:
        if finding := difference(tensor, values, f"`{name}` after the call", 0):
            raise CaseFailed(replace(finding, mistake=INPUT_CHANGED))
        expect(tensor.requires_grad == flag, f"`{name}.requires_grad` was {flag}, and now is not.", INPUT_CHANGED)
    if isinstance(result, float | list):
        fail(f"The result is {describe(result)}; it should be a tensor.", RESULT_IS_PYTHON_VALUE)
    return expect_type(result, Tensor)


class _JunkInNewMemory(TorchFunctionMode):
    filled = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_new = getattr(func, "__name__", "") in ("empty", "empty_like", "new_empty")
        if is_new and result.dtype in (torch.float32, torch.float64):
            result.detach().fill_(_JUNK)
            self.filled = True
        return result


def call_on_used_memory(answer: Answer, **inputs: object) -> Tensor:
    """`call`, for a result that must hold zeros. New memory often holds them by luck."""
    memory = _JunkInNewMemory()

    def watched(*args: object) -> object:
        with memory:
            return answer(*args)

    result = call(watched, **inputs)
    if memory.filled and result.layout == torch.strided and result.is_floating_point() and not result.is_meta:
        junk = result[result.isfinite() & (result.abs() > _JUNK / 1000)]
        expect(not len(junk), "The result holds a number that is far larger than any input.", NEVER_FILLED)
    return result


@contextmanager
def probing(probes: Probes) -> Iterator[None]:
    """A comparison that fails in the block, and has no name, gets the first mistake whose probe is true."""
    try:
        yield
    except CaseFailed as failure:
        for mistake, probe in probes.items() if failure.compared and not failure.finding.mistake else ():
            with suppress(Exception):  # An answer that raises on the probe's input is not right on it.
                if probe():
                    raise CaseFailed(replace(failure.finding, mistake=mistake), failure.compared) from None
        raise


def right_alone(answer: Answer, expected: Tensor, *inputs: Tensor) -> bool:
    """Whether the answer is right for each row of the inputs, as a batch of one."""
    rows = zip(expected.split(1), *(one.split(1) for one in inputs), strict=True)
    return len(expected) > 1 and all(matches(answer(*row), right) for right, *row in rows)


def right_if_positive(answer: Answer, oracle: Answer, x: Tensor) -> bool:
    shifted = x - x.min() + 1
    return bool(x.min() <= 0) and matches(answer(shifted), oracle(shifted))


def right_for_float32(answer: Answer, oracle: Answer, x: Tensor) -> bool:
    return x.dtype != torch.float32 and matches(answer(x.float()), oracle(x.float()))


def is_multiple(yours: Tensor, right: Tensor) -> bool:
    """One value is always a multiple of another, so this needs two that are not 0."""
    if yours.shape != right.shape or right.count_nonzero() < 2 or not yours.any():
        return False
    return matches(yours * right.square().sum() / (yours * right).sum(), right)


def expect_backward(function: Answer, reference: Answer, x: Tensor, what: str) -> None:
    """`expect_gradient`, which also says so if only the gradient is wrong."""

    def values_are_right() -> bool:
        # At several points: a loss is one number, which can be right by chance.
        return all(matches(function(scale * x), reference(scale * x.cpu().double()).to(x)) for scale in (1, 0.5, 2))

    def gradient_is_finite() -> bool:
        leaf = x.clone().requires_grad_()
        return bool(torch.autograd.grad(function(leaf.clone()).sum(), leaf)[0].isfinite().all())

    probes: Probes = {
        NAN_GRADIENT: lambda: values_are_right() and not gradient_is_finite(),
        VALUES_RIGHT_GRADIENT_WRONG: values_are_right,
    }
    with probing(probes):
        expect_gradient(function, reference, x, what)


def expect_picked(
    result: Tensor,
    expected: Tensor,
    mistakes: Signatures | None = None,
    *,
    given: str = "",
    tolerance: float | None = None,
) -> None:
    """`expect_close`, where a mistake is recognised whichever axes of size 1 the result has.

    Give a case an ordinary input before those with a size of 1. On a batch of one, other faults, such as
    a sum over the batch, look just like a bare `squeeze()`.
    """

    def shaped_like_result(results: Callable[[], list[Tensor]]) -> Callable[[], Tensor | None]:
        def signature() -> Tensor | None:
            alike = (one.reshape(result.shape) for one in results() if one.squeeze().shape == result.squeeze().shape)
            return next((one for one in alike if matches(result, one, tolerance)), None)

        return signature

    signatures = dict(mistakes or {})
    if result.dim() != expected.dim():
        signatures[EXTRA_AXIS if result.dim() > expected.dim() else SQUEEZED_TOO_MUCH] = lambda: [expected]
    found = {mistake: shaped_like_result(results) for mistake, results in signatures.items()}
    expect_close(result, expected, mistakes=found, given=given, tolerance=tolerance)
