# %% [markdown]
# # 7. Training loops with `GradientTape`
#
# The same mechanics in TensorFlow and Keras 3: what a tape records, what a training step must not forget, what
# `tf.function` freezes, and how to write a loop that gives the same numbers as `fit()`.
#
# You need not know TensorFlow yet. Run the cells in order with **Shift+Enter**. Where you see **Predict**, decide on
# your answer before you run the next cell. Do the core exercises first; the stretch exercises go deeper.
#
# The checks use awkward inputs, as real programs do: any size that an exercise allows, and models and optimizers of any
# build.

# %% setup=true
import numpy as np
import torch
from torch import nn

# The same as `import keras` and `import tensorflow as tf`, without their start-up log.
from autograder.tensorflow_setup import keras, tf

# %%
import time
import warnings

import matplotlib.pyplot as plt

from autograder.display.figures.gradient_tape import plot_conflict, plot_histories, plot_step_times
from autograder.lessons.data import load_digits
from autograder.notebook import solved
from autograder.tensorflow_setup import start_tensorflow

start_tensorflow()

# %% [markdown]
# ## A loop that makes its loss worse
#
# TensorFlow has no `backward()`. You compute the loss inside `with tf.GradientTape() as tape:`, and then you ask the
# tape for a gradient.
#
# We fit a line to $y = 3x$, with a penalty on large slopes. The two runs below compute the same loss. They differ only
# in *where* the penalty is computed. Neither gives an error.


# %%
def fit_line(penalty_inside):
    x = tf.linspace(-1.0, 1.0, 20)
    slope = tf.Variable(0.0)
    losses = []
    for _ in range(30):
        penalty = slope**2
        with tf.GradientTape() as tape:
            if penalty_inside:
                penalty = slope**2
            loss = tf.reduce_mean((slope * x - 3 * x) ** 2) + penalty
        slope.assign_sub(0.15 * tape.gradient(loss, slope))  # slope -= 0.15 * gradient
        losses.append(float(loss))
    return losses


plt.figure(figsize=(7, 3))
plt.plot(fit_line(penalty_inside=True), label="penalty inside the tape")
plt.plot(fit_line(penalty_inside=False), "--", label="penalty before the tape")
plt.xlabel("step")
plt.ylabel("loss")
plt.legend()
plt.show()

# %% [markdown]
# In the second run, gradient descent makes the loss go *up*. The penalty is in the loss, but the tape did not see where
# it came from, so it is not in the gradient.
#
# ## A tape records only what it watches
#
# TensorFlow has two kinds of array. A *tensor* never changes. A *variable* can be changed with `assign`, and plays the
# part of PyTorch's `Parameter`. A tape records an operation if it runs inside the `with` block, and if one of its
# inputs is *watched* or comes from a recorded operation.
#
# **Predict:** the gradient of $x^2$ at 3 is 6. Which of these six lines print 6?

# %%
variable, tensor = tf.Variable(3.0), tf.constant(3.0)

with tf.GradientTape() as tape:
    y = variable**2
print("a variable:             ", tape.gradient(y, variable))

with tf.GradientTape() as tape:
    y = tensor**2
print("a tensor:               ", tape.gradient(y, tensor))

with tf.GradientTape() as tape:
    tape.watch(tensor)
    y = tensor**2
print("a watched tensor:       ", tape.gradient(y, tensor))

with tf.GradientTape() as tape:
    y = tensor**2
    tape.watch(tensor)
print("watched too late:       ", tape.gradient(y, tensor))

with tf.GradientTape() as tape:
    y = -(variable**2)
print("a minus after the block:", tape.gradient(-y, variable))

with tf.GradientTape() as tape:
    y = tf.stop_gradient(variable) ** 2  # PyTorch's detach()
print("cut off on purpose:     ", tape.gradient(y, variable))

# %% [markdown]
# A tape watches trainable variables by itself, and a tensor only after `watch`. When the tape has no path, it
# returns `None` and raises no error. When it has only a part of the paths, as in the loop above, you get a wrong
# number.
#
# Note also that `gradient` *returns* its result. There is no `.grad`, so nothing adds up and there is no `zero_grad`.
#
# Most tensor methods of PyTorch are functions here, and `dim` is called `axis`: `tf.reduce_sum(x, axis=1)`,
# `tf.reduce_mean(x)`, `tf.norm(x)`, `tf.reshape(x, shape)`. A tape cannot follow NumPy's functions.
#
# ### Keras in one cell
#
# Keras gives TensorFlow its layers, losses and optimizers. `Dense` is PyTorch's `nn.Linear`, and its weight is called
# the *kernel*. `keras.Input` gives the shape of one sample, and the layers work out their input sizes from it.

# %%
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
with tf.GradientTape() as tape:
    loss = tf.reduce_sum(model(tf.ones((4, 3))))
gradients = tape.gradient(loss, model.trainable_variables)  # a list in, a list out
for weight, gradient in zip(model.trainable_variables, gradients, strict=True):
    print(f"{weight.name:6} has shape {str(tuple(weight.shape)):6}  and the gradient {gradient.numpy().tolist()}")

try:
    with tf.GradientTape() as tape:
        tape.watch(model.trainable_variables)
except ValueError as error:
    print("watching them yourself: ValueError:", str(error)[:16], "...")

# %% [markdown]
# Many older examples call `tape.watch` on a model's weights. That was never needed, and with Keras 3 it is an error.
#
# Two more things differ from PyTorch. A Keras loss takes the **labels first**: `loss_fn(y, output)`. And a model has
# no `train()` or `eval()`: the mode is an argument of each call, as in `model(x, training=False)`. You may also
# meet `model.predict(x)`. It returns a NumPy array, so it is of no use on a tape.

