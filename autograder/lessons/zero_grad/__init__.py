"""The checks of 01_zero_grad."""

from autograder.lessons.zero_grad.accumulation import accumulate
from autograder.lessons.zero_grad.clearing import clear_gradients, freeze_mid_run
from autograder.lessons.zero_grad.epoch import train_epoch
from autograder.lessons.zero_grad.gan import gan_step
from autograder.lessons.zero_grad.owners import step_two_models, step_two_optimizers
from autograder.lessons.zero_grad.step import train_step

EXERCISES = [
    train_step,
    clear_gradients,
    freeze_mid_run,
    step_two_models,
    step_two_optimizers,
    accumulate,
    train_epoch,
    gan_step,
]
