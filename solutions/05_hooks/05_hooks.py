# %% [markdown]
# # 5. Looking inside a model with hooks
#
# How to read and change the values and gradients inside a model without editing its code, which kind of hook sees
# what, and how to leave the model as you found it.
#
# Run the cells in order with **Shift+Enter**. Where you see **Predict**, decide on your answer before you run the
# next cell. Do the core exercises first; the stretch exercises go deeper.
#
# The checks use awkward inputs, as real programs do: any size that an exercise allows, tensors that are not contiguous
# (transposed ones, for example), and models and optimizers of any build.

# %% setup=true
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

# %%
import copy
import warnings

import matplotlib.pyplot as plt

from autograder.display.figures.hooks import plot_hook_order, plot_overlays
from autograder.lessons.data import load_digits
from autograder.notebook import solved, training_device

# %% [markdown]
# ## A measurement that is wrong
#
# A **hook** is a function that you give to PyTorch, to be called at a fixed moment. A *forward hook* is called each
# time its module has computed an output, as `hook(module, args, output)`.
#
# We use one to keep the output of a model's first layer. Such inner values are called *activations*. To be sure, we
# also call that layer directly on the same input. The two histograms should be the same.

# %%
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 1))
x = torch.randn(200, 8)
direct = model[0](x).detach()

seen = []
model[0].register_forward_hook(lambda module, args, output: seen.append(output.detach()))
model(x)

_, pair = plt.subplots(1, 2, figsize=(8, 2.8), sharey=True, layout="constrained")
for axes, title, values in zip(pair, ["called directly", "kept by the hook"], [direct, seen[0]], strict=True):
    axes.hist(values.flatten().numpy(), bins=41, range=(-2, 2))
    axes.set(title=title, xlabel="output of the first layer")
pair[0].set_ylabel("count")
plt.show()

# %% [markdown]
# The hook reports that this linear layer is never negative. That is false, and nothing warned us. The hook got the
# right tensor, but the next layer is an in-place ReLU, which then wrote into that same memory.
#
# ## Copy what you keep
#
# **Predict:** we keep a tensor in four ways, and then change it in place. Which ways still hold −2? Which are still
# part of the autograd graph?

# %%
output = -2 * torch.ones((), requires_grad=True)
kept = {
    "detach()": output.detach(),
    "detach().cpu()": output.detach().cpu(),
    "clone()": output.clone(),
    "detach().clone()": output.detach().clone(),
}
output.relu_()
for way, tensor in kept.items():
    print(f"{way:17} value {tensor.item():2.0f}   in the graph: {tensor.requires_grad}")

# %% [markdown]
# You need both calls. `clone()` protects the values. `detach()` lets go of the graph, which would otherwise stay in
# memory for as long as you keep the tensor.
#
# ## A hook stays until you remove it
#
# Registering a hook returns a **handle**. The function below registers a hook, uses it once, and forgets the handle.
#
# **Predict:** we call the function three times. How many times does a hook run in each call?


# %%
def count_hook_calls(layer, calls):
    calls.clear()
    layer.register_forward_hook(lambda module, args, output: calls.append(1))
    layer(torch.ones(1))
    return len(calls)


layer, calls = nn.Identity(), []
print([count_hook_calls(layer, calls) for _ in range(3)])

# %% [markdown]
# The hooks pile up, and each one keeps its data alive. In a notebook this happens whenever you run a cell again. Only
# `handle.remove()` takes a hook away, and an error can skip that line.
#
# **Predict:** both runs below fail, because the input has the wrong size. Which run leaves its hook behind?


# %%
def remove_afterwards(layer, handle):
    layer(torch.ones(5))
    handle.remove()


def remove_in_finally(layer, handle):
    try:
        layer(torch.ones(5))
    finally:
        handle.remove()


for run in [remove_afterwards, remove_in_finally]:
    layer, calls = nn.Linear(1, 1), []
    try:
        run(layer, layer.register_forward_hook(lambda *_, calls=calls: calls.append(1)))
    except RuntimeError:
        layer(torch.ones(1))
        print(f"{run.__name__}: the hook is", "still there" if calls else "gone")

# %% [markdown]
# A `finally` block runs whether or not there was an error, and the error then goes on to the caller.
#
# One more trap comes from Python itself. A hook is not told its module's name, so people make one hook for each name in
# a loop.
#
# **Predict:** which names do the functions in each list return?

# %%
in_a_loop = [lambda: name for name in ["conv", "head"]]  # noqa: B023 (the mistake that this cell shows)
with_partial = [partial(lambda name: name, name) for name in ["conv", "head"]]
print("in a loop:   ", [function() for function in in_a_loop])
print("with partial:", [function() for function in with_partial])

