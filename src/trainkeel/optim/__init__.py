"""Optimizers, learning-rate schedules and gradient clipping, for any PyTorch loop."""

from torch.optim import SGD, Adam, AdamW

from trainkeel.optim.clipping import Clipping
from trainkeel.optim.scheduler import Scheduler
from trainkeel.optim.schedules import (
    Constant,
    Cosine,
    Cyclical,
    Exponential,
    OneCycle,
    ReduceOnPlateau,
    Warmup,
)
from trainkeel.optim.soap import SOAP

__all__ = [
    "SGD",
    "SOAP",
    "Adam",
    "AdamW",
    "Clipping",
    "Constant",
    "Cosine",
    "Cyclical",
    "Exponential",
    "OneCycle",
    "ReduceOnPlateau",
    "Scheduler",
    "Warmup",
]
