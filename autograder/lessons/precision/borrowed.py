"""The mistakes of lessons 1 and 3 that this lesson meets again."""

from autograder.lessons.nan_recovery.mistakes import BAD_GRADIENT_KEPT
from autograder.lessons.nan_recovery.policy import BATCHES_LEFT_OUT
from autograder.lessons.nan_recovery.scaling import (
    CLIPPED_WHILE_SCALED,
    CLIPPING_RAISES,
    LOSS_NOT_SCALED,
    NO_GRADIENTS,
    SCALE_SET_WRONG,
    STEPPED_ON_OVERFLOW,
    UNSCALED_TWICE,
)
from autograder.lessons.nan_recovery.softmax import EXP_OVERFLOWS, FILL_TOO_HIGH, NORMALISED_OVER_ALL, WRONG_AXIS
from autograder.lessons.zero_grad.clearing import ZEROS_NOT_NONE
from autograder.lessons.zero_grad.epoch import CLIPPED_EACH_BATCH
from autograder.lessons.zero_grad.mistakes import (
    CLEARED_BEFORE_STEP,
    INPUT_ALTERED,
    NO_BACKWARD,
    NO_GRAPH,
    NO_STEP,
    NOT_AVERAGED,
    ONLY_LAST_COUNTS,
    STEPS_EVERY_BATCH,
    TARGET_ALTERED,
)

__all__ = [
    "BAD_GRADIENT_KEPT",
    "BATCHES_LEFT_OUT",
    "CLEARED_BEFORE_STEP",
    "CLIPPED_EACH_BATCH",
    "CLIPPED_WHILE_SCALED",
    "CLIPPING_RAISES",
    "EXP_OVERFLOWS",
    "FILL_TOO_HIGH",
    "INPUT_ALTERED",
    "LOSS_NOT_SCALED",
    "NORMALISED_OVER_ALL",
    "NOT_AVERAGED",
    "NO_BACKWARD",
    "NO_GRADIENTS",
    "NO_GRAPH",
    "NO_STEP",
    "ONLY_LAST_COUNTS",
    "SCALE_SET_WRONG",
    "STEPPED_ON_OVERFLOW",
    "STEPS_EVERY_BATCH",
    "TARGET_ALTERED",
    "UNSCALED_TWICE",
    "WRONG_AXIS",
    "ZEROS_NOT_NONE",
]
