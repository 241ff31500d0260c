"""What makes lesson 7's checks quick changes no result."""

import linecache

import numpy as np
import pytest

from autograder.checking.running import judge
from autograder.lessons.gradient_tape import trace_once
from autograder.lessons.gradient_tape.networks import QuickMean
from autograder.lessons.gradient_tape.steps import _Accuracy
from autograder.tensorflow_setup import keras, tf

SCORES = [[0.1, 2.0, -1.0], [3.0, 3.0, 0.0], [0.0, 1.0, 5.0], [4.0, 1.0, 0.0]]


def after_two_updates(metric, arguments, traced):
    def update():
        metric.update_state(*arguments)

    step = tf.function(update, autograph=False) if traced else update
    step()
    step()
    return [float(metric.total.numpy()), float(metric.count.numpy()), float(metric.result())]


@pytest.mark.parametrize("traced", [False, True])
def test_the_mean(traced):
    for value in [2.5, 3, tf.constant(2.5), tf.constant(2.5, tf.float64), tf.constant([1.0, 4.0]), np.float32(2.5)]:
        for weight in [None, 0, 7, 0.5, tf.constant(7), tf.constant(7, tf.int64)]:
            ours, theirs = (
                after_two_updates(kind(), (value, weight), traced) for kind in (QuickMean, keras.metrics.Mean)
            )
            assert ours == pytest.approx(theirs), (value, weight)


@pytest.mark.parametrize("traced", [False, True])
def test_the_accuracy(traced):
    labels = tf.constant([1, 0, 2, 1], tf.int64)
    for y in [labels, labels[:, None], tf.cast(labels, tf.float32)]:
        for weight in [None, 4]:
            metrics = _Accuracy(counts=True), keras.metrics.SparseCategoricalAccuracy()
            ours, theirs = (after_two_updates(one, (y, tf.constant(SCORES), weight), traced) for one in metrics)
            assert ours == pytest.approx(theirs) and ours[2] == 0.75, (y, weight)


FAILS_IN_THE_GRAPH = """def trace_once(model, features):
    def pick(x, column):
        return tf.gather(x, column, axis=1)

    @tf.function(input_signature=[tf.TensorSpec([None, features]), tf.TensorSpec([])])
    def predict(x, level):
        far = tf.cast(level, tf.int32) + 99
        first = pick(x, far * {})
        second = pick(x, far * {})
        return model(x, training=False) + (first + second)[:, None]

    return predict
"""


@pytest.mark.parametrize(("factors", "line"), [((1, 0), "line 8, in predict"), ((0, 1), "line 9, in predict")])
def test_an_error_in_a_running_graph_shows_the_lines_that_made_its_operation(factors, line):
    source, names = FAILS_IN_THE_GRAPH.format(*factors), {"tf": tf, "__name__": __name__}
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file := f"<cell {factors}>")
    exec(compile(source, file, "exec"), names)
    finding = judge("07_gradient_tape", trace_once, names, 0).finding
    assert "is not in [0," in finding.evidence
    assert [place.partition(":")[0] for place in finding.code] == [line, "line 3, in pick"]
