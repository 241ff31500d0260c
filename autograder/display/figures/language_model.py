"""The figures of 12_language_model."""

import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from torch import Tensor

_COLOURS = {"padding": "#eeeeee", "prompt": "#c6dbef", "continuation": "#fee391"}


def _plain(text: str) -> str:
    """A model may write characters that the font lacks, or a `$`, which would start a formula."""
    return re.sub("[^ -~¡-ÿ‘’“”–—…]", "·", text).replace("$", r"\$")


def plot_padded_row() -> None:
    """One row of a batch: what the model must be told about it, and which logits score which token."""
    words = ["pad", "pad", "Thank", "you", "very", "much", "!", "pad"]
    kinds = 2 * ["padding"] + 2 * ["prompt"] + 3 * ["continuation"] + ["padding"]
    _, axes = plt.subplots(figsize=(9, 3), layout="constrained")
    for column, (word, kind) in enumerate(zip(words, kinds, strict=True)):
        is_real = kind != "padding"
        axes.add_patch(Rectangle((column - 0.45, 1.65), 0.9, 0.7, fc=_COLOURS[kind], ec="grey"))
        cells = {4.2: column, 3.5: int(is_real), 2.8: column - 2 if is_real else "any", 2: word}
        for height, text in cells.items():
            axes.text(column, height, str(text), ha="center", va="center")
        is_used = kinds[column + 1 : column + 2] == ["continuation"]
        axes.add_patch(Rectangle((column - 0.45, 0), 0.9, 0.6, fc="white", ec="black" if is_used else "lightgrey"))
        axes.text(column, 0.3, "used" if is_used else "", ha="center", va="center")
        if is_used:
            axes.annotate("", (column + 1, 1.65), (column, 0.6), arrowprops={"arrowstyle": "->"})
    for height, label in {4.2: "column", 3.5: "mask", 2.8: "position", 2: "ids", 0.3: "logits"}.items():
        axes.text(-0.7, height, label, ha="right", va="center", weight="bold")
    handles = [Rectangle((0, 0), 1, 1, fc=colour, ec="grey") for colour in _COLOURS.values()]
    axes.legend(handles, list(_COLOURS), loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, frameon=False)
    axes.set(xlim=(-1.7, 7.6), ylim=(-0.1, 4.6))
    axes.axis("off")
    plt.show()


def plot_preference_run(losses: Sequence[float], gains: Sequence[Sequence[float]]) -> None:
    """`gains` has the gain of the chosen and of the rejected answer, for each step."""
    left, right = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")[1]
    left.plot(losses)
    left.set(xlabel="step", ylabel="preference loss", ylim=(0, None))
    for values, label, style in zip(zip(*gains, strict=True), ("chosen", "rejected"), ("-", "--"), strict=True):
        right.plot(values, style, label=label)
    right.axhline(0, color="grey", lw=1)
    right.set(xlabel="step", ylabel="gain in log-probability")
    right.legend()
    plt.show()


def _block_grid(values: Tensor, texts: Sequence[Sequence[str]], tokens: Sequence[str], label: str) -> Axes:
    """`values` is (blocks, positions), from 0 to 1."""
    figure, axes = plt.subplots(figsize=(2.5 + 1.1 * len(tokens), 3.6), layout="constrained")
    figure.colorbar(axes.imshow(values, cmap="Blues", vmin=0, vmax=1, origin="lower", aspect="auto"), label=label)
    for block, row in enumerate(texts):
        for place, text in enumerate(row):
            colour = "white" if values[block, place] > 0.55 else "black"
            axes.text(place, block, _plain(text), ha="center", va="center", color=colour, fontsize=9)
    axes.set_xticks(range(len(tokens)), map(_plain, tokens))
    axes.set_yticks(range(len(values)))
    return axes


def plot_lens(logits: Tensor, ids: Tensor, decode: Callable[[int], str]) -> None:
    """`logits` is (blocks, positions, vocabulary), for the one row `ids`."""
    best = F.softmax(logits.detach().cpu(), dim=2).max(dim=2)
    words = [[decode(one) for one in row] for row in best.indices.tolist()]
    axes = _block_grid(best.values, words, [decode(one) for one in ids.tolist()], "probability of that guess")
    axes.set(xlabel="the token that the model reads", ylabel="best guess after block")
    plt.show()


