"""A trained potential, made ready for many structures in a row."""

import numpy as np
import torch

from trainkeel.atoms.models.deeppot import DeepPot
from trainkeel.atoms.models.deeppot_table import tabulate
from trainkeel.atoms.models.model import Neighbours, naming_largest
from trainkeel.atoms.models.potential import Potential
from trainkeel.atoms.structures import Frame
from trainkeel.base.tensorfile import map_tensors


class Evaluator:
    """Unless it is `exact`, a DeepPot is copied and runs from a table."""

    def __init__(self, model: Potential, exact: bool = False) -> None:
        self.model, self.table = model, None
        if isinstance(model, DeepPot) and not exact:
            self.model = model.with_plain_offsets()  # a copy, so that the table cannot go stale
            self.table = tabulate(self.model)

    @torch.no_grad()
    def __call__(self, frame: Frame, neighbours: Neighbours) -> dict[str, np.ndarray]:
        """As `Potential.predict`, for one frame."""
        model = self.model
        with naming_largest([frame]):
            with model.using(None, shortcuts=False):  # folding pays only for frames that recur
                graph = model.graph([frame], neighbours=neighbours)
            graph = map_tensors(lambda tensor: tensor.to(model.offsets.device), graph)
            with model.using(self.table, model.shortcuts):
                outputs = model(graph)
        return {
            name: (value if name in model.per_atom else value[0]).cpu().numpy()
            for name, value in outputs.items()
        }
