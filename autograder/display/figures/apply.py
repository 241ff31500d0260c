"""The figure of 06_apply. It records the walks that it draws."""

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from torch import nn

_ONCE, _MORE = "#c6dbef", "#fdae6b"


def _places(model: nn.Module) -> dict[nn.Module, tuple[float, int]]:
    """Leaves stand side by side, and a parent stands above the middle of its children."""
    places: dict[nn.Module, tuple[float, int]] = {}
    leaves = [module for module in model.modules() if not list(module.children())]

    def place(module: nn.Module, depth: int) -> float:
        below = [place(child, depth + 1) for child in module.children()]
        places[module] = (sum(below) / len(below) if below else leaves.index(module), depth)
        return places[module][0]

    place(model, 0)
    return places


def _draw(axes: Axes, model: nn.Module, visits: list[nn.Module], title: str) -> None:
    places = _places(model)
    for path, module in model.named_modules():
        x, y = places[module]
        for child in module.children():
            axes.plot([x, places[child][0]], [y, places[child][1]], color="grey", lw=1)
        turns = [str(turn) for turn, visited in enumerate(visits, start=1) if visited is module]
        box = {"boxstyle": "round,pad=0.4", "fc": _ONCE if len(turns) == 1 else _MORE, "ec": "grey"}
        name = getattr(module, "name", path or "model")
        axes.text(x, y, f"{' and '.join(turns)}\n{name}", ha="center", va="center", bbox=box)
    columns, depths = zip(*places.values(), strict=True)
    axes.set(xlim=(-0.6, max(columns) + 0.6), ylim=(max(depths) + 0.4, -0.4), xticks=[], ylabel="depth")
    axes.set_yticks(range(max(depths) + 1))
    axes.set_title(title, fontsize=11)


def plot_visits(model: nn.Module) -> None:
    """Draws the module tree twice, numbered in the order of `modules()` and of `apply`."""
    applied: list[nn.Module] = []
    model.apply(applied.append)
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    _draw(left, model, list(model.modules()), "model.modules()")
    _draw(right, model, applied, "model.apply(fn)")
    figure.supxlabel("The numbers give the order of the visits.", fontsize=10)
    plt.show()
