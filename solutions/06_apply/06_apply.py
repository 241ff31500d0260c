# %% [markdown]
# # 6. Changing a whole model with `apply`
#
# Which modules `apply` visits and in what order, and how to use it to initialise, label and extend a model without
# damage to the parts that you meant to keep.
#
# Run the cells in order with **Shift+Enter**. Where you see **Predict**, decide on your answer before you run the
# next cell. Do the core exercises first; the stretch exercise goes deeper.
#
# The checks use awkward inputs, as real programs do: any size that an exercise allows, tensors that are not contiguous
# (transposed ones, for example), and models and optimizers of any build.

# %% setup=true
import copy
import math
from functools import partial
from types import MethodType

import torch
import torch.nn.functional as F
from torch import nn

from autograder.lessons.apply.model import Function, make_model

# %%
import inspect
import io
import pickle

import matplotlib.pyplot as plt

from autograder.display.figures.apply import plot_visits
from autograder.lessons.data import load_digits
from autograder.notebook import solved, training_device

# %% [markdown]
# ## A frozen network that forgets
#
# `model.apply(fn)` calls your function `fn` on the modules of a model. Its most common job is to give layers their
# first weights.
#
# Below, we train a small network to read 8×8 images of handwritten digits. We keep all but its last layer as a
# pretrained *body*, freeze that, and put a new *head* on top. Then we initialise, and train the head. The two runs
# differ only in the module that we call `apply` on. Neither gives an error.

# %%
digits = load_digits()


def train(model, steps, rate, digits=digits):
    """Trains on batches of 100 digits. Returns the share of test digits that are right, after each step."""
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    accuracies = []
    for step in range(steps):
        batch = slice(step % 14 * 100, step % 14 * 100 + 100)
        optimizer.zero_grad()
        F.cross_entropy(model(digits.train_x[batch]), digits.train_y[batch]).backward()
        optimizer.step()
        with torch.no_grad():
            accuracies.append((model(digits.test_x).argmax(dim=1) == digits.test_y).float().mean().item())
    return accuracies


def reset(module):
    if isinstance(module, nn.Linear):
        module.reset_parameters()  # draws new random weights, as a new layer does


torch.manual_seed(0)
body = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8))
train(nn.Sequential(body, nn.Linear(8, 10)), steps=200, rate=0.01)
body.requires_grad_(False)

plt.figure(figsize=(7, 3))
for label, style in [("head.apply(reset)", "-"), ("model.apply(reset)", "--")]:
    head = nn.Linear(8, 10)
    model = nn.Sequential(copy.deepcopy(body), head)
    (head if label.startswith("head") else model).apply(reset)
    plt.plot(train(model, steps=150, rate=0.03), style, label=label)
plt.ylim(0, 1)
plt.xlabel("step")
plt.ylabel("test accuracy")
plt.legend(loc="upper left", bbox_to_anchor=(1, 1))
plt.show()

# %% [markdown]
# `model.apply(reset)` went into the body too, and replaced all that it had learned with random numbers. The head still
# learns something, so this looks like a weak model and not like a bug. To avoid it, you must know where `apply` goes.
#
# ## A model that is small enough to follow
#
# For most of this lesson we use four modules of one class, `Function`. Each has a `name` and one square parameter,
# `W`. Here is the code. The checks use this same class, so use the imported one and do not define it again.

# %%
print(inspect.getsource(Function))
print(inspect.getsource(make_model))

# %%
make_model()

# %% [markdown]
# ## Where `apply` goes
#
# **Predict:** how many times is `fn` called on this model? Which module is first, and which is last? What does `apply`
# return?

# %%
model = make_model()
paths = {module: path or "model" for path, module in model.named_modules()}


def report(module):
    print(f"{paths[module]:9} {type(module).__name__}")
    return "something else"


print("apply returns the model itself:", model.apply(report) is model)

# %%
plot_visits(model)

# %% [markdown]
# `apply` visits every module: the leaves, the containers and the model itself. It finishes all the children of a module
# before that module, so a parent can overrule what was done to its children. `modules()` gives the parent first.
# What `fn` returns is ignored: `fn` must change its module in place.
#
# There is a second difference. **Predict:** below, one `Function` is used in both halves of the model. How often does
# each walk visit it?

# %%
model = make_model()
model.second[0] = model.first[1]
plot_visits(model)

