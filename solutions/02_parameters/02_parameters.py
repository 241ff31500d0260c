# %% [markdown]
# # 2. Reading and changing parameters
#
# Where a model keeps its tensors, and how to list, edit, save, freeze, replace and prune them without the mistakes that
# give no error.
#
# Run the cells in order with **Shift+Enter**. Where you see **Predict**, decide on your answer before you run the
# next cell. Do the core exercises first; the stretch exercises go deeper.
#
# The checks use awkward inputs, as real programs do: any size that an exercise allows, tensors that are not contiguous
# (transposed ones, for example), and models and optimizers of any build.

# %% setup=true
import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

# %%
import matplotlib.pyplot as plt

from autograder.display.figures.parameters import plot_module_tree, plot_sparsity_maps
from autograder.lessons.data import load_digits
from autograder.notebook import solved, training_device

# %% [markdown]
# ## The best model that was never saved
#
# This is `ToyNet`, the network for this lesson. It reads 8×8 images of handwritten digits. Each of its three blocks has
# a convolution, a BatchNorm and a ReLU. A linear *head* turns the last 64 channels into 10 scores.


# %% setup=true
def conv_block(inputs, outputs, stride):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel_size=3, stride=stride, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class ToyNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.block1 = conv_block(1, 16, stride=1)
        self.block2 = conv_block(16, 32, stride=2)
        self.block3 = conv_block(32, 64, stride=2)
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        x = self.block3(self.block2(self.block1(x)))
        return self.head(x.mean(dim=(2, 3)))  # the mean over height and width


# %% [markdown]
# We train it and measure its accuracy on digits that it does not train on. Whenever that is the best so far, we keep
# `model.state_dict()`, a dict of the model's tensors. From epoch 5 the labels are wrong, as if the data pipeline had
# broken. At the end we go back to the best model.

# %%
digits = load_digits()
digit_batches = list(zip(digits.train_x.split(100), digits.train_y.split(100), strict=True))


def run_epoch(model, optimizer, batches):
    model.train()
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def accuracy_of(model, digits=digits):
    model.eval()
    with torch.no_grad():
        return 100 * (model(digits.test_x).argmax(dim=1) == digits.test_y).float().mean().item()


torch.manual_seed(0)
model = ToyNet()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
history = []
for epoch in range(1, 7):
    run_epoch(model, optimizer, digit_batches if epoch < 5 else [(x, y.roll(1)) for x, y in digit_batches])
    history.append(accuracy_of(model))
    if history[-1] == max(history):
        best = model.state_dict()
print(model.load_state_dict(best))

plt.figure(figsize=(7, 3))
plt.plot(range(1, 7), history, "o-", label="during training")
plt.axhline(accuracy_of(model), color="tab:red", linestyle="--", label='after loading the "best" model')
plt.xlabel("epoch")
plt.ylabel("held-out accuracy (%)")
plt.ylim(0, 105)
plt.legend(loc="upper left", bbox_to_anchor=(1, 1))
plt.show()

# %% [markdown]
# All the keys matched, and we got the *last* model, not the best. Most bugs in this lesson are like this one. They give
# no error, and they come from one question: **is this the model's own tensor, or a copy?**
#
# ## What a model holds
#
# A model is a tree of modules. Each module can own two kinds of tensor:
#
# - A **parameter** is an `nn.Parameter`: a tensor for an optimizer to train.
# - A **buffer** is saved and moved with the model, but it is not trained. BatchNorm has three. In training mode it
#   normalises each channel with the batch's mean and variance, keeps running averages of both, and counts the batches.
#   In evaluation mode it normalises with those *running statistics*.
#
# A **dotted name** is the path from the model: `block1.0.weight` is the `weight` of child `0` of `block1`.

# %%
model = ToyNet()
plot_module_tree(model)

# %% [markdown]
# **Predict:** count in the picture. How many items does each of the three calls give?

# %%
print("parameters():", len(list(model.parameters())))
print("buffers():   ", len(list(model.buffers())))
print("state_dict():", len(model.state_dict()))
print("\nthe first buffers:", [name for name, _ in model.named_buffers()][:3])

name, parameter = next(model.named_parameters())
print(f"\n{name} has shape {list(parameter.shape)}, so {parameter.numel()} values")
print("requires_grad of the parameter:          ", parameter.requires_grad)
print("requires_grad of its entry in state_dict:", model.state_dict()[name].requires_grad)

# %% [markdown]
# `named_parameters()` and `named_buffers()` give `(name, tensor)` pairs. `state_dict()` has both kinds, all detached,
# so it cannot tell you what trains.
#
# Two layers can also use one parameter. Their weights are then **tied**.
#
# **Predict:** which of the two lists has the tied weight twice?

# %%
pair = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
pair[1].weight = pair[0].weight
print("named_parameters():", [name for name, _ in pair.named_parameters()])
print("state_dict():      ", list(pair.state_dict()))

# %% [markdown]
# `parameters()` and its relatives return *iterators*, not lists.
#
# **Predict:** we select the trainable parameters once, and use them for the optimizer and for clipping. The gradient is
# 10 and the limit is 1. What is the gradient after clipping?

# %%
for label, collect in [("iterator", iter), ("list", list)]:
    layer = nn.Linear(1, 1, bias=False)
    trainable = collect(filter(lambda p: p.requires_grad, layer.parameters()))
    optimizer = torch.optim.SGD(trainable, lr=0.1)
    layer(torch.tensor([10.0])).backward()
    nn.utils.clip_grad_norm_(trainable, max_norm=1.0)
    print(f"{label:8} gradient = {layer.weight.grad.item():.0f}")

# %% [markdown]
# The optimizer used the iterator up, so clipping saw no parameters at all. If you need the items twice, make a list.

