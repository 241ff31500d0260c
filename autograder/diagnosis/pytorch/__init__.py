"""Turns what PyTorch does into events."""

from autograder.diagnosis.pytorch.checkpoints import Checkpoints
from autograder.diagnosis.pytorch.flags import Flags
from autograder.diagnosis.pytorch.gradients import Gradients
from autograder.diagnosis.pytorch.hooks import Hooks
from autograder.diagnosis.pytorch.modules import Modules
from autograder.diagnosis.pytorch.nonfinite import NonFinite
from autograder.diagnosis.pytorch.optimizers import Optimizers
from autograder.diagnosis.pytorch.precision import Precision
from autograder.diagnosis.pytorch.products import Products
from autograder.diagnosis.pytorch.ranks import Ranks
from autograder.diagnosis.pytorch.scene import Scene
from autograder.diagnosis.pytorch.schedules import Schedules
from autograder.diagnosis.pytorch.shapes import Shapes
from autograder.diagnosis.pytorch.snapshots import Snapshots
from autograder.diagnosis.pytorch.terms import Terms
from autograder.diagnosis.pytorch.tokens import Tokens
from autograder.diagnosis.watching import Watch

_WATCHERS = (
    Gradients,
    Optimizers,
    Modules,
    Shapes,
    Terms,
    NonFinite,
    Precision,
    Schedules,
    Snapshots,
    Flags,
    Hooks,
    Checkpoints,
    Ranks,
    Tokens,
    Products,
)


def attach(watch: Watch) -> None:
    scene = Scene(watch)
    for watcher in _WATCHERS:
        watcher(scene)
