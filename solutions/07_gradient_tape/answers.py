"""Answers to 07_gradient_tape whose verdict is known. They were written to test the checks.

Most wrong answers differ from a right one in a single place. A function with a `slip` argument holds them all.
Mistakes that have a program in the lesson's hidden_checks.py are not repeated here.
"""

from functools import partial

import numpy as np
import torch
from torch import nn

from autograder.proving import Answers
from autograder.tensorflow_setup import keras, tf

answers = Answers()
SAME_LENGTH = "The lists always have the same length, so `strict` changes nothing."


def apply(optimizer, tape, loss, variables):
    optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))


# input_gradient


@answers.right("input_gradient")
def copies_x_into_a_variable(model, loss_fn, x, y):
    x = tf.Variable(x)
    with tf.GradientTape() as tape:
        loss = loss_fn(y, model(x))
    return tape.gradient(loss, [x])[0]


@answers.right("input_gradient")
def uses_a_graph_and_no_tape(model, loss_fn, x, y):
    return tf.function(lambda x: tf.gradients(loss_fn(y, model(x)), x)[0])(x)


def input_gradient_with(model, loss_fn, x, y, slip):
    with tf.GradientTape() as tape:
        if slip == "watches the weights":
            tape.watch(model.trainable_variables)
        if slip not in ("never watches", "watches late"):
            tape.watch(x)
        output = model(x, training=slip == "trains")
        if slip == "uses predict":
            output = model.predict(x, verbose=0)
        if slip == "watches late":
            tape.watch(x)
        if slip not in ("finishes outside", "has its own loss"):
            loss = loss_fn(output, y) if slip == "swaps" else loss_fn(y, output)
        if slip == "has its own loss":
            loss = tf.reduce_mean((y - output) ** 2)
    if slip == "finishes outside":
        loss = loss_fn(y, output)
    if slip == "asks backwards":
        return tape.gradient(x, loss)
    if slip in ("freezes", "thaws"):
        model.trainable = False
        model.trainable = slip == "thaws"
    gradient = tape.gradient(output if slip == "forgets the loss" else loss, x)
    return {"returns NumPy": np.asarray, "returns nothing": lambda _: None}.get(slip, lambda g: g)(gradient)


for slip, mistake in {
    "never watches": "input-not-watched",
    "watches late": "input-not-watched",
    "watches the weights": "watched-a-variable",
    "finishes outside": "outside-the-tape",
    "swaps": "arguments-swapped",
    "forgets the loss": "gradient-of-output",
    "trains": "in-training-mode",
    "uses predict": "used-predict",
    "has its own loss": "loss-fn-not-used",
    "thaws": "input-changed",
    "freezes": "input-changed",
    "asks backwards": None,
    "returns NumPy": "result-is-python-value",
    "returns nothing": None,
}.items():
    answers.wrong("input_gradient", mistake)(partial(input_gradient_with, slip=slip))

answers.equivalent("input_gradient", "-> loss = loss_fn(y, model(x))", reason="Inference is the default mode.")


# gradient_penalty


@answers.right("gradient_penalty")
def uses_one_persistent_tape(critic, x, weight):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        scores = critic(x, training=True)
        lengths = tf.sqrt(tf.reduce_sum(tf.square(tape.gradient(scores, x)), axis=-1) + 1e-12)
        loss = tf.reduce_mean(scores[:, 0] + weight * tf.square(lengths - 1))
    return [loss, tuple(tape.gradient(loss, critic.trainable_weights))]


@answers.right("gradient_penalty")
def scales_the_gradient_of_the_mean(critic, x, weight):
    x = tf.Variable(x)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            mean = tf.reduce_mean(critic(x))
        slopes = inner.gradient(mean, x) * x.shape[0]
        loss = mean + weight * tf.reduce_mean((tf.norm(slopes, axis=1) - 1) ** 2)
    return loss, outer.gradient(loss, critic.trainable_variables)


