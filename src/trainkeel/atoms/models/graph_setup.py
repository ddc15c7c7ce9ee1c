"""From the settings of M3GNet or MEGNet and the data to a model that is ready for step 1."""

from typing import Any

import numpy as np

from trainkeel.atoms.models.graph_config import GraphNetConfig, M3GNetConfig
from trainkeel.atoms.models.m3gnet import M3GNet, M3GNetProperty
from trainkeel.atoms.models.megnet import MEGNet
from trainkeel.atoms.models.model import AtomicModel
from trainkeel.atoms.models.property import PropertyModel
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.statistics import energy_offsets, fit_targets
from trainkeel.atoms.structures import Structures
from trainkeel.base.findings import Finding
from trainkeel.base.settings import parse


def build_m3gnet(config: M3GNetConfig | dict[str, Any]) -> M3GNet | M3GNetProperty:
    config = parse(M3GNetConfig, config, "model")
    return M3GNetProperty(config) if config.targets else M3GNet(config)


def resolve(
    config: GraphNetConfig, train: Structures, neighbours: NeighbourCache, start: Any = None
) -> tuple[GraphNetConfig, list[Finding]]:
    return config, []


def fit(model: AtomicModel, train: Structures, neighbours: NeighbourCache, seed: int) -> None:
    fit_outputs(model, train)
    if isinstance(model, MEGNet) and train.state.size and not model.config.fidelities:
        deviation = np.where(np.ptp(train.state, axis=0), train.state.std(axis=0), 1)
        model.state_mean[:] = model.offsets.new_tensor(train.state.mean(axis=0))
        model.state_scale[:] = model.offsets.new_tensor(deviation)


def fit_outputs(model: AtomicModel, train: Structures) -> None:
    if not isinstance(model, PropertyModel):
        model.offsets[:] = model.offsets.new_tensor(energy_offsets(train, model.elements))
    elif model.config.scale_targets:
        offsets, scale = fit_targets(train, model.elements, model.config, train.targets)
        model.offsets[:], model.scale[:] = map(model.scale.new_tensor, (offsets, scale))
