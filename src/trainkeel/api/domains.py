"""Structures and genomes each have a package here, and the two offer the same functions."""

from importlib import import_module
from types import ModuleType

from trainkeel.api.sections import known_name


def domain(model_name: str) -> ModuleType:
    known_name(model_name)
    return import_module("trainkeel.api.atoms")