# %% [markdown] exercise="input_gradient" points=2 minutes=6 difficulty="easy" core=true
# Which pixels would change the loss most? The gradient with respect to the input tells you. Drawn as a picture, it is
# called a *saliency map*.
#
# - Return the gradient of `loss_fn(y, output)` with respect to `x`, as a TensorFlow tensor with the shape of `x`.
# - `x` is a plain tensor, and `output` is the model's output for it, in inference mode.
# - `loss_fn` returns one number. The model does not change: not its weights, and not which layers are frozen.
#
# Example: a model that doubles its input, `x = [[1.]]`, `y = [[0.]]` and a squared error give `[[8.]]`.


# %% answer="input_gradient"
def input_gradient(model, loss_fn, x, y):
    ### BEGIN SOLUTION
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = loss_fn(y, model(x, training=False))
    return tape.gradient(loss, x)
    ### END SOLUTION


# %% [markdown]
# ## A tape answers once
#
# **Predict:** `y` below has two values, which PyTorch's `backward()` would refuse. What does the tape do? And what
# happens when we ask it again?

# %%
w = tf.Variable(1.0)
for persistent in [False, True]:
    with tf.GradientTape(persistent=persistent) as tape:
        y = w * tf.constant([2.0, 3.0])
    print(f"persistent={persistent}: first answer {tape.gradient(y, w):.0f}", end=", ")
    try:
        print(f"second answer {tape.gradient(y, w):.0f}")
    except RuntimeError as error:
        print("then RuntimeError:", str(error)[:50], "...")

# %% [markdown]
# The tape differentiates the *sum* of the values. An ordinary tape then frees its record; a persistent one keeps it.
#
# A call of `gradient` is made of TensorFlow operations too, so a second tape can record it. That gives the gradient of
# a gradient.
#
# **Predict:** at $w = 2$, the first derivative of $w^3$ is 12, and so is the second. Which run finds both?

# %%
w = tf.Variable(2.0)
for place in ["inside", "after"]:
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            y = w**3
        if place == "inside":
            first = inner.gradient(y, w)
    if place == "after":
        first = inner.gradient(y, w)
    print(f"inner.gradient {place:6} the outer block: {first} and {outer.gradient(first, w)}")

# %% [markdown] exercise="gradient_penalty" points=3 minutes=15 difficulty="hard" core=false
# A *critic* gives each sample one score: `critic(x)` turns shape (N, D) into (N, 1), and treats each sample by itself.
# A *gradient penalty* keeps it smooth. The *slope* of a sample is the gradient of its score with respect to its own row
# of `x`: a vector of D numbers.
#
# - The penalty is the mean, over the samples, of `(length of the slope - 1) ** 2`. Use the Euclidean length.
# - The loss is the mean score plus `weight` times the penalty.
# - Return `(loss, gradients)`: a scalar tensor, and the list of its gradients for `critic.trainable_variables`.
# - `x` is a plain tensor. The critic does not change. It acts the same in both modes, and no slope is 0.
#
# Example: a critic with the single weight 3 and no bias, `x = [[2.]]` and `weight=10` give the loss
# 6 + 10 · (3 − 1)² = 46, and the gradient 2 + 10 · 2 · (3 − 1) = 42.


# %% answer="gradient_penalty"
def gradient_penalty(critic, x, weight):
    ### BEGIN SOLUTION
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(x)
            scores = critic(x)
        slopes = inner.gradient(scores, x)
        penalty = tf.reduce_mean((tf.norm(slopes, axis=1) - 1) ** 2)
        loss = tf.reduce_mean(scores) + weight * penalty
    return loss, outer.gradient(loss, critic.trainable_variables)
    ### END SOLUTION


# %% [markdown]
# ## What a training step must not forget
#
# ### The update
#
# A Keras optimizer is made without any weights. You hand it pairs of a gradient and its variable.
#
# **Predict:** what does it do when one gradient is `None`? And when all are?