# %% [markdown]
# `modules()` remembers what it has seen. `apply` has no memory: it asks each module for its `children()`, so it reaches
# a shared module, and everything below it, from each parent.

# %% [markdown] exercise="my_apply" points=2 minutes=8 difficulty="easy" core=true
# Do the work of `module.apply(fn)` by hand, without calling `apply`.
#
# - Call `fn` on `module` and on every module below it. Finish the children of a module, in the order of `children()`,
#   before the module itself.
# - Like `apply`, keep no memory: visit a shared module, and everything below it, each time that the walk reaches it.
# - Ignore what `fn` returns, and let its errors through. Return `module`.
#
# Example: on `make_model()`, `fn` gets `first.0`, `first.1`, `first`, `second.0`, `second.1`, `second` and the model.


# %% answer="my_apply"
def my_apply(module, fn) -> nn.Module:
    ### BEGIN SOLUTION
    for child in module.children():
        my_apply(child, fn)
    fn(module)
    return module
    ### END SOLUTION


# %% [markdown]
# ## Edits that happen more than once
#
# `apply` walks through the tree for you. But `module.parameters()` walks too: it includes the parameters of everything
# below the module, unless you pass `recurse=False`.
#
# **Predict:** each `W` starts at 1, and we want to double it. What does each of the three runs give?


# %%
def double(module, recurse):
    for parameter in module.parameters(recurse=recurse):
        parameter.detach().mul_(2)  # the same memory, but autograd does not record the change


for label, recurse, shared in [
    ("parameters()", True, False),
    ("parameters(recurse=False)", False, False),
    ("the same, under two parents", False, True),
]:
    model = make_model()
    if shared:
        model.second[0] = model.first[1]
    nn.init.ones_(model.first[1].W)
    model.apply(partial(double, recurse=recurse))
    print(f"{label:28} W = {model.first[1].W[0, 0].item():.0f}")

# %% [markdown]
# In the first run `W` was doubled by its own module, by `first` and by the model. In the third it was doubled once for
# each parent. Note also that `fn` gets only one argument, the module. To pass more, define `fn` inside another
# function, or use `partial`: `partial(double, recurse=False)` is `double` with that argument already filled in.
#
# Two habits make `fn` safe. Let it touch only what its module owns. And, where you can, make it *idempotent*: running
# it twice has the same effect as running it once. "Set to 2" is idempotent, and "double" is not.
#
# ## Every kind of module arrives
#
# Many tutorials pick layers by their class name, and then take for granted that there is a `weight` and a `bias`.
#
# **Predict:** this initialiser is meant for convolutions. Which of the three models does it fail on, and why?


# %%
def tutorial_init(module):
    if "Conv" in type(module).__name__:
        module.weight.data.normal_(0, 0.02)
        module.bias.data.zero_()


class ConvBlock(nn.Sequential):
    pass


for label, model in [
    ("a convolution", nn.Conv2d(1, 4, 3)),
    ("one with no bias", nn.Conv2d(1, 4, 3, bias=False)),
    ("one in a ConvBlock", ConvBlock(nn.Conv2d(1, 4, 3), nn.ReLU())),
]:
    try:
        model.apply(tutorial_init)
        print(f"{label:19} works")
    except AttributeError as error:
        print(f"{label:19} AttributeError: {error}")

# %% [markdown]
# A class name says nothing about attributes, so test the type with `isinstance`. A layer with no bias still has the
# attribute `bias`, with the value `None`, so test that with `is not None`.
#
# Those two mistakes at least give an error. A test such as `hasattr(module, "weight")` fails in silence.
#
# **Predict:** which of these modules own a parameter called `weight`?

# %%
for module in [nn.Linear(2, 2), nn.BatchNorm1d(2), nn.GRUCell(2, 2), nn.MultiheadAttention(2, 1), Function("f", "+")]:
    own = [name for name, _ in module.named_parameters(recurse=False)]
    print(f"{type(module).__name__:19} children: {len(list(module.children()))}, owns: {own}")

# %% [markdown]
# A module may give its parameters any names, and a module with children may own parameters too.

