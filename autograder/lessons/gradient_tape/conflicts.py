"""Gradient surgery: two tasks whose gradients point against each other."""

import math
from typing import Any

import torch
from torch import Tensor

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, matches
from autograder.lessons.gradient_tape.exercise import tape_exercise
from autograder.lessons.gradient_tape.mistakes import MODEL_CHANGED, NONE_ERRORS, OUTSIDE_THE_TAPE
from autograder.lessons.gradient_tape.networks import items, normal, to_tf, to_torch
from autograder.tensorflow_setup import keras, tf

# Named by the case, because such an answer often divides by zero too, and that name would come first.
ALWAYS_PROJECTS = Mistake(
    "always-projects",
    "You projected gradients that do not conflict.",
    "When the dot product is positive the tasks help each other, and the projection removes that help.",
)
DIVIDES_BY_ZERO = Mistake(
    "divides-by-zero",
    "A gradient of zeros turns your result into NaN.",
    "Its squared length is 0, and so is the dot product. That is no conflict, so nothing should be divided.",
)

project_conflicts = tape_exercise(
    "project_conflicts",
    errors=NONE_ERRORS,
    hints=[
        "Call `task_losses()` on a tape that can answer twice. Then you have two lists of gradients.",
        "Write a small helper for the dot product of two such lists: multiply each pair, and add everything up.",
        "You need three numbers: a·b, a·a and b·b. Compute them all before you change any gradient.",
    ],
)


class _Tasks:
    """Each loss is `sum(slope * variable**2)`, so its gradient is whatever the case wants it to be."""

    def __init__(self, draw: Draw, a: Tensor, b: Tensor, shapes: list[tuple[int, ...]]) -> None:
        self.a, self.b, self.shapes = a, b, shapes
        self.values = draw.uniform(len(a), low=1, high=2).cpu()

    def split(self, vector: Tensor) -> list[Tensor]:
        parts = vector.split([math.prod(shape) for shape in self.shapes])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def run(self, answer: Answer) -> list[Tensor]:
        variables = [keras.Variable(part.numpy()) for part in self.split(self.values)]
        slopes = [[to_tf(part) for part in self.split(gradient / self.values / 2)] for gradient in (self.a, self.b)]

        @tf.autograph.experimental.do_not_convert
        def task_losses() -> tuple[Any, ...]:
            squares = [tf.square(variable) for variable in variables]
            return tuple(sum(tf.reduce_sum(s * q) for s, q in zip(task, squares, strict=True)) for task in slopes)

        found = items(answer(task_losses, list(variables)), len(variables))
        expect(any(gradient is not None for gradient in found), "Every gradient is None.", OUTSIDE_THE_TAPE)
        unchanged = matches([to_torch(variable) for variable in variables], self.split(self.values), 0)
        expect(unchanged, "The variables have changed.", MODEL_CHANGED)
        return [to_torch(gradient, f"item {i} of the result") for i, gradient in enumerate(found)]

    def expect_result(self, answer: Answer, tolerance: float | None = None) -> None:
        a, b = self.a, self.b
        projected = self.split(a + b - (a @ b) * (b / (b @ b) + a / (a @ a)))
        right, mistakes = (projected, {}) if a @ b < 0 else (self.split(a + b), {ALWAYS_PROJECTS: projected})
        given = f"The dot product of the two gradients is {a @ b:.3g}."
        expect_close(self.run(answer), right, mistakes=mistakes, given=given, tolerance=tolerance)


def _at_an_angle(draw: Draw, size: int, cosine: float) -> tuple[Tensor, Tensor]:
    """Two vectors of length 1."""
    along, across = torch.linalg.qr(normal(draw, size, 2))[0].T
    return along, cosine * along + math.sqrt(1 - cosine**2) * across


def _gradients(draw: Draw, sign: int, first: int, rest: int) -> tuple[Tensor, Tensor]:
    """The dot product has this sign, as it has in the `first` values. In the `rest` it has the other."""
    a, b = _at_an_angle(draw, first, sign * draw.number(0.7, 0.9))
    more_a, more_b = _at_an_angle(draw, rest, -sign * draw.number(0.5, 0.7))
    # With equal lengths, it would not show which of them is the divisor.
    return torch.cat([draw.number(1.8, 2.2) * a, more_a]), torch.cat([draw.number(2.8, 3.4) * b, more_b])


@project_conflicts.case("conflicting gradients each lose their part along the other")
def conflict(answer: Answer, draw: Draw) -> None:
    rows, columns, size = draw.sizes(3, high=4)
    _Tasks(draw, *_gradients(draw, -1, rows * columns, size), [(rows, columns), (size,)]).expect_result(answer)


@project_conflicts.case("gradients that agree are simply added")
def agreement(answer: Answer, draw: Draw) -> None:
    first, rest = draw.sizes(2)
    a, b = (gradient.flip(0) for gradient in _gradients(draw, 1, first, rest))
    _Tasks(draw, a, b, [(rest, 1), (first,)]).expect_result(answer)


@project_conflicts.case("it works with small gradients, and with variables of any shape")
def small_gradients(answer: Answer, draw: Draw) -> None:
    rows, columns, size = draw.sizes(3, high=4)
    # An epsilon of 1e-8 in a divisor stays well within the tolerance, and one of 1e-6 does not.
    b, a = (gradient / 200 for gradient in _gradients(draw, -1, rows * columns, size + 1))
    _Tasks(draw, a, b, [(rows, 1, columns), (), (size,)]).expect_result(answer, tolerance=1e-5)


@project_conflicts.case("a task whose gradient is all zeros changes nothing")
def finished_task(answer: Answer, draw: Draw) -> None:
    gradient = normal(draw, size := draw.size())
    for a, b in [(gradient, torch.zeros(size)), (torch.zeros(size), gradient)]:
        found = _Tasks(draw, a, b, [(size,)]).run(answer)
        expect(not found[0].isnan().any(), "The result holds NaN.", DIVIDES_BY_ZERO)
        expect_close(found, [gradient])