# %% [markdown] exercise="parameter_table" points=2 minutes=10 difficulty="easy" core=true
# Describe every parameter and buffer of `model`. Return a dict from the dotted name to `(kind, size, share)`.
#
# - `kind` is `"trainable"`, `"frozen"` (a parameter that requires no gradient) or `"buffer"`.
# - `size` is the number of values in the tensor, as an `int`.
# - `share` is `size` divided by the sum of all the sizes in the table, as a `float`. Do not round it.
# - A tied weight or buffer has one row, under its first name. The model does not change.
# - A row may be a tuple or a list. You may assume that every buffer of `model` is in its `state_dict()`.
#
# Example: `nn.Linear(3, 2)` with a frozen bias gives `{"weight": ("trainable", 6, 0.75), "bias": ("frozen", 2, 0.25)}`.


# %% answer="parameter_table"
def parameter_table(model) -> dict:
    ### BEGIN SOLUTION
    rows = [(name, "trainable" if p.requires_grad else "frozen", p.numel()) for name, p in model.named_parameters()]
    rows += [(name, "buffer", buffer.numel()) for name, buffer in model.named_buffers()]
    total = sum(size for _, _, size in rows)
    return {name: (kind, size, size / total) for name, kind, size in rows}
    ### END SOLUTION


# %% [markdown]
# ## Walking the tree
#
# | | Modules only | `(name, module)` pairs |
# |---|---|---|
# | One level down | `children()` | `named_children()` |
# | The model itself, and every level below | `modules()` | `named_modules()` |
#
# **Predict:** how many items do `children()` and `modules()` give for `ToyNet`?

# %%
model = ToyNet()
print("children:", [name for name, _ in model.named_children()])
print("modules: ", len(list(model.modules())), "starting with", [name for name, _ in model.named_modules()][:4])

# %% [markdown]
# The tree says what a model *has*. Only `forward` says what it *does*. People often rebuild a model from its children,
# for example to cut off the head.
#
# **Predict:** the model below doubles its input twice and then applies ReLU. What does the rebuilt one give for 1 and
# −1?


# %%
class DoubleTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.double_it = nn.Linear(1, 1, bias=False)
        nn.init.constant_(self.double_it.weight, 2.0)  # fills the weight with 2

    def forward(self, x):
        return F.relu(self.double_it(self.double_it(x)))


x = torch.tensor([[1.0], [-1.0]])
print("the model:        ", DoubleTwice()(x).flatten().tolist())
print("from its children:", nn.Sequential(*DoubleTwice().children())(x).flatten().tolist())

# %% [markdown]
# The second use of the layer is gone, and so is the ReLU, which was a function and not a module. Use the tree to
# *search*, and keep `forward` to compute.

# %% [markdown] exercise="find_layers" points=2 minutes=6 difficulty="easy" core=true
# Find every module of the class `kind` in `model`, at any depth. Return a dict from the dotted name to the module
# itself.
#
# - A subclass of `kind` counts too.
# - Containers count, and so does the model itself. Its name is `""`.
# - A module that is used in two places appears once, under its first name in the order of `named_modules()`.
#
# Example: `find_layers(ToyNet(), nn.Conv2d)` has the keys `"block1.0"`, `"block2.0"` and `"block3.0"`.


# %% answer="find_layers"
def find_layers(model, kind) -> dict:
    ### BEGIN SOLUTION
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}
    ### END SOLUTION


# %% [markdown]
# ## Changing a weight
#
# Three methods follow a dotted name: `get_submodule`, `get_parameter` and `get_buffer`.
#
# **Predict:** does `get_parameter` also take the name of a child, and give that child's parameters?

# %%
model = ToyNet()
print(model.get_submodule("head"))
print(model.get_submodule("") is model)
print(model.get_parameter("head.weight") is model.head.weight)
print(model.get_buffer("block1.1.running_mean") is model.block1[1].running_mean)
try:
    model.get_parameter("head")
except AttributeError as error:
    print("AttributeError:", error)

# %% [markdown]
# No: it needs the full name of one parameter. Now we try to change a weight from 1 to 7 in five ways, and then take one
# training step that should subtract 1.
#
# **Predict:** which ways change the layer? After which does it still train?

# %%
for way in ["assign to a key", "write into an entry", "assign a new Parameter", "write into the weight", "copy_"]:
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)

    if way == "assign to a key":
        layer.state_dict()["weight"] = torch.tensor([[7.0]])
    elif way == "write into an entry":
        layer.state_dict()["weight"][0, 0] = 7.0
    elif way == "assign a new Parameter":
        layer.weight = nn.Parameter(torch.tensor([[7.0]]))
    elif way == "write into the weight":
        with torch.no_grad():
            layer.weight[0, 0] = 7.0
    else:
        with torch.no_grad():
            layer.weight.copy_(torch.tensor([[7.0]]))

    edited = layer.weight.item()
    layer(torch.ones(1)).backward()
    optimizer.step()
    print(f"{way:23} weight = {edited:.0f}, after a step = {layer.weight.item():.0f}")

# %% [markdown]
# - `state_dict()` makes a **new dict** each time, so assigning to a key changes only that dict.
# - But the tensors in it **share memory** with the model, so writing into one changes the model.
# - A new `Parameter` changes the model, but the optimizer still holds the old one. The layer stops training.
# - Writing in place keeps the object. Indexing does that, and so do methods that end in `_`, such as `fill_` and
#   `copy_`.
#
# ### `torch.no_grad()` or `.data`?
#
# Autograd refuses a plain in-place write to a parameter. `torch.no_grad()` allows it, and so does the older `.data`.
# They differ if the write comes between the forward pass and `backward()`.
#
# **Predict:** the loss is `w * w` at `w = 3`, so its gradient is 6. We write 10 into `w` before `backward()`. What
# happens?

# %%
for way in ["plain", "no_grad", ".data"]:
    w = nn.Parameter(torch.tensor(3.0))
    loss = w * w
    try:
        if way == "plain":
            w.fill_(10.0)
        elif way == "no_grad":
            with torch.no_grad():
                w.fill_(10.0)
        else:
            w.data.fill_(10.0)
        loss.backward()
        print(f"{way:8} no error, and the gradient is {w.grad.item():.0f}")
    except RuntimeError as error:
        print(f"{way:8} RuntimeError:", " ".join(str(error).split()[:11]), "...")

