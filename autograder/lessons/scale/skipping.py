"""step_together: a bad batch on one rank is skipped by all."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, new_exercise
from autograder.checking.compare import describe
from autograder.checking.mistakes import GRADIENT_IS_NONE
from autograder.lessons.awkward import network, optimizer_for
from autograder.lessons.mistakes import NO_UPDATE, RESULT_IS_TENSOR, UPDATE_MISREPORTED
from autograder.lessons.oracles import gradients_of, weights
from autograder.lessons.scale.mistakes import COLLECTIVE_ERRORS, OUT_OF_STEP
from autograder.lessons.scale.replicas import expect_same_settings, held_gradients, replicas
from autograder.lessons.scale.simulation import OnTheCpu, on_ranks, wrapped

DISAGREE = Mistake(
    "ranks-disagree-on-skip",
    "Some ranks make the update and others skip it.",
    "Their weights then differ for the rest of the run, and DDP never compares them. Each rank sees only its own loss, "
    "so the decision needs a collective.",
)
BAD_LOSS_ACCEPTED = Mistake(
    "one-ranks-bad-loss-accepted",
    "Every rank makes the update, although a rank's loss is not finite.",
    "A loss can be NaN or infinite while its gradient is finite. Test it with `isfinite`, and combine the ranks' "
    "answers so that one bad rank is enough: the minimum of “good”, or the maximum of “bad”.",
)
BAD_GRADIENT_ACCEPTED = Mistake(
    "one-ranks-bad-gradient-accepted",
    "Every rank makes the update, although a gradient is not finite.",
    "The losses were finite. Test every gradient too, after `backward()`. Use `isfinite`: `isnan` misses infinity.",
)
SKIP_LEAVES_TRACES = Mistake(
    "skip-still-steps",
    "A skipped batch changes the weights or the optimizer's state.",
    "Do not call `step()` for it. With momentum or weight decay, even a gradient of zeros moves the weights.",
)
GOOD_SKIPPED = Mistake(
    "finite-step-skipped",
    "The ranks skip a batch in which everything is finite.",
    "Skip only for a NaN or an infinity. If you combine flags, check what the result is when every rank is good.",
)
GRADIENT_STAYS = Mistake(
    "skipped-gradient-stays",
    "The gradient of a skipped batch spoils the next call.",
    "If you clear only after `step()`, a skip leaves its gradient in `.grad`. Clear before each `backward()`.",
)
_ONE_LEAVES = OUT_OF_STEP.because(
    "`backward()` of a DDP model is a collective too. A rank that returns early, or that calls `all_reduce` only for a "
    "bad batch, leaves the others alone in theirs. Let every rank make every call, and then decide."
)

step_together = new_exercise(
    "step_together",
    [
        "List the collectives of a step, with `backward()` among them. No rank may return before it has made them all, "
        "unless all return at the same place.",
        "After `backward()` the gradients are the same on every rank. The losses are not.",
        "Put 1 or 0 into a tensor, for whether this rank's loss and gradients are finite. `all_reduce` it with "
        "`op=dist.ReduceOp.MIN`, and step only if it is still 1.",
    ],
    {**COLLECTIVE_ERRORS, GRADIENT_IS_NONE: "'NoneType' object has no attribute '(?!item)|not NoneType"},
    kind=OnTheCpu,
)


def _last(parameter: Tensor) -> Tensor:
    """0, with a gradient of 1 for the last value of the parameter."""
    return (parameter - parameter.detach()).flatten()[-1]


# What is added to a rank's loss, given its trainable parameters, and the mistake of accepting that.
_FAULTS: dict[str, tuple[Callable[[list[nn.Parameter]], Tensor | float], Mistake]] = {
    "a NaN loss and a NaN gradient": (lambda held: held[0].sum() * math.nan, BAD_LOSS_ACCEPTED),
    "a NaN loss with finite gradients": (lambda held: math.nan, BAD_LOSS_ACCEPTED),
    "an infinite loss with finite gradients": (lambda held: math.inf, BAD_LOSS_ACCEPTED),
    "a loss of minus infinity with finite gradients": (lambda held: -math.inf, BAD_LOSS_ACCEPTED),
    "a finite loss with a NaN gradient": (lambda held: 0 * _last(held[0]).sqrt(), BAD_GRADIENT_ACCEPTED),
    "a finite loss with a NaN in a later gradient": (lambda held: 0 * _last(held[2]).sqrt(), BAD_GRADIENT_ACCEPTED),
    "a finite loss with a NaN in the last gradient": (lambda held: 0 * _last(held[-1]).sqrt(), BAD_GRADIENT_ACCEPTED),
    "a finite loss with an infinite gradient": (lambda held: _last(held[-1]).sqrt(), BAD_GRADIENT_ACCEPTED),
    "a finite loss with a gradient of minus infinity": (lambda held: -_last(held[1]).sqrt(), BAD_GRADIENT_ACCEPTED),
}
# What becomes of every rank's loss in a step that must not be skipped, given a trainable parameter.
_GOOD: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "a good batch": lambda loss, parameter: loss,
    "a loss and gradients of 0": lambda loss, parameter: 0 * loss,
    "a huge but finite gradient": lambda loss, parameter: loss - 1e15 * (1 + _last(parameter)),
}
_PLAIN, _ZERO, _HUGE = _GOOD
Step = tuple[list[int], str] | str  # The ranks that have a fault and which, or a key of `_GOOD`.


def _loss(output: Tensor, target: Tensor) -> Tensor:
    return F.mse_loss(output, 2 * target) + 1e6  # Large, and no fault.


class _Call(NamedTuple):
    """What one call did on one rank."""

    result: bool
    weights: dict[str, Tensor]
    is_unchanged: bool
    left_bad_gradient: bool


def _state(held: list[nn.Parameter], optimizer: Optimizer) -> object:
    """As plain numbers. A NaN makes two states unequal, and no state that a skip starts from has one."""
    tensors = [*held, *(value for state in optimizer.state.values() for value in state.values())]
    return [tensor.tolist() for tensor in tensors], [group["lr"] for group in optimizer.param_groups]


def _is_finite(tensors: dict[str, Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors.values())


def _expect_skipped(results: list[bool], step: tuple[list[int], str], is_unchanged: list[bool]) -> None:
    given = f"There is {step[1]} on rank {' and on rank '.join(map(str, step[0]))}. The ranks return {results}."
    expect(not all(is_unchanged) or not any(results), f"{given} None made an update.", UPDATE_MISREPORTED)
    expect(len(set(is_unchanged)) == 1, given, DISAGREE)
    expect(not all(results), given, _FAULTS[step[1]][1])
    expect(all(is_unchanged), given, SKIP_LEAVES_TRACES if not any(results) else None)


def _check(answer: Answer, draw: Draw, size: int, steps: list[Step], training: bool = True) -> None:
    inputs, outputs, samples = draw.sizes(3)
    model = network(draw, inputs, outputs, without=["unused", "batch_norm", "tied"]).train(training)
    models = replicas(model, size)
    optimizer, *optimizers = (optimizer_for(draw, one.parameters(), 0.1, momentum=0.9) for one in [model, *models])
    data = [[(draw.normal(samples, inputs), draw.normal(samples, outputs)) for _ in models] for _ in steps]

    def work(rank: int) -> list[_Call]:
        ddp, own, seen = wrapped(models[rank]), optimizers[rank], []
        held = [parameter for parameter in ddp.parameters() if parameter.requires_grad]
        for step, batches in zip(steps, data, strict=True):

            def loss_fn(output: Tensor, target: Tensor, step: Step = step) -> Tensor:
                if isinstance(step, str):
                    return _GOOD[step](_loss(output, target), held[0])
                return _loss(output, target) + (_FAULTS[step[1]][0](held) if rank in step[0] else 0)

            before = _state(held, own)
            with expect_same_settings(ddp):
                result = answer(ddp, own, loss_fn, *batches[rank])
            evidence = f"Rank {rank} returns {describe(result)}; it should return True or False."
            mistake = RESULT_IS_TENSOR if isinstance(result, Tensor) else UPDATE_MISREPORTED if result is None else None
            expect(isinstance(result, bool), evidence, mistake)
            is_spoiled = isinstance(step, tuple) and not _is_finite(held_gradients(ddp))
            seen.append(_Call(result, weights(ddp.module), _state(held, own) == before, is_spoiled))
        return seen

    calls = list(zip(*on_ranks(size, work, _ONE_LEAVES), strict=True))
    for place, (step, batches, ranks) in enumerate(zip(steps, data, calls, strict=True)):
        results = [one.result for one in ranks]
        if isinstance(step, tuple):
            _expect_skipped(results, step, [one.is_unchanged for one in ranks])
            continue
        start = weights(model)
        x, y = (torch.cat(parts) for parts in zip(*batches, strict=True))
        loss = _GOOD[step](_loss(model(x), y), next(model.parameters()))
        for name, gradient in gradients_of(loss, model).items():
            model.get_parameter(name).grad = gradient
        optimizer.step()
        given = f"Call {place + 1} has {step} on every rank. The ranks return {results}."
        if place and calls[place - 1][0].left_bad_gradient:
            is_sound = not ranks[0].is_unchanged and _is_finite(ranks[0].weights)
            expect(is_sound, f"{given} The skip before it had left a gradient that is not finite.", GRADIENT_STAYS)
        for rank, one in enumerate(ranks):
            mistakes = {NO_UPDATE if any(results) else GOOD_SKIPPED: start}
            what = f"the weights of rank {rank}"
            expect_close(one.weights, weights(model), what, given=given, start=start, mistakes=mistakes)
        expect(all(results), given, UPDATE_MISREPORTED)


@step_together.case("good batches give plain updates, and a NaN on one rank is skipped by both")
def nan_batch(answer: Answer, draw: Draw) -> None:
    _check(answer, draw, 2, [_PLAIN, _PLAIN, ([1], "a NaN loss and a NaN gradient"), _PLAIN])


@step_together.case("all of three ranks skip when only a loss, or only a gradient, is not finite")
def other_faults(answer: Answer, draw: Draw) -> None:
    faults = list(_FAULTS)[1:]
    _check(answer, draw, 3, [*zip([[2], [0], [1], [0], [1], [2], [2], [1]], faults, strict=True), _PLAIN])


@step_together.case(
    "in evaluation mode too: several bad batches at once are skipped, and zeros and huge values are not"
)
def several(answer: Answer, draw: Draw) -> None:
    _check(answer, draw, 2, [([0, 1], "a NaN loss with finite gradients"), _PLAIN, _ZERO, _HUGE], training=False)
