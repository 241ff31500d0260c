"""Turns what Keras 3 and `GradientTape` do into events. Under `tf.function`, it sees the tracing."""

import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from autograder.diagnosis.events import (
    AllPairs,
    MetricUse,
    NotFinite,
    ScoredInTraining,
    TapeCall,
    TapeConstant,
    TapeGradient,
    TapeLoss,
)
from autograder.diagnosis.places import Place, here
from autograder.diagnosis.watching import Watch

_SAME_VALUES = {"Identity", "Cast", "Squeeze", "Reshape", "ExpandDims"}
_SURE = 3  # A trace is seen once, and stands for every step.
_EAGER_LOOKS = 200  # After so many gradients, a loop has shown what it does.


@dataclass
class _Call:
    """A call of a model while a tape is open."""

    model: Any
    place: Place
    flag: bool | None
    modes: list[tuple[str, bool]] = field(default_factory=list)


@dataclass
class _Metric:
    name: str
    place: Place = Place()
    reads: int = 0
    resets: int = 0


def attach(watch: Watch) -> None:
    if int(keras.__version__.partition(".")[0]) < 3 or keras.backend.backend() != "tensorflow":
        watch.log.cannot_check("Keras, unless it is version 3 on TensorFlow.")
    else:
        _Tapes(watch)


def _subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for inner in kind.__subclasses__():
        yield from _subclasses(inner)


def _reads_a_variable(operation: Any, depth: int = 8) -> bool:
    inputs = operation.inputs if depth and operation.type != "StopGradient" else ()
    return operation.type == "ReadVariableOp" or any(_reads_a_variable(one.op, depth - 1) for one in inputs)


def _key(variable: Any) -> int:
    return id(getattr(variable, "_value", variable))


