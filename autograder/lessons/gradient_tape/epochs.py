"""The loop over epochs. It is handed working steps, real metrics and real datasets."""

from collections.abc import Collection
from functools import partial
from itertools import combinations
from typing import Any

from autograder.checking import Answer, Draw, Mistake, OneOf, expect, expect_close, expect_type, fail
from autograder.lessons import mistakes as shared
from autograder.lessons.gradient_tape.exercise import TapeExercise
from autograder.tensorflow_setup import keras, tf

NEVER_RESET = Mistake(
    "metrics-not-reset",
    "A metric carries earlier epochs into later ones.",
    "Yours is the mean of all the epochs so far. Call `reset_state()` on every metric, once for each epoch.",
)
OLD_NAME = Mistake(
    "reset-states",
    "`reset_states` is the name from Keras 2.",
    "In Keras 3 the method is `reset_state`, with no s at the end.",
)
RESET_EVERY_BATCH = Mistake(
    "reset-every-batch",
    "A metric is reset for every batch.",
    "It then holds the last batch at most. Reset once for each epoch, not inside the loop over the batches.",
)
READ_AFTER_RESET = Mistake(
    "read-after-reset",
    "A metric was empty when you read it.",
    "Read the results after both loops, and reset only after that or at the start of the next epoch.",
)
OLD_VALUES_KEPT = Mistake(
    "old-values-kept",
    "The first epoch includes what the metrics held before your function began.",
    "A reset at the end of an epoch comes too late for the first one. Reset at the start.",
)
RESULT_IS_TENSOR = shared.RESULT_IS_TENSOR.because(
    "`result()` returns a tensor. `float(...)` makes a Python number of it, which you can print or save as JSON."
)
VALIDATES_FIRST = Mistake(
    "validates-first",
    "Validation runs before the epoch's training.",
    "Then it describes the model of the epoch before. Train first.",
)
DATA_USED_UP = Mistake(
    "data-used-up",
    "The steps ran in the first epoch only.",
    "An iterator, such as `iter(dataset)`, is empty after one pass. A new `for` over the dataset itself starts again.",
)
WRONG_EPOCH_COUNT = Mistake(
    "wrong-epoch-count",
    "The loop ran for another number of epochs than `epochs`.",
    "`range(epochs)` has `epochs` steps. Also check that `return` comes after the loop, and not inside it.",
)
WRONG_DATA = Mistake(
    "wrong-data",
    "A step got a batch of the other dataset.",
    "`train_step` gets only the batches of `train_data`, and `val_step` only those of `val_data`.",
)
ONE_LIST = Mistake(
    "one-list-for-all",
    "All the names in the history share one list.",
    "`dict.fromkeys(names, [])` and `[[]] * n` repeat the same list. Make a new list for each name.",
)

fit_loop = TapeExercise(
    "fit_loop",
    errors={OLD_NAME: "has no attribute 'reset_states'"},
    hints=[
        "An epoch has four parts: reset, train, validate, record.",
        "`for x, y in train_data` gives one batch at a time, and starts again in each epoch.",
        "Start with an empty list for each name in `metrics`. To record, append each metric's `result()` as a float.",
    ],
)

_OLD_VALUE = 50.0


