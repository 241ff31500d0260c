"""The figures of 08_clinic. Each draws what was measured in a run, next to what a right program gives."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes
from torch import Tensor


def _panels(*widths: float) -> list[Axes]:
    size = (4.5 + 2.2 * len(widths), 3.4)
    return list(plt.subplots(1, len(widths), figsize=size, width_ratios=widths, layout="constrained")[1])


def _legend(axes: Axes) -> None:
    """Above the plot, because the data may be anywhere in it."""
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, fontsize=9, borderaxespad=0.2)


def _share_bars(axes: Axes, shares: Mapping[str, float], label: str) -> None:
    bars = axes.bar(list(shares), [100 * share for share in shares.values()])
    axes.bar_label(bars, fmt="%.0f%%")
    axes.set(ylim=(0, 110), ylabel=label)


def plot_best_epoch(history: Sequence[float], final_loss: float, lengths: Sequence[float], per_epoch: int) -> None:
    left, right = _panels(1, 1)
    left.plot(range(1, len(history) + 1), history, ".-", label="after each epoch")
    left.axhline(final_loss, color="C1", linestyle="--", label="the model that the program leaves")
    left.set(xlabel="epoch", ylabel="validation loss")
    shown = lengths[: 4 * per_epoch]
    right.plot(shown, ".-")
    starts = range(0, len(shown), per_epoch)
    right.plot(starts, shown[::per_epoch], "o", fillstyle="none", markersize=9, label="first step of an epoch")
    right.set(xlabel="step", ylabel="length of the gradient", ylim=(0, None))
    _legend(left)
    _legend(right)
    plt.show()


def plot_fine_tuning(accuracies: Mapping[str, float], changes: Mapping[str, float]) -> None:
    left, right = _panels(1, 1)
    _share_bars(left, accuracies, "test digits right (%)")
    bars = right.barh(list(changes), list(changes.values()))
    right.bar_label(bars, fmt="%.2g", padding=3)
    right.set_xscale("symlog", linthresh=0.01)
    right.set(xlim=(0, 1000), xlabel="largest change (log scale)", ylabel="tensor of the backbone")
    right.invert_yaxis()
    plt.show()


def plot_messy_run(lengths: Sequence[float], max_norm: float, scores: Tensor, labels: Tensor) -> None:
    left, right = _panels(1, 1)
    left.plot(lengths, ".", label="the gradient that the optimizer used")
    left.axhline(max_norm, color="C1", linestyle="--", label="max_norm")
    left.set(xlabel="step", ylabel="length of the gradient")
    left.set_ylim(0, 1.3 * max(left.get_ylim()[1], max_norm))
    answers = torch.where(scores.isnan().any(dim=1), 10, scores.argmax(dim=1))
    right.bar([*"0123456789", "NaN"], answers.bincount(minlength=11).tolist(), label="the model's answers")
    right.plot(labels.bincount().tolist(), "_", color="C1", markersize=16, markeredgewidth=2, label="the true labels")
    right.set(xlabel="digit", ylabel="test images")
    _legend(left)
    _legend(right)
    plt.show()


def plot_distillation(lengths: Sequence[float], accuracies: Mapping[str, float], target: Tensor, guess: Tensor) -> None:
    left, middle, right = _panels(3, 2, 3)
    left.plot(lengths)
    left.set(xlabel="step", ylabel="length of the gradient", ylim=(0, None))
    _share_bars(middle, accuracies, "test digits right (%)")
    right.plot(target.flatten().tolist(), guess.flatten().tolist(), ".", markersize=2, alpha=0.3)
    right.axline((0, 0), slope=1, color="C1", linestyle="--", label="equal")
    right.set(xlabel="output of the teacher's layer", ylabel="output of the adapter")
    _legend(right)
    plt.show()


def plot_distances(
    distances: Tensor, targets: Tensor, skipped: Sequence[int], damaged: Sequence[int], outputs: Tensor
) -> None:
    left, middle, right = _panels(1, 1, 1)
    same, different = (distances[targets == target].nan_to_num().clamp(max=1.6).tolist() for target in (0, 1))
    left.hist(same, bins=32, range=(0, 1.6), label="same digit (target 0)")
    left.hist(different, bins=32, range=(0, 1.6), histtype="step", linewidth=2, label="different digits (target 1)")
    left.set(xlabel="distance", ylabel="test pairs")
    _legend(left)
    middle.bar_label(middle.bar(["damaged", "skipped"], [len(damaged), len(skipped)]))
    middle.set(ylabel="batches", ylim=(0, 1.15 * max(len(damaged), len(skipped))))
    middle.locator_params(axis="y", integer=True)
    sizes = outputs.abs().mean(dim=0)
    right.bar(range(len(sizes)), sizes.tolist(), width=1)
    right.set(xlabel="unit of the layer", ylabel="mean size of its output")
    right.set_title(f"units that always give 0: {int((sizes == 0).sum())} of {len(sizes)}", fontsize=9)
    plt.show()
