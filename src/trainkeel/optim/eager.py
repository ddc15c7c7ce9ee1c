"""Optimizers that start without PyTorch's compiler.

An optimizer's methods are wrapped so that `torch.compile` will pass over them. Their first call
imports the compiler, which takes as long as PyTorch itself. Our steps are never compiled.
"""

from inspect import unwrap

import torch
from torch import optim


class EagerOptimizer(optim.Optimizer):
    """An optimizer with PyTorch's own methods, less those wrappers."""

    add_param_group = unwrap(optim.Optimizer.add_param_group)
    zero_grad = unwrap(optim.Optimizer.zero_grad)
    state_dict = unwrap(optim.Optimizer.state_dict)
    load_state_dict = unwrap(optim.Optimizer.load_state_dict)


class SGD(optim.SGD, EagerOptimizer):
    """PyTorch's SGD."""

    step = torch.no_grad()(unwrap(optim.SGD.step))


class Adam(optim.Adam, EagerOptimizer):
    """PyTorch's Adam."""

    step = torch.no_grad()(unwrap(optim.Adam.step))


class AdamW(optim.AdamW, EagerOptimizer):
    """PyTorch's AdamW."""

    step = torch.no_grad()(unwrap(optim.AdamW.step))
