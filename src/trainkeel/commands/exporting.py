"""A trained model as a file that another program loads."""

from collections.abc import Sequence
from pathlib import Path

from trainkeel.base.console import log
from trainkeel.base.errors import InputError, suggest
from trainkeel.base.findings import require_allowable
from trainkeel.base.words import listing
from trainkeel.engine.outputs import writing_outputs
from trainkeel.registry import catalog
from trainkeel.registry.models import open_model


def export(
    source: str,
    format_name: str,
    out: Path,
    allow: Sequence[str] = (),
    overwrite: bool = False,
    trust_pickle: bool = False,
) -> str:
    """Write the model in `source` in an upstream program's format, and say what to do next."""
    offers = {spec.name: spec.upstream.export_formats for spec in catalog.specs()}
    if not (able := [name for name, formats in offers.items() if format_name in formats]):
        known = sorted({name for formats in offers.values() for name in formats})
        raise InputError(f"--format is {format_name!r:.60}. {suggest(format_name, known)}")
    with writing_outputs(overwrite) as outputs:
        model = open_model(source, trust_pickle=trust_pickle).model
        if (name := model.config.name) not in able:
            raise InputError(
                f"{source} holds {type(model).__name__}, which the format {format_name} cannot "
                f"hold. Only a model trained with --model {listing(able)} can be exported to it."
            )
        model.require_one_head(source)
        require_allowable(allow, catalog.domain_of(name).codes)
        for key, tensor in model.state_dict().items():
            if not tensor.isfinite().all():
                raise InputError(f"{source} has NaN or Inf in {key}. Export an earlier model.")
        exported = catalog.lookup(name).upstream.export(model, source, out, allow)
        outputs.claim(out).write_bytes(exported.content)
    for warning in exported.warnings:
        log.warning(warning)
    return exported.advice