def gradient_penalty_with(critic, x, weight, slip):
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            if slip != "never watches":
                (outer if slip == "watches on the outer tape" else inner).watch(x)
            scores = critic(x)
        lengths = tf.norm(inner.gradient(scores, x), axis=1)
        penalty = (lengths - 1) ** 2 if slip == "takes no mean" else tf.reduce_mean((lengths - 1) ** 2)
        loss = tf.reduce_mean(scores) + weight * penalty
    if slip == "finishes outside":
        loss = tf.reduce_mean(scores) + weight * penalty
    return loss, (inner if slip == "asks the inner tape again" else outer).gradient(loss, critic.trainable_variables)


for slip, mistake in {
    "never watches": "input-not-watched",
    "asks the inner tape again": "tape-used-twice",
    "finishes outside": "outside-the-tape",
    "watches on the outer tape": "used-none",
    "takes no mean": "loss-not-scalar",
}.items():
    answers.wrong("gradient_penalty", mistake)(partial(gradient_penalty_with, slip=slip))


@answers.wrong("gradient_penalty", "penalty-has-no-gradient")
def uses_two_tapes_in_a_row(critic, x, weight):
    with tf.GradientTape() as tape:
        tape.watch(x)
        scores = critic(x)
    slopes = tape.gradient(scores, x)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(critic(x)) + weight * tf.reduce_mean((tf.norm(slopes, axis=1) - 1) ** 2)
    return loss, tape.gradient(loss, critic.trainable_variables)


# make_train_step


@answers.right("make_train_step")
def has_a_signature_and_builds_the_optimizer(model, optimizer, loss_fn, loss_metric):
    model(tf.zeros((1, *model.input_shape[1:])))
    if not optimizer.built:
        optimizer.build(model.trainable_variables)

    def step(x, y):
        with tf.GradientTape() as tape:
            total = tf.add_n([loss_fn(y, model(x, training=True)), *model.losses])
        optimizer.apply(tape.gradient(total, model.trainable_weights), model.trainable_weights)
        loss_metric(tf.fill([tf.shape(x)[0]], total))
        return total

    return tf.function(step, input_signature=[tf.TensorSpec(model.input_shape), tf.TensorSpec(model.output_shape)])


@answers.right("make_train_step")
def uses_no_tape_and_a_static_size(model, optimizer, loss_fn, loss_metric):
    @tf.function
    def step(x, y):
        total = loss_fn(y, model(x, training=True))
        for penalty in model.losses:
            total += penalty
        variables = model.trainable_variables
        optimizer.apply(tf.gradients(total, [variable.value for variable in variables]), variables)
        loss_metric.update_state(total, len(x))
        return total

    return step


@answers.wrong("make_train_step", "frozen-layer-trains")
def hands_over_all_the_variables(model, optimizer, loss_fn, loss_metric):
    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            total = loss_fn(y, model(x, training=True)) + sum(model.losses)
        apply(optimizer, tape, total, model.variables)  # Keras skips the moving statistics, but not a frozen layer.
        loss_metric.update_state(total, sample_weight=x.shape[0])
        return total

    return step


latest = {}


def make_train_step_with(model, optimizer, loss_fn, loss_metric, slip):
    own = latest if slip == "keeps the model in a global" else {}
    own["model"] = model

    def step(x, y):
        model = own["model"]
        early = sum(model.losses)
        with tf.GradientTape() as tape:
            output = model(x) if slip == "omits the flag" else model(x, training=True)
            loss = loss_fn(output, y) if slip == "swaps" else loss_fn(y, output)
            if slip == "uses add_n":
                total = loss + tf.add_n(model.losses)
            else:
                mean = sum(model.losses) / max(len(model.losses), 1) if slip == "averages the penalties" else 0
                wrong = {"reads penalties first": early, "has no penalties": 0, "averages the penalties": mean}
                total = loss + wrong.get(slip, sum(model.losses))
        if slip == "adds penalties outside":
            total = loss + tf.reduce_sum(model.losses)
        if slip == "swaps the pairs":
            optimizer.apply_gradients((v, tf.ones(v.shape)) for v in model.trainable_variables)
        elif slip == "names no variables":
            optimizer.apply(tape.gradient(total, model.trainable_variables))
        elif slip != "never updates":
            apply(optimizer, tape, loss if slip == "differentiates the bare loss" else total, model.trainable_variables)
        if slip == "resets the metric":
            loss_metric.reset_state()
        size = {"has no weight": None, "loses the size": x.shape[0], "counts values": tf.size(x)}.get(
            slip, tf.shape(x)[0]
        )
        loss_metric.update_state(loss if slip == "records the bare loss" else total, sample_weight=size)
        if slip == "runs the model again":
            model(x, training=True)
        if slip == "returns the metric":
            return loss_metric.result()
        return total.numpy() if slip == "calls numpy" else loss if slip == "returns the bare loss" else total

    return step if slip == "is not traced" else tf.function(step, reduce_retracing=slip == "loses the size")


