"""distil.

Fault 1 needs a student that ranks the classes unlike its teacher. Fault 2 needs an adapter with parameters and a
second batch. Fault 3 needs a teacher that works in place.
"""

import copy
from collections import OrderedDict

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_no_hooks_left,
    expect_unchanged,
    matches,
    new_exercise,
)
from autograder.lessons.awkward import SteadyDropout
from autograder.lessons.clinic.common import (
    PIXELS,
    classes_in,
    descend,
    expect_state,
    images,
    new_fault,
    sgd,
    still_works,
)
from autograder.lessons.clinic.updates import TOLERANCE, Run, first_difference, recorded

_TEACHER_TRAINS = new_fault("All of the teacher must run in evaluation mode.")
_WRONG_LOSSES = new_fault("The updates are right. Return one Python float for each batch, from before its update.")

classes = new_exercise(
    "distil",
    part=1,
    hints=[
        "The loss falls and the answers are wrong, so a wrong student can have a low loss. Find such a student.",
        "Work out the first term by hand for the teacher's scores `[9, 5, 0]`, the student's `[0, 5, 9]` and "
        "`k = 2`. Then see what the program's lines give.",
        "Lesson 4: `topk` also returns indices. Use the teacher's indices to pick the student's scores.",
    ],
)
adapter_updates = new_exercise(
    "distil",
    part=2,
    hints=[
        "Measure the gradients of the student and of the adapter separately. Which one makes the big waves?",
        "Just before `backward()`, list the parameters of the optimizer whose `.grad` is not `None`.",
        "Lesson 1: a module clears its own parameters. This optimizer holds those of two modules.",
    ],
)
targets = new_exercise(
    "distil",
    part=3,
    hints=[
        "In the right-hand plot, which values does the adapter fail to learn? What in the teacher changes them?",
        "Print the smallest value of the layer's output inside the hook, and again where the loss uses it.",
        "Lesson 5: a detached tensor shares its memory with the original, and later layers may work in place.",
    ],
)
PARTS = [classes, adapter_updates, targets]


_WIDTH = 6


class _SkipConnection(nn.Module):
    """Works in place with no `inplace` flag, as a residual block does."""

    def forward(self, hidden: Tensor) -> Tensor:
        hidden += hidden.roll(1, dims=1).cos()
        return hidden


def _head(draw: Draw, order: list[int]) -> nn.Sequential:
    """Its inputs are small and its biases far apart, so it ranks the classes by `order` for every image."""
    scores = nn.Linear(_WIDTH, len(order))
    with torch.no_grad():
        scores.weight.mul_(0.4)
        scores.bias.copy_(3.0 * torch.tensor(order) - 20 + draw.number(0, 0.5))
    return nn.Sequential(nn.Flatten(), scores)