# %% [markdown]
# The graph needs the old value, and it is gone. With `no_grad`, autograd notices the write and `backward()` stops.
# `.data` hides the write, and you get a wrong gradient in silence. Prefer `torch.no_grad()`.

# %% [markdown] exercise="set_weight" points=2 minutes=8 difficulty="medium" core=true
# Overwrite the parameter at the dotted `name` with `value`, a separate tensor (not a view of it) with the same shape
# and dtype. Return nothing.
#
# - The parameter may have any shape, also `()`: a single number. Its old values may be anything, also NaN.
# - `name` may be any of the names of a tied weight.
# - The `Parameter` object stays, and it still trains. (If it was frozen, it stays frozen.)
# - It shares no memory with `value`.
# - Nothing else changes.
#
# Example: after `set_weight(model, "head.bias", torch.zeros(10))`, `model.head.bias` is all zeros, and an optimizer
# that was built before the call still trains it.


# %% answer="set_weight"
def set_weight(model, name, value) -> None:
    ### BEGIN SOLUTION
    with torch.no_grad():
        model.get_parameter(name).copy_(value)
    ### END SOLUTION


# %% [markdown]
# ## Saving a moment
#
# Shared memory explains the lost "best" model: each training step wrote into the tensors that we had kept.
#
# **Predict:** the weight is 1 when we save it, and 0 after a step. Which of these still hold 1?

# %%
layer = nn.Linear(1, 1, bias=False)
nn.init.ones_(layer.weight)
optimizer = torch.optim.SGD(layer.parameters(), lr=1.0, momentum=0.9)
state = layer.state_dict()
saved = {
    'state["weight"]': state["weight"],
    'state.copy()["weight"]': state.copy()["weight"],
    'state["weight"].detach().cpu()': state["weight"].detach().cpu(),
    'state["weight"].clone()': state["weight"].clone(),
    'copy.deepcopy(state["weight"])': copy.deepcopy(state["weight"]),
}
layer(torch.ones(1)).backward()
optimizer.step()
for label, tensor in saved.items():
    print(f"{label:31} {tensor.item():.0f}")

# %% [markdown]
# A tensor's *device* is where it is stored and computed on: the CPU, or a GPU. `.cpu()` copies only if the tensor is
# on another device. So code that relies on that copy works on a GPU and fails on a laptop.
#
# An optimizer has a `state_dict()` too, with its settings and what it remembers, such as momentum. It has dicts inside
# dicts, and the same trap:

# %%
state = optimizer.state_dict()
print("keys:       ", list(state))
print("when saved: ", state["state"])
optimizer.step()
print("a step later:", state["state"])

# %% [markdown]
# A copy can also be incomplete. Below, a BatchNorm sees data with a mean of 10, and we copy its parameters to a new
# one.
#
# **Predict:** in evaluation mode, do the two give the same output? And can we halve every entry of a `state_dict()`,
# as we would to average two models?

# %%
source, target = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
for _ in range(100):
    source(torch.tensor([[9.0], [11.0]]))
target.weight, target.bias = copy.deepcopy(source.weight), copy.deepcopy(source.bias)
x = torch.tensor([[12.0]])
print(f"source: {source.eval()(x).item():.1f}, target: {target.eval()(x).item():.1f}")

try:
    for tensor in target.state_dict().values():
        tensor.mul_(0.5)
except RuntimeError:
    print("RuntimeError: cannot halve the entry of type", tensor.dtype)

# %% [markdown]
# The running statistics stayed behind. Copy the buffers too. And if you ever *average* two models, copy their integer
# buffers as they are: the batch counter cannot hold a fraction.

# %% [markdown] exercise="snapshot" points=2 minutes=8 difficulty="medium" core=true
# Return a new dict, `{"model": ..., "optimizer": ...}`, with the contents of the two `state_dict()`s at this moment.
#
# - Later training must not change anything in it, on any device.
# - It must work for any optimizer. Some keep numbers and lists in their state, and not only tensors.
# - The model's state has only tensors. The optimizer's settings, such as `lr`, have none.
# - The model and the optimizer stay as they were, on the same device. The snapshot itself may be on any.
#
# Example: `saved = snapshot(model, optimizer)`, then train, then `model.load_state_dict(saved["model"])`. The model is
# now exactly as it was at the snapshot.


# %% answer="snapshot"
def snapshot(model, optimizer) -> dict:
    ### BEGIN SOLUTION
    return copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    ### END SOLUTION


# %% [markdown]
# ## Loading what does not quite fit
#
# A *checkpoint* is a saved `state_dict`. `load_state_dict` copies its values into the model's own tensors, by name. If
# a model was saved from inside a wrapper, every key has the wrapper's prefix. Training on several GPUs often adds
# `module.`.
#
# **Predict:** the checkpoint below holds 7 and the layer holds 1. Loading fails, so we follow the usual advice and pass
# `strict=False`. What is the weight then?

# %%
layer = nn.Linear(1, 1, bias=False)
nn.init.ones_(layer.weight)
wrapper = nn.Module()
wrapper.module = nn.Linear(1, 1, bias=False)
nn.init.constant_(wrapper.module.weight, 7.0)
checkpoint = wrapper.state_dict()
try:
    layer.load_state_dict(checkpoint)
except RuntimeError as error:
    print("strict=True:  RuntimeError:", str(error).partition(":")[0])

report = layer.load_state_dict(checkpoint, strict=False)
print(f"strict=False: no error, and the weight is {layer.weight.item():.0f}")
print("  missing:", report.missing_keys, " unexpected:", report.unexpected_keys)

