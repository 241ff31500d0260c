"""The checks of 10_memory."""

from autograder.lessons.memory.checkpoints import recompute, run_checkpointed
from autograder.lessons.memory.chunks import chunked_loss
from autograder.lessons.memory.functions import quantise, swish
from autograder.lessons.memory.samples import per_sample_gradients
from autograder.lessons.memory.saved import saved_bytes
from autograder.lessons.memory.storages import training_bytes
from autograder.lessons.memory.windows import train_truncated

EXERCISES = [
    training_bytes,
    saved_bytes,
    run_checkpointed,
    chunked_loss,
    swish,
    quantise,
    recompute,
    train_truncated,
    per_sample_gradients,
]
