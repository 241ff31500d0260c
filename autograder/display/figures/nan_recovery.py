"""The figures of 03_nan_recovery."""

import copy
import math
from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import torch
from matplotlib.ticker import MaxNLocator

_BAD = (4, 8, 9)
_BATCHES = 15


def plot_rollbacks() -> None:
    """Runs SGD on one weight, with three bad batches, and shows each rollback and each cut of the rate."""
    w = torch.tensor(0.0, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=0.08)
    weights, rates = [w.item()], []
    for batch in range(_BATCHES):
        saved = copy.deepcopy(w)
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.zero_grad()
        (w * (math.nan if batch in _BAD else 1.0) - 3).square().backward()
        optimizer.step()
        if not w.isfinite():
            with torch.no_grad():
                w.copy_(saved)
            optimizer.param_groups[0]["lr"] *= 0.7
        weights.append(w.item())

    _, (top, bottom) = plt.subplots(2, figsize=(8, 4.5), sharex=True, height_ratios=[2, 1], layout="constrained")
    edges = [batch - 0.5 for batch in range(_BATCHES + 1)]
    top.plot(edges, weights, "o-", label="snapshot")
    nan_height = 3.2
    top.plot(_BAD, [nan_height] * len(_BAD), "X", color="tab:red", markersize=10, label="after a bad batch")
    for batch in _BAD:
        failed = (batch, nan_height)
        top.annotate("", failed, (batch - 0.5, weights[batch]), arrowprops={"arrowstyle": "-", "ls": ":"})
        top.annotate("", (batch + 0.5, weights[batch + 1]), failed, arrowprops={"arrowstyle": "-|>", "shrinkB": 4})
    top.text(_BAD[0] + 0.4, 2.5, "restore")
    top.set_yticks([0, 1, 2, nan_height], ["0", "1", "2", "NaN"])
    top.set(ylabel="weight", ylim=(-0.2, nan_height + 0.3))
    top.legend(loc="lower right")
    bottom.stairs(rates, edges, baseline=None, linewidth=2)
    bottom.set(xlabel="batch", ylabel="learning rate", ylim=(0, 0.1), xticks=range(_BATCHES))
    plt.show()


def plot_runs(losses: Mapping[str, Sequence[float]], faults: Mapping[int, str]) -> None:
    """One panel for each run. `faults` gives a label for each bad batch."""
    _, rows = plt.subplots(len(losses), figsize=(8, 6.5), sharex=True, sharey=True, layout="constrained")
    for axes, (title, curve) in zip(rows, losses.items(), strict=True):
        axes.plot(curve, linewidth=2)
        broken = [batch for batch, loss in enumerate(curve) if not math.isfinite(loss)]
        if broken:
            axes.axvspan(broken[0], broken[-1], color="0.88", label="the test loss is NaN")
            axes.legend(loc="upper right", framealpha=1)
        for batch in faults:
            axes.axvline(batch, color="tab:red", linestyle=":", linewidth=1)
        axes.set(ylabel="test loss", ylim=(0, 2.5))
        axes.set_title(title, loc="left", fontsize=10)
    labelled = {batch: label for batch, label in faults.items() if label}
    rows[0].secondary_xaxis("top").set_xticks(list(labelled), list(labelled.values()), color="tab:red")
    rows[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    rows[-1].set_xlabel("batch (a dotted line marks a bad one)")
    plt.show()