# %% [markdown]
# A function reads `name` when it *runs*, and by then the loop has ended. `partial(function, name)` stores the value
# now, and passes it as the first argument later.
#
# Every exercise in this lesson asks you to **leave no trace**. That means:
#
# 1. Your hooks are gone at the end, even after an `Exception` of any type. The error still reaches the caller.
# 2. Hooks that other code has put on the model stay.
# 3. The model and the input are otherwise as they were: the same weights, `.grad` and `requires_grad`, the same
#    training or evaluation modes, and gradients still flow. Run each module in the mode that it is in: the caller
#    chooses the mode. (A BatchNorm in training mode then updates its statistics. That is fine.)
#
# Your code must also keep each tensor's dtype where it copies or edits one: a model may be in float64.

# %% [markdown] exercise="capture_activations" points=3 minutes=12 difficulty="medium" core=true
# Run `model(x)` once, and return a dict that has an entry for each of the dotted `names`. That is a list, and it may be
# empty. Each name belongs to a different module inside the model, which runs once and returns a tensor.
# (`model.get_submodule(name)` finds it. You need not handle a name that does not exist.)
#
# - The entry is a detached copy of the module's output, as it left the module, with the same shape and dtype. You may
#   move it to the CPU, or leave it where it is.
# - Leave no trace: your hooks are gone afterwards, even if the model raises an error, and other hooks stay.
#
# Example: if `model[0]` gives `[-2., 3.]` and `model[1]` is an in-place ReLU, the names `["0", "1"]` give
# `{"0": tensor([-2., 3.]), "1": tensor([0., 3.])}`.


# %% answer="capture_activations"
def capture_activations(model, names, x) -> dict[str, torch.Tensor]:
    ### BEGIN SOLUTION
    activations, handles = {}, []

    def keep(name, module, args, output):
        activations[name] = output.detach().clone()

    try:
        for name in names:
            handles.append(model.get_submodule(name).register_forward_hook(partial(keep, name)))
        model(x)
    finally:
        for handle in handles:
            handle.remove()
    return activations
    ### END SOLUTION


# %% [markdown]
# ## What a module's call does
#
# A *forward pre-hook* runs just before its module, as `hook(module, args)`. It is often said that `model(x)` and
# `model.forward(x)` are the same.
#
# **Predict:** which of the four hooks run in each case?

# %%
model, events = nn.Sequential(nn.Identity()), []
for name, module in [("model", model), ("layer", model[0])]:
    module.register_forward_pre_hook(lambda *_, name=name: events.append(f"before {name}"))
    module.register_forward_hook(lambda *_, name=name: events.append(f"after {name}"))

for label, call in [("model(x)", model), ("model.forward(x)", model.forward)]:
    events.clear()
    call(torch.ones(1))
    print(f"{label:17}", events)

# %% [markdown]
# Calling a module runs its pre-hooks, then `forward`, then its forward hooks. Calling `forward` yourself skips that
# module's hooks. The hooks of its layers still run, so the mistake is easy to miss.
#
# `args` is always a tuple, even for one input. But does it hold every input?
#
# **Predict:** this layer has two inputs. How many does an ordinary hook see in each call?

# %%
layer = nn.CosineSimilarity(dim=0)
layer.register_forward_pre_hook(lambda module, args: print(f"  ordinary hook: {len(args)} in args"))
layer.register_forward_pre_hook(
    lambda module, args, kwargs: print(f"  with_kwargs:   {len(args)} in args, and {list(kwargs)}"), with_kwargs=True
)
a = b = torch.ones(2)
print("layer(a, b)")
layer(a, b)
print("layer(a, x2=b)")
layer(a, x2=b)
print("layer(x1=a, x2=b)")
_ = layer(x1=a, x2=b)

# %% [markdown]
# Inputs that are passed by keyword reach a hook only if you register it with `with_kwargs=True`.
#
# A forward hook gets `args` too, so why use a pre-hook? Because a layer can change its own input:

# %%
layer = nn.ReLU(inplace=True)
layer.register_forward_pre_hook(lambda module, args: print("the pre-hook sees    ", args[0].tolist()))
layer.register_forward_hook(lambda module, args, output: print("the forward hook sees", args[0].tolist()))
_ = layer(torch.tensor([-2.0, 3.0]))

# %% [markdown] exercise="record_call" points=3 minutes=12 difficulty="medium" core=true
# Run `model(x)` once, and record the call of `layer`. That is a module inside the model, or the model itself. It runs
# once, its inputs are all tensors, and it returns a tensor.
#
# - Return the tuple `(args, kwargs, output)`: a tuple of the positional inputs, a dict of the keyword inputs, and the
#   output.
# - Each tensor is a detached copy, with the same shape and dtype. The inputs are as they entered the layer, and the
#   output is as it left. The layer, or a later one, may work in place.
# - Leave no trace.
#
# Example: if the model calls `layer(a, mask=m)` and gets `y`, return copies in the form `((a,), {"mask": m}, y)`.


# %% answer="record_call"
def record_call(model, layer, x) -> tuple:
    ### BEGIN SOLUTION
    record = {}

    def before(module, args, kwargs):
        record["args"] = tuple(value.detach().clone() for value in args)
        record["kwargs"] = {key: value.detach().clone() for key, value in kwargs.items()}

    def after(module, args, output):
        record["output"] = output.detach().clone()

    handles = [layer.register_forward_pre_hook(before, with_kwargs=True), layer.register_forward_hook(after)]
    try:
        model(x)
    finally:
        for handle in handles:
            handle.remove()
    return record["args"], record["kwargs"], record["output"]
    ### END SOLUTION


