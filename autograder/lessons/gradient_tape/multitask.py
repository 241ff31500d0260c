"""Two tasks on one model, trained on a weighted sum of their losses."""

from typing import Any

from torch import Tensor
from torch.nn.functional import cross_entropy

from autograder.checking import Answer, Draw, Mistake, expect_close
from autograder.lessons.gradient_tape import networks as nets
from autograder.lessons.gradient_tape.exercise import tape_exercise
from autograder.lessons.gradient_tape.mistakes import NONE_ERRORS
from autograder.lessons.gradient_tape.networks import Weights, items, normal, to_loss, to_tf
from autograder.tensorflow_setup import keras

LOGITS_AS_PROBABILITIES = Mistake(
    "logits-as-probabilities",
    "The cross-entropy treats the logits as probabilities.",
    "Keras expects probabilities unless you pass `from_logits=True`.",
)
CLASSES_FROM_LABELS = Mistake(
    "labels-do-not-fit-logits",
    "The cross-entropy got labels whose shape does not fit the logits.",
    "One-hot labels need `logits.shape[1]` columns, and a batch need not hold every class. A *sparse* loss takes the "
    "class numbers as they are.",
)

multitask_step = tape_exercise(
    "multitask_step",
    errors={**NONE_ERRORS, CLASSES_FROM_LABELS: "logits and labels must be broadcastable"},
    hints=[
        "Call the model once, and unpack its two outputs. Compute both losses and their weighted sum inside the tape.",
        "`keras.losses.SparseCategoricalCrossentropy` gives a mean over the batch. Tell it that it gets logits.",
        "Print the shapes of `estimates` and `targets`, and then the shape of their difference.",
    ],
)


class _TwoTasks:
    def __init__(self, draw: Draw) -> None:
        features, classes, rows = draw.size(2, 3), draw.size(4, 5), draw.size(7, 9)
        self.net = nets.network(draw, features, {"classes": classes, "value": 1}, without=["penalties"])
        self.x, self.targets = normal(draw, rows, features), 3 * normal(draw, rows)
        # A batch need not hold the last class.
        self.labels = draw.labels(rows, below=classes - draw.awkward).cpu()
        self.task_weights, self.rate = (draw.number(2.1, 2.9), draw.number(0.2, 0.4)), draw.number(0.3, 0.6)

    def losses(self, weights: Weights) -> tuple[Tensor, Tensor]:
        logits, estimates = (self.net(weights, self.x, True, head) for head in self.net.heads)
        return cross_entropy(logits, self.labels), (estimates[:, 0] - self.targets).square().mean()

    def total(self, weights: Weights) -> Tensor:
        class_loss, value_loss = self.losses(weights)
        return self.task_weights[0] * class_loss + self.task_weights[1] * value_loss

    def expect_losses(self, answer: Answer) -> tuple[Any, Any]:
        """Returns the model and its optimizer."""
        model, optimizer = self.net.in_keras(), keras.optimizers.SGD(self.rate)
        result = answer(model, optimizer, to_tf(self.x), to_tf(self.labels), to_tf(self.targets), self.task_weights)
        nets.expect_mode(self.net.calls, training=True)
        names = ("`class_loss`", "`value_loss`")
        for name, found, right in zip(names, items(result, 2), self.losses(self.net.weights), strict=True):
            expect_close(to_loss(found, name), right, name)
        return model, optimizer


@multitask_step.case("it returns the two losses from before the update, unweighted")
def two_losses(answer: Answer, draw: Draw) -> None:
    _TwoTasks(draw).expect_losses(answer)


@multitask_step.case("one update follows the weighted sum of the losses")
def weighted_update(answer: Answer, draw: Draw) -> None:
    tasks = _TwoTasks(draw)
    expect_close(
        tasks.net.trained_in(*tasks.expect_losses(answer)),
        tasks.net.trained(tasks.total, tasks.rate),
        "the model after one step",
        given=f"The task weights are {tasks.task_weights}.",
        start=tasks.net.weights,
    )
