"""train_on_messy_data.

Fault 1 needs a damaged batch and buffers. Fault 2 needs a missing label. Fault 3 needs a second long gradient.
"""

import copy

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect_follows_device,
    expect_unchanged,
    matches,
    new_exercise,
)
from autograder.lessons.clinic.common import (
    PIXELS,
    Batch,
    classes_in,
    classifier,
    copies,
    damaged,
    descend,
    expect_skipped,
    expect_state,
    labelled,
    new_fault,
    sgd,
    still_works,
)
from autograder.lessons.clinic.updates import TOLERANCE, Run, first_difference, recorded

DAMAGE_STAYS = Mistake(
    "buffers-poisoned",
    "The damaged batch made no update, and yet it left NaN in the model.",
    "All the parameters are right, so nothing looks wrong while the model trains.",
)
SKIP_CHANGES_BUFFERS = Mistake(
    "skip-changes-buffers",
    "The model does not end as it would without the damaged batches.",
    "All the parameters are right. Every buffer, also a counter, must keep the value that it had just before the "
    "damaged batch. A reset, a value in place of NaN, or an older copy is not that value.",
)
LABEL_AS_INDEX = Mistake(
    "missing-label-as-index",
    "The label -1 was used as a class.",
    "It stands for no class, so `gather`, `one_hot` and a plain `cross_entropy` all refuse it.",
)

damage = new_exercise(
    "train_on_messy_data",
    part=1,
    hints=[
        "Run one damaged batch and nothing else. Which entries of the `state_dict` have changed?",
        "Those entries are not changed by `step()`. Which line changes them, and does it run before the test for "
        "damage or after it?",
        "Lesson 3: BatchNorm updates its buffers in the forward pass. Put them back when you skip a batch, or "
        "find the damage before that pass.",
    ],
)
labels = new_exercise(
    "train_on_messy_data",
    part=2,
    hints=[
        "Once the model gives answers, one digit gets far too many. What is special about that digit?",
        "Make a batch of two images, one with no label. Print what each of them adds to the loss.",
        "Lesson 4: a safe index only stops the error in `gather`. The value that it picks must still be masked out.",
    ],
    errors={LABEL_AS_INDEX: "(Target|index) -1 is out of bounds|Class values must be non-negative"},
)
limit = new_exercise(
    "train_on_messy_data",
    part=3,
    hints=[
        "In the left-hand plot, compare the very first step with the others. What could work only once?",
        "Print what `clip_grad_norm_` returns for each batch. It is the length of the gradient that it was given.",
        "Lesson 2: an iterator is empty after one use. Look at what the program passes to `clip_grad_norm_`.",
    ],
)
PARTS = [damage, labels, limit]

_NO_LABEL = -1
_NO_LIMIT = 1000.0


class _Brightness(nn.Module):
    """A layer with a buffer that is no BatchNorm."""

    total: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            self.total += x.detach().mean()
        return x


class _Problem:
    def __init__(self, draw: Draw, sizes: list[int], bad: tuple[int, ...] = (), batch_norm: bool = False) -> None:
        self.draw = draw
        self.model = classifier(draw, batch_norm, small=len(sizes) > 3)
        self.batches = [
            (damaged(draw, x, range(len(x))) if number in bad else x, y)
            for number, (x, y) in enumerate(labelled(draw, *sizes))
        ]
        self.bad = list(bad)
        self.rate = draw.number(0.05, 0.1)
        self.max_norm = _NO_LIMIT

    def set_low_limit(self) -> None:
        """Every gradient is longer than this. The higher rate keeps the updates well above the tolerance."""
        self.max_norm, self.rate = self.draw.number(0.05, 0.1), self.draw.number(0.5, 0.8)

    def _oracle(self, model: nn.Module, batches: list[Batch]) -> Run:
        optimizer = sgd(self.draw, self.rate, model.train())
        with recorded(model) as run:
            for number, (x, y) in enumerate(batches):
                if number not in self.bad:
                    descend(optimizer, cross_entropy(model(x), y, ignore_index=_NO_LABEL), self.max_norm)
        return run

    def expect_training(self, answer: Answer, given: str, as_before: bool = False) -> None:
        twin, batches = copy.deepcopy(self.model), copies(self.batches)
        right = self._oracle(twin, self.batches)
        with expect_unchanged(batches=batches), recorded(self.model) as run:
            result = answer(self.model, sgd(self.draw, self.rate, self.model), batches, self.max_norm)
        expect_skipped(result, self.bad, given)

        def name_new_fault() -> Mistake:
            for label in (0, classes_in(self.draw) - 1):
                twin.load_state_dict(right.start)
                without = [(x, y.masked_fill(y == label, _NO_LABEL)) for x, y in self.batches]
                if all((y >= 0).any() for _, y in without) and matches(
                    run.end, self._oracle(twin, without).end, TOLERANCE
                ):
                    return new_fault(
                        f"The images with the label {label} give no gradient. Every labelled image should."
                    )
            where = first_difference(run, right)
            if "gradient" in where and self.max_norm < _NO_LIMIT:
                where += " It is clipped once, between `backward()` and `step()`, by its norm over all parameters."
            return new_fault(where)

        def name_damage() -> Mistake | None:
            weights = [name for name, _ in twin.named_parameters()]
            if not (self.bad and all(matches(run.end.get(name), right.end[name], TOLERANCE) for name in weights)):
                return None
            wrong = [one for name, one in run.end.items() if not matches(one, right.end.get(name), TOLERANCE)]
            poisoned = [bool(one.isnan().any()) for one in wrong if one.is_floating_point()]
            return DAMAGE_STAYS if poisoned and all(poisoned) else SKIP_CHANGES_BUFFERS

        expect_state(run, right.end, given, name_new_fault if as_before else name_damage)


