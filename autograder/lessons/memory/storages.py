"""The bytes of a model and its optimizer. Each case builds its tensors, so it knows their sizes."""

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from autograder.checking import Answer, Draw, Mistake, OneOf, expect, expect_close, expect_type, new_exercise
from autograder.checking.mistakes import GRADIENT_IS_NONE
from autograder.lessons.awkward import optimizer_for
from autograder.lessons.memory.common import STORAGE_COUNTED_AGAIN, VIEW_MEASURED
from autograder.lessons.memory.sweeps import SWEEP, Swept, flip
from autograder.lessons.mistakes import NOT_PYTHON_NUMBERS

training_bytes = new_exercise(
    "training_bytes",
    kind=Swept,
    errors={
        GRADIENT_IS_NONE.because(
            "A `.grad` can be None, and so can a value in the optimizer's state. `torch.is_tensor` tells you what to "
            "skip."
        ): r"'NoneType' object has no attribute '(untyped_storage|storage|numel|nbytes|data_ptr|element_size)'",
        Mistake(
            "state-value-not-a-tensor",
            "Your code takes a plain Python value for a tensor.",
            "`optimizer.state` maps each parameter to a dict. The values of that dict may be tensors or numbers.",
        ): r"'(int|float|dict|str)' object has no attribute '(untyped_storage|storage|numel|nbytes|data_ptr)'",
    },
    hints=[
        "The three keys need the same work. Write one helper that takes some values and returns their bytes.",
        "In the helper, skip what is not a tensor. Fill a dict that maps the address of each storage to its size.",
        "The weights come from `parameters()` and `buffers()`. For the optimizer you need two loops: over the values "
        "of `optimizer.state`, and over the values of each of those.",
    ],
)
_KEYS = ("weights", "gradients", "optimizer")


def _holding(*tensors: Tensor) -> nn.Module:
    """Each tensor becomes a parameter of a layer of its own, with no copy."""
    return nn.Sequential(*(nn.ParameterList([tensor]) for tensor in tensors))


def _give_gradients(model: nn.Module) -> None:
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)


def _expect_bytes(
    answer: Answer,
    model: nn.Module,
    optimizer: Optimizer,
    given: str,
    /,
    *sizes: int,
    **mistakes: dict[Mistake, object],
) -> None:
    """`mistakes` has, for a key, the count that each mistake gives."""
    result = expect_type(answer(model, optimizer), dict)
    expect_close(dict.fromkeys(result), dict.fromkeys(_KEYS))
    for key, size in zip(_KEYS, sizes, strict=True):
        kind = type(result[key]).__name__
        expect(kind == "int", f"The count for `{key}` is of type {kind}; it should be an int.", NOT_PYTHON_NUMBERS)
        expect_close(result[key], size, f"the count for `{key}`", given=given, mistakes=mistakes.get(key))


@training_bytes.case("it counts the weights, the gradients and the state of AdamW")
def after_a_step(answer: Answer, draw: Draw) -> None:
    inputs, outputs = draw.sizes(2, 3, 9)
    model = draw.module(nn.Sequential(nn.Linear(inputs, outputs), nn.Linear(outputs, inputs)))
    optimizer, values = AdamW(model.parameters()), 2 * inputs * outputs + inputs + outputs
    _give_gradients(model)
    optimizer.step()
    given = f"The model has {values} float32 values in 4 parameters, and AdamW has made one step."
    _expect_bytes(answer, model, optimizer, given, 4 * values, 4 * values, 8 * values + 4 * 4)


@training_bytes.case("only gradients and state that exist are counted")
def partly_trained(answer: Answer, draw: Draw) -> None:
    a, b, c, d = draw.sizes(4, 3, 12)
    model = _holding(*(draw.normal(size) for size in (a, b, c, d)))
    trained, frozen, not_held, unused = model.parameters()
    optimizer, total = optimizer_for(draw, [unused, frozen, trained], 0.1, momentum=0.9), 4 * (a + b + c + d)
    _expect_bytes(answer, model, optimizer, "There has been no `backward()` yet.", total, 0, 0)
    for parameter in (trained, frozen, not_held):
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    frozen.requires_grad_(False)
    given = (
        f"SGD with momentum has stepped two parameters, of {a} and {b} values, and the second was then frozen. One of "
        f"{c} values has a gradient and is not in the optimizer. One of {d} is unused."
    )
    _expect_bytes(answer, model, optimizer, given, total, 4 * (a + b + c), 4 * (a + b))


@training_bytes.case("a parameter from outside the model counts only with its state")
def outside_the_model(answer: Answer, draw: Draw) -> None:
    a, b = draw.sizes(2, 3, 12)
    model, other = nn.ParameterList([draw.normal(a)]), _holding(draw.normal(b))
    both = nn.ModuleList([model, other])
    optimizer = SGD(both.parameters(), momentum=0.9)
    _give_gradients(both)
    optimizer.step()
    given = f"SGD with momentum has stepped the model's {a} values, and a parameter of {b} that is not in the model."
    _expect_bytes(answer, model, optimizer, given, 4 * a, 4 * a, 4 * (a + b))
    optimizer.zero_grad()
    _expect_bytes(answer, model, optimizer, f"{given} Then `zero_grad()` was called.", 4 * a, 0, 4 * (a + b))