for slip, mistake in {
    "is not traced": "not-traced",
    "omits the flag": "not-in-training-mode",
    "swaps": "arguments-swapped",
    "has no penalties": "penalties-left-out",
    "reads penalties first": "penalties-too-early",
    "differentiates the bare loss": "penalties-off-the-tape",
    "adds penalties outside": "outside-the-tape",
    "uses add_n": "empty-add-n",
    "never updates": "no-update",
    "has no weight": "metric-not-weighted",
    "loses the size": "metric-not-weighted",
    "resets the metric": "metric-reset-in-step",
    "records the bare loss": "metric-without-penalties",
    "calls numpy": "value-while-tracing",
    "keeps the model in a global": "wrong-model-trains",
    "swaps the pairs": "pairs-swapped",
    "names no variables": "variables-not-given",
    "returns the bare loss": "returns-bare-loss",
    "returns the metric": "returns-running-mean",
    "averages the penalties": "penalties-averaged",
    "counts values": "metric-wrong-weight",
    "runs the model again": "ran-again",
}.items():
    answers.wrong("make_train_step", mistake)(partial(make_train_step_with, slip=slip))

answers.equivalent("make_train_step", "swap optimizer.apply_gradients", reason="The total is computed before both.")
answers.equivalent(
    "make_train_step", "-> zip(gradients, model.trainable_variables)", "strict=False", reason=SAME_LENGTH
)


@answers.wrong("make_train_step", "outer-function-traced")
@tf.function
def has_the_decorator_on_the_outside(model, optimizer, loss_fn, loss_metric):
    return lambda x, y: loss_fn(y, model(x, training=True))


# make_val_step


@answers.right("make_val_step")
def relies_on_the_default_mode(model, loss_fn, loss_metric, accuracy_metric):
    @tf.function(reduce_retracing=True)
    def step(x, y):
        output = model(x)
        total = loss_fn(y, output) + tf.reduce_sum(model.losses)
        loss_metric(total, sample_weight=tf.cast(tf.shape(y)[0], tf.float32))
        return total, accuracy_metric(y, output, sample_weight=tf.shape(y)[0])  # Not needed, but harmless.

    return step


@answers.right("make_val_step")
def calls_the_model_twice(model, loss_fn, loss_metric, accuracy_metric):
    def step(x, y):
        accuracy_metric.update_state(y_pred=model(x, training=False), y_true=y)
        total = loss_fn(y, model(x, training=False))
        if model.losses:
            total += tf.add_n(model.losses)
        loss_metric.update_state(tf.repeat(total, len(x)))

    return tf.function(step)


def make_val_step_with(model, loss_fn, loss_metric, accuracy_metric, slip):
    if slip == "freezes":
        model.trainable = False

    @tf.function
    def step(x, y):
        output, size = model(x, training=slip == "trains"), tf.shape(x)[0]
        total = loss_fn(y, output) + sum(model.losses[: {"has no penalties": 0, "adds one penalty": 1}.get(slip)])
        total *= float(size) if slip == "multiplies" else 1.0
        loss_metric.update_state(total, sample_weight=None if slip in ("has no weight", "multiplies") else size)
        if slip == "resets the accuracy":
            accuracy_metric.reset_state()
        if slip != "forgets the accuracy":
            wrong = {"swaps for the accuracy": (output, y), "takes the argmax": (y, tf.argmax(output, 1))}
            accuracy_metric.update_state(
                *wrong.get(slip, (y, tf.nn.softmax(output) if slip == "adds a softmax" else output))
            )

    return step


