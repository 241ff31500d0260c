# %% [markdown]
# # 3. Recovering from NaN
#
# Where NaN and infinity come from, how to keep them out of a gradient, and how to skip a bad batch, roll a run back
# and resume it from a file, so that training goes on as if nothing had happened.
#
# Run the cells in order with **Shift+Enter**. Where you see **Predict**, decide on your answer before you run the
# next cell. Do the core exercises first; the stretch exercises go deeper.
#
# The checks use awkward inputs, as real programs do: any size that an exercise allows, tensors that are not contiguous
# (transposed ones, for example), and models and optimizers of any build.

# %% setup=true
import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

# %%
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import matplotlib.pyplot as plt

from autograder.display.figures.nan_recovery import plot_rollbacks, plot_runs
from autograder.lessons.data import load_digits
from autograder.notebook import solved, training_device

# %% [markdown]
# ## A rescue that stops the training
#
# **NaN** means "not a number". It is the result of a calculation such as 0/0, and arithmetic with a NaN gives NaN
# again. One NaN in one batch can therefore destroy a whole run.
#
# We fit a line to points on $y = 3x$, and put one NaN in batch 15. The third run tries the obvious rescue. It keeps a
# deep copy of the model and of the optimizer, and goes back to these copies when the loss is NaN.


# %%
def fit_line(bad_batch, rescue):
    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    points = torch.linspace(-1, 1, 20)[:, None]
    losses = []
    for batch in range(80):
        saved_model, saved_optimizer = copy.deepcopy(model), copy.deepcopy(optimizer)
        x = points.clone()
        if batch == bad_batch:
            x[0] = math.nan
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), 3 * points)
        loss.backward()
        optimizer.step()
        if rescue and loss.isnan():
            model, optimizer = saved_model, saved_optimizer
        losses.append(loss.item())
    return losses


unprotected = fit_line(bad_batch=15, rescue=False)
plt.figure(figsize=(7, 3))
plt.plot(fit_line(bad_batch=None, rescue=False), label="no bad batch")
plt.plot(unprotected, "x", label="no rescue (NaN from batch 15 on)")
plt.plot(fit_line(bad_batch=15, rescue=True), "--", label="back to the deep copies")
plt.xlabel("batch")
plt.ylabel("loss")
plt.legend()
plt.show()

# %% [markdown]
# With no rescue the curve ends, because every later loss is NaN. With the rescue the loss is finite, there is no error,
# and the model never learns again.
#
# **Predict:** an optimizer holds the tensors that it updates. Does the copied optimizer hold the copied model's weight?

# %%
model = nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for label, (new_model, new_optimizer) in [
    ("two calls of deepcopy:", (copy.deepcopy(model), copy.deepcopy(optimizer))),
    ("one call on the pair: ", copy.deepcopy((model, optimizer))),
]:
    print(label, new_optimizer.param_groups[0]["params"][0] is new_model.weight)

# %% [markdown]
# Each call of `deepcopy` makes its own copy of the weight. So the copied optimizer holds tensors that no model uses.
# One call on the pair keeps the link. But all other code that holds the old model or the old optimizer still holds the
# old one.
#
# ## A popular recipe, and five ways to break it
#
# A common repair goes like this. Deep-copy both objects before each good step. On a NaN loss, switch to the saved
# model, build a new Adam on its parameters, and load the saved optimizer's state into it.
#
# Our test model has a BatchNorm layer. The loop also has a **scheduler**: an object that holds the optimizer and
# changes its learning rate at each `scheduler.step()`. This one multiplies the rate by 0.98.


