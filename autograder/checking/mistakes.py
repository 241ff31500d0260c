"""A named mistake, and those that any exercise can meet."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Mistake:
    """`headline` must be true of every answer that shows the mistake's signature.

    The slug is stored in results, so it never changes. `why` follows the evidence and explains it.
    """

    slug: str
    headline: str
    why: str


WRONG_DEVICE = Mistake(
    "wrong-device",
    "A tensor is on the wrong device.",
    "A new tensor is made on the CPU unless you say otherwise, and that fails when the input is on a GPU. "
    "Pass `device=` with the input's device when you make a tensor, and keep the result on that device.",
)
WRONG_DTYPE = Mistake(
    "wrong-dtype",
    "The values are right, but the dtype is not.",
    "A new tensor gets a default dtype unless you pass `dtype=`, and mixing dtypes can change the result's.",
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
