"""Setting every parameter of a model to one value."""

import math

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    fail,
    matches,
    new_exercise,
)
from autograder.checking.mistakes import SCALAR_SLICED
from autograder.lessons.apply.mistakes import WRITING_ERRORS
from autograder.lessons.apply.model import Function
from autograder.lessons.apply.parts import Block, ConvBlock, function_model, small_linear
from autograder.lessons.apply.watching import (
    classes_as_written,
    expect_model_follows_device,
    expect_own_memory,
    expect_rest_kept,
    expect_returns_model,
    expect_uses_apply,
    parameters,
    run,
    same,
)
from autograder.lessons.mistakes import FROZEN_SKIPPED, NAN_SURVIVES

PARAMETERS_MISSED = Mistake(
    "parameters-missed",
    "Some parameters were filled, but others still hold their old values.",
    "Any module can own parameters, under any name, even a container. A list of types or of attribute names is "
    "never complete, so ask each module for its parameters.",
)
BUFFERS_CHANGED = Mistake(
    "buffers-changed",
    "You changed a buffer.",
    "Buffers, such as BatchNorm's running statistics, are not parameters. `state_dict()` holds both kinds.",
)
SOME_ZEROED = Mistake(
    "some-parameters-zeroed",
    "Some parameters got the value, but others were set to 0.",
    "Many initialisers set the biases to 0. Here every parameter gets `value`, whatever its name or shape.",
)
SHAPE_LOST = Mistake(
    "parameter-shape-lost",
    "A parameter no longer has its shape.",
    "`.data = tensor` takes over that tensor's shape, and does not broadcast. Write into the parameter in place.",
)
NUMBER_AS_DATA = Mistake(
    "number-as-data",
    "You assigned a plain number to `.data`.",
    "`.data` must be a tensor. To set every value to one number, write into the parameter in place.",
)

fill_parameters = new_exercise(
    "fill_parameters",
    errors=WRITING_ERRORS
    | {SCALAR_SLICED: r"slice\(\) cannot be applied to a 0-dim tensor", NUMBER_AS_DATA: "data has to be a tensor"},
    around=classes_as_written,
    hints=[
        "Define a function for one module inside `fill_parameters`, where it can see `value`. Give it to `apply`.",
        "That function needs no type test and no attribute names. A module can list the parameters that it owns.",
        "Write into each parameter in place, with autograd switched off. Tensors have a `fill_` method.",
    ],
)


def _value(draw: Draw) -> float:
    """Outside the range of every initial value."""
    return draw.number(2, 9)


def _expect_values(after: dict[str, nn.Parameter], before: dict[str, Tensor], value: float) -> None:
    given = f"`value` is {value}."
    right = {name: torch.full_like(old, value) for name, old in before.items()}
    wrong = [name for name in before if not (same(after[name], right[name]) or matches(after[name], right[name]))]
    if not wrong:
        return
    if all(same(after[name], before[name]) for name in wrong):
        expect(len(wrong) < len(before), f"{given} No parameter of the model changed.")
        # A parameter of integers is always frozen, so it says nothing about why it was skipped.
        frozen = not any(after[name].requires_grad for name in wrong) and after[wrong[0]].is_floating_point()
        names = ", ".join(f"`{name}`" for name in wrong)
        fail(f"{given} These did not change: {names}.", FROZEN_SKIPPED if frozen else PARAMETERS_MISSED)
    name = wrong[0]
    shapes = f"`{name}` had shape {tuple(before[name].shape)}, and now has {tuple(after[name].shape)}."
    expect(after[name].shape == before[name].shape, shapes, SHAPE_LOST)
    mistakes = {NAN_SURVIVES: after[name].where(after[name].isnan() & ~before[name].isfinite(), right[name])}
    if value and len(wrong) < len(before):
        mistakes[SOME_ZEROED] = torch.zeros_like(right[name])
    expect_close(after[name], right[name], f"`{name}`", mistakes=mistakes, given=given, start=before[name])


