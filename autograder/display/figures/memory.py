"""The figures of 10_memory. They draw what the notebook has measured."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

# The bytes of each kind at each operation, and the operation at which each call begins.
Timeline = tuple[Mapping[str, Sequence[int]], Sequence[tuple[int, str]]]

_COLOURS = ("#08519c", "#6baed6", "#31a354", "#fdae6b", "#bdbdbd")
_MB = 1e6


def _draw(axes: Axes, timeline: Timeline) -> float:
    """Returns the peak, in MB."""
    kinds, calls = timeline
    layers = np.array(list(kinds.values())) / _MB
    # By their number alone, the few operations on the logits would be too thin to see.
    totals = layers.sum(axis=0)
    moved = np.abs(np.diff(totals, prepend=totals[0]))
    widths = moved + 0.2 * moved.mean()
    places = np.cumsum(widths) - widths
    axes.stackplot(places, layers, labels=list(kinds), colors=_COLOURS, step="post", linewidth=0)
    edges = [0.0, *(places[start + 1] for start, _ in calls[1:]), places[-1]]
    for edge in edges[1:-1]:
        axes.axvline(edge, color="black", lw=0.5)
    middles = [(start + end) / 2 for start, end in zip(edges, edges[1:], strict=False)]
    axes.set_xticks(middles, [name for _, name in calls])
    axes.tick_params(axis="x", length=0)
    axes.set_xlim(0, places[-1])
    return float(totals.max())


def plot_step(timeline: Timeline, estimate: int) -> None:
    """The live bytes along training steps, beside an estimate in bytes."""
    figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
    peak = _draw(axes, timeline)
    axes.axhline(estimate / _MB, color="#cb181d", ls="--", label="the estimate")
    title = f"estimate: {estimate / _MB:,.0f} MB     measured peak: {peak:,.0f} MB"
    order = "the operations in order, drawn wider where they take or free more bytes"
    axes.set(ylabel="MB in live tensors", xlabel=order, title=title)
    figure.legend(loc="outside right upper", reverse=True)
    plt.show()


def plot_ways(timelines: Mapping[str, Timeline], seconds: Mapping[str, float]) -> None:
    """One step for each way of computing the loss, on the same scale."""
    figure, panels = plt.subplots(1, len(timelines), figsize=(10, 4), sharey=True, layout="constrained")
    for axes, (name, timeline) in zip(panels, timelines.items(), strict=True):
        peak = _draw(axes, timeline)
        axes.tick_params(axis="x", labelsize=9)
        axes.set_title(f"{name}\npeak {peak:,.0f} MB\nforward and backward {1000 * seconds[name]:,.0f} ms", fontsize=10)
    panels[0].set_ylabel("MB in live tensors")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(_COLOURS))
    plt.show()
