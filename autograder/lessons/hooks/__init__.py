"""The checks of 05_hooks."""

from autograder.lessons.hooks.activations import capture_activations
from autograder.lessons.hooks.calls import record_call
from autograder.lessons.hooks.cam import grad_cam
from autograder.lessons.hooks.clamping import clamp_gradient
from autograder.lessons.hooks.nonfinite import first_nonfinite_layer
from autograder.lessons.hooks.normalising import normalise_gradients
from autograder.lessons.hooks.patching import patched
from autograder.lessons.hooks.recording import record_gradients
from autograder.lessons.hooks.stepping import step_in_backward

EXERCISES = [
    capture_activations,
    record_call,
    patched,
    record_gradients,
    normalise_gradients,
    clamp_gradient,
    step_in_backward,
    first_nonfinite_layer,
    grad_cam,
]
