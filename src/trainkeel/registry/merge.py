"""The whole config, in one merge.

From the bottom up, its layers are: the recipe, or an upstream program's defaults; what a fine-tune
inherits from its starting model; the file; `--set` and the flags. On a resume, the run's own
settings take the place of the first two.
"""

import os
import re
from collections.abc import Container, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from trainkeel.base.console import log
from trainkeel.base.documents import read_document
from trainkeel.base.errors import InputError
from trainkeel.base.remote import is_url
from trainkeel.base.settings import Layer, Tree, assign, lookup, parse
from trainkeel.registry import catalog
from trainkeel.registry.layers import as_layer, put_over, put_under, remove, spelt_out
from trainkeel.registry.model import Model
from trainkeel.registry.models import name_of, open_model
from trainkeel.registry.paths import local, locate_paths
from trainkeel.registry.resuming import FROM_DATA, Earlier
from trainkeel.registry.schema import config_class_for
from trainkeel.registry.sections import Config
from trainkeel.registry.spec import Translation
from trainkeel.registry.unread import settle_unread

#: A config file, or its contents.
ConfigSource = str | os.PathLike[str] | Mapping[str, object] | None

#: It lets a pickle run code, so no file may set it: only a flag, or `settings` in Python.
_TRUST = "data.trust_pickle"


class Merged(NamedTuple):
    config: Config
    #: The settings that the user wrote, in the file or on the command line.
    written: Layer
    #: What to tell the user.
    notes: list[str]


def assemble(source: ConfigSource, settings: Layer, defaults: Tree | None = None) -> Config:
    """Give the config of `merge`, and log its notes.

    Example:
        >>> config = assemble({"model": "m3gnet"}, {"optimizer.lr": 0.002})
        >>> config.optimizer.name, config.optimizer.lr
        ('soap', 0.002)
    """
    merged = merge(source, settings, defaults=defaults)
    for note in merged.notes:
        log.info(note)
    return merged.config


def merge(
    source: ConfigSource,
    settings: Layer,
    earlier: Earlier | None = None,
    defaults: Tree | None = None,
) -> Merged:
    """Merge the layers. A default that does not fit is left out, and a user's key is refused.

    Args:
        source: A file, or its contents.
        settings: `--set` and the flags, by dotted key.
        earlier: The run that is being resumed. The model that it began from may be gone.
        defaults: Sections that go over the recipe, such as those that a model file holds.
    """
    name = str(source) if isinstance(source, str | os.PathLike) else "config"
    request = _read_request(source, as_layer(settings), name)
    name = f"{name} with the options given" if settings else name
    tree, displaced = request.tree, request.displaced
    notes = [f"The options given take the place of {spelt_out(displaced)}."] if displaced else []

    resumed = earlier.settings.get("model") if earlier else None
    spec = catalog.lookup(_model_name(tree, resumed))
    assign(tree, "model.name", spec.name)
    domain, start = catalog.domain_of(spec.name), cache(partial(_starting_model, tree))
    domain.settle_outputs(tree, resumed, start)
    written = as_layer(tree)
    if earlier and not earlier.is_of_kind(tree["model"]):
        earlier = None  # it is refused later, with the differences

    kind = domain.kind_of_task(tree) if len(spec.kinds) > 1 else None
    recipe = spec.recipe(kind or spec.kinds[0]).defaults(tree) if request.uses_recipe else {}
    if config_class_for(tree["model"]) is domain.config:  # the model stays a name, for the check
        recipe = {key: value for key, value in recipe.items() if not key.startswith("model.")}
    lower = [_for_units_given(as_layer(defaults or {}), written), request.implied, recipe]
    needs_start = not resumed or (earlier and earlier.withdrawn(written))
    inherited = _for_units_given(domain.inherited(tree, start), written) if needs_start else {}
    if earlier:
        notes += _resume(tree, earlier, [inherited, *lower])
        inherited = {}
    else:
        inherited = put_under(tree, inherited)
        for layer in lower:
            put_under(tree, layer)
    if _TRUST not in written:  # a model or a run cannot grant it either
        remove(tree, _TRUST)
    own = as_layer(earlier.settings) if earlier else {}
    notes += settle_unread(tree, written, recipe, own, name)
    if inherited := _only(inherited, as_layer(tree)):
        notes.append(f"Inherited from {lookup(tree, 'train.init')}: {spelt_out(inherited)}.")
    return Merged(parse(config_class_for(tree["model"]), tree, name), written, notes)


