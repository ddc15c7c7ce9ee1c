"""Structures and genomes each have a package here, and the two offer the same functions."""

from importlib import import_module
from types import ModuleType

from trainkeel.api.sections import known_name


def domain(model_name: str) -> ModuleType:
    return import_module(
        f"trainkeel.api.{'genome' if known_name(model_name) == 'seqnn' else 'atoms'}"
    )
