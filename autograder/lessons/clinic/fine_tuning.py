"""fine_tune. Fault 1 needs a backbone that `init` affects, fault 2 one that has modes, fault 3 one with gradients."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, fail, matches, new_exercise
from autograder.lessons.awkward import SteadyDropout
from autograder.lessons.clinic.common import (
    WIDTH,
    classes_in,
    copies,
    descend,
    expect_state,
    labelled,
    new_fault,
    still_works,
)
from autograder.lessons.clinic.updates import TOLERANCE, Run, first_difference, recorded

FROZEN_WEIGHTS_MOVE = Mistake(
    "frozen-weights-move",
    "The backbone's parameters move a little further with every update.",
    "They move in the same direction each time, and that direction does not depend on the batches.",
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
BACKBONE_PUT_BACK = Mistake(
    "backbone-put-back",
    "The backbone ends as it began, but it had other weights while the head trained.",
    "So the head learned from features that the backbone no longer gives. Putting it back only hides the symptom.",
)
_INIT_MISSED = new_fault("`init` must get the head itself and every module below it, of any type and at any depth.")
_BACKBONE_TRAINS = new_fault("The backbone must not change. Look at what is frozen, and at what the optimizer holds.")
_DECAYS = new_fault("The description gives SGD a rate and a momentum, and no other setting.")
_WRONG_LOSSES = new_fault("The updates are right. Return one Python float for each batch, from before its update.")

start = new_exercise(
    "fine_tune",
    part=1,
    hints=[
        "Call the program with an empty list of batches. Is the backbone still the same?",
        "Pass an `init` that only prints its module. Which modules does it get?",
        "Lesson 6: `apply` visits everything below the module that you call it on, frozen or not.",
    ],
)
statistics = new_exercise(
    "fine_tune",
    part=2,
    hints=[
        "Which tensors of the backbone change although they are not parameters? What changes such tensors?",
        "Print `model.backbone.training` inside the loop.",
        "Lesson 2: `train()` and `eval()` reach every submodule, and the later call wins.",
    ],
)
drift = new_exercise(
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


class _Model(nn.Module):
    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.head, self.backbone = head, backbone

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.backbone(x))


class _Problem:
    """The backbone is a convolution, which `init` leaves alone, and then `extra`, one level further down."""

    def __init__(self, draw: Draw, *extra: nn.Module, sizes: Sequence[int] = (), bare_head: bool = False) -> None:
        classes = classes_in(draw)
        backbone = nn.Sequential(nn.Conv2d(1, WIDTH, 8), nn.Flatten(), nn.Sequential(*extra, nn.Tanh()))
        head: nn.Module = nn.Linear(WIDTH if bare_head else _HIDDEN, classes)
        if not bare_head:
            first = nn.Sequential(nn.Linear(WIDTH, _HIDDEN), nn.BatchNorm1d(_HIDDEN), nn.Tanh(), SteadyDropout(0.25))
            head = nn.Sequential(first, head)
        self.model = draw.module(_Model(backbone, head)).eval()
        self.batches = labelled(draw, *(sizes or draw.sizes(2, 7, 11)))
        self.rate = draw.number(0.05, 0.1)
        self._fresh = draw.normal(classes, WIDTH)
        self._visited: list[nn.Module] = []
        _leave_gradients(draw, head)

    def _init(self, module: nn.Module) -> None:
        """It uses no random numbers, so the order of the calls does not matter."""
        self._visited.append(module)
        if isinstance(module, nn.Linear):
            with torch.no_grad():
                module.weight.copy_(self._fresh[: module.out_features, : module.in_features])
                module.bias.fill_(0.1)

    def _oracle(self) -> tuple[Run, list[float]]:
        with torch.no_grad():
            was_training = self.model.backbone.training
            features = [self.model.backbone.eval()(x) for x, _ in self.batches]
            self.model.backbone.train(was_training)
        head = copy.deepcopy(self.model.head).train()
        for module in head.modules():
            self._init(module)
        optimizer, losses = SGD(head.parameters(), lr=self.rate, momentum=0.9), []
        with recorded(head) as run:
            for x, (_, y) in zip(features, self.batches, strict=True):
                descend(optimizer, loss := cross_entropy(head(x), y))
                losses.append(loss.item())
        return run, losses

    def expect_fine_tuning(self, answer: Answer, given: str, as_before: bool = False) -> None:
        model, (right, losses) = self.model, self._oracle()
        in_training: list[str] = []

        def note_mode(module: nn.Module, _: object) -> None:
            if module.training:
                in_training.append(type(module).__name__)

        for module in model.backbone.modules():
            if isinstance(module, nn.BatchNorm1d | nn.Dropout | nn.RReLU):
                module.register_forward_pre_hook(note_mode)
        with recorded(model.backbone) as backbone, recorded(model.head) as head:
            result = answer(model, self._init, copies(self.batches), self.rate)

        def same_weights(state: dict[str, Tensor]) -> bool:
            return all(matches(state.get(n), backbone.start.get(n), 0) for n, _ in model.backbone.named_parameters())

        def name_for_backbone() -> Mistake | None:
            if as_before:
                return _BACKBONE_TRAINS
            return BUFFERS_MOVED if in_training and same_weights(backbone.end) else None

        def name_for_head() -> Mistake | None:
            if as_before:
                return new_fault(first_difference(head, right))
            return None if all(same_weights(step.state) for step in backbone.steps) else BACKBONE_PUT_BACK

        expect_state(backbone, backbone.start, given, name_for_backbone, "the backbone")
        if as_before:
            for name, module in model.head.named_modules(prefix="head"):
                evidence = f"`init` was never called on `{name}`, which is a {type(module).__name__}."
                expect(module in self._visited, evidence, _INIT_MISSED)
            for step in head.steps:  # A usual value is too small to show in the weights of a short run.
                decay = step.settings["weight_decay"]
                expect(not decay, f"The optimizer has the weight decay {decay}.", _DECAYS)
        if in_training and not matches(head.end, right.end, TOLERANCE):
            fail(f"{given} Its {in_training[0]} layer ran in training mode.", FEATURES_DIFFER)
        head.start = right.start  # The updates start from what `init` wrote.
        expect_state(head, right.end, f"{given} The backbone ends as it began.", name_for_head, "the head")
        expect_close(result, losses, tolerance=TOLERANCE, mistakes={_WRONG_LOSSES: result} if as_before else {})


def _leave_gradients(draw: Draw, module: nn.Module) -> None:
    for parameter in module.parameters():
        parameter.grad = draw.uniform(parameter.numel(), low=0.5, high=1.0).view_as(parameter)


@still_works(PARTS, "the head starts again and learns, on a backbone of one convolution")
def simple_backbone(answer: Answer, draw: Draw) -> None:
    given = "The model came in evaluation mode, with old gradients in its head."
    _Problem(draw, sizes=[9, 8, 10]).expect_fine_tuning(answer, given, as_before=True)


@still_works(PARTS, "a head of one layer, with a single image and with no batches")
def smallest_runs(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, sizes=[1], bare_head=True)
    problem.expect_fine_tuning(answer, "There was one batch of one image.", as_before=True)
    problem.batches = []
    problem.expect_fine_tuning(answer, "There were no batches.", as_before=True)


@start.case("a backbone with a linear layer")
def linear_layer(answer: Answer, draw: Draw) -> None:
    given = "The backbone has a convolution and a linear layer."
    _Problem(draw, nn.Linear(WIDTH, WIDTH)).expect_fine_tuning(answer, given)


@statistics.case("a backbone with BatchNorm")
def batch_norm(answer: Answer, draw: Draw) -> None:
    given = "The backbone has a convolution and a BatchNorm layer."
    _Problem(draw, nn.BatchNorm1d(WIDTH)).expect_fine_tuning(answer, given)


@statistics.case("a backbone with Dropout and other random layers")
def dropout(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, nn.Dropout(0.5), nn.RReLU(0.1, 0.9), sizes=[draw.size(7, 11)])
    with torch.no_grad():
        problem.model.backbone.get_parameter("0.bias")[:2] = -1.5  # RReLU is random only for negative inputs.
    problem.model.train()
    problem.expect_fine_tuning(answer, "The backbone has a convolution, a Dropout layer and an RReLU layer.")


@drift.case("a model that comes straight from training")
def straight_from_training(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw)
    _leave_gradients(draw, problem.model.train().backbone)
    problem.model.backbone.get_parameter("0.bias").requires_grad_(False)
    problem.expect_fine_tuning(answer, "The model came straight from a training loop.")
