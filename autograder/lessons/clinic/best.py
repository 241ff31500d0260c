"""keep_best. Fault 1 needs several batches in an epoch. Fault 2 needs a best epoch that is not the last."""

import copy

from torch import nn
from torch.nn.functional import cross_entropy

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, matches, new_exercise
from autograder.lessons import mistakes as shared
from autograder.lessons.clinic.common import (
    PIXELS,
    classes_in,
    classifier,
    copies,
    descend,
    expect_state,
    labelled,
    new_fault,
    sgd,
    still_works,
)
from autograder.lessons.clinic.updates import TOLERANCE, State, first_difference, identical, recorded, times
from autograder.lessons.mistakes import UPDATES_MISCOUNTED
from autograder.lessons.oracles import state_of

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
OTHER_EPOCH_KEPT = Mistake(
    "other-epoch-kept",
    "The model ends as it was after an earlier epoch, which was not the best one.",
    "Print the epochs in which you save the model. The lowest loss wins, even if it is 0 or wins by very little.",
)
START_KEPT = Mistake(
    "untrained-model-kept",
    "The model ends as it was before the first epoch.",
    "Only the models from after an epoch take part, and the first of them can be the best.",
)
VALUES_ROUNDED = shared.SNAPSHOT_ROUNDED.because(
    "The model ends close to its best epoch, but not exactly there. That happens if the saved copy has a "
    "dtype with fewer digits."
)
VALIDATED_IN_TRAINING = Mistake(
    "validated-in-training-mode",
    "The validation ran in training mode.",
    "In that mode Dropout is on, and BatchNorm learns from the validation data. `eval()` reaches every submodule.",
)
MODELS_COMPARED = Mistake(
    "saved-models-compared",
    "Your code compared two things that cannot be put in order.",
    "If two losses are equal, `min` and `sorted` go on to the next item of each pair, such as a saved model.",
)
LOSSES_MISREPORTED = Mistake(
    "validation-losses-misreported",
    "Your list is not the validation loss of each epoch.",
    "It should hold what `validate` returns after the last batch of each epoch, unchanged and in order.",
)

updates = new_exercise(
    "keep_best",
    part=1,
    hints=[
        "Look at the right-hand plot. When does the gradient get longer, and when does it drop back?",
        "Run one epoch of two batches. Print a `.grad` just before each `backward()`. What should be there?",
        "Lesson 1: gradients are cleared once for each update. Count how often this program clears them.",
    ],
)
choice = new_exercise(
    "keep_best",
    part=2,
    hints=[
        "The program picks the right epoch. So is it the saving or the loading that has no effect?",
        "Print one number from `best_state` after each epoch. Should it change in an epoch that is not the best?",
        "Lesson 2: a `state_dict` holds the model's own tensors. Copying the dict does not copy what is in it.",
    ],
    errors={MODELS_COMPARED: "Boolean value of Tensor|'[<>]' not supported between"},
)
PARTS = [updates, choice]


