"""accumulate_ddp: several micro-batches, and one exchange of gradients."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, expect, expect_unchanged, new_exercise
from autograder.checking.mistakes import GRADIENT_IS_NONE
from autograder.lessons.awkward import network
from autograder.lessons.mistakes import FORWARD_OUTSIDE
from autograder.lessons.oracles import gradients_of
from autograder.lessons.scale.mistakes import DIVIDED_BY_RANKS_AGAIN, OWN_GRADIENTS
from autograder.lessons.scale.replicas import (
    Gradients,
    expect_gradients,
    expect_nothing_returned,
    expect_same_settings,
    held_gradients,
    replicas,
    scaled,
)
from autograder.lessons.scale.simulation import OnTheCpu, on_ranks, values_sent, wrapped

SYNCS_TOO_OFTEN = Mistake(
    "gradients-sent-too-often",
    "The gradients are right, but they are exchanged more than once.",
    "Each exchange sends the whole gradient. Only the last micro-batch needs one: it sends all that is in `.grad`.",
)
NEVER_SYNCS = OWN_GRADIENTS.because(
    "Leaving `no_sync()` exchanges nothing. The last micro-batch must go through `model`, not `model.module`, with its "
    "forward pass outside the block."
)
GRAPHS_PILE_UP = Mistake(
    "one-backward-for-several",
    "Several micro-batches go through the model before one `backward()`.",
    "That needs the memory of one large batch, which micro-batches are meant to save.",
)
NOT_A_CONTEXT = Mistake(
    "no-sync-not-called",
    "`with` got a function, not the result of calling it.",
    "Write `model.no_sync()` and `contextlib.nullcontext()` with their parentheses.",
)
NONE_USED = GRADIENT_IS_NONE.because("The `.grad` of a frozen parameter is None, and so is what a collective returns.")

accumulate_ddp = new_exercise(
    "accumulate_ddp",
    [
        "Without `no_sync`, this is the loop of lesson 1. DDP takes the mean over the ranks. Which mean is yours?",
        "Treat the last micro-batch differently from the others. Its `backward()` exchanges all that is in `.grad`.",
        "For all but the last, put the forward pass and `backward()` inside `with model.no_sync():`. "
        "`contextlib.nullcontext()` is a `with` block that does nothing.",
    ],
    {
        NONE_USED: "unsupported operand.*'NoneType'|'NoneType' object has no attribute|torch.Tensor.*NoneType",
        NOT_A_CONTEXT: "'(method|type|ABCMeta)' object does not support the context manager",
    },
    kind=OnTheCpu,
)


@dataclass
class _Passes:
    """Watches the module inside DDP. `waiting` counts the samples that have gone forward and not yet backward."""

    model: nn.parallel.DistributedDataParallel
    waiting: int = 0
    most_waiting: int = 0
    blocks_misplaced: list[bool] = field(default_factory=list)

    def forward(self, module: nn.Module, args: object, output: Tensor) -> None:
        would_sync = self.model.require_backward_grad_sync

        def backward(gradient: Tensor) -> None:
            self.waiting -= len(gradient)
            self.blocks_misplaced.append(would_sync and not self.model.require_backward_grad_sync)

        if output.requires_grad:
            self.waiting += len(output)
            self.most_waiting = max(self.most_waiting, self.waiting)
            output.register_hook(backward)


def _loss(output: Tensor, target: Tensor) -> Tensor:
    return F.mse_loss(output, 2 * target)  # No built-in, and the order of the arguments matters.


def _check(answer: Answer, draw: Draw, size: int, orders: list[list[int]], training: bool = True) -> None:
    """One call for each of `orders`, which numbers its micro-batches. Equal numbers are the same object."""
    inputs, outputs = draw.sizes(2, high=4)
    samples = draw.choice([5, 7])  # No product of the numbers of ranks and of micro-batches.
    model = network(draw, inputs, outputs, without=["unused", "batch_norm"]).train(training)
    models = replicas(model, size)

    def micro_batches(order: list[int]) -> list[tuple[Tensor, Tensor]]:
        pairs = [(draw.normal(samples, inputs), draw.normal(samples, outputs)) for _ in set(order)]
        return [pairs[number] for number in order]

    calls = [[micro_batches(order) for _ in models] for order in orders]

    def work(rank: int) -> list[tuple[object, Gradients, int, _Passes]]:
        ddp, seen = wrapped(models[rank]), []
        for batches in calls:
            ddp.zero_grad()
            passes, before = _Passes(ddp), values_sent()
            with (
                ddp.module.register_forward_hook(passes.forward),
                expect_unchanged(model=ddp, micro_batches=batches[rank]),
                expect_same_settings(ddp),
            ):
                result = answer(ddp, _loss, batches[rank])
            seen.append((result, held_gradients(ddp.module), values_sent() - before, passes))
        return seen

    for batches, seen in zip(calls, zip(*on_ranks(size, work), strict=True), strict=True):
        results, found, sent, passes = zip(*seen, strict=True)
        losses = [_loss(model(torch.cat([x for x, _ in own])), torch.cat([y for _, y in own])) for own in batches]
        right = gradients_of(torch.stack(losses).mean(), model)
        mistakes = {
            NEVER_SYNCS: [gradients_of(loss, model) for loss in losses],
            DIVIDED_BY_RANKS_AGAIN: [scaled(right, 1 / size)] * size,
        }
        expect_gradients(found, right, mistakes)
        most = max(one.most_waiting for one in passes)
        evidence = f"A micro-batch has {samples} samples, and the graphs of {most} were held at once."
        expect(most <= samples, evidence, GRAPHS_PILE_UP)
        times = max(sent) // sum(gradient.numel() for gradient in right.values())
        evidence = f"For {len(batches[0])} micro-batches, a rank sent its gradient {times} times."
        expect(times < 2, evidence, FORWARD_OUTSIDE if any(passes[0].blocks_misplaced) else SYNCS_TOO_OFTEN)
        expect_nothing_returned(results)


@accumulate_ddp.case("two ranks with three micro-batches each get the mean gradient, with one exchange")
def three_micro_batches(answer: Answer, draw: Draw) -> None:
    _check(answer, draw, 2, [[0, 1, 2]])


@accumulate_ddp.case("three ranks make two calls, with two micro-batches and then with one")
def two_calls(answer: Answer, draw: Draw) -> None:
    _check(answer, draw, 3, [[0, 1], [0]])


@accumulate_ddp.case("the model may be in evaluation mode, and a micro-batch may be in the list twice")
def repeated(answer: Answer, draw: Draw) -> None:
    _check(answer, draw, 2, [[0, 1, 0, 1, 2, 0]], training=False)
