"""Replacing a layer in the middle of training."""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.optim import SGD

from autograder.checking import Answer, Draw, Exercise, Mistake, expect, expect_close, expect_type
from autograder.lessons import mistakes as shared
from autograder.lessons.parameters.mistakes import DOTTED_ATTRIBUTE, NAME_WITH_DOTS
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
MOMENTUM_LOST = shared.MOMENTUM_LOST
OTHER_SETTINGS = Mistake(
    "other-settings",
    "The new parameters train with other settings.",
    "A new group takes each setting that you leave out from those that the optimizer was built with.",
)
COMPARED_BY_VALUE = Mistake(
    "compared-by-value",
    "You compared tensors by their values.",
    "`tensor in a_list` uses `==`, which compares element by element. To ask whether it is the same object, use "
    "`is`, `id(tensor)` or a `set` of tensors.",
)

replace_layer = Exercise(
    "replace_layer",
    errors=NAME_WITH_DOTS
    | {
        HELD_TWICE: "appear in more than one parameter group",
        COMPARED_BY_VALUE: "Boolean value of Tensor with more than one",
    },
    hints=[
        "Split the name at its last dot. The first part names the parent, and the parent of `head` is the model.",
        'Collect what the optimizer holds from `group["params"]`, for each group in `optimizer.param_groups`.',
        "Put those in a `set`, which compares tensors by identity. Give the others to `add_param_group`.",
    ],
)

_WIDTH, _MOMENTUM = 3, 0.9


def _linear() -> nn.Linear:
    return nn.Linear(_WIDTH, _WIDTH)


class _Run:
    """A model and its optimizer, one step into training."""

    def __init__(self, draw: Draw) -> None:
        body = nn.Sequential(_linear(), nn.Tanh(), nn.Sequential(_linear(), nn.Tanh()))
        self.draw, self.model = draw, draw.module(chain(body=body, head=_linear()))
        self.rate = draw.number(0.1, 0.2)
        self.optimizer = SGD(self.model.parameters(), lr=self.rate, momentum=_MOMENTUM)
        self.batch = draw.normal(5, _WIDTH), draw.normal(5, _WIDTH) + 2
        train_on(self.model, self.optimizer, self.batch)
        self.momentum = {p: state["momentum_buffer"].clone() for p, state in self.optimizer.state.items()}

    def replace(self, answer: Answer, name: str, layer: nn.Module) -> object:
        """Calls the answer, and makes sure that the new layer has taken the old one's place."""
        path, _, last = name.rpartition(".")
        parent, old = self.model.get_submodule(path), self.model.get_submodule(name)
        order = list(parent._modules)
        others = {key: module for key, module in self.model.named_modules() if not f"{key}.".startswith(f"{name}.")}
        self.draw.module(layer)
        values = {p: p.detach().clone() for p in [*self.model.parameters(), *layer.parameters()]}

        result = answer(self.model, name, layer, self.optimizer)

        given = f'The check replaced "{name}".'
        evidence = f'{given} The model now has an extra child whose own name is "{name}".'
        expect(not (path and name in self.model._modules), evidence, DOTTED_ATTRIBUTE)
        now = parent._modules.get(last)
        expect(now is not old, f"{given} `get_submodule` still gives the old layer.", OLD_LAYER_STAYS)
        expect(now is layer, f"{given} The module of that name is not the object that was passed as `layer`.")
        found = list(parent._modules)
        moved = {ORDER_CHANGED: found} if sorted(found) == sorted(order) else {}
        expect_close(found, order, "the list of its parent's children", mistakes=moved, given=given)
        tree = {key: module for key, module in self.model.named_modules() if not f"{key}.".startswith(f"{name}.")}
        expect(tree == others, f"{given} Another module was added, removed or replaced too.")
        for key, parameter in self.model.named_parameters():
            expect_close(parameter, values.get(parameter, parameter), f"`{key}` after the call", tolerance=0)
        return result

    def expect_training(self, layer: nn.Module) -> None:
        parameters = dict(self.model.named_parameters())
        held = [id(parameter) for group in self.optimizer.param_groups for parameter in group["params"]]
        new = set(layer.parameters()) - set(self.momentum)
        for name, parameter in parameters.items():
            count, mistake = held.count(id(parameter)), NEW_LAYER_NOT_TRAINED if parameter in new else None
            expect(count > 0, f"`{name}` is not in `optimizer.param_groups`, so it will never move.", mistake)
            expect(count == 1, f"`{name}` is in `optimizer.param_groups` {count} times.", HELD_TWICE)
            expect(parameter.requires_grad, f"`{name}` does not require a gradient.")
            (group,) = (g for g in self.optimizer.param_groups if any(p is parameter for p in g["params"]))
            for key, wanted in (("lr", self.rate), ("momentum", _MOMENTUM)) if parameter in new else ():
                found, what = float(group.get(key, wanted)), f"`{key}` in the group of `{name}`"
                expect_close(found, wanted, what, mistakes={OTHER_SETTINGS: found})

        loss = mse_loss(self.model(self.batch[0]), self.batch[1])
        gradients = torch.autograd.grad(loss, list(parameters.values()))

        def stepped(momentum: float) -> dict[str, Tensor]:
            pairs = zip(parameters.items(), gradients, strict=True)
            return {n: p.detach() - self.rate * (g + momentum * self.momentum.get(p, 0)) for (n, p), g in pairs}

        expected, mistakes = stepped(_MOMENTUM), {MOMENTUM_LOST: stepped(0)}
        train_on(self.model, self.optimizer, self.batch)
        self.momentum = {p: self.optimizer.state[p].get("momentum_buffer", 0) for p in parameters.values()}
        expect_close(parameters, expected, "the model after the next step", mistakes=mistakes)


@replace_layer.case("the new layer takes the old one's place, at any depth")
def takes_the_place(answer: Answer, draw: Draw) -> None:
    for name in ("body.2.0", "body.0", "head"):
        _Run(draw).replace(answer, name, _linear())


@replace_layer.case("it returns the old layer")
def returns_the_old_layer(answer: Answer, draw: Draw) -> None:
    run, name = _Run(draw), draw.choice(["body.0", "body.2.0"])
    old = run.model.get_submodule(name)
    result = expect_type(run.replace(answer, name, _linear()), nn.Module)
    expect(result is old, f'The result is not the module that was at "{name}".')


@replace_layer.case("the new layer trains, and the others keep their momentum")
def trains_on(answer: Answer, draw: Draw) -> None:
    run = _Run(draw)
    for name in ("head", "body.0"):
        run.replace(answer, name, layer := _linear())
        run.expect_training(layer)


@replace_layer.case("the old or the new layer may have no parameters")
def handles_empty_layers(answer: Answer, draw: Draw) -> None:
    run = _Run(draw)
    for name, layer in [("body.1", _linear()), ("body.2.0", nn.Identity())]:
        run.replace(answer, name, layer)
        run.expect_training(layer)


@replace_layer.case("the new layer may contain the old one")
def wraps_the_old_layer(answer: Answer, draw: Draw) -> None:
    run, name = _Run(draw), draw.choice(["head", "body.0"])
    for _ in range(2):  # The second time, the old parameters may be in two groups.
        layer = nn.Sequential(run.model.get_submodule(name), _linear())
        run.replace(answer, name, layer)
        run.expect_training(layer)
