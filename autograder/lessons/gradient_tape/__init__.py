"""The checks of 07_gradient_tape. Importing them does not start TensorFlow's runtime."""

from autograder.lessons.gradient_tape.conflicts import project_conflicts
from autograder.lessons.gradient_tape.epochs import fit_loop
from autograder.lessons.gradient_tape.gan import gan_step
from autograder.lessons.gradient_tape.inputs import gradient_penalty, input_gradient
from autograder.lessons.gradient_tape.multitask import multitask_step
from autograder.lessons.gradient_tape.shortcuts import warm_up
from autograder.lessons.gradient_tape.steps import make_train_step, make_val_step
from autograder.lessons.gradient_tape.tracing import trace_once
from autograder.lessons.gradient_tape.twin import torch_twin

WARM_UP = warm_up
EXERCISES = [
    input_gradient,
    gradient_penalty,
    make_train_step,
    make_val_step,
    fit_loop,
    trace_once,
    multitask_step,
    project_conflicts,
    gan_step,
    torch_twin,
]