# %%
def popular_recipe(bad_x=None, bad_y=None):
    """`bad_x` and `bad_y` give, for some of the 60 batches, a value to write into the input or the target."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.98)
    points = torch.linspace(-1, 1, 20)[:, None]
    saved_model = saved_optimizer = None

    for batch in range(60):
        x, y = points.clone(), 3 * points
        x[0], y[0] = (bad_x or {}).get(batch, x[0]), (bad_y or {}).get(batch, y[0])
        loss = F.mse_loss(model(x), y)
        if loss.isnan():
            model = saved_model
            optimizer = torch.optim.Adam(model.parameters())
            optimizer.load_state_dict(saved_optimizer.state_dict())
            continue
        saved_model, saved_optimizer = copy.deepcopy(model), copy.deepcopy(optimizer)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()

    error = F.mse_loss(model.eval()(points), 3 * points)
    outcome = "predicts NaN" if error.isnan() else "learned the line" if error < 0.1 else "stopped learning"
    return f"{outcome}, final rate {optimizer.param_groups[0]['lr']:.3f}"


print("no bad batch: ", popular_recipe())
print("one NaN input:", popular_recipe(bad_x={3: math.nan}))

# %% [markdown]
# It survives one bad batch. But look at the final rates: the scheduler still holds the *old* optimizer, so the new
# one's rate no longer falls. That is the first break.
#
# **Predict:** what happens in each of these four runs?

# %%
for label, faults in [
    ("NaN in the first batch", {"bad_x": {0: math.nan}}),
    ("NaN twice in a row", {"bad_x": {3: math.nan, 4: math.nan}}),
    ("a target of 1e30", {"bad_y": {3: 1e30}}),
    ("an infinite last target", {"bad_y": {59: math.inf}}),
]:
    try:
        print(f"{label:24}", popular_recipe(**faults).partition(",")[0])
    except AttributeError:
        print(f"{label:24} AttributeError")

# %% [markdown]
# - **First batch.** There is no saved model yet.
# - **Twice in a row.** After the first rescue, `model` *is* `saved_model`. The second bad batch writes NaN into its
#   BatchNorm statistics.
# - **A target of 1e30.** The loss is infinite, not NaN, so the step goes ahead. Adam's average of squared gradients
#   becomes infinite too, and Adam divides every later update by its root.
# - **Last batch.** Again the loss is infinite, and this step puts NaN in the weights. The recipe would notice at the
#   next batch, but there is none.
#
# The rest of this lesson builds a recovery that survives all five. First we must learn to see the damage.
#
# ## Not finite: NaN and two infinities
#
# The largest float32 number is about 3.4e38. A larger result **overflows**: it becomes `inf` or `-inf`.
#
# **Predict:** which test catches all three bad values?

# %%
values = torch.stack([torch.tensor(0.0) / 0, torch.tensor(100.0).exp(), torch.tensor(0.0).log(), torch.tensor(1.0)])
print(f"largest:  {torch.finfo(torch.float32).max:.1e}")
print("values:  ", values.tolist())
print("== nan:  ", (values == math.nan).tolist())
print("isnan:   ", values.isnan().tolist())
print("isinf:   ", values.isinf().tolist())
print("isfinite:", values.isfinite().tolist())

# %% [markdown]
# NaN equals nothing, not even NaN. Always ask whether a value is **finite**.
#
# A bad value can start in the forward pass, and then it usually shows in the loss. It can also start in the backward
# pass.
#
# **Predict:** both losses below are computed at `w = 0`. Which is finite? Which has a finite gradient?

# %%
for label, function in [("w / w", lambda w: w / w), ("sqrt(w * w)", lambda w: (w * w).sqrt())]:
    w = torch.tensor(0.0, requires_grad=True)
    loss = function(w)
    loss.backward()
    print(f"{label:12} loss = {loss.item()}, gradient = {w.grad.item()}")

# %% [markdown]
# The second loss is a healthy 0. But the slope of the square root at 0 is infinite, the slope of `w * w` is 0, and the
# chain rule multiplies them. **0 times infinity is NaN.** A test of the loss alone cannot see this.

# %% [markdown] exercise="find_nonfinite" points=2 minutes=8 difficulty="easy" core=true
# Return a list with the name of each tensor in `model` that holds at least one NaN or infinity. Any order is fine.
#
# - Look at every parameter and every buffer. Use the names that `named_parameters()` and `named_buffers()` give.
# - Look at every gradient too. Its name is the parameter's name plus `".grad"`. A parameter may have no gradient.
# - A finite value is good, however large it is. Change nothing in the model.
# - A tensor may have any real dtype, and it may be empty. No tensor is sparse.
# - Give each name once. If a tied tensor has further names, you may list those too, or leave them out.
#
# Example: `["0.weight.grad", "1.running_var"]`. A healthy model gives `[]`.


# %% answer="find_nonfinite"
def find_nonfinite(model) -> list[str]:
    ### BEGIN SOLUTION
    tensors = dict(model.named_buffers())
    for name, parameter in model.named_parameters():
        tensors[name] = parameter
        if parameter.grad is not None:
            tensors[f"{name}.grad"] = parameter.grad
    return [name for name, tensor in tensors.items() if not tensor.isfinite().all()]
    ### END SOLUTION


# %% [markdown]
# ### Which operation was it?
#
# In **anomaly mode**, `backward()` raises an error as soon as one of its steps returns NaN. It also gives a warning
# with a traceback of that step's forward call. We print only the warning's first line.
#
# **Predict:** all three calculations go wrong. How many does anomaly mode report?

# %%
for label, function in [
    ("sqrt(w * w)", lambda w: (w * w).sqrt()),
    ("sqrt(w)", lambda w: w.sqrt()),
    ("log(w - 1)", lambda w: (w - 1).log()),
]:
    w = torch.tensor(0.0, requires_grad=True)
    with warnings.catch_warnings(record=True, action="always") as caught, torch.autograd.detect_anomaly():
        loss = function(w)
        try:
            loss.backward()
            print(f"{label:12} no error: loss = {loss.item()}, gradient = {w.grad.item()}")
        except RuntimeError as error:
            print(f"{label:12} RuntimeError:", str(error).partition(" in its")[0])
            print(f"{'':12} Warning:", str(caught[-1].message).partition(":")[0])

# %% [markdown]
# Only one. Anomaly mode misses an infinite gradient, and it misses a NaN in the forward pass. It also names the step
# where the NaN appeared, here the multiplication, although the infinity came from the root. Use it to hunt for a NaN
# in the backward pass. Do not use it as a guard.
#
# ## Prevention: make the input safe
#
# If your own formula makes the NaN, repair the formula. Suppose that we want the logarithm only where a mask is true.
# `torch.where(mask, a, b)` takes `a` where `mask` is true and `b` elsewhere.
#
# **Predict:** each line tries to hide `log(0)`. Which values are right? Which gradients are `[0, 0.5]`?

# %%
mask = torch.tensor([False, True])
for label, function in [
    ("log(x) * mask", lambda x: x.log() * mask),
    ("where(mask, log(x), 0)", lambda x: torch.where(mask, x.log(), 0.0)),
    ("log(x)[mask]", lambda x: x.log()[mask]),
    ("nan_to_num(log(x))", lambda x: x.log().nan_to_num(neginf=0.0)),
]:
    x = torch.tensor([0.0, 2.0], requires_grad=True)
    total = function(x).sum()
    total.backward()
    print(f"{label:23} sum = {total.item():.3f}, gradient = {x.grad.tolist()}")

# %% [markdown]
# Three values are right, and no gradient is. The backward pass sends 0 to the masked place, as it should. Then it
# reaches the logarithm, whose slope at 0 is infinite, and 0 times infinity is NaN again.
#
# A mask *after* the unsafe operation comes too late. The operation must never see the bad value.

# %% [markdown] exercise="masked_log" points=2 minutes=8 difficulty="medium" core=true
# `x` is a tensor of any shape and any float dtype, and `mask` is a bool tensor of the same shape. A place is *allowed*
# where `mask` is true, and *masked* where it is false.
#
# - In allowed places, return `log(x)`. There `x` is positive, but it may be as small as 1e-30.
# - In masked places, return 0. There `x` may hold anything, even NaN or infinity.
# - The gradient is `1 / x` in allowed places and 0 in masked places, also if every place is masked.
# - The result has the shape, dtype and device of `x`. Do not compute in a less exact dtype.
# - Leave `x` and `mask` unchanged.
#
# Example: `x = [0., 2., 5.]` and `mask = [False, True, False]` give `[0., 0.693, 0.]`. The gradient of the sum is
# `[0., 0.5, 0.]`.


# %% answer="masked_log"
def masked_log(x, mask) -> torch.Tensor:
    ### BEGIN SOLUTION
    # log(1) is 0, so the masked places need no second `where`.
    return torch.where(mask, x, 1.0).log()
    ### END SOLUTION


# %% [markdown]
# ### Square roots
#
# A square root is hidden in every length, distance and standard deviation. The usual protection is an **epsilon**: a
# tiny number that keeps a value away from 0.
#
# **Predict:** the standard deviation of `[2, 2]` is 0. Where must the epsilon go to give a finite gradient?

# %%
for label, function in [
    ("sqrt(var)", lambda x: x.var().sqrt()),
    ("sqrt(var) + 1e-6", lambda x: x.var().sqrt() + 1e-6),
    ("sqrt(var + 1e-6)", lambda x: (x.var() + 1e-6).sqrt()),
    ("the built-in std", lambda x: x.std()),
]:
    x = torch.tensor([2.0, 2.0], requires_grad=True)
    spread = function(x)
    spread.backward()
    print(f"{label:17} value = {spread.item():.6f}, gradient = {x.grad.abs().tolist()}")

# %% [markdown]
# Only an epsilon *under* the root helps, and it has a price: 1e-6 changed the value by 0.001. The built-in treats 0 as
# a special case, so it needs no epsilon.

# %% [markdown] exercise="safe_distance" points=2 minutes=8 difficulty="medium" core=false
# `a` and `b` have the shape `(N, D)`, and each row is a point. Return the `N` Euclidean distances between `a[i]` and
# `b[i]`. The points are float32 or float64, and at most 1000 apart. `N` is at least 1, and `D` is between 1 and 1000.
#
# - A distance may be off by 0.002 at most. That holds for close points too, even if they are far from the origin.
# - Gradients flow to `a` and to `b`. For points that are 1 or more apart, they are those of the exact distance.
# - For equal points the gradients are 0. For points that are almost equal they are finite.
# - The result has the dtype and device of the points. Leave `a` and `b` unchanged.
#
# Example: `a = [[3., 4.], [1., 1.]]` and `b = [[0., 0.], [1., 1.]]` give `[5., 0.]`. The gradient of the sum with
# respect to `a` is `[[0.6, 0.8], [0., 0.]]`.


# %% answer="safe_distance"
def safe_distance(a, b) -> torch.Tensor:
    ### BEGIN SOLUTION
    squared = (a - b).square().sum(dim=1)
    apart = squared > 0
    return torch.where(apart, torch.where(apart, squared, 1.0).sqrt(), 0.0)
    ### END SOLUTION


# %% [markdown]
# ### Softmax
#
# Softmax turns scores, called *logits*, into probabilities: `exp(logit)` divided by the sum of the row's `exp`s. A
# logit of `-inf` gets the probability 0, so that is how a place is masked.
#
# **Predict:** each line is one way to compute log-probabilities. For which rows does each one fail?

# %%
rows = torch.tensor([[1000.0, 1000.0], [0.0, 200.0], [-math.inf, -math.inf]])
print(" " * 21, *(f"{str(row):18}" for row in rows.tolist()))
for label, result in [
    ("x - log(sum(exp(x)))", rows - rows.exp().sum(-1, keepdim=True).log()),
    ("log(softmax(x))", rows.softmax(-1).log()),
    ("log_softmax(x)", rows.log_softmax(-1)),
]:
    print(f"{label:21}", *(f"{str([round(value, 2) for value in row]):18}" for row in result.tolist()))

# %% [markdown]
# By hand, `exp` overflows. `softmax` avoids that by subtracting the row's largest logit first, but it rounds a tiny
# probability to 0. `log_softmax` avoids both. None of them can help a row in which *every* place is masked, such as the
# moves of a player who has no legal move. You must decide what that row means.

# %% [markdown] exercise="masked_log_softmax" points=3 minutes=12 difficulty="medium" core=false
# `logits` is float32 or float64 and has two or more axes. `mask` is a bool tensor of the same shape. A *row* runs along
# the last axis.
#
# - In allowed places (`mask` is true), return the log-softmax over the allowed places of that row alone. Those logits
#   lie between −1000 and 1000.
# - In masked places, return 0, so that a loss can multiply them by targets of 0. Those logits may hold anything.
# - A row with no allowed place gives only zeros.
# - The gradient is right in allowed places and 0 in masked places. It is never NaN, also if every place is masked.
# - The result has the shape, dtype and device of `logits`. Do not compute in a less exact dtype.
# - Leave the inputs unchanged.
#
# Example: the row `[1000., 1000., 7.]` with the mask `[True, True, False]` gives `[-0.693, -0.693, 0.]`.


# %% answer="masked_log_softmax"
def masked_log_softmax(logits, mask) -> torch.Tensor:
    ### BEGIN SOLUTION
    empty = ~mask.any(dim=-1, keepdim=True)
    # An empty row gets harmless logits, so that no NaN appears even on the way.
    safe = logits.masked_fill(~mask, -math.inf).masked_fill(empty, 0.0)
    return safe.log_softmax(dim=-1).masked_fill(~mask, 0.0)
    ### END SOLUTION


# %% [markdown]
# ## Skipping a bad batch
#
# Safe formulas cannot help when the data is broken. Then we want to **skip** the batch: the run should end exactly as
# if it had never seen it. What must we test, and what must we undo?
#
# The next cell runs a forward and a backward pass on four bad batches. It never calls `step()`. The loss is the mean
# absolute error.
#
# **Predict:** is there one column that shows all four faults?


# %%
def verdict(tensors):
    return "finite" if all(tensor.isfinite().all() for tensor in tensors) else "BAD"


print(f"{'':26} {'loss':8} {'gradients':10} buffers")
for label, first_x, first_y, error_size in [
    ("an input is NaN", math.nan, 0.0, torch.abs),
    ("a target is infinite", 1.0, math.inf, torch.abs),
    ("sqrt(error**2), error is 0", 0.0, 0.0, lambda error: error.square().sqrt()),
    ("an input is 1e30", 1e30, 0.0, torch.abs),
]:
    model = nn.BatchNorm1d(1)
    x, y = torch.tensor([[first_x], [-1.0], [1.0], [0.0]]), torch.tensor([[first_y], [5.0], [5.0], [5.0]])
    loss = error_size(model(x) - y).mean()
    loss.backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    print(f"{label:26} {verdict([loss]):8} {verdict(gradients):10} {verdict(model.buffers())}")

# %% [markdown]
# No: each column has a fault that only it shows. And the buffers are damaged although we never stepped, because
# BatchNorm updates them in the forward pass.
#
# **Predict:** a BatchNorm layer sees one NaN, and then 100 good batches. Does it recover?

# %%
norm = nn.BatchNorm1d(1)
norm(torch.tensor([[math.nan], [1.0]]))
good = torch.tensor([[1.0], [3.0]])
for _ in range(100):
    norm(good)
print("training mode:  ", [round(value, 2) for value in norm.train()(good).flatten().tolist()])
print("evaluation mode:", norm.eval()(good).flatten().tolist())

# %% [markdown]
# Never, because each new running mean is computed from the old one. Training mode does not use the running statistics,
# so you find out only when you evaluate.
#
# One shortcut looks tempting: replace the bad gradients with zeros, and step as usual.
#
# **Predict:** Adam takes one good step, which moves `w` to −0.1. Then comes a bad batch. Is a zero gradient a skip?

# %%
for label in ["no step", "zero gradient"]:
    w = torch.tensor(0.0, requires_grad=True)
    optimizer = torch.optim.Adam([w], lr=0.1)
    w.grad = torch.tensor(1.0)
    optimizer.step()
    if label == "zero gradient":
        w.grad = torch.tensor(math.nan).nan_to_num()
        optimizer.step()
    print(f"{label:14} w = {w.item():.3f}, steps counted = {optimizer.state[w]['step'].item():.0f}")

# %% [markdown]
# As in lesson 1, zeros are still a gradient. To skip, do not call `step()`.

# %% [markdown] exercise="guarded_step" points=4 minutes=18 difficulty="medium" core=true
# Write a training step that survives bad batches. It is called once for each batch, starting from a model that has no
# gradients. The loss is `loss_fn(model(x), y)`.
#
# - If the loss, a gradient or a buffer is not finite, return `False`. The parameters, the buffers and the optimizer's
#   state must end exactly as they began, and later calls must not be affected. What `.grad` then holds is your choice.
# - Otherwise make one plain update from this batch alone, however large its values are, and return `True`.
# - The result is a Python `bool`. Each layer of the model stays in the mode that it is in.
#
# Some parameters may get no gradient. They are the same ones in every batch, so you may clear to `None` or to zeros.
# You may assume that the optimizer holds exactly the model's parameters, and that the model draws no random numbers.
# Any layer may have buffers. They are all in `state_dict()`, and the model changes them only in place.
#
# Example: the batches *good, bad, bad, good* give `True, False, False, True`. The model and the optimizer end as they
# would after the two good batches alone.


# %% answer="guarded_step"
def guarded_step(model, optimizer, loss_fn, x, y) -> bool:
    ### BEGIN SOLUTION
    saved = [buffer.clone() for buffer in model.buffers()]
    optimizer.zero_grad()
    loss = loss_fn(model(x), y)
    loss.backward()

    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    if all(tensor.isfinite().all() for tensor in [loss, *gradients, *model.buffers()]):
        optimizer.step()
        return True
    for buffer, old in zip(model.buffers(), saved, strict=True):
        buffer.copy_(old)
    optimizer.zero_grad()
    return False
    ### END SOLUTION


# %% [markdown]
# If the loop has a scheduler, step it only when `guarded_step` returns `True`. Then the schedule does not see the bad
# batch either.
#
# ## Rolling back
#
# Sometimes you see the damage only after the step. Then you need a **rollback**: a return to a snapshot. The opening of
# this lesson gave the first rule. Keep the objects, and load the old values *into* them with `load_state_dict`. Then
# the optimizer still holds the model's parameters, and the scheduler still holds the optimizer.
#
# **Predict:** the gradient is 1, the rate is 1 and the momentum is 0.9, so two good steps take `w` to −2.9. We put a
# NaN step between them and restore `w`. What else must we restore to get −2.9?

# %%
for label in ["keep its state", "empty its state", "load its saved state"]:
    w = torch.tensor(0.0)
    optimizer = torch.optim.SGD([w], lr=1.0, momentum=0.9)
    w.grad = torch.tensor(1.0)
    optimizer.step()
    saved_w, saved_state = w.clone(), copy.deepcopy(optimizer.state_dict())

    w.grad = torch.tensor(math.nan)
    optimizer.step()

    w.copy_(saved_w)
    if label == "empty its state":
        optimizer.state.clear()
    elif label == "load its saved state":
        optimizer.load_state_dict(saved_state)
    w.grad = torch.tensor(1.0)
    optimizer.step()
    print(f"optimizer: {label:21} w = {w.item():.1f}")

# %% [markdown]
# The NaN was in the momentum too. An empty state, as in a new optimizer, removes it but changes the path.
#
# Lesson 2 showed that a `state_dict()` shares its tensors with the live object, so we made a deep copy. There is a
# second trap.
#
# **Predict:** we have just loaded `saved_state`, whose momentum was 1, and taken one more step. Is it still 1?

# %%
print(f"momentum in the snapshot: {saved_state['state'][0]['momentum_buffer'].item():.1f}")

# %% [markdown]
# A module copies the values that it loads. An optimizer **keeps the tensors** that it loads, if their dtype and device
# already fit. So training writes into the snapshot. The first rollback works, and the second can restore NaN.

# %% [markdown] exercise="Rollback" points=4 minutes=15 difficulty="medium" core=true
# Write a class that takes a run back in time. It must work with any of PyTorch's optimizers, and with any of its
# schedulers or none. A scheduler has `state_dict()` and `load_state_dict()`, as a model and an optimizer do.
#
# - `Rollback(model, optimizer, scheduler)` takes a first snapshot. Each `Rollback` object has its own.
# - `save()` replaces the snapshot with the present state. Taking a snapshot changes nothing in the run.
# - `restore()` puts back exactly the parameters, the buffers, the optimizer's state and settings (such as its learning
#   rates) and the scheduler's state. It also clears the gradients, to `None` or to zeros: both are fine.
# - `restore()` works in place: the caller goes on training with the same objects.
# - One snapshot can be restored any number of times, with training in between.
#
# You may assume that the optimizer holds exactly the model's parameters, and that its rates are floats. All the buffers
# are in `state_dict()`, and the model changes them only in place. The caller never changes the mode of a layer, and
# your class must not change it either.
#
# Example: *good step, `save()`, bad step, `restore()`, bad step, `restore()`, good step* ends as two good steps do.


# %% answer="Rollback"
class Rollback:
    def __init__(self, model, optimizer, scheduler=None):
        ### BEGIN SOLUTION
        self.model = model
        self.parts = [part for part in (model, optimizer, scheduler) if part is not None]
        self.save()
        ### END SOLUTION

    def save(self) -> None:
        ### BEGIN SOLUTION
        self.snapshot = copy.deepcopy([part.state_dict() for part in self.parts])
        ### END SOLUTION

    def restore(self) -> None:
        ### BEGIN SOLUTION
        for part, state in zip(self.parts, copy.deepcopy(self.snapshot), strict=True):
            part.load_state_dict(state)
        self.model.zero_grad()
        ### END SOLUTION


# %% [markdown]
# ## Go back, slow down, or give up
#
# A fault can be a sign that the steps are too large. So a common policy is to lower the learning rate after each
# rollback. Here is a run with one weight and three bad batches. Each one multiplies the rate by 0.7.
# We call that a **cut**.

# %%
plot_rollbacks()

# %% [markdown]
# Each dict in `optimizer.param_groups` is a **parameter group**, with its own rate in `group["lr"]`. Two things can
# undo your change to it.
#
# **Predict:** the rate is 1, and we halve it. What is it after we load an earlier state? And after one step of each of
# two schedulers that should both multiply it by 0.9?

# %%
for label in ["load_state_dict", "ExponentialLR", "LambdaLR"]:
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    earlier = optimizer.state_dict()
    if label == "ExponentialLR":
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9)
    elif label == "LambdaLR":
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: 0.9**count)

    optimizer.param_groups[0]["lr"] *= 0.5
    if label == "load_state_dict":
        optimizer.load_state_dict(earlier)
    else:
        optimizer.step()
        scheduler.step()
    print(f"after {label:16} the rate is {optimizer.param_groups[0]['lr']:.2f}")

# %% [markdown]
# A rollback restores the rate with everything else. `ExponentialLR` multiplies the present rate, so the cut stays.
# `LambdaLR` computes the rate from its first value, so the cut is lost. Find out which kind your scheduler is.
#
# A loop must also know when to stop. If every batch fails, something else is wrong, and a run that skips them all in
# silence only wastes your time.

# %% [markdown] exercise="train_through_faults" points=4 minutes=15 difficulty="hard" core=true
# `step(x, y)` trains on one batch with no protection. It returns `True` if all went well. It returns `False` if the
# batch was bad, and the run may then be damaged. `rollback` is a working `Rollback` for this run, with a snapshot of
# its start.
#
# - Call `step` once for each `(x, y)` in the list `batches`, in order. Leave the list unchanged.
# - After a bad batch, go back to the state just before it. Then multiply the rate of every parameter group by `factor`.
# - The cuts add up: two bad batches lower the rates by `factor` twice, also when they come in a row.
# - When `limit` batches in a row have been bad, go back as before, and raise a `RuntimeError`. Its message must give
#   the index of the last of them. Indices start at 0. The rates do not matter after this error.
# - Otherwise return the list of the bad batches' indices, in order.
#
# If there is a scheduler, `step` steps it, and it is of the kind that keeps a cut. `step` raises no error.
#
# Example: *good, bad, bad, good, bad* with `factor=0.5` and `limit=3` returns `[1, 2, 4]`, and a rate of 0.8 ends at
# 0.1. With `limit=2` it raises an error that names batch 2. With `factor=1` the bad batches leave no trace.


# %% answer="train_through_faults"
def train_through_faults(step, rollback, optimizer, batches, factor, limit) -> list[int]:
    ### BEGIN SOLUTION
    bad, in_a_row = [], 0
    for index, (x, y) in enumerate(batches):
        if step(x, y):
            in_a_row = 0
        else:
            rollback.restore()
            bad.append(index)
            in_a_row += 1
            if in_a_row == limit:
                raise RuntimeError(f"Giving up at batch {index}, after {limit} bad batches in a row.")
            for group in optimizer.param_groups:
                group["lr"] *= factor
        # Also after a cut, or the next restore would undo it.
        rollback.save()
    return bad
    ### END SOLUTION


# %% [markdown]
# ## Float16 and loss scaling
#
# float16 numbers need half the memory, but their range is small. The largest is 65504, and anything below about 3e-8
# becomes 0.
#
# **Predict:** we give Adam two harmless gradients, 0 and 0.001. With a rate of 0.1, the weights should go from `[1, 1]`
# to `[1, 0.9]`. What happens in float16? Does a larger epsilon repair it?

# %%
print("70000, 65504, 4e-8 and 2e-8 in float16:", torch.tensor([7e4, 65504, 4e-8, 2e-8]).half().tolist())
for dtype, eps in [(torch.float32, 1e-8), (torch.float16, 1e-8), (torch.float16, 1e-4)]:
    w = torch.ones(2, dtype=dtype)
    w.grad = torch.tensor([0.0, 0.001], dtype=dtype)
    torch.optim.Adam([w], lr=0.1, eps=eps).step()
    print(f"{dtype}, eps={eps:.0e}: w =", [round(value, 1) + 0.0 for value in w.tolist()])

# %% [markdown]
# Adam divides by the root of its average squared gradient, plus epsilon. In float16 both parts round to 0. A larger
# epsilon makes the result finite, but the step is ten times too large.
#
# So **mixed precision** keeps the weights in float32, and uses float16 only inside the forward and backward pass.
# `torch.autocast` does that. Small gradients can still round to 0 on their way back. The cure is to multiply the loss
# by a large **scale**, and to divide the gradients by it afterwards.
#
# **Predict:** the true gradient below is 1e-8. Which of the three scales finds it?

# %%
for power in [0, 16, 48]:
    scale = 2.0**power
    w = torch.ones(1, 1, requires_grad=True)
    with torch.autocast("cpu", dtype=torch.float16):
        output = F.linear(torch.ones(1, 1), w)
    (scale * 1e-8 * output.float()).sum().backward()
    print(f"scale 2**{power:<2}: the output is {output.dtype}, the gradient is {w.grad.item() / scale:.1e}")

# %% [markdown]
# Too small a scale loses the gradient, and too large a scale overflows. A `torch.amp.GradScaler` searches for a good
# scale while you train. It expects an overflow from time to time, and skips that step.
#
# | Call | What it does |
# |---|---|
# | `scaler.scale(loss)` | Returns the loss times the scale. |
# | `scaler.unscale_(optimizer)` | Divides the gradients by the scale, in place. Optional; at most once a step. |
# | `scaler.step(optimizer)` | Unscales, unless you already have. Then steps, unless a gradient is not finite. |
# | `scaler.update()` | Halves the scale after a skip. Doubles it after `growth_interval` good steps in a row. |
#
# **Predict:** what is in `.grad` after each backward pass? How do `w` and the scale change?

# %%
w = torch.tensor(0.0, requires_grad=True)
optimizer = torch.optim.SGD([w], lr=1.0)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=2)
for gradient in [1.0, math.inf, 1.0, 1.0]:
    optimizer.zero_grad()
    scaler.scale(gradient * w).backward()
    seen = w.grad.item()
    returned = scaler.step(optimizer)
    scaler.update()
    print(f".grad = {seen:6}, step returned {returned}, w = {w.item()}, new scale = {scaler.get_scale()}")

# %% [markdown]
# Until they are unscaled, the gradients are far larger than the true ones. That matters to any code that reads them,
# such as clipping. Note also that the scaler is given only the optimizer: it cannot protect BatchNorm's buffers.
#
# **Predict:** the scale below is far too large, so the float16 gradients overflow. The scaler should skip the step and
# halve the scale. Does it still do that in anomaly mode?

# %%
for anomaly_mode in [False, True]:
    w = torch.ones(1, 2, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=1.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    with warnings.catch_warnings(action="ignore"), torch.autograd.set_detect_anomaly(anomaly_mode):
        with torch.autocast("cpu", dtype=torch.float16):
            output = F.linear(torch.tensor([[1.0, 0.0]]), w)
        try:
            scaler.scale(output.float().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            outcome = "step skipped" if w.eq(1).all() else "step made"
        except RuntimeError:
            outcome = "RuntimeError"
    print(f"anomaly mode {anomaly_mode!s:5}: {outcome}, the scale is 2**{math.log2(scaler.get_scale()):.0f}")

# %% [markdown]
# The overflow is an infinity. On its way back it meets the input of 0, and 0 times infinity is NaN. Anomaly mode stops
# the run there, before the scaler can lower the scale. Nothing is wrong with this model. So turn mixed precision off
# while you hunt for a NaN with anomaly mode.

# %% [markdown] exercise="scaled_step" points=3 minutes=15 difficulty="medium" core=false
# Write a training step that uses `scaler`, an enabled `GradScaler`. It is called once for each batch, starting with no
# gradients. The loss is `loss_fn(model(x), y)`. The model chooses its own precision, so do not use `autocast`. It has
# no buffers. It is in training mode, and must stay in it. The optimizer holds exactly its parameters. Some of them may
# get no gradient. They are the same ones in every batch, so you may clear to `None` or to zeros.
#
# - Run the backward pass on the scaled loss.
# - Make one update from this batch alone. Its **true** gradient is clipped to the norm `max_norm`, over all the
#   parameters together. You may assume that the norm of a finite gradient does not overflow, scaled or not.
# - If a gradient is not finite, the weights and the optimizer stay as they are. The loss does not decide this.
# - Let the scaler adjust its scale after every batch.
# - Return a Python `bool`: `True` if the update was made, and `False` if it was skipped.
#
# Example: with a true gradient of 10, a scale of 1024, `max_norm=1` and SGD with rate 1, the weight moves by −1.


# %% answer="scaled_step"
def scaled_step(model, optimizer, scaler, loss_fn, x, y, max_norm) -> bool:
    ### BEGIN SOLUTION
    optimizer.zero_grad()
    scaler.scale(loss_fn(model(x), y)).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    scaler.step(optimizer)
    old_scale = scaler.get_scale()
    scaler.update()
    return scaler.get_scale() >= old_scale
    ### END SOLUTION


# %% [markdown]
# ## Resuming from a file
#
# A snapshot in memory dies with the process. A **checkpoint** is a snapshot in a file: `torch.save(things, path)`
# writes one, and `torch.load(path)` reads it. A new process must build all its objects again, and the order matters.
#
# **Predict:** the schedule below goes 0.1, 0.2, 0.3 and so on. We stop after three steps, so the next two rates should
# be 0.4 and 0.5. Which way of resuming gives them?


# %%
def warm_up(optimizer):
    return torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=9)


def next_rates(optimizer, scheduler, count):
    rates = []
    for _ in range(count):
        rates.append(round(optimizer.param_groups[0]["lr"], 2))
        optimizer.step()
        scheduler.step()
    return rates


old_optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
old_scheduler = warm_up(old_optimizer)
print("before the stop:", next_rates(old_optimizer, old_scheduler, 3))

for order in [
    "build scheduler, load optimizer",
    "load optimizer, build scheduler, load scheduler",
    "build scheduler, load optimizer, load scheduler",
]:
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    for action in order.split(", "):
        if action == "build scheduler":
            scheduler = warm_up(optimizer)
        elif action == "load optimizer":
            optimizer.load_state_dict(old_optimizer.state_dict())
        else:
            scheduler.load_state_dict(old_scheduler.state_dict())
    print(f"{order:48}", next_rates(optimizer, scheduler, 2))

# %% [markdown]
# Building this scheduler set the optimizer's rate, over the one that we had loaded. Not every scheduler does that:

# %%
for label, build in [("warm_up", warm_up), ("StepLR", lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 5))]:
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    build(optimizer)
    print(f"after building {label:7} the rate is {optimizer.param_groups[0]['lr']:.2f}")

# %% [markdown]
# So the wrong order can work until you change the scheduler. Build everything first, and then load everything.
#
# The random generator is part of the run too. It decides the order of the batches, and what Dropout drops.
#
# **Predict:** we stop after the first epoch's shuffle. How do we get the second epoch's shuffle: with the same seed, or
# with the generator's saved state?

# %%
torch.manual_seed(0)
first = torch.randperm(20)
generator_state = torch.get_rng_state()
second = torch.randperm(20)

torch.manual_seed(0)
print("the same seed repeats the first epoch: ", torch.randperm(20).equal(first))
torch.set_rng_state(generator_state)
print("the saved state gives the second epoch:", torch.randperm(20).equal(second))

# %% [markdown]
# That is PyTorch's generator for the CPU. Each GPU has its own, and so do NumPy and Python's `random`. Save the state
# of each one that your run uses.
#
# Last, the file itself. **Predict:** a good checkpoint is on disk. Can we read it after each of these two saves? The
# second one fails halfway, as it would if the process were killed.

# %%
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "checkpoint.pt")
    for label, extra in [("a NumPy array inside", torch.ones(1).numpy()), ("a save that fails", (n for n in [1]))]:
        torch.save({"epoch": 1}, path)
        with suppress(TypeError):  # A Python generator cannot be saved.
            torch.save({"epoch": 2, "extra": extra}, path)
        try:
            print(f"{label:21} loads epoch", torch.load(path)["epoch"])
        except Exception as error:
            print(f"{label:21} torch.load raises {type(error).__name__}")

# %% [markdown]
# By default `torch.load` accepts only tensors and plain Python values, because other objects can run code as they load.
#
# The failed save destroyed the good checkpoint too. So write to another name in the same folder, and then rename the
# file with `other.replace(path)`, a method of `Path`. That is a single step, so `path` always holds a whole checkpoint.

# %% [markdown] exercise="resume" points=4 minutes=20 difficulty="hard" core=false
# Write a training loop that can be killed at any time and started again. Each start is a new process, with a new
# `model` and a new `optimizer`. Only the file at `path`, a `pathlib.Path`, survives. The run must end exactly as this
# one does:
#
# ```python
# scheduler = make_scheduler(optimizer)
# for epoch in range(epochs):
#     run_epoch(epoch)
#     scheduler.step()
# ```
#
# - After each epoch, write a checkpoint to `path` with `torch.save`. Plain `torch.load(path)` must be able to read it.
# - If `path` exists at the start, load it into the given objects, and run only the epochs that are left.
# - `run_epoch` trains the model on the CPU, and draws from PyTorch's CPU generator and no other. The model comes in
#   training mode, and must stay in it. `make_scheduler` may build any PyTorch scheduler that has a `last_epoch`.
# - If the process is killed at any moment of a save, a whole checkpoint must be at `path`: the one before, or the new
#   one. During the first save there may be no file yet.
# - The folder of `path` exists. Any other folder, such as the system's temporary one, may be on another disk, and a
#   move between disks is not a single step.
# - Return nothing.
#
# Example: with `epochs=5`, a run is killed in `run_epoch(3)`. The next start calls `run_epoch(3)` and `run_epoch(4)`. A
# third start runs no epoch, and leaves the final weights in `model`.


# %% answer="resume"
def resume(path, model, optimizer, make_scheduler, run_epoch, epochs) -> None:
    ### BEGIN SOLUTION
    scheduler = make_scheduler(optimizer)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    done = 0
    if path.exists():
        checkpoint = torch.load(path)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        torch.set_rng_state(checkpoint["generator"])
        done = checkpoint["done"]

    for epoch in range(done, epochs):
        run_epoch(epoch)
        scheduler.step()
        checkpoint = {name: part.state_dict() for name, part in parts.items()}
        unfinished = path.with_suffix(".part")
        torch.save(checkpoint | {"generator": torch.get_rng_state(), "done": epoch + 1}, unfinished)
        unfinished.replace(path)
    ### END SOLUTION


# %% [markdown]
# ## Your functions on real data
#
# We train a network with BatchNorm on the handwritten digits, and spoil one pixel in some of the batches. There are
# four runs from the same start:
#
# - a loop that skips the step when the loss is not finite, and does nothing else;
# - your `guarded_step`;
# - your `train_through_faults`, with your `Rollback` and your `find_nonfinite`, and `factor=0.7`;
# - a plain loop on the good batches alone, which we use only for a comparison.
#
# The plot shows the loss on the test digits, in evaluation mode. The training runs on your GPU, if you have one.
#
# **Predict:** which runs survive? Which ends with the same weights as the plain loop?

# %%
run_device = training_device()


def train_on_digits(method, batches, digits):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))
    model.to(run_device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    test_losses = []

    def step(x, y):
        with torch.no_grad():
            test_losses.append(F.cross_entropy(model.eval()(digits.test_x), digits.test_y).item())
        model.train()
        if method == "guarded_step":
            return guarded_step(model, optimizer, F.cross_entropy, x, y)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        if method != "loss check only" or loss.isfinite():
            optimizer.step()
        return bool(loss.isfinite()) and not find_nonfinite(model)

    if method == "train_through_faults":
        train_through_faults(step, Rollback(model, optimizer), optimizer, batches, factor=0.7, limit=5)
    else:
        for x, y in batches:
            step(x, y)
    return test_losses, model


if solved("03_nan_recovery", "find_nonfinite", "guarded_step", "Rollback", "train_through_faults"):
    digits = load_digits(run_device)
    epoch = list(zip(digits.train_x.split(100), digits.train_y.split(100), strict=True))
    batches = [(x.clone(), y) for x, y in epoch * 7]
    pixels = {15: math.nan, 35: 1e30, 60: math.inf, 61: math.inf, 62: math.inf}
    for index, value in pixels.items():
        batches[index][0][0, 0, 4, 4] = value

    methods = ["loss check only", "guarded_step", "train_through_faults"]
    runs = {method: train_on_digits(method, batches, digits) for method in methods}
    labels = {15: "NaN pixel", 35: "pixel of 1e30", 60: "", 61: "infinite pixel, three times", 62: ""}
    plot_runs({method: losses for method, (losses, _) in runs.items()}, labels)

    _, plain = train_on_digits("plain", [batch for index, batch in enumerate(batches) if index not in pixels], digits)
    for method, (_, model) in runs.items():
        equal = all(torch.allclose(value, plain.state_dict()[name]) for name, value in model.state_dict().items())
        print(f"{method:21} equals the plain run: {equal!s:6} bad tensors: {sorted(find_nonfinite(model))}")

# %% [markdown]
# Testing the loss alone keeps the weights finite, but the first bad batch ruins BatchNorm's statistics for good.
# `guarded_step` ends as if the bad batches had never existed. `train_through_faults` survives too, but it learns more
# slowly after each cut. These faults came from the data, so the lower rate did not help.
#
# Recovery keeps a run alive, and it can also hide a bug. Count the batches that you drop, and look at them.
#
# ### Written question
#
# A colleague's loop has the line `if not loss.isfinite(): continue` just before `loss.backward()`. The training loss
# falls as usual, but from some point on every validation loss is NaN. Explain how that can happen, and what the loop
# must do to prevent it. Two or three sentences are enough. (2 points, marked by a person. Double-click the cell below
# to write in it.)

# %% [markdown] question="training_fine_validation_nan"
# The forward pass of a bad batch wrote NaN into BatchNorm's running statistics before the loss was tested, and skipping
# the step does not undo that. Training mode uses each batch's own statistics, so it looks healthy, while evaluation
# mode uses the spoiled ones. The loop must copy the buffers before the forward pass, and put them back when the loss, a
# gradient or a buffer is not finite.

# %% [markdown]
# ## Your score

# %% scoreboard=true

# %% [markdown]
# ## Recap
#
# - Test with `isfinite`. Test the loss, the gradients and the buffers, because each can be the only bad one.
# - 0 times infinity is NaN, so a mask after an unsafe operation does not protect the gradient. Make the input safe.
# - To skip a batch, do not step, put the buffers back, and clear the gradients.
# - To roll back, load into the same objects. Copy the snapshot when you save it and when you load it.
# - Give up with a clear error when the faults do not stop.
# - In mixed precision keep the weights in float32, and unscale before you clip.
# - A checkpoint holds the model, the optimizer, the scheduler, the random state and the position in the run. Build
#   everything, then load everything.
#
# In the PyTorch documentation:
# [torch.isfinite](https://docs.pytorch.org/docs/stable/generated/torch.isfinite.html),
# [Autograd mechanics](https://docs.pytorch.org/docs/stable/notes/autograd.html),
# [detect_anomaly](https://docs.pytorch.org/docs/stable/autograd.html#torch.autograd.detect_anomaly),
# [Optimizer.load_state_dict](https://docs.pytorch.org/docs/stable/generated/torch.optim.Optimizer.load_state_dict.html),
# [Automatic mixed precision examples](https://docs.pytorch.org/docs/stable/notes/amp_examples.html) and
# [Serialization semantics](https://docs.pytorch.org/docs/stable/notes/serialization.html).

# %% [markdown] tags=["navigation"]
# **Next:** [4. Picking values with gather](../04_gather/04_gather.ipynb) ·
# [Contents and your progress](../contents.ipynb)
