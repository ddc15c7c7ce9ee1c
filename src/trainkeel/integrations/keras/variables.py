"""The variables of a Keras model: copies of them, and the loss of a single step."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import torch
from keras import ops

from trainkeel.base.errors import InputError

#: Each variable with a value, which stays on its device.
Copy = list[tuple[Any, Any]]


class Variables:
    """The weights and the optimizer's state. The rate is left to whoever sets it."""

    def __init__(self, model: Any) -> None:
        self.model, optimizer = model, model.optimizer
        if not optimizer.built:
            optimizer.build(model.trainable_variables)
        rate = optimizer.learning_rate
        self.all = [v for v in (*model.weights, *optimizer.variables) if v is not rate]
        real = [v for v in self.all if keras.backend.is_float_dtype(v.dtype)]
        #: Not those that are meant to hold infinities, as attention masks are.
        self._watched = [v for v in real if v.trainable or _is_finite([v])]
        if not self.are_finite():
            raise InputError(
                "GuardCallback: the weights hold NaN or Inf from the start, so there is no sound "
                "state to return to. Build the model before `fit`, with finite weights."
            )

    def are_finite(self) -> bool:
        return _is_finite(self._watched)

    def copy(self) -> Copy:
        return _copy(self.all)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """As the guard's snapshots and bundles hold it."""
        return {f"{i} {v.path}": _tensor(v) for i, v in enumerate(self.all)}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        put_back(list(zip(self.all, (t.numpy() for t in state.values()), strict=True)))


class Meter:
    """Around one step. Keras logs the mean of the epoch so far, which hides a single step.

    A difference of two such means would drown in rounding, so the step is counted from zero.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self._before = _copy(model.metrics_variables)
        self._means = [
            m for m in model.metrics if m.name == "loss" and isinstance(m, keras.metrics.Mean)
        ]
        self._sums = _copy([v for mean in self._means for v in (mean.total, mean.count)])
        for mean in self._means:
            mean.reset_state()

    def read(self, logs: dict[str, Any]) -> tuple[float, int]:
        """The step's loss and its number of samples. The metrics and logs go on as Keras's own."""
        if "loss" not in logs:
            raise InputError(f"GuardCallback: train_step logs {list(logs)}. Let it log a 'loss'.")
        loss, counts = float(logs["loss"]), [int(_number(mean.count)) for mean in self._means]
        for variable, earlier in self._sums:
            variable.assign_add(earlier)
        for mean, count in zip(self._means, counts, strict=True):
            if count:
                logs["loss"] = _number(mean.result())
        return loss, max([1, *counts])

    def undo(self, logs: dict[str, Any]) -> None:
        self.model.reset_metrics()  # the first step may have made some of them
        put_back(self._before)
        results = self.model.get_metrics_result()
        for name in logs.keys() & results.keys():
            # Plain numbers, as Keras has made them by now. Its progress bar fails on a tensor.
            value = ops.convert_to_numpy(results[name])
            logs[name] = value if value.ndim else float(value)


def put_back(copy: Copy) -> None:
    for variable, value in copy:
        variable.assign(ops.copy(value))  # JAX destroys the arrays that a step is given


def _copy(variables: list[Any]) -> Copy:
    return [(v, ops.copy(ops.stop_gradient(v.value))) for v in variables]


def _is_finite(variables: list[Any]) -> bool:
    # Times zero, a finite number cannot overflow the sum.
    return _number(sum(ops.sum(ops.stop_gradient(v.value) * 0) for v in variables)) == 0


def _number(value: Any) -> float:
    return float(ops.convert_to_numpy(value))


def _tensor(variable: Any) -> torch.Tensor:
    # NumPy has no bfloat16 of its own.
    value = ops.cast(variable, "float32") if variable.dtype == "bfloat16" else variable
    return torch.from_numpy(np.array(ops.convert_to_numpy(value)))
