"""Compares the targets of a loss with the token ids that the model has read."""

from collections.abc import Iterator

from torch import Tensor

from autograder.diagnosis.events import TokenTargets
from autograder.diagnosis.places import Place, here
from autograder.diagnosis.pytorch.records import Backward
from autograder.diagnosis.pytorch.scene import Operation, Scene

_CLOSELY, _MAX_KEPT, _ENOUGH = 20, 8, 8  # Backward passes, tensors in each, and tokens that rule out chance.


def _in_rows(ids: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each way to lay both out with one row for each text. Either axis may be that of time."""
    for axis, rows in enumerate(ids.shape):
        if targets.numel() % rows == 0 and 0 <= ids.shape[1 - axis] - targets.numel() // rows <= 2:
            yield (ids.T, targets.reshape(-1, rows).T) if axis else (ids, targets.reshape(rows, -1))


def _is_shifted(ids: Tensor, targets: Tensor, shift: int, ignored: int) -> bool:
    later = ids[:, shift : shift + targets.shape[1]]
    overlap = targets[:, : later.shape[1]]
    scored = overlap[overlap != ignored]
    return len(scored) >= _ENOUGH and len(scored.unique()) > 2 and scored.equal(later[overlap != ignored])


def _padding(ids: Tensor, targets: Tensor, ignored: int) -> int | None:
    """An id that fills the ends of the rows to different lengths, and stands nowhere else."""
    targets = targets[:, (targets != ignored).any(0)]  # A model that shifts the labels adds an ignored column.
    last = int(targets[:, -1].mode().values)
    tails = (targets == last).flip(1).cumprod(1).sum(1)
    is_filler = tails.sum() == (targets == last).sum() and tails.max() - tails.min() >= 2
    is_in_text = ((ids[:, 1:-1] == last) & (ids[:, 2:] != last)).any()
    return last if is_filler and not is_in_text and last != ignored else None


class Tokens:
    def __init__(self, scene: Scene) -> None:
        self._log = scene.log
        self._ids: list[Tensor] = []
        self._place, self._shifts = Place(), set[int]()
        self._padding: int | None = None
        scene.on_operation["embedding"].append(self._read)
        scene.on_operation["cat"].append(self._join)
        for name in ("cross_entropy", "nll_loss"):
            scene.on_operation[name].append(self._score)
        scene.before_backward.append(self._backward)

    def _read(self, operation: Operation) -> None:
        ids = operation.tensors[0]
        if self._log.backwards < _CLOSELY and ids.dim() == 2 and ids.numel() and not ids.is_floating_point():
            self._ids = [*self._ids[1 - _MAX_KEPT :], ids.long().cpu()]

    def _join(self, operation: Operation) -> None:
        """After a soft prompt or an image is put before a text, the text's columns are no longer known."""
        result = operation.result
        if self._ids and result.dim() == 3:
            moved = {one.shape[:2] for one in operation.tensors} - {result.shape[:2]}
            self._ids = [ids for ids in self._ids if ids.shape not in moved]

    def _score(self, operation: Operation) -> None:
        if not self._ids or not operation.result.requires_grad or operation.tensors[1].is_floating_point():
            return
        targets, ignored = operation.tensors[1].long().cpu(), operation.kwargs.get("ignore_index", -100)
        counts_all = operation.kwargs.get("reduction", "mean") != "none" and len(operation.tensors) == 2
        for ids, rows in (pair for read in self._ids for pair in _in_rows(read, targets)):
            if shifts := {shift for shift in range(3) if _is_shifted(ids, rows, shift, ignored)}:
                self._place, self._shifts = here(), self._shifts | shifts
                self._padding = _padding(ids, rows, ignored) if counts_all and 1 in shifts else self._padding

    def _backward(self, roots: list[Tensor], backward: Backward) -> None:
        if self._ids:
            self._log.add(TokenTargets(self._place, frozenset(self._shifts), self._padding))
        self._ids, self._place, self._shifts, self._padding = [], Place(), set(), None
