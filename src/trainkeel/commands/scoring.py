"""Testing a model on labelled data, and predicting with it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from torch import nn

from trainkeel.atoms.readers import Table
from trainkeel.base import inputs
from trainkeel.base.console import console_logging
from trainkeel.base.devices import choose_device, computing_on
from trainkeel.base.errors import InputError
from trainkeel.base.settings import Tree
from trainkeel.commands.arguments import Data, sources_of, with_flags
from trainkeel.engine.outputs import writing_outputs
from trainkeel.registry.catalog import domain_of
from trainkeel.registry.domain import Domain, Request
from trainkeel.registry.ensembles import members_of
from trainkeel.registry.layers import as_layer
from trainkeel.registry.model import Loaded, Model
from trainkeel.registry.models import ModelPath, open_model
from trainkeel.registry.paths import local

#: One model or several, each loaded or by its path.
Models = ModelPath | nn.Module | Sequence[ModelPath | nn.Module]


def test(
    model: ModelPath | nn.Module,
    data: Data,
    *,
    target: str | Sequence[str] | None = None,
    split: str | None = None,
    head: int | None = None,
    rc: bool = False,
    allow: str | Sequence[str] | None = None,
    settings: Mapping[str, object] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Tree:
    """Score a model on labelled data, as `trainkeel test` does.

    Args:
        model: A loaded model, or any path that `load` takes.
        data: Paths, or structures in memory.
        out: A file for a table with a row for each sample, or for each track.

    Returns:
        What `trainkeel test --json` prints. The figures and `frames` are of the samples that the
        model was not trained on. `trained` has the same for the others, and `groups` for each
        file or group.

    Example:
        >>> scores = test("runs/alloy", "new.extxyz")
        >>> scores["frames"], scores["force_rmse"] < 1
        (4, True)
    """
    settings = with_flags(settings, {"data.keys.targets": target, "check.allow": allow})
    table = Path(out) if out else None
    request = Request(settings, split=split, head=head, rc=rc, out=table, overwrite=overwrite)
    with console_logging():
        return score(model, data, request)


test.__test__ = False  # type: ignore[attr-defined]  # or pytest would collect it where imported


def predict(
    model: Models,
    data: Data,
    *,
    allow: str | Sequence[str] | None = None,
    settings: Mapping[str, object] | None = None,
) -> Tree:
    """Predict for each sample of `data`, which need have no labels.

    Args:
        model: A loaded model or any path that `load` takes, a list of these, or a folder of runs.

    Returns:
        Columns with a row for each sample. Beside `id`, a potential gives `energy` in eV, `forces`
        as (n_atoms, 3) arrays in eV/Å, and `stress` as (6,) arrays in eV/Å³. Any other model
        gives `prediction`. Several models give their mean, and their standard deviation as
        `energy_std`, `prediction_std` and so on.

    Example:
        >>> from ase.build import bulk
        >>> predict("runs/alloy", [bulk("Cu", cubic=True)])["forces"][0].shape
        (4, 3)
    """
    request = Request(with_flags(settings, {"check.allow": allow}))
    with console_logging(), on_device(request):
        domain, members = open_together(model, request)
        return domain.predict(members, _sources(data), request)


def score(model: ModelPath | nn.Module, data: Data, request: Request) -> Tree:
    """Do the work of `test`, with every option of the command."""
    with writing_outputs(request.overwrite) as outputs, on_device(request):
        loaded, sources = _opened(model, request), _sources(data)
        table = outputs.claim(request.out) if request.out else None
        return domain_of(loaded.model.config.name).score(loaded, sources, request, table)


def write_predictions(model: Models, source: str, out: Path, request: Request) -> str:
    """Write the predictions for one input to `out`, and say in a few words what was written."""
    with writing_outputs(request.overwrite) as outputs, on_device(request):
        domain, members = open_together(model, request)
        return domain.write_predictions(members, _local_input(source), out, request, outputs)


def on_device(request: Request) -> AbstractContextManager[None]:
    """Set PyTorch up for the device that the request names."""
    return computing_on(choose_device(str(as_layer(request.settings).get("train.device", "auto"))))


def _opened(model: ModelPath | nn.Module, request: Request) -> Loaded[Model]:
    if not isinstance(model, nn.Module):
        is_trusted = as_layer(request.settings).get("data.trust_pickle") is True
        return open_model(model, request.params, request.head, trust_pickle=is_trusted)
    if not isinstance(model, Model):
        raise InputError(f"a {type(model).__name__} is none of our models. Call it yourself.")
    return Loaded(model)


def open_together(models: Models, request: Request) -> tuple[Domain, list[Loaded[Model]]]:
    """Open one model or several, and give the domain that they share."""
    members = [_opened(model, request) for model in members_of(models)]
    names = [loaded.model.config.name for loaded in members]
    if others := [name for name in names if domain_of(name) is not domain_of(names[0])]:
        raise InputError(f"{names[0]} and {others[0]} read other kinds of data. Give one kind.")
    return domain_of(names[0]), members


def _sources(data: Data) -> list[str | Table]:
    sources = sources_of(data, "data")
    return [_local_input(source) if isinstance(source, str) else source for source in sources]


def _local_input(source: str) -> str:
    path = local(source)
    # The readers note their files too, but this way an output that is an input is refused sooner.
    if os.path.isfile(path):  # noqa: PTH113 (pathlib's raises for a name that is too long)
        inputs.note(Path(path))
    return path