for strict in [True, False]:
    try:
        layer.load_state_dict({"weight": torch.ones(2, 1)}, strict=strict)
    except RuntimeError as error:
        print(f"a wrong shape, {strict=}: RuntimeError:", str(error).splitlines()[1].strip().partition(":")[0])

# %% [markdown]
# `strict=False` repairs nothing. It skips the keys that do not match and tells you so only in its result, so always
# read that. A wrong shape is an error in both modes.

# %% [markdown] exercise="load_checkpoint" points=3 minutes=15 difficulty="medium" core=false
# Load all that fits from `checkpoint`, a dict of tensors, and report the rest.
#
# - If a key starts with `prefix`, remove the prefix from its start. Other keys stay as they are. `prefix` may be `""`.
# - The model's names are all the keys of its `state_dict()`. No name is in the checkpoint twice.
# - Load each parameter and buffer whose name and shape match, in the model's dtype. The others keep their values.
# - The `Parameter` objects stay. `checkpoint` does not change, and the model shares no memory with it.
#   Nothing else about the model changes.
# - Return a dict of three lists. The names in them have no prefix, and may come in any order:
#   `"missing"` (only in the model), `"unexpected"` (only in the checkpoint) and `"wrong_shape"` (in both, with
#   different shapes).
#
# Example: for `nn.Linear(3, 2)`, the checkpoint `{"module.weight": torch.ones(2, 3), "module.gain": torch.ones(1)}` and
# the prefix `"module."`, it loads the weight and returns
# `{"missing": ["bias"], "unexpected": ["gain"], "wrong_shape": []}`.


# %% answer="load_checkpoint"
def load_checkpoint(model, checkpoint, prefix) -> dict:
    ### BEGIN SOLUTION
    own = model.state_dict()
    offered = {key.removeprefix(prefix): tensor for key, tensor in checkpoint.items()}
    fitting = {name: tensor for name, tensor in offered.items() if name in own and tensor.shape == own[name].shape}
    model.load_state_dict(fitting, strict=False)
    return {
        "missing": [name for name in own if name not in offered],
        "unexpected": [name for name in offered if name not in own],
        "wrong_shape": [name for name in offered if name in own and name not in fitting],
    }
    ### END SOLUTION


# %% [markdown]
# ## How things get into the tree
#
# When you assign an attribute, the module looks at the type of the value and *registers* it, or does not.
#
# | You write | It becomes |
# |---|---|
# | `self.a = nn.Linear(...)` | a child |
# | `self.a = nn.ModuleList([...])` | a child, with the items as its children (`nn.ModuleDict` too) |
# | `self.a = nn.Parameter(tensor)` | a parameter |
# | `self.register_buffer("a", tensor)` | a buffer |
# | `self.a = tensor` or `self.a = [...]` | an ordinary attribute |
#
# **Predict:** which of these four attributes are saved? Which follow `to()` and `eval()`?

# %%
box = nn.Module()
box.plain_list = [nn.Linear(2, 2, bias=False)]
box.module_list = nn.ModuleList([nn.Linear(2, 2, bias=False)])
box.plain_tensor = torch.ones(2)
box.register_buffer("buffer", torch.ones(2))

box.to(torch.float64).eval()
print("saved:       ", list(box.state_dict()))
print("parameters:  ", [name for name, _ in box.named_parameters()])
print("plain_list:  ", box.plain_list[0].weight.dtype, "training =", box.plain_list[0].training)
print("module_list: ", box.module_list[0].weight.dtype, "training =", box.module_list[0].training)
print("plain_tensor:", box.plain_tensor.dtype)
print("buffer:      ", box.buffer.dtype)

# %% [markdown]
# A layer in a plain list runs in `forward`, so nothing looks wrong. But it is never trained, saved or moved.
#
# `to()` changes the *dtype*, the type of the numbers, as it did here. It also moves a model to a device, as in
# `model.to("cuda")`. Tensors that meet in one operation must be on one device, and a new tensor is made on the CPU
# unless you say otherwise. So make it from a tensor `x` that you have: `torch.zeros_like(x)`, or
# `torch.zeros(n, dtype=x.dtype, device=x.device)`. Where an exercise mentions the device, its test checks this even
# if you have no GPU.
#
# A tie is easy to get wrong too. Below are two layers in a row, each with a weight of 2, and one step of Adam, which
# moves each parameter by about its learning rate, 0.1.
#
# **Predict:** how many parameters does each version have, and where does the first weight end?

# %%
for way in ["one Parameter", "equal values", "shared memory", "loaded with assign=True"]:
    pair = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    nn.init.constant_(pair[0].weight, 2.0)
    if way == "equal values":
        pair[1].weight = nn.Parameter(pair[0].weight.detach().clone())
    elif way == "shared memory":
        pair[1].weight.data = pair[0].weight.data
    else:
        pair[1].weight = pair[0].weight
    if way == "loaded with assign=True":
        pair.load_state_dict(pair.state_dict(), assign=True)

    pair(torch.ones(1)).backward()
    torch.optim.Adam(pair.parameters(), lr=0.1).step()
    gradients = [p.grad.item() for p in pair.parameters()]
    print(f"{way:24} gradients = {gradients!s:11} weight = {pair[0].weight.item():.1f}")

# %% [markdown]
# Only the first is a tie: one parameter that collects the gradient of both uses. Equal values are two parameters, which
# drift apart when their gradients differ. Shared memory is two parameters too, so the same number is updated twice.
# `assign=True` makes a new `Parameter` for each key instead of copying values, and that undoes a tie.
#
# Language models often tie their first and last layers. The first is an `nn.Embedding(vocabulary, width)`: a table with
# one row for each *token* (a word, given as an integer).

# %%
table = nn.Embedding(5, 3)
print("weight:", list(table.weight.shape))
print("token 4 gives row 4:", torch.equal(table(torch.tensor(4)), table.weight[4]))

