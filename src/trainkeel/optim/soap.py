"""SOAP: Adam in the eigenbasis of each weight's gradient covariance (Vyas et al., 2409.11321).

The paper starts from an eigendecomposition, and sorts the vectors as it goes. Both let rounding
errors change the updates, so here the bases start as the identity and only ever move smoothly.

A model has many small weights of a few shapes, so those of one shape are updated as one stack. On
a CPU the loops of soap.c take the small ones, as PyTorch's calls would outlast their work.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import is_
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainkeel.base.errors import InputError
from trainkeel.kernels.library import Field, Library, struct
from trainkeel.kernels.products import product
from trainkeel.optim.eager import EagerOptimizer

_MAX_AXIS = 256  # the cost grows with its cube
_MAX_FACTOR = 128
_EARLY_STEPS = 20  # in these the covariances change fast, and are updated at every step
_COVARIANCE_EVERY, _BASES_EVERY = 3, 10
#: A direction whose eigenvalue is below this fraction of the mean barely moves. With far less, the
#: low-rank covariances of the first steps amplify rounding errors, and results depend on the ranks.
_DAMPING = 0.1
#: The floor of Adam's denominator, as a fraction of the gradient's root mean square. Without it,
#: rounding errors would become full-sized steps.
_FLOOR = 1e-4
#: The most numbers in a weight that soap.c takes. A larger one gains from being shared by threads.
_ROOM = _MAX_AXIS**2
_LOOPS = {
    dtype: Library(Path(__file__).with_suffix(".c"), dtype, ROOM=_ROOM)
    for dtype in (torch.float32, torch.float64)
}


class SOAP(EagerOptimizer):
    """Adam in the eigenbasis of each weight's gradient covariance.

    A vector, or a weight with a long axis that cannot be factored, is updated as by Adam.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = SOAP(model.parameters(), lr=3e-3)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> optimizer.step()
    """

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
        self._stacks: list[_Stack] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._stacks = []

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise InputError("SOAP takes no closure. Call backward(), and then step().")
        earlier = {tuple(map(id, stack.weights)): stack for stack in self._stacks}
        self._stacks = []
        for group in self.param_groups:
            for (step, *_), shapes in self._count_step(group["params"]).items():
                stacks = [self._stack_of(weights, earlier) for weights in shapes.values()]
                self._stacks += stacks
                _update(stacks, step, group)
        for stack in earlier.values():
            stack.release_idle()

    def _count_step(self, weights: list[Tensor]) -> dict[tuple, dict[torch.Size, list[Tensor]]]:
        """Count a step for the weights with a gradient. Sort them by count and type, then shape."""
        alike: dict[tuple, dict[torch.Size, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        for weight in weights:
            if weight.grad is not None:
                state = self.state[weight]
                if not state:
                    state.update(_initial_state(weight))
                state["step"] += 1
                alike[state["step"], weight.dtype, weight.device][weight.shape].append(weight)
        return alike

    def _stack_of(self, weights: list[Tensor], earlier: dict[tuple, "_Stack"]) -> "_Stack":
        """Take these weights' stack out of the `earlier` ones, or make it if that is outdated."""
        states = [self.state[weight] for weight in weights]
        stack = earlier.pop(tuple(map(id, weights)), None)
        return stack if stack and stack.holds(states) else _Stack(weights, states)


