"""He initialisation of the new layers of a model."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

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
from autograder.lessons.apply.mistakes import OTHER_MODULE_CHANGED, WRITING_ERRORS
from autograder.lessons.apply.parts import Block, ConvBlock, Head, small_linear
from autograder.lessons.apply.watching import classes_as_written, expect_model_follows_device, expect_returns_model, run

PRETRAINED_RESET = Mistake(
    "pretrained-reset",
    "The pretrained part was changed.",
    "`apply` reaches `pretrained` and every module inside it, at any depth, frozen or not. All of them must be kept. "
    "If you search the result of `modules()`, make a set of it first: a search uses it up.",
)
LAYER_MISSED = Mistake(
    "layer-missed",
    "A new layer still has its old weights.",
    "Every `nn.Linear` and `nn.Conv2d` outside `pretrained` counts, at any depth, frozen or not. So do subclasses: "
    "`isinstance` accepts them, but a comparison of types or class names does not.",
)
BIAS_NOT_ZEROED = Mistake(
    "bias-not-zeroed",
    "A new layer still has its old bias.",
    "The functions in `nn.init` fill only the one tensor that you give them.",
)
FAN_OUT = Mistake(
    "fan-out",
    "The weights are scaled by the number of outputs.",
    "A weight's first axis counts the outputs. `fan_in` is the number of values in the other axes.",
)
KERNEL_IGNORED = Mistake(
    "kernel-ignored",
    "The scale of a convolution ignores the size of its kernel.",
    "One output of a convolution adds up `in_channels` × kernel height × kernel width inputs.",
)
OTHER_SCHEME = Mistake(
    "other-scheme",
    "The weights have the scale of another initialisation.",
    "Xavier's variance is 2 / (fan_in + fan_out), LeCun's is 1 / fan_in, and that of `reset_parameters()` is "
    "1 / (3 × fan_in). He's is 2 / fan_in.",
)
VARIANCE_AS_STD = Mistake(
    "variance-as-std",
    "The standard deviation is 2 / fan_in.",
    "That number is the variance. The standard deviation is its square root.",
)
BOUND_AS_STD = Mistake(
    "bound-as-std",
    "The standard deviation is about 1.7 times too small.",
    "Uniform values between -a and a have the standard deviation a / √3. So the limit a must be √3 times larger than "
    "the standard deviation that you want.",
)
NOT_SCALED = Mistake(
    "not-scaled",
    "The standard deviation is 1 in every layer.",
    "That is what `randn` and `normal_` give by default. In `normal_`, the first number is the mean, so write `std=`.",
)
VALUES_REPEAT = Mistake(
    "values-repeat",
    "Many weights have the same value.",
    "Each weight needs its own random number. A constant, one draw that is used again, or the same seed before each "
    "layer all give copies.",
)

init_by_type = Exercise(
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

# Each measured layer has over 4,000 weights, so these limits are about nine standard errors wide.
_STD_TOLERANCE = 0.1
_MEAN_TOLERANCE = 0.15


def _fan_in(weight: Tensor) -> int:
    return math.prod(weight.shape[1:])


def _fan_out(weight: Tensor) -> int:
    return weight.numel() // weight.shape[1]


def _he(weight: Tensor) -> float:
    return math.sqrt(2 / _fan_in(weight))


_WRONG_RULES: list[tuple[Mistake, Rule]] = [
    (FAN_OUT, lambda weight: math.sqrt(2 / _fan_out(weight))),
    (FAN_OUT, lambda weight: math.sqrt(2 / len(weight))),
    (KERNEL_IGNORED, lambda weight: math.sqrt(2 / weight.shape[1])),
    (OTHER_SCHEME, lambda weight: math.sqrt(2 / (_fan_in(weight) + _fan_out(weight)))),
    (OTHER_SCHEME, lambda weight: math.sqrt(1 / _fan_in(weight))),
    (OTHER_SCHEME, lambda weight: math.sqrt(1 / (3 * _fan_in(weight)))),
    (VARIANCE_AS_STD, lambda weight: 2 / _fan_in(weight)),
    (BOUND_AS_STD, lambda weight: _he(weight) / math.sqrt(3)),
    (NOT_SCALED, lambda weight: 1),
]


def _linear(draw: Draw, kind: type[nn.Linear] = nn.Linear, bias: bool = True) -> nn.Linear:
    return kind(draw.integer(140, 180), 30, bias=bias)


def _conv(draw: Draw, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(draw.integer(5, 7), 140, (3, 2), bias=bias)


def _pretrained() -> nn.Module:
    return Block(stem=nn.Conv2d(1, 2, 2), norm=nn.BatchNorm2d(2), top=nn.Sequential(nn.Linear(2, 2)))


def _trained(model: nn.Module, draw: Draw) -> dict[str, Tensor]:
    """Gives the model values that no initialiser would give it, and returns a copy of them."""
    for tensor in draw.module(model).state_dict().values():
        tensor.add_(3)
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def _expect_scale(weights: dict[str, Tensor]) -> None:
    stds = {name: weight.std().item() for name, weight in weights.items()}

    def misfits(rule: Rule) -> list[str]:
        return [name for name, std in stds.items() if not abs(std / rule(weights[name]) - 1) < _STD_TOLERANCE]

    if wrong := misfits(_he):
        name, weight = wrong[0], weights[wrong[0]]
        # A rule is named only if it explains every layer.
        found = {mistake for mistake, rule in _WRONG_RULES if not misfits(rule)}
        fail(
            f"`{name}.weight` has shape {tuple(weight.shape)}, so fan_in is {_fan_in(weight)}. Its standard "
            f"deviation is {stds[name]:.3g}; it should be about {_he(weight):.3g}.",
            found.pop() if len(found) == 1 else None,
        )
    for name, weight in weights.items():
        mean = weight.mean().item()
        text = f"The mean of `{name}.weight` is {mean:.3g}; it should be about 0."
        expect(abs(mean) < _MEAN_TOLERANCE * _he(weight), text)


def _expect_initialised(answer: Answer, draw: Draw, model: nn.Module, pretrained: nn.Module) -> None:
    inside = set(pretrained.modules())
    layers = {n: m for n, m in model.named_modules() if isinstance(m, Layer) and m not in inside}
    before = _trained(model, draw)
    with expect_same_parameters(model):
        run(answer, model, pretrained)

    weights = {name: layer.weight.detach().cpu() for name, layer in layers.items()}
    missed = [name for name, layer in layers.items() if matches(layer.weight, before[f"{name}.weight"])]
    expect(len(missed) < len(layers), "None of the new layers got new weights.")
    for name, weight in weights.items():
        expect(name not in missed, f"`{name}`, of type {type(layers[name]).__name__}, did not change.", LAYER_MISSED)
        old = before[f"{name}.weight"]
        expect_close(torch.zeros_like(layers[name].weight), torch.zeros_like(old), f"`{name}.weight`")
        expect(weight.isfinite().all(), f"`{name}.weight` holds values that are not finite.")
    values = torch.cat([weight.flatten() for weight in weights.values()])
    different = len(values.unique())
    text = f"The new layers have {len(values)} weights. The number of different values is {different}."
    expect(different > 0.9 * len(values), text, VALUES_REPEAT)
    _expect_scale(weights)
    for name, layer in layers.items():
        if (bias := before.get(f"{name}.bias")) is None:
            expect(layer.bias is None, f"`{name}` had no bias, and now has one.")
        else:
            expect_close(layer.bias, torch.zeros_like(bias), f"`{name}.bias`", mistakes={BIAS_NOT_ZEROED: bias})


def _expect_kept(answer: Answer, draw: Draw, model: nn.Module, pretrained: str, kept: str, mistake: Mistake) -> None:
    before = _trained(model, draw)
    run(answer, model, model.get_submodule(pretrained))
    after = model.state_dict()
    for name in before:
        if name.startswith(f"{kept}."):
            text = f"`pretrained` is `model.{pretrained}`. The values of `{name}` changed."
            expect(matches(after.get(name), before[name], tolerance=0), text, mistake)


@init_by_type.case("new linear and convolution layers get He weights and zero biases")
def he_weights(answer: Answer, draw: Draw) -> None:
    body = _pretrained()
    head = _linear(draw)
    twin = nn.Linear(head.in_features, head.out_features)
    model = Block(body=body, conv=_conv(draw), head=nn.Sequential(nn.ReLU(), head), twin=twin)
    _expect_initialised(answer, draw, model, body)


@init_by_type.case("the pretrained part is untouched, wherever it is, frozen or not")
def pretrained_stays(answer: Answer, draw: Draw) -> None:
    model = Block(body=_pretrained().requires_grad_(False), head=nn.Linear(2, 2))
    _expect_kept(answer, draw, model, "body", "body", PRETRAINED_RESET)
    model = Block(first=nn.Linear(2, 2), encoder=Block(old=_pretrained(), new=nn.Linear(2, 2)))
    _expect_kept(answer, draw, model, "encoder.old", "encoder.old", PRETRAINED_RESET)
    _expect_kept(answer, draw, Block(new=nn.Linear(2, 2), old=nn.Linear(2, 2)), "old", "old", PRETRAINED_RESET)


@init_by_type.case("it copes with subclasses, containers, frozen layers and missing biases")
def any_new_layer(answer: Answer, draw: Draw) -> None:
    body = _pretrained()
    block = ConvBlock(conv=_conv(draw, bias=False), relu=nn.ReLU())
    encoder = Block(body=body, body_extra=_linear(draw, bias=False).requires_grad_(False))
    _expect_initialised(answer, draw, Block(block=block, encoder=encoder, head=_linear(draw, Head)), body)


@init_by_type.case("modules of other types are untouched")
def others_stay(answer: Answer, draw: Draw) -> None:
    others = Block(words=nn.Embedding(3, 2), line=nn.Conv1d(2, 2, 2), norm=nn.BatchNorm2d(2))
    model = Block(body=_pretrained(), others=others, head=nn.Linear(2, 2))
    _expect_kept(answer, draw, model, "body", "others", OTHER_MODULE_CHANGED)


@init_by_type.case("it returns the model, and the parameters keep their dtype and device")
def returns_the_model(answer: Answer, draw: Draw) -> None:
    body = nn.Linear(2, 2)
    model = draw.module(Block(body=body, conv=nn.Conv2d(1, 2, 2), head=small_linear(draw)))
    expect_returns_model(answer, model, body)
    expect_model_follows_device(answer, model, body)
    model = Block(body=nn.Linear(2, 2), conv=nn.Conv2d(1, 2, 2), head=small_linear(draw))
    run(answer, model.to(draw.device_for(torch.float64)).double(), model.body)
    for name, parameter in model.named_parameters():
        expect(parameter.dtype == torch.float64, f"`{name}` had dtype torch.float64, and now has {parameter.dtype}.")
