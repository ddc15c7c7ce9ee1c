"""Testing a model on labelled data, and predicting with it. Nothing is approximated here."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from trainkeel.api.domains import domain
from trainkeel.api.models import Loaded, ModelPath, open_model
from trainkeel.api.outputs import writing_outputs
from trainkeel.api.paths import local
from trainkeel.api.requests import Data, Request, sources_of, with_flags
from trainkeel.base import inputs
from trainkeel.base.console import speaking
from trainkeel.base.errors import InputError


def test(
    model: ModelPath | nn.Module,
    data: Data,
    *,
    target: str | Sequence[str] | None = None,
    split: str | None = None,
    head: int | None = None,
    rc: bool = False,
    allow: str | Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Give what `trainkeel test --json` prints.

    The figures and `frames` are of the samples that the model was not trained on. `trained` has
    the same for the others, and `groups` for each file or group. `out` names a table by sample.
    """
    settings = with_flags(settings, {"data.keys.targets": target, "check.allow": allow})
    table = {"out": out and Path(out), "overwrite": overwrite}
    with speaking():
        return score(model, data, settings, split=split, head=head, rc=rc, **table)


test.__test__ = False  # type: ignore[attr-defined]  # or pytest would collect it where imported


def score(
    model: ModelPath | nn.Module, data: Data, settings: Mapping[str, Any], **options: Any
) -> dict[str, Any]:
    request = Request(settings, **options)
    with writing_outputs(request.overwrite) as outputs:
        loaded, sources = _opened(model, request), _sources(data)
        table = request.out and outputs.claim(request.out)
        return domain(loaded.model.config.name).score(loaded, sources, request, table)


def predict(
    model: ModelPath | nn.Module,
    data: Data,
    *,
    allow: str | Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Columns with a row for each sample: `id`, and `prediction` or a potential's outputs."""
    request = Request(with_flags(settings, {"check.allow": allow}))
    with speaking():
        loaded = _opened(model, request)
        return domain(loaded.model.config.name).predict(loaded, _sources(data), request)


def _opened(model: ModelPath | nn.Module, request: Request) -> Loaded:
    if not isinstance(model, nn.Module):
        return open_model(model, request.params, request.head)
    if not hasattr(getattr(model, "config", None), "name"):
        raise InputError(f"a {type(model).__name__} is none of our models. Call it yourself.")
    return Loaded(model, {}, Path())


def _sources(data: Data) -> list[Any]:
    sources = list(map(local, sources_of(data, "data")))
    # The readers note these too, but an output is refused sooner this way.
    inputs.note(*(Path(name) for name in sources if isinstance(name, str) and os.path.isfile(name)))  # noqa: PTH113
    return sources


def write_predictions(
    model: ModelPath, source: str, out: Path, settings: Mapping[str, Any], **options: Any
) -> str:
    """Returns what was written, in a few words."""
    request = Request(settings, **options)
    with writing_outputs(request.overwrite) as outputs:
        loaded = open_model(model, request.params, request.head)
        write = domain(loaded.model.config.name).write_predictions
        return write(loaded, *_sources(source), out, request, outputs)