# %% [markdown]
# ## What a hook returns
#
# If a hook returns `None`, nothing changes. Anything else **replaces** the output. Below, a layer multiplies by 3, and
# its input is 1.
#
# **Predict:** for each hook, what is the output, and what is its gradient with respect to the input?


# %%
def times(factor):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, factor)
    return layer


def assigns(module, args, output):
    output = 2 * output


def returns(module, args, output):
    return 2 * output


def returns_detached(module, args, output):
    return output.detach()


def writes_to_data(module, args, output):
    output.data *= 2


for hook in [assigns, returns, returns_detached, writes_to_data]:
    layer, x = times(3), torch.ones(1, requires_grad=True)
    layer.register_forward_hook(hook)
    output = layer(x)
    if output.requires_grad:
        output.backward()
    print(f"{hook.__name__:17} output {output.item():.0f}   gradient {x.grad}")

# %% [markdown]
# Only `returns` doubles both the output and the gradient. `returns_detached` is a common accident in a hook that should
# only watch: the values look right, but no earlier layer learns. `writes_to_data` hides the edit from autograd, so the
# gradient is wrong.
#
# In the same way, what a pre-hook returns replaces the inputs:

# %%
layer = times(3)
layer.register_forward_pre_hook(lambda module, args: (args[0] + 10,))
print("3 × (1 + 10) =", layer(torch.ones(1)).item())

# %% [markdown]
# ### Hooks and copies
#
# **Predict:** a layer has a hook that appends to the list `seen`. We make a deep copy of the layer, remove the hook
# from the original, and call each once. What is in `seen`?

# %%
layer, seen = nn.Identity(), []
handle = layer.register_forward_hook(lambda module, args, output: seen.append(output))
twin = copy.deepcopy(layer)
handle.remove()
layer("from the original")
twin("from the copy")
print(seen)

# %% [markdown]
# The copy has the same hook function, which still writes to the original's list. Your handle cannot remove it. So copy
# a model first, and register hooks afterwards. Better still, keep each hook alive only for a short block of code.
#
# Python's tool for that is a **context manager**, the kind of object that follows `with`. To make one, put
# `@contextmanager` on a function that has one `yield`. The body of the `with` block runs at the `yield`.
#
# **Predict:** is "leave" printed when the block fails?


# %%
@contextmanager
def announced():
    print("enter")
    yield
    print("leave")


for divisor in [1, 0]:
    try:
        with announced():
            print("  1 /", divisor)
            1 / divisor
    except ZeroDivisionError:
        print("the caller gets the error")

# %% [markdown]
# An error in the block is raised at the `yield`, and it skips the rest of the function like any other error.

# %% [markdown] exercise="patched" points=3 minutes=10 difficulty="medium" core=true
# Write a context manager that replaces a layer's output. People use one to test what a part of a model is for.
#
# - Inside the `with` block, every call of `layer` gives `edit(output)` in place of `output`. Both are tensors, and
#   they may differ in shape and dtype.
# - Blocks may be nested. The inner edit then gets the result of the outer one.
# - Gradients flow through the edit: back to the earlier layers, and to any tensor that `edit` uses.
# - Leave no trace when the block ends, with or without an error.
#
# Example: if `layer(x)` is 3, then it is 6 inside `with patched(layer, lambda output: 2 * output):`, and 3 again
# afterwards.


# %% answer="patched"
@contextmanager
def patched(layer, edit):
    ### BEGIN SOLUTION
    handle = layer.register_forward_hook(lambda module, args, output: edit(output))
    try:
        yield
    finally:
        handle.remove()
    ### END SOLUTION


# %% [markdown]
# ## Hooks in the backward pass
#
# A *full backward hook* is called as `hook(module, grad_input, grad_output)`. The names come from the forward pass:
#
# - `grad_output` is the gradient of the loss with respect to the module's **outputs**. It arrives from later layers.
# - `grad_input` is the gradient with respect to its **inputs**. The module computes it and sends it back.
#
# Both are tuples, with one item for each positional input or each output. The block below multiplies by 2 and then by
# 3, and the loss is 10 times its output. We also try the older `register_backward_hook`, which much code on the web
# uses.
#
# **Predict:** what are the block's `grad_input` and `grad_output`?


# %%
class TwiceThenThrice(nn.Module):
    def forward(self, x):
        return 3 * (2 * x)


def report(module, grad_input, grad_output):
    print(f"  grad_input {grad_input[0].item():.0f}   grad_output {grad_output[0].item():.0f}")


for method in ["register_full_backward_hook", "register_backward_hook"]:
    print(method)
    block = TwiceThenThrice()
    getattr(block, method)(report)
    with warnings.catch_warnings(action="ignore"):  # The old method warns that it is deprecated.
        (10 * block(torch.ones(1, requires_grad=True))).backward()