@training_bytes.case("buffers count, in every dtype, and values that are not tensors do not")
def buffers_and_dtypes(answer: Answer, draw: Draw) -> None:
    a, b, c, d = draw.sizes(4, 5, 14)
    model = _holding(draw.normal(a, dtype=torch.float16))
    (weight,) = model.parameters()
    inner = model.get_submodule("0")
    model.register_buffer("average", draw.normal(b))
    model.register_buffer("rate", draw.normal())
    inner.register_buffer("counts", draw.integers(c, below=9))
    inner.register_buffer("mask", draw.normal(d) > 0, persistent=False)
    _give_gradients(model)
    optimizer = SGD([weight], lr=0.1)
    optimizer.state[weight] = {"codes": draw.integers(a, below=9).byte(), "updates": 3, "rate": 0.5, "last": None}
    given = (
        f"The parameter has {a} float16 values, and its state has {a} uint8 values. The buffers have 1 and {b} "
        f"float32, {c} int64 and {d} bool values. The last is not in `state_dict()`."
    )
    _expect_bytes(answer, model, optimizer, given, 2 * a + 4 + 4 * b + 8 * c + d, 2 * a, a)


@training_bytes.case("a tied weight counts once, and two equal weights count twice")
def tied(answer: Answer, draw: Draw) -> None:
    shared = nn.Parameter(draw.normal(*draw.sizes(2)))
    model, size = _holding(shared, shared, shared.detach().clone()), 4 * shared.numel()
    _give_gradients(model)
    given = f"Two layers share one weight of {size} bytes, and a third layer has a copy of it."
    again: dict[Mistake, object] = {STORAGE_COUNTED_AGAIN: 3 * size}
    _expect_bytes(answer, model, SGD(model.parameters()), given, 2 * size, 2 * size, 0, weights=again, gradients=again)


@training_bytes.case("views of one storage count once")
def views(answer: Answer, draw: Draw) -> None:
    parts = draw.sizes(2, 3, 9)
    size = 4 * sum(parts)
    weights, gradients = (draw.normal(sum(parts)).split(parts) for _ in range(2))
    # Of another size, so that an estimate from the weights cannot look like a storage that is counted again.
    state = draw.integers(sum(parts), below=9).byte().split(parts)
    model = _holding(*weights)
    model.register_buffer("alias", weights[1])
    optimizer = SGD(model.parameters())
    for parameter, gradient, codes in zip(model.parameters(), gradients, state, strict=True):
        parameter.grad, optimizer.state[parameter] = gradient, {"codes": codes}
    given = "Under each key, all the tensors are views of one storage."
    again: dict[Mistake, object] = {STORAGE_COUNTED_AGAIN: OneOf(2 * size, 3 * size)}
    twice: dict[Mistake, object] = {STORAGE_COUNTED_AGAIN: size // 2}
    _expect_bytes(
        answer, model, optimizer, given, size, size, size // 4, weights=again, gradients=again, optimizer=twice
    )


@training_bytes.case("a storage counts in full, whatever its tensor shows")
def slices(answer: Answer, draw: Draw) -> None:
    rows, width = draw.sizes(2, 5, 9)
    model = _holding(draw.normal(rows, width)[1])
    (weight,) = model.parameters()
    weight.grad = draw.normal(2 * width)[:width]
    optimizer = SGD([weight])
    optimizer.state[weight] = {"scale": draw.normal(1).expand(width), "queue": draw.normal(2)[:0]}
    given = (
        f"The weight is one row of a {rows} by {width} float32 tensor. Its gradient is half of a storage, and its "
        "state is one value, expanded, and an empty slice of two values."
    )
    shown: dict[Mistake, object] = {VIEW_MEASURED: 4 * width}
    sizes = 4 * rows * width, 8 * width, 12
    _expect_bytes(answer, model, optimizer, given, *sizes, weights=shown, gradients=shown, optimizer=shown)


class _Storages:
    """Hands out views of a few storages, in any dtype. `used` has the bytes of those that have a view."""

    def __init__(self, draw: Draw, count: int) -> None:
        self.draw, self.used = draw, dict[int, int]()
        self.wholes = [torch.zeros(8 * draw.integer(4, 9), dtype=torch.uint8, device=draw.device) for _ in range(count)]

    def view(self, like: Tensor | None = None) -> Tensor:
        place = self.draw.integer(0, len(self.wholes) - 1)
        self.used[place] = len(self.wholes[place])
        dtype = (
            self.draw.choice([torch.float32, torch.bfloat16, torch.int64, torch.bool]) if like is None else like.dtype
        )
        shape = torch.Size(self.draw.choice([(), (0,), (2,), (1, 3)])) if like is None else like.shape
        start = self.draw.integer(0, 1)
        return self.wholes[place].view(dtype)[start : start + shape.numel()].view(shape)


@training_bytes.case(SWEEP)
def any_layout(answer: Answer, draw: Draw) -> None:
    for count in [*range(5)] * 6 + [300]:
        weights, gradients, state = pools = [_Storages(draw, draw.integer(count // 2 + 1, count + 1)) for _ in _KEYS]
        model, inner, held = nn.Module(), nn.Module(), [nn.Parameter(draw.normal(1))]
        model.inner = inner
        for number in range(count):
            owner, tensor = draw.choice([model, inner]), weights.view()
            if draw.integer(0, 3) == 0:
                owner.register_buffer(f"buffer{number}", tensor, persistent=flip(draw))
                continue
            parameter = nn.Parameter(tensor, requires_grad=tensor.is_floating_point() and flip(draw))
            owner.register_parameter(f"weight{number}", parameter)
            parameter.grad = gradients.view(tensor) if tensor.is_floating_point() and draw.integer(0, 3) else None
            held += [parameter] * flip(draw)
        optimizer = SGD([{"params": held[:1]}, {"params": held[1:]}])
        for parameter in held:
            optimizer.state[parameter] = {key: state.view() if flip(draw) else 1 for key in ("step", "average")}
        given = (
            f"The model has {count} parameters and buffers, frozen or not. Under each key, the tensors are views of "
            "shared storages, in several dtypes. Some are empty, and some have no axes."
        )
        _expect_bytes(answer, model, optimizer, given, *(sum(pool.used.values()) for pool in pools))