# %% [markdown] exercise="fill_parameters" points=2 minutes=10 difficulty="easy" core=true
# With `Module.apply`, set every parameter of `model` to the number `value`, whichever module owns it.
#
# - The old values may be anything, even NaN. It is fine if `value` is rounded to float32 on the way.
# - Buffers keep their values. Gradients and training modes stay as they are.
# - The `Parameter` objects stay, with their shape, dtype and device, which may differ from one to the next. Each keeps
#   its `requires_grad` and has its own memory.
# - Return the model.
#
# Example: after `fill_parameters(nn.BatchNorm1d(2), 3.0)`, `weight` and `bias` are `[3., 3.]`, and `running_mean` is
# still `[0., 0.]`.


# %% answer="fill_parameters"
def fill_parameters(model, value) -> nn.Module:
    ### BEGIN SOLUTION
    @torch.no_grad()
    def fill(module):
        for parameter in module.parameters(recurse=False):
            parameter.fill_(value)

    return model.apply(fill)
    ### END SOLUTION


# %% [markdown]
# ## Initialising for real
#
# Equal weights are good for a test, because you can work out the result by hand. For training, weights must be random,
# and their size matters.
#
# One output of a layer is a sum of `fan_in` inputs, each times a weight. If the weights are independent and have
# mean 0, the layer multiplies the mean square of the signal by `fan_in` × the variance of the weights. A ReLU then
# drops the negative half. So a variance of 2 / `fan_in` keeps the signal at the same size. This is **He
# initialisation**, after Kaiming He. PyTorch uses his first name, as in `nn.init.kaiming_normal_`.
#
# **Predict:** is that what a new `nn.Linear` gets?

# %%
torch.manual_seed(0)
layer = nn.Linear(400, 2000)
print(f"He's standard deviation: {math.sqrt(2 / 400):.3f}")
print(f"a new layer has:         {layer.weight.std().item():.3f}")
nn.init.kaiming_normal_(layer.weight)
print(f"after kaiming_normal_:   {layer.weight.std().item():.3f}")
print("the layer is still trainable:", layer.weight.requires_grad)

# %% [markdown]
# The default standard deviation is about 2.4 times smaller, so its variance is 6 times smaller. In a shallow network
# that hardly matters, but the factor applies again at every layer. You will see the result at the end of this lesson.
# The functions in `nn.init` write in place, and they switch autograd off by themselves.
#
# Now back to the opening failure. **Predict:** the weight of the pretrained layer below is 7. Does freezing protect it?
# Does it help if `fn` returns early for the pretrained part?


# %%
def set_to_one(module, skip):
    if module is skip:
        return
    if isinstance(module, nn.Linear):
        nn.init.ones_(module.weight)


for label in ["frozen", "fn returns early", "apply on the head only"]:
    old, head = nn.Sequential(nn.Linear(1, 1)), nn.Linear(1, 1)
    nn.init.constant_(old[0].weight, 7)
    old.requires_grad_(label != "frozen")
    target = head if label == "apply on the head only" else nn.Sequential(old, head)
    target.apply(partial(set_to_one, skip=old if label == "fn returns early" else None))
    print(f"{label:23} the pretrained weight is {old[0].weight.item():.0f}")

# %% [markdown]
# Freezing only stops gradients. And `fn` cannot keep `apply` out of a module: when that module's turn comes, its
# children have already had theirs. The simple cure is to call `apply` on the new part only. In the next exercise the
# new layers can be anywhere, so you need another cure.

# %% [markdown] exercise="init_by_type" points=3 minutes=15 difficulty="medium" core=true
# `pretrained` is a module somewhere inside `model`. It shares no layer or parameter with the rest. Initialise every
# `nn.Linear` and `nn.Conv2d` outside it. Subclasses count, and so do frozen layers. `model` is only a container.
#
# - Each weight gets its own random value, normal or uniform, with mean 0 and standard deviation
#   `math.sqrt(2 / fan_in)`. `fan_in` is the number of weights for one output: `weight[0].numel()`. A standard
#   deviation that is 2 or 3 percent off is fine.
# - The bias, if there is one, becomes zeros.
# - The old values may be anything, even NaN. Each call draws new ones, so do not set a seed.
# - Nothing in `pretrained` changes, frozen or not. Modules of other types, gradients and training modes do not change.
# - The `Parameter` objects stay, with their shape, dtype, device and `requires_grad`, and each has its own memory.
# - Return the model.
#
# Example: for `model = nn.Sequential(old, nn.Conv2d(2, 64, 5), nn.Flatten(), nn.Linear(200, 10))`, the call
# `init_by_type(model, old)` gives standard deviations of about 0.2 in the convolution and 0.1 in the linear layer.


