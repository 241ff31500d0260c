"""The figures of 07_gradient_tape. They draw what the lesson's cells have computed."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
from numpy.typing import ArrayLike


def plot_conflict(a: ArrayLike, b: ArrayLike, new_a: ArrayLike, new_b: ArrayLike) -> None:
    """Two gradients in the plane and their sum, before and after surgery."""
    a, b = np.asarray(a), np.asarray(b)
    panels = {"As they are": (a, b, "a", "b"), "After surgery": (np.asarray(new_a), np.asarray(new_b), "a′", "b′")}
    _, pair = plt.subplots(1, 2, figsize=(9, 4.2), sharey=True, layout="constrained")
    for axes, (title, (first, second, first_name, second_name)) in zip(pair, panels.items(), strict=True):
        total = first + second
        for old, new, colour in ((a, first, "C0"), (b, second, "C1")):
            if not np.array_equal(old, new):
                axes.plot(*np.transpose([(0, 0), old, new]), ":", color=colour)
        for tip, name, colour in ((first, first_name, "C0"), (second, second_name, "C1"), (total, "sum", "black")):
            axes.annotate("", tip, (0, 0), arrowprops={"arrowstyle": "-|>", "color": colour, "lw": 2})
            axes.text(*(tip + 0.3 * tip / np.linalg.norm(tip)), name, color=colour, ha="center", va="center")
        axes.set(xlim=(-1.8, 3.6), ylim=(-0.6, 3.2), aspect="equal", xlabel="gradient for w[0]")
        axes.set_title(f"{title}\nsum · a = {total @ a:.1f},  sum · b = {total @ b:.1f}", fontsize=10)
        axes.grid(alpha=0.3)
    pair[0].set_ylabel("gradient for w[1]")
    plt.show()


def plot_histories(yours: Mapping[str, Sequence[float]], keras: Mapping[str, Sequence[float]]) -> None:
    """The learner's history as lines, and Keras's as rings."""
    _, (left, right) = plt.subplots(1, 2, figsize=(9, 3.3), layout="constrained")
    for axes, name, colour in ((left, "loss", "C0"), (left, "val_loss", "C1"), (right, "val_accuracy", "C2")):
        epochs = range(1, len(yours[name]) + 1)
        axes.plot(epochs, yours[name], color=colour, label=f"{name}, your loop")
        axes.plot(epochs, keras[name], "o", color=colour, fillstyle="none", label=f"{name}, fit()")
    for axes, label in ((left, "mean loss"), (right, "share of test digits right")):
        axes.set(xlabel="epoch", ylabel=label)
        axes.legend()
    plt.show()


def plot_step_times(seconds: Mapping[str, float]) -> None:
    _, axes = plt.subplots(figsize=(7, 2.2), layout="constrained")
    bars = axes.barh(list(seconds), [1000 * value for value in seconds.values()])
    axes.bar_label(bars, fmt="%.1f ms", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set(xlabel="time for one training step (milliseconds)", ylabel="how it runs")
    plt.show()
