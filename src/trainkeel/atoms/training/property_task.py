"""Training a property model: regression on one or more targets, or classification."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from trainkeel.atoms.graph import element_indices
from trainkeel.atoms.nn.property import PropertyModel
from trainkeel.atoms.offsets.fitting import fit_targets
from trainkeel.atoms.structures import Frame
from trainkeel.atoms.training import losses
from trainkeel.atoms.training.task import AtomsTask
from trainkeel.engine.task import MARKS, Tally


class PropertyTask(AtomsTask):
    """Fits a model to numbers, or classes, that belong to whole structures."""

    model: PropertyModel
    differentiates_inputs = False

    def collate(self, samples: Sequence[Frame]) -> tuple[object, Tensor, Tensor]:
        with self._on_chosen_path():
            return self.model.graph(samples, self._neighbours), *losses.collate_targets(samples)

    def loss(self, batch: tuple[object, Tensor, Tensor]) -> dict[str, Tensor | Tally]:
        graph, targets, weight = batch
        with self._on_chosen_path():
            predicted = self.model(graph)
        sums: dict[str, Tensor | Tally] = {
            "target": self._losses(predicted["value"], predicted["unit"], targets, weight)
        }
        error = targets - predicted["prediction"].detach()
        if torch.is_grad_enabled():
            sums[MARKS] = Tally(error)
        error = torch.where(targets.isnan(), 0, error)
        if self.model.config.classify:
            return sums | {"wrong": (error.abs() >= 0.5).sum(dim=1)}
        sums |= {"abs": error.abs().sum(dim=1), "square": error.square().sum(dim=1)}
        return sums | dict(zip(self._mae_names, error.abs().T, strict=False))

    def _losses(self, value: Tensor, unit: Tensor, targets: Tensor, weight: Tensor) -> Tensor:
        classify = self.model.config.classify
        return losses.target_losses(value, unit, targets, weight, self._loss, classify)

    def turned_down(self, sample: Frame, weights: Sequence[float]) -> Frame:
        """A frame has one weight, so one wrong target turns down all of its targets."""
        return replace(sample, weight=sample.weight * min(weights))

    def counts(self, samples: Sequence[Frame]) -> dict[str, float]:
        known = (~np.isnan(np.array([frame.targets for frame in samples]))).sum(axis=0).tolist()
        totals = dict.fromkeys(("target", "wrong", "abs", "square"), sum(known))
        return totals | dict(zip(self._mae_names, known, strict=False))

    def weights(self, rate: float) -> dict[str, float]:
        return {"target": 1.0}

    @property
    def is_linear(self) -> bool:
        return self._loss.kind != "mse" and not self.model.config.classify

    def metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        if self.model.config.classify:
            return {"accuracy": 1 - means["wrong"]}
        each = {name: means[name] for name in self._mae_names if name in means}
        return {"mae": means["abs"], "rmse": math.sqrt(means["square"]), **each}

    def constant_loss(self, samples: Sequence[Frame]) -> dict[str, float]:
        offsets, scale = self._constant
        sizes = np.array([[len(frame)] for frame in samples])
        rows = offsets[element_indices(samples, self.model.elements)]
        means = np.add.reduceat(rows, np.cumsum(sizes) - sizes[:, 0]) / sizes
        factor = sizes if self.model.config.extensive else 1
        value, unit = torch.tensor(factor * means), torch.tensor(factor * scale)
        return {"target": float(self._losses(value, unit, *losses.collate_targets(samples)).sum())}

    @cached_property
    def _mae_names(self) -> list[str]:
        """The name of each target's metric, if there are several targets."""
        targets = self.model.targets
        return [f"mae/{name}" for name in targets] if len(targets) > 1 else []

    @cached_property
    def _constant(self) -> tuple[np.ndarray, np.ndarray]:
        """The offsets and the scale of the best model that sees only the composition."""
        # The offsets are fitted anew, as a model that was trained on other data has others.
        model = self.model
        offsets, _ = fit_targets(self.train, model.elements, model.config, self.train.targets)
        return offsets, model.scale.numpy(force=True).copy()
