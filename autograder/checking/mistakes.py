"""A named mistake, and those that any exercise can meet."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Mistake:
    """`headline` must be true of every answer that shows the mistake's signature.

    The slug is stored in results, so it never changes. `why` follows the evidence and explains it.
    """

    slug: str
    headline: str
    why: str

    def because(self, why: str) -> "Mistake":
        """The same mistake, with advice that fits one exercise."""
        return replace(self, why=why)


WRONG_DEVICE = Mistake(
    "wrong-device",
    "A tensor is on the wrong device.",
    "That fails when the input is on a GPU. A new tensor is made on the CPU unless you pass `device=` with the "
    "input's device. `.cpu()`, `.cuda()`, NumPy and `.to(device)` with a global `device` can all leave that device.",
)
WRONG_DTYPE = Mistake(
    "wrong-dtype",
    "The values are right, but the dtype is not.",
    "A new tensor gets a default dtype unless you pass `dtype=`, and mixing dtypes can change the result's.",
)
VIEW_FAILS = Mistake(
    "view-needs-contiguous",
    "`view` does not work on a tensor with this memory layout.",
    "`view` never copies, so it cannot merge the axes of a transposed or sliced tensor. `reshape` copies when it must.",
)
INPUT_CHANGED = Mistake(
    "input-changed",
    "Your code changed something that it should leave alone.",
    "The caller still uses that object. In-place operations, such as `+=`, `t[i] = ...` and methods that "
    "end in `_`, write into it and into every view of it.",
)
GRAPH_CUT = Mistake(
    "graph-cut",
    "No gradient flows from your result back to the input.",
    "Autograd loses the path at `.detach()`, `.data`, `.item()`, `.tolist()`, `torch.tensor(...)` and "
    "inside `torch.no_grad()`.",
)
HOOKS_LEFT = Mistake(
    "hooks-left",
    "A hook is still registered after your code has finished.",
    "A hook stays until `remove()` is called on its handle. It will run again on every later call.",
)
MODE_CHANGED = Mistake(
    "mode-changed",
    "Your code switched a module between training and evaluation mode.",
    "`train()` and `eval()` stay in effect after you return, and they change what Dropout and BatchNorm do.",
)
PARAMETER_REPLACED = Mistake(
    "parameter-replaced",
    "The model now holds a different `Parameter` object.",
    "An optimizer that was built earlier still holds the old object, so it will never train the new one. Write "
    "the values into the parameter that is already there.",
)
REQUIRES_GRAD_CHANGED = Mistake(
    "requires-grad-changed",
    "A parameter's `requires_grad` changed.",
    "That freezes a parameter that should train, or trains one that was frozen. `torch.no_grad()` lets you write "
    "without touching the flag.",
)
WRITE_WAS_RECORDED = Mistake(
    "write-was-recorded",
    "You wrote into a parameter while autograd was recording.",
    "Setting a weight is not a part of the model's computation. Do it inside `with torch.no_grad():`.",
)
SCALAR_SLICED = Mistake(
    "scalar-sliced",
    "You sliced a tensor that has no axes.",
    "A parameter and its gradient can be single numbers, with the shape `()`. `[:]` needs an axis. `[...]` does not, "
    "and neither do methods such as `zero_`, `fill_` and `copy_`.",
)
GRADIENT_IS_NONE = Mistake(
    "gradient-is-none",
    "Your code used `None` as if it were a tensor.",
    "`.grad` is None before the first `backward()`, after `zero_grad()`, and for a parameter that is frozen or that "
    "the loss does not use. Test for None before you use it.",
)
