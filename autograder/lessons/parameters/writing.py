"""Writing new values into a parameter."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    OneOf,
    expect,
    expect_close,
    expect_same_modes,
    expect_same_parameters,
    expect_unchanged,
    fail,
    matches,
    new_exercise,
    shares_memory,
)
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import (
    INPUT_CHANGED,
    PARAMETER_REPLACED,
    REQUIRES_GRAD_CHANGED,
    SCALAR_SLICED,
    WRITE_WAS_RECORDED,
)
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import DOTTED_ATTRIBUTE, MEMORY_SHARED, MODEL_UNCHANGED
from autograder.lessons.oracles import state_of
from autograder.lessons.parameters.mistakes import (
    IN_PLACE_ON_LEAF,
    KEYS_REFUSED,
    NAME_WITH_DOTS,
    ONE_PART,
    PRECISION_LOST,
    SECOND_NAME_FAILS,
    expect_no_result,
)
from autograder.lessons.parameters.models import block, expect_same_gradients, in_float64, trained

OTHERS_CHANGED = Mistake(
    "others-changed",
    "Another tensor of the model changed too.",
    "Only the parameter with exactly this name may change. One name can be a part of another.",
)
NOT_A_PARAMETER = shared.NOT_A_PARAMETER.because(
    "Assignment would replace the object. Keep the object, and write the values into it."
)
WRONG_PARAMETER = Mistake(
    "wrong-parameter",
    "You wrote into another tensor than the one with this name.",
    "Use the whole name. It can end in `bias` or any other word, and it can be a part of another name.",
)
OLD_VALUES_USED = shared.OLD_VALUES_USED.because(
    "Overwrite them, and do not compute with them. Even `0 * old + value` fails, because 0 times NaN or "
    "infinity is NaN."
)

set_weight = new_exercise(
    "set_weight",
    errors=IN_PLACE_ON_LEAF
    | NAME_WITH_DOTS
    | KEYS_REFUSED
    | ONE_PART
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
    model["gains"] = nn.ParameterList([torch.ones(1, b)])
    return trained(draw, model)


def _write(
    answer: Answer,
    model: nn.Module,
    name: str,
    value: Tensor,
    mistakes: Mapping[Mistake, object] | None = None,
    about: str = "",
    unchanged: Mistake = MODEL_UNCHANGED,
) -> object:
    """Calls the answer, and makes sure that the values have arrived. `about` is a sentence about the input."""
    before, wanted = state_of(model), value.detach().clone()
    result = answer(model, name, value)
    given = f'The check called `set_weight(model, "{name}", value)`. {about}'.strip()
    expect(name not in vars(model), f'{given} The model now has an extra attribute "{name}".', DOTTED_ATTRIBUTE)
    after = state_of(model)
    if matches(after.get(name), before[name], 0):
        expect(not matches(after, before, 0), f"{given} `{name}` did not change.", unchanged)
        fail(f"{given} `{name}` did not change, but the model did.", WRONG_PARAMETER)
    tolerance = 1e-12 if wanted.dtype == torch.float64 else None
    mistakes = {OLD_VALUES_USED: lambda: wanted + before[name], **(mistakes or {})}
    expect_close(after.get(name), wanted, f"`{name}`", mistakes=mistakes, given=given, tolerance=tolerance)
    return result


def _value(draw: Draw, model: nn.Module, name: str) -> Tensor:
    return draw.uniform(*model.get_parameter(name).shape, low=2, high=9)


@set_weight.case("the parameter gets the new values, at any depth")
def writes_values(answer: Answer, draw: Draw) -> None:
    model = _model(draw)
    for name in ("head.weight", "body.0.0.weight", "body.0.1.bias", "scale", "gains.0"):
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
    # `contiguous()` copies only one of the two.
    for value in (_value(draw, model, name), _value(draw, model, name).contiguous()):
        _write(answer, model, name, value)
        evidence = f"Training `{name}` would now change the caller's `value` too."
        expect(not shares_memory(model.get_parameter(name), value), evidence, MEMORY_SHARED)


@set_weight.case("nothing else changes")
def changes_nothing_else(answer: Answer, draw: Draw) -> None:
    model = _model(draw)
    model.get_submodule("body").eval()
    frozen = model.get_parameter("head.bias").requires_grad_(False)
    for name in ("head.weight", "head.bias"):
        value, before = _value(draw, model, name).requires_grad_(), state_of(model)
        with (
            expect_unchanged(value=value),
            expect_same_modes(model),
            expect_same_parameters(model),
            expect_same_gradients(model),
        ):
            result = _write(answer, model, name, value)
            expect(
                frozen.is_leaf, "`head.bias` was frozen, and now counts as computed from `value`.", WRITE_WAS_RECORDED
            )
            expect(not frozen.requires_grad, "`head.bias` was frozen, and now is not.", REQUIRES_GRAD_CHANGED)
        expect(value.requires_grad, "`value` required a gradient, and now does not.", INPUT_CHANGED)
        after = state_of(model)
        expect_close(sorted(after), sorted(before), "the list of the model's keys")
        for key in (key for key in before if key != name):
            expect(matches(after[key], before[key], 0), f"Setting `{name}` changed `{key}`.", OTHERS_CHANGED)
        expect_no_result(result)


@set_weight.case("any old values are overwritten, under any name of a tied weight")
def overwrites_anything(answer: Answer, draw: Draw) -> None:
    a, b = draw.sizes(2)
    first, second = nn.Linear(a, b), nn.Linear(a, b)
    model = in_float64(draw, nn.ModuleDict({"first": first, "second": second}))
    second.weight = first.weight
    about = "`second.weight` is tied to `first.weight`, and both are in float64."
    for name in ("first.weight", "second.weight"):
        value = draw.normal(b, a, dtype=torch.float64) / 3
        value[0, 0] = 0
        try:
            _write(
                answer,
                model,
                name,
                value,
                {PRECISION_LOST: OneOf(value.float(), value.float().double())},
                about,
                SECOND_NAME_FAILS,
            )
        except KeyError as error:
            fail(f"{about} Setting `{name}` raised KeyError: {error}.", SECOND_NAME_FAILS)
    first.bias.detach()[0], first.bias.detach()[1] = math.nan, math.inf
    value = draw.normal(b, dtype=torch.float64)
    with otherwise(lambda: OLD_VALUES_USED if first.bias.isnan().any() else None):
        _write(
            answer,
            model,
            "first.bias",
            value,
            about="The old values included NaN and infinity.",
            unchanged=OLD_VALUES_USED,
        )
