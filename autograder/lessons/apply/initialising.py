"""He initialisation of the new layers of a model."""

import copy
import math
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, fail, matches, new_exercise
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import WRONG_DTYPE
from autograder.lessons.apply.init_mistakes import (
    ALL_WEIGHTS_COUNTED,
    BIAS_CREATED,
    BIAS_NOT_ZEROED,
    BIAS_OTHER_VALUES,
    BOUND_AS_STD,
    CONVOLUTION_SCALE,
    FAN_OUT,
    FIXED_SCALE,
    GROUPS_IGNORED,
    KERNEL_IGNORED,
    LAYER_MISSED,
    LINEAR_SCALE,
    MEAN_NOT_ZERO,
    NOT_SCALED,
    OTHER_SCHEME,
    PRETRAINED_RESET,
    SAME_EACH_CALL,
    SMALL_FAN_IN,
    VALUES_REPEAT,
    VARIANCE_AS_STD,
    WRONG_GAIN,
)
from autograder.lessons.apply.mistakes import EARLIER_CALL, OTHER_MODULE_CHANGED, WRITING_ERRORS
from autograder.lessons.apply.parts import Block, ConvBlock, Head, Stem, small_linear
from autograder.lessons.apply.watching import (
    classes_as_written,
    expect_model_follows_device,
    expect_own_memory,
    expect_rest_kept,
    expect_returns_model,
    run,
    same,
)
from autograder.lessons.mistakes import NAN_SURVIVES

init_by_type = new_exercise(
    "init_by_type",
    errors=WRITING_ERRORS,
    around=classes_as_written,
    hints=[
        "You cannot stop `apply` from entering `pretrained`. Your function must recognise each module inside it.",
        "Before you start, collect the modules of `pretrained` in a set.",
        "`isinstance` takes a tuple of types. `nn.init` has a function for He's rule under his first name, Kaiming.",
    ],
)

Layer = nn.Linear | nn.Conv2d
Rule = Callable[[Tensor], float]

# Only a layer with this many weights is measured, so the limits are over six standard errors wide.
_MEASURED = 4000
_STD_TOLERANCE = 0.07
_MEAN_TOLERANCE = 0.15
_GROUPS = 2


def _fan_in(weight: Tensor) -> int:
    return math.prod(weight.shape[1:])


def _fan_out(weight: Tensor) -> int:
    return weight.numel() // weight.shape[1]


def _he(weight: Tensor) -> float:
    return math.sqrt(2 / _fan_in(weight))


_WRONG_RULES: list[tuple[Mistake, Rule]] = [
    (FAN_OUT, lambda weight: math.sqrt(2 / _fan_out(weight))),
    (FAN_OUT, lambda weight: math.sqrt(2 / len(weight))),
    (ALL_WEIGHTS_COUNTED, lambda weight: math.sqrt(2 / weight.numel())),
    (KERNEL_IGNORED, lambda weight: math.sqrt(2 / weight.shape[1])),
    (OTHER_SCHEME, lambda weight: math.sqrt(2 / (_fan_in(weight) + _fan_out(weight)))),
    (OTHER_SCHEME, lambda weight: math.sqrt(1 / _fan_in(weight))),
    (OTHER_SCHEME, lambda weight: math.sqrt(1 / (3 * _fan_in(weight)))),
    (OTHER_SCHEME, lambda weight: math.sqrt(4 / (_fan_in(weight) + _fan_out(weight)))),
    (OTHER_SCHEME, lambda weight: math.sqrt(2 / max(_fan_in(weight), len(weight)))),
    (VARIANCE_AS_STD, lambda weight: 2 / _fan_in(weight)),
    (BOUND_AS_STD, lambda weight: _he(weight) / math.sqrt(3)),
    (NOT_SCALED, lambda weight: 1),
]


def _linear(draw: Draw, kind: type[nn.Linear] = nn.Linear, bias: bool = True) -> nn.Linear:
    return kind(draw.size(90, 100), 45, bias=bias)


def _pretrained() -> nn.Module:
    return Block(stem=nn.Conv2d(1, 2, 2), norm=nn.BatchNorm2d(2), top=nn.Sequential(nn.Linear(2, 2)))


def _trained(model: nn.Module) -> dict[str, Tensor]:
    """Gives the model values that no initialiser would give it, and returns a copy of them."""
    state = model.state_dict()
    for tensor in state.values():
        tensor.add_(3)
    return {name: tensor.clone() for name, tensor in state.items()}


