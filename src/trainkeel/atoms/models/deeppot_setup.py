"""From DeepPot-SE's settings and the data to a model that is ready for step 1."""

from functools import partial

from trainkeel.atoms import checks
from trainkeel.atoms.models.deeppot import DeepPot
from trainkeel.atoms.models.deeppot_config import DeepPotConfig
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.statistics import energy_offsets, sound_frames
from trainkeel.atoms.structures import Structures
from trainkeel.base.findings import Finding


def resolve(
    config: DeepPotConfig, train: Structures, neighbours: NeighbourCache
) -> tuple[DeepPotConfig, list[Finding]]:
    """Count `sel` where it is `auto`, and else compare it with the data."""
    assert config.elements is not None
    count = partial(checks.neighbour_counts, train, neighbours, config.elements)
    needed = train.remember(["neighbour counts", neighbours.cutoff, config.elements], count)
    if isinstance(config.sel, list):
        return config, checks.small_sel(config.sel, needed, config.elements)
    ratio = float(config.sel.partition(":")[2] or 1.1)
    sel = [-(-int(count * ratio) // 4) * 4 for count in needed]  # up to a multiple of 4
    config = config.model_copy(update={"sel": sel if any(sel) else [4] * len(sel)})
    return config, checks.small_sel(sel, needed, config.elements or ())


def fit(model: DeepPot, train: Structures, neighbours: NeighbourCache, seed: int) -> None:
    """The input statistics and the energy offsets."""
    frames = sound_frames(train, neighbours, model.config.statistics_frames, seed)
    model.fit_statistics(model.graph([frame], neighbours) for frame in frames)
    offsets = energy_offsets(train, model.elements, model.config.offset_rcond)
    model.offsets[:] = model.offsets.new_tensor(offsets)
