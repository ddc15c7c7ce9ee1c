"""A trained model as a file that another program loads."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from trainkeel.atoms.nn.potential import Potential
from trainkeel.base.console import log
from trainkeel.base.errors import InputError, suggest
from trainkeel.base.findings import require_allowable
from trainkeel.base.words import listing
from trainkeel.engine.outputs import writing_outputs
from trainkeel.engine.run_folder import RunFolder
from trainkeel.integrations.lammps import exporting as lammps
from trainkeel.registry import catalog
from trainkeel.registry.model import Model
from trainkeel.registry.models import open_model
from trainkeel.registry.spec import Exporter

#: The format that holds any potential.
_LAMMPS = "lammps"


def export(
    source: str,
    format_name: str,
    out: Path,
    allow: Sequence[str] = (),
    overwrite: bool = False,
    trust_pickle: bool = False,
    params: str | None = None,
    head: int | None = None,
) -> str:
    """Write the model in `source` in another program's format, and say what to do next.

    `params` and `head` say how to read Baskerville's weights.
    """
    offers = {spec.name: spec.upstream.export_formats for spec in catalog.specs()}
    known = sorted({_LAMMPS, *(name for formats in offers.values() for name in formats)})
    if format_name not in known:
        raise InputError(f"--format is {format_name!r:.60}. {suggest(format_name, known)}")
    with writing_outputs(overwrite) as outputs:
        model = (loaded := open_model(source, params, head, trust_pickle=trust_pickle)).model
        if head is not None and not loaded.is_one_head:
            raise InputError(f"--head is for Keras weights, which {source} is not. Remove it.")
        name = model.config.name
        convert: Exporter = lammps.export
        if format_name != _LAMMPS:
            _require_room(model, source, format_name, offers)
            convert = catalog.lookup(name).upstream.exporter(format_name)
        model.require_one_head(source)
        require_allowable(allow, catalog.domain_of(name).codes)
        for key, tensor in model.state_dict().items():
            if not tensor.isfinite().all():
                raise InputError(f"{source} has NaN or Inf in {key}. Export an earlier model.")
        exported = convert(model, source, out, allow)
        file = out / exported.name if exported.name else out
        outputs.claim(file).write_bytes(exported.content)
        for sibling, content in exported.beside.items():
            outputs.claim(file.with_name(sibling)).write_bytes(content)
        if not overwrite:
            _require_unshared(file, exported.beside)
    if (state := RunFolder(loaded.path.parent).status().get("state", "done")) != "done":
        log.warning("The state of the run is %s, so this is its best model so far.", state)
    for warning in exported.warnings:
        log.warning(warning)
    return exported.advice


def _require_unshared(file: Path, beside: Mapping[str, bytes]) -> None:
    """Refuse to change a file, such as params.json, on which another model there may depend."""
    models = {path.name for path in file.parent.glob(f"[!.]*{file.suffix}")}
    others = models - {file.name, *beside}
    for name, content in beside.items():
        shared = file.with_name(name)
        is_changed = shared.is_file() and shared.read_bytes() != content
        if is_changed and shared.suffix != file.suffix and (others or not file.exists()):
            raise InputError(
                f"{file} needs its own {name}, but that of {min(others, default='another model')} "
                "is there. Export into another folder, or add --overwrite."
            )


def _require_room(
    model: Model, source: str, format_name: str, offers: Mapping[str, Sequence[str]]
) -> None:
    """Refuse a model that an upstream program's format cannot hold whole."""
    able = [name for name, formats in offers.items() if format_name in formats]
    if model.config.name not in able:
        raise InputError(
            f"{source} holds {type(model).__name__}, which the format {format_name} cannot "
            f"hold. Only a model trained with --model {listing(able)} can be exported to it."
        )
    require_no_core(model, source)


def require_no_core(model: Model, source: str) -> None:
    """Refuse to write a potential in a format that would lose its repulsive core."""
    if isinstance(model, Potential) and model.config.repulsion == "zbl":
        raise InputError(
            f"{source} has a repulsive core, which that format cannot hold. Export it with "
            "--format lammps, or train with model.repulsion=none."
        )