def _read_request(source: ConfigSource, settings: Layer, name: str) -> Translation:
    """Read what the user asks for: the file, in trainkeel's keys, with the command line over it."""
    folder: Path | str
    if isinstance(source, str | os.PathLike):
        if Path(source).is_dir():
            raise InputError(f"{source} is a folder, not a config. Give data with --data.")
        document = read_document(Path(local(source)))
        folder = name.partition("?")[0].rpartition("/")[0] if is_url(name) else Path(source).parent
    else:
        document, folder = deepcopy(dict(source or {})), Path()

    translations = (spec.upstream.translate(document, settings, name) for spec in catalog.specs())
    request = next(filter(None, translations), Translation(document, implied={}))
    tree = request.tree
    if isinstance(tree.get("model"), str):
        tree["model"] = {"name": tree["model"]}
    if isinstance(settings.get("model"), str):
        settings = {"model.name": settings.pop("model")} | settings
    locate_paths(tree, folder)

    if remove(tree, _TRUST) and not settings.get(_TRUST):
        log.info("%s has %s, which counts only on the command line.", name, _TRUST)
    displaced = put_over(tree, deepcopy(settings | _accumulated(tree, settings)))
    return replace(request, displaced=request.displaced | displaced)


def _only(layer: Layer, keys: Container[str]) -> Layer:
    return {key: value for key, value in layer.items() if key in keys}


def _accumulated(tree: Tree, settings: Layer) -> Layer:
    """Give the keys that collect the cures of findings, where an option adds to the file."""
    added: Layer = {}
    for key in ("check.allow", "data.units.files"):
        old, new = lookup(tree, key), settings.get(key)
        if old and new:
            are_mappings = isinstance(old, Mapping) and isinstance(new, Mapping)
            added[key] = old | new if are_mappings else _as_list(old) + _as_list(new)
    return added


def _as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _model_name(tree: Tree, resumed: Tree | None) -> object:
    """Take the user's choice, or else the starting model's name, or else go by the data."""
    if name := lookup(tree, "model.name"):
        return name
    if lookup(tree, "model.trunk"):
        return catalog.DEFAULT_MODELS["tracks"]
    if isinstance(init := lookup(tree, "train.init"), str):
        return resumed["name"] if resumed else name_of(init)
    candidates = catalog.DEFAULT_MODELS.items()
    return next(n for kind, n in candidates if catalog.domain_of(n).kind_of_task(tree) == kind)


def _starting_model(tree: Tree) -> Model | None:
    """Open the model of `train.init`. If that fails or it is another model, that is said later."""
    if isinstance(init := lookup(tree, "train.init"), str):
        with suppress(InputError):
            model = open_model(init, trust_pickle=lookup(tree, _TRUST) is True).model
            return model if model.config.name == tree["model"]["name"] else None
    return None


def _for_units_given(remembered: Layer, written: Layer) -> Layer:
    """Remembered units hold for some formats only. Once the user gives one, they hold for all."""
    if any(re.match(r"data\.units\.(?!files)", key) for key in written):
        return _only(remembered, remembered.keys() - {"data.units.formats"})
    return remembered


def _resume(tree: Tree, earlier: Earlier, defaults: list[Layer]) -> list[str]:
    """Fill the tree with the run's own settings, and say where a new run would get others."""
    written, anew = as_layer(tree), _as_new(deepcopy(tree), defaults)
    put_over(tree, earlier.resolved(written))
    kept = earlier.kept(written)
    filled = put_under(tree, kept)
    # Any other key was added after the run began, so it has its field's default.
    left = (as_layer(earlier.settings).keys() - kept.keys()) | earlier.withdrawn(written)
    for layer in defaults:
        put_under(tree, _only(layer, left))
    expected = (*FROM_DATA, "model.") if lookup(tree, "train.init") else FROM_DATA
    differing = {
        key: value
        for key, value in filled.items()
        if anew.get(key, value) != value and not key.startswith(expected)
    }
    return [f"The run keeps its own {spelt_out(differing)}."] if differing else []


def _as_new(tree: Tree, defaults: list[Layer]) -> Layer:
    """Give the settings that a new run would have, or none if it would be refused."""
    with suppress(InputError):
        for layer in defaults:
            put_under(tree, layer)
        settle_unread(tree, written={}, recipe={}, own={}, source="")
        return as_layer(parse(config_class_for(tree["model"]), tree, "").model_dump(mode="json"))
    return {}