# %%
for gradients in [[tf.constant(1.0), None], [None, None]]:
    variables = [keras.Variable(0.0), keras.Variable(0.0)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            keras.optimizers.SGD(1.0).apply_gradients(zip(gradients, variables, strict=True))
            warning = next(str(w.message) for w in caught if w.category is UserWarning)
            print([float(v.numpy()) for v in variables], "and a warning:", warning[:36], "...")
        except ValueError as error:
            print("ValueError:", str(error)[:38])

# %% [markdown]
# If only some gradients are missing, training goes on without those variables. Do not ignore that warning.
#
# ### The mode
#
# **Predict:** the batch below has the mean 10. A batch normalisation layer with momentum 0.9 should move its *moving
# mean* (PyTorch's `running_mean`) from 0 to 1. Which call does that? The last model does not pass the flag on.


# %%
class Wrapper(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def call(self, x):  # Keras's name for `forward`
        return self.layer(x)


for label, call in [
    ("layer(x)", lambda layer, x: layer(x)),
    ("layer(x, training=True)", lambda layer, x: layer(x, training=True)),
    ("Wrapper(layer)(x, training=True)", lambda layer, x: Wrapper(layer)(x, training=True)),
]:
    layer = keras.layers.BatchNormalization(momentum=0.9)
    with tf.GradientTape():
        call(layer, tf.constant([[9.0], [11.0]]))
    print(f"{label:33} moving mean = {layer.moving_mean.numpy()[0]:.1f}")

# %% [markdown]
# A new PyTorch module is in training mode. A Keras call is in **inference** mode unless you say otherwise, even on a
# tape. Say it once, in the outermost call: Keras passes it down.
#
# ### The penalties
#
# A layer can have a *regularizer*, a penalty on its weights or on its output. Keras collects the penalties in the list
# `model.losses`. Adding them to the loss is your job.
#
# **Predict:** the layer below has the weight 2 and two penalties. How many numbers are in the list before the call?

# %%
layer = keras.layers.Dense(
    1,
    kernel_initializer=keras.initializers.Constant(2.0),
    kernel_regularizer=keras.regularizers.L2(0.5),  # 0.5 * weight ** 2
    activity_regularizer=keras.regularizers.L1(3.0),  # 3 * abs(output)
)
layer.build((None, 1))
print("before the call:", sorted(float(penalty) for penalty in layer.losses))
layer(tf.ones((1, 1)))
print("after the call: ", sorted(float(penalty) for penalty in layer.losses))

print("with no penalties, sum([]) is", sum([]))
try:
    tf.add_n([])
except ValueError:
    print("but tf.add_n([]) raises ValueError")

# %% [markdown]
# So read `model.losses` after the call of the model, and inside the tape. Before the tape, you get the loop that opened
# this lesson.
#
# ### The metric
#
# A Keras *metric* collects values over many batches. In a `Mean`, `update_state` adds a value, and `result` gives the
# mean so far.
#
# **Predict:** a batch of 9 samples has the mean loss 1, and a last batch of 1 sample has the loss 11. The mean over the
# samples is 2. What does the metric say?

# %%
plain, weighted = keras.metrics.Mean(), keras.metrics.Mean()
for loss, size in [(1.0, 9), (11.0, 1)]:
    plain.update_state(loss)
    weighted.update_state(loss, sample_weight=size)
print(f"plain: {plain.result():.0f}   weighted: {weighted.result():.0f}")

# %% [markdown]
# ### The graph
#
# So far each operation ran as soon as Python reached it. That is *eager* mode. `@tf.function` works differently: it
# runs your Python code on placeholders, and stores the TensorFlow operations as a *graph*. This is called
# *tracing*. Later calls run the graph and skip your Python code. While tracing, a tensor has no value yet, so
# `.numpy()` does not work, and a size may be unknown. `tf.shape(x)[0]` is the safe way to get the batch size.
#
# The first call runs your Python code once. If that makes variables, as Adam's first update does, it runs it twice:


# %%
def first_call(makes_variables):
    w, adam, runs = tf.Variable(0.0), keras.optimizers.Adam(), []
    if not makes_variables:
        adam.build([w])

    @tf.function
    def update():
        runs.append(1)
        adam.apply_gradients([(tf.constant(1.0), w)])

    update()
    print(f"{makes_variables=!s:5}  runs of the Python code: {len(runs)}  updates: {adam.iterations.numpy()}")


first_call(makes_variables=False)
first_call(makes_variables=True)

# %% [markdown]
# **Predict:** we call a traced function, give the name `weight` to a new variable, and call the function again. How
# often does it print "tracing"? Which variable moves in the second call?

# %%
old = weight = tf.Variable(0.0)


@tf.function
def nudge():
    print("tracing; a tensor has .numpy():", hasattr(tf.ones(1), "numpy"))
    weight.assign_add(1.0)


nudge()
weight = tf.Variable(0.0)
nudge()
print(f"old variable: {old.numpy():.0f}   new variable: {weight.numpy():.0f}")

# %% [markdown]
# The graph holds the variable itself, not its name. So if you make a new model in a notebook and keep the traced step,
# the **old** model goes on training. Passing things as arguments does not solve it: an optimizer makes its own
# variables in its first update, and a `tf.function` may make variables only in its first call.


# %%
@tf.function
def update(model, optimizer):
    optimizer.apply_gradients((tf.ones(v.shape), v) for v in model.trainable_variables)


for label in ["first model and optimizer: ", "second model and optimizer:"]:
    model, optimizer = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), keras.optimizers.Adam()
    try:
        update(model, optimizer)
        print(label, "works")
    except ValueError as error:
        print(label, "ValueError:", str(error).partition("ValueError: ")[2][:48], "...")

# %% [markdown]
# The cure is a function that makes a new traced step for each model and its optimizer.

# %% [markdown] exercise="make_train_step" points=4 minutes=15 difficulty="medium" core=true
# Return a new `tf.function`, `step(x, y)`. `model` is already built. Each call of `step` does this:
#
# - It runs `model` on `x` once, in training mode.
# - The total loss is `loss_fn(y, output)` plus all of `model.losses`. That list may be empty.
# - It makes one update with `optimizer`, from that total. A frozen layer (`trainable = False`) does not change.
# - It adds the total to `loss_metric`, a `keras.metrics.Mean`, weighted by the batch size. Batch sizes may differ.
# - It returns the total, from before the update.
#
# Example: a model with one weight of 2 and the penalty `L2(0.5)`, `x = [[1.]]`, `y = [[1.]]`, a squared error and SGD
# with rate 0.25. `step(x, y)` returns 1 + 2 = 3, and leaves the weight at 1.


# %% answer="make_train_step"
def make_train_step(model, optimizer, loss_fn, loss_metric):
    ### BEGIN SOLUTION
    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            output = model(x, training=True)
            total = loss_fn(y, output) + sum(model.losses)
        gradients = tape.gradient(total, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        loss_metric.update_state(total, sample_weight=tf.shape(x)[0])
        return total

    return step
    ### END SOLUTION


# %% [markdown]
# ## Validation changes nothing
#
# Outside a tape nothing is recorded, so validation needs no `torch.no_grad()`. It often has a second kind of metric,
# which takes the labels and the model's output. *Sparse* in a Keras name means that the labels are class numbers.
#
# **Predict:** the model is right on 3 of 3 samples, and then on 0 of 1. Is the accuracy 0.5 or 0.75?

# %%
accuracy = keras.metrics.SparseCategoricalAccuracy()
accuracy.update_state(tf.constant([1, 1, 1]), tf.constant([[0.0, 5.0]] * 3))
accuracy.update_state(tf.constant([0]), tf.constant([[0.0, 5.0]]))
print(f"{accuracy.result():.2f}")

# %% [markdown]
# This metric sees every sample, so it needs no weight. The loss metric needs one because it gets only a batch's mean.

# %% [markdown] exercise="make_val_step" points=2 minutes=7 difficulty="easy" core=true
# Return a new `tf.function`, `step(x, y)`. Each call of `step` does this:
#
# - It runs `model` on `x` in inference mode, and changes nothing in the model.
# - It adds `loss_fn(y, output)` plus all of `model.losses` to `loss_metric`, weighted by the batch size. Keras's own
#   `val_loss` includes the penalties too.
# - It gives the labels and the output, as they are, to `accuracy_metric`, so that every sample counts the same.
#
# `step` need not return anything. Batch sizes may differ, and `model.losses` may be empty.
#
# Example: a batch of 3 with the total loss 1 and all right, then a batch of 1 with the total loss 5 and none right. The
# metrics now give 2 and 0.75.


# %% answer="make_val_step"
def make_val_step(model, loss_fn, loss_metric, accuracy_metric):
    ### BEGIN SOLUTION
    @tf.function
    def step(x, y):
        output = model(x, training=False)
        loss_metric.update_state(loss_fn(y, output) + sum(model.losses), sample_weight=tf.shape(x)[0])
        accuracy_metric.update_state(y, output)

    return step
    ### END SOLUTION


# %% [markdown]
# ## Epochs
#
# `tf.data.Dataset` does the work of PyTorch's `DataLoader`. Each new `for` loop over it starts from the beginning.

# %%
dataset = tf.data.Dataset.from_tensor_slices(([1, 2, 3, 4, 5], [10, 20, 30, 40, 50])).batch(2)
for epoch in [1, 2]:
    print(f"epoch {epoch}:", [(x.numpy().tolist(), y.numpy().tolist()) for x, y in dataset])

# %% [markdown]
# A tape starts empty, but a metric does not. It is the thing that adds up in a Keras loop, and `reset_state()` is its
# `zero_grad()`. Below, two metrics follow one training run. Halfway through, we raise the learning rate too far.
#
# **Predict:** what does the metric that is never reset show in the second half?

# %%
w = tf.Variable(3.0)
metrics = {"reset in each epoch": keras.metrics.Mean(), "never reset": keras.metrics.Mean()}
curves = {label: [] for label in metrics}
for epoch in range(1, 17):
    metrics["reset in each epoch"].reset_state()
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = w**2
        w.assign_sub((0.07 if epoch <= 8 else 1.05) * tape.gradient(loss, w))
        for metric in metrics.values():
            metric.update_state(loss)
    for label, metric in metrics.items():
        curves[label].append(float(metric.result()))

plt.figure(figsize=(7, 3))
for (label, curve), style in zip(curves.items(), ["o-", "s--"], strict=True):
    plt.plot(range(1, 17), curve, style, label=label)
plt.axvline(8.5, color="grey", linewidth=1)
plt.yscale("log")
plt.xlabel("epoch (the rate is raised at the grey line)")
plt.ylabel("reported loss (log scale)")
plt.legend()
plt.show()

print("Keras 2's name, reset_states, still exists:", hasattr(keras.metrics.Mean(), "reset_states"))

# %% [markdown]
# Without a reset, the metric is the mean of all the epochs so far. It draws a smooth, falling curve while the real loss
# grows. Older examples call `reset_states()`, which no longer exists.

# %% [markdown] exercise="fit_loop" points=3 minutes=10 difficulty="medium" core=true
# Write the loop around two working steps. `metrics` is a dict from names to the Keras metrics that those steps update.
# `train_data` and `val_data` are datasets of `(x, y)` batches. Each has a `len`, and gives the same batches in every
# pass. `epochs` is at least 1.
#
# - In each of the `epochs` epochs, call `train_step(x, y)` on every training batch. Then call `val_step(x, y)` on every
#   validation batch.
# - Return the history: a dict with the same names as `metrics`. Each holds a list with one Python `float` for each
#   epoch, the metric's result for **that epoch alone**, not rounded.
# - The metrics may hold values from before your function is called. Those must not count.
#
# Example: with `epochs=2`, the result may be `{"loss": [4.0, 2.0], "val_loss": [3.5, 2.5]}`.


# %% answer="fit_loop"
def fit_loop(train_step, val_step, metrics, train_data, val_data, epochs):
    ### BEGIN SOLUTION
    history = {name: [] for name in metrics}
    for _ in range(epochs):
        for metric in metrics.values():
            metric.reset_state()
        for x, y in train_data:
            train_step(x, y)
        for x, y in val_data:
            val_step(x, y)
        for name, metric in metrics.items():
            history[name].append(float(metric.result()))
    return history
    ### END SOLUTION


# %% [markdown]
# ## When does `tf.function` trace again?
#
# A trace is slow, so it should be rare. A `tf.function` keeps one graph for each kind of arguments that it has seen.
#
# **Predict:** each line makes four calls. How many traces does each need?


# %%
def count_traces(arguments, **options):
    traces = []

    @tf.function(**options)
    def double(value):
        traces.append("this line runs only while tracing")
        return 2 * value

    tf.get_logger().disabled = True  # TensorFlow warns about frequent traces. Here we cause them on purpose.
    for argument in arguments:
        double(argument)
    tf.get_logger().disabled = False
    return len(traces)


numbers = [1.0, 2.0, 3.0, 4.0]
vectors = [tf.ones(size) for size in [1, 2, 3, 4]]
print("tensors of one shape:  ", count_traces([tf.constant(number) for number in numbers]))
print("Python numbers:        ", count_traces(numbers))
print("tensors of four shapes:", count_traces(vectors))
print("with an input_signature")
print("  Python numbers:        ", count_traces(numbers, input_signature=[tf.TensorSpec([], tf.float32)]))
print("  tensors of four shapes:", count_traces(vectors, input_signature=[tf.TensorSpec([None], tf.float32)]))

# %% [markdown]
# For a tensor, only the shape and the dtype count. A Python number becomes a constant of the graph, so each new number
# needs a new graph. An `input_signature` has one `TensorSpec` for each argument. It turns numbers into tensors, and
# `None` in it allows any size.
#
# The opposite problem is worse, because it is silent: something changes, and there is *no* new trace.
#
# **Predict:** we change both rates from 1 to 5 between two calls. Which of the five results differ in the second call?

# %%
python_rate, variable_rate = 1.0, tf.Variable(1.0)


@tf.function
def read_everything():
    return {
        "a Python number": tf.constant(python_rate),
        "a tf.Variable": 1.0 * variable_rate,
        "np.random.normal": tf.constant(np.random.default_rng().normal(size=3)),
        "keras.random.normal with seed=1": keras.random.normal([3], seed=1),
        "tf.random.normal": tf.random.normal([3]),
    }


before = read_everything()
python_rate = 5.0
variable_rate.assign(5.0)
after = read_everything()
for label in before:
    print(f"{label:32}", "frozen" if np.array_equal(before[label], after[label]) else "changes")

# %% [markdown]
# Whatever Python or NumPy computes during the trace is fixed for good. Anything that should change must be an argument,
# a variable, or the result of a TensorFlow operation.

# %% [markdown] exercise="trace_once" points=3 minutes=12 difficulty="medium" core=true
# We want to test a model on noisy inputs, at many noise levels. Return a function `predict(x, level)`. `x` is a float32
# tensor of shape (N, `features`), and `level` is a Python float.
#
# - `predict` returns the model's output for `x + level * noise`, in inference mode.
# - `noise` has one standard normal value for each value of `x`, and is new in every call.
# - The model runs inside a `tf.function`. Only the first call of `predict` may trace, whatever batch sizes and levels
#   follow.
#
# Example: after `predict = trace_once(model, 3)`, the calls `predict(tf.ones((8, 3)), 0.0)` and
# `predict(tf.ones((5, 3)), 0.7)` share one graph. The first gives the model's plain output.


# %% answer="trace_once"
def trace_once(model, features):
    ### BEGIN SOLUTION
    @tf.function(input_signature=[tf.TensorSpec([None, features], tf.float32), tf.TensorSpec([], tf.float32)])
    def predict(x, level):
        return model(x + level * tf.random.normal(tf.shape(x)), training=False)

    return predict
    ### END SOLUTION


# %% [markdown]
# ## Losses that are wrong in silence
#
# *Logits* are a classifier's raw outputs, before the softmax. PyTorch's `cross_entropy` always takes logits.
#
# **Predict:** for the logits `[1, 3]` and the label 1, the right loss is 0.127. Which lines give it? Which raise an
# error?

# %%
label, logits = tf.constant([1]), tf.constant([[1.0, 3.0]])
default = keras.losses.SparseCategoricalCrossentropy()
on_logits = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
probabilities = tf.exp(logits) / tf.reduce_sum(tf.exp(logits))
print(f"logits,        from_logits=True: {on_logits(label, logits):.3f}")
print(f"logits,        the default:      {default(label, logits):.3f}")
print(f"probabilities, from_logits=True: {on_logits(label, probabilities):.3f}")
print(f"probabilities, the default:      {default(label, probabilities):.3f}")

one_hot, guess = tf.constant([[0.0, 1.0]]), tf.constant([[0.2, 0.8]])
loss_fn = keras.losses.CategoricalCrossentropy()
print(f"labels first: {loss_fn(one_hot, guess):.2f}   labels second: {loss_fn(guess, one_hot):.2f}")

# %% [markdown]
# No line raises an error. By default Keras expects probabilities, so a model that ends without a softmax needs
# `from_logits=True`. The last line shows that swapped arguments are silent too.
#
# **Predict:** a `Dense(1)` layer gives a column, and the targets below are flat. The estimates are perfect. Is the
# squared error 0?

# %%
targets, estimates = tf.constant([0.0, 2.0]), tf.constant([[0.0], [2.0]])
print("the difference has shape", tuple((estimates - targets).shape))
print(f"by hand: {tf.reduce_mean((estimates - targets) ** 2):.0f}")
print(f"Keras:   {keras.losses.MeanSquaredError()(targets, estimates):.0f}")

# %% [markdown]
# Broadcasting compares every estimate with every target. Keras's loss repairs the shapes for you; your own formula does
# not.

# %% [markdown] exercise="multitask_step" points=3 minutes=12 difficulty="medium" core=false
# One model does two tasks. It returns `logits` of shape (N, classes) and `estimates` of shape (N, 1), in that order.
# `labels` holds class numbers and `targets` holds floats; both have shape (N,). Write one eager training step.
#
# - Run the model in training mode, once or more often. It has no penalties, and its logits are not large.
# - `class_loss` is the mean cross-entropy. `value_loss` is the mean squared error of each estimate from its own target.
# - Make one update from `task_weights[0] * class_loss + task_weights[1] * value_loss`. A frozen layer does not change.
# - Return `(class_loss, value_loss)`: two scalar tensors, unweighted and from before the update.
#
# Example: the logits `[[1., 3.]]` with the label 1, and the estimate `[[2.]]` with the target 5, return 0.127 and 9,
# whatever the task weights are.


# %% answer="multitask_step"
def multitask_step(model, optimizer, x, labels, targets, task_weights):
    ### BEGIN SOLUTION
    with tf.GradientTape() as tape:
        logits, estimates = model(x, training=True)
        class_loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(labels, logits)
        value_loss = tf.reduce_mean((estimates[:, 0] - targets) ** 2)
        total = task_weights[0] * class_loss + task_weights[1] * value_loss
    gradients = tape.gradient(total, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    return class_loss, value_loss
    ### END SOLUTION


# %% [markdown]
# ## When two tasks pull against each other
#
# Call the two tasks' gradients $a$ and $b$. They *conflict* if their dot product is negative: a small step that helps
# one task then hurts the other. *Gradient surgery*, also called PCGrad, takes from each gradient its part along the
# other:
#
# $$a' = a - \frac{a \cdot b}{b \cdot b}\, b \qquad\qquad b' = b - \frac{a \cdot b}{a \cdot a}\, a$$
#
# **Predict:** below, $a = (3, 0)$ and $b = (-1, 1)$. Does one step with $a + b$ lower both losses?


# %%
def two_losses(w):
    return (w[0] + 1.5) ** 2, ((w[0] - 1) ** 2 + (w[1] + 1) ** 2) / 2


w = tf.Variable([0.0, 0.0])
with tf.GradientTape(persistent=True) as tape:
    losses = two_losses(w)
a, b = (tape.gradient(loss, w).numpy() for loss in losses)
new_a, new_b = a - (a @ b) / (b @ b) * b, b - (a @ b) / (a @ a) * a

for label, direction in [("a + b  ", a + b), ("a' + b'", new_a + new_b)]:
    changes = np.subtract(two_losses(w - 0.1 * direction), losses)
    print(f"a step with {label} changes the losses by {changes[0]:+.1f} and {changes[1]:+.1f}")
plot_conflict(a, b, new_a, new_b)

# %% [markdown]
# Gradient descent subtracts the sum from the weights. A small step helps a task if the sum's dot product with that
# task's gradient is positive. The dotted lines show the old gradients and the parts that were removed.
#
# The larger gradient wins the plain sum, and the second task gets worse. After surgery, $a'$ is at a right angle to
# $b$, and $b'$ to $a$, so a small step with their sum helps both tasks.

# %% [markdown] exercise="project_conflicts" points=4 minutes=20 difficulty="hard" core=false
# Do the surgery for a real model, whose weights are spread over a list of `variables` with different shapes. Calling
# `task_losses()` computes two scalar losses and returns them. Both depend on every variable, and their
# gradients are ordinary tensors. You may call it more than once.
#
# - $a$ and $b$ are the gradients of the two losses. Each is **one** long vector, over all the variables together.
# - If $a \cdot b < 0$, the result is $a' + b'$. Otherwise it is $a + b$. A gradient may be small, or all zeros.
#   You need no epsilon in a divisor, but one of up to 1e-8 is fine.
# - Return the result as a list of tensors, one for each variable and with its shape. Do not change the variables.
#
# Example: two scalar variables, with $a = (3, 0)$ and $b = (-1, 1)$, give two scalar tensors: 1.5 and 2.5.


# %% answer="project_conflicts"
def project_conflicts(task_losses, variables):
    ### BEGIN SOLUTION
    with tf.GradientTape(persistent=True) as tape:
        loss_a, loss_b = task_losses()
    a, b = tape.gradient(loss_a, variables), tape.gradient(loss_b, variables)

    def dot(first, second):
        return sum(tf.reduce_sum(p * q) for p, q in zip(first, second, strict=True))

    overlap = dot(a, b)
    along_b, along_a = (overlap / dot(b, b), overlap / dot(a, a)) if overlap < 0 else (0.0, 0.0)
    return [(p - along_b * q) + (q - along_a * p) for p, q in zip(a, b, strict=True)]
    ### END SOLUTION


# %% [markdown]
# ## Two models that take turns
#
# In lesson 1, one model's loss could leak into the other model's `.grad`. That cannot happen here: you name the
# variables that you want gradients for. Keras has other traps.
#
# **Predict:** can one optimizer update one layer, and then another? And what does freezing do to `trainable_variables`?

# %%
first, second = (keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]) for _ in range(2))
optimizer = keras.optimizers.SGD(0.1)
for label, model in [("first model: ", first), ("second model:", second)]:
    try:
        optimizer.apply_gradients((tf.ones(v.shape), v) for v in model.trainable_variables)
        print(label, "updated")
    except ValueError as error:
        print(label, "ValueError:", str(error)[:16])

first.trainable = False
print("trainable variables after freezing:", first.trainable_variables)

# %% [markdown]
# An optimizer belongs to the variables of its first update, so each model needs its own.
#
# Many GAN examples switch `discriminator.trainable` off and on. With a tape that is not needed. It is also unsafe,
# because `trainable` is a Python value, and you know what a trace does with those.
#
# **Predict:** we freeze the layer after its step has been traced. Does the second step move it?

# %%
layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
layer.build((None, 1))


@tf.function
def shift():
    for variable in layer.trainable_variables:
        variable.assign_add(tf.ones(variable.shape))


shift()
layer.trainable = False
shift()
print(f"the weight after two steps of +1: {layer.kernel.numpy().item():.0f}")

# %% [markdown]
# The frozen layer still moves. Leave `trainable` alone, and choose the variables for each optimizer.
#
# One trap from lesson 1 remains. The score below is `d * g`. We update `d` from 3 to 1, and then ask the old tape.
#
# **Predict:** is the gradient for `g` 3, or 1, or an error?

# %%
g, d = tf.Variable(2.0), tf.Variable(3.0)
with tf.GradientTape() as tape:
    score = d * g
d.assign(1.0)
print(f"{tape.gradient(score, g):.0f}")

# %% [markdown]
# The tape remembers the old value and raises no error. To train against the updated model, run that model again.

# %% [markdown] exercise="gan_step" points=3 minutes=15 difficulty="medium" core=false
# Write one eager round of GAN training, as in lesson 1. The fakes are the generator's output for `noise`. Call both
# models in training mode. Below, `softplus` is `tf.nn.softplus` and `mean` is `tf.reduce_mean`.
#
# `real` and `noise` may have different numbers of rows, and a score may be as large as 100. Neither model has batch
# normalisation, penalties or frozen layers.
#
# 1. Update the discriminator once with `d_optimizer`, from this loss:
#    `mean(softplus(-real_scores)) + mean(softplus(fake_scores))`
# 2. Then update the generator once with `g_optimizer`, from this loss, scored by the **updated** discriminator:
#    `mean(softplus(-fake_scores))`
#
# Both models are still trainable afterwards. You need not return anything.
#
# Example: after two calls, `g_optimizer.iterations` and `d_optimizer.iterations` are both 2.


# %% answer="gan_step"
def gan_step(generator, discriminator, g_optimizer, d_optimizer, real, noise) -> None:
    ### BEGIN SOLUTION
    def update(model, optimizer, tape, loss):
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    fake = generator(noise, training=True)
    with tf.GradientTape() as tape:
        real_scores, fake_scores = discriminator(real, training=True), discriminator(fake, training=True)
        d_loss = tf.reduce_mean(tf.nn.softplus(-real_scores)) + tf.reduce_mean(tf.nn.softplus(fake_scores))
    update(discriminator, d_optimizer, tape, d_loss)

    with tf.GradientTape() as tape:
        fake_scores = discriminator(generator(noise, training=True), training=True)
        g_loss = tf.reduce_mean(tf.nn.softplus(-fake_scores))
    update(generator, g_optimizer, tape, g_loss)
    ### END SOLUTION


# %% [markdown]
# ## The same model in both libraries
#
# The mathematics is the same, so the same weights must give the same gradients. That makes a strong test when you move
# a model from one library to the other. The conventions are not the same, though.
#
# **Predict:** both layers below map 3 features to 2. Do their weights have the same shape? And Keras's default momentum
# for batch normalisation is 0.99, while PyTorch's is 0.1. Which moves its mean further towards a batch with the mean
# 10?

# %%
dense = keras.layers.Dense(2, activation="tanh")
dense.build((None, 3))
print("Keras:  ", [array.shape for array in dense.get_weights()], "with the activation", dense.activation.__name__)
print("PyTorch:", [tuple(parameter.shape) for parameter in nn.Linear(3, 2).parameters()])

batch = [[9.0], [11.0]]
keras_norm, torch_norm = keras.layers.BatchNormalization(), nn.BatchNorm1d(1)
keras_norm(tf.constant(batch), training=True)
torch_norm(torch.tensor(batch))
print()
print("Keras's weights:", [weight.name for weight in keras_norm.weights])
print(f"Keras:   mean {keras_norm.moving_mean.numpy()[0]:.1f}, momentum {keras_norm.momentum}, {keras_norm.epsilon=}")
print(f"PyTorch: mean {torch_norm.running_mean[0]:.1f}, momentum {torch_norm.momentum},  {torch_norm.eps=}")
keras_variance = (keras_norm.moving_variance.numpy()[0] - 0.99) / 0.01  # Both start at 1.
torch_variance = (torch_norm.running_var[0] - 0.9) / 0.1
print(f"the variance that was averaged in: Keras {keras_variance:.1f}, PyTorch {torch_variance:.1f}")

# %% [markdown]
# Keras's momentum is the share of the old value that stays. PyTorch's is the share of the new batch. `gamma` and `beta`
# are PyTorch's `weight` and `bias`. *Epsilon* is the small number that is added to the variance.
#
# One difference no setting removes. For its moving variance Keras divides the squared distances from the mean by N, and
# PyTorch by N − 1. So two layers that start equal have different variances after a step of training.

# %% [markdown] exercise="torch_twin" points=4 minutes=20 difficulty="hard" core=false
# `model` is a `keras.Sequential` for inputs of shape (N, D), with no frozen layer. Each of `model.layers` is one of
# these:
#
# - a `keras.layers.Dense`, with or without a bias (`layer.use_bias`), whose activation is `linear`, `relu` or `tanh`;
# - a `keras.layers.BatchNormalization`, with any `epsilon` and `momentum`, and its other options at their defaults.
#
# Return its twin: an `nn.Sequential` on the CPU, with an `nn.Linear` or an `nn.BatchNorm1d` for each layer, and the
# activations that it needs.
#
# - The twin gives the same outputs as the model, in training mode and in evaluation mode.
# - It has one trainable parameter for each trainable variable, in the same order, and they get the same gradients.
# - A training batch moves `running_mean` as it moves Keras's moving mean.
# - The Keras model does not change.
#
# Example: `Dense(2, activation="tanh")` on 3 features becomes `nn.Linear(3, 2)` and `nn.Tanh()`.


# %% answer="torch_twin"
def torch_twin(model) -> nn.Sequential:
    ### BEGIN SOLUTION
    activations = {"linear": nn.Identity, "relu": nn.ReLU, "tanh": nn.Tanh}
    modules = []
    for layer in model.layers:
        values = [torch.tensor(array) for array in layer.get_weights()]
        if isinstance(layer, keras.layers.Dense):
            linear = nn.Linear(*values[0].shape, bias=layer.use_bias)
            places, values[0] = list(linear.parameters()), values[0].T
            modules += [linear, activations[layer.activation.__name__]()]
        else:
            norm = nn.BatchNorm1d(len(values[0]), eps=layer.epsilon, momentum=1 - layer.momentum)
            places = [norm.weight, norm.bias, norm.running_mean, norm.running_var]
            modules.append(norm)
        with torch.no_grad():
            for place, value in zip(places, values, strict=True):
                place.copy_(value)
    return nn.Sequential(*modules)
    ### END SOLUTION


# %% [markdown]
# ## Your functions on real data
#
# Keras has a loop of its own: `model.compile(...)` takes the optimizer, the loss and the metrics, and `model.fit(...)`
# trains. We train a network on the digits twice from the same start: with your three functions, and with `fit()`. The
# network has batch normalisation and a penalty, and the last batch is short, so every detail counts. TensorFlow
# needs no `.to(device)`: if it has a GPU, it trains there by itself.
#
# **Predict:** how close will the two histories be?


# %%
def new_network():
    return keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(32, kernel_initializer=keras.initializers.HeNormal(seed=0), kernel_regularizer="l2"),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.Activation("tanh"),
            keras.layers.Dense(10, kernel_initializer=keras.initializers.GlorotUniform(seed=1)),
        ]
    )


