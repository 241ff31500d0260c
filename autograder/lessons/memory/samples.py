"""A gradient for each sample. The oracle is a loop of ordinary backward passes."""

from collections.abc import Callable
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_same_modes,
    expect_same_parameters,
    expect_type,
    expect_unchanged,
    new_exercise,
)
from autograder.lessons import mistakes as shared
from autograder.lessons.awkward import network
from autograder.lessons.memory.sweeps import SWEEP, Swept, flip, saying
from autograder.lessons.mistakes import GRADIENTS_LEFT, RAN_AGAIN

Loss = Callable[[Tensor, Tensor], Tensor]

NO_BATCH_AXIS = Mistake(
    "sample-has-no-batch-axis",
    "The model or the loss gets a sample with no batch axis.",
    "`vmap` takes axis 0 away. Make a batch of one again with `unsqueeze(0)`, for the input and for the target.",
)
OTHER_KEYS = Mistake(
    "gradients-of-untrained-tensors",
    "Your result has entries for more than the parameters that train.",
    "`grad` gives a gradient for everything in its first argument. Put in only what `named_parameters()` lists with "
    "`requires_grad`. `functional_call` takes the rest from the model.",
)
HOLDS_A_GRAPH = shared.NOT_DETACHED.because(
    "Autograd also records what `grad` does with a real parameter, and that graph keeps the activations in memory. "
    "Give it detached parameters."
)

per_sample_gradients = new_exercise(
    "per_sample_gradients",
    kind=Swept,
    errors={
        Mistake(
            "weights-split-into-rows",
            "`vmap` splits an argument into rows that is not a batch.",
            "By default it splits every argument. All the samples share the weights, so their entry in `in_dims` is "
            "`None`.",
        ): r"vmap: Expected all tensors to have the same size in the mapped dimension",
        Mistake(
            "tied-weight-given-twice",
            "You gave `functional_call` a tied weight under both its names.",
            "`named_parameters()` lists it once, and `functional_call` then uses it in both places.",
        ): r"functional_call got multiple values for keys",
        Mistake(
            "gradient-of-integers",
            "You asked for the gradient of a tensor of integers.",
            "`state_dict()` also holds buffers, such as BatchNorm's counter. The first argument should be a dict of "
            "the parameters that train.",
        ): r"only Tensors of floating point (and complex )?dtype can require gradients",
    },
    hints=[
        "Write the loss of one sample as a function of three things: a dict of weights, the sample and its target.",
        "In that function, give the sample and the target a batch axis of size 1, and run the model with "
        "`functional_call`.",
        "Wrap the function in `grad`, and that in `vmap`. Call it with a dict of the detached parameters that train.",
    ],
)


def _lopsided(output: Tensor, target: Tensor) -> Tensor:
    return F.softplus(output - 2 * target).sum(dim=-1).mean()


