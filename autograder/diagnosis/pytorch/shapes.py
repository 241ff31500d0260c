"""Follows probabilities, and the squares that a column and a vector make, to the loss."""

from dataclasses import dataclass

from torch import Tensor

from autograder.diagnosis.events import AllPairs, Normalised
from autograder.diagnosis.places import Place, here, is_within
from autograder.diagnosis.pytorch.records import ById
from autograder.diagnosis.pytorch.scene import Operation, Scene

_PAIRWISE_LOSSES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"}
LOSSES = {
    *_PAIRWISE_LOSSES,
    "cross_entropy",
    "nll_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "kl_div",
}
_BINARY = {"add", "sub", "mul", "div", "eq", "min", "max", "minimum", "maximum"}
_EACH = {
    *_BINARY,
    "pow",
    "square",
    "abs",
    "neg",
    "exp",
    "log",
    "sqrt",
    "clamp",
    "clip",
    "float",
    "to",
    "detach",
    "where",
    "relu",
}
_SAME_VALUES = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "float", "to", "clone", "view_as"}
_MAKE_A_COLUMN = ("unsqueeze", "getitem", "view", "reshape")
_NORMALISE = ("softmax", "log_softmax", "sigmoid")


@dataclass(frozen=True)
class _Made:
    """`axis` is counted from the end, or 0 if it is not known. A layer in a `Sequential` has no `place`."""

    place: Place | None
    by: str
    axis: int


class Shapes:
    def __init__(self, scene: Scene) -> None:
        self._log = scene.log
        self._columns: ById[tuple[Place, int]] = ById()
        self._squares: ById[AllPairs] = ById()
        self._normalised: ById[_Made] = ById()
        looks = [
            (_MAKE_A_COLUMN, self._column),
            (_BINARY | _PAIRWISE_LOSSES, self._pair),
            (_NORMALISE, self._normalise),
        ]
        for names, look in [*looks, (["nll_loss"], self._raw_scores)]:
            for name in names:
                scene.on_operation[name].append(look)
        scene.followers += [(self._squares, self._follow_square), (self._normalised, self._follow_normalised)]

    def _column(self, operation: Operation) -> None:
        output = operation.result
        if isinstance(output, Tensor) and output.dim() == 2 and output.shape[1] == 1 and operation.args[0].dim() == 1:
            self._columns.put(output, (here(), id(operation.args[0])))

    def _pair(self, operation: Operation) -> None:
        if len(operation.tensors) != 2 or operation.tensors[0].dim() + operation.tensors[1].dim() != 3:
            return
        vector, column = sorted(operation.tensors, key=Tensor.dim)
        if (
            vector.dim() != 1
            or len(vector) < 2
            or column.shape != (len(vector), 1)
            or (vector.is_leaf and vector.requires_grad)
        ):
            return
        place, made = here(), self._columns.get(id(column))
        is_target = not (vector.requires_grad and column.requires_grad)
        if operation.name in _PAIRWISE_LOSSES:
            self._log.add(AllPairs(place, len(vector), operation.result.requires_grad, True))
        # Whoever wants all pairs makes the column for that: on the same line, or from the vector itself.
        elif not (made and (made[0] == place or made[1] == id(vector))) and isinstance(operation.result, Tensor):
            self._squares.put(operation.result, AllPairs(place, len(vector), False, is_target))

    def _follow_square(self, operation: Operation) -> None:
        marks = [self._squares.get(id(tensor)) for tensor in operation.tensors]
        first, output = next(filter(None, marks)), operation.output
        # A mask or a matrix of the same size shows that the square was meant.
        is_alone = all(
            mark or tensor.numel() <= first.size for mark, tensor in zip(marks, operation.tensors, strict=True)
        )
        if output is None or not is_alone:
            return
        if output.dim() == 0 and operation.name in ("mean", "sum", *_PAIRWISE_LOSSES):
            self._log.add(AllPairs(first.place, first.size, output.requires_grad, first.is_target))
        elif operation.name in _EACH and output.shape == (first.size, first.size):
            self._squares.put(output, first)

    def _normalise(self, operation: Operation) -> None:
        output = operation.result
        if output.requires_grad and output.dim():
            axis = 0 if operation.name == "sigmoid" else operation.argument(1, "dim")
            axis = axis % output.dim() - output.dim() if operation.name != "sigmoid" and isinstance(axis, int) else 0
            self._normalised.put(output, _Made(None if is_within("container.py") else here(), operation.name, axis))

    def _follow_normalised(self, operation: Operation) -> None:
        given, output, name = operation.tensors[0], operation.output, operation.name
        if output is None or not (made := self._normalised.get(id(given))):
            return
        if name in _SAME_VALUES:
            keeps_axis = output.shape == given.shape or (made.axis == -1 and output.shape[-1:] == given.shape[-1:])
            self._normalised.put(output, _Made(made.place, made.by, made.axis if keeps_axis else 0))
        elif name == "log" and made.by == "softmax":
            self._normalised.put(output, _Made(made.place, "log_softmax", made.axis))
        elif name in LOSSES or name in ("softmax", "log_softmax", "sigmoid", "logsumexp", "multinomial"):
            classes = 1 - given.dim() if name in ("nll_loss", "cross_entropy") and given.dim() > 1 else 0
            # In a square of similarities, either axis may hold the classes.
            is_square = made.axis and classes and given.shape[made.axis] == given.shape[classes]
            self._log.add(
                Normalised(made.place or here(), made.by, name, made.axis, made.axis if is_square else classes)
            )

    def _raw_scores(self, operation: Operation) -> None:
        given = operation.tensors[0]
        if given.requires_grad and type(given.grad_fn).__name__.startswith(("Addmm", "Mm")):
            self._log.add(Normalised(here(), "linear", "nll_loss"))
