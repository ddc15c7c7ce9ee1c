"""From the sums T to the energies, in the forms that suit an accelerator and a CPU.

An accelerator's time goes on launching kernels, so a team of elements shares each product. A CPU's
goes on arithmetic, most of it in the first layer, whose input D = Aᵀ A[:, :axis] is M by `axis`.
But A = T C, and the M columns of C are smooth functions that span only a dozen directions U of the
spline's basis. So with T' = T U and C' = Uᵀ C,

    D = C'ᵀ (T'ᵀ A[:, :axis])

and C' can be multiplied into the first layer's weights once, and not once for each atom.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainkeel.families.deeppot.network import DeepPotNetwork
from trainkeel.families.deeppot.residual import Net, run_together
from trainkeel.kernels.products import product

#: Even a smooth embedding spans about this many directions, so fewer are not worth looking for.
_FEWEST_DIRECTIONS = 8


def fit_team(
    model: DeepPotNetwork, elements: Sequence[int], sums: Tensor, tables: Tensor
) -> Tensor:
    """Compute the energies of a team's rows, (n_rows,) in eV.

    Args:
        elements: The team's elements, each of which has the same number of rows.
        sums: T, (n_rows, 4, n_elements, basis.size).
        tables: C, (len(elements), n_elements, basis.size, M).
    """
    tables = tables.flatten(1, 2)
    moments = sums.view(len(elements), -1, tables.shape[1]) @ tables
    moments = moments.view(len(sums), 4, -1)
    if len(elements) == 1:
        net = model.fitting[elements[0]]
        return _run(net, net.layers[0].weight, model.descriptors(moments))
    descriptors = model.descriptors(moments).unflatten(0, (len(elements), -1))
    return run_together([model.fitting[t] for t in elements], descriptors).flatten()


class Folded:
    """An element's fitting net, with the embedding folded into its first layer.

    Args:
        table: C, (n_elements, basis.size, M).
        directions: U, (basis.size, n_directions).
    """

    def __init__(
        self, model: DeepPotNetwork, element: int, table: Tensor, directions: Tensor
    ) -> None:
        self.model, self.element, self.directions = model, element, directions
        weight, axis = model.fitting[element].layers[0].weight, model.config.axis
        reduced = (directions.T @ table).flatten(0, 1).to(weight.dtype)
        self.narrow = reduced[:, :axis]
        self.weight = product(reduced, weight.unflatten(1, (-1, axis))).flatten(1)

    def __call__(self, sums: Tensor) -> Tensor:
        """Compute the energies, (n_atoms,) in eV, from T, (n_atoms, 4, n_elements, basis.size)."""
        reduced = (sums @ self.directions).flatten(2).to(self.weight.dtype)
        descriptors = (reduced.mT @ (reduced @ self.narrow)).flatten(1)
        return _run(self.model.fitting[self.element], self.weight, descriptors)


def fold(
    model: DeepPotNetwork, element: int, table: Tensor, negligible: float, atoms: float
) -> Folded | None:
    """Fold an element's table into its fitting net, or return None if that would save nothing.

    Args:
        table: C, (n_elements, basis.size, M).
        negligible: A direction is dropped if its singular value is below this share of the largest.
        atoms: The number of atoms that the result will serve.
    """
    count, _, width = table.shape
    # For each atom, a product with `width` rows shrinks. Folding costs about one atom for each row.
    most = width / (1 + width / atoms) / count
    if not table.is_cpu or model.fitting_layer(element, 0).skip or most < _FEWEST_DIRECTIONS:
        return None
    functions = table.detach().mT.flatten(0, 1).double()
    if not functions.isfinite().all():
        return None
    _, strengths, directions = torch.linalg.svd(torch.linalg.qr(functions, mode="r").R)
    needed = int((strengths >= negligible * strengths[0]).sum())
    if needed >= most:
        return None
    return Folded(model, element, table, directions[:needed].T.to(table.dtype))


def _run(net: Net, first_weight: Tensor, x: Tensor) -> Tensor:
    """Run a fitting net that has this weight in its first layer, from (n, inputs) to (n,)."""
    for depth, layer in enumerate(net.layers):
        weight = layer.weight if depth else first_weight
        x = layer.finish(x, product(x, weight.T) + layer.bias, layer.timestep)
    return x.squeeze(1)
