"""Gives a case a known TensorFlow and Keras state, and then puts the learner's back.

Some of that state has no public getter, so this module reaches into both libraries.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from autograder.checking import Draw
from autograder.lessons.gradient_tape.shortcuts import shortcuts
from autograder.tensorflow_setup import keras, tf

# isort: split
from keras.src.backend.common import global_state
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function import polymorphic_function

_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], object], Any]] = [
    (keras.config.floatx, keras.config.set_floatx, "float32"),
    (keras.config.epsilon, keras.config.set_epsilon, 1e-7),
    (tf.config.functions_run_eagerly, tf.config.run_functions_eagerly, False),
    # TF32 keeps three decimal digits, which would make a score depend on the device.
    (
        tf.config.experimental.tensor_float_32_execution_enabled,
        tf.config.experimental.enable_tensor_float_32_execution,
        False,
    ),
]


def tape_is_open() -> bool:
    return record.could_possibly_record()


def is_watched(tensor: Any) -> bool:
    """Whether an open tape would record an operation on `tensor`."""
    return record.should_record_backprop([tensor])


def _device(device: torch.device) -> str:
    """TensorFlow may have no GPU where PyTorch has one. Then the CPU does the work."""
    index = device.index or 0
    if device.type == "cuda" and index < len(tf.config.list_logical_devices("GPU")):
        return f"/GPU:{index}"
    return "/CPU:0"


@contextmanager
def _kept(owner: object, *names: str) -> Iterator[None]:
    saved = {name: getattr(owner, name) for name in names if hasattr(owner, name)}
    try:
        yield
    finally:
        for name, value in saved.items():
            setattr(owner, name, value)


@contextmanager
def _new_keras_session() -> Iterator[None]:
    """The mixed-precision policy, Keras's random generator and the counters behind layer names are all here."""
    session = vars(global_state.GLOBAL_STATE_TRACKER)
    saved = dict(session)
    session.clear()
    try:
        yield
    finally:
        session.clear()
        session.update(saved)


@contextmanager
def known_tensorflow_state(draw: Draw) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(_new_keras_session())
        undo.enter_context(shortcuts(on_cpu=draw.device.type == "cpu"))
        for get, put, value in _SETTINGS:
            if get() != value:
                undo.callback(put, get())
                put(value)

        # Not tf.random.set_seed, which also empties the kernel cache: that is slow, and cannot be undone.
        runtime = context.context()
        undo.enter_context(_kept(runtime, "_seed", "_rng"))
        runtime._seed, runtime._rng = draw.seed % 2**31, random.Random(draw.seed)

        # TensorFlow counts traces by a function's code, so ours would cause warnings in the learner's own cells.
        undo.enter_context(_kept(polymorphic_function, "_frequent_tracing_detector_manager"))
        counter = polymorphic_function._frequent_tracing_detector_manager
        polymorphic_function._frequent_tracing_detector_manager = type(counter)()

        undo.enter_context(tf.device(_device(draw.device)))
        yield