class _Problem:
    """`losses` are what `validate` gives after each epoch, and `untrained` what it gives before the first."""

    def __init__(self, draw: Draw, sizes: list[int], losses: list[float], untrained: float = 9000.0) -> None:
        self.draw, self.losses, self.untrained = draw, losses, untrained
        self.best = losses.index(min(losses))
        self.model = classifier(draw, batch_norm=True, small=len(sizes) * len(losses) > 2)
        self.batches = labelled(draw, *sizes)
        self.rate = draw.number(0.05, 0.1)
        count = "one batch" if len(sizes) == 1 else f"{len(sizes)} batches"
        self.given = f"Each epoch had {count}, and the validation losses were {losses}."

        model = copy.deepcopy(self.model).train()
        optimizer = sgd(draw, self.rate, model)
        self.states: list[State] = []
        with recorded(model) as self.right:
            for _ in losses:
                for x, y in self.batches:
                    descend(optimizer, cross_entropy(model(x), y))
                self.states.append(state_of(model))

    def _wrong_choice(self, end: State) -> Mistake | None:
        best, last = self.states[self.best], self.states[-1]
        choices = [(LAST_EPOCH_KEPT, last), (START_KEPT, self.right.start)]
        for mistake, state in choices + [(OTHER_EPOCH_KEPT, state) for state in self.states[:-1]]:
            if matches(end, state, TOLERANCE):
                return mistake
        if all(any(matches(end.get(name), one[name], TOLERANCE) for one in (best, last)) for name in best):
            return EPOCHS_MIXED
        return None

    def expect_best(self, answer: Answer, as_before: bool = False) -> None:
        modes: list[bool] = []
        seen: list[State] = []

        def validate(given: nn.Module) -> float:
            # It goes by the steps made, so an extra call for a debugging print changes nothing.
            modes.append(any(module.training for module in given.modules()))
            epochs = min(len(run.steps) // len(self.batches), len(self.losses))
            if epochs == self.best + 1 and not seen:
                seen.append(state_of(given))
            return [self.untrained, *self.losses][epochs]

        optimizer = sgd(self.draw, self.rate, self.model)
        with recorded(self.model) as run:
            history = answer(self.model, optimizer, copies(self.batches), validate, len(self.losses))

        made, wanted = len(run.steps), len(self.right.steps)
        evidence = f"{self.given} `optimizer.step()` was called {times(made)}; it should be called {times(wanted)}."
        expect(made == wanted, evidence, UPDATES_MISCOUNTED)
        expect(not any(modes), "`validate` got a model that was in training mode.", VALIDATED_IN_TRAINING)
        mistakes = {LOSSES_MISREPORTED: history} if isinstance(history, list) else {}
        expect_close(history, self.losses, given=self.given, tolerance=1e-6, mistakes=mistakes)
        if seen and not identical(run.end, seen[0]) and matches(run.end, seen[0], 0.01):
            what = "the model after the run"
            expect_close(run.end, seen[0], what, tolerance=0, given=self.given, mistakes={VALUES_ROUNDED: run.end})

        def name() -> Mistake | None:
            # A model that never learned also ends as it began.
            learned = matches(run.steps[-1].gradients, self.right.steps[-1].gradients, 0.01)
            choice = self._wrong_choice(run.end) if learned else None
            return choice or (new_fault(first_difference(run, self.right)) if as_before else None)

        expect_state(run, self.states[self.best], self.given, name)


def _losses(draw: Draw, *ranks: int) -> list[float]:
    lowest = draw.number(1.1, 2)
    return [round(lowest + rank / 4, 2) for rank in ranks]


@still_works(PARTS, "epochs of one batch that get better and better")
def simple_run(answer: Answer, draw: Draw) -> None:
    _Problem(draw, [8], _losses(draw, 2, 1, 0)).expect_best(answer, as_before=True)


@still_works(PARTS, "a single epoch, with a high loss and a model with frozen and unused parameters")
def single_epoch(answer: Answer, draw: Draw) -> None:
    _Problem(draw, [draw.size(7, 11)], [1234.56789]).expect_best(answer, as_before=True)


@updates.case("epochs of several batches")
def several_batches(answer: Answer, draw: Draw) -> None:
    _Problem(draw, sorted(draw.sizes(3, 7, 11), reverse=True), _losses(draw, 1, 0)).expect_best(answer)


@choice.case("a run that is best in the middle")
def best_in_the_middle(answer: Answer, draw: Draw) -> None:
    # The best epoch follows a bad one, and wins by very little. The last beats the one before it, but not the best.
    _Problem(draw, [draw.size(7, 11)], [0.00002, 0.5, 0.0, 0.75, 0.25]).expect_best(answer)


@choice.case("a run that is best after its first epoch")
def best_at_first(answer: Answer, draw: Draw) -> None:
    _Problem(draw, [draw.size(7, 11)], _losses(draw, 0, 1), untrained=1.0).expect_best(answer)


@choice.case("two epochs with the same loss")
def tie(answer: Answer, draw: Draw) -> None:
    model = draw.module(nn.Sequential(nn.Flatten(), nn.Linear(PIXELS, classes_in(draw))))
    history = answer(model, sgd(draw, 0.1, model), labelled(draw, 3), lambda _: 1.5, 2)
    expect_close(history, [1.5, 1.5], given="Both epochs had the validation loss 1.5.")