for slip, mistake in {
    "trains": "in-training-mode",
    "has no penalties": "penalties-left-out",
    "has no weight": "metric-not-weighted",
    "freezes": "input-changed",
    "multiplies": "metric-multiplied",
    "swaps for the accuracy": "arguments-swapped",
    "takes the argmax": "accuracy-of-classes",
    "adds a softmax": "accuracy-of-classes",
    "adds one penalty": "some-penalties-missing",
    "forgets the accuracy": "metric-not-updated",
    "resets the accuracy": "metric-reset-in-step",
}.items():
    answers.wrong("make_val_step", mistake)(partial(make_val_step_with, slip=slip))

answers.equivalent(
    "make_val_step", "output = model(x, training=False) -> output = model(x)", reason="Inference is the default mode."
)
answers.equivalent("make_val_step", "swap loss_metric", reason="The metrics do not depend on each other.")


# fit_loop


@answers.right("fit_loop")
def resets_first_and_after_each_reading(train_step, val_step, metrics, train_data, val_data, epochs):
    history = {}
    for metric in metrics.values():
        metric.reset_state()
    for _ in range(epochs):
        for step, data in [(train_step, train_data), (val_step, val_data)]:
            for batch in data.prefetch(1):
                step(*batch)
        for name, metric in metrics.items():
            history.setdefault(name, []).append(metric.result().numpy().item())
            metric.reset_state()
    return history


@answers.right("fit_loop")
def collects_rows_of_numpy_batches(train_step, val_step, metrics, train_data, val_data, epochs):
    def epoch():
        [metric.reset_state() for metric in metrics.values()]
        [train_step(x=x, y=y) for x, y in train_data.as_numpy_iterator()]
        [val_step(x=x, y=y) for x, y in val_data.as_numpy_iterator()]
        return [float(metric.result()) for metric in metrics.values()]

    return dict(zip(metrics, np.transpose([epoch() for _ in range(epochs)]).tolist(), strict=True))


def fit_loop_with(train_step, val_step, metrics, train_data, val_data, epochs, slip):
    def reset():
        for metric in list(metrics.values())[: 1 if slip == "resets only one" else None]:
            metric.reset_states() if slip == "uses the old name" else metric.reset_state()

    history = dict.fromkeys(metrics, []) if slip == "has one list" else {name: [] for name in metrics}
    val_data = train_data if slip == "validates on the training data" else val_data
    if slip == "makes iterators once":
        train_data, val_data = iter(train_data), iter(val_data)
    for _ in range({"counts from 1": epochs - 1, "returns in the loop": 1}.get(slip, epochs)):
        if slip not in ("never resets", "resets at the end"):
            reset()
        phases = [(train_step, train_data), (val_step, val_data)]
        for step, data in phases[::-1] if slip == "validates first" else phases:
            if slip == "resets before each phase":
                reset()
            for x, y in data.take(len(train_data)) if slip == "counts only the training batches" else data:
                if slip == "resets for each batch":
                    reset()
                step(x, y)
        for name, metric in metrics.items():
            value = {"keeps tensors": tf.identity, "keeps float32": np.float32}.get(slip, float)(metric.result())
            history[name].append(round(value, 4) if slip == "rounds" else value)
        if slip == "resets at the end":
            reset()
    return history


@answers.right("fit_loop")
def traces_the_steps_itself(train_step, val_step, metrics, train_data, val_data, epochs):
    return fit_loop_with(tf.function(train_step), tf.function(val_step), metrics, train_data, val_data, epochs, None)