def as_dataset(images, labels):
    return tf.data.Dataset.from_tensor_slices((images.flatten(1).numpy(), labels.numpy())).batch(64)


digits = load_digits()
train_data, val_data = as_dataset(digits.train_x, digits.train_y), as_dataset(digits.test_x, digits.test_y)
loss_fn = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

if solved("07_gradient_tape", "make_train_step", "make_val_step", "fit_loop"):
    model = new_network()
    metrics = {
        "loss": keras.metrics.Mean(),
        "val_loss": keras.metrics.Mean(),
        "val_accuracy": keras.metrics.SparseCategoricalAccuracy(),
    }
    train_step = make_train_step(model, keras.optimizers.SGD(0.2), loss_fn, metrics["loss"])
    val_step = make_val_step(model, loss_fn, metrics["val_loss"], metrics["val_accuracy"])
    yours = fit_loop(train_step, val_step, metrics, train_data, val_data, 8)

    fitted = new_network()
    fitted.compile(keras.optimizers.SGD(0.2), loss_fn, metrics=["accuracy"], jit_compile=False)
    theirs = fitted.fit(train_data, validation_data=val_data, epochs=8, shuffle=False, verbose=0).history

    print("the losses agree:", all(np.allclose(yours[n], theirs[n], rtol=0.01) for n in ["loss", "val_loss"]))
    plot_histories(yours, theirs)

