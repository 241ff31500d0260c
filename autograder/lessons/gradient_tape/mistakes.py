"""The mistakes that several exercises of this lesson can meet."""

from dataclasses import replace

from autograder.checking import Mistake
from autograder.checking.mistakes import INPUT_CHANGED
from autograder.lessons import mistakes as shared

OUTSIDE_THE_TAPE = Mistake(
    "outside-the-tape",
    "The tape has no path from the loss back to what you asked about.",
    "A tape records only the TensorFlow operations inside its `with` block. Everything from the call of the model "
    "to the finished loss belongs there, even a last sum or a minus sign.",
)
TAPE_USED_TWICE = Mistake(
    "tape-used-twice",
    "You asked one ordinary tape for two gradients.",
    "A tape throws its record away in the first call of `gradient`. Use two tapes, or one with `persistent=True`.",
)
WATCHED_A_VARIABLE = Mistake(
    "watched-a-variable",
    "You passed a Keras variable to `tape.watch`.",
    "A tape watches trainable variables without being told. Only plain tensors need `watch`.",
)
NUMPY_WHILE_TRACING = Mistake(
    "value-while-tracing",
    "Your code asked for a tensor's value while it was being traced.",
    "Inside a `tf.function`, a tensor stands for a value that will come later. `.numpy()`, NumPy's functions and "
    "`model.predict` cannot work on it. Use TensorFlow's operations there, and call the model as `model(x)`.",
)
PAIRS_SWAPPED = Mistake(
    "pairs-swapped",
    "The optimizer got a tensor in the place of a variable.",
    "`apply_gradients` takes pairs with the gradient first and its variable second.",
)
NO_MINIMIZE = Mistake(
    "keras-2-minimize",
    "`minimize` is a method from Keras 2.",
    "In Keras 3, ask the tape for the gradients, and hand them to `apply_gradients`.",
)
COMMON_ERRORS = {
    NO_MINIMIZE: "has no attribute 'minimize'",
    OUTSIDE_THE_TAPE: "No gradients provided for any variable",
    TAPE_USED_TWICE: "non-persistent GradientTape can only be used",
    WATCHED_A_VARIABLE: r"Passed in object <(Keras)?Variable.*not tf\.Tensor",
    NUMPY_WHILE_TRACING: r"'SymbolicTensor' object has no attribute 'numpy'|Cannot convert a symbolic tf\.Tensor",
    PAIRS_SWAPPED: r"Tensor' object has no attribute '_unique_id'",
}

USED_NONE = Mistake(
    "used-none",
    "Your code computed with None.",
    "`tape.gradient` returns None if that tape saw no path. Check that the target is computed inside its block, "
    "and that this same tape watches any plain tensor that you ask about.",
)
NONE_ERRORS = {USED_NONE: r"convert a value \(None\)|None values not supported|unsupported operand type.*'NoneType'"}

# The shared explanation is about PyTorch's in-place operations.
MODEL_CHANGED = replace(
    INPUT_CHANGED,
    why="The caller still uses it. An optimizer's update, `assign` and `trainable = False` all stay in effect "
    "after you return. This exercise needs none of them.",
)

THAWED = INPUT_CHANGED.because(
    "`model.trainable = True` sets the flag of every layer, also of those that were frozen before. Leave it alone."
)

NOT_TRACED = Mistake(
    "not-traced",
    "What you returned is not a `tf.function`.",
    "A plain Python function runs one operation at a time. Put `@tf.function` on the inner function, the one "
    "that you return.",
)
NOT_IN_TRAINING_MODE = Mistake(
    "not-in-training-mode",
    "The model ran in inference mode.",
    "Keras has no `train()` switch. Dropout and batch normalisation act as in training only during a call that "
    "has `training=True`.",
)
IN_TRAINING_MODE = Mistake(
    "in-training-mode",
    "The model ran in training mode.",
    "With `training=True`, dropout is on, and batch normalisation learns from your batch. Pass `training=False`.",
)
ARGUMENTS_SWAPPED = Mistake(
    "arguments-swapped",
    "The model's output and the labels are in each other's place.",
    "Keras's losses and metrics take the labels first: `(y, output)`. PyTorch has the opposite order.",
)
NO_UPDATE = shared.NO_UPDATE.because(
    "`tape.gradient` only returns the gradients. Hand them to the optimizer's `apply_gradients`, each paired with"
    " its variable."
)
OPTIMIZER_NOT_USED = shared.OPTIMIZER_NOT_USED.because(
    "It may have momentum, or another rule of its own. Hand the gradients to its `apply_gradients`."
)
SEVERAL_UPDATES = shared.EXTRA_STEPS.because(
    "Each call of `apply_gradients` is an update, and moves the optimizer's momentum and its count of "
    "steps. Finish the whole loss first, and then apply all its gradients in one call."
)
FROZEN_LAYER_TRAINS = Mistake(
    "frozen-layer-trains",
    "The update changed a frozen layer.",
    "`model.variables` and `model.weights` also hold the weights of frozen layers, and a tape can still find "
    "gradients for them. Use `model.trainable_variables`.",
)
LEFT_TENSORFLOW = shared.RESULT_IS_PYTHON_VALUE.because(
    "The result must be a TensorFlow tensor. `.numpy()`, `float(...)`, NumPy's functions and "
    "`model.predict` all give such values. Return the tensor itself."
)
LOSS_NOT_SCALAR = shared.LOSS_NOT_SCALAR.because(
    "A tape differentiates the sum of its values, with no warning. Reduce every term to the shape `()` "
    "before you add it: a mean for a loss that has one value for each sample, and `sum` for a list of "
    "penalties."
)
LOSS_FN_NOT_USED = shared.LOSS_FN_NOT_USED.because(
    "The caller chooses the loss. Call `loss_fn(y, output)`, and not a loss of your own."
)
LOSS_AFTER_UPDATE = shared.LOSS_AFTER_UPDATE.because(
    "Return the loss that the tape recorded. There is no need to run the model again."
)
OUTPUT_ALTERED = shared.OUTPUT_ALTERED.because(
    "`loss_fn` knows what kind of output the model has. Use no softmax, and do not squeeze it."
)