# %% [markdown]
# The right `grad_input` is 10 × 3 × 2 = 60. The old hook sees only the module's last operation, so never use it.
#
# A hook belongs to a module, not to one call of it, and a model may call the same module several times.
#
# **Predict:** we run one layer twice, and it multiplies by 3. How many times does the hook run, and in which order?
# What if we register it after the forward pass?

# %%
for when in ["before", "after"]:
    print(f"registered {when} the forward pass")
    layer = times(3)
    if when == "before":
        layer.register_full_backward_hook(report)
    output = layer(layer(torch.ones(1, requires_grad=True)))
    if when == "after":
        layer.register_full_backward_hook(report)
    output.backward()

# %% [markdown]
# The hook runs once for each call, the last call first. If you store its result under the layer's name, one call
# overwrites the other. And the hook is built into the graph during the forward pass, so a late one never runs.

# %% [markdown] exercise="record_gradients" points=3 minutes=10 difficulty="medium" core=true
# Run `model(x).sum().backward()` once, and record the gradients at `layer`. The layer takes one tensor and returns one.
# `x` requires a gradient, the model starts with no gradients, and nothing in it works in place.
#
# - Return a list with one pair of tensors, `(grad_input, grad_output)`, for each call of the layer. The last call comes
#   first. If the model does not call the layer, the list is empty.
# - `grad_input` is only the gradient that comes back through this call, even if the model uses that input elsewhere
#   too.
# - The parameters get their usual gradients, and `x` may get its own. Apart from that, leave no trace, whichever pass
#   fails.
#
# Example: a layer that multiplies by 3 and runs twice gives
# `[(tensor([3.]), tensor([1.])), (tensor([9.]), tensor([3.]))]`.


# %% answer="record_gradients"
def record_gradients(model, layer, x) -> list[tuple[torch.Tensor, torch.Tensor]]:
    ### BEGIN SOLUTION
    records = []

    def keep(module, grad_input, grad_output):
        records.append((grad_input[0].clone(), grad_output[0].clone()))

    handle = layer.register_full_backward_hook(keep)
    try:
        model(x).sum().backward()
    finally:
        handle.remove()
    return records
    ### END SOLUTION


# %% [markdown]
# ### Editing a gradient
#
# A full backward hook may return a tuple, which replaces `grad_input`. It may seem simpler to edit the gradient in
# place. Below, the loss is `layer(a) + b`, the layer does nothing, and a hook doubles the gradient for `a`.
#
# **Predict:** both gradients are 3 without the hook. What are they with each hook?


# %%
def returns_new(module, grad_input, grad_output):
    return (2 * grad_input[0],)


def edits_in_place(module, grad_input, grad_output):
    grad_input[0].mul_(2)


for hook in [returns_new, edits_in_place]:
    a, b = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    layer = nn.Identity()
    layer.register_full_backward_hook(hook)
    other_branch = 1 * b
    (3 * (layer(a) + other_branch)).backward()
    print(f"{hook.__name__:15} a.grad {a.grad.item():.0f}   b.grad {b.grad.item():.0f}")

# %% [markdown]
# A sum hands the *same tensor* to both of its branches, so the in-place edit spoils `b` too. **Never change a gradient
# that a hook gives you. Return a new one.**
#
# Be ready for `None` as well. It stands in `grad_input` for an input that is not a tensor. You also get it when no
# input of the module needs a gradient, as is usual for a model's first layer.


# %%
class Scale(nn.Module):
    def forward(self, factor, x):
        return factor * x


for layer, inputs in [(Scale(), (2.0, torch.ones(1, requires_grad=True))), (times(3), (torch.ones(1),))]:
    layer.register_full_backward_hook(lambda module, grad_input, grad_output: print(grad_input))
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns about the second case.
        layer(*inputs).backward()

# %% [markdown] exercise="normalise_gradients" points=3 minutes=15 difficulty="medium" core=false
# Register a hook on `layer`, a module with one or more positional inputs, and return its handle. In every later
# backward pass:
#
# - Add up all the entries of the gradients for all the layer's inputs, and divide each of those gradients by that one
#   total. Together they then sum to 1. The inputs may differ in shape.
# - Leave out an input that is not a tensor, or that needs no gradient. At least one input needs one.
# - The total may be negative. If it is exactly zero, the gradients pass unchanged.
# - No other gradient changes, and the hook works on any device.
#
# After `handle.remove()` there is no trace. Example: the gradients `[1., 2.]` and `[5.]` become `[0.125, 0.25]` and
# `[0.625]`. This is practice in editing gradients, not a way to train: a negative total reverses their direction.


# %% answer="normalise_gradients"
def normalise_gradients(layer):
    ### BEGIN SOLUTION
    def normalise(module, grad_input, grad_output):
        total = sum(gradient.sum() for gradient in grad_input if gradient is not None)
        if total == 0:
            return None
        return tuple(None if gradient is None else gradient / total for gradient in grad_input)

    return layer.register_full_backward_hook(normalise)
    ### END SOLUTION


