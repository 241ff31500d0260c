"""What the checks of several exercises do with one model for each rank."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from torch import Tensor, nn

from autograder.checking import Mistake, OneOf, expect, expect_close, expect_same_modes, expect_same_parameters, matches
from autograder.checking.compare import describe
from autograder.checking.expectations import otherwise
from autograder.lessons.mistakes import NOT_PYTHON_NUMBERS, RESULT_NOT_WANTED
from autograder.lessons.scale.mistakes import SYNC_LEFT_OFF

Gradients = dict[str, Tensor]


def replicas(model: nn.Module, size: int) -> list[nn.Module]:
    return [copy.deepcopy(model) for _ in range(size)]


def held_gradients(model: nn.Module) -> Gradients:
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def scaled(gradients: Gradients, factor: float) -> Gradients:
    return {name: gradient * factor for name, gradient in gradients.items()}


def expect_gradients(
    found: Sequence[Gradients], expected: Gradients, mistakes: Mapping[Mistake, Sequence[Gradients]] | None = None
) -> None:
    """`found`, and each value of `mistakes`, has one entry for each rank."""
    named = [mistake for mistake, theirs in (mistakes or {}).items() if matches(found, theirs)]
    for rank, gradients in enumerate(found):
        with otherwise(named[0] if len(named) == 1 else None):
            missing = [name for name in expected if name not in gradients]
            expect(not missing, f"On rank {rank}, these parameters have no gradient: {', '.join(missing)}.")
            given = f"There are {len(found)} ranks."
            expect_close(gradients, expected, f"the gradients of rank {rank}", given=given)


@contextmanager
def expect_same_settings(ddp: nn.parallel.DistributedDataParallel) -> Iterator[None]:
    with expect_same_modes(ddp), expect_same_parameters(ddp):
        yield
    expect(ddp.require_backward_grad_sync, "The model is still as it is inside `no_sync()`.", SYNC_LEFT_OFF)


def expect_nothing_returned(results: Sequence[object]) -> None:
    expect(all(result is None for result in results), "The result should be None.", RESULT_NOT_WANTED)


def expect_python_number(result: object, rank: int) -> None:
    is_wrapped = isinstance(result, Tensor | np.ndarray | np.number) and not isinstance(result, float)
    evidence = f"Rank {rank} returns {describe(result)}; it should be a Python float."
    expect(not is_wrapped, evidence, NOT_PYTHON_NUMBERS.because("`.item()` gives one."))


def rounded(number: float, result: object) -> OneOf:
    """Only an exact match counts, since another mistake's result can be near a round number."""
    return OneOf(*(short for digits in (2, 3, 4) if (short := round(number, digits)) == result))