# %% answer="init_by_type"
def init_by_type(model, pretrained) -> nn.Module:
    ### BEGIN SOLUTION
    keep = set(pretrained.modules())

    def initialise(module):
        if isinstance(module, (nn.Linear, nn.Conv2d)) and module not in keep:
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
            if module.bias is not None:
                nn.init.zeros_(module.bias)

    return model.apply(initialise)
    ### END SOLUTION


# %% [markdown]
# ## Changing what a module prints
#
# `fn` can change more than weights. Our model prints `Function()` four times, which tells us little. The text between
# the brackets comes from the method `extra_repr`:

# %%
layer = nn.Linear(2, 3)
print(layer)
print(repr(layer.extra_repr()))
print(repr(Function("f", "+").extra_repr()))

# %% [markdown]
# In a class of your own, just define `extra_repr`. If the class comes from a library, a change to it would affect
# every model in the program. You can store a function on one object instead, and it hides the method of the class.
# But Python passes `self` only to functions that it finds on the class, so you must attach the object yourself.
# `MethodType(function, layer)` makes a method whose `self` is `layer`.
#
# **Predict:** here are four tries at giving one dropout layer a method `rate()`. After each, we make a deep copy and
# set the copy's `p` to 0.9. Which copies report 0.9?


# %%
def rate(self):
    return self.p


for label, attach in [
    ("rate", lambda layer: rate),
    ("lambda: rate(layer)", lambda layer: lambda: rate(layer)),
    ("partial(rate, layer)", lambda layer: partial(rate, layer)),
    ("MethodType(rate, layer)", lambda layer: MethodType(rate, layer)),
]:
    layer = nn.Dropout(p=0.1)
    layer.rate = attach(layer)
    twin = copy.deepcopy(layer)
    twin.p = 0.9
    try:
        print(f"layer.rate = {label:24} original: {layer.rate()}, copy: {twin.rate()}")
    except TypeError as error:
        print(f"layer.rate = {label:24} TypeError: {error}")

# %% [markdown]
# `deepcopy` does not copy functions, so the copy's lambda still looks at the original layer. `partial` and `MethodType`
# hold the layer as data, and `deepcopy` puts the new layer in its place.
#
# A stored function can also stop you from saving the whole module, because `pickle` cannot save a lambda or a function
# that was defined inside another. Save the `state_dict`, which does not include such attributes:


# %%
def add_note(module):
    def note():
        return "a note"

    module.note = note


layer = nn.Linear(1, 1).apply(add_note)
for label, thing in [("the module", layer), ("its state_dict", layer.state_dict())]:
    try:
        torch.save(thing, io.BytesIO())
        print(f"saving {label}: works")
    except (pickle.PicklingError, AttributeError):
        print(f"saving {label}: fails")

# %% [markdown] exercise="label_modules" points=2 minutes=12 difficulty="medium" core=true
# Make each `Function` in `model` show its name: its `extra_repr()` returns `"name="` followed by its `name`. Subclasses
# of `Function` count, here and in the next two exercises. So does `model` itself, and a `Function` inside another.
#
# - The label shows the current `name`, also if that changes later.
# - In a `copy.deepcopy` of the model, each label shows the `name` of the copied module.
# - A second call does no harm, and it labels any `Function` that was added. Nobody else has stored an `extra_repr` on
#   these objects, but a subclass may define one. Your label takes its place.
# - Nothing else changes: not other modules, not the weights, and not the class `Function` itself. Each module keeps
#   its other methods, and prints under the same class name.
# - Return the model. It does not matter whether `pickle` can save it.
#
# Example: `label_modules(make_model()).first[0]` prints as `Function(name=plus)`.


# %% answer="label_modules"
def label_modules(model) -> nn.Module:
    ### BEGIN SOLUTION
    def extra_repr(self):
        return f"name={self.name}"

    def label(module):
        if isinstance(module, Function):
            module.extra_repr = MethodType(extra_repr, module)

    return model.apply(label)
    ### END SOLUTION


# %%
if solved("06_apply", "label_modules"):
    print(label_modules(make_model()))

