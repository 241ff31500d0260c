"""Answers to 07_gradient_tape whose verdict is known. They were written to test the checks.

Most wrong answers differ from a right one in a single place. A function with a `slip` argument holds them all.
"""

from functools import partial

import numpy as np
import torch
from torch import nn

from autograder.proving import Answers
from autograder.tensorflow_setup import keras, tf

answers = Answers()


def add_slips(exercise, function, slips):
    """`slips` gives, for each value of `slip`, the mistake that it must get."""
    for slip, mistake in slips.items():
        answer = partial(function, slip=slip)
        answer.__name__ = f"{exercise} that {slip}"
        answers.wrong(exercise, mistake)(answer)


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


def input_gradient(model, loss_fn, x, y, slip):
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
        if slip != "finishes outside":
            loss = loss_fn(output, y) if slip == "swaps" else loss_fn(y, output)
        if slip == "adds the penalties":
            loss += sum(model.losses)
    if slip == "finishes outside":
        loss = loss_fn(y, output)
    if slip == "asks backwards":
        return tape.gradient(x, loss)
    model.trainable = slip != "freezes"
    gradient = tape.gradient(output if slip == "forgets the loss" else loss, x)
    return {"returns NumPy": np.asarray, "returns nothing": lambda _: None}.get(slip, lambda g: g)(gradient)


add_slips(
    "input_gradient",
    input_gradient,
    {
        "never watches": "input-not-watched",
        "watches late": "input-not-watched",
        "watches the weights": "watched-a-variable",
        "finishes outside": "outside-the-tape",
        "swaps": "arguments-swapped",
        "forgets the loss": "gradient-of-output",
        "trains": "in-training-mode",
        "uses predict": "used-predict",
        "adds the penalties": "penalties-added",
        "freezes": "input-changed",
        "asks backwards": None,
        "returns NumPy": None,
        "returns nothing": None,
    },
)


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


def gradient_penalty(critic, x, weight, slip):
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            if slip != "never watches":
                (outer if slip == "watches on the outer tape" else inner).watch(x)
            scores = critic(x)
            target = tf.reduce_mean(scores) if slip == "starts from the mean" else scores
        slopes = inner.gradient(target, x)
        lengths = tf.norm(slopes, axis={"takes one norm": None, "takes the columns": 0}.get(slip, 1))
        lengths = {"has no root": lengths**2, "goes through NumPy": lengths.numpy()}.get(slip, lengths)
        penalty = tf.reduce_mean((lengths - 1) ** 2)
        loss = tf.reduce_mean(scores) + (1 if slip == "forgets the weight" else weight) * penalty
    if slip == "finishes outside":
        loss = tf.reduce_mean(scores) + weight * penalty
    return loss, (inner if slip == "asks the inner tape again" else outer).gradient(loss, critic.trainable_variables)


add_slips(
    "gradient_penalty",
    gradient_penalty,
    {
        "never watches": "input-not-watched",
        "starts from the mean": "slopes-of-the-mean",
        "takes one norm": "one-norm-for-the-batch",
        "asks the inner tape again": "tape-used-twice",
        "finishes outside": "outside-the-tape",
        "watches on the outer tape": "used-none",
        "takes the columns": "norm-of-columns",
        "has no root": "squared-length",
        "goes through NumPy": "penalty-has-no-gradient",
        "forgets the weight": None,
    },
)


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


@answers.right("make_train_step")
def hands_over_all_the_variables(model, optimizer, loss_fn, loss_metric):
    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            total = loss_fn(y, model(x, training=True)) + sum(model.losses)
        apply(optimizer, tape, total, model.variables)  # Keras warns about the moving statistics, and skips them.
        loss_metric.update_state(total, sample_weight=x.shape[0])
        return total

    return step


latest = {}


def make_train_step(model, optimizer, loss_fn, loss_metric, slip):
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
                total = loss + {"reads penalties first": early, "has no penalties": 0}.get(slip, sum(model.losses))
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
        size = {"has no weight": None, "loses the size": x.shape[0]}.get(slip, tf.shape(x)[0])
        loss_metric.update_state(loss if slip == "records the bare loss" else total, sample_weight=size)
        return total.numpy() if slip == "calls numpy" else loss if slip == "returns the bare loss" else total

    return step if slip == "is not traced" else tf.function(step, reduce_retracing=slip == "loses the size")


