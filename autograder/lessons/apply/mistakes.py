"""The mistakes that several exercises of this lesson can meet."""

from autograder.checking import Mistake
from autograder.checking.mistakes import WRITE_WAS_RECORDED
from autograder.lessons import mistakes as shared

ATTRIBUTE_ASSUMED = Mistake(
    "attribute-assumed",
    "Your code asked a module for an attribute that it does not have.",
    "A model holds modules of many types, and `apply` visits all of them, containers too. Test the type with "
    "`isinstance` first. The name of a class says nothing about its attributes.",
)
NONE_USED = Mistake(
    "none-used-as-tensor",
    "Your code used `None` as if it were a tensor.",
    "A layer made with `bias=False` still has the attribute `bias`, and its value is `None`. So `hasattr` is not "
    "enough: test with `is not None`.",
)
NOT_A_FUNCTION = Mistake(
    "not-a-function",
    "You gave `apply` something that it cannot call.",
    "Pass the function itself, as in `model.apply(visit)`. With `model.apply(visit(model))` you call it yourself, "
    "and `apply` gets its result.",
)
ARGUMENT_MISSING = Mistake(
    "fn-needs-more-arguments",
    "The function that you gave to `apply` needs more than one argument.",
    "`apply` passes only the module. To pass more, use `partial`, or read the value from the outer function.",
)
TENSOR_AS_CONDITION = shared.TENSOR_AS_CONDITION.because(
    "`if tensor:` does that, and so does `tensor in a_list`, which compares values. Use `is not None` to test for"
    " a missing bias, and a set to look for an object."
)
APPLY_NOT_USED = Mistake(
    "apply-not-used",
    "Your code never called `Module.apply`.",
    "A loop can do this job too, but this exercise practises `apply`. Write a function for one module, and pass it.",
)
MODEL_NOT_RETURNED = Mistake(
    "model-not-returned",
    "You did not return the module that you were given.",
    "Like `apply`, your function works in place and returns the same object, so that calls can be chained.",
)
CLASS_CHANGED = Mistake(
    "class-changed",
    "You changed the class `Function` itself.",
    "Every `Function` in every model shares the class, so they would all change. Change only the objects in this "
    "model.",
)
OTHER_MODULE_CHANGED = Mistake(
    "other-module-changed",
    "You changed a module that you should leave alone.",
    "`apply` visits every module. Choose yours with `isinstance`: another module can have a similar class name, or "
    "attributes of the same names.",
)
FOLLOWS_ORIGINAL = Mistake(
    "copy-follows-original",
    "A deep copy still reads from the original model.",
    "`copy.deepcopy` does not copy a function. If a function takes its module from an outer variable, it keeps the "
    "original module. Let the function get the module as an argument.",
)

_NO_ATTRIBUTE = (
    r"^AttributeError: '(?!NoneType|Parameter'|Tensor')[A-Z]\w*' object has no attribute '(weight|bias|W|b|name)'"
)
# Where the exercise is about Functions, an error on a Function does not come from a missing type test.
TYPE_NOT_TESTED = {ATTRIBUTE_ASSUMED: r"^(?!AttributeError: '(Function|Step)')" + _NO_ATTRIBUTE}
WRITING_ERRORS = {
    ATTRIBUTE_ASSUMED: _NO_ATTRIBUTE,
    TENSOR_AS_CONDITION: r"Boolean value of Tensor with more than one value",
    NONE_USED: r"^AttributeError: 'NoneType' object has no attribute '(data|detach|fill_|zero_|copy_)'",
    WRITE_WAS_RECORDED: r"leaf Variable that requires grad is being used in an in-place operation",
}