for slip, mistake in {
    "never resets": "metrics-not-reset",
    "resets only one": "metrics-not-reset",
    "uses the old name": "reset-states",
    "resets at the end": "old-values-kept",
    "resets before each phase": "read-after-reset",
    "resets for each batch": "reset-every-batch",
    "validates first": "validates-first",
    "makes iterators once": "data-used-up",
    "keeps tensors": "result-is-tensor",
    "counts from 1": "wrong-epoch-count",
    "returns in the loop": "wrong-epoch-count",
    "validates on the training data": "wrong-data",
    "has one list": "one-list-for-all",
    "keeps float32": "not-python-numbers",
    "rounds": "results-rounded",
    "counts only the training batches": "batches-skipped",
}.items():
    answers.wrong("fit_loop", mistake)(partial(fit_loop_with, slip=slip))


# trace_once


@answers.right("trace_once")
def makes_the_noise_outside_the_graph(model, features):
    model(tf.zeros((1, features)))
    graph = tf.function(model).get_concrete_function(tf.TensorSpec([None, features]))
    return lambda x, level: graph(x + level * np.random.standard_normal(x.shape).astype("float32"))


@answers.right("trace_once")
def keeps_the_level_in_a_variable(model, features):
    stored, seeds = tf.Variable(0.0), keras.random.SeedGenerator(3)

    @tf.function(input_signature=[tf.TensorSpec([None, features])])
    def graph(x):
        return model(x + keras.random.normal(tf.shape(x), stddev=stored, seed=seeds))

    def predict(x, level):
        stored.assign(level)
        return graph(x)

    return predict


def trace_once_with(model, features, slip):
    def predict(x, level):
        if slip == "uses NumPy's noise":
            noise = np.random.standard_normal(features).astype("float32")
        elif slip == "has an integer seed":
            noise = keras.random.normal(tf.shape(x), seed=1)
        elif slip == "has uniform noise":
            noise = tf.random.uniform(tf.shape(x))
        elif slip == "has truncated noise":
            noise = tf.random.truncated_normal(tf.shape(x))
        else:
            noise = tf.random.normal(
                {"has a static shape": x.shape, "draws one row": [features]}.get(slip, tf.shape(x))
            )
        noise *= {"multiplies by x": x, "scales twice": level}.get(slip, 1.0)
        return model(x) + level * noise if slip == "adds noise to the output" else model(x + level * noise)

    signature = [tf.TensorSpec([None, features]), tf.TensorSpec([1] if slip == "takes the level as a vector" else [])]
    first_level = []

    @tf.function(input_signature=signature[:1])
    def with_outside_level(x):
        return predict(x, first_level[-1])

    plain = tf.function(predict)
    return {
        "is eager": predict,
        "has no signature": plain,
        "converts only the level": lambda x, level: plain(x, tf.constant(level)),
        "wraps in every call": lambda x, level: tf.function(predict)(x, level),
        "reads the level from outside": lambda x, level: first_level.append(level) or with_outside_level(x),
    }.get(slip, tf.function(predict, input_signature=signature))


for slip, mistake in {
    "is eager": "not-traced",
    "has no signature": "retraces-on-numbers",
    "converts only the level": "retraces-on-shapes",
    "wraps in every call": "retraces-always",
    "reads the level from outside": "level-frozen",
    "uses NumPy's noise": "noise-frozen",
    "has an integer seed": "noise-frozen",
    "draws one row": "noise-shared",
    "has a static shape": "static-shape",
    "has uniform noise": "noise-not-standard-normal",
    "has truncated noise": "noise-not-standard-normal",
    "multiplies by x": "noise-multiplied",
    "scales twice": "level-misused",
    "adds noise to the output": "noise-on-output",
    "takes the level as a vector": "signature-does-not-fit",
}.items():
    answers.wrong("trace_once", mistake)(partial(trace_once_with, slip=slip))

answers.equivalent(
    "trace_once", "-> model(x + level * tf.random.normal(tf.shape(x)))", reason="Inference is the default mode."
)
answers.equivalent("trace_once", "-> x - level", reason="Normal noise is symmetric.")


# multitask_step