add_slips(
    "make_train_step",
    make_train_step,
    {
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
        "names no variables": None,
        "returns the bare loss": None,
    },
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


def make_val_step(model, loss_fn, loss_metric, accuracy_metric, slip):
    model.trainable = slip != "freezes"

    @tf.function
    def step(x, y):
        output, size = model(x, training=slip == "trains"), tf.shape(x)[0]
        total = loss_fn(y, output) + (0 if slip == "has no penalties" else sum(model.losses))
        total *= float(size) if slip == "multiplies" else 1.0
        loss_metric.update_state(total, sample_weight=None if slip in ("has no weight", "multiplies") else size)
        if slip == "resets the accuracy":
            accuracy_metric.reset_state()
        if slip != "forgets the accuracy":
            wrong = {"swaps for the accuracy": (output, y), "takes the argmax": (y, tf.argmax(output, 1))}
            accuracy_metric.update_state(*wrong.get(slip, (y, output)))

    return step


add_slips(
    "make_val_step",
    make_val_step,
    {
        "trains": "in-training-mode",
        "has no penalties": "penalties-left-out",
        "has no weight": "metric-not-weighted",
        "freezes": "input-changed",
        "multiplies": "metric-multiplied",
        "swaps for the accuracy": "arguments-swapped",
        "takes the argmax": "accuracy-of-classes",
        "forgets the accuracy": "metric-not-updated",
        "resets the accuracy": "metric-reset-in-step",
    },
)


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


@answers.right("fit_loop")
def traces_the_steps_itself(train_step, val_step, metrics, train_data, val_data, epochs):
    return fit_loop(tf.function(train_step), tf.function(val_step), metrics, train_data, val_data, epochs, None)


def fit_loop(train_step, val_step, metrics, train_data, val_data, epochs, slip):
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
            for x, y in data:
                if slip == "resets for each batch":
                    reset()
                step(x, y)
        for name, metric in metrics.items():
            convert = {"keeps tensors": tf.identity, "keeps float32": np.float32}.get(slip, float)
            history[name].append(convert(metric.result()))
        if slip == "resets at the end":
            reset()
    return history


add_slips(
    "fit_loop",
    fit_loop,
    {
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
        "keeps float32": None,
    },
)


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


def trace_once(model, features, slip):
    def predict(x, level):
        if slip == "uses NumPy's noise":
            noise = np.random.standard_normal(features).astype("float32")
        elif slip == "has an integer seed":
            noise = keras.random.normal(tf.shape(x), seed=1)
        elif slip == "has uniform noise":
            noise = tf.random.uniform(tf.shape(x))
        else:
            noise = tf.random.normal(
                {"has a static shape": x.shape, "draws one row": [features]}.get(slip, tf.shape(x))
            )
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


add_slips(
    "trace_once",
    trace_once,
    {
        "is eager": "not-traced",
        "has no signature": "retraces-on-numbers",
        "converts only the level": "retraces-on-shapes",
        "wraps in every call": "retraces-always",
        "reads the level from outside": "level-frozen",
        "uses NumPy's noise": "noise-frozen",
        "has an integer seed": "noise-frozen",
        "draws one row": "noise-shared",
        "has a static shape": "static-shape",
        "has uniform noise": None,
        "adds noise to the output": "noise-on-output",
        "takes the level as a vector": "signature-does-not-fit",
    },
)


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


def multitask_step(model, optimizer, x, labels, targets, task_weights, slip):
    first, second = {"ignores the weights": (1, 1), "swaps the weights": task_weights[::-1]}.get(slip, task_weights)
    with tf.GradientTape() as tape:
        logits, estimates = model(x, training=slip != "omits the flag")
        loss_fn = keras.losses.SparseCategoricalCrossentropy(from_logits=slip != "forgets from_logits")
        class_loss = loss_fn(labels, tf.nn.softmax(logits) if slip == "adds a softmax" else logits)
        errors = (estimates if slip == "broadcasts" else estimates[:, 0]) - targets
        value_loss = (tf.reduce_sum if slip == "sums the errors" else tf.reduce_mean)(errors**2)
        total = first * class_loss + second * value_loss
    if slip == "weights outside":
        total = first * class_loss + second * value_loss
    apply(optimizer, tape, total, model.trainable_variables)
    if slip == "returns them backwards":
        return value_loss, class_loss
    return (first * class_loss, second * value_loss) if slip == "returns weighted losses" else (class_loss, value_loss)


add_slips(
    "multitask_step",
    multitask_step,
    {
        "broadcasts": "all-pairs",
        "forgets from_logits": "logits-as-probabilities",
        "adds a softmax": "softmax-twice",
        "ignores the weights": "task-weights-ignored",
        "swaps the weights": "task-weights-swapped",
        "returns weighted losses": "returns-weighted-losses",
        "weights outside": "outside-the-tape",
        "omits the flag": "not-in-training-mode",
        "returns them backwards": "losses-swapped",
        "sums the errors": None,
    },
)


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
    return shaped(
        a + b - overlap * (a / (tf.reduce_sum(a * a) + 1e-12) + b / (tf.reduce_sum(b * b) + 1e-12)), variables
    )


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


def project_conflicts(task_losses, variables, slip):
    def without(a, b):
        overlap = tf.reduce_sum(a * b)
        if slip == "clips and divides":
            return a - tf.minimum(overlap, 0) / tf.reduce_sum(b * b) * b
        if slip == "only adds" or (overlap >= 0 and slip != "has no condition"):
            return a
        return (
            a
            - overlap
            / tf.norm(a if slip == "swaps the divisors" else b) ** (1 if slip == "forgets the square" else 2)
            * b
        )

    with tf.GradientTape(persistent=slip != "has an ordinary tape") as tape:
        losses = task_losses()
    losses = task_losses() if slip == "calls after the tape" else losses
    a, b = (tape.gradient(loss, variables) for loss in losses)
    if slip == "takes each variable alone":
        return [without(p, q) + without(q, p) for p, q in zip(a, b, strict=True)]
    a, b = flat(a), flat(b)
    new_a = without(a, b)
    if slip == "overwrites a but keeps the dot product":
        overlap = tf.minimum(tf.reduce_sum(a * b), 0)
        return shaped(new_a + b - overlap * tf.math.divide_no_nan(new_a, tf.reduce_sum(new_a**2)), variables)
    total = new_a + without(b, new_a if slip == "overwrites a" else a)
    return shaped(total / 2 if slip == "takes the mean" else total, variables)


add_slips(
    "project_conflicts",
    project_conflicts,
    {
        "has an ordinary tape": "tape-used-twice",
        "only adds": "never-projects",
        "has no condition": "always-projects",
        "takes each variable alone": "projects-per-variable",
        "overwrites a": "projects-only-one",
        "forgets the square": "norm-not-squared",
        "clips and divides": "divides-by-zero",
        "overwrites a but keeps the dot product": "uses-changed-gradient",
        "swaps the divisors": "divisors-swapped",
        "calls after the tape": "used-none",
        "takes the mean": None,
    },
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


def gan_step(generator, discriminator, g_optimizer, d_optimizer, real, noise, slip):
    training = slip != "omits the flag"
    discriminator.trainable = slip != "freezes first"
    early_fake = generator(noise, training=training)

    def record():
        with tf.GradientTape(persistent=slip != "asks one tape twice") as tape:
            fake = early_fake if slip == "makes fakes off the tape" else generator(noise, training=training)
            scores = discriminator(fake, training=training)
            d_loss = mean_softplus(-discriminator(real, training=training)) + mean_softplus(scores)
            g_loss = -mean_softplus(scores) if slip == "has the minus outside" else mean_softplus(-scores)
            g_loss = mean_softplus(scores) if slip == "forgets the minus" else g_loss
            d_loss = d_loss / 2 if slip == "halves a loss" else d_loss
        return tape, {discriminator.name: d_loss, generator.name: g_loss}

    optimizers = {"shares": [d_optimizer] * 2, "swaps": [g_optimizer, d_optimizer]}.get(
        slip, [d_optimizer, g_optimizer]
    )
    turns = list(zip([discriminator, generator], optimizers, strict=True))
    tape = None
    for model, optimizer in turns[::-1] if slip == "starts with the generator" else turns:
        if tape is None or slip not in ("records once", "asks one tape twice"):
            tape, losses = record()
        apply(optimizer, tape, losses[model.name], model.trainable_variables)
        if slip == "freezes for good":
            discriminator.trainable = False


add_slips(
    "gan_step",
    gan_step,
    {
        "shares": "optimizer-shared",
        "swaps": "optimizers-swapped",
        "freezes for good": "left-frozen",
        "freezes first": "left-frozen",
        "records once": "old-scores",
        "asks one tape twice": "tape-used-twice",
        "starts with the generator": "generator-first",
        "makes fakes off the tape": "outside-the-tape",
        "omits the flag": "not-in-training-mode",
        "forgets the minus": "generator-lowers-scores",
        "has the minus outside": "minus-outside-softplus",
        "halves a loss": None,
    },
)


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
            norm = nn.BatchNorm1d(len(arrays[0]), eps=1e-5 if slip == "keeps the default eps" else layer.epsilon)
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


add_slips(
    "torch_twin",
    assigns_new_parameters,
    {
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
        "is frozen": None,
    },
)
