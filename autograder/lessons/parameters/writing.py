"""Writing new values into a parameter."""

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    expect,
    expect_close,
    expect_same_modes,
    expect_same_parameters,
    expect_unchanged,
    matches,
    shares_memory,
)
from autograder.checking.mistakes import PARAMETER_REPLACED, REQUIRES_GRAD_CHANGED, SCALAR_SLICED, WRITE_WAS_RECORDED
from autograder.lessons import mistakes as shared
from autograder.lessons.oracles import state_of
from autograder.lessons.parameters.mistakes import (
    DOTTED_ATTRIBUTE,
    IN_PLACE_ON_LEAF,
    MEMORY_SHARED,
    MODEL_UNCHANGED,
    NAME_WITH_DOTS,
)
from autograder.lessons.parameters.models import block, trained

OTHERS_CHANGED = Mistake(
    "others-changed",
    "Another tensor of the model changed too.",
    "Only the parameter with exactly this name may change. One name can be a part of another.",
)
NOT_A_PARAMETER = shared.NOT_A_PARAMETER.because(
    "Assignment would replace the object. Keep the object, and write the values into it."
)

set_weight = Exercise(
    "set_weight",
    errors=IN_PLACE_ON_LEAF
    | NAME_WITH_DOTS
    | {NOT_A_PARAMETER: "cannot assign .* as parameter", SCALAR_SLICED: "cannot be applied to a 0-dim tensor"},
    hints=[
        "There are two steps: get the model's own `Parameter` object, and then write into it.",
        "One method of the model takes a dotted name and gives the parameter. Autograd must not record the write.",
        "The tensor method `copy_` writes the values of another tensor in place.",
    ],
)


def _model(draw: Draw) -> nn.Module:
    a, b = draw.sizes(2, high=4)
    # "head.weight" is the end of two other names, and all three have one shape.
    parts = {"old_head": nn.Linear(a, b), "head": nn.Linear(a, b), "body": nn.Sequential(block(1, a))}
    model = nn.ModuleDict(parts | {"spare": nn.ModuleDict({"head": nn.Linear(a, b)})})
    model.register_parameter("scale", nn.Parameter(torch.ones(())))
    return trained(draw, model)


def _write(answer: Answer, model: nn.Module, name: str, value: Tensor) -> None:
    """Calls the answer, and makes sure that the values have arrived."""
    before, wanted = state_of(model), value.detach().clone()
    answer(model, name, value)
    given = f'The check called `set_weight(model, "{name}", value)`.'
    expect(name not in vars(model), f'{given} The model now has an extra attribute "{name}".', DOTTED_ATTRIBUTE)
    after = state_of(model)
    expect(not matches(after, before, 0), f"{given} `{name}` did not change.", MODEL_UNCHANGED)
    expect_close(after.get(name), wanted, f"`{name}`", given=given)


def _value(draw: Draw, model: nn.Module, name: str) -> Tensor:
    return draw.uniform(*model.get_parameter(name).shape, low=2, high=9)


@set_weight.case("the parameter gets the new values, at any depth")
def writes_values(answer: Answer, draw: Draw) -> None:
    model = _model(draw)
    for name in ("head.weight", "body.0.0.weight", "body.0.1.bias", "scale"):
        _write(answer, model, name, _value(draw, model, name))


@set_weight.case("the `Parameter` object stays, and still trains")
def keeps_the_object(answer: Answer, draw: Draw) -> None:
    for from_a_model in (False, True):
        model, name = _model(draw), "head.weight"
        parameter = model.get_parameter(name)
        _write(answer, model, name, _value(draw, model, name).requires_grad_(from_a_model))
        expect(model.get_parameter(name) is parameter, f"`{name}` is not the object that it was.", PARAMETER_REPLACED)
        expect(parameter.requires_grad, f"`{name}.requires_grad` was True, and now is False.", REQUIRES_GRAD_CHANGED)
        evidence = f"`value` required a gradient. `{name}` now counts as computed from it, and will get no `.grad`."
        expect(parameter.is_leaf, evidence, WRITE_WAS_RECORDED)


@set_weight.case("the parameter shares no memory with `value`")
def copies_values(answer: Answer, draw: Draw) -> None:
    model, name = _model(draw), "head.weight"
    value = _value(draw, model, name)
    _write(answer, model, name, value)
    evidence = f"Training `{name}` would now change the caller's `value` too."
    expect(not shares_memory(model.get_parameter(name), value), evidence, MEMORY_SHARED)


@set_weight.case("nothing else changes")
def changes_nothing_else(answer: Answer, draw: Draw) -> None:
    model = _model(draw)
    model.get_submodule("body").eval()
    frozen = model.get_parameter("head.bias").requires_grad_(False)
    for parameter in model.parameters():
        parameter.grad = draw.normal(*parameter.shape) if parameter.requires_grad else None
    for name in ("head.weight", "head.bias"):
        value, before = _value(draw, model, name), state_of(model)
        gradients = {key: None if p.grad is None else p.grad.clone() for key, p in model.named_parameters()}
        with expect_unchanged(value=value), expect_same_modes(model), expect_same_parameters(model):
            _write(answer, model, name, value)
            expect(not frozen.requires_grad, "`head.bias` was frozen, and now is not.", REQUIRES_GRAD_CHANGED)
        after = state_of(model)
        expect_close(sorted(after), sorted(before), "the list of the model's keys")
        for key in (key for key in before if key != name):
            expect(matches(after[key], before[key], 0), f"Setting `{name}` changed `{key}`.", OTHERS_CHANGED)
        expect_close({key: p.grad for key, p in model.named_parameters()}, gradients, "the gradients after the call")
