"""Evaluating a trained potential on many structures in a row, as molecular dynamics does."""

import numpy as np
import torch

from trainkeel.atoms.nn.model import Neighbours, note_largest_on_oom
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.structures import Frame
from trainkeel.base.tensorfile import cpu_copy


class Evaluator:
    """Runs a potential whose weights no longer change on one structure at a time.

    Unless `exact` is set, it uses the model's fast form for inference, such as a table.
    """

    @torch.inference_mode(False)
    def __init__(self, model: Potential, exact: bool = False) -> None:
        self.model, self.fast_function = (model, None) if exact else model.for_inference()

    @torch.inference_mode(False)  # forces need autograd
    @torch.no_grad()
    def __call__(self, frame: Frame, neighbours: Neighbours) -> dict[str, np.ndarray]:
        """Return what `Potential.predict` does, for one structure."""
        model = self.model
        with note_largest_on_oom([frame]), model.using(self.fast_function, model.shortcuts):
            outputs = model.run([frame], neighbours)
        return {
            name: (value if name in model.per_atom else value[0]).numpy()
            for name, value in cpu_copy(outputs).items()
        }
