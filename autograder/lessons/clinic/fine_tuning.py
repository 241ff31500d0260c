"""fine_tune. Fault 1 needs a backbone that `init` affects, fault 2 one that has modes, fault 3 one with gradients."""

import copy
from collections import OrderedDict

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from autograder.checking import Answer, Draw, Exercise, Mistake, expect, expect_close, fail, matches
from autograder.lessons.clinic.common import (
    CLASSES,
    TOLERANCE,
    WIDTH,
    State,
    copies,
    expect_state,
    gradients,
    labelled,
    sgd,
    still_works,
)
from autograder.lessons.oracles import state_of, update

BACKBONE_RESET = Mistake(
    "backbone-initialised",
    "A layer of the backbone has lost what it had learned.",
    "Its new values are not the result of training: they have nothing to do with its old ones.",
)
BUFFERS_MOVED = Mistake(
    "backbone-statistics-drift",
    "The backbone's parameters stay, but other tensors in it follow the new data.",
    "No optimizer holds those tensors, and yet they change with every batch.",
)
FEATURES_DIFFER = Mistake(
    "backbone-in-training-mode",
    "The backbone ends as it began, but a layer in it ran in training mode.",
    "In that mode the layer gives other outputs, so the head learned from the wrong features.",
)
BACKBONE_DRIFTS = Mistake(
    "frozen-weights-move",
    "The backbone's parameters move a little further with every update.",
    "They move in the same direction each time, and that direction does not depend on the batches.",
)

start = Exercise(
    "fine_tune",
    part=1,
    hints=[
        "Call the program with an empty list of batches. Is the backbone still the same?",
        "Pass an `init` that only prints its module. Which modules does it get?",
        "Lesson 6: `apply` visits everything below the module that you call it on, frozen or not.",
    ],
)
statistics = Exercise(
    "fine_tune",
    part=2,
    hints=[
        "Which tensors of the backbone change although they are not parameters? What changes such tensors?",
        "Print `model.backbone.training` inside the loop.",
        "Lesson 2: `train()` and `eval()` reach every submodule, and the later call wins.",
    ],
)
drift = Exercise(
    "fine_tune",
    part=3,
    hints=[
        "This fault shows only with a model that comes straight from training. What does such a model still hold?",
        "Just before `step()`, print the `.grad` of a frozen parameter. Who should have cleared it?",
        "Lesson 1: an optimizer moves every parameter that it holds whose `.grad` is not `None`. Compare what "
        "this optimizer holds with what the loop clears.",
    ],
)
PARTS = [start, statistics, drift]

_HIDDEN = 4