@still_works(PARTS, "clean batches")
def clean_batches(answer: Answer, draw: Draw) -> None:
    given = "The model came in evaluation mode, and there were two clean batches."
    _Problem(draw, draw.sizes(2, 7, 11), batch_norm=True).expect_training(answer, given, as_before=True)


@still_works(PARTS, "a damaged batch, with a model of linear layers")
def damage_without_buffers(answer: Answer, draw: Draw) -> None:
    given = "Of the batches 0, 1 and 2, batch 1 was damaged. Batch 2 had one image."
    problem = _Problem(draw, [*draw.sizes(2, 7, 11), 1], bad=(1,))
    problem.expect_training(answer, given, as_before=True)
    expect_skipped(answer(problem.model, sgd(draw, 0.1, problem.model), [], 1.0), [], "There were no batches.")


@still_works(PARTS, "one batch with a low `max_norm` and a very low score")
def one_long_gradient(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, [draw.size(7, 11)])
    problem.set_low_limit()
    with torch.no_grad():
        problem.model.get_parameter("1.head.bias")[0] = -120  # Its probability rounds to 0.
    given = f"There was one clean batch, `max_norm` was {problem.max_norm}, and class 0 had scores near -120."
    problem.expect_training(answer, given, as_before=True)


@still_works(PARTS, "it runs on the device of its inputs")
def follows_device(answer: Answer, draw: Draw) -> None:
    model, batches = nn.Sequential(nn.Flatten(), nn.Linear(PIXELS, classes_in(draw))), labelled(draw, 7)

    def call(device: torch.device) -> object:
        optimizer = sgd(draw, 0.1, model.to(device))
        return answer(model, optimizer, [(x.contiguous().to(device), y.to(device)) for x, y in batches], 1.0)

    expect_follows_device(call)


@damage.case("damaged batches, with a model that has BatchNorm")
def damage_with_buffers(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, draw.sizes(6, 7, 14), bad=(0, 2, 3, 5), batch_norm=True)
    problem.model.insert(0, draw.module(nn.Sequential(nn.BatchNorm2d(1, affine=False), _Brightness())).eval())
    problem.expect_training(answer, "Of the batches 0 to 5, only 1 and 4 were not damaged.")


@labels.case("batches in which some images have no label")
def missing_labels(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, draw.sizes(2, 7, 11))
    (_, some), (_, one) = problem.batches
    some[draw.shuffled(range(2, len(some)))[: draw.integer(3, 4)]] = _NO_LABEL
    one[:1], one[2:] = _NO_LABEL, _NO_LABEL
    problem.expect_training(
        answer, "There were two batches. Some labels of the first were missing, and all but one of the second."
    )


@limit.case("several batches with a low `max_norm`")
def several_long_gradients(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, draw.sizes(3, 7, 11))
    problem.set_low_limit()
    problem.expect_training(answer, f"There were three batches, and `max_norm` was {problem.max_norm}.")