def _hidden(draw: Draw) -> nn.Module:
    """In an awkward case the hidden values of an image have two axes."""
    return nn.Unflatten(1, (2, _WIDTH // 2)) if draw.awkward else nn.Identity()


class _Teacher(nn.Module):
    """If `reads_pixels`, the first pixels of an image say how it ranks the classes."""

    def __init__(self, draw: Draw, order: list[int], after: nn.Module, reads_pixels: bool) -> None:
        super().__init__()
        linear = nn.Linear(7, _WIDTH)
        with torch.no_grad():
            # Some outputs of the layer are then negative for every image, and some positive.
            linear.bias.copy_(torch.linspace(-2, 2, _WIDTH))
        # The layer does not get the pixels themselves, so it cannot be called on them.
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(PIXELS, 7), nn.Sequential(linear, _hidden(draw)))
        self.after, self.reads_pixels = after, reads_pixels
        self.modal = nn.Sequential(nn.Flatten(), SteadyDropout(0.25) if draw.awkward else nn.BatchNorm1d(_WIDTH))
        self.head = _head(draw, [0] * len(order) if reads_pixels else order)

    def forward(self, x: Tensor) -> Tensor:
        scores = self.head(self.modal(self.after(self.body(x))).tanh())
        return scores + 3 * scores.shape[1] * x.flatten(1)[:, : scores.shape[1]] if self.reads_pixels else scores


class _Problem:
    def __init__(
        self, draw: Draw, sizes: list[int], adapter: bool = True, agree: bool = True, after: nn.Module | None = None
    ) -> None:
        count = classes_in(draw)
        order = draw.shuffled(range(count))
        self.draw = draw
        self.teacher = draw.module(_Teacher(draw, order, after or nn.Identity(), reads_pixels=not agree))
        if draw.awkward:
            body = nn.Sequential(nn.Linear(PIXELS, _WIDTH), nn.Tanh(), SteadyDropout(0.25), _hidden(draw))
            body.get_parameter("0.bias").requires_grad_(False)
            body.register_parameter("spare", nn.Parameter(torch.ones(())))
            bridge = nn.Sequential(nn.Linear(_WIDTH // 2, _WIDTH // 2), SteadyDropout(0.25))
        else:
            body = nn.Sequential(nn.Linear(PIXELS, _WIDTH), nn.BatchNorm1d(_WIDTH), nn.Tanh())
            bridge = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.BatchNorm1d(_WIDTH))
        student = nn.Sequential(OrderedDict(body=nn.Sequential(nn.Flatten(), body), head=_head(draw, order)))
        # The adapter comes first, so that a message shows its weights if they are wrong.
        learners = nn.ModuleDict({"adapter": bridge if adapter else nn.Identity(), "student": student})
        self.learners = draw.module(learners).eval()
        self.batches = [images(draw, size) for size in sizes]
        for x in [] if agree else self.batches:
            for row, image in enumerate(x):
                # No two images have the same best class, and none has the student's.
                ranks = x.new_tensor([(rank - row - 1) % count for rank in order]) / count
                image[0, :2] = torch.cat([ranks, ranks.new_zeros(16 - count)]).view(2, 8)
        self.rate = draw.number(0.03, 0.05)
        self.k = draw.integer(3, 4)

    def _oracle(self) -> tuple[Run, list[tuple[float, float]]]:
        """Also gives the two errors of each batch."""
        with torch.no_grad():
            targets = [(self.teacher.eval()(x), self.teacher.body(x)) for x in self.batches]
        self.teacher.train()
        learners = copy.deepcopy(self.learners).train()
        body, head = learners["student"].children()
        optimizer, errors = sgd(self.draw, self.rate, learners), []
        with recorded(learners) as run:
            for x, (wanted, target) in zip(self.batches, targets, strict=True):
                features = body(x)
                chosen = (wanted[:, None, :] > wanted[:, :, None]).sum(2) < self.k
                first = (head(features) - wanted)[chosen].square().mean()
                second = (learners["adapter"](features) - target).square().mean()
                descend(optimizer, first + second)
                errors.append((first.item(), second.item()))
        return run, errors

    def expect_training(self, answer: Answer, given: str, as_before: bool = False) -> None:
        learners, teacher, (right, errors) = self.learners, self.teacher, self._oracle()
        layer, modes = teacher.body[2], []
        layer.register_forward_hook(lambda *_: None)
        teacher.modal[1].register_forward_pre_hook(lambda module, _: modes.append(module.training))
        optimizer, batches = sgd(self.draw, self.rate, learners), [x.clone() for x in self.batches]
        with expect_unchanged(teacher=teacher), expect_no_hooks_left(teacher), recorded(learners) as run:
            result = answer(learners["student"], learners["adapter"], teacher, layer, optimizer, batches, self.k)
            if as_before:
                expect(not any(modes), "A layer of the teacher ran in training mode.", _TEACHER_TRAINS)
        losses = [first + second for first, second in errors]
        returned = result if isinstance(result, list) else []

        def name() -> Mistake:
            where = first_difference(run, right, ["student.head", "student.body", "adapter"])
            for number, (yours, (first, second)) in enumerate(zip(returned, errors, strict=False), start=1):
                is_wrong = isinstance(yours, float) and not matches(yours, first + second, TOLERANCE)
                if is_wrong and where.startswith(f"In update {number} "):
                    wanted = f"{first:.4g} for the scores plus {second:.4g} for the adapter"
                    return new_fault(f"{where} Your loss there is {yours:.4g}; it should be {wanted}.")
            if "the gradient of" in where and "not been cleared" not in where:
                where += " The first error trains the head, the second the adapter, and both train the body."
            return new_fault(where)

        expect_state(run, right.end, given, name if as_before else None, "the trained modules")
        expect_close(result, losses, tolerance=TOLERANCE, mistakes={_WRONG_LOSSES: result} if as_before else {})


@still_works(PARTS, "one batch, with a student that is already close to its teacher")
def one_batch(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, [draw.size(7, 9)])
    problem.expect_training(answer, f"There was one batch, and `k` was {problem.k}.", as_before=True)


@still_works(PARTS, "several batches, with `nn.Identity()` as the adapter")
def no_adapter(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, [draw.size(7, 11), 1], adapter=False)
    problem.k = 1
    problem.expect_training(answer, "There were two batches, the second of one image, and `k` was 1.", as_before=True)
    student, adapter, teacher = problem.learners["student"], problem.learners["adapter"], problem.teacher
    with expect_no_hooks_left(teacher):
        result = answer(student, adapter, teacher, teacher.body[2], sgd(draw, 0.1, student), [], 1)
    expect_close(result, [], given="There were no batches.")


@classes.case("a student that disagrees with its teacher")
def disagrees(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, [draw.batch(7, 11)], agree=False)
    given = f"There was one batch, and `k` was {problem.k}. The teacher had other best classes for each image."
    problem.expect_training(answer, given)


@adapter_updates.case("several batches, with an adapter that has parameters")
def several_batches(answer: Answer, draw: Draw) -> None:
    _Problem(draw, draw.sizes(3, 7, 11)).expect_training(answer, "There were three batches.")


@targets.case("a teacher with a ReLU, like the one in the symptom")
def relu_teacher(answer: Answer, draw: Draw) -> None:
    _Problem(draw, [draw.size(7, 11)], after=nn.ReLU(inplace=True)).expect_training(answer, "There was one batch.")


@targets.case("a teacher with a skip connection")
def skip_teacher(answer: Answer, draw: Draw) -> None:
    _Problem(draw, [draw.size(7, 11)], after=_SkipConnection()).expect_training(answer, "There was one batch.")
