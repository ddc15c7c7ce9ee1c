"""Keeping the spline within its tolerance while the embedding sharpens during training."""

import math
from copy import deepcopy
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from trainkeel.atoms.checks import overlaps
from trainkeel.atoms.graph import Graph
from trainkeel.atoms.neighbours import NeighbourCache, Pairs
from trainkeel.atoms.nn.fast_path import FastPath
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.base.console import log
from trainkeel.base.settings import Tree
from trainkeel.engine.loader import read
from trainkeel.engine.sampler import STATISTICS, spread, stream
from trainkeel.families.deeppot.fast.spline import INTERVALS, Spline
from trainkeel.families.deeppot.network import DeepPotNetwork

#: The largest force error allowed against the plain path, in eV/Å.
TOLERANCE = 1e-4
#: Aim this many times lower, as the error grows between probes and differs between frames.
_MARGIN = 10
#: The steps at which the error is measured. The net changes fastest at the start.
_EARLY_PROBES, _PROBE_EVERY = (10, 25, 50, 100), 200
#: A probe takes random frames until it has this many atoms, or costs this many embedding nets. Of
#: a larger frame it takes so many atoms' pairs.
#: In a frame, the plain path runs a net for each of its elements with each of the model's.
_PROBE_ATOMS, _PROBE_NETS = 100, 1000


class AdaptiveSpline(FastPath):
    """At fixed steps, measures the spline's force error, and refines it until that is small.

    If even the finest spline is too coarse, the rest of the run takes the plain path.
    """

    function: Spline | None = None

    def __init__(self, model: DeepPotNetwork, data: Structures, neighbours: NeighbourCache) -> None:
        self.model, self.data, self.neighbours = model, data, neighbours
        self.disabled = False

    def update(self, steps_done: int) -> None:
        is_due = steps_done % _PROBE_EVERY == 0 or steps_done in _EARLY_PROBES
        if self.disabled or not is_due or not (frames := self._probe_frames(steps_done)):
            return
        device = self.model.offsets.device
        graphs = [self.model.graph([frame], self._probed_pairs).to(device) for frame in frames]
        plain = _forces(self.model, graphs, None)
        if not plain.isfinite().all():
            return  # the guard deals with that
        # A batch with a pair that is closer still takes the plain path.
        closest = min(self.neighbours(frame).closest for frame in frames)
        covered, coarsest = self.function.grid if self.function else (math.inf, INTERVALS[0])
        shortest = min(0.9 * closest, self.model.cutoff / 2, covered)
        target = max(TOLERANCE / _MARGIN, 3 * self._rounding_error(graphs, plain))
        for intervals in INTERVALS[INTERVALS.index(coarsest) :]:
            if not self.function or self.function.grid != (shortest, intervals):
                self.function = Spline(self.model, shortest, intervals)
            error = float((_forces(self.model, graphs, self.function) - plain).abs().max())
            if error <= target:
                return
        if not error <= TOLERANCE / 2:  # true of NaN too
            self.function, self.disabled = None, True
            log.info(
                f"Step {steps_done + 1}: the fast path is off by {error:.1e} eV/Å even at its "
                "finest, so training goes on with the plain path."
            )

    def _probe_frames(self, steps_done: int) -> list[Frame]:
        """Choose the frame with the closest pair, where the spline errs most, and random ones."""
        frames, atoms, nets = list(self._closest_frame), 0, 0
        for i in stream(0, STATISTICS, 0, steps_done).integers(len(self.data), size=32):
            frame = read(self.data, i)
            if atoms < _PROBE_ATOMS and nets < _PROBE_NETS and self._is_usable(frame):
                frames.append(frame)
                atoms += len(frame)
                nets += len(set(frame.symbols)) * len(self.model.elements)
        return frames

    def _probed_pairs(self, frame: Frame) -> Pairs:
        """Keep the pairs of some random atoms, and those of the closest pair's centre."""
        pairs = self.neighbours(frame)
        chosen = stream(0, STATISTICS, 1).permutation(len(frame)) < _PROBE_ATOMS
        chosen[pairs.centre[np.linalg.norm(pairs.vectors(frame), axis=1).argmin()]] = True
        return pairs.where(chosen[pairs.centre])

    @cached_property
    def _closest_frame(self) -> list[Frame]:
        """The usable frame with the closest pair, of up to 2,000. Empty if there is none."""
        indices = spread(range(len(self.data)), 2000)
        frames = filter(self._is_usable, (read(self.data, i) for i in indices))
        return sorted(frames, key=lambda frame: self.neighbours(frame).closest)[:1]

    def _is_usable(self, frame: Frame) -> bool:
        pairs = self.neighbours(frame)
        return len(pairs.centre) > 0 and not overlaps(frame, pairs)

    def _rounding_error(self, graphs: list[Graph], plain: Tensor) -> float:
        """Measure the plain path's own error in float32, below which no spline can be held."""
        if all(weight.dtype == torch.float64 for weight in self.model.parameters()):
            return 0.0
        return float((_forces(deepcopy(self.model).double(), graphs, None) - plain).abs().max())

    def state_dict(self) -> Tree:
        grid = self.function.grid if self.function else None
        return {"spline": grid, "stepped_aside": self.disabled}

    def load_state_dict(self, state: Tree) -> None:
        self.function = Spline(self.model, *state["spline"]) if state["spline"] else None
        self.disabled = state["stepped_aside"]


@torch.no_grad()
def _forces(model: DeepPotNetwork, graphs: list[Graph], spline: Spline | None) -> Tensor:
    """Compute forces one frame at a time, lest the plain path set the run's peak memory."""
    with model.using(spline):
        return torch.cat([model(graph, virial=False)["forces"] for graph in graphs])
