"""The mistakes that several exercises of this lesson can meet."""

from autograder.checking import Mistake
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import NOT_DETACHED as NOT_DETACHED

OUTPUT_OVERWRITTEN = Mistake(
    "output-overwritten",
    "A later in-place operation changed the output that you kept.",
    "`detach()` shares memory with the tensor, and so does `cpu()` on a CPU. Only a copy keeps the values. "
    "Make it inside the hook, with `clone()`.",
)
SHARED_NAME = Mistake(
    "hooks-share-a-name",
    "All your hooks wrote under the last name.",
    "A function that is defined in a loop reads the loop's variable when it runs, and by then the loop has ended. "
    "Give each hook its own name with `partial` or a default argument.",
)
OTHER_MODE = shared.RAN_IN_OTHER_MODE.because(
    "BatchNorm and Dropout give other outputs in each mode. The caller chooses the mode."
)
EDIT_LOST = Mistake(
    "edit-lost",
    "Your edit had no effect.",
    "A hook must return the new value. If it returns `None`, PyTorch keeps the old one. Assigning to the hook's "
    "argument changes only a local name. The hook must also still be registered when the pass runs.",
)
GRADIENT_EDITED_IN_PLACE = Mistake(
    "gradient-edited-in-place",
    "Your hook changed a gradient in place.",
    "Autograd may hand the same tensor to several branches, so the edit reaches them all. Return a new tensor.",
)
GRAD_READ_TOO_EARLY = Mistake(
    "grad-read-too-early",
    "Your code used `.grad` while it was still `None`.",
    "A hook from `register_hook` runs before the gradient is stored, and gets the gradient as its argument. "
    "Only a post-accumulate hook finds it in `.grad`: in that of the hook's own argument, and until you clear it.",
)
LEGACY_HOOK = Mistake(
    "legacy-hook",
    "You used the old `register_backward_hook`.",
    "It sees only the last operation inside the module. Use `register_full_backward_hook`.",
)
FULL_HOOK_BEFORE_IN_PLACE = Mistake(
    "full-hook-before-in-place",
    "A full backward hook met an in-place operation.",
    "PyTorch forbids changing such a module's output in place. Take the output in a forward hook instead. Then "
    "put a tensor hook on it, or pass a clone on to the rest of the model.",
)
WRONG_CONTAINER = Mistake(
    "wrong-container",
    "Your result is not in the kind of container that the exercise asks for.",
    "A list, a tuple, a dict and a generator are different types, and the caller relies on the one that is stated.",
)
RAN_ONCE_ONLY = Mistake(
    "only-first-use",
    "Your hook is right the first time, but not the second time.",
    "It must do the same work each time. Do not let it remove itself, and keep nothing from an earlier run.",
)
AXIS_SQUEEZED = shared.SQUEEZED_TOO_MUCH.because(
    "`squeeze()` with no argument removes every axis of size 1, also that of a batch with one sample."
)

LEGACY_ERROR = {LEGACY_HOOK: "Cannot use both regular backward hooks and full backward hooks"}
