"""Spares TensorFlow the work that a case's small, short-lived models never repay. Nothing here changes a verdict.

Most of it has no public switch.
"""

import ctypes
import sys
import typing
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from pathlib import Path
from types import FrameType
from unittest.mock import patch

from autograder.paths import NOT_THE_LEARNER
from autograder.tensorflow_setup import tf

# isort: split
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.pyct import inspect_utils
from tensorflow.python.eager import context
from tensorflow.python.framework import kernels
from tensorflow.python.util import tf_stack


def warm_up() -> None:
    """For a grader, before it forks. This starts no runtime, and changes no result."""
    if sys.version_info < (3, 12):  # Later versions remember a protocol's members. TensorFlow asks in each operation.
        typing._get_protocol_attrs = cache(typing._get_protocol_attrs)  # type: ignore[attr-defined]
    tf.debugging.enable_traceback_filtering()  # The default. Until it is set, each operation fails to look it up.
    # The first graph to run adds XLA's kernels to TensorFlow's list, and has it copied.
    with suppress(OSError, AttributeError):  # Python has no name for it. In another build, the graph still does it.
        library = ctypes.CDLL(str(Path(tf.__file__).with_name("libtensorflow_cc.so.2")))
        library["_ZN10tensorflow13XlaOpRegistry26RegisterCompilationKernelsEv"]()
    kernels.get_registered_kernels_for_op("NoOp")


@contextmanager
def _graphs_as_traced() -> Iterator[None]:
    """A case runs each graph once or twice, so optimising it costs far more than it saves."""
    options = context.context()._optimizer_experimental_options
    saved = dict(options)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        options.clear()
        tf.config.optimizer.set_experimental_options(saved)


@contextmanager
def _operations_as_they_are() -> Iterator[None]:
    """TensorFlow wraps each new eager operation in a graph, to choose its device. A case on the CPU needs none."""
    context.ensure_initialized()
    wrap = partial(pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction, context.context()._handle)
    wrap(False)
    try:
        yield
    finally:
        wrap(True)


def _one_traceback_for_each_line() -> AbstractContextManager[object]:
    """A graph keeps a traceback for each operation. A verdict shows only the learner's lines, which many share."""
    extract, known = tf_stack.extract_stack, {}
    is_theirs = cache(lambda file: not file.startswith(NOT_THE_LEARNER))

    def shared(stacklevel: int = 1) -> object:
        frame: FrameType | None = sys._getframe()
        places = []
        while frame:
            if is_theirs(frame.f_code.co_filename):
                places.append((frame.f_code.co_filename, frame.f_code, frame.f_lasti))
            frame = frame.f_back
        if (key := tuple(places)) not in known:
            known[key] = extract(stacklevel + 1)
        return known[key]

    return patch.object(tf_stack, "extract_stack", shared)


@contextmanager
def shortcuts(*, on_cpu: bool) -> Iterator[None]:
    with (
        _graphs_as_traced(),
        _operations_as_they_are() if on_cpu else nullcontext(),
        _one_traceback_for_each_line(),
        # For each function that it converts, AutoGraph searches every loaded module, in case the source is in a zip.
        patch.object(inspect_utils, "_fix_linecache_record", lambda function: None, create=True),
    ):
        yield