class _Stack:
    """The state of weights of one shape, joined along a first axis.

    Each weight's own state becomes views of it, so it is saved and restored as any optimizer's is.
    """

    def __init__(self, weights: list[Tensor], states: list[dict[str, Any]]) -> None:
        self.weights, self._states = weights, states
        kinds = zip(*map(_tensors_of, states), strict=True)
        joined = [torch.stack(tensors).to(weights[0]) for tensors in kinds]
        #: The moments are (n_weights, n_numbers), and an axis's matrices (n_weights, size, size).
        self.mean, self.square, *matrices = joined
        self.covariances, self.bases = _halves(matrices)
        self._views = list(zip(*(tensor.unbind() for tensor in joined), strict=True))
        for state, views in zip(states, self._views, strict=True):
            _set_tensors(state, views)

    @cached_property
    def packed(self) -> array:
        """The stack as soap.c's `Stack`."""
        pairs = zip(self.covariances, self.bases, strict=True)
        axes = [field for pair in pairs for field in (pair[0].shape[1], *pair)]
        return struct([self.mean.shape[1], len(self.bases), self.mean, self.square, *axes])

    def holds(self, states: list[dict[str, Any]]) -> bool:
        """Tell whether these states are still views of the stack. A rollback may replace them."""
        if (self.mean.dtype, self.mean.device) != (self.weights[0].dtype, self.weights[0].device):
            return False
        pairs = zip(states, self._views, strict=True)
        return all(all(map(is_, _tensors_of(state), views)) for state, views in pairs)

    def release_idle(self) -> None:
        """Give each weight that sits out a step its own state, so that the stack can be freed."""
        for weight, state in zip(self.weights, self._states, strict=True):
            if weight.grad is None and state:
                _set_tensors(state, [tensor.clone() for tensor in _tensors_of(state)])

    def suits_loops(self) -> bool:
        """Tell whether soap.c can update these weights."""
        loops, size = _LOOPS.get(self.mean.dtype), self.mean.shape[1]
        if not (loops and 0 < size <= _ROOM and loops.can_take(self.mean)):
            return False
        # The state of another model can be loaded, and C would not notice its other sizes.
        return size == self.weights[0].numel() and all(map(Tensor.is_contiguous, self.weights))

    def gradients(self) -> Tensor:
        """Join the gradients: (n_weights, n_numbers)."""
        dense = [weight.grad.to_dense() for weight in self.weights]  # type: ignore[union-attr]
        return (torch.stack(dense) if len(dense) > 1 else dense[0]).reshape(self.mean.shape)


def _initial_state(weight: Tensor) -> dict[str, Any]:
    sizes = axes(weight.shape)
    return {
        "step": 0,
        "exp_avg": weight.new_zeros(weight.numel()),  # both are kept in the rotated basis
        "exp_avg_sq": weight.new_zeros(weight.numel()),
        "covariances": [weight.new_zeros(size, size) for size in sizes],
        "bases": [weight.new_ones(size).diag() for size in sizes],
    }


def _tensors_of(state: dict[str, Any]) -> list[Tensor]:
    return [state["exp_avg"], state["exp_avg_sq"], *state["covariances"], *state["bases"]]


def _set_tensors(state: dict[str, Any], tensors: Sequence[Tensor]) -> None:
    state["exp_avg"], state["exp_avg_sq"], *matrices = tensors
    state["covariances"], state["bases"] = _halves(matrices)


def _halves(tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    return tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]


class _Settings(NamedTuple):
    """The numbers of one update, which are also soap.c's `Settings`."""

    beta1: float
    beta2: float
    rate: float  # with Adam's correction of the bias
    shrink: float  # what the weight decay leaves
    eps: float
    floor: float
    decay: float  # of the covariances
    share: float  # of this gradient in them, or 0 if they are not due


def _update(stacks: list[_Stack], step: int, group: dict[str, Any]) -> None:
    """Take a step with weights of one type that have all taken as many."""
    lr, (beta1, beta2) = float(group["lr"]), group["betas"]
    rate = lr * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    every = 1 if step < _EARLY_STEPS else _COVARIANCE_EVERY
    decay, share = beta2**every, 0 if step % every else (1 - beta2) * every
    shrink = 1 - lr * group["weight_decay"]
    settings = _Settings(beta1, beta2, rate, shrink, group["eps"], _FLOOR, decay, share)
    by_form = defaultdict(list)
    for stack in stacks:
        by_form[_update_in_c if stack.suits_loops() else _update_in_torch].append(stack)
    for update, chosen in by_form.items():
        update(chosen, settings)
    if step % _BASES_EVERY == 0 or step in (1, 2, 3, 5, 7):
        _turn_bases([stack for stack in stacks if stack.bases])


def _update_in_c(stacks: list[_Stack], settings: _Settings) -> None:
    fields: list[Field] = []
    for stack in stacks:
        for place, weight in enumerate(stack.weights):
            gradient = weight.grad.to_dense()  # type: ignore[union-attr]
            fields += stack.packed, place, weight, gradient.to(weight.dtype).contiguous()
    weights = [weight for stack in stacks for weight in stack.weights]
    threads = min(torch.get_num_threads(), len(weights))
    scratch, loops = weights[0].new_empty(threads, 3, _ROOM), _LOOPS[weights[0].dtype]
    loops.run("update_weights", fields, len(weights), array("d", settings), scratch, threads)
    torch.autograd.graph.increment_version(weights)


