"""What a DeepPot-SE takes from its training data before step 1."""

from functools import partial

import numpy as np
import torch

from trainkeel.atoms.checks.geometry import closest_distance
from trainkeel.atoms.graph import Graph
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.offsets.compositions import spanning_rows
from trainkeel.atoms.offsets.fitting import energy_offsets, sample_frames
from trainkeel.atoms.structures import Structures
from trainkeel.engine.sampler import packed
from trainkeel.families.deeppot.network import DeepPotNetwork

#: This many atoms of an element are enough to estimate the mean of its descriptor.
_CENTRING_ATOMS = 64
#: The binding energies are fitted on about this many atoms.
_BINDING_ATOMS = 3000
#: Relative to the features' mean square. It keeps the weights, and so the first forces, small.
_BINDING_RIDGE = 1e-3


def fit_to_data(
    model: DeepPotNetwork, train: Structures, neighbours: NeighbourCache, seed: int
) -> None:
    """Fit the input statistics and the energy offsets of a new model."""
    frames = partial(sample_frames, train, neighbours, model.config.statistics_frames, seed)
    model.fit_statistics(model.graph([frame], neighbours) for frame in frames())
    if model.config.balanced:
        # The directions of n neighbours mostly cancel, to about √n. Without this scaling the
        # descriptor would be nearly all distances, and angles would be learnt late.
        model.deviation[:, 0] /= 2
        model.deviation[:, 1:] /= max(model.slots**0.5 / 3, 1)
        counts, graphs = np.zeros(len(model.elements)), []
        for graph in (model.graph([frame], neighbours) for frame in frames()):
            if (counts[graph.types.numpy()] < _CENTRING_ATOMS).any():
                counts += np.bincount(graph.types, minlength=len(counts))
                graphs.append(graph)
        _centre_fitting_nets(model, graphs)
    offsets = energy_offsets(train, model.elements, model.config.offset_rcond)
    model.offsets[:] = model.offsets.new_tensor(offsets)


@torch.no_grad()
def _centre_fitting_nets(model: DeepPotNetwork, graphs: list[Graph]) -> None:
    """Subtract the mean descriptor, which would saturate the first layer, and the mean output."""
    for element, descriptors in model.fitting_inputs(graphs, depth=0).items():
        if descriptors.isfinite().all():
            first, last = model.fitting_layer(element, 0), model.fitting_layer(element, -1)
            first.bias.sub_(first.weight @ descriptors.mean(dim=0))
            last.bias.sub_(model.fitting[element](descriptors).mean())


@torch.no_grad()
def fit_binding_energies(model: DeepPotNetwork, sample: Structures) -> None:
    """Give bound atoms the energies that they had before the isolated atoms were set.

    DeePMD-kit's format holds one constant for each element, and no other term. So the nets
    themselves must tell a bound atom from an isolated one, which training would be slow to teach
    them. A ridge regression on each output layer does it at once.
    """
    is_isolated = np.isin(model.elements, list(model.config.isolated_atoms or ()))
    shifts, counts = -model.isolated_corrections(), sample.composition(model.elements)
    first_frames = packed(np.arange(len(sample)), sample.sizes, _BINDING_ATOMS)[0]
    graphs = [model.graph([sample[i]]) for i in sorted({*first_frames, *spanning_rows(counts)})]
    isolated = model.fitting_inputs([model.isolated_graph(model.elements)], depth=-1)
    for element, bound in model.fitting_inputs(graphs, depth=-1).items():
        features = bound.double() - isolated[element].double()
        if is_isolated[element] and features.any():
            products = features.T @ features
            ridge = _BINDING_RIDGE * products.trace() * torch.eye(len(products))
            change = torch.linalg.solve(products + ridge, features.sum(dim=0) * shifts[element])
            model.fitting_layer(element, -1).weight.add_(change)


def record_closest(model: DeepPotNetwork, train: Structures, neighbours: NeighbourCache) -> None:
    """Lower `model.closest` to the smallest distance in frames whose atoms do not overlap."""
    if (closest := closest_distance(train, neighbours)) < (float(model.closest) or np.inf):
        model.closest.fill_(closest)
