"""The figures of 02_parameters. Each reads the model that it draws."""

import matplotlib.pyplot as plt
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from torch import nn

_COLOURS = {"module": "#eeeeee", "parameter": "#a1d99b", "buffer": "#c6dbef"}
_KEPT, _ZERO = "#08519c", "#f0f0f0"
_INDENT = 0.3
_TENSOR_COLUMNS = (3.5, 5.55, 6.6, 8.3, 9.8)


def plot_module_tree(model: nn.Module) -> None:
    """One row for each module, indented by its depth, with the tensors that it owns."""
    modules = dict(model.named_modules())
    rows = {name: row for row, name in enumerate(modules)}
    _, axes = plt.subplots(figsize=(10.5, 0.3 * len(rows) + 0.8), layout="constrained")

    def box(x: float, row: int, text: str, kind: str) -> None:
        style = {"boxstyle": "square,pad=0.3" if kind == "buffer" else "round,pad=0.3", "fc": _COLOURS[kind]}
        axes.text(x, row, text, va="center", fontsize=9, bbox=style | {"ls": "--" if kind == "buffer" else "-"})

    for name, module in modules.items():
        row, x = rows[name], _INDENT * (name.count(".") + 1 if name else 0)
        if name:
            stem = x - _INDENT + 0.08
            axes.plot([stem, stem, x], [rows[name.rpartition(".")[0]], row, row], color="grey", lw=1)
        box(x, row, f'"{name}"  {type(module).__name__}', "module")
        owned = [(key, tensor, "parameter") for key, tensor in module.named_parameters(recurse=False)]
        owned += [(key, tensor, "buffer") for key, tensor in module.named_buffers(recurse=False)]
        if owned:
            axes.plot([x, _TENSOR_COLUMNS[0]], [row, row], ":", color="grey", lw=1)
        for column, (key, tensor, kind) in zip(_TENSOR_COLUMNS, owned, strict=False):
            box(column, row, f"{key} {list(tensor.shape)}", kind)
    axes.set(xlim=(-0.1, 12), ylim=(len(rows) - 0.4, -0.7))
    axes.axis("off")
    labels = {"module": "module: dotted name and class", "parameter": "parameter [shape]", "buffer": "buffer [shape]"}
    keys = [Patch(fc=_COLOURS[k], ec="black", ls="--" if k == "buffer" else "-", label=v) for k, v in labels.items()]
    axes.legend(handles=keys, loc="upper right", ncols=3, fontsize=9)
    plt.show()


def plot_sparsity_maps(model: nn.Module) -> None:
    """Shows which weights of each convolution and linear layer are zero."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)}
    figure, panels = plt.subplots(1, len(layers), figsize=(11, 3.2), layout="constrained", squeeze=False)
    for axes, (name, layer) in zip(panels[0], layers.items(), strict=True):
        kept = (layer.weight.detach().cpu().flatten(1) != 0).float()
        axes.imshow(kept, cmap=ListedColormap([_ZERO, _KEPT]), vmin=0, vmax=1, aspect="auto", interpolation="nearest")
        axes.set_title(f"{name}: {1 - kept.mean():.0%} zeros", fontsize=10)
        axes.set(xlabel="weight of that output", ylabel="output channel")
        axes.locator_params(integer=True, nbins=5)
    keys = [Patch(fc=_KEPT, ec="black", label="kept"), Patch(fc=_ZERO, ec="black", label="zero")]
    figure.legend(handles=keys, loc="outside right upper")
    plt.show()
