"""The mistakes of the training step and the validation step."""

from autograder.checking import Mistake
from autograder.lessons import mistakes as shared

PENALTIES_LEFT_OUT = Mistake(
    "penalties-left-out",
    "The layers' penalties are missing from the loss.",
    "A regularizer does nothing by itself. It only puts a number in the list `model.losses`, which you must add.",
)
PENALTIES_OFF_THE_TAPE = Mistake(
    "penalties-off-the-tape",
    "The penalties add nothing to the gradients.",
    "Your update is that of `loss_fn` alone. Read `model.losses` inside the tape, and differentiate the total.",
)
PENALTIES_TOO_EARLY = Mistake(
    "penalties-too-early",
    "The penalty on a layer's output is missing from the loss.",
    "It is in `model.losses` only after the model has run. Read the list after the call, and add all of it.",
)
PENALTIES_AVERAGED = Mistake(
    "penalties-averaged",
    "You added the mean of the penalties, not their sum.",
    "Each penalty in `model.losses` already has its own strength. Add them all with `sum`.",
)
SOME_PENALTIES = Mistake(
    "some-penalties-missing",
    "Only a part of `model.losses` is in the loss.",
    "The list has one number for each penalty, and a layer can have several. Add them all with `sum`.",
)
PENALTIES_MISCOUNTED = Mistake(
    "penalties-miscounted",
    "The penalties are added twice, or subtracted.",
    "The total is `loss_fn(y, output)` plus each number in `model.losses`, once.",
)
SCALED_BY_BATCH = shared.GRADIENT_RESCALED.because(
    "Add `loss_fn(y, output)` and the penalties as they are. The batch size is only the metric's `sample_weight`."
)
RETURNS_BARE_LOSS = Mistake(
    "returns-bare-loss",
    "The step returns the loss without the penalties.",
    "Return the same total that you differentiate.",
)
RETURNS_METRIC = Mistake(
    "returns-running-mean",
    "The step returns the metric's result, not this batch's total.",
    "`loss_metric.result()`, like a call of the metric itself, gives the mean of all the batches so far.",
)
RETURNS_NOTHING = Mistake(
    "step-returns-nothing",
    "The step returns nothing.",
    "`step` itself needs a `return`, with the total loss.",
)
MODEL_RAN_TWICE = shared.RAN_AGAIN.because(
    "Each call in training mode moves batch normalisation's statistics. Call the model once, and keep its output."
)
EMPTY_ADD_N = Mistake(
    "empty-add-n",
    "`tf.add_n` got an empty list.",
    "A model with no penalties has an empty `model.losses`. Python's `sum` gives 0 for that.",
)
METRIC_NOT_UPDATED = Mistake(
    "metric-not-updated",
    "A metric has not seen the batch.",
    "A metric counts only what you pass to its `update_state`.",
)
METRIC_NOT_WEIGHTED = Mistake(
    "metric-not-weighted",
    "The metric counts each batch once, whatever its size.",
    "Then the samples of a short batch count for more than the others. Pass the batch size as `sample_weight`. "
    "`tf.shape(x)[0]` always gives it; `x.shape[0]` can be None in a trace.",
)
METRIC_WRONG_WEIGHT = Mistake(
    "metric-wrong-weight",
    "The metric did not count the batch as the number of samples that it has.",
    "Update it once, with the batch size, `tf.shape(x)[0]`, as `sample_weight`. `tf.size` counts all the values, and "
    "a size that Python remembers does not follow the batch.",
)
METRIC_MULTIPLIED = Mistake(
    "metric-multiplied",
    "The metric got the loss times the batch size, as one sample.",
    "A `Mean` does the multiplying and the dividing itself. Give it the loss, and the batch size as `sample_weight`.",
)
ACCURACY_OF_CLASSES = Mistake(
    "accuracy-of-classes",
    "`accuracy_metric` did not get the model's output as it is.",
    "It takes the labels and the whole output, and finds the largest value of each row by itself. Use no `argmax`.",
)
ACCURACY_WEIGHTED = Mistake(
    "accuracy-weighted",
    "The samples do not all count the same in `accuracy_metric`.",
    "This metric sees every sample, so it needs no `sample_weight`.",
)
METRIC_RESET_IN_STEP = Mistake(
    "metric-reset-in-step",
    "The metric holds only the last batch.",
    "A step must add to the metric. Resetting it is the job of the loop around the step.",
)
METRIC_WITHOUT_PENALTIES = Mistake(
    "metric-without-penalties",
    "The metric got the loss without the penalties.",
    "Keras reports the total that it minimises. Give the metric the same total that you return.",
)
WRONG_MODEL = Mistake(
    "wrong-model-trains",
    "The step trains the model of another call of `make_train_step`.",
    "Each step must keep the model that it was made for. An inner function does that by itself; a global does not.",
)
OUTER_FUNCTION_TRACED = Mistake(
    "outer-function-traced",
    "`@tf.function` is on the function that makes the step.",
    "A traced function can return only tensors. Decorate the inner function, `step`, and not the outer one.",
)
VARIABLES_NOT_GIVEN = Mistake(
    "variables-not-given",
    "The optimizer got gradients without their variables.",
    "A new Keras optimizer knows no weights. Hand it pairs of a gradient and its variable.",
)
STEP_ERRORS = {
    VARIABLES_NOT_GIVEN: "passing `grads` without `variables`",
    EMPTY_ADD_N: "must be an iterable of at least one",
    OUTER_FUNCTION_TRACED: r"found return value of type (F|f)unction",
}
