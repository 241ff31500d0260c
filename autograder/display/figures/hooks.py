"""The figures of 05_hooks. The order of the hooks comes from a real run."""

from collections.abc import Callable

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn

_FORWARD, _BACKWARD = "#c6dbef", "#fee391"


def _hook_order() -> list[tuple[str, str, str]]:
    """(pass, owner, hook) for each hook, in the order of the calls."""
    events: list[tuple[str, str, str]] = []

    def note(*event: str) -> Callable[..., None]:
        stage, owner, hook = event
        return lambda *_: events.append((stage, owner, hook))

    layer = nn.Linear(1, 1, bias=False)
    model = nn.Sequential(layer)
    for name, module in [("model", model), ("layer", layer)]:
        module.register_forward_pre_hook(note("forward", name, "forward pre-hook"))
        module.register_forward_hook(note("forward", name, "forward hook"))
        module.register_full_backward_pre_hook(note("backward", name, "full backward pre-hook"))
        module.register_full_backward_hook(note("backward", name, "full backward hook"))
    layer.weight.register_hook(note("backward", "layer.weight", "tensor hook"))
    layer.weight.register_post_accumulate_grad_hook(note("backward", "layer.weight", "post-accumulate hook"))
    x = torch.ones(1, requires_grad=True)
    x.register_hook(note("backward", "x", "tensor hook"))
    output = model(x)
    output.register_hook(note("backward", "output", "tensor hook"))
    output.backward()
    return events


def plot_hook_order() -> None:
    """Shows when each kind of hook runs, for a model with one layer."""
    events = _hook_order()
    owners = ["x", "model", "layer", "layer.weight", "output"]
    columns = [owners.index(owner) for _, owner, _ in events]
    _, axes = plt.subplots(figsize=(9, 5), layout="constrained")
    axes.plot(columns, range(1, len(events) + 1), color="grey", lw=1, zorder=1)
    for number, ((stage, _, hook), column) in enumerate(zip(events, columns, strict=True), start=1):
        box = {"boxstyle": "round", "fc": _FORWARD if stage == "forward" else _BACKWARD, "ec": "grey"}
        axes.text(column, number, hook, ha="center", va="center", bbox=box)
    border = sum(stage == "forward" for stage, _, _ in events) + 0.5
    axes.axhline(border, color="black", lw=1, ls="--")
    axes.text(-0.55, border - 0.15, "output = model(x)", va="bottom", family="monospace", fontsize=9)
    axes.text(-0.55, border + 0.15, "output.backward()", va="top", family="monospace", fontsize=9)
    axes.set(xlim=(-0.6, len(owners) - 0.4), ylim=(len(events) + 0.7, 0.3))
    axes.set(xlabel="the module or tensor that has the hook", ylabel="order of the calls")
    axes.set_xticks(range(len(owners)), owners)
    axes.set_yticks(range(1, len(events) + 1))
    plt.show()


def plot_overlays(images: Tensor, rows: dict[str, tuple[Tensor, Tensor]]) -> None:
    """Draws maps over images of shape (N, 1, H, W). Each row has a label, and its (classes, maps)."""
    images, rows = images.cpu(), {label: (classes, maps.cpu()) for label, (classes, maps) in rows.items()}
    figure, grid = plt.subplots(1 + len(rows), len(images), figsize=(9, 4.6), layout="constrained")
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[])
    grid[0, 0].set_ylabel("image")
    for axes, image in zip(grid[0], images, strict=True):
        axes.imshow(image[0], cmap="gray_r")
    # One scale for each image, so that its maps can be compared with each other.
    peaks = torch.stack([maps.amax(dim=(1, 2)) for _, maps in rows.values()]).amax(dim=0).clamp(min=1e-12)
    for line, (label, (classes, maps)) in zip(grid[1:], rows.items(), strict=True):
        line[0].set_ylabel(label)
        for axes, image, target, heat, peak in zip(line, images, classes, maps, peaks, strict=True):
            axes.imshow(image[0], cmap="gray_r")
            overlay = axes.imshow(heat / peak, cmap="inferno", alpha=0.75, vmin=0, vmax=1, interpolation="bilinear")
            axes.set_title(f"evidence for {int(target)}", fontsize=9)
    figure.colorbar(overlay, ax=grid, label="share of the image's largest value", shrink=0.8)
    plt.show()
