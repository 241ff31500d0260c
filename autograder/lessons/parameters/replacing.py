"""Replacing a layer in the middle of training."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, Optimizer

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    fail,
    new_exercise,
)
from autograder.checking.compare import describe
from autograder.checking.mistakes import INPUT_CHANGED, MODE_CHANGED, PARAMETER_REPLACED, REQUIRES_GRAD_CHANGED
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import DOTTED_ATTRIBUTE, MOMENTUM_LOST
from autograder.lessons.parameters.mistakes import NAME_WITH_DOTS, ONE_PART, SECOND_NAME_FAILS
from autograder.lessons.parameters.models import chain, train_on

OLD_LAYER_STAYS = Mistake(
    "old-layer-stays",
    "The old layer is still in its place.",
    "Assigning to a variable changes only that variable. Set the attribute on the layer's parent.",
)
ORDER_CHANGED = Mistake(
    "order-changed",
    "The layers now run in another order.",
    "A `Sequential` runs its children in the order in which they were added. A name that you delete and set "
    "again goes to the end. Set it without deleting it.",
)
NEW_LAYER_NOT_TRAINED = Mistake(
    "new-layer-not-trained",
    "The optimizer does not hold the new layer's parameters.",
    "An optimizer keeps the tensors that it was given, and never looks at the model again. Add every new parameter "
    "to this one: an optimizer that you build inside the function does not reach the caller.",
)
HELD_TWICE = Mistake(
    "held-twice",
    "You gave the optimizer a parameter that it already holds.",
    "Add only the parameters that are in none of its groups. The new layer may contain old ones.",
)
OTHER_SETTINGS = Mistake(
    "other-settings",
    "The new parameters train with other settings.",
    "A new group takes each setting that you leave out from those that the optimizer was built with. A group that "
    "is already there may have other settings, so do not join it or copy from it.",
)
COMPARED_BY_VALUE = Mistake(
    "compared-by-value",
    "You compared tensors by their values.",
    "`tensor in a_list` uses `==`, which compares element by element. To ask whether it is the same object, use "
    "`is`, `id(tensor)` or a `set` of tensors.",
)
WRONG_LAYER_RETURNED = Mistake(
    "wrong-layer-returned",
    "You do not return the old layer itself.",
    "Get the old module before you replace it, and return that object, not a copy.",
)
NOT_THE_GIVEN_LAYER = Mistake(
    "not-the-given-layer",
    "The module in the old one's place is not `layer` itself.",
    "The caller keeps `layer`, and expects that object to run and to train. Do not copy or wrap it.",
)
OTHER_MODULES_CHANGED = shared.OTHER_MODULE_CHANGED.because(
    "Change one attribute of one parent. The old module may be in use under another name too, and it stays there."
)
VALUES_CHANGED = INPUT_CHANGED.because(
    "`layer` comes with the values that the caller wants. Do not initialise it, or copy the old layer's into it."
)
STILL_USED_DROPPED = Mistake(
    "still-used-dropped",
    "The optimizer lost a parameter that the model still uses.",
    "A parameter of the old layer can be inside the new one, or tied to another layer. It is safe to remove none.",
)
OLD_SETTINGS_CHANGED = Mistake(
    "old-settings-changed",
    "A parameter that was already training has other settings now.",
    "Each group has its own settings, and a scheduler may have changed them. Leave the old parameters in their groups.",
)
OTHERS_ADDED = Mistake(
    "others-added",
    "The optimizer now holds a parameter that it did not hold before, and that is not in `layer`.",
    "The caller may have left it out on purpose. Take the new parameters from `layer`, not from the whole model.",
)
STATE_INHERITED = Mistake(
    "state-inherited",
    "A new parameter starts with optimizer state.",
    "The old layer's momentum belongs to the old values. A new parameter starts with none.",
)

replace_layer = new_exercise(
    "replace_layer",
    errors=NAME_WITH_DOTS
    | ONE_PART
    | {
        HELD_TWICE: "appear in more than one parameter group",
        COMPARED_BY_VALUE: "Boolean value of Tensor with more than one|must match the size of tensor b",
    },
    hints=[
        "Split the name at its last dot. The first part names the parent, and the parent of `head` is the model.",
        'Collect what the optimizer holds from `group["params"]`, for each group in `optimizer.param_groups`.',
        "Put those in a `set`, which compares tensors by identity. Give the others to `add_param_group`.",
    ],
)


def _settings(optimizer: Optimizer) -> dict[Tensor, dict[str, Any]]:
    return {
        p: {key: group.get(key) for key in optimizer.defaults}
        for group in optimizer.param_groups
        for p in group["params"]
    }


def _tree(model: nn.Module, without: str) -> dict[str, nn.Module]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if not f"{name}.".startswith(f"{without}.")}


class _Run:
    """A model and its optimizer, one step into training."""

    def __init__(self, draw: Draw, adam: bool = False) -> None:
        self.draw, self.width = draw, draw.integer(2, 4)
        squash = nn.Tanh()
        inner = nn.Sequential(self.linear(), squash if draw.awkward else nn.Tanh(), nn.Sequential(self.linear()))
        self.model = draw.module(chain(body=nn.Sequential(self.linear(), squash, inner), head=self.linear()))
        held = list(self.model.parameters())
        groups: list[dict[str, Any]] = [{"params": held}]
        if draw.awkward:
            # No group has the settings that the optimizer was built with, and one parameter is in no group.
            self.model.register_parameter("spare", nn.Parameter(draw.normal(1)))
            groups = [{"params": held[::2], "lr": 0.03}, {"params": held[1::2], "lr": 0.05, "weight_decay": 0}]
            squash.eval()
        rate = draw.number(0.1, 0.2)
        self.optimizer = (
            Adam(groups, rate, (0.8, 0.9), weight_decay=0.02) if adam else SGD(groups, rate, 0.9, weight_decay=0.02)
        )
        self.defaults = dict(self.optimizer.defaults)
        self.batch = draw.normal(5, self.width), draw.normal(5, self.width) + 2
        train_on(self.model, self.optimizer, self.batch)

    def linear(self, bias: bool = True) -> nn.Linear:
        return nn.Linear(self.width, self.width, bias)

    def replace(self, answer: Answer, name: str, layer: nn.Module) -> object:
        """Calls the answer, and makes sure that the new layer has taken the old one's place."""
        path, _, last = name.rpartition(".")
        parent, old = self.model.get_submodule(path), self.model.get_submodule(name)
        order, others = list(parent._modules), _tree(self.model, name)
        self.draw.module(layer)
        values = {p: (p.detach().clone(), p.requires_grad) for p in [*self.model.parameters(), *layer.parameters()]}
        modes = {key: module.training for key, module in others.items()}

        result = answer(self.model, name, layer, self.optimizer)

        given = f'The check replaced "{name}".'
        evidence = f'{given} The model now has an extra child whose own name is "{name}".'
        expect(not (path and name in self.model._modules), evidence, DOTTED_ATTRIBUTE)
        now = parent._modules.get(last)
        expect(now is not old, f"{given} `get_submodule` still gives the old layer.", OLD_LAYER_STAYS)
        evidence = f"{given} The module of that name is not the object that was passed as `layer`."
        expect(now is layer, evidence, NOT_THE_GIVEN_LAYER if now is not None else None)
        found = list(parent._modules)
        moved = {ORDER_CHANGED if sorted(found) == sorted(order) else OTHER_MODULES_CHANGED: found}
        expect_close(found, order, "the list of its parent's children", mistakes=moved, given=given)
        evidence = f"{given} Another module was added, removed or replaced too."
        expect(_tree(self.model, name) == others, evidence, OTHER_MODULES_CHANGED)
        for key, module in others.items():
            evidence = f"{given} `model{key and '.'}{key}.training` was {modes[key]}, and now is not."
            expect(module.training == modes[key], evidence, MODE_CHANGED)
        for key, parameter in self.model.named_parameters():
            expect(parameter in values, f"{given} `{key}` is not the object that it was.", PARAMETER_REPLACED)
            value, trains = values[parameter]
            expect(torch.equal(parameter, value), f"{given} `{key}` has other values now.", VALUES_CHANGED)
            evidence = f"{given} `{key}.requires_grad` was {trains}, and now is not."
            expect(parameter.requires_grad == trains, evidence, REQUIRES_GRAD_CHANGED)
        return result

    def replace_and_train(self, answer: Answer, name: str, layer: nn.Module) -> None:
        optimizer, before = self.optimizer, _settings(self.optimizer)
        state = {p: {key: value.clone() for key, value in one.items()} for p, one in optimizer.state.items()}
        self.replace(answer, name, layer)
        after, inside = _settings(optimizer), set(layer.parameters())
        held = [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]
        parameters = dict(self.model.named_parameters())
        for key, parameter in parameters.items():
            count = held.count(id(parameter))
            if parameter in before or (parameter in inside and parameter.requires_grad):
                mistake = STILL_USED_DROPPED if parameter in before else NEW_LAYER_NOT_TRAINED
                expect(count, f"`{key}` is not in `optimizer.param_groups`, so it will never move.", mistake)
            expect(count < 2, f"`{key}` is in `optimizer.param_groups` {count} times.", HELD_TWICE)
        for key, parameter in parameters.items():
            now = optimizer.state.get(parameter, {})
            is_blank = not any(torch.as_tensor(value).any() for value in now.values() if value is not None)
            if parameter in state:
                lost = {MOMENTUM_LOST: now} if is_blank else {}
                expect_close(now, state[parameter], f"the optimizer's state for `{key}`", mistakes=lost, tolerance=0)
            else:
                expect(is_blank, f"`optimizer.state` has values for `{key}`.", STATE_INHERITED)
        for key, parameter in parameters.items():
            if parameter in after:
                expect(parameter in before or parameter in inside, f"`{key}` was in no group.", OTHERS_ADDED)
                found, mistake = after[parameter], OLD_SETTINGS_CHANGED if parameter in before else OTHER_SETTINGS
                if found != (wanted := before.get(parameter, self.defaults)):
                    expect_close(found, wanted, f"the group of `{key}`", mistakes={mistake: found})
        train_on(self.model, optimizer, self.batch)


