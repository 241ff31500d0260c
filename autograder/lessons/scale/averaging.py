"""average_gradients: what DistributedDataParallel does, by hand."""

from collections.abc import Callable

import torch
from torch import nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_same_modes,
    expect_same_parameters,
    expect_unchanged,
    matches,
    new_exercise,
)
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import GRADIENT_IS_NONE
from autograder.lessons.awkward import network
from autograder.lessons.mistakes import DTYPES_DO_NOT_MATCH, PRECISION_LOST
from autograder.lessons.scale.mistakes import (
    COLLECTIVE_ERRORS,
    COLLECTIVE_NEEDS_TENSOR,
    OUT_OF_STEP,
    OWN_GRADIENTS,
    SUMMED_OVER_RANKS,
)
from autograder.lessons.scale.replicas import (
    Gradients,
    expect_gradients,
    expect_nothing_returned,
    held_gradients,
    replicas,
    scaled,
)
from autograder.lessons.scale.simulation import OnTheCpu, on_ranks

ZEROS_FOR_UNUSED = Mistake(
    "unused-everywhere-gets-zeros",
    "A parameter that has no gradient on any rank gets one.",
    "An optimizer skips `None`, but it applies momentum and weight decay to zeros. The ranks must first tell each "
    "other whether any of them has a gradient.",
)
OWN_DIVIDED = OWN_GRADIENTS.because(
    "Yours is its own gradient, divided by the number of ranks. The sum did not reach `.grad`: `all_reduce` writes "
    "into the tensor that it gets, which must not be a copy."
)
_SKIPS = OUT_OF_STEP.because(
    "If one rank skips a parameter and another does not, their calls no longer pair up. A rank that has no gradient "
    "must still take part, with zeros."
)

average_gradients = new_exercise(
    "average_gradients",
    [
        "`dist.all_reduce` adds in place, and `dist.get_world_size()` is the number of ranks. Start with a model in "
        "which every parameter has a gradient.",
        "A rank cannot see another rank's `.grad`. What must it know before it may skip a parameter?",
        "For each parameter, first `all_reduce` a tensor that holds 1 if this rank has a gradient, and 0 if not. "
        "Every rank then has the same count, so every rank makes the same choice.",
    ],
    {
        **COLLECTIVE_ERRORS,
        COLLECTIVE_NEEDS_TENSOR: r"Expected parameter `tensor` of type torch\.Tensor(?!.*NoneType)",
        GRADIENT_IS_NONE: r"type torch\.Tensor.*NoneType|NoneType' object has no attribute '(?!item)|not NoneType",
        DTYPES_DO_NOT_MATCH.because("A gradient has its parameter's dtype. `torch.zeros_like` keeps that."): (
            "assign a gradient with dtype|assigned grad has data of a different type"
        ),
    },
    kind=OnTheCpu,
)


def _expect_all_digits(found: list[Gradients], expected: Gradients) -> None:
    for rank, gradients in enumerate(found):
        if matches(gradients, expected, 1e-5):
            with otherwise(PRECISION_LOST):
                expect_close(gradients, expected, f"the gradients of rank {rank}", tolerance=1e-12)


def _check(answer: Answer, draw: Draw, model: nn.Module, size: int, factor: Callable[[int, int], int | None]) -> None:
    """`factor(rank, place)` multiplies the gradient of the parameter at that place. None leaves it without one."""
    models = replicas(model, size)
    for rank, one in enumerate(models):
        for place, parameter in enumerate(p for p in one.parameters() if p.requires_grad):
            if (times := factor(rank, place)) is not None:
                parameter.grad = times * draw.normal(*parameter.shape, dtype=parameter.dtype).contiguous()
        for buffer in one.buffers():
            buffer += rank
    own = [held_gradients(one) for one in models]
    names = [name for name, _ in model.named_parameters() if any(name in one for one in own)]
    total = {name: torch.stack([one[name] for one in own if name in one]).sum(0) for name in names}

    def work(rank: int) -> object:
        one = models[rank]
        with expect_unchanged(model=one), expect_same_parameters(one), expect_same_modes(one):
            return answer(one)

    results = on_ranks(size, work, _SKIPS)
    found = [held_gradients(one) for one in models]
    mistakes = {OWN_GRADIENTS: own, SUMMED_OVER_RANKS: [total] * size}
    mistakes[OWN_DIVIDED] = [scaled(one, 1 / size) for one in own]
    if any(len(one) < len(names) for one in own):
        mistakes.clear()  # Other mistakes give the same results then.
    if next(model.parameters()).dtype == torch.float64:
        _expect_all_digits(found, scaled(total, 1 / size))
    expect_gradients([{n: one[n] for n in names if n in one} for one in found], scaled(total, 1 / size), mistakes)
    for rank, gradients in enumerate(found):
        for name in gradients:
            expect(name in names, f"No rank had a gradient for `{name}`, and now rank {rank} has.", ZEROS_FOR_UNUSED)
    expect_nothing_returned(results)


def _model(draw: Draw) -> nn.Module:
    model = network(draw, *draw.sizes(2))
    if draw.awkward:
        model.register_parameter("gain", nn.Parameter(torch.ones(())))
    return model


@average_gradients.case("two ranks end with the mean of their gradients")
def two_ranks(answer: Answer, draw: Draw) -> None:
    _check(answer, draw, _model(draw), 2, lambda rank, place: 1)


@average_gradients.case("with three ranks, a gradient that no rank has stays None, and zeros stay zeros")
def unused_everywhere(answer: Answer, draw: Draw) -> None:
    _check(answer, draw, _model(draw), 3, lambda rank, place: {1: None, 3: 0}.get(place, 1))


@average_gradients.case("a rank that has no gradient for a parameter counts as zeros")
def unused_somewhere(answer: Answer, draw: Draw) -> None:
    factors = [(10**9, None, None), (None, 1, 1), (None, None, 1), (1, 1, 1), (None, 0, None), (0, None, 1)]
    model = nn.ParameterList(torch.ones(shape) for shape in [(2, 3), (), (2,), (4, 1), (3,), (5,)])
    _check(answer, draw, model, 3, lambda rank, place: factors[place][rank])


@average_gradients.case("one rank, or every rank, may have no gradients at all")
def idle_rank(answer: Answer, draw: Draw) -> None:
    _check(answer, draw, nn.Linear(draw.size(), draw.size()), 2, lambda rank, place: rank or None)
    _check(answer, draw, nn.Linear(1, 2).eval(), 2, lambda rank, place: None)


@average_gradients.case("the model may be in float64")
def float64(answer: Answer, draw: Draw) -> None:
    _check(answer, draw, nn.Linear(2, 3).double(), 3, lambda rank, place: 1 if rank or place else None)
