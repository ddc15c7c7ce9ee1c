"""Testing a model on labelled data, and predicting with it. Nothing is approximated here."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from trainkeel.api.domains import domain
from trainkeel.api.models import Loaded, ModelPath, open_model
from trainkeel.api.paths import local
from trainkeel.api.requests import Data, Request, sources_of
from trainkeel.base.console import speaking
from trainkeel.base.errors import InputError


def score(
    model: ModelPath, paths: Sequence[str], settings: Mapping[str, Any], **options: Any
) -> dict[str, Any]:
    request = Request(settings, **options)
    loaded = open_model(model, request.params, request.head)
    return domain(loaded.model.config.name).score(loaded, list(map(local, paths)), request)


def predict(
    model: ModelPath | nn.Module, data: Data, *, settings: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Columns with a row for each sample: `id`, and `prediction` or a potential's outputs."""
    with speaking():
        if isinstance(model, nn.Module) and not hasattr(getattr(model, "config", None), "name"):
            raise InputError(f"a {type(model).__name__} is none of our models. Call it yourself.")
        loaded = Loaded(model, {}, Path()) if isinstance(model, nn.Module) else open_model(model)
        sources, request = list(map(local, sources_of(data, "data"))), Request(settings or {})
        return domain(loaded.model.config.name).predict(loaded, sources, request)


def write_predictions(
    model: ModelPath, source: str, out: Path, settings: Mapping[str, Any], **options: Any
) -> str:
    """Returns what was written, in a few words."""
    request = Request(settings, **options)
    loaded = open_model(model, request.params, request.head)
    try:
        with suppress(FileExistsError):  # the writer has a better message for that
            out.parent.mkdir(parents=True, exist_ok=True)
        return domain(loaded.model.config.name).write_predictions(
            loaded, local(source), out, request
        )
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}.") from None