@answers.right("multitask_step")
def weights_the_gradients(model, optimizer, x, labels, targets, task_weights):
    with tf.GradientTape() as tape:
        logits, estimates = model(x, training=True)
        losses = [
            tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)),
            keras.losses.MeanSquaredError()(targets, estimates),
        ]
    weights = [tf.constant(weight) for weight in task_weights]
    optimizer.apply(tape.gradient(losses, model.trainable_weights, weights), model.trainable_weights)
    return losses


@answers.right("multitask_step")
def goes_through_probabilities(model, optimizer, x, labels, targets, task_weights):
    with tf.GradientTape() as tape:
        logits, estimates = model(x, training=True)
        class_loss = keras.losses.SparseCategoricalCrossentropy()(labels, tf.nn.softmax(logits))
        value_loss = tf.reduce_mean(tf.square(estimates - targets[:, None]))
        total = tf.tensordot(tf.stack([class_loss, value_loss]), task_weights, 1)
    apply(optimizer, tape, total, model.trainable_variables)
    return class_loss, value_loss


def multitask_step_with(model, optimizer, x, labels, targets, task_weights, slip):
    with tf.GradientTape(persistent=True) as tape:
        logits, estimates = model(x, training=slip != "omits the flag")
        class_loss = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
        class_loss = class_loss if slip == "takes no mean" else tf.reduce_mean(class_loss)
        value_loss = tf.reduce_mean((estimates[:, 0] - targets) ** 2)
        terms = [task_weights[0] * class_loss, task_weights[1] * value_loss]
    variables = model.weights if slip == "trains all the weights" else model.trainable_variables
    for loss in {"updates for each task": terms, "adds outside": [sum(terms)]}.get(slip, [terms]):
        apply(optimizer, tape, loss, variables)
    return class_loss, value_loss


for slip, mistake in {
    "adds outside": "outside-the-tape",
    "omits the flag": "not-in-training-mode",
    "takes no mean": "loss-not-scalar",
    "trains all the weights": "frozen-layer-trains",
    "updates for each task": "extra-steps",
}.items():
    answers.wrong("multitask_step", mistake)(partial(multitask_step_with, slip=slip))

answers.equivalent("multitask_step", "-> zip(gradients, model.trainable_variables)", "strict=False", reason=SAME_LENGTH)


# project_conflicts


def flat(tensors):
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)


def shaped(vector, variables):
    parts = tf.split(vector, [int(np.prod(variable.shape)) for variable in variables])
    return [tf.reshape(part, variable.shape) for part, variable in zip(parts, variables, strict=True)]


@answers.right("project_conflicts")
def flattens_and_has_no_branch(task_losses, variables):
    with tf.GradientTape() as first, tf.GradientTape() as second:
        losses = task_losses()
    a, b = flat(first.gradient(losses[0], variables)), flat(second.gradient(losses[1], variables))
    overlap = tf.minimum(tf.tensordot(a, b, 1), 0)
    return shaped(a + b - overlap * (a / (tf.reduce_sum(a * a) + 1e-8) + b / (tf.reduce_sum(b * b) + 1e-8)), variables)


@answers.right("project_conflicts")
def differentiates_a_reweighted_sum(task_losses, variables):
    def gradient(first, second):
        with tf.GradientTape() as tape:
            loss_a, loss_b = task_losses()
            total = first * loss_a + second * loss_b
        return tape.gradient(total, variables)

    a, b = flat(gradient(1, 0)).numpy(), flat(gradient(0, 1)).numpy()
    return gradient(1, 1) if a @ b >= 0 else gradient(1 - a @ b / (a @ a), 1 - a @ b / (b @ b))


@answers.right("project_conflicts")
def returns_float64(task_losses, variables):
    return [tf.cast(part, tf.float64) for part in flattens_and_has_no_branch(task_losses, variables)]


def project_conflicts_with(task_losses, variables, slip):
    with tf.GradientTape(persistent=slip != "has an ordinary tape") as tape:
        losses = task_losses()
    losses = task_losses() if slip == "calls after the tape" else losses
    a, b = (flat(tape.gradient(loss, variables)) for loss in losses)
    overlap = tf.minimum(tf.reduce_sum(a * b), 0)
    return shaped(a + b - overlap * (a / tf.reduce_sum(a * a) + b / tf.reduce_sum(b * b)), variables)


