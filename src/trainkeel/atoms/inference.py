"""Evaluating a trained potential on many structures in a row, as molecular dynamics does."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from trainkeel.atoms.neighbours import Pairs
from trainkeel.atoms.nn.model import Neighbours, note_largest_on_oom
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.structures import Frame
from trainkeel.base.devices import Device, choose_device, download
from trainkeel.base.errors import InputError
from trainkeel.base.tensorfile import cpu_copy
from trainkeel.registry.models import load

#: A potential, or any path that `trainkeel.load` takes.
PotentialSource = Potential | str | os.PathLike[str]


def open_potential(
    source: PotentialSource, device: Device | None, trust_pickle: bool = False
) -> Potential:
    """Give a potential with one head. By default a path loads to `auto`, and a model stays put."""
    is_path = isinstance(source, str | os.PathLike)
    model = load(source, trust_pickle=trust_pickle) if is_path else source  # type: ignore[arg-type]
    if not isinstance(model, Potential):
        name = source if is_path else type(source).__name__
        raise InputError(f"{name} is no potential, so it has no forces. Use trainkeel.predict.")
    model.require_one_head(str(source) if is_path else "the model")
    return model.to(choose_device(device or "auto")) if device or is_path else model


class Evaluator:
    """Runs a potential whose weights no longer change.

    Unless `exact` is set, it uses the model's fast form for inference, such as a table.
    """

    @torch.inference_mode(False)
    def __init__(self, model: Potential, exact: bool = False) -> None:
        self.model, self.fast_function = (model, None) if exact else model.for_inference()

    def __call__(self, frame: Frame, neighbours: Neighbours) -> dict[str, np.ndarray]:
        """Return what `Potential.predict` does, for one structure."""
        return {
            name: (value if name in self.model.per_atom else value[0]).numpy()
            for name, value in cpu_copy(self.batch([frame], neighbours)).items()
        }

    def batch(self, frames: Sequence[Frame], neighbours: Neighbours) -> dict[str, Tensor]:
        """Return what `Potential.run` does, on the model's device."""
        with self._running(frames):
            return self.model.run(frames, neighbours)

    def pair_terms(
        self, frame: Frame, pairs: Pairs, own: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return what `Potential.pair_terms` does, as arrays."""
        with self._running([frame]):
            energies, gradient = download(self.model.pair_terms(frame, pairs, own))
        return energies.numpy(), gradient.contiguous().numpy()

    @contextmanager
    def _running(self, frames: Sequence[Frame]) -> Iterator[None]:
        with (
            torch.inference_mode(False),  # forces need autograd
            torch.no_grad(),
            note_largest_on_oom(frames),
            self.model.using(self.fast_function, self.model.shortcuts),
        ):
            yield
