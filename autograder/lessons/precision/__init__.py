"""The checks of 09_precision."""

from autograder.lessons.precision.autocasting import autocast_step
from autograder.lessons.precision.distance import distance_bias
from autograder.lessons.precision.logs import train_and_log
from autograder.lessons.precision.masters import master_update
from autograder.lessons.precision.moving import move_batch
from autograder.lessons.precision.pooling import pool_tokens
from autograder.lessons.precision.scaling import scaled_epoch
from autograder.lessons.precision.timing import time_step

EXERCISES = [
    move_batch,
    distance_bias,
    autocast_step,
    pool_tokens,
    master_update,
    scaled_epoch,
    time_step,
    train_and_log,
]
