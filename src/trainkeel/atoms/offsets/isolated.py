"""Isolated atoms as a potential's reference energies."""

from collections.abc import Mapping

import numpy as np

from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.neighbours import find_pairs
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.offsets.compositions import open_directions
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.base.console import log
from trainkeel.base.findings import Finding

#: An atom that is this far from its own images, in Å, is free. Nearer, it is a stretched crystal.
_APART = 7.5
#: In eV. Boxes of different sizes agree as well as this, and spin states or codes do not.
_TOLERANCE = 0.05
#: In eV/atom. Tungsten is bound by 9, and no data set consists of frames that are all so unbound.
_STRONGEST_BINDING, _UNBOUND = 12.0, 3.0
_RIDGE = np.array([[1e-6]])


def is_isolated(data: Structures, cutoff: float) -> np.ndarray:
    """Tell for each frame whether it is a single free atom with an energy."""
    found = (data.sizes == 1) & data.has["energy"] & np.isfinite(data.energy)
    for i in np.flatnonzero(found).tolist():
        frame = data[i]
        reach = cutoff if _is_declared(frame) else max(cutoff, _APART)
        found[i] = not len(find_pairs(frame, reach).centre)
    return found


def bound(data: Structures, cutoff: float) -> Structures:
    """Select the frames that are no free atoms, or all if there is no other."""
    return data.where(~is_isolated(data, cutoff)) or data


def reference_energies(
    data: Structures, cutoff: float, given: Mapping[str, float]
) -> tuple[dict[str, float], list[Finding]]:
    """Find each element's energy as a free atom, in eV. What is `given` wins over the data."""
    lone = list(data.where(is_isolated(data, cutoff)))
    # A frame that is declared an isolated atom comes first, and then the one with the most room.
    lone.sort(key=lambda f: (not _is_declared(f), -f.volume if f.pbc.any() else -np.inf))
    chosen: dict[str, Frame] = {}
    findings = []
    for frame in lone:
        if (name := str(frame.symbols[0])) in given:
            if _is_declared(frame) and abs((frame.energy or 0) - given[name]) > _TOLERANCE:
                message = "%s gives a free %s atom %.6g eV, but the config's %.6g eV is used."
                log.warning(message, frame.origin, name, frame.energy, given[name])
            continue
        first = chosen.setdefault(name, frame)
        differs = abs((frame.energy or 0) - (first.energy or 0)) > _TOLERANCE
        if differs and _is_declared(frame) == _is_declared(first):
            message = (
                f"a free {name} atom has {first.energy:.6g} eV in {first.origin} and "
                f"{frame.energy:.6g} eV in {frame.origin}; keep one, or give the right value in "
                "model.isolated_atoms"
            )
            fix = {"model.isolated_atoms": {**given, name: first.energy}}
            findings.append(finding("isolated-conflict", message, cure=fix))
    return {name: float(f.energy or 0) for name, f in chosen.items()} | dict(given), findings


def check_binding(data: Structures, cutoff: float, energies: Mapping[str, float]) -> list[Finding]:
    """Report free atoms whose energies are on another baseline than those of the bound ones."""
    frames = bound(data, cutoff)
    counts = frames.composition(list(energies))
    usable = frames.has["energy"] & (counts.sum(axis=1) == frames.sizes) & (frames.sizes > 1)
    if not usable.any():
        return []
    binding = ((counts @ list(energies.values()) - frames.energy) / frames.sizes)[usable]
    if np.median(binding) < _STRONGEST_BINDING and binding.max() > -_UNBOUND:
        return []
    message = (
        f"the free atoms' energies would bind the others by {np.median(binding):.3g} eV/atom, so "
        "they are of another method or unit; compute them as the others were, or do without them"
    )
    return [finding("isolated-conflict", message, cure={"model.isolated_atoms": {}})]


def share_binding(model: Potential, counts: np.ndarray) -> None:
    """Where only sums of the offsets are known, put each as far below its free atom as the others.

    Args:
        counts: The compositions whose energies stay as they are, (n_compositions, n_elements).
    """
    energies = model.config.isolated_energies
    free = [model.elements.index(name) for name in energies if name in model.elements]
    gaps = [energies[model.elements[k]] for k in free] - model.offsets.numpy()[free]
    directions = open_directions(counts)
    # The last unknown is the common binding energy. If the sums leave that open too, it is zero.
    rows = np.block([[directions[free], np.ones((len(free), 1))], [0 * directions[:1], _RIDGE]])
    *amounts, _ = np.linalg.lstsq(rows, np.append(gaps, 0))[0]
    model.offsets += model.offsets.new_tensor(directions @ amounts)


def _is_declared(frame: Frame) -> bool:
    return (frame.kind or "").lower().replace("_", "").startswith("isolatedatom")
