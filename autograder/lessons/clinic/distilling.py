"""distil.

Fault 1 needs a student that ranks the classes unlike its teacher. Fault 2 needs an adapter with parameters and a
second batch. Fault 3 needs a teacher that works in place.
"""

import copy
from collections import OrderedDict
from functools import partial

import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Exercise, Mistake, expect_close, expect_no_hooks_left, expect_unchanged
from autograder.lessons.clinic.common import (
    CLASSES,
    PIXELS,
    TOLERANCE,
    WIDTH,
    State,
    expect_state,
    gradients,
    images,
    sgd,
    still_works,
)
from autograder.lessons.oracles import state_of, update

WRONG_CLASSES = Mistake(
    "own-top-k",
    "The student learns how high the teacher's best scores are, but not which classes they belong to.",
    "With your loss, a student that gives the teacher's scores to the wrong classes has made no error.",
)
ADAPTER_OVERSHOOTS = Mistake(
    "adapter-not-cleared",
    "The first update is right. After it, the adapter's updates go wrong.",
    "Your weights are exactly what comes out if each update of the adapter also follows all the earlier batches.",
)
WRONG_TARGET = Mistake(
    "activation-overwritten",
    "The adapter is learning something other than the output of `layer`.",
    "Your weights are exactly what comes out if its target is a value from a little later in the teacher.",
)

classes = Exercise(
    "distil",
    part=1,
    hints=[
        "The loss falls and the answers are wrong, so a wrong student can have a low loss. Find such a student.",
        "Work out the first term by hand for the teacher's scores `[9, 5, 0]`, the student's `[0, 5, 9]` and "
        "`k = 2`. Then see what the program's lines give.",
        "Lesson 4: `topk` also returns indices. Use the teacher's indices to pick the student's scores.",
    ],
)
adapter_updates = Exercise(
    "distil",
    part=2,
    hints=[
        "Measure the gradients of the student and of the adapter separately. Which one makes the big waves?",
        "Just before `backward()`, list the parameters of the optimizer whose `.grad` is not `None`.",
        "Lesson 1: a module clears its own parameters. This optimizer holds those of two modules.",
    ],
)
targets = Exercise(
    "distil",
    part=3,
    hints=[
        "In the right-hand plot, which values does the adapter fail to learn? What in the teacher changes them?",
        "Print the smallest value of the layer's output inside the hook, and again where the loss uses it.",
        "Lesson 5: a detached tensor shares its memory with the original, and later layers may work in place.",
    ],
)
PARTS = [classes, adapter_updates, targets]


class _SkipConnection(nn.Module):
    """Works in place with no `inplace` flag, as a residual block does."""

    def forward(self, hidden: Tensor) -> Tensor:
        hidden += hidden.roll(1, dims=1).cos()
        return hidden


def _head(draw: Draw, order: list[int]) -> nn.Linear:
    """Its inputs lie in [-1, 1] and its biases far apart, so it ranks the classes by `order` for every image."""
    head = nn.Linear(WIDTH, CLASSES)
    with torch.no_grad():
        head.weight.mul_(0.5)
        head.bias.copy_(3.0 * torch.tensor(order) - 20 + draw.number(0, 0.5))
    return head


