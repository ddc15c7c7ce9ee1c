"""Structures and interatomic potentials."""

from trainkeel.atoms.calculator import Calculator
from trainkeel.atoms.models.deeppot import DeepPot

__all__ = ["Calculator", "DeepPot"]
