"""MEGNet's pooling by attention, Set2Set (Vinyals et al. 2016)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainkeel.atoms.nn.layers import dense
from trainkeel.atoms.segments import Segments
from trainkeel.families.megnet.graph import BondGraph


class Set2Set(nn.Module):
    """The weights for pooling one set, which `pool_sets` applies."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.memory = dense(width, hidden)
        self.gates = dense(2 * hidden, 4 * hidden)
        nn.init.orthogonal_(self.gates.weight)


def pool_sets(
    pools: Sequence[Set2Set], sets: Sequence[Tensor], graph: BondGraph, steps: int
) -> Tensor:
    """Pool each structure's atoms and its bonds at once, each with their own weights.

    Each step is q = LSTM(q*), a_k = softmax(m_k · q), q* = q ⊕ Σ_k a_k m_k, where m_k is a linear
    map of row k. As in the original, the LSTM's cell starts from zero at every step, so its
    forget gate has no effect.

    Args:
        pools: The weights for the atoms, and for the bonds.
        sets: The features of the atoms, and of the bonds, each (n_rows, width).
        graph: The batch.
        steps: The rounds of attention.

    Returns:
        q*, (2, n_frames, 2 * hidden).
    """
    memory = torch.cat([pool.memory(rows) for pool, rows in zip(pools, sets, strict=True)])
    copies = torch.cat([graph.atom_copies, graph.bond_copies])[:, None].to(memory.dtype)
    n_frames = len(graph.sizes)
    group = torch.cat([graph.frame, (n_frames + graph.frame).index_select(0, graph.centre)])
    groups = Segments(group, 2 * n_frames, is_sorted=True)
    kernel = torch.stack([pool.gates.weight for pool in pools]).mT
    bias = torch.stack([pool.gates.bias for pool in pools])[:, None]
    q_star = memory.new_zeros(2, n_frames, kernel.shape[1])
    for _ in range(steps):
        entry, _, candidate, output = bias.baddbmm(q_star, kernel).flatten(0, 1).chunk(4, dim=1)
        q = _hard_sigmoid(output) * (_hard_sigmoid(entry) * candidate.tanh()).tanh()
        q_star = torch.cat([q, _attend(memory, q, copies, groups)], dim=1).view_as(q_star)
    return q_star


def _attend(memory: Tensor, query: Tensor, copies: Tensor, groups: Segments) -> Tensor:
    """Average each group's rows, weighted by copies times exp(row · query). With none it is 0."""
    scores = (memory * groups.spread(query)).sum(dim=1)
    with torch.no_grad():
        lowest = scores.new_full((groups.count,), -math.inf)
        peak = groups.spread(lowest.scatter_reduce_(0, groups.index, scores, "amax"))
    weights = (scores - peak).exp()[:, None] * copies
    # The row at the peak has a weight of 1 or more, so only an empty group is clamped.
    return groups.sum(memory * weights) / groups.sum(weights).clamp(min=0.5)


def _hard_sigmoid(x: Tensor) -> Tensor:
    """Compute Keras 2's. PyTorch's has another slope, and no second derivative."""
    return 0.2 * nn.functional.hardtanh(x, -2.5, 2.5) + 0.5
