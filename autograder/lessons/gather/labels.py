"""One entry from each row."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_follows_device,
    fail,
    matches,
    new_exercise,
)
from autograder.lessons.gather.mistakes import ALL_PAIRS, INDEX_ERRORS, ONLY_ALONE, ONLY_FLOAT32, ONLY_POSITIVE
from autograder.lessons.gather.picking import (
    Probes,
    Signatures,
    call,
    expect_backward,
    expect_picked,
    probing,
    right_alone,
    right_for_float32,
    right_if_positive,
)

ROW_ZERO = Mistake(
    "row-zero-only",
    "Every value comes from row 0.",
    "An index of shape (1, N) has only a row 0, so that is all it reads. It needs the shape (N, 1). "
    "`take_along_dim` with no `dim` gives the same wrong values, because it flattens the tensor.",
)
WRONG_DIM = Mistake(
    "wrong-dim",
    "The labels were used as row numbers.",
    "`dim` is the axis that the numbers in the index count along. A label chooses a column, and that is axis 1.",
)
NOT_VALIDATED = Mistake(
    "label-not-checked",
    "A label that is out of range does not raise `ValueError`.",
    "Test both ends of the range yourself, before you index. Some ways of indexing read another column with "
    "no error, and on CUDA you must restart the kernel after a bad index.",
)
VALID_REFUSED = Mistake(
    "valid-label-refused",
    "A label that is in range raises `ValueError`.",
    "Both 0 and C - 1 are valid labels. C is the number of columns of `scores`, not the number of rows.",
)
CHECKED_LATE = Mistake(
    "label-checked-late",
    "You raise `ValueError` only after PyTorch has refused the label.",
    "On a CUDA GPU that is too late: after a bad index you must restart the kernel. Test the range first.",
)
USED_FIRST = Mistake(
    "label-used-before-test",
    "You use the labels as positions before you test them.",
    "Whether a bad position gives an error depends on the operation, the device and the version. Test first.",
)
OTHER_SCORES_SPOIL = Mistake(
    "other-scores-spoil",
    "A score of `-inf` in another column spoils the result.",
    "That happens if you multiply by a one-hot mask, because 0 times `-inf` is NaN. Read only the entry that you need.",
)
OTHER_ERROR = NOT_VALIDATED.because("The caller catches `ValueError`. Use `if` and `raise`; `assert` cannot raise it.")

_FAR_BELOW = -100

pick_labels = new_exercise(
    "pick_labels",
    errors=INDEX_ERRORS,
    hints=[
        "This is the diagonal again, except that `labels` says which column each row needs.",
        "The index must have one row for each row of `scores`, and one column.",
        "For the range test, look at the smallest label and the largest. Which is the last column that exists?",
    ],
)


def _picked(scores: Tensor, labels: Tensor) -> Tensor:
    return torch.stack([scores[row, label] for row, label in enumerate(labels.tolist())])


def _labels(draw: Draw, rows: int, classes: int) -> Tensor:
    """They include the first class and the last, which a range test can refuse by mistake."""
    labels = draw.labels(rows, below=classes)
    labels[-1], labels[0] = 0, classes - 1
    return labels


def _expect_picks(answer: Answer, scores: Tensor, labels: Tensor, mistakes: Signatures | None = None) -> None:
    given = f"`scores` has shape {tuple(scores.shape)} and `labels` is {labels.tolist()}."
    try:
        result = call(answer, scores=scores, labels=labels)
    except ValueError:
        # Other faults raise ValueError too. The range test is to blame only if other labels get through.
        with suppress(Exception):
            answer(scores, torch.full_like(labels, min(1, scores.shape[1] - 1)))
            fail(given, VALID_REFUSED)
        raise
    right = _picked(scores, labels)
    both = (lambda x: answer(x, labels)), (lambda x: _picked(x, labels))
    probes: Probes = {
        ONLY_FLOAT32: lambda: right_for_float32(*both, scores),
        ONLY_ALONE: lambda: right_alone(answer, right, scores, labels),
        ONLY_POSITIVE: lambda: right_if_positive(*both, scores),
    }
    with probing(probes):
        expect_picked(result, right, mistakes, given=given, tolerance=0)


class _WatchLabels(TorchFunctionMode):
    """Notes whether PyTorch refused a call, and whether it was given `_FAR_BELOW` as a position."""

    refused = used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("gather", "take_along_dim", "__getitem__"):
            source, *rest = [one for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor)]
            self.used |= source.is_floating_point() and any(_FAR_BELOW in one.flatten().tolist() for one in rest)
        try:
            return func(*args, **(kwargs or {}))
        except (RuntimeError, IndexError):
            self.refused = True
            raise


def _expect_refusal(answer: Answer, scores: Tensor, labels: Tensor, valid: Tensor) -> None:
    given, watch = f"There are {scores.shape[1]} classes, and `labels` is {labels.tolist()}.", _WatchLabels()
    try:
        with watch:
            answer(scores, labels)
    except ValueError:
        expect(not watch.refused, f"{given} The bad label reached PyTorch, and you caught the error.", CHECKED_LATE)
        expect(not watch.used, f"{given} Your code read `scores` with them before it raised the error.", USED_FIRST)
    except Exception as error:
        answer(scores, valid)  # If this raises too, the labels are not the cause.
        raised = f"raised {type(error).__name__}: {error}".removesuffix(": ")
        if watch.refused:
            fail(f"{given} The bad label reached PyTorch, which {raised}", NOT_VALIDATED)
        fail(f"{given} Your code {raised}", OTHER_ERROR)
    else:
        fail(f"{given} Your code raised no error.", NOT_VALIDATED)


@pick_labels.case("each row gives the entry at its own label")
def own_label(answer: Answer, draw: Draw) -> None:
    # Square, so that a wrong `dim` gives values to recognise and not an error.
    size = draw.integer(4, 6)
    scores, labels = draw.distinct(size, size), _labels(draw, size, size)
    labels[1] = 2  # Tells the two forms of a wrong `dim` from the right result and from row 0.
    mistakes: Signatures = {
        ALL_PAIRS: lambda: [scores[:, labels]],
        ROW_ZERO: lambda: [scores[0, labels]],
        WRONG_DIM: lambda: [scores[labels, 0], _picked(scores.T, labels), scores[labels]],
    }
    _expect_picks(answer, scores, labels, mistakes)


@pick_labels.case("there may be more rows than classes, or fewer, or just one")
def any_shape(answer: Answer, draw: Draw) -> None:
    few, many = sorted(draw.sizes(2))
    # 300 classes are more than one byte can count.
    for rows, classes in [(many, few), (few, many), (1, many), (many, 1), (few, 300)]:
        scores, labels = draw.distinct(rows, classes), _labels(draw, rows, classes)
        _expect_picks(answer, scores, labels)
    # The labels do not show how many classes there are.
    _expect_picks(answer, draw.distinct(few, many + 1), _labels(draw, few, many))


@pick_labels.case("a score may be 0 or negative, and its dtype is kept")
def any_score(answer: Answer, draw: Draw) -> None:
    rows, classes = draw.batch(), draw.size()
    scores, labels = -draw.distinct(rows, classes), _labels(draw, rows, classes)
    scores[0, labels[0]] = 0
    _expect_picks(answer, scores, labels)
    # Thirds do not survive a detour through float32.
    thirds = draw.distinct(rows, classes, dtype=torch.float64) + 1 / 3
    _expect_picks(answer, thirds, labels.to(thirds.device))


@pick_labels.case("a score of -inf in another column changes nothing")
def masked_scores(answer: Answer, draw: Draw) -> None:
    rows, classes = draw.sizes(2, low=3)
    scores, labels = draw.distinct(rows, classes), _labels(draw, rows, classes)
    with probing({OTHER_SCORES_SPOIL: lambda: matches(answer(scores, labels), _picked(scores, labels))}):
        masked = draw.with_minus_infinity(scores, keep=labels)
        given = "Each row has one score of -inf, which is not at its label."
        expect_close(call(answer, scores=masked, labels=labels), _picked(scores, labels), given=given)


@pick_labels.case("a label that is out of range raises ValueError")
def refuses_bad_labels(answer: Answer, draw: Draw) -> None:
    few, many = sorted(draw.sizes(2, low=3))
    for rows, classes, places, bad in [
        (many, few, [1], few),
        (many, few, [1], -1),
        (many, few, [0], few + 7),
        (many, few, [-1], _FAR_BELOW),
        (few, many, [0, -1], many),
        (1, few, [0], -few),
    ]:
        # Always on the CPU: an answer that lets the label through must not break a GPU.
        scores, valid = draw.distinct(rows, classes).cpu(), _labels(draw, rows, classes).cpu()
        labels = valid.clone()
        labels[places] = bad
        _expect_refusal(answer, scores, labels, valid)


@pick_labels.case("the gradient flows back to the picked entries")
def picks_gradient(answer: Answer, draw: Draw) -> None:
    rows, classes = draw.sizes(2, high=4)
    labels = _labels(draw, rows, classes)
    scores = draw.normal(rows, classes)
    expect_backward(lambda x: answer(x, labels.clone()), lambda x: _picked(x, labels), scores, "`scores`")


@pick_labels.case("it works on the device of its inputs")
def picks_on_any_device(answer: Answer, draw: Draw) -> None:
    scores, labels = draw.distinct(3, 4), _labels(draw, 3, 4)
    expect_follows_device(lambda device: answer(scores.to(device), labels.to(device)))
