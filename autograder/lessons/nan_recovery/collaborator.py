"""A working rollback, so that an exercise that needs one does not depend on the learner's."""

import copy
from collections.abc import Callable

from torch import Tensor

from autograder.lessons.nan_recovery.training import Run


class Rollback:
    def __init__(self, run: Run) -> None:
        self._model = run.model
        self._parts = [part for part in (run.model, run.optimizer, run.scheduler) if part is not None]
        self.save()

    def save(self) -> None:
        self._saved = [_cloned(part.state_dict()) for part in self._parts]

    def restore(self) -> None:
        for part, saved in zip(self._parts, self._saved, strict=True):
            part.load_state_dict(_cloned(saved))
        self._model.zero_grad()


def _cloned(state: dict) -> dict:
    """A deep copy, several times faster than `copy.deepcopy` on tensors."""
    result = copy.copy(state)
    for key, value in state.items():
        clone: Callable = Tensor.clone if isinstance(value, Tensor) else copy.deepcopy
        result[key] = _cloned(value) if isinstance(value, dict) else clone(value)
    return result
