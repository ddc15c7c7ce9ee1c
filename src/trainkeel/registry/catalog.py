"""The models that are installed: those that trainkeel ships, and those of plug-ins."""

from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from trainkeel.base.console import log
from trainkeel.base.errors import InputError, suggest

if TYPE_CHECKING:
    from trainkeel.registry.domain import Domain
    from trainkeel.registry.spec import Kind, ModelSpec


ENTRY_POINT_GROUP = "trainkeel.families"
#: Upstream files are offered to the models in this order. The last recognises the most formats.
_BUILT_IN = {
    "seqnn": "trainkeel.families.seqnn:SPEC",
    "m3gnet": "trainkeel.families.m3gnet:SPEC",
    "megnet": "trainkeel.families.megnet:SPEC",
    "mace": "trainkeel.families.mace:SPEC",
    "deepmd": "trainkeel.families.deepmd:SPEC",
    "deeppot": "trainkeel.families.deeppot:SPEC",
}
#: The model for each kind of task, where the user names none.
DEFAULT_MODELS: "dict[Kind, str]" = {
    "tracks": "seqnn",
    "potential": "deeppot",
    "property": "megnet",
}
_DOMAINS: "dict[Kind, str]" = {
    "tracks": "trainkeel.genome.domain:DOMAIN",
    "potential": "trainkeel.atoms.domain:DOMAIN",
    "property": "trainkeel.atoms.domain:DOMAIN",
}


def names() -> list[str]:
    """List the names that `--model` takes, without importing any model.

    Example:
        >>> "m3gnet" in names()
        True
    """
    return sorted(_import_paths())


def lookup(name: object) -> "ModelSpec":
    """Import the model of this name, and return its spec.

    Raises:
        InputError: No such model is installed, or its plug-in cannot be imported.

    Example:
        >>> lookup("m3gnet").kinds
        ('potential', 'property')
    """
    if not isinstance(name, str) or name not in _import_paths():
        raise InputError(
            f"there is no model {name!r}. {suggest(str(name), names())} "
            "If it comes from a plug-in, install that package."
        )
    return resolve_name(_BUILT_IN[name]) if name in _BUILT_IN else _load_plugin(name)


@cache
def specs() -> "list[ModelSpec]":
    """Import every model. A broken plug-in is skipped, so that it cannot stop the others."""
    found = []
    for name in _import_paths():
        try:
            found.append(lookup(name))
        except InputError as error:
            log.warning("Skipped a model: %s", error)
    return found


def domain_of(name: object) -> "Domain":
    """Return the code that prepares data for the model of this name, and evaluates it."""
    return resolve_name(_DOMAINS[lookup(name).kinds[0]])


@cache
def _import_paths() -> dict[str, str]:
    """A plug-in cannot take the name of a built-in model."""
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    return _BUILT_IN | {point.name: point.value for point in plugins if point.name not in _BUILT_IN}


def _load_plugin(name: str) -> "ModelSpec":
    from trainkeel.registry.spec import ModelSpec

    path = _import_paths()[name]
    try:
        spec = resolve_name(path)
    except Exception as error:  # another package's import can fail in any way
        raise InputError(
            f"the plug-in for {name} cannot be imported from {path}: {error!r}. "
            "Correct its code or its entry point and install it again, or uninstall it."
        ) from error
    if not isinstance(spec, ModelSpec) or spec.name != name:
        found = f"is named {spec.name!r}" if isinstance(spec, ModelSpec) else f"is {spec!r:.60}"
        raise InputError(f"{path} {found}, but it has to be a ModelSpec named {name!r}.")
    return spec
