"""One entry from each row."""

from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    expect,
    expect_follows_device,
    expect_gradient,
    expect_raises,
    fail,
)
from autograder.lessons.gather.mistakes import ALL_PAIRS, INDEX_ERRORS
from autograder.lessons.gather.picking import Signatures, call, expect_picked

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

pick_labels = Exercise(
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
    labels = draw.integers(rows, below=classes)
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
    expect_picked(result, _picked(scores, labels), mistakes, given=given, tolerance=0)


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
    for rows, classes in [(many, few), (few, many), (1, many), (many, 1)]:
        _expect_picks(answer, draw.distinct(rows, classes) - 20, _labels(draw, rows, classes))


@pick_labels.case("a label that is out of range raises ValueError")
def refuses_bad_labels(answer: Answer, draw: Draw) -> None:
    classes, rows = sorted(draw.sizes(2, low=3))
    # Always on the CPU: an answer that lets the label through must not break a GPU.
    scores = draw.distinct(rows, classes).cpu()
    for bad in [classes, -1, classes + 7, -100]:
        labels = _labels(draw, rows, classes).cpu()
        labels[draw.integer(1, rows - 2)] = bad
        what = f"with {classes} classes, `labels` = {labels.tolist()}"
        try:
            refusal = expect_raises(ValueError, partial(answer, scores, labels), what, NOT_VALIDATED)
        except AssertionError:
            fail(f"The label {bad} raised AssertionError. `assert` cannot raise ValueError; use `if` and `raise`.")
        except (RuntimeError, IndexError) as error:
            if f"index {bad} is out of bounds" not in str(error):
                raise
            fail(f"The label {bad} reached PyTorch, which raised {type(error).__name__}: {error}", NOT_VALIDATED)
        late = f"index {bad} is out of bounds" in str(refusal.__context__)
        expect(not late, f"The label {bad} reached PyTorch, and your code caught the error.", CHECKED_LATE)


@pick_labels.case("the gradient flows back to the picked entries")
def picks_gradient(answer: Answer, draw: Draw) -> None:
    rows, classes = draw.sizes(2, high=4)
    labels = _labels(draw, rows, classes)
    scores = draw.normal(rows, classes)
    expect_gradient(lambda x: answer(x, labels.clone()), lambda x: _picked(x, labels), scores, "`scores`")


@pick_labels.case("it works on the device of its inputs")
def picks_on_any_device(answer: Answer, draw: Draw) -> None:
    scores, labels = draw.distinct(3, 4), _labels(draw, 3, 4)
    expect_follows_device(lambda device: answer(scores.to(device), labels.to(device)))
