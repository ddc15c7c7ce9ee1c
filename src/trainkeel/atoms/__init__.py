"""Structures, interatomic potentials and property models."""

from trainkeel.atoms.calculator import Calculator
from trainkeel.atoms.models.deeppot import DeepPot
from trainkeel.atoms.models.m3gnet import M3GNet
from trainkeel.atoms.models.megnet import MEGNet

__all__ = ["Calculator", "DeepPot", "M3GNet", "MEGNet"]