# %% [markdown] exercise="TiedStack" points=3 minutes=15 difficulty="medium" core=false
# Write a module with these four attributes, and no other parameters or buffers. All its parameters train.
#
# | Attribute | What it is |
# |---|---|
# | `embed` | `nn.Embedding(vocabulary, width)` |
# | `scale` | a buffer of `width` ones, which is saved in `state_dict()` |
# | `layers` | `depth` separate `nn.Linear(width, width)` layers, registered as `layers.0`, `layers.1` and so on |
# | `head` | `nn.Linear(width, vocabulary, bias=False)`, whose weight is tied to `embed.weight` |
#
# `forward(tokens)` starts with `h = embed(tokens) * scale`. Then it computes `h = torch.tanh(layer(h))` for each layer
# in order, and returns `head(h)`. `depth` may be 0, and `tokens` may have any shape. The module must still work after
# `.to(device)`.
#
# Example: `TiedStack(10, 4, 2)` has 5 parameters and 7 keys in its `state_dict()`. Tokens of shape `(3, 6)` give an
# output of shape `(3, 6, 10)`.


# %% answer="TiedStack"
class TiedStack(nn.Module):
    def __init__(self, vocabulary, width, depth):
        ### BEGIN SOLUTION
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.register_buffer("scale", torch.ones(width))
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight
        ### END SOLUTION

    def forward(self, tokens):
        ### BEGIN SOLUTION
        h = self.embed(tokens) * self.scale
        for layer in self.layers:
            h = torch.tanh(layer(h))
        return self.head(h)
        ### END SOLUTION


# %% [markdown]
# ## Freezing has two switches
#
# To *fine-tune* is to go on training a model that is already trained. Often the early layers, the *backbone*, should
# stay as they are.
#
# **Predict:** none of these four lines gives an error. Which of them freeze the layer?

# %%
layers = [nn.Linear(1, 1) for _ in range(4)]
layers[0].requires_grad = False
layers[1].weight.require_grad = False
layers[2].eval()
layers[3].requires_grad_(False)
print("weight frozen:", [not layer.weight.requires_grad for layer in layers])
print("bias frozen:  ", [not layer.bias.requires_grad for layer in layers])

# %% [markdown]
# The first two only make a new attribute: a module has no such flag, and the second is misspelt. `eval()` has nothing
# to do with gradients. The *method* `requires_grad_` sets the flag on every parameter inside the module.
#
# That stops the weights. But BatchNorm's statistics are buffers, and no optimizer is needed to change them.
#
# **Predict:** the running mean starts at 0, and one batch moves it a tenth of the way to 10. When does it stay at 0?

# %%
for way in ["requires_grad_(False)", "no_grad()", "eval()", "eval(), then model.train()"]:
    norm = nn.BatchNorm1d(1)
    model = nn.Sequential(norm)
    if way == "requires_grad_(False)":
        norm.requires_grad_(False)
    if way.startswith("eval()"):
        norm.eval()
    if way.endswith("train()"):
        model.train()
    with torch.set_grad_enabled(way != "no_grad()"):
        model(torch.tensor([[9.0], [11.0]]))
    print(f"{way:27} running mean = {norm.running_mean.item():.0f}")

# %% [markdown]
# Of these, only evaluation mode stops the statistics. And `model.train()`, which most loops call in every epoch,
# reaches every module and switches them on again.

# %% [markdown] exercise="freeze_backbone" points=3 minutes=10 difficulty="medium" core=true
# A training loop calls this function at the start of each epoch, **in place of** `model.train()`. The model may be in
# either mode, and it has no gradients. `names` is a list of dotted module names. Those modules, with all that is inside
# them, are the backbone. `names` may be empty. The backbone is not the model itself, and it shares no module or
# parameter with the rest.
#
# - No parameter of the backbone requires a gradient.
# - Training changes no parameter and no buffer of the backbone. Its layers with buffers are `BatchNorm1d`,
#   `BatchNorm2d` and `BatchNorm3d`. Its other layers may end in either mode.
# - Every other module, also the model itself, is in training mode. The other parameters keep their `requires_grad`.
# - The call itself changes no values. Return nothing.
#
# Example: after `freeze_backbone(model, ["block1", "block2"])`, training a `ToyNet` changes only `block3` and `head`.


# %% answer="freeze_backbone"
def freeze_backbone(model, names) -> None:
    ### BEGIN SOLUTION
    model.train()
    for name in names:
        module = model.get_submodule(name)
        module.requires_grad_(False)
        module.eval()
    ### END SOLUTION


# %% [markdown]
# ## Replacing a layer
#
# A child is an attribute of its parent, so Python's `getattr`, `setattr` and `delattr` work on it. They take one name.
#
# **Predict:** we try to replace a layer that multiplies by 2 with one that multiplies by 7. What does `state_dict()`
# show? What does the model compute?


# %%
def multiply_by(factor):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, factor)
    return layer


model = nn.ModuleDict({"body": nn.Sequential(multiply_by(2.0))})
setattr(model, "body.0", multiply_by(7.0))
print("state_dict:", {name: tensor.item() for name, tensor in model.state_dict().items()})
print("output:    ", model.body(torch.ones(1)).item())
print("children:  ", [name for name, _ in model.named_children()])

# %% [markdown]
# `setattr` does not follow dots. It made a second child with the odd name `body.0`, which never runs, and which hides
# the real layer in `state_dict()`. Inside a loop over `named_modules()`, adding that child raises an error.
#
# Set the attribute on the layer's **parent**, or let the method `set_submodule` find the parent for you:

# %%
for way in ["setattr on the parent", "set_submodule", "dotted setattr"]:
    model = nn.ModuleDict({"body": nn.Sequential(multiply_by(2.0))})
    try:
        for name, module in model.named_modules():
            if not isinstance(module, nn.Linear):
                continue
            if way == "setattr on the parent":
                setattr(model.body, "0", multiply_by(7.0))
            elif way == "set_submodule":
                model.set_submodule(name, multiply_by(7.0))
            else:
                setattr(model, name, multiply_by(7.0))
        print(f"{way:22} output = {model.body(torch.ones(1)).item():.0f}")
    except RuntimeError as error:
        print(f"{way:22} RuntimeError:", error)