# %% [markdown]
# ## Adding a parameter
#
# `fn` can also give a module a new parameter. As always, only an `nn.Parameter` is registered.
#
# **Predict:** which of the three new attributes appear in `named_parameters()`?

# %%
module = nn.Module()
module.plain = torch.ones(2, requires_grad=True)
module.wrapped_last = nn.Parameter(torch.ones(2).to(torch.float64))
module.wrapped_first = nn.Parameter(torch.ones(2)).to(torch.float64)
print([name for name, _ in module.named_parameters()])

# %% [markdown]
# For `wrapped_first`, `.to(...)` turned the `Parameter` into a new, plain tensor. The same happens in a move to a GPU.
# So make the tensor with the right dtype and device first, and wrap it last.
#
# Adding is not idempotent by itself. In a notebook it is easy to run a cell twice.
#
# **Predict:** `gain` starts at 1, and its gradient is 1. One step of SGD with rate 1 should take it to 0. Does it, in
# both runs?


# %%
def add_gain(module):
    module.gain = nn.Parameter(torch.tensor(1.0))


for label in ["applied once", "applied again"]:
    module = nn.Module().apply(add_gain)
    optimizer = torch.optim.SGD(module.parameters(), lr=1.0)
    if label == "applied again":
        module.apply(add_gain)
    module.gain.backward()
    optimizer.step()
    print(f"{label:14} gain = {module.gain.item():.0f}")

# %% [markdown]
# The second `apply` made a new object, and the optimizer still holds the old one. For the same reason, add parameters
# *before* you make the optimizer.

# %% [markdown] exercise="add_bias" points=2 minutes=10 difficulty="medium" core=true
# Give each `Function` in `model` its own trainable parameter `b`. The modules will not use it yet.
#
# - `b` is zeros, with one entry for each row of `W`, and with the dtype and the device of `W`. `W` is always square. It
#   may be frozen, and it may hold NaN.
# - A `Function` has either no attribute `b`, or a parameter `b`. One that has it keeps it: the same object, with the
#   same values. The others get one, on any call.
# - Nothing else changes. Return the model.
#
# Example: `make_model()` has 4 parameters. After one call of `add_bias`, or after several, it has 8, and `first[0].b`
# is `[0., 0.]`.


# %% answer="add_bias"
def add_bias(model) -> nn.Module:
    ### BEGIN SOLUTION
    def add(module):
        if isinstance(module, Function) and not hasattr(module, "b"):
            module.b = nn.Parameter(module.W.new_zeros(len(module.W)))

    return model.apply(add)
    ### END SOLUTION


# %% [markdown]
# ## Changing what a module computes
#
# With `apply` and the hooks of lesson 5, you can change what every module of one type computes. But registering a hook
# is not idempotent either.
#
# **Predict:** the hook doubles the output, and the input is 1. We apply it three times and keep no handle. What are the
# three outputs?


# %%
def hook_doubling(module):
    module.register_forward_hook(lambda module, args, output: 2 * output)


model = nn.Identity()
for _ in range(3):
    model.apply(hook_doubling)
    print(model(torch.tensor(1)).item())

# %% [markdown]
# The hooks pile up. Dropping a handle does not remove its hook; you only lose the means to remove it. `apply` ignores
# what `fn` returns, so `fn` must put the handles somewhere itself. And a module under two parents gets two hooks from a
# single `apply`.
#
# One more thing to know. **Predict:** the hook below ignores the output of `x + W`, and returns zeros. `W` has shape
# (2, 2). For which shapes of `x` does the call work?

# %%
module = Function("plus", "+")
module.register_forward_hook(lambda module, args, output: torch.zeros(1))
for shape in [(1, 2), (2, 2), (5, 2), (5, 1, 2)]:
    try:
        module(torch.ones(shape))
        print(f"{shape!s:10} works")
    except RuntimeError as error:
        print(f"{shape!s:10} RuntimeError:", str(error).partition(" at ")[0])

# %% [markdown]
# A forward hook runs *after* `forward`, not in its place. The old computation still happens, and it can still fail. A
# test with a batch of 2 would never show this. Only a pre-hook runs early enough to help. If it returns a new input,
# then `forward` gets that input, and so does the forward hook:

