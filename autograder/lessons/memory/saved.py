"""The bytes that a forward pass saves. The oracle reads them from the finished graph, and uses no hook."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_same_modes,
    expect_same_parameters,
    expect_unchanged,
    fail,
    new_exercise,
)
from autograder.lessons.awkward import network
from autograder.lessons.memory.common import INPUT_FLAG_CHANGED, VIEW_MEASURED
from autograder.lessons.memory.meter import Meter
from autograder.lessons.memory.sweeps import SWEEP, Swept, flip
from autograder.lessons.mistakes import GRADIENTS_LEFT, NOT_PYTHON_NUMBERS, RAN_AGAIN

PASS_LEAKED = Mistake(
    "measured-pass-leaked",
    "The count is right, but tensors of the pass stay in memory.",
    "If `pack` returns the tensor itself, or adds it to a list, an output and its graph keep each other alive. Keep "
    "only `tensor.detach()` or the storage, and nothing in a global variable.",
)

saved_bytes = new_exercise(
    "saved_bytes",
    kind=Swept,
    hints=[
        "Call the model inside `saved_tensors_hooks`. Your `pack` sees every saved tensor, some of them several times.",
        "In `pack`, note each storage under its address, and return the tensor detached.",
        "A saved weight is often a transposed view, so it is not the parameter itself. Collect the addresses of the "
        "storages of `parameters()` and `buffers()`, and leave those out of the sum.",
    ],
)


def _saved_in(output: Tensor) -> Iterator[Tensor]:
    nodes: list[Any] = [output.grad_fn] if output.grad_fn else []
    for node in nodes:
        values = (getattr(node, name) for name in dir(node) if name.startswith("_saved_"))
        yield from (value for value in values if isinstance(value, Tensor))
        nodes += {after: None for after, _ in node.next_functions if after is not None and after not in nodes}


def _by_the_graph(model: nn.Module, x: Tensor) -> int:
    own = {tensor.untyped_storage() for tensor in [*model.parameters(), *model.buffers()]}
    return sum(map(len, {tensor.untyped_storage() for tensor in _saved_in(model(x))} - own))


def _expect_count(answer: Answer, model: nn.Module, x: Tensor, given: str, shown: int | None = None) -> None:
    expected, needs_gradient = _by_the_graph(model, x), x.requires_grad
    with expect_same_modes(model), expect_same_parameters(model), expect_unchanged(x=x):
        result = answer(model, x)
    expect(x.requires_grad == needs_gradient, "`x.requires_grad` has changed.", INPUT_FLAG_CHANGED)
    if isinstance(result, float | Tensor):
        fail(f"The result is of type {type(result).__name__}; it should be an int.", NOT_PYTHON_NUMBERS)
    expect_close(result, expected, given=given, mistakes={} if shown is None else {VIEW_MEASURED: shown})


class _Gate(nn.Module):
    """Saves two slices of one storage, a mask, a sum, and its own tensors, of which two start inside a storage."""

    scale: Tensor
    used: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.rand(3 * width)[width:], persistent=False)
        self.register_buffer("used", torch.arange(width) > 0)
        self.gain = nn.Parameter(torch.rand(width + 2)[2:])

    def forward(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        gated = (first * second[..., :1]).masked_fill(first < 0, 0) * self.scale[first.shape[-1] :]
        return gated * self.used * self.gain * first.sum()


class _OneColumn(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, 1].sin()


class _Recycling(nn.Module):
    """Saves a copy of its input. As an allocator may, it puts the copy at the lowest address that is free."""

    def __init__(self) -> None:
        super().__init__()
        self.places: list[tuple[bytearray, weakref.ref]] = []

    def forward(self, x: Tensor) -> Tensor:
        free = next((place for place, (_, user) in enumerate(self.places) if user() is None), len(self.places))
        memory = self.places[free][0] if free < len(self.places) else bytearray(x.nbytes)
        copy = torch.frombuffer(memory, dtype=x.dtype)
        self.places[free : free + 1] = [(memory, weakref.ref(copy.untyped_storage()))]
        return copy.copy_(x.flatten()).sin().reshape(x.shape).to(x.device)


@saved_bytes.case("it counts the saved activations, and not the weights")
def one_network(answer: Answer, draw: Draw) -> None:
    rows, inputs, hidden, outputs = draw.sizes(4, 3, 9)
    model = draw.module(nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs)))
    given = f"The model is Linear({inputs}, {hidden}), GELU, Linear({hidden}, {outputs}), and `x` has {rows} rows."
    _expect_count(answer, model, draw.normal(rows, inputs), given)


@saved_bytes.case("a tensor that is saved twice counts once")
def saved_twice(answer: Answer, draw: Draw) -> None:
    rows, inputs, hidden = draw.sizes(3, 3, 9)
    model = draw.module(nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, 2)))
    given = f"The model is Linear({inputs}, {hidden}), ReLU, Linear({hidden}, 2), and `x` has {rows} rows."
    _expect_count(answer, model, draw.normal(rows, inputs), given)


@saved_bytes.case("views count once, ids and masks count too, and a buffer does not")
def views_and_dtypes(answer: Answer, draw: Draw) -> None:
    width = draw.size(3, 9)
    model = draw.module(nn.Sequential(nn.Embedding(5, 2 * width), _Gate(width)))
    given = (
        "Among other things, the model saves its int64 input, two slices of one storage, a bool mask, a single number "
        "and a bool buffer. It also saves a weight and a buffer that are slices of longer tensors."
    )
    _expect_count(answer, model, draw.integers(*draw.sizes(2, 5, 9), below=5), given)


@saved_bytes.case("a saved slice counts with its whole storage")
def slice_of_the_data(answer: Answer, draw: Draw) -> None:
    rows, width = draw.size(20, 30), draw.size()  # A column is larger than the layer, so no error looks like another.
    model, x = draw.module(nn.Linear(width, 2)), draw.normal(5 * rows, width)[rows : 2 * rows]
    given = f"The model saves the {x.nbytes} bytes of `x`, and one of the two columns of a layer's output."
    _expect_count(answer, nn.Sequential(model, _OneColumn()), x.clone(), given, shown=x.nbytes + 4 * rows)
    _expect_count(answer, model, x, f"`x` is {rows} of the {5 * rows} rows of a tensor.")


@saved_bytes.case("a frozen model saves only for the gradient of `x`, and its weights do not count")
def frozen(answer: Answer, draw: Draw) -> None:
    rows, inputs, hidden = draw.sizes(3, 3, 9)
    model = draw.module(nn.Sequential(nn.Linear(inputs, hidden), nn.GELU())).requires_grad_(False)
    for needs_gradient in (False, True):
        x = draw.normal(rows, inputs).requires_grad_(needs_gradient)
        _expect_count(answer, model, x, f"The model is frozen, and `x.requires_grad` is {needs_gradient}.")


@saved_bytes.case("storages are told apart even if an address is used again")
def addresses(answer: Answer, draw: Draw) -> None:
    rows, width = draw.sizes(2)
    first, x, layer = draw.module(nn.Linear(width, width)), draw.normal(rows, width), _Recycling()
    given = "The model saves `x` and three other tensors of the same size. Each is freed unless something keeps it."
    _expect_count(answer, nn.Sequential(first, layer, layer, layer), x, given)


@saved_bytes.case("the model runs once, in its own mode, and its gradients stay as they are")
def leaves_the_model(answer: Answer, draw: Draw) -> None:
    x = draw.normal(draw.size(3, 7), draw.size())
    model = nn.Sequential(network(draw, x.shape[1], 3, without=["dropout"]), nn.Dropout(0.5))
    old = {name: torch.ones_like(weight) for name, weight in model.named_parameters()}
    for name, weight in model.named_parameters():
        weight.grad = old[name].clone()
    runs: list[None] = []
    model[1].register_forward_pre_hook(lambda *_: runs.append(None))
    for mode in ("training", "evaluation"):
        runs.clear()
        _expect_count(answer, model.train(mode == "training"), x, f"The model has dropout, and is in {mode} mode.")
        expect(len(runs) <= 2, f"Your code ran the model {len(runs) - 1} times.", RAN_AGAIN)
        for name, weight in model.named_parameters():
            same = weight.grad is not None and torch.equal(weight.grad, old[name])
            expect(same, f"The `.grad` of `{name}` has changed.", GRADIENTS_LEFT.because("Only run the forward pass."))


@saved_bytes.case("nothing of the pass stays in memory")
def frees_the_pass(answer: Answer, draw: Draw) -> None:
    x = draw.normal(draw.size(5, 9), draw.size())
    model = draw.module(nn.Sequential(nn.Linear(x.shape[1], 8), nn.Tanh(), nn.Linear(8, 2)))
    expected = _by_the_graph(model, x)
    with Meter() as meter:
        result = answer(model, x)
        kept = meter.kept()
    expect_close(result, expected)
    expect(kept == 0, f"After the call, {kept} bytes of its tensors are still alive.", PASS_LEAKED)


class _Chain(nn.Module):
    """Saves 300 tensors, and the bytes of its input in two dtypes."""

    def forward(self, x: Tensor) -> Tensor:
        x = x.sin() * x.view(torch.int32)[0]
        for _ in range(300):
            x = x.sin()
        return x


@saved_bytes.case(SWEEP)
def any_stack(answer: Answer, draw: Draw) -> None:
    for count in [0, 1, 1, 1] + [2, 3, 4] * 4:
        kinds = [nn.Linear(3, 3), nn.PReLU(), nn.Tanh(), nn.Dropout(), nn.LayerNorm(3), nn.BatchNorm1d(3)]
        layers = [draw.choice(kinds).train(flip(draw)).requires_grad_(flip(draw)) for _ in range(count)]
        x = draw.normal(6, 3, dtype=draw.choice([torch.float32, torch.float64]))
        x = draw.choice([x, x[2:4], x[:1].expand(5, 3)]).detach().requires_grad_(flip(draw))
        given = (
            f"The layers are {[type(layer).__name__ for layer in layers]}, each in any mode and frozen or not. `x` "
            f"shows {x.nbytes} bytes of a storage of {len(x.untyped_storage())}, and `{x.requires_grad=}`."
        )
        _expect_count(answer, nn.Sequential(*layers).to(x), x, given)
        expect(x.grad is None, "`x` now has a `.grad`.", GRADIENTS_LEFT.because("Only run the forward pass."))
    _expect_count(answer, _Chain(), draw.normal(2).requires_grad_(), "The model saves over 300 small tensors.")