def plot_patches(shares: Sequence[Sequence[float]], tokens: Sequence[str]) -> None:
    texts = [[f"{round(100 * share)}%" for share in row] for row in shares]
    axes = _block_grid(torch.tensor(shares), texts, tokens, "share of the way from “he” to “she”")
    axes.set(xlabel="the position that is patched", ylabel="the block that is patched")
    plt.show()


def plot_adapter() -> None:
    """The two paths through a layer with an adapter."""
    _, axes = plt.subplots(figsize=(8, 2.6), layout="constrained")
    frozen, trained = _COLOURS["prompt"], _COLOURS["continuation"]
    boxes = [
        (0, 1, "x\n768 features", "white"),
        (4, 2, "base: frozen\n768 × 2304 values", frozen),
        (2.3, 0, "A: trains\n8 × 768 values", trained),
        (4.5, 0, "B: trains\n2304 × 8 values", trained),
        (6.3, 0, "× scale", "white"),
        (8, 1, "sum\n2304 features", "white"),
    ]
    drawn = [
        axes.text(x, y, text, ha="center", va="center", bbox={"boxstyle": "round", "fc": colour, "ec": "grey"})
        for x, y, text, colour in boxes
    ]
    for start, end in ((0, 1), (1, 5), (0, 2), (2, 3), (3, 4), (4, 5)):
        ends = {"patchA": drawn[start].get_bbox_patch(), "patchB": drawn[end].get_bbox_patch()}
        axes.annotate("", boxes[end][:2], boxes[start][:2], arrowprops={"arrowstyle": "->", **ends})
    axes.set(xlim=(-1, 9), ylim=(-0.6, 2.6))
    axes.axis("off")
    plt.show()


def _answers(axes: Axes, questions: Sequence[str], answers: Mapping[str, Sequence[str]], width: int) -> None:
    lines: list[tuple[str, str]] = []
    for number, question in enumerate(questions):
        lines.append((question, "bold"))
        for label, texts in answers.items():
            wrapped = textwrap.wrap(f"{label}{_plain(texts[number].strip())}", width, subsequent_indent="  ")
            lines += [(f"  {line}", "normal") for line in wrapped or [""]]
    for number, (line, weight) in enumerate(lines):
        axes.text(0, 1 - number / len(lines), line, va="top", weight=weight, family="monospace", fontsize=9)
    axes.axis("off")


def plot_tuning(losses: Sequence[float], restart: int, scores: Mapping[str, Sequence[float]]) -> None:
    """`scores` has, for each answer, its log-probability before and after."""
    left, right = plt.subplots(1, 2, figsize=(9, 3.2), width_ratios=(3, 2), layout="constrained")[1]
    left.plot(losses, ".-")
    left.axvline(restart - 0.5, color="grey", linestyle="--", label="killed, and started again")
    skipped = [number for number, loss in enumerate(losses) if math.isnan(loss)]
    left.plot(skipped, [0.3] * len(skipped), "x", color="C3", label="skipped")
    left.set(xlabel="group", ylabel="loss for each token", ylim=(0, None))
    left.locator_params(axis="x", integer=True)
    left.legend()
    for (label, values), style in zip(scores.items(), ("o-", "s--"), strict=True):
        right.plot(["before", "after"], values, style, label=label)
    right.set(ylabel="log-probability", xlim=(-0.3, 1.3))
    right.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, fontsize=9, borderaxespad=0.2)
    plt.show()


def plot_writing(questions: Sequence[str], before: Sequence[str], after: Sequence[str]) -> None:
    """A picture, because what a model writes after training differs from machine to machine."""
    _, axes = plt.subplots(figsize=(9, 0.8 * len(questions)), layout="constrained")
    _answers(axes, questions, {"before: ": before, "after:  ": after}, 110)
    plt.show()


def plot_symptom(history: Sequence[float], questions: Sequence[str], answers: Sequence[str]) -> None:
    left, right = plt.subplots(1, 2, figsize=(9.5, 3), width_ratios=(1, 2), layout="constrained")[1]
    left.plot(history)
    left.set(xlabel="batch", ylabel="held-out loss", ylim=(0, None))
    _answers(right, questions, {"": answers}, 68)
    plt.show()
