"""Cross-entropy in chunks. The oracle is the formula on all the tokens at once."""

from contextlib import nullcontext
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_same_parameters,
    expect_type,
    expect_unchanged,
    new_exercise,
)
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import GRAPH_CUT
from autograder.lessons.gpt import PAD
from autograder.lessons.memory.common import (
    FUNCTION_ERRORS,
    INPUT_FLAG_CHANGED,
    LEFT_OUT_OF_GRAPH,
    lacks_one,
    only_here,
    take_gradients,
)
from autograder.lessons.memory.meter import Meter
from autograder.lessons.memory.sweeps import SWEEP, Swept, flip, saying
from autograder.lessons.mistakes import GRADIENTS_LEFT, PRECISION_LOST, RESULT_IS_PYTHON_VALUE

ALL_LOGITS_MADE = Mistake(
    "all-logits-made",
    "The logits of all the tokens are in one tensor.",
    "That tensor is the spike. Split the features, and call `head` on one chunk at a time.",
)
CHUNK_TOO_LARGE = Mistake(
    "chunk-too-large",
    "A chunk has the logits of more than `size` tokens.",
    "`size` counts tokens. Merge the batch axis and the length axis first, and use `split(size)`. `chunk` takes a "
    "number of pieces, and if you round that number down, the pieces are too large.",
)
LOGITS_KEPT = Mistake(
    "chunk-logits-kept",
    "The logits are computed in chunks, but the chunks stay in memory together.",
    "The loss of each chunk saves a tensor as large as its logits. Put both `head` and the loss of one chunk inside "
    "one checkpoint, so that only its features are kept.",
)
EMPTY_CHUNK = Mistake(
    "empty-chunk-gives-nan",
    "A chunk that is all padding makes the loss NaN.",
    "Its mean is 0 / 0, and NaN times 0 is still NaN. Take the sum of each chunk, and divide once at the end.",
)
BACKWARD_INSIDE = GRADIENTS_LEFT.because("Return a loss that has a graph, and leave `backward()` to the caller.")

chunked_loss = new_exercise(
    "chunked_loss",
    kind=Swept,
    errors={
        **FUNCTION_ERRORS,
        Mistake(
            "head-has-no-bias",
            "Your code needs a bias, and this `head` has none.",
            "`head.bias` is then `None`. `head(...)` and `F.linear` allow for that.",
        ): r"unsupported operand type.s. for \+=?: 'Tensor' and 'NoneType'",
    },
    hints=[
        "Merge the batch axis and the length axis of both tensors, so that there is one row for each token. `split` "
        "then gives chunks of `size` rows.",
        "Write a helper that takes a chunk's features and targets, calls `head`, and returns the sum of the losses.",
        "Call the helper through `checkpoint`. Add up the results, and divide by the number of targets that are not "
        "`PAD`.",
    ],
)


def _problem(
    draw: Draw, batch: int, length: int, words: int = 9, *, bias: bool = True, width: int = 3
) -> tuple[nn.Linear, Tensor, Tensor]:
    features = draw.normal(batch, length, width).requires_grad_()
    return draw.module(nn.Linear(width, words, bias=bias)), features, 1 + draw.integers(batch, length, below=words - 1)


def _expect_loss(answer: Answer, head: nn.Linear, features: Tensor, targets: Tensor, size: int) -> None:
    real, needs_gradient = targets != PAD, features.requires_grad
    take_gradients(head, features=features)
    expected = -F.log_softmax(head(features), dim=-1).gather(-1, targets[..., None])[real].mean()
    (2.5 * expected).backward()
    right = take_gradients(head, features=features)

    with expect_unchanged(features=features, targets=targets), expect_same_parameters(head):
        loss = answer(head, features, targets, size)
    early = [name for name, gradient in take_gradients(head, features=features).items() if gradient is not None]
    expect(not early, f"Before `backward()` was called, these had a `.grad`: {', '.join(early)}.", BACKWARD_INSIDE)
    expect(not isinstance(loss, float), "The result is a Python float; it should be a tensor.", RESULT_IS_PYTHON_VALUE)
    expect(features.requires_grad == needs_gradient, "`features.requires_grad` has changed.", INPUT_FLAG_CHANGED)
    given = f"There were {targets.numel()} tokens, {int((~real).sum())} of them padding, and `size` was {size}."
    expect_close(loss, expected.detach(), "the loss", given=given)
    if expected.dtype == torch.float64 and expected < 100:  # In a huge loss, another mistake can look like rounding.
        with otherwise(PRECISION_LOST):
            expect_close(loss, expected.detach(), "the loss", given=given, tolerance=1e-12)

    def with_a_gradient() -> None:
        _expect_loss(answer, head, features.detach().requires_grad_(), targets, size)

    with nullcontext() if needs_gradient else only_here(LEFT_OUT_OF_GRAPH, with_a_gradient):
        expect(loss.requires_grad, "The loss does not require a gradient.", GRAPH_CUT if needs_gradient else None)
    (2.5 * loss).backward()
    gradients = take_gradients(head, features=features)
    is_left_out = not needs_gradient and lacks_one(gradients, right)
    with only_here(LEFT_OUT_OF_GRAPH, with_a_gradient) if is_left_out else nullcontext():
        expect_close(gradients, right, "the gradients", given="The check calls `(2.5 * loss).backward()`.")


@chunked_loss.case("the loss and its gradients are those of the formula")
def equal_chunks(answer: Answer, draw: Draw) -> None:
    length = draw.size(4, 6)
    _expect_loss(answer, *_problem(draw, 2, length), length)


