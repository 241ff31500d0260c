"""A working rollback, so that an exercise that needs one does not depend on the learner's."""

from autograder.lessons.nan_recovery.training import Run, copied


class Rollback:
    def __init__(self, run: Run) -> None:
        self._model = run.model
        self._parts = [part for part in (run.model, run.optimizer, run.scheduler) if part is not None]
        self.save()

    def save(self) -> None:
        self._saved = [copied(part.state_dict()) for part in self._parts]

    def restore(self) -> None:
        for part, saved in zip(self._parts, self._saved, strict=True):
            part.load_state_dict(copied(saved))
        self._model.zero_grad()
