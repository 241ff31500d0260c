"""The log-probability of padded sequences."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from autograder.checking import Answer, Draw, Mistake, expect_follows_device, matches, new_exercise
from autograder.lessons import mistakes as shared
from autograder.lessons.gather.mistakes import (
    ONLY_ALONE,
    ONLY_UNPADDED,
    PADDING_COUNTED,
    WRONG_SIGN,
    errors_with_padding,
)
from autograder.lessons.gather.picking import (
    Probes,
    Signatures,
    call,
    expect_backward,
    expect_picked,
    probing,
    right_alone,
)

PADDING = -100

NORMALISED_LATE = Mistake(
    "normalised-after-gather",
    "Your result is what comes out if you normalise after picking.",
    "`log_softmax` compares a logit with those of all the other tokens. After `gather` they are gone, and "
    "a logit that stands alone has the log-probability 0. Normalise first.",
)
NOT_NORMALISED = Mistake(
    "not-normalised",
    "You added up logits, not log-probabilities.",
    "Logits are raw scores. `log_softmax` over the token axis turns them into log-probabilities.",
)
SOFTMAX_AXIS = Mistake(
    "softmax-wrong-axis",
    "You normalised over the wrong axis.",
    "At each position, the probabilities of the V tokens must add up to 1. That is the last axis.",
)
NO_LOG = shared.NO_LOGARITHM.because(
    "The probability of a sequence is a product. It becomes a sum only after you take logarithms."
)
MEAN_NOT_SUM = Mistake(
    "mean-not-sum",
    "You took the mean over the positions, not the sum.",
    "The log-probability of a sequence is the sum of those of its tokens.",
)
SUMMED_BATCH = Mistake(
    "summed-over-batch",
    "You added different sequences together.",
    "Each sequence needs its own total. Add up along the axis of the positions only.",
)
TOKEN_ZERO_DROPPED = Mistake(
    "token-zero-dropped",
    "Real tokens with the label 0 are missing from the sum.",
    "0 is a valid token. Make the mask from the original labels, by comparing them with -100.",
)
NOT_FINITE = Mistake(
    "not-finite",
    "Large logits make your result infinite or NaN.",
    "`exp` overflows on a large logit, and a tiny probability rounds to 0, whose logarithm is `-inf`. "
    "`log_softmax` and `logsumexp` avoid both.",
)
ONLY_SMALL = Mistake(
    "right-only-for-small-logits",
    "Your code is right for small logits, but not for large ones.",
    "Probably an epsilon or a `clamp` sets a lowest probability. The true one can be far smaller. `log_softmax` "
    "needs neither.",
)
PADDING_AT_END = Mistake(
    "padding-assumed-at-end",
    "Your code is right only if the padding is at the end of each sequence.",
    "A length, or the first -100, does not say which positions are real. Compare every label with -100.",
)
NOTHING_REAL = Mistake(
    "all-padding-not-zero",
    "A sequence that is all padding does not give 0.",
    "The sum of no values is 0, but their mean is NaN, and it stays NaN when you multiply it by 0.",
)
CLASS_AXIS = Mistake(
    "class-axis-not-second",
    "The loss function got scores and labels whose shapes do not fit.",
    "`cross_entropy` and `nll_loss` take the classes from axis 1: (N, V) with labels (N,), or (B, V, T) with (B, T).",
)

sequence_log_probs = new_exercise(
    "sequence_log_probs",
    errors=errors_with_padding(PADDING) | {CLASS_AXIS: r"Expected target size|Expected input batch_size"},
    hints=[
        "There are four steps: normalise, pick one value for each position, leave out the padding, add up.",
        "Make a mask of the real positions first. Then make a copy of the labels with any valid token in "
        "place of -100.",
        "The index has the shape (B, T, 1). After picking, `masked_fill` or `torch.where` can put 0 at the padding.",
    ],
)


def _at(table: Tensor, labels: Tensor) -> Tensor:
    """The entry of `table` for each label, and 0 at the padding."""
    labels = labels.to(table.device)
    return (table * one_hot(labels.clamp(min=0), table.shape[-1])).sum(-1) * (labels != PADDING)


def _total(logits: Tensor, labels: Tensor) -> Tensor:
    return _at(logits - logits.logsumexp(-1, keepdim=True), labels).sum(1)


def _signatures(logits: Tensor, labels: Tensor) -> Signatures:
    real, tokens = labels != PADDING, logits.shape[-1]
    right = _total(logits, labels)
    # With no padding, a mask that is the wrong way round gives zeros too.
    zeros = [] if real.all() else [0 * right]
    return {
        NORMALISED_LATE: lambda: [*zeros, (_at(logits, labels.clamp(min=0)).log_softmax(1) * real).sum(1)],
        NOT_NORMALISED: lambda: [_at(logits, labels).sum(1)],
        SOFTMAX_AXIS: lambda: [_at(logits.log_softmax(axis), labels).sum(1) for axis in (0, 1)],
        NO_LOG: lambda: [_at(logits.softmax(-1), labels).sum(1)],
        WRONG_SIGN: lambda: [-right],
        MEAN_NOT_SUM: lambda: [right / real.sum(1), right / labels.shape[1]],
        SUMMED_BATCH: lambda: [right.sum(), _at(logits.log_softmax(-1), labels).sum(0)],
        TOKEN_ZERO_DROPPED: lambda: [_total(logits, labels.masked_fill(labels == 0, PADDING))],
        PADDING_COUNTED: lambda: [_total(logits, labels.masked_fill(~real, token)) for token in range(tokens)],
    }


def _batch(draw: Draw, padded: bool = True) -> tuple[Tensor, Tensor]:
    """Row 0 is padded at the end, row 1 at the start and row 2 in the middle. Each holds a real token 0."""
    length, tokens = draw.sizes(2, low=4)
    labels = 1 + draw.integers(3, length, below=tokens - 1)
    labels[:, 1], labels[0, 0], labels[2, -1] = 0, tokens - 1, 1
    if padded:
        labels[0, -2:], labels[1, 0], labels[2, 2] = PADDING, PADDING, PADDING
    return draw.uniform(3, length, tokens, low=-1.5, high=1.5), labels


def _is_right(answer: Answer, logits: Tensor, labels: Tensor) -> bool:
    return matches(answer(logits, labels), _total(logits, labels))


def _padding_last(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    order = (labels == PADDING).int().argsort(dim=1, stable=True)
    return logits.take_along_dim(order[..., None], 1), labels.take_along_dim(order, 1)


def _expect_totals(answer: Answer, logits: Tensor, labels: Tensor, diagnose: bool = True) -> None:
    result, right = call(answer, logits=logits, labels=labels), _total(logits, labels)
    has_real = (labels != PADDING).any(1)
    probes: Probes = {
        NOTHING_REAL: lambda: not has_real.all() and has_real.any() and matches(result[has_real], right[has_real]),
        PADDING_AT_END: lambda: _is_right(answer, *_padding_last(logits, labels)),
        ONLY_ALONE: lambda: right_alone(answer, right, logits, labels),
        ONLY_UNPADDED: lambda: _is_right(answer, logits, labels.clamp(min=0)),
    }
    mistakes = _signatures(logits, labels) if diagnose else None
    with probing(probes):
        expect_picked(result, right, mistakes, given=f"`labels` is {labels.tolist()}.")


@sequence_log_probs.case("it adds up the log-probabilities of each sequence's labels")
def no_padding(answer: Answer, draw: Draw) -> None:
    _expect_totals(answer, *_batch(draw, padded=False))


@sequence_log_probs.case("padding adds nothing, wherever it is")
def padding_adds_nothing(answer: Answer, draw: Draw) -> None:
    _expect_totals(answer, *_batch(draw))


@sequence_log_probs.case("a sequence that is all padding gives 0")
def only_padding(answer: Answer, draw: Draw) -> None:
    logits, labels = _batch(draw)
    labels[draw.integer(0, 2)] = PADDING
    _expect_totals(answer, logits, labels, diagnose=False)
    _expect_totals(answer, logits, torch.full_like(labels, PADDING), diagnose=False)


@sequence_log_probs.case("there may be just one sequence or one position, and few tokens or many")
def sizes_of_one(answer: Answer, draw: Draw) -> None:
    logits, labels = _batch(draw)
    for rows, length in [(None, None), (1, None), (None, 1)]:
        _expect_totals(answer, logits[:rows, :length].clone(), labels[:rows, :length].clone(), diagnose=False)
    _expect_totals(answer, logits[..., :2], labels.clamp(max=1), diagnose=False)
    # With many tokens, 100 is a real one, and -100 is a position that plain indexing accepts.
    labels[:, 1], labels[1, 2] = 100, 280
    _expect_totals(answer, draw.normal(*labels.shape, 300), labels, diagnose=False)


@sequence_log_probs.case("logits in the hundreds give the right result")
def large_logits(answer: Answer, draw: Draw) -> None:
    small, labels = _batch(draw)
    logits = small.clone()
    # `exp(800)` overflows even in float64.
    logits[:, 1, 0] -= 800  # The label here is 0, so each total is far from 0 and rounding does not matter.
    logits[:, 1, 1] += 800
    logits[:, -1] -= 800
    result = call(answer, logits=logits, labels=labels)
    probes: Probes = {
        NOT_FINITE: lambda: not result.isfinite().all() and answer(small, labels).isfinite().all(),
        ONLY_SMALL: lambda: _is_right(answer, small, labels),
    }
    with probing(probes):
        expect_picked(result, _total(logits, labels), given="Some logits are near -800 and 800.")


@sequence_log_probs.case("the gradient flows back to the logits")
def log_probs_gradient(answer: Answer, draw: Draw) -> None:
    labels = draw.integers(2, 3, below=4)
    labels[0, 2] = labels[1, 0] = PADDING
    logits = draw.normal(2, 3, 4)
    expect_backward(lambda x: answer(x, labels.clone()), lambda x: _total(x, labels), logits, "`logits`")


@sequence_log_probs.case("it works on the device of its inputs")
def log_probs_on_any_device(answer: Answer, draw: Draw) -> None:
    logits, labels = _batch(draw)
    expect_follows_device(lambda device: answer(logits.to(device), labels.to(device)))
