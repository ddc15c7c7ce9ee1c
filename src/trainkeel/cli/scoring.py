"""The commands `trainkeel test` and `trainkeel predict`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from trainkeel.cli import options


def test(
    model: options.Model,
    data: Annotated[list[str], typer.Argument(metavar="DATA...", help="Labelled data.")],
    target: options.Target = None,
    split: options.Split = None,
    head: options.Head = None,
    rc: options.Rc = False,
    shifts: options.Shifts = None,
    params: options.Params = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A .csv or .tsv for each sample's or track's errors."),
    ] = None,
    overwrite: options.Overwrite = False,
    fidelity: options.Fidelity = None,
    trust_pickle: options.TrustPickle = False,
    device: options.Device = None,
    pairs: options.Set = None,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Print a model's errors on labelled data."""
    with options.importing():
        from trainkeel.commands.scoring import score
        from trainkeel.registry.domain import Request

    settings = options.settings_from(
        pairs,
        target=target,
        fidelity=fidelity,
        trust_pickle=trust_pickle,
        allow=allow,
        device=device,
    )
    request = Request(
        settings, split, head, rc, options.shifts_from(shifts), params, out=out, overwrite=overwrite
    )
    metrics = score(model, data, request)
    if as_json:
        options.print_json(metrics)
        return
    if (tracks := metrics.pop("tracks", None)) and not out:
        rows = [list(tracks[0]), *([_cell(value) for value in row.values()] for row in tracks)]
        options.answer("".join("\t".join(row) + "\n" for row in rows))
    groups, trained = metrics.pop("groups"), metrics.pop("trained", None)
    if trained:
        options.answer("On the samples that the model was not trained on:")
    options.answer(options.metric_lines(metrics))
    if trained:
        options.answer(f"On those that it was trained on:\n{options.metric_lines(trained)}")
    if len(groups) > 1:
        by_part = {name: _by_part(scores) for name, scores in groups.items()}
        options.answer(f"By group:\n{options.group_lines(by_part)}")


def predict(
    model: options.Models,
    source: Annotated[
        str, typer.Argument(metavar="INPUT", help="Structures, or a genome data set or FASTA.")
    ],
    out: Annotated[
        Path,
        typer.Option(metavar="FILE", help="An .extxyz, .traj or .csv; for genomes, .h5 or .bw."),
    ],
    overwrite: options.Overwrite = False,
    split: options.Split = None,
    head: options.Head = None,
    rc: options.Rc = False,
    shifts: options.Shifts = None,
    bed: Annotated[
        str | None, typer.Option(metavar="FILE", help="The intervals in a FASTA.")
    ] = None,
    targets: options.Targets = None,
    tracks: options.Tracks = None,
    untransform: Annotated[
        bool, typer.Option("--untransform", help="Genomes: undo the scale, power and soft clip.")
    ] = False,
    params: options.Params = None,
    fidelity: options.Fidelity = None,
    trust_pickle: options.TrustPickle = False,
    device: options.Device = None,
    pairs: options.Set = None,
    allow: options.Allow = None,
) -> None:
    """Write a model's predictions, or the mean and the spread of several models'."""
    with options.importing():
        from trainkeel.commands.scoring import write_predictions
        from trainkeel.registry.domain import Request

    settings = options.settings_from(
        pairs, fidelity=fidelity, trust_pickle=trust_pickle, allow=allow, device=device
    )
    request = Request(
        settings,
        split,
        head,
        rc,
        options.shifts_from(shifts),
        params,
        bed,
        targets,
        options.names_from(tracks),
        untransform,
        overwrite=overwrite,
    )
    options.say(f"Wrote {write_predictions(options.models_from(model), source, out, request)}.")


def _by_part(scores: dict[str, Any]) -> dict[str, Any]:
    parts = {"unseen": scores, "trained": scores.get("trained", {})}
    return {name: metrics for name, metrics in parts.items() if metrics.get("frames")}


def _cell(value: object) -> str:
    return f"{value:.4f}" if isinstance(value, float) else " ".join(str(value).split())
