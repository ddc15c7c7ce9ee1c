"""SOAP: Adam in the eigenbasis of each weight's gradient covariance (Vyas et al., 2409.11321).

The paper starts from an eigendecomposition, and sorts the vectors as it goes. Both turn rounding
errors into other updates, so here the bases start as the identity and only ever move smoothly.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainkeel.base.errors import InputError

_LONGEST_AXIS = 256  # the cost grows with its cube
_LONGEST_FACTOR = 128
_EARLY = 20  # steps, in which covariances and bases are still far from settled
_COVARIANCE_EVERY, _BASES_EVERY = 3, 10
#: Of the mean eigenvalue. A direction that has seen less than this stays where it is. With far
#: less, the first steps' thin covariances blow rounding errors up until runs on other ranks part.
_DAMPING = 0.1
#: Of the gradient's root mean square. Adam would blow rounding errors up to full-sized steps.
_FLOOR = 1e-4


class SOAP(Optimizer):
    """A vector, or a weight with an axis that cannot be factored, is updated as by Adam."""

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise InputError("SOAP takes no closure. Call backward(), and then step().")
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    if not (state := self.state[weight]):
                        state.update(_fresh(weight))
                    state["step"] += 1
                    _update(weight, grad := weight.grad.to_dense(), state, group)
                    if state["bases"]:
                        _follow(grad, state, group["betas"][1])


def _fresh(weight: Tensor) -> dict[str, Any]:
    sizes = axes(weight.shape)
    return {
        "step": 0,
        "exp_avg": weight.new_zeros(weight.numel()),  # both are kept in the turned basis
        "exp_avg_sq": weight.new_zeros(weight.numel()),
        "covariances": [weight.new_zeros(size, size) for size in sizes],
        "bases": [weight.new_ones(size).diag() for size in sizes],
    }


def _update(weight: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    (beta1, beta2), step, bases = group["betas"], state["step"], state["bases"]
    turned = _turn(grad, bases)
    mean = state["exp_avg"].lerp_(turned, 1 - beta1)
    square = state["exp_avg_sq"].mul_(beta2).addcmul_(turned, turned, value=1 - beta2)
    floor = square.mean().mul_(_FLOOR**2).add_(group["eps"] ** 2)
    direction = _turn((square + floor).rsqrt_().mul_(mean), [basis.T for basis in bases])
    if group["weight_decay"]:
        weight.mul_(1 - group["lr"] * group["weight_decay"])
    rate = group["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    weight.sub_(direction.view(weight.shape), alpha=rate)


def _follow(grad: Tensor, state: dict[str, Any], beta: float) -> None:
    """Add the gradient to the covariances, and turn the bases towards their eigenvectors."""
    step = state["step"]
    every = 1 if step < _EARLY else _COVARIANCE_EVERY
    if step % every == 0:
        for covariance in state["covariances"]:
            rows = grad.reshape(len(covariance), -1)
            covariance.addmm_(rows, rows.T, beta=beta**every, alpha=(1 - beta) * every)
            grad = rows.T
    if step % _BASES_EVERY and step not in (1, 2, 3, 5, 7):
        return
    turns = []
    for covariance, basis in zip(state["covariances"], state["bases"], strict=True):
        scale = covariance.diagonal().mean().clamp(min=torch.finfo(basis.dtype).tiny)
        nearer = torch.linalg.qr(torch.addmm(basis, covariance / scale, basis, beta=_DAMPING)).Q
        turns.append(basis.T @ nearer)
        basis.copy_(nearer)
    state["exp_avg"].copy_(_turn(state["exp_avg"], turns))
    state["exp_avg_sq"].copy_(_turn(state["exp_avg_sq"], [turn.square() for turn in turns]))


def _turn(values: Tensor, bases: Sequence[Tensor]) -> Tensor:
    """Each product turns the first axis and makes it the last, so they end in their own order."""
    for basis in bases:
        values = values.reshape(len(basis), -1).T @ basis
    return values.reshape(-1)


def axes(shape: Sequence[int]) -> list[int]:
    """The sizes of the axes that are turned, with a long one taken as several short ones."""
    sizes = [size for size in shape if size > 1]
    factors = [factor for size in sizes for factor in _factors(size)]
    return factors if len(sizes) > 1 and max(factors) <= _LONGEST_AXIS else []


def _factors(size: int) -> list[int]:
    outer = max(n for n in range(1, _LONGEST_FACTOR + 1) if size % n == 0)
    return [size] if size <= _LONGEST_AXIS or outer == 1 else [outer, *_factors(size // outer)]
