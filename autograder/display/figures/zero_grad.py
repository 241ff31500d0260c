"""The figure of 01_zero_grad. It runs the loops that it draws."""

from collections.abc import Callable

import matplotlib.pyplot as plt
import torch
from matplotlib.patches import Rectangle
from torch import Tensor, nn

_COLOURS = {"None": "#eeeeee", "zeros": "#c6dbef", "fresh": "#a1d99b", "used": "#fee391", "stale": "#fc9272"}
_CALLS = ("clear", "backward", "step")
_BATCHES = 3


def _states(clear: Callable[[torch.optim.Optimizer], None]) -> dict[str, list[str]]:
    """What each `.grad` holds after each call of the loop."""
    layer = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    states: dict[str, list[str]] = {name: [] for name, _ in layer.named_parameters()}

    def look(fresh: dict[str, Tensor]) -> None:
        for name, parameter in layer.named_parameters():
            if parameter.grad is None:
                states[name].append("None")
            elif not parameter.grad.any():
                states[name].append("zeros")
            elif name in fresh:
                states[name].append("fresh" if torch.allclose(parameter.grad, fresh[name]) else "stale")
            else:
                states[name].append("used")

    for batch in range(_BATCHES):
        clear(optimizer)
        look({})
        loss = layer(torch.tensor([batch + 1.0])).sum()
        alone = torch.autograd.grad(loss, list(layer.parameters()), retain_graph=True)
        loss.backward()
        look(dict(zip(states, alone, strict=True)))
        optimizer.step()
        look({})
    return states


def plot_gradient_states() -> None:
    """Shows `.grad` along a loop, for three ways of clearing."""
    ways: dict[str, Callable[[torch.optim.Optimizer], None]] = {
        "clear = optimizer.zero_grad()": lambda optimizer: optimizer.zero_grad(),
        "clear = optimizer.zero_grad(set_to_none=False)": lambda optimizer: optimizer.zero_grad(False),
        "clear is left out": lambda optimizer: None,
    }
    _, rows = plt.subplots(len(ways), figsize=(9, 4.6), sharex=True, layout="constrained")
    for axes, (title, clear) in zip(rows, ways.items(), strict=True):
        states = _states(clear)
        for row, line in enumerate(states.values()):
            for column, state in enumerate(line):
                axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fc=_COLOURS[state], ec="white", lw=2))
                axes.text(column, row, state, ha="center", va="center")
        for batch in range(1, _BATCHES):
            axes.axvline(batch * len(_CALLS) - 0.5, color="black", lw=1)
        axes.set(xlim=(-0.5, _BATCHES * len(_CALLS) - 0.5), ylim=(1.5, -0.5), ylabel=".grad of")
        axes.set_yticks(range(len(states)), list(states))
        axes.set_title(title, loc="left", fontsize=10)
    labels = [f"{call}\nbatch {batch + 1}" for batch in range(_BATCHES) for call in _CALLS]
    rows[-1].set_xticks(range(len(labels)), labels)
    rows[-1].set_xlabel("the call that has just run")
    plt.show()