# %% [markdown]
# ## Hooks on tensors
#
# `register_full_backward_hook` is sometimes described as a hook on a tensor, or as a way to get a weight's gradient.
#
# **Predict:** the layer below has a weight of 3, and its input is 5. So the weight's gradient is 5 and the input's is
# 3. Which of them does each hook see?

# %%
layer = times(3)
print("a tensor has register_full_backward_hook:", hasattr(layer.weight, "register_full_backward_hook"))
seen = {}
layer.register_full_backward_hook(lambda module, grad_input, grad_output: seen.update(module=grad_input))
layer.weight.register_hook(lambda gradient: seen.update(tensor=gradient))
layer(torch.tensor([5.0], requires_grad=True)).backward()
print("the module hook sees", seen["module"])
print("the tensor hook sees", seen["tensor"])

# %% [markdown]
# A module hook sees only what goes into and out of the module, and a parameter is neither. For a parameter, use a
# **tensor hook**: `tensor.register_hook(hook)`. It is called as `hook(gradient)`, and it may return a new gradient.
#
# A parameter can also have a *post-accumulate hook*, which runs after the gradient has been added to `.grad`.
#
# **Predict:** `w` is 2, and each of two passes gives it a gradient of 5. What argument does each hook get, and what is
# in `w.grad` at that moment?

# %%
w = torch.tensor(2.0, requires_grad=True)
w.register_hook(lambda argument: print(f"tensor hook:     argument {argument.item():.0f}   w.grad {w.grad}"))
w.register_post_accumulate_grad_hook(
    lambda argument: print(f"post-accumulate: argument {argument.item():.0f}   w.grad {w.grad}")
)
for _ in range(2):
    (5 * w).backward()

# %% [markdown]
# In a tensor hook, `.grad` is `None` or out of date, so use the argument. In a post-accumulate hook, the argument is
# the **parameter**. If you take it for the gradient and edit it, you change the weights with no warning.
#
# Unlike module hooks, the hooks on a parameter are not in a deep copy at all:

# %%
layer = times(3)
layer.weight.register_hook(lambda gradient: 0 * gradient)
for label, module in [("original", layer), ("copy", copy.deepcopy(layer))]:
    module(torch.ones(1)).backward()
    print(f"{label:9} gradient {module.weight.grad.item():.0f}")

# %% [markdown] exercise="clamp_gradient" points=2 minutes=6 difficulty="easy" core=true
# Register a hook on `parameter`, and return its handle. `limit` is a number, 0 or more.
#
# - In every later backward pass, clamp each entry of the parameter's new gradient to the range from `-limit` to
#   `limit`, **before** it is added to `.grad`. (`tensor.clamp(low, high)` moves each value that is outside to the
#   nearer end.)
# - The parameter's values and all other gradients stay as they are, and the hook works on any device.
# - After `handle.remove()` there is no trace.
#
# Example: with `limit=1`, a pass with the gradient `[5., -0.5]` leaves `[1., -0.5]` in `.grad`. A second such pass
# leaves `[2., -1.]`.


# %% answer="clamp_gradient"
def clamp_gradient(parameter, limit):
    ### BEGIN SOLUTION
    return parameter.register_hook(lambda gradient: gradient.clamp(-limit, limit))
    ### END SOLUTION


# %% [markdown]
# ### All the hooks in order
#
# The next cell puts every kind of hook on a model with one layer, runs it, and draws the calls in the order in which
# they came. One kind is new: a *full backward pre-hook* gets `grad_output` before the module computes anything from it.

# %%
plot_hook_order()

# %% [markdown]
# In both passes the model's hooks surround the layer's. Here the weight's hooks come before the layer's full backward
# hook. Do not rely on that, because it depends on the input:

# %%
for needs_gradient in [True, False]:
    layer, seen = times(3), []
    layer.register_full_backward_hook(lambda module, *_, seen=seen: seen.append(module.weight.grad))
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns about the second case.
        layer(torch.tensor([5.0], requires_grad=needs_gradient)).backward()
    print(f"input has requires_grad={needs_gradient}: the full backward hook finds weight.grad =", seen[0])

# %% [markdown]
# To read `.grad` from a hook, always use a post-accumulate hook.
#
# ### Updating during the backward pass
#
# A usual training step holds the gradients of all the parameters in memory until `step()`. A post-accumulate hook can
# instead use each gradient as soon as it is complete, and then free it.
#
# **Predict:** `w` is used twice below. Does the hook run once or twice? And what happens if a hook returns a tensor, or
# if the parameter is frozen?

# %%
w = torch.tensor(2.0, requires_grad=True)
w.register_post_accumulate_grad_hook(lambda parameter: print("the hook runs, and .grad is", parameter.grad))
(3 * w + 4 * w).backward()

for label, needs_gradient in [("returning a tensor", True), ("a frozen parameter", False)]:
    w = torch.tensor(2.0, requires_grad=needs_gradient)
    try:
        w.register_post_accumulate_grad_hook(lambda parameter: parameter.grad)
        w.backward()
    except RuntimeError as error:
        print(f"{label}: RuntimeError:", str(error).partition(".")[0])

