"""What the checks of all five programs use: data shaped like the digits, updates, and the shared cases."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autograder.checking import Answer, Draw, Exercise, Mistake, expect_close
from autograder.checking.exercise import CaseFunction
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import WRONG_DEVICE
from autograder.checking.patterns import pattern_of
from autograder.checking.raised import explain, is_untouched
from autograder.checking.verdict import CaseFailed
from autograder.lessons.awkward import Trait, network, optimizer_for
from autograder.lessons.clinic.updates import TOLERANCE, Run, State
from autograder.lessons.oracles import parameters_of

Batch = tuple[Tensor, Tensor]

PIXELS, WIDTH = 64, 5

_NO_POINTS = "No part earns points until this works again."
NEW_FAULT = Mistake(
    "new-fault",
    "The program now fails on inputs that the original program handled correctly.",
    f"{_NO_POINTS} Undo your latest change, and look for a smaller repair.",
)
GOOD_BATCH_SKIPPED = Mistake(
    "good-batch-skipped",
    "A batch was skipped although it was not damaged.",
    "A skip is silent, so it can hide a fault in the program.",
)
DAMAGE_NOT_LISTED = Mistake(
    "damaged-batch-not-listed",
    "A damaged batch is missing from your list.",
    "Either your test for damage does not find its NaN, or the batch is skipped without being listed.",
)
WRONG_POSITIONS = Mistake(
    "skips-misreported",
    "Your list does not give the position of each damaged batch.",
    "List each one once, in order. Count all the batches from 0, also the skipped ones.",
)
_ERRORS = {
    "modified by an inplace operation": "A tensor that `backward()` needs was changed in place after it was made.",
    "does not require grad": "The loss has no path back to a parameter that requires a gradient.",
    "'NoneType'": "A value is None. The `.grad` of a frozen or unused parameter is, for example.",
}


def new_fault(advice: str) -> Mistake:
    """The learner wrote this fault, so the advice may say where it is."""
    return NEW_FAULT.because(f"{advice} {_NO_POINTS}") if advice else NEW_FAULT


def _as_before(part: Exercise, function: CaseFunction, answer: Answer, draw: Draw) -> None:
    try:
        return function(answer, draw)
    except CaseFailed as failure:
        finding, compared = failure.finding, failure.compared
    except Exception as error:
        if is_untouched(error):
            raise
        finding, compared = explain(error, part), None
    mistake, evidence = finding.mistake, finding.evidence
    if mistake in (None, NEW_FAULT):
        mistake = new_fault(next((text for error, text in _ERRORS.items() if re.search(error, evidence)), ""))
        # A failure that has a name gets no pattern from the runner.
        if compared and (pattern := pattern_of(compared)):
            evidence += f" {pattern.text}"
    elif mistake and mistake != WRONG_DEVICE and mistake.slug != NEW_FAULT.slug:
        mistake = new_fault(f"{mistake.headline} {mistake.why}")
    raise CaseFailed(replace(finding, mistake=mistake, evidence=evidence), compared)


def still_works(parts: Sequence[Exercise], title: str) -> Callable[[CaseFunction], CaseFunction]:
    """Adds to every part a case that the faulty program passes. Use it before the parts' own cases."""

    def add(function: CaseFunction) -> CaseFunction:
        def case(answer: Answer, draw: Draw) -> None:
            _as_before(parts[0], function, answer, draw)

        for part in parts:
            part.case(f"as before: {title}")(case)
        return function

    return add


def classes_in(draw: Draw) -> int:
    return 12 if draw.awkward else 10


def images(draw: Draw, count: int) -> Tensor:
    return draw.uniform(count, 1, 8, 8)


def labelled(draw: Draw, *sizes: int) -> list[Batch]:
    """Each batch starts with the first and the last class, the two that a slip by one would lose."""
    batches = [(images(draw, size), draw.labels(size, below=classes_in(draw))) for size in sizes]
    for _, y in batches:
        y[0], y[1:2] = 0, classes_in(draw) - 1
    return batches


def damaged(draw: Draw, x: Tensor, rows: Iterable[int]) -> Tensor:
    x = x.clone()
    for row in rows:
        x[row, 0, draw.integer(0, 7), draw.integer(0, 7)] = torch.nan
    return x


def copies(batches: Sequence[Sequence[Tensor]]) -> list[tuple[Tensor, ...]]:
    return [tuple(tensor.clone() for tensor in batch) for batch in batches]


def classifier(draw: Draw, batch_norm: bool, small: bool = False) -> nn.Sequential:
    """It comes in evaluation mode, so BatchNorm shows whether the program asks for training mode.

    A `small` one is plain even in an awkward case, which keeps a long run fast.
    """
    if draw.awkward and not small:
        without: list[Trait] = [] if batch_norm else ["batch_norm"]
        layers: list[nn.Module] = [network(draw, PIXELS, classes_in(draw), without=without)]
    else:
        middle = [nn.BatchNorm1d(WIDTH)] if batch_norm else []
        layers = [nn.Linear(PIXELS, WIDTH), *middle, nn.Tanh(), nn.Linear(WIDTH, classes_in(draw))]
    return draw.module(nn.Sequential(nn.Flatten(), *layers)).eval()


def sgd(draw: Draw, rate: float, model: nn.Module) -> Optimizer:
    """With momentum, a step that should not have happened shows even if its gradient is zero."""
    return optimizer_for(draw, model.parameters(), rate, momentum=0.9)


def descend(optimizer: Optimizer, loss: Tensor, max_norm: float | None = None) -> None:
    """One update. The oracles never call `backward`, so they do not depend on clearing."""
    held = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
    found = torch.autograd.grad(loss, held, allow_unused=True)
    scale = 1.0
    if max_norm is not None:
        scale = min(1.0, max_norm / torch.cat([one.flatten() for one in found if one is not None]).norm().item())
    for parameter, gradient in zip(held, found, strict=True):
        parameter.grad = None if gradient is None else gradient * scale
    optimizer.step()


def _surely_close(actual: State, expected: State) -> bool:
    """Compares all the tensors at once, which saves a passing check much of its time."""
    forms = [[(name, one.shape, one.dtype, one.device) for name, one in state.items()] for state in (actual, expected)]
    if forms[0] != forms[1]:
        return False
    yours, right = (torch.cat([one.flatten().float() for one in state.values()]) for state in (actual, expected))
    return torch.allclose(yours, right, rtol=TOLERANCE, atol=TOLERANCE / 10)


def expect_state(
    run: Run, expected: State, given: str, name: Callable[[], Mistake | None] | None = None, what: str = "the model"
) -> None:
    """`name` is called only after a failure."""
    if _surely_close(run.end, expected):
        return
    with otherwise(name):
        expect_close(run.end, expected, f"{what} after the run", tolerance=TOLERANCE, given=given, start=run.start)


def expect_skipped(result: object, bad: list[int], given: str) -> None:
    """Compares the positions of the skipped batches."""
    found = result if isinstance(result, list) and all(type(one) is int for one in result) else None
    mistakes: dict[Mistake, object] = {}
    if found is not None and set(bad) < set(found):
        mistakes[GOOD_BATCH_SKIPPED] = found
    elif found is not None and set(found) < set(bad):
        mistakes[DAMAGE_NOT_LISTED] = found
    elif found is not None:
        mistakes[WRONG_POSITIONS] = found
    expect_close(result, bad, given=given, mistakes=mistakes)
