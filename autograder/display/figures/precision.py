"""The figures of 09_precision."""

import math
from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes

_BLUE, _GREEN, _GREY, _RED = "#c6dbef", "#a1d99b", "#dddddd", "#fc9272"


def _box(axes: Axes, row: int, start: float, width: float, colour: str, text: str) -> None:
    axes.barh(row, width, left=start, color=colour, edgecolor="white", linewidth=2)
    axes.text(start + width / 2, row, text, ha="center", va="center", fontsize=9)


def plot_runs(runs: Mapping[str, tuple[Sequence[float], Sequence[float]]]) -> None:
    """Each run gives, for every step, its loss and the percentage of the weights that changed."""
    _, (left, right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    for (label, (losses, moved)), style in zip(runs.items(), ["-", "--"], strict=True):
        left.plot(losses, style, label=label)
        right.plot(moved, style)
    left.set(xlabel="step", ylabel="loss")
    right.set(xlabel="step", ylabel="weights that changed (%)", ylim=(0, 100))
    left.legend()
    plt.show()


def plot_bits() -> None:
    """How each dtype divides its bits, and what follows from that."""
    dtypes = [torch.float32, torch.float16, torch.bfloat16]
    _, axes = plt.subplots(figsize=(9, 2), layout="constrained")
    for row, dtype in enumerate(dtypes):
        info = torch.finfo(dtype)
        fraction = round(-math.log2(info.eps))
        exponent = info.bits - 1 - fraction
        _box(axes, row, 0, 1, _GREY, "±")
        _box(axes, row, 1, exponent, _BLUE, f"exponent: {exponent}")
        _box(axes, row, 1 + exponent, fraction, _GREEN, f"fraction: {fraction}")
        words = f"up to {info.max:.5g}, about {(fraction + 1) * math.log10(2):.0f} digits"
        axes.text(32.5, row, words, va="center", fontsize=9)
    axes.set_yticks(range(len(dtypes)), [str(dtype).removeprefix("torch.") for dtype in dtypes])
    axes.set(xlim=(0, 45), ylim=(2.5, -0.5), xticks=[0, 8, 16, 24, 32], xlabel="bits")
    axes.spines[["top", "right"]].set_visible(False)
    plt.show()


def plot_queue() -> None:
    """A sketch of four steps, in which loading a batch takes as long as training on it."""
    _, panels = plt.subplots(2, figsize=(9, 3.2), sharex=True, layout="constrained")
    for axes, reads_each in zip(panels, [True, False], strict=True):
        for count in range(1, 5):
            start = (count - 1) * (2 if reads_each else 1)
            _box(axes, 0, start, 1, _BLUE, f"load {count}")
            _box(axes, 1, start + 1, 1, _GREEN, f"train {count}")
            if reads_each or count == 4:
                _box(axes, 0, start + 1, 1, _RED, "wait")
        axes.set_yticks([0, 1], ["Python", "GPU"])
        axes.set(ylim=(1.5, -0.5), xticks=[])
        axes.set_title(".item() in every step" if reads_each else ".item() at the end", loc="left", fontsize=10)
    panels[-1].set_xlabel("time →")
    plt.show()


def plot_scaling(scales: Sequence[float], rates: Sequence[float]) -> None:
    _, (left, right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    left.semilogy(scales, ".-", base=2)
    right.plot(rates, ".-")
    left.set(xlabel="group", ylabel="scale")
    right.set(xlabel="group", ylabel="learning rate", ylim=(0, None))
    plt.show()


def plot_times(seconds: Mapping[str, float]) -> None:
    _, axes = plt.subplots(figsize=(7, 0.8 + 0.45 * len(seconds)), layout="constrained")
    bars = axes.barh(list(seconds), [1000 * one for one in seconds.values()])
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("milliseconds for one step")
    plt.show()