# %%
module = nn.Identity()
module.register_forward_pre_hook(lambda module, args: (args[0] + 10,))
module.register_forward_hook(lambda module, args, output: print("the forward hook gets", args))
print("the result is", module(torch.tensor(1)))

# %% [markdown]
# So which input can the old `forward` always take? In the test above, `(5, 1, 2)` worked and `(5, 2)` did not.
# *Broadcasting* lines two shapes up from the right. In each place the sizes must be equal, or one of them must be 1 or
# missing. An axis of size 1 can be added and taken away again, and no value changes:

# %%
x, W = torch.arange(10.0).reshape(5, 2), torch.ones(2, 2)
wider = x.unsqueeze(1)
print(f"x has shape {tuple(x.shape)}, and x.unsqueeze(1) has shape {tuple(wider.shape)}")
print(f"with W of shape {tuple(W.shape)}, their sum has shape {tuple((wider + W).shape)}")
print("squeeze(1) gives x back:", torch.equal(wider.squeeze(1), x))

# %% [markdown] exercise="linearise" points=4 minutes=25 difficulty="hard" core=false
# With `apply` and hooks, make each `Function` in `model` compute `x @ W.T + b`, as `nn.Linear` does. Each already has a
# parameter `b` of shape `(size,)`, and is called as `module(x)` with `x` of shape `(batch, size)`.
#
# - The outputs, and the gradients for `x`, `W` and `b`, are those of linear layers, at **any** batch size from 1 up.
#   That holds for any finite `W`, in float32 and in float64, and in any mode. The caller's `x` does not change.
# - Each call uses the values that `W` and `b` have at that time, also if new parameters were assigned to them. A deep
#   copy of the new model, made before or after a forward pass, uses its own.
# - A `Function` may have two parents. Other modules, and other models, compute what they did before.
# - Do not replace a module, a parameter or a `forward`, and leave the weights, gradients, training modes and other
#   people's hooks as they are. Those hooks may run before or after yours, and it does not matter what they see.
# - Return a list of hook handles. Removing them all takes away every hook that this call added, and no other. After
#   that, and only then, `linearise` may be called on the same model again.
#
# Example: with `W = [[1., 2.], [3., 4.]]` and `b = [10., 20.]`, the input `[[1., 0.], [0., 1.], [1., 1.]]` gives
# `[[11., 23.], [12., 24.], [13., 27.]]`, whatever the module's operation is.


# %% answer="linearise"
def linearise(model) -> list:
    ### BEGIN SOLUTION
    handles, hooked = [], set()

    def add_axis(module, args):
        # (batch, 1, size) broadcasts with W, so the old forward cannot fail.
        return (args[0].unsqueeze(1),)

    def linear(module, args, output):
        return args[0].squeeze(1) @ module.W.T + module.b

    def hook(module):
        if isinstance(module, Function) and module not in hooked:
            hooked.add(module)
            handles.append(module.register_forward_pre_hook(add_axis))
            handles.append(module.register_forward_hook(linear))

    model.apply(hook)
    return handles
    ### END SOLUTION


# %% [markdown]
# Hooks are good for an experiment that you want to undo. For a lasting change, replace the layers as in lesson 2: then
# the old `forward` costs no time, and the printed model says what it does.
#
# ## Your functions on real data
#
# We go back to the frozen body from the start of the lesson, and give it a deep head with 12 hidden layers. We start
# that head in three ways:
#
# - with PyTorch's default weights;
# - with your `init_by_type`, on the whole model;
# - with your `fill_parameters`, on the head. With the value 1/32, a unit with 32 inputs takes their mean, and adds a
#   small bias.
#
# The training runs on your GPU, if you have one.
#
# **Predict:** which of the three learn?

# %%
run_device = training_device()
run_digits = load_digits(run_device)


def deep_model():
    torch.manual_seed(0)
    hidden = [part for inputs in [8] + [32] * 11 for part in (nn.Linear(inputs, 32), nn.ReLU())]
    return nn.Sequential(copy.deepcopy(body), nn.Sequential(*hidden, nn.Linear(32, 10))).to(run_device)


@torch.no_grad()
def spreads(model):
    """How much each hidden layer's output differs from digit to digit."""
    signal, found = model[0](run_digits.test_x), []
    for layer in model[1]:
        signal = layer(signal)
        if isinstance(layer, nn.ReLU):
            found.append(signal.std(dim=0).mean().item())
    return found


