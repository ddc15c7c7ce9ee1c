"""SGD and Adam as Keras 2 defines them.

All that they remember is in `state`, weight by weight, because that is what a rollback restores.
A weight with no gradient stands still, and so do its moments.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from trainkeel.optim.eager import EagerOptimizer


class _KerasOptimizer(EagerOptimizer):
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        # One counter serves all weights: each notes the last update that it took part in.
        step = 1 + max((state.get("step", 0) for state in self.state.values()), default=0)
        with torch.no_grad():
            for group in self.param_groups:
                if weights := [weight for weight in group["params"] if weight.grad is not None]:
                    self._update(group, weights, [weight.grad for weight in weights], step)
                for weight in weights:
                    self.state[weight]["step"] = step
        return loss

    def _update(
        self, group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor], step: int
    ) -> None:
        """Update one group's weights. `step` counts from 1."""
        raise NotImplementedError

    def _moments(self, weights: list[Tensor], name: str) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]


class KerasSGD(_KerasOptimizer):
    """SGD with the learning rate inside the velocity, so a new rate acts only on new gradients."""

    def __init__(
        self, weights: Iterable[Tensor], lr: float, momentum: float, weight_decay: float
    ) -> None:
        super().__init__(weights, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    def _update(
        self, group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor], step: int
    ) -> None:
        lr, velocities = float(group["lr"]), self._moments(weights, "velocity")
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
        torch._foreach_mul_(velocities, group["momentum"])
        torch._foreach_add_(velocities, gradients, alpha=-lr)
        torch._foreach_add_(weights, velocities)


class KerasAdam(_KerasOptimizer):
    """Adam with epsilon added before the bias correction, and with AdamW's weight decay."""

    def __init__(
        self,
        weights: Iterable[Tensor],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        fused: bool,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(weights, settings | {"fused": fused})

    def _update(
        self, group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor], step: int
    ) -> None:
        beta1, beta2 = group["betas"]
        # PyTorch's kernels count in a tensor for each weight, on its device if they are fused.
        device = weights[0].device if group["fused"] else "cpu"
        counters = torch.full((len(weights),), step - 1, dtype=torch.float32, device=device)
        adam(
            weights,
            gradients,
            self._moments(weights, "exp_avg"),
            self._moments(weights, "exp_avg_sq"),
            max_exp_avg_sqs=[],
            state_steps=list(counters),
            fused=group["fused"],
            foreach=not group["fused"],
            has_complex=any(map(torch.is_complex, weights)),
            decoupled_weight_decay=True,
            amsgrad=False,
            maximize=False,
            beta1=beta1,
            beta2=beta2,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"] / math.sqrt(1 - beta2**step),
        )
