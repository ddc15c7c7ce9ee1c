"""Any potential as a model of TorchSim, which simulates many systems in one batch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from ase.data import chemical_symbols
from torch import Tensor

from trainkeel.atoms.calculator import Member
from trainkeel.atoms.inference import PotentialSource, open_potential
from trainkeel.atoms.neighbours.skin import SkinList
from trainkeel.atoms.structures import Frame
from trainkeel.base.devices import Device, download
from trainkeel.base.extras import import_extra
from trainkeel.base.findings import Origin

__all__ = ["Model"]

if TYPE_CHECKING:
    ModelInterface = torch.nn.Module
else:
    ModelInterface = import_extra(
        "torch_sim.models.interface", "torchsim", "this module, on Python 3.12 or later,"
    ).ModelInterface

_SYMBOLS = np.array(chemical_symbols)


class Model(ModelInterface):
    """Gives TorchSim a potential's energies, forces and stresses.

    Args:
        model: A potential, or any path that `trainkeel.load` takes.
        device: Where to compute. By default a path is loaded to `auto`, and a model stays put.
        dtype: The type of the results. The net keeps the precision that it was trained in.
        allow: Codes of findings to override. Otherwise what the model never learnt is refused.
    """

    def __init__(
        self,
        model: PotentialSource,
        device: Device | None = None,
        dtype: torch.dtype = torch.float64,
        allow: str | Sequence[str] = (),
    ) -> None:
        super().__init__()
        potential = open_potential(model, device)
        self._device, self._dtype = potential.offsets.device, dtype
        self._compute_forces = self._compute_stress = True
        self._member, self._reach = Member(potential, False, allow), potential.config.reach
        self._lists: list[SkinList] = []

    def forward(self, state: Any, **_: object) -> dict[str, Tensor]:
        """Compute each system's `energy` and `stress`, and each atom's `forces`."""
        frames = self._frames(state)
        self._lists += [SkinList(self._reach) for _ in frames[len(self._lists) :]]
        lists = dict(zip(frames, self._lists, strict=False))
        outputs = self._member.evaluate.batch(frames, lambda frame: lists[frame](frame))
        virial = outputs["virial"]
        volumes = virial.new_tensor([frame.volume or np.inf for frame in frames])
        stress = -(virial + virial.mT) / (2 * volumes[:, None, None])
        results = {"energy": outputs["energy"], "forces": outputs["forces"], "stress": stress}
        return {name: values.to(self._dtype) for name, values in results.items()}

    def _frames(self, state: Any) -> list[Frame]:
        """Split the state into its systems. Other inputs, such as `fparam`, are in its extras."""
        tensors = state.positions, state.cell, state.pbc, state.atomic_numbers, state.system_idx
        positions, cells, pbc, numbers, systems = (each.numpy() for each in download(tensors))
        ends, frames = np.searchsorted(systems, np.arange(len(cells) + 1)), []
        for k, cell in enumerate(cells):
            own = slice(ends[k], ends[k + 1])
            geometry = positions[own].astype(float), cell.T.astype(float, order="C"), pbc[k]
            extras = {key: values[k] for key, values in state.system_extras.items()}
            extras |= {key: values[own] for key, values in state.atom_extras.items()}
            stated = {key: extras[key].tolist() for key in self._member.input_keys if key in extras}
            frame = Frame(Origin(None, k), _SYMBOLS[numbers[own]], *geometry)
            frames.append(self._member.admit(frame, stated, needs_energy=True)[0])
        return frames
