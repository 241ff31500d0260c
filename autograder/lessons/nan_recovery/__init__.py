"""The checks of 03_nan_recovery."""

from autograder.lessons.nan_recovery.distance import safe_distance
from autograder.lessons.nan_recovery.finding import find_nonfinite
from autograder.lessons.nan_recovery.logarithm import masked_log
from autograder.lessons.nan_recovery.policy import train_through_faults
from autograder.lessons.nan_recovery.restoring import rollback
from autograder.lessons.nan_recovery.resuming import resume
from autograder.lessons.nan_recovery.scaling import scaled_step
from autograder.lessons.nan_recovery.skipping import guarded_step
from autograder.lessons.nan_recovery.softmax import masked_log_softmax

EXERCISES = [
    find_nonfinite,
    masked_log,
    safe_distance,
    masked_log_softmax,
    guarded_step,
    rollback,
    train_through_faults,
    scaled_step,
    resume,
]