class _Problem:
    def __init__(
        self, draw: Draw, batches: int, adapter: bool = True, agree: bool = True, after: nn.Module | None = None
    ) -> None:
        order = draw.shuffled(range(CLASSES))
        parts = OrderedDict[str, nn.Module](
            # The layer does not get the pixels themselves, so calling it on them gives another output.
            first=nn.Sequential(nn.Flatten(), nn.Linear(PIXELS, PIXELS)),
            layer=nn.Linear(PIXELS, WIDTH),
            after=after or nn.Identity(),
            norm=nn.BatchNorm1d(WIDTH),
            head=nn.Sequential(nn.Tanh(), _head(draw, order)),
        )
        self.teacher = draw.module(nn.Sequential(parts))
        with torch.no_grad():
            # Some outputs of the layer are then negative for every image, and some positive.
            self.teacher[1].get_parameter("bias").copy_(torch.linspace(-2, 2, WIDTH))
        body = nn.Sequential(nn.Flatten(), nn.Linear(PIXELS, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh())
        head = _head(draw, order if agree else [(rank + 1) % CLASSES for rank in order])
        student = nn.Sequential(OrderedDict(body=body, head=head))
        bridge = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)) if adapter else nn.Identity()
        # The adapter comes first, so that a message shows its weights if they are wrong.
        self.learners = draw.module(nn.ModuleDict({"adapter": bridge, "student": student})).eval()
        self.batches = [images(draw, size) for size in draw.sizes(batches, low=7, high=12)]
        self.rate = draw.number(0.03, 0.05)
        self.k = draw.integer(2, 4)

    def oracle(self, own_ranking: bool = False, stale: bool = False, late: bool = False) -> tuple[State, list[float]]:
        learners, teacher = copy.deepcopy(self.learners).train(), copy.deepcopy(self.teacher).eval()
        body, head = learners["student"].children()
        optimizer = sgd(self.rate, learners)
        in_adapter = [name.startswith("adapter.") for name, _ in learners.named_parameters()]
        losses: list[float] = []
        used: list[Tensor] = []
        for x in self.batches:
            with torch.no_grad():
                wanted, target = teacher(x), teacher[1](teacher[0](x))
                target = teacher[2](target) if late else target
            features = body(x)
            scores = head(features)
            if own_ranking:
                scores, wanted = scores.sort().values, wanted.sort().values
            chosen = (wanted[:, None, :] > wanted[:, :, None]).sum(2) < self.k
            loss = (scores - wanted)[chosen].square().mean() + (learners["adapter"](features) - target).square().mean()
            new = gradients(loss, optimizer)
            used = [g + used[i] if stale and used and in_adapter[i] else g for i, g in enumerate(new)]
            update(optimizer, used)
            losses.append(loss.item())
        return state_of(learners), losses

    def signature(self, **fault: bool) -> State:
        return self.oracle(**fault)[0]

    def expect_training(self, answer: Answer, given: str, mistakes: dict[Mistake, object] | None = None) -> None:
        learners, teacher = copy.deepcopy(self.learners), copy.deepcopy(self.teacher)
        teacher[1].register_forward_hook(lambda *_: None)
        optimizer, batches = sgd(self.rate, learners), [x.clone() for x in self.batches]
        with expect_unchanged(teacher=teacher), expect_no_hooks_left(teacher):
            result = answer(learners["student"], learners["adapter"], teacher, teacher[1], optimizer, batches, self.k)
        expected, losses = self.oracle()
        expect_state(learners, expected, given, mistakes, "the trained modules")
        expect_close(result, losses, tolerance=TOLERANCE)


@still_works(PARTS, "one batch, with a student that is already close to its teacher")
def one_batch(answer: Answer, draw: Draw) -> None:
    _Problem(draw, 1).expect_training(answer, "There was one batch.")


@still_works(PARTS, "several batches, with `nn.Identity()` as the adapter")
def no_adapter(answer: Answer, draw: Draw) -> None:
    _Problem(draw, 2, adapter=False).expect_training(answer, "There were two batches.")


@classes.case("a student that disagrees with its teacher")
def disagrees(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, 1, agree=False)
    mistakes: dict[Mistake, object] = {WRONG_CLASSES: partial(problem.signature, own_ranking=True)}
    problem.expect_training(answer, f"There was one batch, and `k` was {problem.k}.", mistakes)


@adapter_updates.case("several batches, with an adapter that has parameters")
def several_batches(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, 3)
    mistakes: dict[Mistake, object] = {ADAPTER_OVERSHOOTS: partial(problem.signature, stale=True)}
    problem.expect_training(answer, "There were three batches.", mistakes)


def _expect_target(answer: Answer, draw: Draw, after: nn.Module) -> None:
    problem = _Problem(draw, 1, after=after)
    problem.expect_training(answer, "There was one batch.", {WRONG_TARGET: partial(problem.signature, late=True)})


@targets.case("a teacher with a ReLU, like the one in the symptom")
def relu_teacher(answer: Answer, draw: Draw) -> None:
    _expect_target(answer, draw, nn.ReLU(inplace=True))


@targets.case("a teacher with a skip connection")
def skip_teacher(answer: Answer, draw: Draw) -> None:
    _expect_target(answer, draw, _SkipConnection())
