"""The mistakes that several exercises of this lesson can meet."""

from autograder.checking import Mistake
from autograder.checking.mistakes import WRITE_WAS_RECORDED
from autograder.lessons import mistakes as shared

MODEL_UNCHANGED = shared.MODEL_UNCHANGED
MEMORY_SHARED = Mistake(
    "memory-shared",
    "Two tensors that should be independent share their memory.",
    "A change to one will change the other. `a.data = b`, `detach()` and `nn.Parameter(b)` copy no values. "
    "`copy_` and `clone` do.",
)
DOTTED_ATTRIBUTE = Mistake(
    "dotted-attribute",
    "You used a dotted name as the name of one attribute.",
    '`getattr`, `setattr` and `add_module` do not follow dots. "body.0" means the child "0" of the child "body", '
    "so go down one part at a time.",
)

IN_PLACE_ON_LEAF = {WRITE_WAS_RECORDED: "leaf Variable that requires grad is being used in an in-place"}
NAME_WITH_DOTS = {DOTTED_ATTRIBUTE: r"has no attribute '\w+\.[\w.]+'|name can\\?'t contain"}
