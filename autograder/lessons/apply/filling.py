"""Setting every parameter of a model to one value."""

import torch
from torch import nn

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    expect,
    expect_close,
    expect_same_parameters,
    fail,
    matches,
)
from autograder.checking.mistakes import SCALAR_SLICED
from autograder.lessons import mistakes as shared
from autograder.lessons.apply.mistakes import WRITING_ERRORS
from autograder.lessons.apply.parts import Block, ConvBlock, function_model, small_linear
from autograder.lessons.apply.watching import (
    classes_as_written,
    expect_model_follows_device,
    expect_returns_model,
    expect_uses_apply,
    parameters,
    run,
)

PARAMETERS_MISSED = Mistake(
    "parameters-missed",
    "Some parameters were filled, but others still hold their old values.",
    "Any module can own parameters, under any name, even a container. A list of types or of attribute names is "
    "never complete, so ask each module for its parameters.",
)
FROZEN_SKIPPED = shared.FROZEN_SKIPPED
BUFFERS_CHANGED = Mistake(
    "buffers-changed",
    "You changed a buffer.",
    "Buffers, such as BatchNorm's running statistics, are not parameters. `state_dict()` holds both kinds.",
)

fill_parameters = Exercise(
    "fill_parameters",
    errors=WRITING_ERRORS | {SCALAR_SLICED: r"slice\(\) cannot be applied to a 0-dim tensor"},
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


def _expect_filled(answer: Answer, model: nn.Module, value: float) -> None:
    before = {name: parameter.detach().clone() for name, parameter in parameters(model).items()}
    frozen = [name for name, parameter in parameters(model).items() if not parameter.requires_grad]
    with expect_same_parameters(model):
        run(answer, model, value)
    after = parameters(model)
    right = {name: torch.full_like(old, value) for name, old in before.items()}
    wrong = [name for name in before if not matches(after[name], right[name])]
    if not wrong:
        return
    given = f"`value` is {value}."
    if all(matches(after[name], before[name]) for name in wrong):
        if len(wrong) == len(before):
            fail(f"{given} No parameter of the model changed.")
        mistake = FROZEN_SKIPPED if wrong == frozen else PARAMETERS_MISSED
        fail(f"{given} These did not change: {', '.join(f'`{name}`' for name in wrong)}.", mistake)
    expect_close(after[wrong[0]], right[wrong[0]], f"`{wrong[0]}`", given=given)


@fill_parameters.case("every W of the lesson's model gets the value")
def fills_functions(answer: Answer, draw: Draw) -> None:
    model = function_model(draw, draw.integer(2, 4))
    for value in (_value(draw), 0.0, -_value(draw)):
        _expect_filled(answer, model, value)


@fill_parameters.case("it fills layers of any type, with or without a bias")
def fills_any_layer(answer: Answer, draw: Draw) -> None:
    block = ConvBlock(conv=nn.Conv2d(1, 2, 2, bias=False), relu=nn.ReLU())
    model = Block(head=small_linear(draw), block=block, cell=nn.GRUCell(1, 1), rest=function_model(draw))
    _expect_filled(answer, draw.module(model), _value(draw))


@fill_parameters.case("it fills parameters that a container or the model itself owns")
def fills_any_owner(answer: Answer, draw: Draw) -> None:
    inner = Block(gain=nn.Parameter(torch.rand(3)), layer=small_linear(draw))
    model = Block(scale=nn.Parameter(torch.rand(())), inner=inner, extras=nn.ParameterList([torch.rand(2)]))
    _expect_filled(answer, draw.module(model), _value(draw))
    _expect_filled(answer, draw.module(small_linear(draw)), _value(draw))


@fill_parameters.case("frozen and tied parameters are filled, and stay frozen and tied")
def frozen_and_tied(answer: Answer, draw: Draw) -> None:
    first, second, frozen = (nn.Linear(2, 2) for _ in range(3))
    second.weight = first.weight
    frozen.weight.requires_grad = False
    _expect_filled(answer, draw.module(Block(first=first, second=second, frozen=frozen)), _value(draw))


@fill_parameters.case("buffers keep their values")
def buffers_stay(answer: Answer, draw: Draw) -> None:
    size = draw.integer(2, 4)
    model = draw.module(Block(layer=nn.Linear(2, size), norm=nn.BatchNorm1d(size)))
    model.get_buffer("norm.running_mean").copy_(draw.uniform(size))
    # A mask that is stored under a parameter's usual name.
    model.add_module("mask", Block())
    model.get_submodule("mask").register_buffer("weight", draw.uniform(size), persistent=False)
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    _expect_filled(answer, model, _value(draw))
    after = dict(model.named_buffers())
    for name, old in before.items():
        expect(matches(after.get(name), old), f"The buffer `{name}` is not what it was before.", BUFFERS_CHANGED)


@fill_parameters.case("parameters keep their dtype and device")
def dtype_and_device(answer: Answer, draw: Draw) -> None:
    _expect_filled(answer, function_model(draw).to(draw.device_for(torch.float64)).double(), _value(draw))
    expect_model_follows_device(answer, function_model(draw), _value(draw))


@fill_parameters.case("it uses apply, and returns the model")
def uses_apply(answer: Answer, draw: Draw) -> None:
    expect_returns_model(answer, function_model(draw), _value(draw))
    expect_uses_apply(answer, function_model(draw), _value(draw))