# %% [markdown] exercise="step_in_backward" points=3 minutes=12 difficulty="medium" core=false
# Make `backward()` train the model by itself. `parameters` is any iterable of different parameters that have no
# gradients yet. Register hooks on them, and return a list of the handles.
#
# - Every later backward pass makes one plain SGD update: each parameter moves by `-lr` times its gradient.
# - After the pass, every `.grad` is `None`.
# - Skip frozen parameters. A parameter that a pass does not use stays as it is.
# - You need not handle `backward(create_graph=True)`.
# - Once the handles are removed there is no trace, except that the weights have moved.
#
# Example: with `w` at 2 and `lr=0.1`, `(5 * w).backward()` leaves `w` at 1.5 and `w.grad` as `None`.


# %% answer="step_in_backward"
def step_in_backward(parameters, lr) -> list:
    ### BEGIN SOLUTION
    def update(parameter):
        with torch.no_grad():
            parameter -= lr * parameter.grad
        parameter.grad = None

    return [p.register_post_accumulate_grad_hook(update) for p in parameters if p.requires_grad]
    ### END SOLUTION


# %% [markdown]
# The saved memory has a price. The gradients never exist together, so you cannot clip their total norm or add up
# several batches.
#
# ## Gradients without side effects
#
# A debugging tool must not add to `.grad`, or it spoils the next update. `torch.autograd.grad(loss, tensor)` runs a
# backward pass only as far as `tensor`, and *returns* that gradient, in a tuple.
#
# **Predict:** does the layer's backward hook run? Does its weight get a gradient?

# %%
layer = times(3)
layer.register_full_backward_hook(report)
x = torch.ones(1)
start = x.detach().requires_grad_()  # The same values. The caller's x does not change.
print("returned:", torch.autograd.grad(layer(start).sum(), start))
print("weight.grad:", layer.weight.grad, "  x.requires_grad:", x.requires_grad)

# %% [markdown] exercise="first_nonfinite_layer" points=4 minutes=20 difficulty="hard" core=false
# In lesson 3, a NaN told you that something had gone wrong. Now find out where. A *layer* is a module with no children.
# Each layer takes one tensor and returns one, none works in place, and the model computes nothing outside its layers.
# A layer may run several times, or never. The model may itself be one layer, with the name `""`. `x` holds finite
# floats and does not require a gradient.
#
# - If some layer's output holds NaN or infinity, return `("forward", name)` for the first such layer to run. `name` is
#   its dotted name.
# - Otherwise run the backward pass of `model(x).sum()`. Return `("backward", name)` for the first layer in that pass
#   whose `grad_input` is not finite. The layer that takes `x` counts too.
# - If all of these are finite, return `None`. The parameters' gradients do not count.
# - Leave every `.grad` as it was, and leave no trace.
#
# Example: layer `"1"` of a model takes the square root of 0. Its output is finite and its gradient is not, so the
# result is `("backward", "1")`.


# %% answer="first_nonfinite_layer"
def first_nonfinite_layer(model, x) -> tuple[str, str] | None:
    ### BEGIN SOLUTION
    found, handles = [], []

    def after_forward(name, module, args, output):
        if not output.isfinite().all():
            found.append(("forward", name))

    def after_backward(name, module, grad_input, grad_output):
        if not grad_input[0].isfinite().all():
            found.append(("backward", name))

    try:
        for name, module in model.named_modules():
            if not list(module.children()):
                handles.append(module.register_forward_hook(partial(after_forward, name)))
                handles.append(module.register_full_backward_hook(partial(after_backward, name)))
        start = x.detach().requires_grad_()
        torch.autograd.grad(model(start).sum(), start)
    finally:
        for handle in handles:
            handle.remove()
    return found[0] if found else None
    ### END SOLUTION


# %% [markdown]
# ## The gradient of an activation
#
# Autograd stores `.grad` only in *leaves*: tensors that you made yourself, such as parameters. To make it store the
# gradient of a computed tensor too, call `retain_grad()` on that tensor before the backward pass.

# %%
for retain in [False, True]:
    hidden = 2 * torch.ones(1, requires_grad=True)
    if retain:
        hidden.retain_grad()
    (3 * hidden).backward()
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns when you read a .grad that it never fills.
        print("with retain_grad():" if retain else "by default:        ", hidden.grad)

# %% [markdown]
# In-place layers make this harder. Start with a full backward hook on a layer that an in-place ReLU follows:

# %%
model = nn.Sequential(times(3), nn.ReLU(inplace=True))
model[0].register_full_backward_hook(report)
try:
    model(torch.ones(1, requires_grad=True))
except RuntimeError as error:
    # The message starts with an internal name, which differs between versions.
    print("RuntimeError: ...", *str(error).partition(".")[0].split()[4:])

