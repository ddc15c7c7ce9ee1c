"""M3GNet's geometry: functions of the bonds' lengths and directions, with no weights.

All that does not depend on the bonds is worked out once, as tables in float64. Each function is
then a few operations, whatever its degree.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Legendre
from scipy.optimize import brentq
from scipy.special import spherical_jn
from torch import Tensor, nn


class Bessels(nn.Module):
    """Linear combinations of spherical Bessel functions j_l(k r) of a length r.

    Each j_l, and its slope, is a sine and a cosine of k r, each times a polynomial in 1 / r.

    Args:
        degrees: The l of each function.
        wavenumbers: The k of each, in 1/Å.
        mixture: The share of each function in each output, (n_functions, n_outputs).
    """

    wavenumbers: Tensor
    mixture: Tensor
    powers: Tensor  # of r
    polynomials: Tensor  # a column for each power; rows by sine or cosine, value or slope, and k

    def __init__(
        self, degrees: Sequence[int], wavenumbers: Sequence[float], mixture: np.ndarray
    ) -> None:
        super().__init__()
        powers, k = -np.arange(1.0, max(degrees) + 3)[:, None], np.array(wavenumbers)
        value = np.stack([_hankel(degree, len(powers)) for degree in degrees], axis=1) * k**powers
        slope = 1j * k * value + np.roll(powers * value, 1, axis=0)
        polynomials = np.hstack([-value.imag, -slope.imag, value.real, slope.real])
        _keep(self, wavenumbers=k[:, None], mixture=mixture.T)
        _keep(self, powers=powers, polynomials=polynomials.T)

    def forward(self, lengths: Tensor, dtype: torch.dtype) -> Tensor:
        """Map lengths, (n_bonds, 1) in Å and float64, to (n_bonds, n_outputs) of this type."""
        # The bonds lie along the last axis here, as a CPU is slow on rows of a few numbers.
        phases = self.wavenumbers * lengths.T
        factors = (self.polynomials @ lengths.T**self.powers).unflatten(0, (2, 2, -1))
        both = torch.addcmul(factors[0] * phases.sin(), factors[1], phases.cos())
        mixed = torch.bmm(self.mixture.expand(2, -1, -1), both).mT
        values, slopes = mixed.to(dtype, memory_format=torch.contiguous_format, copy=True).unbind()
        return _WithSlopes.apply(lengths, values.detach(), slopes)


def _hankel(degree: int, count: int) -> np.ndarray:
    """List the first `count` of the a_p in j_l(x) = Re(exp(ix) Σ_p a_p / x^(p + 1))."""
    sizes = [math.comb(degree + p, p) * math.perm(degree, p) / 2**p for p in range(count)]
    return np.array([size * 1j ** (p - degree - 1) for p, size in enumerate(sizes)])


def bond_basis(count: int, cutoff: float) -> Bessels:
    """Build the radial basis h, of `count` functions.

    These are the functions of Kocer et al., J. Chem. Phys. 150, 154102 (2019). They are
    orthonormal, and their values and first two derivatives are zero at the cutoff. Each f_n is a
    sum of two j_0, and Gram-Schmidt gives h_n = (f_n + √(e_n / d_n-1) h_n-1) / √d_n.
    """
    rows, before, d = [], [0.0] * (count + 1), 1.0
    for n in range(count):
        f = (-1) ** n * 2**0.5 * math.pi * (n + 1) * (n + 2) / math.hypot(n + 1, n + 2)
        f /= cutoff**1.5
        carry = (n * (n + 2)) ** 2 / (4 * (n + 1) ** 4 + 1) / d  # e_n / d_n-1
        d = 1 - carry
        before = [(f * (k in (n, n + 1)) + carry**0.5 * g) / d**0.5 for k, g in enumerate(before)]
        rows.append(before)
    wavenumbers = [root / cutoff for root in _roots(0, count + 1)]
    return Bessels([0] * len(wavenumbers), wavenumbers, np.array(rows).T)


def bessel_basis(degrees: int, count: int, cutoff: float) -> Bessels:
    """Build j_l(z_ln r / cutoff), for each of the `degrees` l and then each of `count` zeros z_ln.

    Each function is normalised, and carries the factor √((2l + 1) / 4π) of its harmonic Y_l.
    """
    degree = np.arange(degrees).repeat(count)
    roots = np.concatenate([_roots(each, count) for each in range(degrees)])
    norms = np.sqrt(2 / cutoff**3 * (2 * degree + 1) / (4 * math.pi))
    heights = abs(spherical_jn(degree + 1, roots))
    return Bessels(degree.tolist(), (roots / cutoff).tolist(), np.diag(norms / heights))


@cache
def _roots(degree: int, count: int) -> list[float]:
    """Find the first zeros z_ln of j_l. They lie between those of the degree below."""
    if not degree:
        return [math.pi * n for n in range(1, count + 1)]
    brackets = pairwise(_roots(degree - 1, count + 1))
    return [brentq(lambda x: spherical_jn(degree, x), a, b, xtol=1e-14) for a, b in brackets]


def envelope(lengths: Tensor, cutoff: float) -> Tensor:
    """Compute f_c = 1 - 10x³ + 15x⁴ - 6x⁵, with x = length / cutoff. It is 0 beyond the cutoff."""
    x = (lengths / cutoff).clamp(max=1)
    values = 1 + x**3 * (x * (15 - 6 * x) - 10)
    return _WithSlopes.apply(lengths, values.detach(), (x - x * x) ** 2 * (-30 / cutoff))


class _WithSlopes(torch.autograd.Function):
    """Gives functions of the lengths a derivative that is one product with their known slopes.

    Autograd still follows how the slopes were computed, so higher derivatives are right too.
    """

    @staticmethod
    def forward(ctx: Any, lengths: Tensor, values: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(slopes)
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (slopes,) = ctx.saved_tensors
        return (gradient * slopes).sum(dim=1, keepdim=True), None, None


class Harmonics(nn.Module):
    """The real spherical harmonics, in order of degree, scaled so that Σ_m Y_lm(a) Y_lm(b) = P_l.

    Y_lm is zero on l planes, so it is a product of l linear functions of the direction.
    """

    planes: Tensor  # (n_factors, 4, degrees²) the weights of x, y and z, and then a constant

    def __init__(self, degrees: int) -> None:
        super().__init__()
        orders = [(degree, m) for degree in range(degrees) for m in range(-degree, degree + 1)]
        planes = [_planes(degree, m, max(degrees - 1, 1)) for degree, m in orders]
        _keep(self, planes=np.stack(planes, axis=2))

    def forward(self, directions: Tensor) -> Tensor:
        """Map unit vectors, (n_bonds, 3), to (n_bonds, degrees²)."""
        planes = self.planes.to(directions.dtype)
        product, *factors = (torch.addmm(plane[3], directions, plane[:3]) for plane in planes)
        return math.prod(factors, start=product)


def _planes(degree: int, order: int, count: int) -> np.ndarray:
    """Factor Y_lm into `count` linear functions, (count, 4). Those that it does not need are 1."""
    m = abs(order)
    heights = Legendre.basis(degree).deriv(m).roots().real
    planes = [[0, 0, 1, -height] for height in heights]
    scale = math.prod(range(1, 2 * degree, 2)) / math.factorial(degree - m)  # of its highest power
    if m:
        # sin(mφ), or cos(mφ) for a positive order, is ±2^(m-1) times the product of these sines.
        azimuths = (np.arange(m) + (order > 0) / 2) * math.pi / m
        planes += [[math.sin(angle), -math.cos(angle), 0, 0] for angle in azimuths]
        scale *= 2 ** (m - 1) * math.sqrt(2 / math.perm(degree + m, 2 * m))
    factors = np.array(planes + [[0, 0, 0, 1]] * (count - degree), dtype=float)
    factors[0] *= scale
    return factors


def legendre(cosines: Tensor, degrees: int) -> Tensor:
    """Compute the Legendre polynomials P_l of cosines, (n_triplets,), as (n_triplets, degrees)."""
    values = [torch.zeros_like(cosines), torch.ones_like(cosines)]
    for n in range(1, degrees):
        values.append(((2 * n - 1) * cosines * values[-1] - (n - 1) * values[-2]) / n)
    return torch.stack(values[1:], dim=1)


def _keep(module: nn.Module, **tables: np.ndarray) -> None:
    """Let tables follow a module to its device, and leave them out of its files."""
    for name, table in tables.items():
        module.register_buffer(name, torch.tensor(table).contiguous(), persistent=False)