# %% [markdown]
# In the plot, the rings lie on the lines: you have written what `fit()` does. Is your own loop slower? The next cell
# times one more epoch in three ways. `train_step.python_function` is your step without its `tf.function`.
#
# **Predict:** put the three in order.


# %%
def seconds_per_step(run_epoch):
    start = time.perf_counter()
    run_epoch()
    return (time.perf_counter() - start) / len(train_data)


if solved("07_gradient_tape", "make_train_step", "make_val_step", "fit_loop"):
    plot_step_times(
        {
            "your step, eager": seconds_per_step(lambda: [train_step.python_function(x, y) for x, y in train_data]),
            "your step, traced": seconds_per_step(lambda: [train_step(x, y) for x, y in train_data]),
            "fit()": seconds_per_step(lambda: fitted.fit(train_data, shuffle=False, verbose=0)),
        }
    )

# %% [markdown]
# The exact times depend on your machine. With a network this small, an eager step spends most of its time in Python,
# and the graph removes that. `fit()` traces its step too, so it has no secret speed that your loop lacks.
#
# ### Written question
#
# A colleague's step is a `tf.function` that computes `loss + strength * penalty`. `strength` is a global Python float,
# which the loop raises after each epoch. The penalty never gets stronger. They then pass `strength` as an argument: now
# it works, but each epoch starts with a pause. Explain both effects, and give a fix. Three or four sentences are
# enough. (2 points, marked by a person. Double-click the cell below to write in it.)