def _expect_gradients(answer: Answer, model: nn.Module, loss_fn: Loss, x: Tensor, y: Tensor) -> None:
    trained = {name: weight for name, weight in model.eval().named_parameters() if weight.requires_grad}
    losses = (loss_fn(model(x[i : i + 1]), y[i : i + 1]) for i in range(len(x)))
    rows = [torch.autograd.grad(loss, list(trained.values()), materialize_grads=True) for loss in losses]
    expected = dict(zip(trained, map(torch.stack, zip(*rows, strict=True)), strict=True))
    runs: list[None] = []

    def starts(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        runs.append(None)
        expect(args[0].dim() != x.dim() - 1, f"The model got the shape {tuple(args[0].shape)}.", NO_BATCH_AXIS)

    def watched(output: Tensor, target: Tensor) -> Tensor:
        shapes = f"`loss_fn` got the shapes {tuple(output.shape)} and {tuple(target.shape)}."
        expect(output.dim() + target.dim() >= 2 + y.dim(), shapes, NO_BATCH_AXIS)
        return loss_fn(output, target)

    handle = next(child for name, child in model.named_children() if name != "spare").register_forward_pre_hook(starts)
    old = {name: None if weight.grad is None else weight.grad.clone() for name, weight in model.named_parameters()}
    with expect_same_modes(model), expect_same_parameters(model), expect_unchanged(model=model, x=x, y=y):
        result = expect_type(answer(model, watched, x, y), dict)
    handle.remove()
    once = RAN_AGAIN.because("`vmap` calls a function once for all the samples.")
    expect(len(runs) <= 1, f"There were {len(x)} samples, and the model ran {len(runs)} times.", once)
    with expect_unchanged(GRADIENTS_LEFT, gradients=old):
        old.update({name: weight.grad for name, weight in model.named_parameters()})
    extra = [name for name in result if name in model.state_dict() and name not in expected]
    expect(not extra, f"These keys should not be there: {extra}.", OTHER_KEYS)
    expect_close(result, expected)
    attached = [name for name, gradients in result.items() if gradients.requires_grad]
    expect(not attached, f"These values require a gradient: {attached}.", HOLDS_A_GRAPH)


@per_sample_gradients.case("each row is the gradient of one sample")
def each_sample(answer: Answer, draw: Draw) -> None:
    count, inputs, outputs = draw.size(7, 8), *draw.sizes(2)
    x, y = draw.normal(count, inputs), draw.normal(count, outputs)
    _expect_gradients(answer, network(draw, inputs, outputs), _lopsided, x, y)


@per_sample_gradients.case("the model and the loss get a batch axis, also for a single sample")
def images_and_classes(answer: Answer, draw: Draw) -> None:
    height, width, classes = draw.sizes(3, 3, 6)
    model = draw.module(nn.Sequential(nn.Flatten(), nn.Linear(height * width, classes)))
    for count, dtype in [(2, torch.float32), (1, torch.float64)]:
        x, y = draw.normal(count, height, width, dtype=dtype), draw.labels(count, below=classes)
        _expect_gradients(answer, model.to(x), F.cross_entropy, x, y.to(x.device))


@per_sample_gradients.case("parameters may be frozen, unused or tied, and buffers and old gradients stay as they are")
def any_model(answer: Answer, draw: Draw) -> None:
    count, inputs, outputs = draw.size(7, 8), *draw.sizes(2)
    model, x, y = network(draw, inputs, outputs), draw.normal(count, inputs), draw.normal(count, outputs)
    _lopsided(model(3 + x), y).backward()  # This also gives BatchNorm statistics of its own.
    model.head.bias.grad = torch.ones_like(model.head.bias)  # From before it was frozen.
    _expect_gradients(answer, model, _lopsided, x, y)


class _Tokens(nn.Module):
    """Takes ids of any shape. Its own parameter has no axes, and its buffer is not in `state_dict()`."""

    shift: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.table, self.head, self.scale = (
            nn.Embedding(3, 2),
            nn.Linear(2, 3, bias=False),
            nn.Parameter(torch.ones(())),
        )
        self.register_buffer("shift", torch.rand(2), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.scale * self.head(self.table(x) + self.shift)


def _root(output: Tensor, target: Tensor) -> Tensor:
    """Neither a sum nor a mean over the samples, and large, so that clipping shows."""
    return 20 * (1 + (output - target[..., None]).square().sum()).sqrt()


@per_sample_gradients.case(SWEEP)
def any_frozen_parts(answer: Answer, draw: Draw) -> None:
    for trains in [*product([True, False], repeat=3)][:-1]:
        model, shape = draw.module(_Tokens()), (draw.integer(1, 3), *draw.choice([(), (1,), (3,), (2, 1)]))
        for weight, flag in zip(model.parameters(), trains, strict=True):
            weight.requires_grad_(flag)
        if flip(draw):
            model.head.weight = model.table.weight if trains[1] else model.head.weight
        names = [name for name, weight in model.named_parameters() if weight.requires_grad]
        with saying(f"`x` held ids and `y` floats, both in the shape {shape}. These parameters train: {names}."):
            _expect_gradients(answer, model, _root, draw.integers(*shape, below=3), draw.normal(*shape))
    line = draw.module(nn.Sequential(nn.Linear(2, 1, bias=False)))
    _expect_gradients(answer, line, F.mse_loss, draw.normal(300, 2), draw.normal(300, 1))
