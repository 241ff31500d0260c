"""The mistakes that several exercises of this lesson can meet."""

from autograder.checking import Mistake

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
    "Inside a `tf.function`, a tensor stands for a value that will come later. `.numpy()` and NumPy's functions "
    "cannot work on it. Use TensorFlow's operations there.",
)
COMMON_ERRORS = {
    OUTSIDE_THE_TAPE: "No gradients provided for any variable",
    TAPE_USED_TWICE: "non-persistent GradientTape can only be used",
    WATCHED_A_VARIABLE: r"Passed in object <(Keras)?Variable.*not tf\.Tensor",
    NUMPY_WHILE_TRACING: r"'SymbolicTensor' object has no attribute 'numpy'|Cannot convert a symbolic tf\.Tensor",
}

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
NO_UPDATE = Mistake(
    "no-update",
    "The weights did not move.",
    "`tape.gradient` only returns the gradients. Hand them to the optimizer's `apply_gradients`, each paired "
    "with its variable.",
)