for slip, mistake in {
    "has an ordinary tape": "tape-used-twice",
    "clips and divides": "divides-by-zero",
    "calls after the tape": "used-none",
}.items():
    answers.wrong("project_conflicts", mistake)(partial(project_conflicts_with, slip=slip))

answers.equivalent(
    "project_conflicts", "-> zip(second, first", "-> overlap = dot(b, a)", reason="A dot product is symmetric."
)
answers.equivalent(
    "project_conflicts",
    "-> zip(first, second)",
    "zip(first, second, strict=False)",
    "-> zip(a, b)",
    "zip(a, b, strict=False)",
    reason=SAME_LENGTH,
)


# gan_step


def mean_softplus(scores):
    return tf.reduce_mean(tf.nn.softplus(scores))


@answers.right("gan_step")
def makes_the_fakes_once(generator, discriminator, g_optimizer, d_optimizer, real, noise):
    with tf.GradientTape() as g_tape:
        fake = generator(noise, training=True)
    with tf.GradientTape() as d_tape:
        scores = discriminator(tf.concat([real, fake], 0), training=True)
        d_loss = mean_softplus(-scores[: len(real)]) + mean_softplus(scores[len(real) :])
    apply(d_optimizer, d_tape, d_loss, discriminator.trainable_variables)
    with g_tape:
        g_loss = mean_softplus(-discriminator(fake, training=True))
    apply(g_optimizer, g_tape, g_loss, generator.trainable_variables)


@answers.right("gan_step")
def freezes_and_thaws(generator, discriminator, g_optimizer, d_optimizer, real, noise):
    def cross_entropy(label, x):
        scores = discriminator(x, training=True)
        return keras.losses.BinaryCrossentropy(from_logits=True)(label * tf.ones_like(scores), scores)

    with tf.GradientTape() as tape:
        loss = cross_entropy(1, real) + cross_entropy(0, tf.stop_gradient(generator(noise, training=True)))
    apply(d_optimizer, tape, loss, discriminator.trainable_variables)
    discriminator.trainable = False
    with tf.GradientTape() as tape:
        loss = cross_entropy(1, generator(noise, training=True))
    apply(g_optimizer, tape, loss, generator.trainable_variables)
    discriminator.trainable = True


def gan_step_with(generator, discriminator, g_optimizer, d_optimizer, real, noise, slip):
    training = slip != "omits the flag"
    discriminator.trainable = slip != "freezes first"
    early_fake = generator(noise, training=training)

    def record():
        with tf.GradientTape(persistent=slip != "asks one tape twice") as tape:
            fake = early_fake if slip == "makes fakes off the tape" else generator(noise, training=training)
            scores = discriminator(fake, training=training)
            d_loss = mean_softplus(-discriminator(real, training=training)) + mean_softplus(scores)
            g_loss = mean_softplus(-scores)
            if slip == "takes the logarithm":
                real_scores = discriminator(real, training=True)
                d_loss = mean_softplus(-real_scores) - tf.reduce_mean(tf.math.log(1 - tf.sigmoid(scores)))
            if slip == "takes one mean":
                d_loss = tf.reduce_mean(tf.nn.softplus(-discriminator(real, training=True)) + tf.nn.softplus(scores))
        return tape, {discriminator.name: d_loss, generator.name: g_loss}

    tape = None
    for model, optimizer in [
        (discriminator, d_optimizer),
        (generator, d_optimizer if slip == "shares" else g_optimizer),
    ]:
        if tape is None or slip not in ("records once", "asks one tape twice"):
            tape, losses = record()
        apply(optimizer, tape, losses[model.name], model.trainable_variables)
        if slip == "freezes for good":
            discriminator.trainable = False


for slip, mistake in {
    "shares": "optimizer-shared",
    "freezes for good": "left-frozen",
    "freezes first": "left-frozen",
    "records once": "old-scores",
    "asks one tape twice": "tape-used-twice",
    "makes fakes off the tape": "outside-the-tape",
    "omits the flag": "not-in-training-mode",
    "takes the logarithm": "softplus-overflows",
    "takes one mean": "shapes-do-not-broadcast",
}.items():
    answers.wrong("gan_step", mistake)(partial(gan_step_with, slip=slip))