@chunked_loss.case("`size` need not divide the number of tokens, and may be larger")
def unequal_chunks(answer: Answer, draw: Draw) -> None:
    problem = _problem(draw, 2, draw.choice([5, 8]), bias=False)
    for size in (3, 20):
        _expect_loss(answer, *problem, size)


@chunked_loss.case("padding does not count")
def some_padding(answer: Answer, draw: Draw) -> None:
    head, features, targets = _problem(draw, 2, 6)
    targets[0, 0] = targets[1, 3:] = PAD
    _expect_loss(answer, head, features, targets, 4)


@chunked_loss.case("a chunk may be all padding")
def only_padding(answer: Answer, draw: Draw) -> None:
    head, features, targets = _problem(draw, 2, 4)
    targets[0, 1:] = PAD
    with_one_token = partial(_expect_loss, answer, head, features, targets.clone(), 4)
    targets[0] = PAD
    is_nan = expect_type(answer(head, features, targets, 4), Tensor).isnan().any()
    with only_here(EMPTY_CHUNK, with_one_token) if is_nan else nullcontext():
        _expect_loss(answer, head, features, targets, 4)


@chunked_loss.case("the logits may be float64, and far from 0")
def large_logits(answer: Answer, draw: Draw) -> None:
    head, features, targets = _problem(draw, 2, 3)
    device = draw.device_for(torch.float64)
    head, features = head.to(device).double(), features.detach().to(device).double()
    for factor in (1, 5000):
        _expect_loss(answer, head, (factor * features).requires_grad_(), targets.to(device), 6)


@chunked_loss.case("the features or the head may need no gradient")
def frozen_parts(answer: Answer, draw: Draw) -> None:
    head, features, targets = _problem(draw, 1, draw.choice([4, 6]))
    _expect_loss(answer, head, features.detach(), targets, 2)
    _expect_loss(answer, head.requires_grad_(False), features, targets, 2)


def _expect_small_chunks(
    answer: Answer, draw: Draw, needs_gradient: bool, trains: bool, shape: tuple[int, int] = (6, 6), size: int = 5
) -> None:
    # A chunk's logits are as large as the features and the head, so the largest tensor shows a chunk's size.
    # By default, `size` is less than the batch and the length, and leaves one token over.
    words = 200
    head, features, targets = _problem(draw, *shape, words, bias=needs_gradient, width=min(3, size))
    head.requires_grad_(trains)
    if not needs_gradient:
        targets[1:, -2:] = PAD
    with Meter(only_floats=True) as meter:
        loss = expect_type(answer(head, features.requires_grad_(needs_gradient), targets, size), Tensor)
        kept = meter.kept()
        expect(loss.requires_grad and loss.numel() == 1, "The result is not one number that requires a gradient.")
        loss.backward()
    tokens, whole = max((one.values for one in meter.allocations), default=0) // words, 4 * targets.numel() * words
    evidence = (
        f"`size` was {size}, and one tensor was as large as the logits of {tokens} of the {targets.numel()} tokens."
    )
    expect(tokens <= size, evidence, ALL_LOGITS_MADE if tokens >= targets.numel() else CHUNK_TOO_LARGE)
    if targets.numel() < 7 * size:
        return
    given = f"All the logits have {whole:,} bytes, and those of one chunk have {4 * size * words:,}."
    expect(kept < whole / 4, f"{given} You keep {kept:,} bytes for the backward pass.", LOGITS_KEPT)
    # A loss and its gradient need several tensors of a chunk's size. There is room for eleven.
    is_low = meter.peak < whole or targets.numel() < 13 * size
    expect(is_low, f"{given} At one time, {meter.peak:,} bytes were alive.", LOGITS_KEPT)


@chunked_loss.case("the logits of only `size` tokens are in memory at a time")
def one_chunk_at_a_time(answer: Answer, draw: Draw) -> None:
    _expect_small_chunks(answer, draw, needs_gradient=True, trains=False)
    _expect_small_chunks(answer, draw, needs_gradient=False, trains=True)


@chunked_loss.case(SWEEP)
def any_padding(answer: Answer, draw: Draw) -> None:
    for size in range(1, 5):
        padded = [flag for chunk in draw.shuffled([*product([False, True], repeat=size)]) for flag in chunk]
        head, features, targets = _problem(draw, 2, len(padded) // 2)
        targets[targets.new_tensor(padded).bool().view(2, -1)] = PAD
        with saying("Padding was at any places, also between real tokens."):
            _expect_loss(answer, head, features, targets, size)
    for needs in [*product([True, False], repeat=3)][:-1]:
        batch, length, dtype = draw.integer(1, 3), draw.integer(1, 3), draw.choice([torch.float32, torch.float64])
        head, features, targets = _problem(draw, batch, length)
        for place in draw.shuffled([*product(range(batch), range(length))])[1:]:
            targets[place] = PAD if flip(draw) else targets[place]
        features = features.detach().to(draw.device_for(dtype)).to(dtype)
        for tensor, flag in zip([features, *head.to(features).parameters()], needs, strict=True):
            tensor.requires_grad_(flag)
        with saying(f"`targets` was {targets.tolist()}. The features, weight and bias need a gradient: {needs}."):
            _expect_loss(answer, head, features, targets.to(features.device), draw.integer(1, batch * length + 1))
    _expect_loss(answer, *_problem(draw, 3, 233, 300), 301)
    for shape, size in [((1, 2), 1), ((1, 4), 3), ((5, 8), 3)]:
        _expect_small_chunks(answer, draw, True, True, shape, size)
