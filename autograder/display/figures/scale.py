"""The figures of 11_scale."""

from collections import Counter
from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from torch import Tensor

_EVENT_COLOURS = {"forward": "#c6dbef", "backward": "#a1d99b", "exchange": "#fc9272"}
_STYLES = ("-", "--", ":", "-.")


def _box(axes: Axes, column: float, row: float, text: str, colour: object) -> None:
    axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fc=colour, ec="white", lw=2))
    axes.text(column, row, text, ha="center", va="center", fontsize=9)


def plot_drift(runs: Mapping[str, Sequence[tuple[Sequence[float], Tensor]]]) -> None:
    """Each run has, for each of two ranks, its losses and its weights after each step."""
    _, (left, right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    for (label, ((losses, first), (_, second))), style in zip(runs.items(), _STYLES, strict=False):
        left.plot(losses, style, label=label)
        right.plot((first - second).norm(dim=1).tolist(), style, label=label)
    left.set(xlabel="step", ylabel="loss on rank 0")
    right.set(xlabel="step", ylabel="distance between the\nweights of the two ranks")
    left.legend()
    plt.show()


def plot_events(loops: Mapping[str, Sequence[str]]) -> None:
    _, rows = plt.subplots(len(loops), figsize=(9, 2.8), layout="constrained")
    for axes, (title, events) in zip(rows, loops.items(), strict=True):
        for column, event in enumerate(events):
            _box(axes, column, 0, event, _EVENT_COLOURS[event])
        axes.set(xlim=(-0.5, max(map(len, loops.values())) - 0.5), ylim=(-0.5, 0.5))
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_axis_off()
    plt.show()


def plot_token_weights(ranks: Mapping[str, Sequence[Sequence[int]]]) -> None:
    """Each rank has the number of real tokens in each row of each of its micro-batches."""
    batches = [rows for own in ranks.values() for rows in own]
    tokens, width = sum(map(sum, batches)), max(map(max, batches))
    _, grid = plt.subplots(len(ranks), len(batches) // len(ranks), figsize=(9, 2.8), layout="constrained")
    for line, (rank, own) in zip(grid, ranks.items(), strict=True):
        for number, (axes, rows) in enumerate(zip(line, own, strict=True), start=1):
            weight = tokens / len(batches) / sum(rows)
            for row, length in enumerate(rows):
                for column in range(width):
                    real = f"{weight:.2g}", plt.get_cmap("Oranges")(0.1 + weight / 7)
                    _box(axes, column, row, *(real if column < length else ("pad", "#eeeeee")))
            axes.set(xlim=(-0.5, width - 0.5), ylim=(len(rows) - 0.5, -0.5))
            axes.set_title(f"{rank}, micro-batch {number}: {sum(rows)} real tokens", loc="left", fontsize=10)
            axes.set_axis_off()
    plt.show()


def plot_shards(ways: Mapping[str, Sequence[Sequence[Sequence[int]]]]) -> None:
    """Each way has the indices for each epoch and rank. An index that an epoch has twice is red."""
    epochs = max(map(len, ways.values()))
    _, grid = plt.subplots(len(ways), epochs, figsize=(9, 3.4), sharey=True, layout="constrained")
    for line, (way, run) in zip(grid, ways.items(), strict=True):
        for epoch, (axes, shards) in enumerate(zip(line, run, strict=True)):
            counts = Counter(index for shard in shards for index in shard)
            for rank, shard in enumerate(shards):
                for column, index in enumerate(shard):
                    _box(axes, column, rank, str(index), "#fc9272" if counts[index] > 1 else "#c6dbef")
            axes.set(xlim=(-0.5, len(shards[0]) - 0.5), ylim=(len(shards) - 0.5, -0.5), xticks=[], frame_on=False)
            axes.set_yticks(range(len(shards)), [f"rank {rank}" for rank in range(len(shards))])
            axes.tick_params(length=0)
            axes.set_title(f"{way}, epoch {epoch}", loc="left", fontsize=10)
    plt.show()


def plot_compiles(runs: Mapping[str, Sequence[tuple[int, float]]]) -> None:
    """Each run has, for each call, the number of graphs so far and the seconds that the call took."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    for (label, history), style, marker in zip(runs.items(), _STYLES, "os^x", strict=False):
        calls = range(1, len(history) + 1)
        left.plot(calls, [graphs for graphs, _ in history], style, marker=marker, label=label)
        right.plot(calls, [1000 * seconds for _, seconds in history], style, marker=marker)
    left.set(xlabel="call", ylabel="graphs compiled so far", ylim=(0, None))
    right.set(xlabel="call", ylabel="milliseconds (log scale)", yscale="log")
    figure.legend(loc="outside upper center", ncols=2)
    plt.show()