def _expect_scale(layers: dict[str, Layer]) -> None:
    weights = {name: layer.weight.detach() for name, layer in layers.items()}
    stds = {name: weight.std().item() for name, weight in weights.items()}

    def misfits(rule: Rule) -> list[str]:
        return [name for name, std in stds.items() if not abs(std / rule(weights[name]) - 1) < _STD_TOLERANCE]

    wrong = misfits(_he)
    # A rule is named only if it explains every layer.
    found = {mistake for mistake, rule in _WRONG_RULES if not misfits(rule)} if wrong else set()
    for name, weight in [] if found else weights.items():
        text = f"The mean of `{name}.weight` is {(mean := weight.mean().item()):.3g}; it should be about 0."
        expect(abs(mean) < _MEAN_TOLERANCE * stds[name], text, MEAN_NOT_ZERO)
    if not wrong:
        return
    name, weight = wrong[0], weights[wrong[0]]
    factors = {name: std / _he(weights[name]) for name, std in stds.items()}
    linear = [name for name, layer in layers.items() if isinstance(layer, nn.Linear)]
    groups = {name: getattr(layer, "groups", 1) for name, layer in layers.items()}
    patterns = {
        FIXED_SCALE: not misfits(lambda _: stds[name]),
        WRONG_GAIN: not misfits(lambda weight: factors[name] * _he(weight)),
        GROUPS_IGNORED: all(abs(factors[name] * math.sqrt(groups[name]) - 1) < _STD_TOLERANCE for name in factors),
        SMALL_FAN_IN: all(_fan_in(weights[name]) < 5 for name in wrong),
        CONVOLUTION_SCALE: not set(wrong) & set(linear),
        LINEAR_SCALE: wrong == linear,
    }
    fail(
        f"`{name}.weight` has shape {tuple(weight.shape)}, so fan_in is {_fan_in(weight)}. Its standard "
        f"deviation is {stds[name]:.3g}; it should be about {_he(weight):.3g}.",
        found.pop() if len(found) == 1 else next((mistake for mistake, shown in patterns.items() if shown), None),
    )


def _expect_weights(layers: dict[str, Layer], before: dict[str, Tensor], missed: Mistake) -> None:
    unchanged = [name for name, layer in layers.items() if same(layer.weight, before[f"{name}.weight"])]
    if len(unchanged) == len(layers) and missed is LAYER_MISSED:
        fail("None of the new layers got new weights.")
    for name, layer in layers.items():
        old, weight = before[f"{name}.weight"], layer.weight
        expect(name not in unchanged, f"`{name}`, of type {type(layer).__name__}, did not change.", missed)
        expect(weight.shape == old.shape, f"`{name}.weight` had shape {tuple(old.shape)}, now {tuple(weight.shape)}.")
        if not weight.isfinite().all():
            fail(f"`{name}.weight` holds values that are not finite.", NAN_SURVIVES if old.isnan().any() else None)
    if measured := {name: layer for name, layer in layers.items() if layer.weight.numel() >= _MEASURED}:
        values = torch.cat([layer.weight.detach().flatten() for layer in measured.values()]).cpu()
        different = len(np.unique(values.double().numpy()))
        text = f"The check looked at {len(values)} new weights. The number of different values is {different}."
        expect(different > 0.9 * len(values), text, VALUES_REPEAT)
        _expect_scale(measured)


def _expect_initialised(answer: Answer, model: nn.Module, path: str, missed: Mistake = LAYER_MISSED) -> None:
    """`path` leads to the pretrained part."""
    pretrained = model.get_submodule(path)
    inside = set(pretrained.modules())
    layers = {n: m for n, m in model.named_modules() if isinstance(m, Layer) and m not in inside}
    before = _trained(model)
    with expect_rest_kept(model):
        run(answer, model, pretrained)

    after = model.state_dict()
    for name, old in before.items():
        if name.rpartition(".")[0] not in layers:
            mistake = PRETRAINED_RESET if name.startswith(f"{path}.") else OTHER_MODULE_CHANGED
            expect(same(after.get(name), old), f"`pretrained` is `model.{path}`. `{name}` changed.", mistake)
    _expect_weights(layers, before, missed)
    for name, layer in layers.items():
        if (bias := before.get(f"{name}.bias")) is None:
            expect(layer.bias is None, f"`{name}.bias` was None.", BIAS_CREATED)
        elif not same(layer.bias, zeros := torch.zeros_like(bias)):
            with otherwise(BIAS_OTHER_VALUES) if after[f"{name}.bias"].any() else nullcontext():
                mistakes = {BIAS_NOT_ZEROED: bias, NAN_SURVIVES: 0 * bias}
                expect_close(layer.bias, zeros, f"`{name}.bias`", mistakes=mistakes, tolerance=0)
        dtype = before[f"{name}.weight"].dtype
        expect(layer.weight.dtype == dtype, f"`{name}.weight` was {dtype}, and is {layer.weight.dtype}.", WRONG_DTYPE)
    expect_own_memory(model)