class _Run:
    """Steps that note their batches. Their "loss" depends on the batch and on the number of updates so far."""

    def __init__(self, draw: Draw, names: list[str], used: bool) -> None:
        self.names, self.used, self.epochs = names, used, 2 if used else 3
        self.batches = {
            kind: [draw.number(low, low + 1), draw.number(low + 3, low + 4)] for kind, low in [("train", 1), ("val", 6)]
        }
        self.metrics = {name: keras.metrics.Mean() for name in names}
        self.seen: list[str] = []
        for metric in self.metrics.values() if used else ():
            metric.update_state(_OLD_VALUE)

    def owned_by(self, kind: str) -> list[str]:
        return self.names[:1] if kind == "train" else self.names[1:]

    def value(self, name: str, batch: float, updates: int) -> float:
        return batch + self.names.index(name) + 20 / (1 + updates)

    @tf.autograph.experimental.do_not_convert
    def step(self, kind: str, x: Any, y: Any) -> Any:
        if not tf.executing_eagerly():  # The answer has put the step in a graph of its own.
            return tf.py_function(partial(self.step, kind), [x, y], tf.float32)
        expect(float(x[0]) == -float(y[0]) > 0, f"`{kind}_step` should get a batch's `x` first and its `y` second.")
        batch = round(float(x[0]), 2)
        other = "val" if kind == "train" else "train"
        expect(batch not in self.batches[other], f"`{kind}_step` got a batch of `{other}_data`.", WRONG_DATA)
        for name in self.owned_by(kind):
            self.metrics[name].update_state(self.value(name, batch, self.seen.count("train")))
        self.seen.append(kind)
        return tf.constant(self.value(self.names[0], batch, 0))

    def dataset(self, kind: str) -> Any:
        with tf.device("/CPU:0"):
            x = [[batch] for batch in self.batches[kind]]
            data = tf.data.Dataset.from_tensor_slices((x, [[-batch] for batch in self.batches[kind]]))
            # Otherwise each pass optimises the pipeline and starts threads to tune it, all for two batches.
            options = tf.data.Options()
            options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
            return data.with_options(options)

    def history(self, slip: Mistake | None = None, among: Collection[str] = ()) -> dict[str, list[float]]:
        """The history if `slip` happens to the metrics `among`."""
        history: dict[str, list[float]] = {name: [] for name in self.names}
        for kind in self.batches:
            for name in self.owned_by(kind):
                hit = slip if name in among else None
                held = [_OLD_VALUE] if self.used and hit in (NEVER_RESET, OLD_VALUES_KEPT) else []
                for epoch in range(self.epochs):
                    updates = [2 * epoch, 2 * epoch + 1] if kind == "train" else [2 * epoch + 2] * 2
                    held += [self.value(name, *pair) for pair in zip(self.batches[kind], updates, strict=True)]
                    held = held[-1:] if hit is RESET_EVERY_BATCH else [0.0] if hit is READ_AFTER_RESET else held
                    history[name].append(sum(held) / len(held))
                    held = held if hit is NEVER_RESET else []
        return history


def _expect_history(answer: Answer, run: _Run) -> None:
    steps = partial(run.step, "train"), partial(run.step, "val")
    history = answer(*steps, dict(run.metrics), run.dataset("train"), run.dataset("val"), run.epochs)
    history = expect_type(history, dict)

    lists = [values for values in history.values() if isinstance(values, list)]
    expect(len(set(map(id, lists))) == len(lists), "A value that is added under one name shows under all.", ONE_LIST)
    epoch = ["train", "train", "val", "val"]
    done = len(run.seen) // len(epoch)
    if done != run.epochs and run.seen == epoch * done and {len(values) for values in lists} == {done}:
        fail(f"`epochs` is {run.epochs}, and your loop ran {done}.", WRONG_EPOCH_COUNT)
    known = {VALIDATES_FIRST: epoch[::-1] * run.epochs, DATA_USED_UP: epoch}
    given = f"There are {run.epochs} epochs, with two training batches and two validation batches."
    expect_close(run.seen, epoch * run.epochs, "the order of the steps", mistakes=known, given=given)
    for name, values in history.items():
        if isinstance(values, list) and values:
            expect(not tf.is_tensor(values[0]), f"`history[{name!r}][0]` is a tensor.", RESULT_IS_TENSOR)

    groups = [group for size in range(len(run.names)) for group in combinations(run.names, size + 1)]
    slips = [NEVER_RESET, RESET_EVERY_BATCH, READ_AFTER_RESET] + [OLD_VALUES_KEPT] * run.used
    mistakes = {slip: OneOf(*(partial(run.history, slip, group) for group in groups)) for slip in slips}
    # Resetting all the metrics before each batch also empties the training metrics during validation.
    wiped = run.history(RESET_EVERY_BATCH, run.names) | {run.names[0]: [0.0] * run.epochs}
    mistakes[RESET_EVERY_BATCH] = OneOf(mistakes[RESET_EVERY_BATCH], wiped)
    expect_close(history, run.history(), "the history", mistakes=mistakes)
    plain = all(isinstance(value, float) for values in history.values() for value in values)
    expect(plain, "The history holds NumPy's `float32` numbers; they should be Python floats.")


@fit_loop.case("each epoch trains, then validates, and records its own means")
def epochs_stand_alone(answer: Answer, draw: Draw) -> None:
    _expect_history(answer, _Run(draw, ["loss", "val_loss", "val_error"], used=False))


@fit_loop.case("it works with any names, and with metrics that have been used before")
def used_metrics(answer: Answer, draw: Draw) -> None:
    _expect_history(answer, _Run(draw, ["error", "test_error"], used=True))