# %% [markdown]
# PyTorch refuses, already in the forward pass. So we must work with the output tensor itself, which a forward hook can
# give us. Below, `hidden` is `[-2, 2]`. An in-place ReLU follows, and then a factor of 3. The ReLU blocks the first
# entry, so the gradient for `hidden` is `[0, 3]`.
#
# **Predict:** which ways give that gradient?

# %%
for way in ["tensor hook", "retain_grad", "autograd.grad", "autograd.grad, ReLU on a clone"]:
    hidden, seen = 2 * torch.tensor([-1.0, 1.0], requires_grad=True), []
    if way == "tensor hook":
        hidden.register_hook(seen.append)
    if way == "retain_grad":
        hidden.retain_grad()
    loss = 3 * (hidden.clone() if "clone" in way else hidden).relu_().sum()
    if way.startswith("autograd.grad"):
        seen += torch.autograd.grad(loss, hidden)
    else:
        loss.backward()
    print(f"{way:31}", (seen[0] if seen else hidden.grad).tolist())

# %% [markdown]
# After the in-place ReLU, `hidden` stands for the ReLU's *result*, so `retain_grad` and `autograd.grad` answer a
# different question. Two ways are safe. A tensor hook stays with the value that the tensor had when you registered it.
# Or you can keep the tensor, and let the rest of the model work on a clone.
#
# **Grad-CAM** uses such a gradient to show *where* in an image a classifier finds evidence for a class. Each channel of
# a convolution's output is a map of one feature. Grad-CAM weights each of these maps by how much it raises the class's
# score, and adds them up.

# %% [markdown] exercise="grad_cam" points=4 minutes=25 difficulty="hard" core=false
# `model(x)` gives scores of shape (N, classes) for N images, and `targets` holds one class for each image. The model is
# in evaluation mode, and its parameters require gradients. `layer` is any module in it that runs once, and an
# in-place ReLU may follow it.
#
# 1. Let `A` be the layer's output as it left the layer, with shape (N, C, H, W).
# 2. Let `G` be the gradient, with respect to `A`, of each image's own target score (with no softmax).
# 3. The weight of each channel of each image is the mean of `G` over H and W.
# 4. Multiply each channel of `A` by its weight, sum over the channels, and set negative values to 0.
#
# Return these maps, detached, with shape (N, H, W) and on the device of `x`. Leave every `.grad` as it was, and leave
# no trace.
#
# Example: two channels `[[1., 4.]]` and `[[3., 1.]]`, with the weights 1 and −1, give the map `[[0., 3.]]`.


# %% answer="grad_cam"
def grad_cam(model, layer, x, targets) -> torch.Tensor:
    ### BEGIN SOLUTION
    outputs = []

    def keep(module, args, output):
        outputs.append(output)
        return output.clone()

    handle = layer.register_forward_hook(keep)
    try:
        scores = model(x)
    finally:
        handle.remove()
    # The images do not affect each other, so one sum gives each the gradient of its own score.
    (gradient,) = torch.autograd.grad(scores.gather(1, targets[:, None]).sum(), outputs[0])
    weights = gradient.mean(dim=(2, 3), keepdim=True)
    return F.relu((weights * outputs[0].detach()).sum(dim=1))
    ### END SOLUTION


# %% [markdown]
# ## Your functions on real data
#
# Why is a deep network with sigmoids so hard to train? We build two networks of ten hidden layers for the handwritten
# digits. They have the same weights, and differ only in the function between the layers. Your `capture_activations`
# measures each layer's output, and your `record_gradients` measures the gradient for it. All of this section runs on
# your GPU, if you have one.
#
# **Predict:** in the sigmoid network, which shows the problem: the activations or the gradients?


# %%
def deep_network(function):
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(64, 64), function()) for _ in range(10)]
    for layer in layers:
        nn.init.kaiming_normal_(layer[0].weight)  # Random weights of a size that suits ReLU.
    return nn.Sequential(*layers, nn.Linear(64, 10)).to(run_device)


def size(tensor):
    return tensor.square().mean().sqrt().item()


run_device = training_device()
digits = load_digits(run_device)
if solved("05_hooks", "capture_activations", "record_gradients"):
    x = digits.train_x[:200].flatten(1).clone().requires_grad_()
    _, pair = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for function, style in [(nn.ReLU, "o-"), (nn.Sigmoid, "s--")]:
        model, names = deep_network(function), [str(number) for number in range(10)]
        activations = capture_activations(model, names, x)
        pair[0].plot(names, [size(activations[name]) for name in names], style, label=function.__name__)
        pair[1].plot(names, [size(record_gradients(model, layer, x)[0][1]) for layer in model[:10]], style)
    pair[0].set(title="activation", xlabel="layer", ylabel="root mean square (log scale)", yscale="log")
    pair[1].set(title="gradient of the summed scores", xlabel="layer")
    pair[0].legend()
    plt.show()

# %% [markdown]
# The activations look healthy in both networks. But on its way back, the gradient shrinks at every sigmoid. The first
# layer gets more than ten thousand times less than the last, so it would hardly learn. This is the *vanishing
# gradient*, and only a look at the backward pass shows it.
#
# Next we train a small convolutional network, with in-place ReLUs.

