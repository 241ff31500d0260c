"""backward_by_token: every real token counts the same, wherever it is."""

import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, expect_close, expect_unchanged, new_exercise
from autograder.checking.expectations import otherwise
from autograder.lessons.awkward import SteadyDropout
from autograder.lessons.mistakes import RESULTS_ROUNDED, SUM_NOT_MEAN
from autograder.lessons.oracles import gradients_of
from autograder.lessons.scale.mistakes import COLLECTIVE_ERRORS, ONLY_RANK_ZERO
from autograder.lessons.scale.replicas import (
    expect_gradients,
    expect_python_number,
    expect_same_settings,
    held_gradients,
    replicas,
    rounded,
)
from autograder.lessons.scale.simulation import OnTheCpu, on_ranks, wrapped

backward_by_token = new_exercise(
    "backward_by_token",
    [
        "Each token's loss must be divided by the number of real tokens on all the ranks. You can know that number "
        "before any forward pass.",
        '`F.cross_entropy(..., reduction="sum")` adds up the losses of the real tokens. It gives 0 if there are none.',
        "DDP divides the gradients by the number of ranks, so multiply by it before `backward()`. The loss that you "
        "return needs an `all_reduce` of its own, and not that factor.",
    ],
    COLLECTIVE_ERRORS,
    kind=OnTheCpu,
)
_VOCABULARY = 7
LOSS_IS_SUM = SUM_NOT_MEAN.because("The gradient is right. Divide the loss that you return by the same count.")


class _Context(nn.Module):
    """Each place sees those before it, so an input counts even where its target is ignored."""

    def forward(self, x: Tensor) -> Tensor:
        return x.cumsum(-2).tanh()


def _micro_batch(draw: Draw, lengths: list[int]) -> tuple[Tensor, Tensor]:
    """In an awkward case the places that count are anywhere in a row, as when a prompt is left out of the loss."""
    shape = len(lengths), max(lengths) + draw.integer(1, 2)
    inputs = draw.integers(*shape, below=_VOCABULARY)
    targets = draw.integers(*shape, below=_VOCABULARY)
    for row, length in enumerate(lengths):
        places = draw.shuffled(range(shape[1])) if draw.awkward else list(range(shape[1]))
        targets[row, places[length:]] = -100
        targets[row, places[: min(length, row)]] = 0  # A real token, and not padding.
    return inputs, targets


def _check(answer: Answer, draw: Draw, lengths: list[list[list[int]]], training: bool = True) -> None:
    """`lengths` has the number of real tokens for each rank, micro-batch and row."""
    table, head = nn.Embedding(_VOCABULARY, 3), nn.Linear(3, _VOCABULARY)
    model = nn.Sequential(table, _Context(), head)
    if draw.awkward:
        head.weight = table.weight
        head.bias.data[0] = -120  # Its probability rounds to 0, and its loss is finite.
        model.insert(1, SteadyDropout(0.25))
    models = replicas(model.train(training), len(lengths))
    batches = [[_micro_batch(draw, rows) for rows in own] for own in lengths]

    def work(rank: int) -> object:
        ddp = wrapped(models[rank])
        with expect_unchanged(model=ddp, micro_batches=batches[rank]), expect_same_settings(ddp):
            return answer(ddp, batches[rank])

    results = on_ranks(len(models), work)
    logits = torch.cat([model(inputs)[targets >= 0] for own in batches for inputs, targets in own])
    labels = torch.cat([targets[targets >= 0] for own in batches for _, targets in own])
    loss = -logits.log_softmax(-1)[range(len(labels)), labels].mean()
    expect_gradients([held_gradients(one) for one in models], gradients_of(loss, model))
    for rank, result in enumerate(results):
        with otherwise(ONLY_RANK_ZERO if rank else None):
            expect_python_number(result, rank)
            mistakes = {RESULTS_ROUNDED: rounded(loss.item(), result), LOSS_IS_SUM: loss.item() * len(labels)}
            expect_close(result, loss.item(), f"the result of rank {rank}", mistakes=mistakes, tolerance=1e-5)


@backward_by_token.case("every real token on two ranks has the same weight")
def two_ranks(answer: Answer, draw: Draw) -> None:
    _check(answer, draw, [[[4, 3], [1, 1]], [[2, 1, 1], [1]]])


@backward_by_token.case("it works on three ranks, with ignored places anywhere, and a token whose softmax rounds to 0")
def three_ranks(answer: Answer, draw: Draw) -> None:
    _check(answer, draw, [[[1, 2]], [[4, 2, 1]], [[1]]])


@backward_by_token.case("a micro-batch, or a whole rank, may have no real token")
def no_tokens(answer: Answer, draw: Draw) -> None:
    _check(answer, draw, [[[0, 0], [0]], [[2, 3], [0, 0]]], training=False)
