"""keep_best. Fault 1 needs several batches in an epoch. Fault 2 needs a best epoch that is not the last."""

import copy
from dataclasses import replace

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from autograder.checking import Answer, Draw, Exercise, Mistake, expect, expect_close
from autograder.lessons import mistakes as shared
from autograder.lessons.clinic.common import (
    State,
    classifier,
    copies,
    expect_state,
    gradients,
    labelled,
    sgd,
    still_works,
)
from autograder.lessons.oracles import added, state_of, update

EARLIER_BATCHES_COUNT = replace(
    shared.STALE_GRADIENTS,
    headline="The first update of an epoch is right, and the later ones are not.",
    why="Your weights are exactly what comes out if each update also follows the earlier batches of its epoch.",
)
LAST_EPOCH_KEPT = Mistake(
    "last-epoch-kept",
    "The model ends as it was after the last epoch, which was not the best one.",
    "In this run every update was right, and every value equals the one from the last epoch.",
)
EPOCHS_MIXED = Mistake(
    "buffers-not-kept",
    "The model ends as a mixture of two epochs.",
    "Some of its tensors have their values from the best epoch, and the others from the last.",
)
TRAINING_GOES_BACK = Mistake(
    "training-goes-back",
    "After an epoch that is not the best, training goes back to the best model so far.",
    "Each epoch should start where the one before it ended, even if that one made the model worse.",
)

updates = Exercise(
    "keep_best",
    part=1,
    hints=[
        "Look at the right-hand plot. When does the gradient get longer, and when does it drop back?",
        "Run one epoch of two batches. Print a `.grad` just before each `backward()`. What should be there?",
        "Lesson 1: gradients are cleared once for each update. Count how often this program clears them.",
    ],
)
choice = Exercise(
    "keep_best",
    part=2,
    hints=[
        "The program picks the right epoch. So is it the saving or the loading that has no effect?",
        "Print one number from `best_state` after each epoch. Should it change in an epoch that is not the best?",
        "Lesson 2: a `state_dict` holds the model's own tensors. Copying the dict does not copy what is in it.",
    ],
)
PARTS = [updates, choice]


class _Problem:
    """`ranks` has one entry for each epoch. The epoch with the lowest gets the lowest validation loss."""

    def __init__(self, draw: Draw, sizes: list[int], ranks: list[int]) -> None:
        self.model = classifier(draw, batch_norm=True)
        self.batches = labelled(draw, *sizes)
        self.rate = draw.number(0.05, 0.1)
        lowest = draw.number(1.1, 2)
        self.losses = [round(lowest + rank / 4, 2) for rank in ranks]
        self.modes: list[bool] = []
        count = "one batch" if len(sizes) == 1 else f"{len(sizes)} batches"
        self.given = f"Each epoch had {count}, and the validation losses were {self.losses}."

    def run(self, answer: Answer) -> tuple[nn.Module, object]:
        model = copy.deepcopy(self.model)
        optimizer = sgd(self.rate, model)
        steps: list[None] = []
        optimizer.register_step_post_hook(lambda *_: steps.append(None))

        def validate(given: nn.Module) -> float:
            # It goes by the steps made, so an extra call for a debugging print changes nothing.
            self.modes.append(any(module.training for module in given.modules()))
            epoch = min(len(steps) // len(self.batches), len(self.losses))
            return self.losses[max(epoch - 1, 0)]

        return model, answer(model, optimizer, copies(self.batches), validate, len(self.losses))

    def states(self, stale: bool = False, goes_back: bool = False) -> list[State]:
        """The model after each epoch."""
        model = copy.deepcopy(self.model).train()
        optimizer = sgd(self.rate, model)
        found = []
        for epoch in range(len(self.losses)):
            total: list[Tensor] = []
            for x, y in self.batches:
                new = gradients(cross_entropy(model(x), y), optimizer)
                total = added(total if stale else [], new)
                update(optimizer, total)
            found.append(state_of(model))
            if goes_back:
                model.load_state_dict(found[self.losses.index(min(self.losses[: epoch + 1]))])
        return found


@still_works(PARTS, "epochs of one batch that get better and better")
def simple_run(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, [8], ranks=[2, 1, 0])
    model, history = problem.run(answer)
    expect_state(model, problem.states()[-1], problem.given)
    expect_close(history, problem.losses)
    expect(not any(problem.modes), "`validate` got a model that was in training mode.")


@updates.case("epochs of several batches")
def several_batches(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, [8, 9, 7], ranks=[1, 0])
    model, history = problem.run(answer)
    mistakes = {EARLIER_BATCHES_COUNT: lambda: problem.states(stale=True)[-1]}
    expect_state(model, problem.states()[-1], problem.given, mistakes)
    expect_close(history, problem.losses)


def _expect_best(answer: Answer, draw: Draw, ranks: list[int]) -> None:
    problem = _Problem(draw, [8], ranks)
    model, history = problem.run(answer)
    expect_close(history, problem.losses, given=problem.given)
    states = problem.states()
    best, last = states[ranks.index(0)], states[-1]
    mixed = last | {name: best[name] for name, _ in problem.model.named_parameters()}
    mistakes = {
        LAST_EPOCH_KEPT: last,
        EPOCHS_MIXED: mixed,
        TRAINING_GOES_BACK: lambda: problem.states(goes_back=True)[ranks.index(0)],
    }
    expect_state(model, best, problem.given, mistakes)


@choice.case("a run that is best in the middle")
def best_in_the_middle(answer: Answer, draw: Draw) -> None:
    # The best epoch follows a bad one. The last epoch beats the one before it, but not the best.
    _expect_best(answer, draw, [2, 3, 0, 4, 1])


@choice.case("a run that is best after its first epoch")
def best_at_first(answer: Answer, draw: Draw) -> None:
    _expect_best(answer, draw, [0, 1])