@replace_layer.case("the new layer takes the old one's place, at any depth")
def takes_the_place(answer: Answer, draw: Draw) -> None:
    run = _Run(draw)
    for name in ("body.2.0", "body.0", "head", "body.2.2.0", "body.2.2"):
        run.replace(answer, name, run.linear())


@replace_layer.case("it returns the old layer")
def returns_the_old_layer(answer: Answer, draw: Draw) -> None:
    run, name = _Run(draw), draw.choice(["body.0", "body.2.0"])
    old = run.model.get_submodule(name)
    result = run.replace(answer, name, layer := run.linear())
    found = "the new layer" if result is layer else describe(result)
    expect(result is old, f'The result is {found}, and not the module that was at "{name}".', WRONG_LAYER_RETURNED)


@replace_layer.case("the new layer may contain the old one")
def wraps_the_old_layer(answer: Answer, draw: Draw) -> None:
    run, name = _Run(draw), draw.choice(["head", "body.0"])
    for _ in range(2):  # The second time, some of the old parameters are in the added group.
        layer = nn.Sequential(run.model.get_submodule(name), run.linear())
        layer.register_parameter("unused", nn.Parameter(draw.normal(1)))  # It never gets optimizer state.
        run.replace_and_train(answer, name, layer)


@replace_layer.case("the new layer trains, and the others keep their momentum and their settings")
def trains_on(answer: Answer, draw: Draw) -> None:
    run = _Run(draw)
    run.replace_and_train(answer, "head", run.linear())
    layer = nn.Sequential(nn.Sequential(run.linear(bias=False), nn.PReLU()), run.linear())
    layer.get_parameter("1.weight").requires_grad = False
    run.replace_and_train(answer, "body.0", layer)


@replace_layer.case("the old or the new layer may have no parameters")
def handles_empty_layers(answer: Answer, draw: Draw) -> None:
    run = _Run(draw, adam=True)
    # An empty container counts as false in an `if`.
    for name, layer in [("body.1", run.linear()), ("body.2.0", nn.Sequential())]:
        run.replace_and_train(answer, name, layer)


@replace_layer.case("a layer or a weight may also be in use elsewhere in the model")
def handles_sharing(answer: Answer, draw: Draw) -> None:
    run = _Run(draw)
    tied = draw.module(run.linear())
    tied.weight = run.model.get_parameter("body.0.weight")
    run.replace_and_train(answer, "head", tied)
    run.replace_and_train(answer, "head", run.linear())
    try:
        run.replace(answer, "body.2.1", nn.Identity())
    except KeyError as error:
        fail(
            f'"body.1" and "body.2.1" are one module. Replacing the second raised KeyError: {error}.', SECOND_NAME_FAILS
        )
