"""The figures of 04_gather. They run the `gather` that they draw."""

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch, Rectangle
from torch import Tensor

Cell = tuple[int, int]

# One colour for each index cell. The arrows carry the same meaning, so nothing depends on colour alone.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
_GAP = 1.6


def _arrows(dim: int, index: Tensor) -> list[tuple[Cell, Cell]]:
    """Each index cell, with the source cell that it reads."""
    cells = [(row, column) for row in range(index.shape[0]) for column in range(index.shape[1])]
    return [((r, c), (int(index[r, c]), c) if dim in (0, -2) else (r, int(index[r, c]))) for r, c in cells]


def _grid(axes: Axes, left: float, title: str, values: Tensor, colours: list[tuple[Cell, str]]) -> None:
    rows, columns = values.shape
    for row in range(rows):
        axes.text(left - 0.62, row, str(row), ha="right", va="center", color="#555555", fontsize=8)
        for column in range(columns):
            corner = (left + column - 0.5, row - 0.5)
            stripes = [colour for cell, colour in colours if cell == (row, column)]
            for number, colour in enumerate(stripes):
                width = 1 / len(stripes)
                axes.add_patch(Rectangle((corner[0] + number * width, corner[1]), width, 1, fc=colour, alpha=0.25))
            axes.add_patch(Rectangle(corner, 1, 1, fill=False, ec="#555555"))
            axes.text(left + column, row - 0.12, f"{values[row, column].item():g}", ha="center", va="center", size=12)
    for column in range(columns):
        axes.text(left + column, -0.58, str(column), ha="center", va="bottom", color="#555555", fontsize=8)
    axes.text(left + (columns - 1) / 2, -1.0, title, ha="center", va="bottom", family="monospace")


def _draw(grids: dict[str, Tensor], dim: int, index: Tensor, title: str) -> None:
    """Three grids. The first has the source's shape, and the arrows run to it from the second."""
    arrows = _arrows(dim, index)
    colours = [_COLOURS[number % len(_COLOURS)] for number in range(len(arrows))]
    width = sum(grid.shape[1] + _GAP for grid in grids.values()) - _GAP
    height = max(len(grid) for grid in grids.values())
    _, axes = plt.subplots(figsize=(0.75 * (width + 1), 0.75 * (height + 1.8)), layout="constrained")

    lefts = [0.0]
    for number, (name, grid) in enumerate(grids.items()):
        cells = [own if number else source for own, source in arrows]
        _grid(axes, lefts[-1], name, grid, list(zip(cells, colours, strict=True)))
        lefts.append(lefts[-1] + grid.shape[1] + _GAP)
    for ((row, column), (to_row, to_column)), colour in zip(arrows, colours, strict=True):
        # Below the numbers, each column in its own lane.
        lane = 0.16 + 0.22 * column / max(index.shape[1] - 1, 1)
        start, end = (lefts[1] + column, row + lane), (to_column, to_row + lane)
        axes.add_patch(
            FancyArrowPatch(start, end, arrowstyle="-|>", mutation_scale=13, color=colour, shrinkA=0, lw=1.6)
        )
        axes.plot(*start, "o", color=colour, markersize=4)

    axes.set(xlim=(-1, width), ylim=(height - 0.3, -1.5), aspect="equal")
    axes.set_title(title, loc="left", fontsize=10)
    axes.axis("off")
    plt.show()


def plot_gather(x: Tensor, dim: int, index: Tensor) -> None:
    """Draws an arrow from each cell of `index` to the cell of the matrix `x` that it reads."""
    grids = {"x": x, "index": index, "result": x.gather(dim, index)}
    _draw(grids, dim, index, f"x.gather({dim}, index): each arrow points at the cell that is read")


def plot_gather_gradient(x: Tensor, dim: int, index: Tensor, grad_output: Tensor) -> None:
    """Draws `grad_output` flowing back along the same arrows."""
    leaf = x.detach().float().requires_grad_()
    (gradient,) = torch.autograd.grad(leaf.gather(dim, index), leaf, grad_output)
    grids = {"x.grad": gradient, "grad_output": grad_output, "index": index}
    _draw(grids, dim, index, f"backward of x.gather({dim}, index): each gradient follows its arrow")
