"""Cuts two tensors down to grids that are small enough to read."""

from torch import Tensor

from autograder.checking.verdict import Grid, Picture


def _size(*tensors: Tensor) -> int:
    """How many rows and columns to show. Fractions are wide, and the card must fit a laptop's screen."""
    values = [tensor.double().nan_to_num(0, 0, 0) for tensor in tensors]
    return 6 if all(bool(((value == value.round()) & (value.abs() < 1000)).all()) for value in values) else 4


def side_by_side(yours: Tensor, expected: Tensor, what: str, wrong: Tensor | None = None) -> Picture | None:
    """With `wrong`, the window holds the first wrong value. Without it the shapes differ."""
    if max(yours.numel(), expected.numel()) <= 1 or min(yours.numel(), expected.numel()) == 0:
        return None
    size = _size(yours, expected)
    if wrong is None:
        if max(yours.dim(), expected.dim()) > 2:
            return None
        grids = [_grid(f"{n} {tuple(t.shape)}", t, size) for n, t in (("Yours", yours), ("Expected", expected))]
        return Picture(what + _cut_note(size, yours, expected), grids, [])

    *layer, row, column = ([0] * (2 - wrong.dim())) + wrong.nonzero()[0].tolist()
    yours, expected, wrong = yours[tuple(layer)], expected[tuple(layer)], wrong[tuple(layer)]
    top, left = row - row % size, column - column % size
    tensors = {
        "Yours": yours,
        "Expected": expected,
        "Difference": (yours.double() - expected.double()) * wrong,
    }
    places = [(r, c) for r, c in _window(wrong, size, top, left).nonzero().tolist()]
    caption = what + (f", slice {layer}" if layer else "") + _cut_note(size, yours)
    return Picture(caption, [_grid(label, t, size, top, left) for label, t in tensors.items()], places)


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(1, -1)


def _window(tensor: Tensor, size: int, top: int, left: int) -> Tensor:
    return _as_matrix(tensor)[top : top + size, left : left + size]


def _grid(label: str, tensor: Tensor, size: int, top: int = 0, left: int = 0) -> Grid:
    return Grid(label, _window(tensor, size, top, left).double().tolist(), top, left)


def _cut_note(size: int, *tensors: Tensor) -> str:
    return " (only a part is shown)" if any(_window(t, size, 0, 0).numel() < t.numel() for t in tensors) else ""