def _update_in_torch(stacks: list[_Stack], settings: _Settings) -> None:
    rotated = []
    for stack in stacks:
        gradients = stack.gradients()
        if settings.share:
            _add_to_covariances(stack, gradients, settings.decay, settings.share)
        rotated.append(_rotate(gradients, stack.bases))
    means, squares = [stack.mean for stack in stacks], [stack.square for stack in stacks]
    torch._foreach_lerp_(means, rotated, 1 - settings.beta1)
    torch._foreach_mul_(squares, settings.beta2)
    torch._foreach_addcmul_(squares, rotated, rotated, 1 - settings.beta2)
    del rotated

    weights = [weight for stack in stacks for weight in stack.weights]
    if settings.shrink != 1:
        torch._foreach_mul_(weights, settings.shrink)
    torch._foreach_sub_(weights, _directions(stacks, settings.eps), alpha=settings.rate)


def _directions(stacks: list[_Stack], eps: float) -> list[Tensor]:
    """Give Adam's direction for each weight, rotated back into the weight's own axes."""
    floors = [stack.square.mean(dim=1, keepdim=True) for stack in stacks]
    torch._foreach_mul_(floors, _FLOOR**2)
    torch._foreach_add_(floors, eps**2)
    ratios = [stack.square + floor for stack, floor in zip(stacks, floors, strict=True)]
    torch._foreach_rsqrt_(ratios)
    torch._foreach_mul_(ratios, [stack.mean for stack in stacks])
    directions: list[Tensor] = []
    for stack in stacks:
        direction = _rotate(ratios.pop(0), [basis.mT for basis in stack.bases])
        directions += direction.view(len(stack.weights), *stack.weights[0].shape).unbind()
    return directions


def _add_to_covariances(stack: _Stack, gradients: Tensor, decay: float, share: float) -> None:
    for covariance in stack.covariances:
        rows = gradients.reshape(*covariance.shape[:2], -1)
        gradients = rows.mT
        covariance.baddbmm_(rows, gradients, beta=decay, alpha=share)


def _turn_bases(stacks: list[_Stack]) -> None:
    """Rotate the bases towards the covariances' eigenvectors, and the moments with them."""
    by_size = defaultdict(list)
    for stack in stacks:
        for covariance, basis in zip(stack.covariances, stack.bases, strict=True):
            by_size[basis.shape[-1]].append((covariance, basis))
    rotation_of: dict[Tensor, Tensor] = {}
    for pairs in by_size.values():
        covariances, bases = zip(*pairs, strict=True)
        old, counts = torch.cat(bases), [len(basis) for basis in bases]
        new = _power_step(torch.cat(covariances), old)
        rotation_of.update(zip(bases, product(old.mT, new).split(counts), strict=True))
        torch._foreach_copy_(bases, new.split(counts))
    for stack in stacks:
        rotations = [rotation_of[basis] for basis in stack.bases]
        mean = _rotate(stack.mean, rotations)
        square = _rotate(stack.square, torch._foreach_mul(rotations, rotations))
        torch._foreach_copy_([stack.mean, stack.square], [mean, square])


def _power_step(covariances: Tensor, bases: Tensor) -> Tensor:
    """Take one damped step of power iteration. All are (n_matrices, size, size)."""
    scales = covariances.diagonal(dim1=1, dim2=2).mean(dim=1).clamp(torch.finfo(bases.dtype).tiny)
    moved = product(covariances / scales[:, None, None], bases).add_(bases, alpha=_DAMPING)
    return torch.linalg.qr(moved).Q if moved.is_cpu else _cholesky_q(moved)


def _cholesky_q(matrices: Tensor) -> Tensor:
    """Give the Q of QR in a way that a GPU takes as one batch, and not matrix by matrix.

    It squares the condition number, which the damping keeps far within what float64 can bear.
    """
    rows = matrices.double().mT
    factors = torch.linalg.cholesky_ex(rows @ rows.mT).L
    return torch.linalg.solve_triangular(factors, rows, upper=False).mT.to(matrices.dtype)


def _rotate(values: Tensor, bases: Sequence[Tensor]) -> Tensor:
    """Multiply each axis of a stack, (n_weights, n_numbers), by its bases."""
    # Each product moves the first axis to the end, so the axes finish in their original order.
    for basis in bases:
        values = product(values.reshape(*basis.shape[:2], -1).mT, basis)
    return values.flatten(1)


def axes(shape: Sequence[int]) -> list[int]:
    """Give the sizes of the axes that get a basis, with a long one split into short ones."""
    sizes = [size for size in shape if size > 1]
    factors = [factor for size in sizes for factor in _factors(size)]
    return factors if len(sizes) > 1 and max(factors) <= _MAX_AXIS else []


def _factors(size: int) -> list[int]:
    outer = max(n for n in range(1, _MAX_FACTOR + 1) if size % n == 0)
    return [size] if size <= _MAX_AXIS or outer == 1 else [outer, *_factors(size // outer)]