answers.equivalent("gan_step", "-> zip(gradients, model.trainable_variables)", "strict=False", reason=SAME_LENGTH)


# torch_twin


@answers.right("torch_twin")
def loads_state_dicts_into_blocks(model):
    twin = nn.Sequential()
    for layer in model.layers:
        config, state = layer.get_config(), {v.name: torch.from_numpy(v.numpy()) for v in layer.weights}
        if "units" in config:
            module = nn.Linear(len(state["kernel"]), config["units"], config["use_bias"])
            state["weight"] = state.pop("kernel").T
        else:
            module = nn.BatchNorm1d(len(state["beta"]), config["epsilon"], 1 - config["momentum"])
            state = dict(zip(["weight", "bias", "running_mean", "running_var"], state.values(), strict=True))
        module.load_state_dict(state, strict=False)
        after = {"relu": [nn.ReLU(inplace=True)], "tanh": [nn.Tanh()]}.get(config.get("activation"), [])
        twin.add_module(layer.name, nn.Sequential(module, *after))
    return twin.eval()


@answers.right("torch_twin")
def assigns_new_parameters(model, slip=None):
    modules = []
    for layer in model.layers:
        arrays = [torch.tensor(array) for array in layer.get_weights()]
        if hasattr(layer, "kernel"):
            kernel, linear = arrays[0], nn.Linear(*arrays[0].shape)
            weight = {"copies the kernel": kernel, "reshapes": kernel.reshape(kernel.shape[::-1])}.get(slip, kernel.T)
            linear.weight = nn.Parameter(weight)
            zeros = nn.Parameter(torch.zeros(layer.units)) if slip == "always has a bias" else None
            linear.bias = nn.Parameter(arrays[1]) if layer.use_bias else zeros
            modules.append(linear)
            if layer.activation is not keras.activations.linear and slip != "has no activations":
                modules.append(nn.ReLU() if layer.activation is keras.activations.relu else nn.Tanh())
        else:
            norm = nn.BatchNorm1d(
                len(arrays[0]), eps={"keeps the default eps": 1e-5, "fixes eps": 1e-3}.get(slip, layer.epsilon)
            )
            if slip != "keeps the default momentum":
                norm.momentum = layer.momentum if slip == "copies the momentum" else 1 - layer.momentum
            if slip != "copies only statistics":
                norm.weight, norm.bias = nn.Parameter(arrays[0]), nn.Parameter(arrays[1])
            if slip == "misspells running_var":
                norm.running_mean, norm.running_variance = arrays[2:]
            elif slip != "copies only parameters":
                norm.running_mean, norm.running_var = arrays[2:]
            modules.append(norm)
    return nn.Sequential(*modules).requires_grad_(slip != "is frozen")


for slip, mistake in {
    "copies the kernel": "kernel-not-transposed",
    "reshapes": "kernel-not-transposed",
    "has no activations": "activations-lost",
    "keeps the default eps": "default-epsilon",
    "copies only parameters": "statistics-not-copied",
    "copies the momentum": "momentum-not-flipped",
    "keeps the default momentum": "default-momentum",
    "copies only statistics": "gamma-beta-not-copied",
    "misspells running_var": "statistics-not-copied",
    "always has a bias": "extra-bias",
    "fixes eps": "epsilon-not-copied",
    "is frozen": "parameter-frozen",
}.items():
    answers.wrong("torch_twin", mistake)(partial(assigns_new_parameters, slip=slip))

answers.equivalent(
    "torch_twin", "swap places, values[0]", reason="The list holds the module, whose weights are copied later."
)
answers.equivalent("torch_twin", "-> len(values[1])", reason="gamma and beta have the same length.")
answers.equivalent("torch_twin", "-> for place, value in zip(places, values):", "strict=False", reason=SAME_LENGTH)