# %% [markdown] question="frozen_strength"
# The Python code runs only while it is traced, so the global's first value became a constant of the graph. As an
# argument, a Python float is still a constant, but each new value causes a new trace, and that is the pause. Pass it as
# a tensor, for example through an `input_signature`, or keep it in a `tf.Variable` and change it with `assign`.

# %% [markdown]
# ## Your score

# %% scoreboard=true

# %% [markdown]
# ## Recap
#
# - A tape records only inside its block, and only from what it watches. A missing path gives `None`, or a wrong number.
# - A training step needs `training=True`, the labels first, `model.losses` after the call, and a weight for the metric.
# - Metrics add up until you reset them.
# - `tf.function` runs your Python code only to trace it. What should change must be an argument, a variable or a
#   TensorFlow operation. Make a new step for each new model or optimizer.
#
# | Task | TensorFlow and Keras 3 | PyTorch |
# |---|---|---|
# | Record operations | only inside `with tf.GradientTape()` | always, except inside `torch.no_grad()` |
# | Follow an input | `tape.watch(x)` | `x.requires_grad_()` |
# | Get gradients | `tape.gradient(loss, variables)` returns them | `loss.backward()` adds them to `.grad` |
# | Clear gradients | not needed | `optimizer.zero_grad()` |
# | Ask twice | `persistent=True` | `retain_graph=True` |
# | Gradient of a gradient | one tape inside another | `create_graph=True` |
# | Cut the path | `tf.stop_gradient(x)` | `x.detach()` |
# | Update | `optimizer.apply_gradients(pairs)` | `optimizer.step()` |
# | Training mode | `model(x, training=True)`; off by default | `model.train()`; on by default |
# | Loss arguments | `loss_fn(y, output)` | `loss_fn(output, y)` |
# | Cross-entropy of logits | `from_logits=True` | always |
# | Penalties | regularizers, and `model.losses` | a term of your own, or `weight_decay` |
# | Running means | `keras.metrics`, and `reset_state()` | sums of your own |
# | Batches | `tf.data.Dataset` | `DataLoader` |
# | Make a graph | `tf.function` | `torch.compile` |
# | A linear layer's weight | `kernel`: (inputs, outputs) | `weight`: (outputs, inputs) |
#
# In the official documentation:
# [Introduction to gradients](https://www.tensorflow.org/guide/autodiff),
# [Advanced automatic differentiation](https://www.tensorflow.org/guide/advanced_autodiff),
# [Better performance with `tf.function`](https://www.tensorflow.org/guide/function),
# [tf.data](https://www.tensorflow.org/guide/data) and
# [Writing a training loop from scratch](https://keras.io/guides/writing_a_custom_training_loop_in_tensorflow/).

# %% [markdown] tags=["navigation"]
# **Next:** [8. The clinic: finding silent faults](../08_clinic/08_clinic.ipynb) ·
# [Contents and your progress](../contents.ipynb)
