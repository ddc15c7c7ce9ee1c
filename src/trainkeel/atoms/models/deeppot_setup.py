"""From DeepPot-SE's settings and the data to a model that is ready for step 1."""

from functools import partial
from typing import Any

import numpy as np
import torch

from trainkeel.atoms import checks
from trainkeel.atoms.graph import Graph
from trainkeel.atoms.models.deeppot import DeepPot
from trainkeel.atoms.models.deeppot_config import DeepPotConfig
from trainkeel.atoms.models.deeppot_inputs import inputs_of
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.statistics import energy_offsets, sound_frames
from trainkeel.atoms.structures import Structures
from trainkeel.base.findings import Finding

#: Of each element, enough to tell the mean of its descriptor.
_CENTRING_ATOMS = 64


def resolve(
    config: DeepPotConfig, train: Structures, neighbours: NeighbourCache, start: Any = None
) -> tuple[DeepPotConfig, list[Finding]]:
    """Count `sel` where it is `auto`, and else compare it with the data.

    `start` is the config of a model that is fine-tuned. Its `sel` stays where it has room.
    """
    assert config.elements is not None
    count = partial(checks.neighbour_counts, train, neighbours, config.elements)
    needed = train.remember(["neighbour counts", neighbours.cutoff, config.elements], count)
    if isinstance(config.sel, list):
        return config, checks.small_sel(config.sel, needed, config.elements)
    ratio = float(config.sel.partition(":")[2] or 1.1)
    sel = [-(-int(count * ratio) // 4) * 4 for count in needed]  # up to a multiple of 4
    if start:
        had = dict(zip(start.elements, start.sel, strict=True))
        rows = zip(config.elements, needed, sel, strict=True)
        sel = [had[name] if had.get(name, -1) >= need else room for name, need, room in rows]
    config = config.model_copy(update={"sel": sel if any(sel) else [4] * len(sel)})
    return config, checks.small_sel(sel, needed, config.elements or ())


def fit(model: DeepPot, train: Structures, neighbours: NeighbourCache, seed: int) -> None:
    """The input statistics and the energy offsets."""
    frames = partial(sound_frames, train, neighbours, model.config.statistics_frames, seed)
    model.fit_statistics(model.graph([frame], neighbours) for frame in frames())
    if model.config.balanced:
        # The directions of n neighbours mostly cancel, to about the root of n. Left so, the
        # descriptor would be nearly all distances, and angles would be learnt late.
        model.deviation[:, 0] /= 2
        model.deviation[:, 1:] /= max(model.slots**0.5 / 3, 1)
        seen, graphs = np.zeros(len(model.elements)), []
        for graph in (model.graph([frame], neighbours) for frame in frames()):
            if (seen[graph.types.numpy()] < _CENTRING_ATOMS).any():
                seen += np.bincount(graph.types, minlength=len(seen))
                graphs.append(graph)
        _centre(model, graphs)
    offsets = energy_offsets(train, model.elements, model.config.offset_rcond)
    model.offsets[:] = model.offsets.new_tensor(offsets)


@torch.no_grad()
def _centre(model: DeepPot, graphs: list[Graph]) -> None:
    """A descriptor is far from 0 on average, which would saturate the first layer's units."""
    for net, seen in inputs_of(model, model.fitting, graphs).items():
        if seen.isfinite().all():
            first, *_ = layers = [*net.children()]
            first.get_parameter("bias").sub_(first.get_parameter("weight") @ seen.mean(dim=0))
            layers[-1].get_parameter("bias").sub_(net(seen).mean())
