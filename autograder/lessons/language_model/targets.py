"""Finds out which token each position is trained to predict. That names one symptom, however many faults there are."""

import copy
from typing import Any

from torch import Tensor, nn
from torch.optim import SGD

from autograder.checking import Answer, Mistake, expect
from autograder.lessons.language_model.stand_in import TinyGPT2

Pair = tuple[list[int], list[int]]

WRONG_TARGET = Mistake(
    "target-is-not-next-token",
    "A position is trained to predict a token that does not come next.",
    "When the model writes, it uses each position's prediction as the very next token.",
)
PADDING_IS_TARGET = Mistake(
    "padding-is-a-target",
    "The model is trained to predict the padding.",
    "The loss of a pair then depends on how long the other pairs of its batch are.",
)
QUESTION_IS_TARGET = Mistake(
    "question-is-a-target",
    "The model is trained to predict a token of the question.",
    "The question is given to the model. Only what follows it is scored.",
)
END_IS_NO_TARGET = Mistake(
    "end-is-never-a-target",
    "The model is never trained to predict `end`.",
    "So it does not learn where an answer stops.",
)
ANSWER_IS_NO_TARGET = Mistake(
    "answer-token-is-no-target",
    "A token that should be scored is not.",
    "Every token of an answer counts, from the first one to the `end` after the last.",
)


def _passes(answer: Answer, model: TinyGPT2, pairs: list[Pair], end: int) -> list[tuple[Tensor, Tensor]]:
    """The ids and the gradient of the logits, for each pass that is trained on."""
    inputs: list[Tensor] = []
    found: list[tuple[Tensor, Tensor]] = []

    def watch(module: nn.Module, args: Any, logits: Tensor) -> None:
        if logits.requires_grad:
            logits.register_hook(lambda gradient, ids=inputs[-1].clone(): found.append((ids, gradient)))

    model.transformer.wte.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    model.lm_head.register_forward_hook(watch)
    answer(model, SGD(model.parameters(), lr=0.01), [copy.deepcopy(pairs)], copy.deepcopy(pairs), end)
    return found


def _targets(passes: list[tuple[Tensor, Tensor]], question: list[int]) -> dict[int, int] | None:
    """By position, in the one row that starts with `question`. None if that cannot be told."""
    rows = [
        gradient
        for ids, gradients in passes
        if ids.dim() == 2 and ids.shape == gradients.shape[:2]
        for row, gradient in zip(ids.tolist(), gradients, strict=True)
        if row[: len(question)] == question
    ]
    # The gradient of a cross-entropy is negative for the target's logit, and for no other.
    if len(rows) != 1 or not (rows[0] < 0).sum(dim=1).equal(rows[0].any(dim=1).long()):
        return None
    return dict((rows[0] < 0).nonzero().tolist())


def expect_right_targets(answer: Answer, model: TinyGPT2, pairs: list[Pair], end: int) -> None:
    """For an answer that has already failed. It says nothing where it cannot be sure."""
    passes, ends = _passes(answer, model, pairs, end), []
    found = [(question, [*question, *reply, end], _targets(passes, question)) for question, reply in pairs]
    known = [(question, text, targets) for question, text, targets in found if targets is not None]
    for question, text, targets in known:
        ends.append(len(text) - 2 in targets)
        for place, target in targets.items():
            seen = f"{_row(question, text)} Position {place} is trained to predict {target}."
            expect(place < len(text) - 1, seen, PADDING_IS_TARGET if target == end else None)
            expect(target == text[place + 1], seen, WRONG_TARGET)
    for question, text, targets in known:
        seen = f"{_row(question, text)} The positions that are trained: {list(targets)}."
        expect(min(targets, default=len(text)) >= len(question) - 1, seen, QUESTION_IS_TARGET)
        expect(any(ends) or len(known) < len(pairs), seen, END_IS_NO_TARGET)
        expect(list(targets) == list(range(len(question) - 1, len(text) - 1)), seen, ANSWER_IS_NO_TARGET)


def _row(question: list[int], text: list[int]) -> str:
    return f"One text is {text}, and its question is {question}. Positions count from 0."