@init_by_type.case("new linear and convolution layers get He weights and zero biases")
def he_weights(answer: Answer, draw: Draw) -> None:
    head, conv = _linear(draw), nn.Conv2d(3, draw.size(230, 250), (5, 2))
    twin = nn.Linear(head.in_features, head.out_features)
    model = Block(body=_pretrained(), conv=conv, head=nn.Sequential(nn.ReLU(), head), twin=twin)
    _expect_initialised(answer, draw.module(model), "body")


@init_by_type.case("the pretrained part is untouched, wherever it is, frozen or not")
def pretrained_stays(answer: Answer, draw: Draw) -> None:
    old = Block(stem=nn.Conv2d(1, 2, 2).requires_grad_(False), top=nn.Sequential(nn.Sequential(small_linear(draw))))
    # The new layers have the same names, shapes and values as the pretrained ones.
    model = Block(first=small_linear(draw), encoder=Block(old=old, new=copy.deepcopy(old)))
    _expect_initialised(answer, draw.module(model), "encoder.old")
    model = Block(head=nn.Linear(draw.size(), 1), old=small_linear(draw), new=Block(old=small_linear(draw)))
    _expect_initialised(answer, draw.module(model), "old")


@init_by_type.case("it copes with subclasses, containers, groups, frozen layers and missing biases")
def any_new_layer(answer: Answer, draw: Draw) -> None:
    conv = Stem(4 * _GROUPS, _GROUPS * draw.size(84, 89), (2, 3), stride=2, dilation=2, groups=_GROUPS, bias=False)
    head = Head(2, draw.size(2000, 2100))
    head.extra = spoiled = small_linear(draw)
    for parameter in spoiled.parameters():
        parameter.detach().view(-1)[0] = math.nan
    body = nn.Sequential(nn.Linear(2, 2))
    encoder = Block(body=body, body_extra=_linear(draw, bias=False).requires_grad_(False))
    outer = nn.ModuleDict({"encoder": Block(body=nn.Sequential(small_linear(draw)))})
    model = Block(block=ConvBlock(conv=conv, relu=nn.ReLU()), encoder=encoder, outer=outer, head=head)
    _expect_initialised(answer, draw.module(model), "encoder.body")


@init_by_type.case("modules of other types are untouched")
def others_stay(answer: Answer, draw: Draw) -> None:
    convolutions = Block(line=nn.Conv1d(2, 2, 2), up=nn.ConvTranspose2d(2, 2, 2), cube=nn.Conv3d(1, 1, 1))
    head = Head(2, 2)
    head.norms = nn.Sequential(nn.BatchNorm2d(2), nn.BatchNorm1d(2), nn.LayerNorm(2), nn.GroupNorm(1, 2))
    others = Block(words=nn.Embedding(3, 2), convolutions=convolutions, pairs=nn.Bilinear(1, 1, 1))
    others.attention = nn.MultiheadAttention(2, 1)  # Its `out_proj` is a linear layer, and the rest is not.
    _expect_initialised(answer, draw.module(Block(body=nn.Linear(2, 2), others=others, head=head)), "body")


@init_by_type.case("a second call draws new weights, and keeps its own pretrained part")
def second_call(answer: Answer, draw: Draw) -> None:
    model = draw.module(Block(head=(head := small_linear(draw)), one=nn.Linear(2, 2), two=nn.Linear(2, 2)))
    _expect_initialised(answer, model, "one")
    first = head.weight.detach().clone()
    _expect_initialised(answer, model, "two", EARLIER_CALL)
    expect(not matches(head.weight, first), "`head.weight` is the same after both calls.", SAME_EACH_CALL)


@init_by_type.case("it returns the model, and the parameters keep their dtype and device")
def returns_the_model(answer: Answer, draw: Draw) -> None:
    model = draw.module(Block(body=(body := nn.Linear(2, 2)), conv=nn.Conv2d(1, 2, 2), head=small_linear(draw)))
    expect_returns_model(answer, model, body)
    expect_model_follows_device(answer, model, body)
    model = draw.module(Block(body=nn.Linear(2, 2), conv=nn.Conv2d(1, 2, 2), head=small_linear(draw)))
    model.get_submodule("head").to(draw.device_for(torch.float64)).double()
    _expect_initialised(answer, model, "body")