class _Tapes:
    def __init__(self, watch: Watch) -> None:
        import tensorflow as tf
        from keras.src.optimizers.base_optimizer import BaseOptimizer
        from tensorflow.python.eager import record
        from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

        self._tf, self._is_recording, self._watch, self._log = tf, record.could_possibly_record, watch, watch.log
        self._depth = 0
        self._call: _Call | None = None
        self._calls: list[_Call] = []
        self._off_the_tape: dict[int, Place] = {}
        self._read_penalties = self._in_metric = False
        self._logits: Any = None
        self._in_training: tuple[Any, Place] | None = None
        self._optimizers: dict[int, tuple[Any, int, Place]] = {}
        self._metrics: weakref.WeakKeyDictionary[Any, _Metric] = weakref.WeakKeyDictionary()
        self._all_metrics: list[_Metric] = []
        self._counted, self._is_watched = 0, record.should_record_backprop
        self._output: Any = None
        self._added: dict[Place, float] = {}
        self._around(keras.layers.Layer, "__call__", self._layer)
        for kind in (keras.layers.Dropout, keras.layers.GaussianDropout, keras.layers.BatchNormalization):
            self._around(kind, "call", self._by_mode)
        self._losses = keras.layers.Layer.losses.fget
        watch.replace(keras.layers.Layer, "losses", property(self._penalties))
        self._around(tf.GradientTape, "__enter__", self._open)
        self._around(tf.GradientTape, "gradient", self._gradient)
        for home in ("keras.src.backend.tensorflow.nn", "keras.src.backend.tensorflow.ops.nn"):  # It has moved.
            if "_get_logits" in vars(sys.modules.get(home, sys)):
                self._around(sys.modules[home], "_get_logits", self._loss)
        self._around(tf.Tensor, "__add__", self._add)
        self._around(tf.Tensor, "__sub__", self._subtract)
        self._around(BaseOptimizer, "apply", self._apply)
        if watch.limit is not None:
            self._around(Function, "__call__", self._then_count)
        for kind in set(_subclasses(keras.metrics.Metric)):
            for name, wrapper in (("result", self._result), ("reset_state", self._reset), ("__call__", self._update)):
                if name in vars(kind):
                    self._around(kind, name, wrapper)
        watch.summaries.append(self._summarise)

    def _around(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._watch.around(owner, name, wrapper)
        getattr(owner, name).autograph_info__ = None  # AutoGraph leaves such a function as it is.

    def _is_looking(self) -> bool:
        return self._log.backwards < _EAGER_LOOKS or self._log.backwards % 50 == 0 or not self._tf.executing_eagerly()

    def _open(self, original: Callable, tape: Any) -> Any:
        if not self._is_recording():
            self._calls = []
        return original(tape)

    def _penalties(self, layer: Any) -> Any:
        self._read_penalties |= self._is_recording()
        return self._losses(layer)

    def _layer(self, original: Callable, layer: Any, *args: Any, **kwargs: Any) -> Any:
        is_outermost = not self._depth and self._is_looking()
        if is_outermost:
            self._call = _Call(
                layer, here(), kwargs.get("training", next((one for one in args if type(one) is bool), None))
            )
        self._depth += 1
        try:
            output = original(layer, *args, **kwargs)
        finally:
            self._depth -= 1
        if isinstance(layer, keras.layers.Dense):
            self._logits = output if layer.activation is keras.activations.linear else None
        if is_outermost:
            self._watch.safely(self._note_call, output)
        return output

    def _note_call(self, output: Any) -> None:
        call, self._call = self._call, None
        if call is None or any(isinstance(one, keras.KerasTensor) for one in keras.tree.flatten(output)):
            return
        if self._is_recording():
            self._calls, self._output = [*self._calls[-50:], call], output
        else:
            self._off_the_tape |= {_key(variable): call.place for variable in call.model.trainable_variables}
            self._in_training = (output, call.place) if any(is_on for _, is_on in call.modes) else None

    def _by_mode(self, original: Callable, layer: Any, *args: Any, **kwargs: Any) -> Any:
        matters = getattr(layer, "rate", 1) > 0 and layer.trainable
        if self._call and matters:
            training = kwargs.get("training", args[1] if len(args) > 1 else False)
            self._call.modes.append((type(layer).__name__, training is not False and training is not None))
        return original(layer, *args, **kwargs)

    def _operands(self, one: Any, other: Any) -> list[Any]:
        """What the tape does not follow, and what it does. Empty unless there is one of each."""
        if self._depth or not (isinstance(other, self._tf.Tensor) and self._is_recording() and self._is_looking()):
            return []
        pair = sorted([one, other], key=lambda tensor: self._is_watched([tensor]))
        return pair if self._is_watched(pair[1:]) and not self._is_watched(pair[:1]) else []

    def _add(self, original: Callable, one: Any, other: Any) -> Any:
        if (pair := self._operands(one, other)) and all(tensor.shape.rank == 0 for tensor in pair):
            if hasattr(pair[0], "numpy"):  # A constant that changes from step to step was computed from something.
                before, self._added[place] = self._added.get(place := here()), float(pair[0])
                self._log.add(TapeConstant(place), int(before not in (None, self._added[place])))
            elif _reads_a_variable(pair[0].op):
                self._log.add(TapeConstant(here()), _SURE)
        return original(one, other)

    def _subtract(self, original: Callable, one: Any, other: Any) -> Any:
        if (pair := self._operands(one, other)) and pair[1] is self._output and pair[0].shape.rank == 1:
            size = pair[0].shape[0]
            if pair[1].shape.rank == 2 and list(pair[1].shape) == [size, 1] and size != 1:
                self._log.add(AllPairs(here(), size or 0, in_loss=True, is_target=True))
        return original(one, other)

    def _gradient(self, original: Callable, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = original(tape, target, sources, *args, **kwargs)
        if self._is_looking():
            self._watch.safely(self._note_gradients, self._tf.nest.flatten(sources), self._tf.nest.flatten(gradients))
        self._log.backwards += 1
        return gradients

    def _note_gradients(self, sources: list[Any], gradients: list[Any]) -> None:
        place, asked = here(), set(map(_key, sources))
        on_tape = {_key(variable) for call in self._calls for variable in call.model.variables}
        for source, gradient in zip(sources, gradients, strict=False):
            if isinstance(source, keras.Variable | self._tf.Variable):
                off = self._off_the_tape.get(_key(source))
                ran: Any = "on the tape" if _key(source) in on_tape else "off the tape" if off else "never"
                name = getattr(source, "path", source.name)
                self._log.add(TapeGradient(place, name, gradient is None, ran, off if ran == "off the tape" else None))
        for call in self._calls:
            variables = [variable for variable in call.model.trainable_variables if _key(variable) in asked]
            same = [is_on for other in self._calls if other.model is call.model for _, is_on in other.modes]
            if variables:
                has_penalties = any(variable.regularizer for variable in variables) or any(
                    layer._losses for layer in call.model._flatten_layers()
                )
                idle = call.modes[0][0] if call.modes and not any(same) else ""
                flag = call.flag if call.flag is None else call.flag is not False
                self._log.add(TapeCall(call.place, idle, flag, has_penalties, self._read_penalties))

    def _loss(self, original: Callable, output: Any, from_logits: bool, *args: Any) -> Any:
        result = original(output, from_logits, *args)
        if self._is_looking() and result[0] is output:  # Otherwise Keras has found the logits by itself.
            self._watch.safely(self._note_loss, output, from_logits, args[0])
        self._note_scoring([output])
        return result

    def _note_loss(self, output: Any, from_logits: bool, activation: str) -> None:
        if hasattr(output, "numpy"):
            values = output.numpy().astype(float)
            is_unit = bool(((values >= -1e-4) & (values <= 1 + 1e-4)).all())
            sums_to_one = activation == "Softmax" and values.shape[-1] > 1 and np.allclose(values.sum(-1), 1, atol=1e-3)
            is_logits, is_probabilities = not is_unit and not np.isnan(values).any(), is_unit and sums_to_one
        else:
            while output is not self._logits and output.op.type in _SAME_VALUES:
                output = output.op.inputs[0]
            is_logits, is_probabilities = output is self._logits, output.op.type == activation
        if is_logits or is_probabilities:
            self._log.add(TapeLoss(here(), "logits" if is_logits else "probabilities", bool(from_logits)))

    def _note_scoring(self, values: Any) -> None:
        if self._in_training and not self._is_recording() and any(one is self._in_training[0] for one in values):
            self._log.add(ScoredInTraining(self._in_training[1]))

    def _apply(self, original: Callable, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if id(optimizer) not in self._optimizers and not hasattr(optimizer, "inner_optimizer"):
            with self._tf.init_scope():
                self._optimizers[id(optimizer)] = optimizer, int(optimizer._iterations.numpy()), here()
        self._off_the_tape = {}
        result = original(optimizer, *args, **kwargs)
        return self._then_count(lambda: result) if self._watch.limit is not None else result

    def _then_count(self, original: Callable, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._tf.executing_eagerly():
            self._count()
            self._watch.stop_if_enough()
        return result

    def _count(self) -> None:
        """A traced step runs without us, so the optimizers' own counters are read."""
        total = sum(int(one._iterations.numpy()) - began for one, began, _ in self._optimizers.values())
        self._log.updates, self._counted = self._log.updates + total - self._counted, total

    def _metric(self, metric: Any) -> _Metric:
        if metric not in self._metrics:
            self._metrics[metric] = _Metric(metric.name)
            self._all_metrics = [*self._all_metrics[-199:], self._metrics[metric]]
        return self._metrics[metric]

    def _update(self, original: Callable, metric: Any, *args: Any, **kwargs: Any) -> Any:
        self._note_scoring(args)
        before, self._in_metric = self._in_metric, True  # It returns the running result, which is seldom read.
        try:
            return original(metric, *args, **kwargs)
        finally:
            self._in_metric = before

    def _result(self, original: Callable, metric: Any) -> Any:
        if not (self._in_metric or isinstance(metric, keras.metrics.Sum)) and self._tf.executing_eagerly():
            record, place = self._metric(metric), here()
            record.reads += record.place == place or not record.reads
            record.place = record.place if record.reads > 1 else place
        return self._update(original, metric)

    def _reset(self, original: Callable, metric: Any) -> Any:
        self._metric(metric).resets += 1
        return original(metric)

    def _summarise(self) -> None:
        self._count()
        for one in self._all_metrics:
            self._log.add(MetricUse(one.place, one.name, one.reads, one.resets))
        for optimizer, _, place in self._optimizers.values():
            for variable in getattr(optimizer, "_trainable_variables", ()):
                if not np.isfinite(np.asarray(variable.numpy(), float)).all():
                    name = getattr(variable, "path", variable.name)
                    self._log.add(NotFinite(place, "Some operation", "forward", f"the weights (`{name}`)"))
                    break
        if self._log.backwards and self._optimizers:
            self._log.cannot_check("In TensorFlow: most shapes, schedules, and the operation that first makes a NaN.")