# %% [markdown]
# **Predict:** is it safer to delete the old layer first?

# %%
block = ToyNet().block1
old = getattr(block, "0")
delattr(block, "0")
setattr(block, "0", old)
print([type(layer).__name__ for layer in block])

# %% [markdown]
# No: the convolution now runs last. A `Sequential` keeps its children in the order in which they were added.
#
# Then there is the optimizer. It keeps its tensors in `param_groups`, a list of dicts, and it never looks at the model.
#
# **Predict:** each step should subtract 1. Where is the new weight, 5, after each of the two steps?

# %%
model = nn.Sequential(multiply_by(2.0))
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
model[0] = multiply_by(5.0)
for label in ["as it was", "after add_param_group"]:
    if label == "after add_param_group":
        optimizer.add_param_group({"params": [model[0].weight]})
    model.zero_grad()
    model(torch.ones(1)).backward()
    optimizer.step()
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    print(f"{label:22} tensors in each group: {sizes!s:7} weight = {model[0].weight.item():.0f}")

# %% [markdown]
# A new group gets the settings that the optimizer was built with. Building a new optimizer also works, but it forgets
# the momentum of all the other layers:

# %%
optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
optimizer.step()
model.append(multiply_by(3.0))
optimizer.add_param_group({"params": [model[1].weight]})
print("the new group:", {key: optimizer.param_groups[1][key] for key in ["lr", "momentum"]})
print("tensors with momentum in this optimizer:", len(optimizer.state))
print("tensors with momentum in a new one:     ", len(torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9).state))

# %% [markdown] exercise="replace_layer" points=3 minutes=15 difficulty="hard" core=false
# In the middle of training, put the module `layer` in the place of the one at the dotted `name`. Return the old module.
#
# - `name` may have any number of dots, or none.
# - `layer` itself runs where the old one ran. The other modules and their modes, all the values and every
#   `requires_grad` stay as they are. `layer` may end in either mode.
# - `optimizer` trains the new parameters, with the settings that it was built with. Its groups may have other settings.
#   It holds no parameter twice, and gets none from outside `layer`. You may add a frozen one or not.
# - The other parameters keep their optimizer state and their settings. Those that only the old layer had may stay in
#   the optimizer.
# - Either layer may have no parameters. The new layer may contain the old one. Either may share a weight with another
#   layer, and the old one may also be in use under another name, where it stays.
#
# Example: `replace_layer(model, "block1.2", nn.PReLU(), optimizer)` returns the old `ReLU`. The next step trains the
# `PReLU`, which is a ReLU with one parameter.


# %% answer="replace_layer"
def replace_layer(model, name, layer, optimizer) -> nn.Module:
    ### BEGIN SOLUTION
    path, _, last = name.rpartition(".")
    parent = model.get_submodule(path)
    old = getattr(parent, last)
    setattr(parent, last, layer)

    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    new = [parameter for parameter in layer.parameters() if parameter not in held]
    if new:
        optimizer.add_param_group({"params": new})
    return old
    ### END SOLUTION


# %% [markdown]
# ## Pruning
#
# To *prune* a weight is to set it to zero and keep it there. *Magnitude pruning* chooses the weights with the
# smallest absolute values. The share of zeros is the *sparsity*. A **mask** is a tensor that says which weights stay.
# After pruning, we fine-tune so that the remaining weights can repair the damage.
#
# **Predict:** the loss is `w` itself, so its gradient is always 1. We take one step with momentum, prune `w`, and take
# another. In which runs is `w` still 0?

# %%
for way in ["prune once", "mask the gradient", "mask the weight"]:
    w = nn.Parameter(torch.tensor(5.0))
    optimizer = torch.optim.SGD([w], lr=1.0, momentum=0.9)
    w.backward()
    optimizer.step()
    nn.init.zeros_(w)

    optimizer.zero_grad()
    w.backward()
    if way == "mask the gradient":
        w.grad.zero_()
    optimizer.step()
    if way == "mask the weight":
        nn.init.zeros_(w)
    print(f"{way:18} w = {w.item():.1f}")

# %% [markdown]
# A zero weight still gets a gradient. And a zero gradient does not stop momentum, as you saw in lesson 1.
#
# PyTorch has its own tool, `torch.nn.utils.prune`. It works in another way: it renames the parameter, and computes
# `weight = weight_orig * weight_mask` before every forward pass.
#
# **Predict:** we prune half of `[1, 2, 3, 4]` with it. How many zeros are in `parameters()`?

# %%
model = nn.Sequential(nn.Linear(4, 1, bias=False))
model.load_state_dict({"0.weight": torch.tensor([[1.0, 2.0, 3.0, 4.0]])})
prune.l1_unstructured(model[0], "weight", amount=2)
print("layer.weight:", model[0].weight.tolist())
print("parameters():", [p.tolist() for p in model.parameters()])
print("keys:        ", list(model.state_dict()))

with torch.no_grad():
    model[0].weight_orig.mul_(10)
model(torch.ones(4))
print("layer.weight, after weight_orig *= 10 and a forward pass:", model[0].weight.tolist())

for label, call in [
    ("copy.deepcopy(model)", lambda: copy.deepcopy(model)),
    ('prune.remove(model, "0.weight")', lambda: prune.remove(model, "0.weight")),
]:
    try:
        call()
    except (RuntimeError, ValueError) as error:
        print(f"{label} raises {type(error).__name__}")

prune.remove(model[0], "weight")
print("after prune.remove on the layer:", {name: p.tolist() for name, p in model.named_parameters()})

# %% [markdown]
# `parameters()` had no zeros. A module that is pruned in this way has other keys, and copying it can fail.
# `prune.remove`, called on each layer, makes the zeros real and drops the mask. The tensor is no smaller than before.
#
# To make your own masks you need to rank values. `argsort` gives their *positions*, from the smallest to the largest:

# %%
values = torch.tensor([30, 10, 40, 20])
print("positions:", values.argsort().tolist())
print("values:   ", values[values.argsort()].tolist())

# %% [markdown] exercise="magnitude_prune" points=4 minutes=25 difficulty="hard" core=false
# Prune `model` in place, and then fine-tune it. Return nothing.
#
# - The candidates are the values in the `weight` of every `nn.Conv2d` and `nn.Linear`. Biases and other layers are not
#   pruned. Subclasses, frozen weights and zeros count too. No two layers have a tied weight.
# - Rank all the candidates **together**, and prune exactly the `count` smallest in absolute value. Among equal ones,
#   choose any. `count` is between 0 and the number of candidates, both included.
# - Then make one update for each `(x, y)` in the list `batches`, which may be empty. The loss is
#   `loss_fn(model(x), y)`. The model starts with no gradients, and stays in training mode. Each batch gives every
#   candidate a gradient. `optimizer` is an `SGD`. It may have momentum from earlier, and the weights that stay keep
#   theirs.
# - The pruned weights are zero in every forward pass, and at the end. All the others train, also those that were zero.
# - The model may be on any device. It ends as an ordinary model, with the same keys and `Parameter` objects, and
#   nothing extra attached to it or to the optimizer. The last gradients may stay.
#
# Try it with your own masks. `torch.nn.utils.prune` is allowed too.
#
# Example: two layers with the weights `[1, -5]` and `[-2, 0.5]`, `count=3` and no batches end as `[0, -5]` and
# `[0, 0]`.