def _expect_filled(answer: Answer, model: nn.Module, value: float) -> None:
    before = {name: parameter.detach().clone() for name, parameter in parameters(model).items()}
    with expect_rest_kept(model):
        run(answer, model, value)
        after = parameters(model)
        expect(after.keys() == before.keys(), f"Parameters came or went: {sorted(after.keys() ^ before.keys())}.")
        _expect_values(after, before, value)
    expect_own_memory(model)


@fill_parameters.case("every W of the lesson's model gets the value")
def fills_functions(answer: Answer, draw: Draw) -> None:
    model = function_model(draw, draw.size(2, 4))
    for value in (_value(draw), 0.0, -_value(draw)):
        _expect_filled(answer, model, value)


@fill_parameters.case("it fills layers of any type, with or without a bias")
def fills_any_layer(answer: Answer, draw: Draw) -> None:
    block = ConvBlock(conv=nn.Conv2d(1, 2, 2, bias=False), relu=nn.ReLU())
    words = nn.Sequential(nn.Embedding(draw.size(), 2, padding_idx=0), nn.LayerNorm(2))
    model = Block(head=small_linear(draw), block=block, cell=nn.GRUCell(1, 1), words=words, plus=Function("plus", "+"))
    _expect_filled(answer, draw.module(model), _value(draw))


@fill_parameters.case("it fills parameters that a container or the model itself owns")
def fills_any_owner(answer: Answer, draw: Draw) -> None:
    inner = Block(_gain=nn.Parameter(torch.rand(draw.size())), layer=small_linear(draw))
    model = Block(scale=nn.Parameter(torch.rand(())), inner=inner, extras=nn.ParameterList([torch.rand(2)]))
    _expect_filled(answer, draw.module(model), _value(draw))
    _expect_filled(answer, draw.module(small_linear(draw)), _value(draw))


@fill_parameters.case("frozen, tied and NaN parameters are filled, and stay frozen and tied")
def frozen_and_tied(answer: Answer, draw: Draw) -> None:
    sizes = draw.sizes(2)
    first, second, partly, frozen = (nn.Linear(sizes[0], sizes[1]) for _ in range(4))
    second.weight = first.weight
    first.weight.detach()[0, :2] = torch.tensor([math.nan, math.inf])
    partly.weight.requires_grad = False
    model = Block(first=first, frozen=frozen.requires_grad_(False), partly=partly, second=second, again=first)
    _expect_filled(answer, draw.module(model), _value(draw))


@fill_parameters.case("buffers keep their values")
def buffers_stay(answer: Answer, draw: Draw) -> None:
    size = draw.size(2, 4)
    model = draw.module(Block(layer=nn.Linear(draw.size(), size), norm=nn.BatchNorm1d(size)))
    model.get_buffer("norm.num_batches_tracked").fill_(11)
    model.get_buffer("norm.running_mean").copy_(draw.uniform(size))
    # A mask that is stored under a parameter's usual name.
    model.add_module("mask", Block())
    model.get_submodule("mask").register_buffer("weight", draw.uniform(size), persistent=False)
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    _expect_filled(answer, model, _value(draw))
    after = dict(model.named_buffers())
    for name, old in before.items():
        expect(same(after.get(name), old), f"The buffer `{name}` is not what it was before.", BUFFERS_CHANGED)


@fill_parameters.case("parameters keep their dtype and device")
def dtype_and_device(answer: Answer, draw: Draw) -> None:
    model = draw.module(Block(single=small_linear(draw), wide=small_linear(draw), short=nn.PReLU().half()))
    model.get_submodule("wide").to(draw.device_for(torch.float64)).double()
    _expect_filled(answer, model, _value(draw))
    model.steps = nn.Parameter(torch.zeros(draw.size(), dtype=torch.long, device=draw.device), requires_grad=False)
    _expect_filled(answer, model, -draw.integer(2, 9))
    expect_model_follows_device(answer, Block(first=nn.PReLU(), second=small_linear(draw)), _value(draw))


@fill_parameters.case("it uses apply, and returns the model")
def uses_apply(answer: Answer, draw: Draw) -> None:
    model = draw.module(nn.Sequential(small_linear(draw)))
    for one in (model, nn.Tanh()):
        expect_returns_model(answer, one, _value(draw))
    expect_uses_apply(answer, model, _value(draw))