# %%
torch.manual_seed(0)
classifier = nn.Sequential(
    *[nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(inplace=True)],
    *[nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(inplace=True)],
    *[nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)],
).to(run_device)
optimizer = torch.optim.Adam(classifier.parameters(), lr=0.02)
for x, y in list(zip(digits.train_x.split(50), digits.train_y.split(50), strict=True)) * 12:
    optimizer.zero_grad()
    F.cross_entropy(classifier(x), y).backward()
    optimizer.step()
_ = classifier.eval()

# %% [markdown]
# Does it need all 32 channels of its second convolution? Your `patched` switches off one channel at a time.


# %%
def accuracy():
    with torch.no_grad():
        return 100 * (classifier(digits.test_x).argmax(dim=1) == digits.test_y).float().mean().item()


if solved("05_hooks", "patched"):
    without = []
    for mask in 1 - torch.eye(32, device=run_device):
        with patched(classifier[3], partial(torch.mul, mask[:, None, None])):
            without.append(accuracy())
    plt.figure(figsize=(8, 3))
    plt.bar(range(32), without)
    plt.axhline(accuracy(), color="black", linestyle="--", label="with all the channels")
    plt.xlabel("the channel that is set to zero")
    plt.ylabel("test digits right (%)")
    plt.legend(loc="lower right", framealpha=1)
    plt.show()

# %% [markdown]
# Some channels matter a lot, and others can go at no cost. The dashed line was measured last, after all the patches had
# been removed.
#
# Finally, your `grad_cam` shows where the network finds evidence for the true digit, and for its least likely digit.

# %%
if solved("05_hooks", "grad_cam"):
    chosen = [int((digits.test_y == digit).nonzero()[0]) for digit in [0, 2, 3, 4, 6, 7]]
    images = digits.test_x[chosen]
    classes = {"true digit": digits.test_y[chosen], "least likely digit": classifier(images).argmin(dim=1)}
    rows = {label: (which, grad_cam(classifier, classifier[3], images, which)) for label, which in classes.items()}
    plot_overlays(images, rows)

# %% [markdown]
# The map depends on the class that you ask about. For the true digit, parts of the image light up; for the least likely
# digit there is less. A map shows what this network responds to, which need not be what a person would look at.
#
# ### Written question
#
# A colleague logs a layer's output in the dict `log`, under the number of the current step:
#
# ```python
# layer.register_forward_hook(lambda module, args, output: log.setdefault(step, output.detach()))
# ```
#
# There is no error, but from then on that layer and all the layers before it stop learning. Explain why, and say how to
# repair the hook. Two or three sentences are enough. (2 points, marked by a person. Double-click the cell below to
# write in it.)

# %% [markdown] question="logging_stops_learning"
# `setdefault` returns the stored tensor, so the `lambda` returns it too, and what a forward hook returns replaces the
# output. That tensor is detached, so the graph is cut there and no gradient reaches this layer or the earlier ones. The
# hook should store `output.detach().clone()` and return `None`.

# %% [markdown]
# ## Your score

# %% scoreboard=true

# %% [markdown]
# ## Recap
#
# | Method | The hook gets | What it returns replaces |
# |---|---|---|
# | `module.register_forward_pre_hook` | `module, args` | the inputs |
# | `module.register_forward_hook` | `module, args, output` | the output |
# | `module.register_full_backward_hook` | `module, grad_input, grad_output` | `grad_input` |
# | `tensor.register_hook` | the gradient | the gradient |
# | `parameter.register_post_accumulate_grad_hook` | the parameter | nothing: it must return `None` |
#
# - To watch, keep a detached clone and return nothing. To edit, return a new tensor.
# - A hook stays until you remove it. Do that in a `finally` block, and do not copy a model that has hooks.
# - `model(x)` runs the model's hooks, and `model.forward(x)` does not. Keyword inputs need `with_kwargs=True`.
# - A module's hook runs once for each call of the module.
# - Before an in-place layer, use a tensor hook or pass on a clone. A full backward hook fails there.
#
# In the PyTorch documentation:
# [register_forward_hook](https://docs.pytorch.org/docs/stable/generated/torch.nn.Module.html#torch.nn.Module.register_forward_hook),
# [register_full_backward_hook](https://docs.pytorch.org/docs/stable/generated/torch.nn.Module.html#torch.nn.Module.register_full_backward_hook),
# [Tensor.register_hook](https://docs.pytorch.org/docs/stable/generated/torch.Tensor.register_hook.html),
# [register_post_accumulate_grad_hook](https://docs.pytorch.org/docs/stable/generated/torch.Tensor.register_post_accumulate_grad_hook.html)
# and [the order of backward hooks](https://docs.pytorch.org/docs/stable/notes/autograd.html#backward-hooks-execution).

# %% [markdown] tags=["navigation"]
# **Next:** [6. Changing a whole model with apply](../06_apply/06_apply.ipynb) ·
# [Contents and your progress](../contents.ipynb)