# %% answer="magnitude_prune"
def magnitude_prune(model, count, optimizer, loss_fn, batches) -> None:
    ### BEGIN SOLUTION
    weights = [module.weight for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    sizes = torch.cat([weight.detach().abs().flatten() for weight in weights])
    pruned = sizes.argsort().argsort() < count  # sorting twice gives each value its rank
    masks = pruned.split([weight.numel() for weight in weights])

    def apply_masks():
        with torch.no_grad():
            for weight, mask in zip(weights, masks, strict=True):
                weight.masked_fill_(mask.view_as(weight), 0.0)

    apply_masks()
    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        optimizer.step()
        apply_masks()
    ### END SOLUTION


# %% [markdown]
# ### Making the model smaller
#
# Zeros take as much memory as other numbers. To shrink a model, remove whole **filters**. A convolution's weight has
# the shape `(outputs, inputs, height, width)`. Filter `i` is `weight[i]`, and it makes output channel `i`.
#
# **Predict:** we set filter 0 of a convolution to zero. Is channel 0 zero at the end of the block? Which tensors of the
# next block read that channel?

# %%
model = ToyNet().eval()
conv, norm, _ = model.block1
nn.init.zeros_(conv.weight[0])
nn.init.constant_(norm.bias, 0.5)  # as it might be after training
x = digits.test_x[:1]
print("channel 0 after the convolution:", conv(x)[0, 0].abs().max().item())
print("channel 0 after the block:      ", model.block1(x)[0, 0].abs().max().item())
print("bytes in the weight, and in a new one:", conv.weight.nbytes, ToyNet().block1[0].weight.nbytes)
print("tensors that have an axis for these 16 channels:")
for name, tensor in model.state_dict().items():
    if 16 in tensor.shape:
        print(f"  {name:22} {list(tensor.shape)}")

# %% [markdown]
# BatchNorm shifts the empty channel away from zero. So removing a filter is the same as setting its channel to zero
# *after* the block, and it changes three layers.

# %% [markdown] exercise="prune_filters" points=4 minutes=25 difficulty="hard" core=false
# Data flows through `conv`, `norm` (a `BatchNorm2d`), a ReLU and `next_conv`. Remove the `count` filters of `conv` that
# have the smallest sum of absolute weights. No two sums are equal. `count` may be 0, and at least one filter stays.
# Return three new, smaller layers, in a tuple or a list.
#
# - In evaluation mode, the new layers give the output of the old ones with the removed channels set to zero after the
#   ReLU. The weights that stay keep their values. You may choose the order of the filters, and keep or reset
#   `num_batches_tracked`.
# - Each convolution may have a bias or not. The three layers are in float32 and in the same mode, and none is frozen.
# - `out_channels`, `num_features` and `in_channels` give the new sizes. The other settings stay: kernel size, stride,
#   padding, dilation, `eps` and `momentum`. So do the mode and the device. All other options, such as `groups`,
#   `padding_mode` and `affine`, have their default values.
# - The new parameters can train. The old layers do not change, and they share no memory with the new ones.
#
# Example: `prune_filters(model.block1[0], model.block1[1], model.block2[0], 4)` gives layers whose weights have the
# shapes `(12, 1, 3, 3)`, `(12,)` and `(32, 12, 3, 3)`.


# %% answer="prune_filters"
def prune_filters(conv, norm, next_conv, count) -> tuple:
    ### BEGIN SOLUTION
    sizes = conv.weight.detach().abs().sum(dim=(1, 2, 3))
    keep = sizes.argsort()[count:].sort().values
    conv, norm, next_conv = copy.deepcopy((conv, norm, next_conv))

    for layer in (conv, norm):
        for name, parameter in list(layer.named_parameters()):
            setattr(layer, name, nn.Parameter(parameter.detach()[keep]))
    norm.running_mean, norm.running_var = norm.running_mean[keep], norm.running_var[keep]
    next_conv.weight = nn.Parameter(next_conv.weight.detach()[:, keep])
    conv.out_channels = norm.num_features = next_conv.in_channels = len(keep)
    return conv, norm, next_conv
    ### END SOLUTION


# %% [markdown]
# ## Your functions on real data
#
# We train a new `ToyNet` on the digits and ask which of its layers can spare weights. Your `find_layers` finds the
# convolutions, your `set_weight` prunes one at a time, and your `snapshot` undoes the damage. The legend comes from
# your `parameter_table`. The training runs on your GPU, if you have one.
#
# **Predict:** which suffers first, the small first convolution or the large last one?

# %%
run_device = training_device()
run_digits = load_digits(run_device)
run_batches = [(x.to(run_device), y.to(run_device)) for x, y in digit_batches]
torch.manual_seed(0)
trained = ToyNet().to(run_device)
trained_optimizer = torch.optim.SGD(trained.parameters(), lr=0.1, momentum=0.9)
for _ in range(5):
    run_epoch(trained, trained_optimizer, run_batches)

if solved("02_parameters", "parameter_table", "find_layers", "set_weight", "snapshot"):
    saved = snapshot(trained, trained_optimizer)
    percents = [0, 20, 40, 50, 60, 70, 80, 90, 95]
    plt.figure(figsize=(7, 3.5))
    for (name, layer), style in zip(find_layers(trained, nn.Conv2d).items(), ["o-", "s--", "^:"], strict=True):
        accuracies = []
        for percent in percents:
            weight = layer.weight.detach()
            set_weight(trained, f"{name}.weight", weight * (weight.abs() >= weight.abs().quantile(percent / 100)))
            accuracies.append(accuracy_of(trained, run_digits))
            trained.load_state_dict(saved["model"])
        _, size, share = parameter_table(trained)[f"{name}.weight"]
        plt.plot(percents, accuracies, style, label=f"{name}: {size:,} weights, {share:.0%} of the model")
    plt.xlabel("sparsity of that one layer (%)")
    plt.ylabel("held-out accuracy (%)")
    plt.ylim(0, 105)
    plt.legend(loc="lower left")
    plt.show()

# %% [markdown]
# The first convolution has the fewest weights, and it can spare the fewest. That is a reason to rank all the layers
# together, and not to take the same share from each.
#
# The next cell needs the stretch exercise `magnitude_prune`. It prunes the whole model, with and without two epochs of
# fine-tuning, and compares your result with PyTorch's own global pruning.
#
# **Predict:** how much accuracy is left when 9 weights in 10 are gone?


# %%
def prunable_layers(model):
    return [model.block1[0], model.block2[0], model.block3[0], model.head]


def pruned_copy(percent, way):
    model = copy.deepcopy(trained).train()
    count = sum(layer.weight.numel() for layer in prunable_layers(model)) * percent // 100
    if way == "torch.nn.utils.prune":
        targets = [(layer, "weight") for layer in prunable_layers(model)]
        prune.global_unstructured(targets, prune.L1Unstructured, amount=count)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        magnitude_prune(model, count, optimizer, F.cross_entropy, run_batches * 2 if "tuned" in way else [])
    return model


if solved("02_parameters", "magnitude_prune"):
    percents = [0, 50, 70, 80, 90, 95, 98]
    plt.figure(figsize=(7, 3.5))
    for way, style in [("yours, fine-tuned", "s-"), ("yours", "o-"), ("torch.nn.utils.prune", "kx:")]:
        accuracies = [accuracy_of(pruned_copy(percent, way), run_digits) for percent in percents]
        plt.plot(percents, accuracies, style, label=way)
    plt.xlabel("sparsity of the whole model (%)")
    plt.ylabel("held-out accuracy (%)")
    plt.ylim(0, 105)
    plt.legend(loc="lower left")
    plt.show()
    plot_sparsity_maps(pruned_copy(90, "yours"))

# %% [markdown]
# Without fine-tuning, your curve lies on PyTorch's. With it, most of the accuracy comes back even at 90% sparsity. The
# maps show the zeros at 90%: the global ranking took most from the two large convolutions, and little from the first.
#
# ### Written question
#
# A colleague sets `requires_grad = False` on every parameter of `ToyNet`'s three blocks, and trains a new head on other
# images. Then they put the old head back. The model is now worse at the digits, although no weight in the blocks has
# changed. Explain why, and say how to prevent it. Two or three sentences are enough. (2 points, marked by a person.
# Double-click the cell below to write in it.)

# %% [markdown] question="frozen_but_changed"
# BatchNorm's running mean and variance are buffers, which every forward pass in training mode updates, whatever
# `requires_grad` says. They now describe the other images, so the old head gets features that are normalised
# differently. To prevent it, put the blocks in evaluation mode, and do so again after every `model.train()`.

# %% [markdown]
# ## Your score

# %% scoreboard=true

# %% [markdown]
# ## Recap
#
# - A model is a tree of modules that own parameters and buffers. What is not registered is not trained, saved or moved.
# - `parameters()` is an iterator, and gives a tied weight once. `state_dict()` adds the buffers and gives every name.
# - `state_dict()` is a new dict of the model's own memory. To keep it, make a deep copy.
# - To change a weight, write in place under `torch.no_grad()`. A new `Parameter` or layer is unknown to the optimizer.
# - With `strict=False`, read what `load_state_dict` returns.
# - Freezing needs `requires_grad_(False)` for the weights and `eval()` for the BatchNorm statistics.
# - A pruned weight stays at zero only if you keep it there. Only removing filters or layers makes the tensors smaller.
#
# In the PyTorch documentation:
# [nn.Module](https://docs.pytorch.org/docs/stable/generated/torch.nn.Module.html),
# [Modules](https://docs.pytorch.org/docs/stable/notes/modules.html),
# [Saving and loading models](https://docs.pytorch.org/tutorials/beginner/saving_loading_models.html),
# [add_param_group](https://docs.pytorch.org/docs/stable/generated/torch.optim.Optimizer.add_param_group.html) and the
# [pruning tutorial](https://docs.pytorch.org/tutorials/intermediate/pruning_tutorial.html).

# %% [markdown] tags=["navigation"]
# **Next:** [3. Recovering from NaN](../03_nan_recovery/03_nan_recovery.ipynb) ·
# [Contents and your progress](../contents.ipynb)
