"""Does, before any submission is seen, the slow work that each worker would otherwise do."""

import gc
import importlib
import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from autograder.errors import UserError
from autograder.grading.job import Settings, Step
from autograder.grading.sandbox import isolation
from autograder.grading.sandbox.deferred import defer_compiler, deferring
from autograder.grading.sandbox.shell import Shell, make_shell
from autograder.lessons import load_exercises, own_warm_up, recall

# What a library imports only on first use. Importing starts no thread and no device.
_LATE_IMPORTS = {
    "torch": ("numpy.random", "torch._lazy.ts_backend", "torch.profiler._cupti_monitor", "torch.utils.serialization"),
    "matplotlib": ("matplotlib.pyplot", "matplotlib_inline.backend_inline"),
}
# PyTorch's compiler is loaded too, except in these lessons. Their known answers load only these parts of it.
_WITHOUT_COMPILER: dict[str, tuple[str, ...]] = {
    "01_zero_grad": (),
    **dict.fromkeys(("02_parameters", "08_clinic", "09_precision"), ("torch.fx.experimental.symbolic_shapes",)),
}
# Keras loads these for sound files, for plots and for scikit-learn.
_KERAS_EXTRAS = ("scipy.signal", "keras.src.visualization", "keras.visualization", "keras.wrappers")


@contextmanager
def _importing() -> Iterator[None]:
    gc.disable()  # Imports make no garbage, and collecting takes a fifth of their time.
    yield
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


def _load(modules: Iterable[str]) -> None:
    for module in modules:
        with suppress(Exception, SystemExit):  # The cell that needs it will say so.
            importlib.import_module(module)


def _warm(lesson: str, modules: Iterable[str]) -> None:
    """Loads the modules, and does for them what would otherwise make their first use slow."""
    late = _LATE_IMPORTS | {"torch": (*_LATE_IMPORTS["torch"], *_WITHOUT_COMPILER.get(lesson, ["torch._dynamo"]))}
    _load(name for module in modules for name in (module, *late.get(module.partition(".")[0], ())))
    if pyplot := sys.modules.get("matplotlib.pyplot"):  # The first figure takes twice as long as later ones.
        with suppress(Exception):
            pyplot.Figure().add_subplot().figure.savefig(io.BytesIO(), bbox_inches="tight")


def warm_up(lesson: str, folder: Path) -> Shell:
    """Does, once, all that depends only on the lesson's name. A lesson that cannot load is reported later."""
    with _importing():
        shell = make_shell(str(folder))
        with suppress(UserError), deferring(*_KERAS_EXTRAS):
            if load_exercises(lesson, folder):
                (own_warm_up(lesson) or partial(_warm, lesson, ["torch"]))()
            recall(lesson)
        if lesson in _WITHOUT_COMPILER:
            defer_compiler()
        shell.run(Step("code", 0, "0"), 0)
    return shell


def prepare(settings: Settings, workers: Path) -> None:
    """Does, once, all else that does not depend on the submission."""
    with _importing():
        (_load if own_warm_up(settings.lesson) else partial(_warm, settings.lesson))(settings.imports)
        isolation.prepare(settings, workers)
