"""The checks of 11_scale."""

from autograder.lessons.scale.accumulation import accumulate_ddp
from autograder.lessons.scale.averaging import average_gradients
from autograder.lessons.scale.breaks import capped_mean
from autograder.lessons.scale.checkpoints import portable_state
from autograder.lessons.scale.evaluation import evaluate
from autograder.lessons.scale.padding import collate
from autograder.lessons.scale.recompiling import fade_in
from autograder.lessons.scale.sharding import shard
from autograder.lessons.scale.skipping import step_together
from autograder.lessons.scale.weighting import backward_by_token
from autograder.lessons.scale.workers import seed_worker

EXERCISES = [
    average_gradients,
    accumulate_ddp,
    collate,
    backward_by_token,
    shard,
    evaluate,
    seed_worker,
    step_together,
    capped_mean,
    fade_in,
    portable_state,
]
