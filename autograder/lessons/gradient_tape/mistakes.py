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
COMMON_ERRORS = {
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
