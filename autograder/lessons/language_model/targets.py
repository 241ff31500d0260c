"""Finds out which token each position is trained to predict. That names one symptom, however many faults there are."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD

from autograder.checking import Answer, Mistake, expect
from autograder.lessons.language_model.stand_in import TinyGPT2
from autograder.lessons.mistakes import PADDING_IS_TARGET, WRONG_TARGET

Pair = tuple[list[int], list[int]]
Passes = list[tuple[list[int], Tensor, Tensor]]

QUESTION_IS_TARGET = Mistake(
    "question-is-a-target",
    "The model is trained to predict a token of the question.",
    "The question is given to the model. Only what follows it is scored.",
)
END_IS_NO_TARGET = Mistake(
    "end-is-never-a-target",
    "The `end` after an answer is not scored.",
    "That token is how the model learns where an answer stops.",
)
ANSWER_IS_NO_TARGET = Mistake(
    "answer-token-is-no-target",
    "A token that should be scored is not.",
    "Every token of an answer counts, from the first one to the `end` after the last.",
)


@dataclass(frozen=True)
class Target:
    """The token that a position is trained to predict, and the factor of its cross-entropy in the loss."""

    token: int
    weight: float


def watch_logits(model: TinyGPT2) -> Passes:
    """A list that receives the ids, the logits and their gradient, for each row that is trained on."""
    inputs: list[Tensor] = []
    found: Passes = []

    def watch(module: nn.Module, args: Any, logits: Tensor) -> None:
        if logits.requires_grad and inputs and logits.dim() == 3 and inputs[-1].shape == logits.shape[:2]:
            rows, values = inputs[-1].tolist(), logits.detach().clone()
            logits.register_hook(lambda gradient: found.extend(zip(rows, values, gradient, strict=True)))

    model.transformer.wte.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    model.lm_head.register_forward_hook(watch)
    return found


def targets_in(passes: Passes, start: list[int]) -> dict[int, Target] | None:
    """By position, in the one row that begins with `start`. None if its loss is no cross-entropy, or there is none."""
    rows = [row for row in passes if row[0][: len(start)] == start]
    if len(rows) != 1:
        return None
    _, logits, gradient = rows[0]
    # The gradient of a cross-entropy is its factor times (the probabilities, minus 1 at the target).
    tokens, slopes = gradient.argmin(dim=1), logits.softmax(dim=1)
    slopes[torch.arange(len(tokens)), tokens] -= 1
    weights = gradient.norm(dim=1) / slopes.norm(dim=1)
    if not (gradient - weights[:, None] * slopes).norm() <= 1e-3 * gradient.norm():
        return None
    return {place: Target(int(tokens[place]), weight) for place, weight in enumerate(weights.tolist()) if weight}


def expect_right_targets(answer: Answer, model: TinyGPT2, pairs: list[Pair], end: int) -> None:
    """For an answer that has already failed. It says nothing where it cannot be sure."""
    passes, ends = watch_logits(model), []
    answer(model, SGD(model.parameters(), lr=0.01), [copy.deepcopy(pairs)], copy.deepcopy(pairs), end)
    found = [(question, [*question, *reply, end], targets_in(passes, question)) for question, reply in pairs]
    known = [(question, text, targets) for question, text, targets in found if targets is not None]
    for question, text, targets in known:
        ends.append(len(text) - 2 in targets)
        for place, target in targets.items():
            seen = f"{_row(question, text)} Position {place} is trained to predict {target.token}."
            expect(place < len(text) - 1, seen, PADDING_IS_TARGET if target.token == end else None)
            expect(target.token == text[place + 1], seen, WRONG_TARGET)
    for question, text, targets in known:
        seen = f"{_row(question, text)} The positions that are trained: {list(targets)}."
        expect(min(targets, default=len(text)) >= len(question) - 1, seen, QUESTION_IS_TARGET)
        expect(any(ends) or len(known) < len(pairs), seen, END_IS_NO_TARGET)
        expect(list(targets) == list(range(len(question) - 1, len(text) - 1)), seen, ANSWER_IS_NO_TARGET)


def _row(question: list[int], text: list[int]) -> str:
    return f"One text is {text}, and its question is {question}. Positions count from 0."