if solved("06_apply", "fill_parameters", "init_by_type"):
    _, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    for label, start, style in [
        ("init_by_type", lambda model: init_by_type(model, model[0]), "-"),
        ("default", lambda model: model, "--"),
        ("fill_parameters", lambda model: fill_parameters(model[1], 1 / 32), ":"),
    ]:
        model = deep_model()
        start(model)
        left.semilogy(range(1, 13), spreads(model), style, linewidth=2)
        right.plot(train(model, steps=100, rate=0.002, digits=run_digits), style, linewidth=2, label=label)
    left.set(xlabel="hidden layer", ylabel="spread over the digits (log scale)", title="Before training")
    right.set(xlabel="step", ylabel="test accuracy", title="Training", ylim=(0, 1))
    right.legend()
    plt.show()

# %% [markdown]
# With the default weights, the differences between digits shrink at every layer, so training starts slowly. With He's
# weights they reach the last layer, and the model learns at once. Equal weights keep the signal alive too, but all the
# units of a layer compute the same number, so each layer passes on one number in place of 32.
#
# If you did the stretch exercise, one more test. We train a network of your linearised `Function` modules beside a
# network of real `nn.Linear` layers with the same first weights.

# %%
if solved("06_apply", "add_bias", "linearise"):
    torch.manual_seed(0)
    real = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    hooked = copy.deepcopy(real)
    hooked[1], hooked[3] = Function("plus", "+", 64), Function("times", "*", 64)
    real.to(run_device)
    linearise(add_bias(hooked.to(run_device)))
    for index in (1, 3):
        hooked[index].load_state_dict({"W": real[index].weight, "b": real[index].bias})

    plt.figure(figsize=(7, 3))
    plt.plot(train(real, 40, 0.01, run_digits), linewidth=2, label="nn.Linear")
    plt.plot(train(hooked, 40, 0.01, run_digits), ":", linewidth=3, label="Function, after add_bias and linearise")
    plt.ylim(0, 1)
    plt.xlabel("step")
    plt.ylabel("test accuracy")
    plt.legend()
    plt.show()

# %% [markdown]
# The curves lie on top of each other: the same outputs and the same gradients give the same training.
#
# ### Written question
#
# A colleague's model loads a pretrained encoder, freezes it, adds a head, and ends its `__init__` with
# `self.apply(init_weights)`. It trains with no error, but its accuracy is poor. Explain what happened, why freezing did
# not prevent it, and how to repair it. Two or three sentences are enough. (2 points, marked by a person. Double-click
# the cell below to write in it.)

# %% [markdown] question="frozen_encoder"
# `apply` visits every module below `self`, so `init_weights` replaced the encoder's pretrained weights with random
# ones. Freezing only stops gradients and does not stop a direct write, so the encoder became random and then could not
# learn again. Call `apply` on the head only, or load the pretrained weights after the initialisation.

# %% [markdown]
# ## Your score

# %% scoreboard=true

# %% [markdown]
# ## Recap
#
# - `apply(fn)` visits every module, children first. It ignores what `fn` returns, and it returns the model.
# - It reaches frozen and pretrained parts too. Call it on the new part, or let `fn` recognise each module to keep.
# - A shared module is visited once for each parent. Let `fn` touch only what its module owns, and make it idempotent.
# - Choose modules with `isinstance`, and remember that `bias` may be `None`.
# - To store a function on a module, attach the module with `partial` or `MethodType`, so that a deep copy works.
# - Hooks pile up until you remove them, and a forward hook does not stop `forward` from running.
#
# In the PyTorch documentation:
# [Module.apply](https://docs.pytorch.org/docs/stable/generated/torch.nn.Module.html#torch.nn.Module.apply),
# [Module.extra_repr](https://docs.pytorch.org/docs/stable/generated/torch.nn.Module.html#torch.nn.Module.extra_repr),
# [torch.nn.init](https://docs.pytorch.org/docs/stable/nn.init.html) and
# [Modules](https://docs.pytorch.org/docs/stable/notes/modules.html).

# %% [markdown] tags=["navigation"]
# **Next:** [7. Training loops with GradientTape](../07_gradient_tape/07_gradient_tape.ipynb) ·
# [Contents and your progress](../contents.ipynb)