class _Problem:
    """The backbone is a convolution, which `init` leaves alone, and then `extra`, one level further down."""

    def __init__(self, draw: Draw, *extra: nn.Module, training: bool = False, old_gradients: bool = False) -> None:
        backbone = nn.Sequential(nn.Conv2d(1, WIDTH, 8), nn.Flatten(), nn.Sequential(*extra, nn.Tanh()))
        first = nn.Sequential(nn.Linear(WIDTH, _HIDDEN), nn.BatchNorm1d(_HIDDEN), nn.Tanh())
        head = nn.Sequential(first, nn.Linear(_HIDDEN, CLASSES))
        self.model = draw.module(nn.Sequential(OrderedDict(backbone=backbone, head=head))).train(training)
        self.batches = labelled(draw, 9, 8, 10)
        self.rate = draw.number(0.05, 0.1)
        self._fresh = draw.normal(CLASSES, WIDTH)
        self.old_gradients = {
            name: draw.uniform(*parameter.shape, low=0.5, high=1.0)
            for name, parameter in self.model.named_parameters()
            if old_gradients or name.startswith("head.")
        }

    def init(self, module: nn.Module) -> None:
        """It uses no random numbers, so the order of the calls does not matter."""
        if isinstance(module, nn.Linear):
            with torch.no_grad():
                module.weight.copy_(self._fresh[: module.out_features, : module.in_features])
                module.bias.fill_(0.1)

    def _head(self) -> tuple[State, list[float]]:
        model = copy.deepcopy(self.model)
        backbone, head = model[0].eval(), model[1].train()
        for module in head.modules():
            self.init(module)
        optimizer = sgd(self.rate, head)
        losses = []
        for x, y in self.batches:
            loss = cross_entropy(head(backbone(x).detach()), y)
            update(optimizer, gradients(loss, optimizer))
            losses.append(loss.item())
        return state_of(head), losses

    def backbone_after_init(self) -> State:
        return state_of(copy.deepcopy(self.model[0]).apply(self.init))

    def backbone_after_training_mode(self) -> State:
        backbone = copy.deepcopy(self.model[0]).train()
        for x, _ in self.batches:
            backbone(x)
        return state_of(backbone)

    def backbone_after_old_gradients(self) -> State:
        backbone = copy.deepcopy(self.model[0])
        optimizer = sgd(self.rate, backbone)
        for _ in self.batches:
            update(optimizer, [self.old_gradients[name] for name, _ in backbone.named_parameters("backbone")])
        return state_of(backbone)

    def expect_fine_tuning(self, answer: Answer, given: str, mistakes: dict[Mistake, object] | None = None) -> None:
        model = copy.deepcopy(self.model)
        for name, gradient in self.old_gradients.items():
            model.get_parameter(name).grad = gradient.clone()
        visited: list[nn.Module] = []
        in_training: list[str] = []

        def init(module: nn.Module) -> None:
            visited.append(module)
            self.init(module)

        def note_mode(module: nn.Module, _: object) -> None:
            if module.training:
                in_training.append(type(module).__name__)

        for module in model[0].modules():
            if isinstance(module, nn.BatchNorm1d | nn.Dropout):
                module.register_forward_pre_hook(note_mode)
        result = answer(model, init, copies(self.batches), self.rate)
        expect_state(model[0], state_of(self.model[0]), given, mistakes, "the backbone")
        head, losses = self._head()
        if not matches(state_of(model[1]), head, TOLERANCE):
            for name, module in model[1].named_modules(prefix="head"):
                missed = isinstance(module, nn.Linear) and module not in visited
                expect(not missed, f"The head has several layers. `init` was never called on `{name}`, a linear layer.")
            if in_training:
                fail(f"{given} Its {in_training[0]} layer ran in training mode.", FEATURES_DIFFER)
        expect_state(model[1], head, f"{given} The backbone ends as it began.", what="the head")
        expect_close(result, losses, tolerance=TOLERANCE)


@still_works(PARTS, "the head starts again and learns, on a backbone of one convolution")
def simple_backbone(answer: Answer, draw: Draw) -> None:
    given = "The model came in evaluation mode, with old gradients in its head."
    _Problem(draw).expect_fine_tuning(answer, given)


@start.case("a backbone with a linear layer")
def linear_layer(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, nn.Linear(WIDTH, WIDTH))
    given = "The backbone has a convolution and a linear layer."
    problem.expect_fine_tuning(answer, given, {BACKBONE_RESET: lambda: problem.backbone_after_init()})


@statistics.case("a backbone with BatchNorm")
def batch_norm(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, nn.BatchNorm1d(WIDTH))
    given = "The backbone has a convolution and a BatchNorm layer."
    problem.expect_fine_tuning(answer, given, {BUFFERS_MOVED: lambda: problem.backbone_after_training_mode()})


@statistics.case("a backbone with Dropout")
def dropout(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, nn.Dropout(0.5), training=True)
    problem.expect_fine_tuning(answer, "The backbone has a convolution and a Dropout layer.")


@drift.case("a model that comes straight from training")
def straight_from_training(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, training=True, old_gradients=True)
    given = "The model came straight from a training loop."
    problem.expect_fine_tuning(answer, given, {BACKBONE_DRIFTS: lambda: problem.backbone_after_old_gradients()})
