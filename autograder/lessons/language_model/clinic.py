"""The last clinic. It has one test, so that nothing says how many faults the program has."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, expect_type, new_exercise
from autograder.checking.mistakes import INPUT_CHANGED
from autograder.checking.verdict import CaseFailed
from autograder.lessons.awkward import optimizer_for
from autograder.lessons.language_model.common import TOLERANCE, VOCABULARY, gpt2
from autograder.lessons.language_model.stand_in import TinyGPT2
from autograder.lessons.language_model.targets import Pair, expect_right_targets
from autograder.lessons.language_model.tuning import TUNED_WITHOUT_DROPOUT
from autograder.lessons.mistakes import NOT_PYTHON_NUMBERS
from autograder.lessons.oracles import parameters_of, update, weights

_HELD_OUT = 1  # Only the questions of the held-out pairs have this token.
MEASURED_WITH_DROPOUT = Mistake(
    "held-out-with-dropout",
    "The held-out loss was measured in training mode.",
    "Dropout then makes it noisy, and higher than it is in use.",
)

teach_answers = new_exercise(
    "teach_answers",
    hints=[
        "Make the run small: two pairs of different lengths, and two batches. Print what the model gets in each "
        "call, and `model.training` beside it.",
        "For one pair, write down by hand which token each position should predict. Then work out which one it is "
        "really scored on. What does the model itself do with `labels`?",
        "Follow three tokens through the program: the first of an answer, the `end` after it, and the padding.",
    ],
)


def _pairs(draw: Draw, sizes: list[tuple[int, int]], first: int = 2) -> list[Pair]:
    """Each question starts with a token of its own, and no text has a token twice."""
    texts = [[first + number, *draw.shuffled(range(5, VOCABULARY - 1))] for number in range(len(sizes))]
    return [(text[:question], text[-answer:]) for text, (question, answer) in zip(texts, sizes, strict=True)]


def _loss(model: TinyGPT2, pairs: list[Pair], end: int) -> Tensor:
    surprises = []
    for question, answer in pairs:
        log_probs = model(torch.tensor([question + answer], device=model.device)).logits[0].log_softmax(dim=1)
        surprises += [-log_probs[place, token] for place, token in enumerate([*answer, end], len(question) - 1)]
    return torch.stack(surprises).mean()


def _expect_training(answer: Answer, draw: Draw, sizes: list[list[tuple[int, int]]], end: int) -> None:
    """With no dropout, so that a wrong mode does not hide what else is wrong."""
    batches, held_out = [_pairs(draw, batch) for batch in sizes], _pairs(draw, [*sizes[-1], *sizes[0]][:3])
    for pairs in batches[1:]:
        pairs += 2 * [(pairs[0][0], pairs[0][0][:2])]  # A token may come twice in a text, and a pair twice in a batch.
    model, twin = (gpt2(draw, 1, dropout=False) for _ in range(2))
    optimizer, twins_optimizer = (optimizer_for(draw, one.parameters(), 0.05, momentum=0.5) for one in (model, twin))
    start, history, given = weights(model), [], copy.deepcopy((batches, held_out))
    for pairs in batches:
        update(twins_optimizer, torch.autograd.grad(_loss(twin, pairs, end), parameters_of(twins_optimizer)))
        history.append(_loss(twin, held_out, end).item())
    result = expect_type(answer(model, optimizer, *given, end), list)
    expect(given == (batches, held_out), "The pairs are not what they were.", INPUT_CHANGED)
    try:
        expect_close(weights(model), weights(twin), "the model", tolerance=TOLERANCE, start=start)
    except CaseFailed:
        expect_right_targets(answer, gpt2(draw, 1, dropout=False), batches[0], end)
        raise
    expect(not any(isinstance(one, Tensor) for one in result), "Your list holds a tensor.", NOT_PYTHON_NUMBERS)
    expect_close(result, history, "the list of losses", tolerance=TOLERANCE)


@teach_answers.case("one pair gives the update and the loss that the description asks for")
def one_pair(answer: Answer, draw: Draw) -> None:
    _expect_training(answer, draw, [[(3, 3)]], VOCABULARY - 1)


@teach_answers.case("so do several batches, with pairs of different lengths")
def several_batches(answer: Answer, draw: Draw) -> None:
    _expect_training(answer, draw, [[(1, 4), (3, 4)], [(4, 1), (2, 5)]], 0)


@teach_answers.case("the model runs as the description says, from the first batch to the last")
def modes(answer: Answer, draw: Draw) -> None:
    model = gpt2(draw, 1)
    trained: list[bool] = []
    measured: list[bool] = []

    def note(module: nn.Module, args: Any, output: Tensor) -> None:
        mode = module.training
        if (args[0] == _HELD_OUT).any():
            measured.append(mode)
        elif output.requires_grad:
            output.register_hook(lambda _: trained.append(mode))

    model.transformer.wte.register_forward_hook(note)
    batches, held_out = [_pairs(draw, [(2, 3)]) for _ in range(3)], _pairs(draw, [(2, 3)], _HELD_OUT)
    for comes_training, count in ((False, 3), (True, 1)):
        trained.clear()
        optimizer = optimizer_for(draw, model.parameters(), 0.05)
        optimizer.zero_grad()
        answer(model.train(comes_training), optimizer, batches[:count], held_out, VOCABULARY - 1)
        seen = f"`model.training` in the passes over the batches: {trained}."
        expect(all(trained), seen, TUNED_WITHOUT_DROPOUT.because("Dropout is off in that mode."))
        expect(not any(measured), "`model.training` was True for `held_out`.", MEASURED_WITH_DROPOUT)
