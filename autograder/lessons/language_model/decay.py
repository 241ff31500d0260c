"""Parameter groups for AdamW, with no decay on biases and norms."""

from typing import Any

from torch import Tensor, nn
from torch.optim import AdamW

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_same_modes,
    expect_same_parameters,
    expect_type,
    expect_unchanged,
    fail,
    new_exercise,
)
from autograder.lessons.language_model.common import gpt2
from autograder.lessons.language_model.merging import with_adapters

DEFAULT_DECAY = Mistake(
    "default-decay-applies",
    "A group does not say what its weight decay is.",
    'It then gets the default of AdamW, which is 0.01 and not 0. Give every group the key "weight_decay".',
)
NORM_DECAYS = Mistake(
    "norm-decays",
    "A parameter of a LayerNorm gets weight decay.",
    'Its gain is called "weight", and the layer may have any name. Look at the class, or at the number of axes.',
)
BIAS_DECAYS = Mistake("bias-decays", "A bias gets weight decay.", "Biases belong in the group with a decay of 0.")
MATRIX_NOT_DECAYED = Mistake(
    "matrix-not-decayed",
    "A matrix gets no weight decay.",
    "Only biases and norms go without. Embeddings, the weight of a `Conv1D`, and `A` and `B` all decay.",
)
OTHER_DECAY = Mistake("other-decay", "The matrices get another decay than `decay`.", "Use the argument as it is.")
NOT_IN_A_GROUP = Mistake(
    "not-in-a-decay-group",
    "A parameter that trains is in none of your groups.",
    "The optimizer would never move it. A search for known classes or names misses some. `parameters()` has them all.",
)
FROZEN_IN_A_GROUP = Mistake(
    "frozen-in-a-decay-group", "A frozen parameter is in one of your groups.", "Test `requires_grad`, in both groups."
)
LISTED_TWICE = Mistake(
    "twice-in-decay-groups",
    "A parameter is in your groups twice.",
    "A loop over the modules meets a tied weight twice, and a module's `parameters()` has those of its children too. "
    "The whole model's `parameters()` gives each one once.",
)
UNORDERED = Mistake(
    "group-is-a-set",
    "A group holds its parameters in a set.",
    "An optimizer refuses that, because it saves its state by position. Use a list.",
)

adamw_groups = new_exercise(
    "adamw_groups",
    hints=[
        "Start from a list of the parameters that train. Then split that list in two.",
        "Names differ from model to model. What do the shapes of a bias and of a LayerNorm's gain have in common?",
    ],
)


def _decays(groups: Any, names: dict[Tensor, str]) -> dict[str, float]:
    found: dict[str, float] = {}
    listed = []
    for group in expect_type(groups, list):
        expect("params" in expect_type(group, dict, "a group"), 'A group has no key "params".')
        expect(not isinstance(group["params"], set), 'Its "params" is a set.', UNORDERED)
        expect("weight_decay" in group, f"A group has only the keys {list(group)}.", DEFAULT_DECAY)
        expect(len(group) == 2, f"A group has the keys {list(group)}; it should have just two.")
        items = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        listed.append(group | {"params": items})
        for item in items:
            # An optimizer also takes pairs of a name and a parameter.
            parameter = expect_type(item[-1] if isinstance(item, tuple) else item, Tensor, 'an item of "params"')
            expect(parameter in names, "A group holds a tensor that is not one of the model's own parameters.")
            expect(names[parameter] not in found, f"That is `{names[parameter]}`.", LISTED_TWICE)
            found[names[parameter]] = group["weight_decay"]
    try:
        AdamW(listed)
    except ValueError as error:
        fail(f"AdamW refuses your groups: {error}")
    return found


def _expect_groups(answer: Answer, model: nn.Module, decay: float) -> None:
    with expect_same_parameters(model), expect_same_modes(model), expect_unchanged(model=model):
        found = _decays(answer(model, decay), {parameter: name for name, parameter in model.named_parameters()})
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            expect(name not in found, f"That is `{name}`.", FROZEN_IN_A_GROUP)
            continue
        expect(name in found, f"That is `{name}`.", NOT_IN_A_GROUP)
        (owner, _, own_name), seen = name.rpartition("."), f"`decay` was {decay}, and `{name}` gets {found[name]}."
        if isinstance(model.get_submodule(owner), nn.LayerNorm):
            expect(found[name] == 0, seen, NORM_DECAYS)
        elif own_name == "bias":
            expect(found[name] == 0, seen, BIAS_DECAYS)
        else:
            expect(found[name] == decay, seen, OTHER_DECAY if found[name] else MATRIX_NOT_DECAYED)


@adamw_groups.case("matrices decay, biases and norms do not, and the tied weight is there once")
def whole_model(answer: Answer, draw: Draw) -> None:
    _expect_groups(answer, gpt2(draw, 1), draw.number(0.11, 0.3))


@adamw_groups.case("frozen parameters are left out, and adapters decay")
def adapters(answer: Answer, draw: Draw) -> None:
    model = with_adapters(draw, gpt2(draw, 1), ["transformer.h.0.attn.c_attn", "lm_head"])
    _expect_groups(answer, model, draw.number(0.02, 0.09))
    for name in ("transformer.ln_f.weight", "transformer.h.0.ln_1.bias", "transformer.h.0.mlp.c_fc.bias"):
        model.get_parameter(name).requires_grad_()
    _expect_groups(answer, model, draw.number(0.02, 0.09))


@adamw_groups.case("a layer's name does not say what it is")
def other_names(answer: Answer, draw: Draw) -> None:
    layers = {"body": nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4)), "unbiased_normal": nn.Linear(4, 1, bias=False)}
    layers["table"] = nn.ParameterDict({"position_bias": draw.normal(1, 1)})
    _expect_groups(answer, draw.module(nn.ModuleDict(layers)), draw.number(0.11, 0.3))


class _Rescale(nn.LayerNorm):
    pass


@adamw_groups.case("norms may be tied or of a subclass, the model may be one layer, and `decay` may be 0")
def unusual_models(answer: Answer, draw: Draw) -> None:
    first, second = _Rescale(4), _Rescale(4, bias=False)
    second.weight = first.weight
    _expect_groups(answer, draw.module(nn.Sequential(first, second, _Rescale(4))), draw.number(0.11, 0.3))
    for decay in (draw.number(0.11, 0.3), 0.0):
        _expect_groups(answer, draw.module(nn.Linear(3, 1)), decay)
