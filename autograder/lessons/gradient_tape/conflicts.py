"""Gradient surgery: two tasks whose gradients point against each other."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from autograder.checking import Answer, Draw, Mistake, OneOf, expect, expect_close, matches
from autograder.lessons.gradient_tape.exercise import TapeExercise
from autograder.lessons.gradient_tape.mistakes import MODEL_CHANGED, NONE_ERRORS, OUTSIDE_THE_TAPE
from autograder.lessons.gradient_tape.networks import items, normal, to_tf, to_torch
from autograder.tensorflow_setup import keras, tf

NEVER_PROJECTS = Mistake(
    "never-projects",
    "Conflicting gradients were added as they are.",
    "When the dot product is negative, each gradient must first lose its part along the other.",
)
ALWAYS_PROJECTS = Mistake(
    "always-projects",
    "You projected gradients that do not conflict.",
    "When the dot product is positive the tasks help each other, and the projection removes that help.",
)
PER_VARIABLE = Mistake(
    "projects-per-variable",
    "Each variable was projected by itself.",
    "A task's gradient is one long vector. Sum the dot products, and the squared lengths, over all the variables.",
)
PROJECTS_ONE = Mistake(
    "projects-only-one",
    "Only one of the two gradients was projected.",
    "That also happens if the second projection uses the result of the first. Both use the original gradients.",
)
NORM_NOT_SQUARED = Mistake(
    "norm-not-squared",
    "The projection divides by a length, not by a squared length.",
    "The divisor is the dot product of the other gradient with itself. It needs no square root.",
)
USES_CHANGED_GRADIENT = Mistake(
    "uses-changed-gradient",
    "The second projection uses the gradient that the first one has changed.",
    "Both formulas use the original `a` and `b`. Give the results new names.",
)
DIVISORS_SWAPPED = Mistake(
    "divisors-swapped",
    "Each projection divides by the other one's squared length.",
    "To take from `a` its part along `b`, divide by the dot product of `b` with itself.",
)
DIVIDES_BY_ZERO = Mistake(
    "divides-by-zero",
    "A gradient of zeros turns your result into NaN.",
    "Its squared length is 0, and so is the dot product. That is no conflict, so nothing should be divided.",
)

project_conflicts = TapeExercise(
    "project_conflicts",
    errors=NONE_ERRORS,
    hints=[
        "Call `task_losses()` on a tape that can answer twice. Then you have two lists of gradients.",
        "Write a small helper for the dot product of two such lists: multiply each pair, and add everything up.",
        "You need three numbers: a·b, a·a and b·b. Compute them all before you change any gradient.",
    ],
)


def _project(a: Tensor, b: Tensor, slip: Mistake | None) -> Tensor:
    if slip is NEVER_PROJECTS or (a @ b >= 0 and slip is not ALWAYS_PROJECTS):
        return a + b
    if slip is DIVISORS_SWAPPED:
        return a + b - (a @ b) * (b / (a @ a) + a / (b @ b))
    power = 1 if slip is NORM_NOT_SQUARED else 2
    new_a = a - (a @ b) / b.norm() ** power * b
    if slip is USES_CHANGED_GRADIENT:  # With the dot product from before the change.
        return new_a + b - (a @ b) / (new_a @ new_a) * new_a
    # After the first projection the conflict is gone, so a second one that uses its result does nothing.
    return new_a + (b if slip is PROJECTS_ONE else b - (a @ b) / a.norm() ** power * a)


class _Tasks:
    """Each loss is `sum(slope * variable**2) / 2`, so its gradient is whatever the case wants it to be."""

    def __init__(self, draw: Draw, a: Tensor, b: Tensor) -> None:
        self.a, self.b = a, b
        self.values = draw.uniform(9, low=1, high=2).cpu()

    @staticmethod
    def split(vector: Tensor) -> list[Tensor]:
        return [vector[:6].reshape(2, 3), vector[6:]]

    def oracle(self, slip: Mistake | None, swap: bool = False) -> list[Tensor]:
        a, b = (self.b, self.a) if swap else (self.a, self.b)
        if slip is not PER_VARIABLE:
            return self.split(_project(a, b, slip))
        return self.split(torch.cat([_project(a[part], b[part], None) for part in (slice(6), slice(6, 9))]))

    def run(self, answer: Answer) -> list[Tensor]:
        variables = [keras.Variable(part.numpy()) for part in self.split(self.values)]
        slopes = [[to_tf(part) for part in self.split(gradient / self.values)] for gradient in (self.a, self.b)]

        @tf.autograph.experimental.do_not_convert
        def task_losses() -> tuple[Any, ...]:
            squares = [tf.square(variable) / 2 for variable in variables]
            return tuple(sum(tf.reduce_sum(s * q) for s, q in zip(task, squares, strict=True)) for task in slopes)

        found = items(answer(task_losses, list(variables)), 2)
        expect(any(gradient is not None for gradient in found), "Every gradient is None.", OUTSIDE_THE_TAPE)
        unchanged = matches([to_torch(variable) for variable in variables], self.split(self.values), 0)
        expect(unchanged, "The variables have changed.", MODEL_CHANGED)
        return [to_torch(gradient, f"item {i} of the result") for i, gradient in enumerate(found)]


def _tasks(draw: Draw, sign: int) -> _Tasks:
    """The first variable's gradients have a dot product of this sign, as do the whole ones. The second's do not."""
    while True:
        a, b = normal(draw, 9), normal(draw, 9)
        whole, second = (sign * cosine_similarity(a[start:], b[start:], dim=0) for start in (0, 6))
        short, long = sorted([float(a.norm()), float(b.norm())])
        # With equal lengths, it would not show which of them is the divisor.
        if 0.3 < whole < 0.8 and second < -0.3 and 1.5 < short < 0.9 * long:
            return _Tasks(draw, a, b)


@project_conflicts.case("conflicting gradients each lose their part along the other")
def conflict(answer: Answer, draw: Draw) -> None:
    tasks = _tasks(draw, -1)
    mistakes: dict[Mistake, object] = {
        slip: partial(tasks.oracle, slip) for slip in (NEVER_PROJECTS, PER_VARIABLE, NORM_NOT_SQUARED, DIVISORS_SWAPPED)
    }
    for slip in (PROJECTS_ONE, USES_CHANGED_GRADIENT):
        mistakes[slip] = OneOf(*(partial(tasks.oracle, slip, swap) for swap in (False, True)))
    given = f"The dot product of the two gradients is {tasks.a @ tasks.b:.2f}."
    expect_close(tasks.run(answer), tasks.oracle(None), mistakes=mistakes, given=given)


@project_conflicts.case("gradients that agree are simply added")
def agreement(answer: Answer, draw: Draw) -> None:
    tasks = _tasks(draw, 1)
    mistakes = {slip: partial(tasks.oracle, slip) for slip in (ALWAYS_PROJECTS, PER_VARIABLE)}
    given = f"The dot product of the two gradients is {tasks.a @ tasks.b:.2f}."
    expect_close(tasks.run(answer), tasks.oracle(None), mistakes=mistakes, given=given)


@project_conflicts.case("a task whose gradient is all zeros changes nothing")
def finished_task(answer: Answer, draw: Draw) -> None:
    gradient, zeros = normal(draw, 9), torch.zeros(9)
    for tasks in (_Tasks(draw, gradient, zeros), _Tasks(draw, zeros, gradient)):
        found = tasks.run(answer)
        expect(not any(part.isnan().any() for part in found), "The result holds NaN.", DIVIDES_BY_ZERO)
        expect_close(found, tasks.split(gradient))
