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
        Path | None, typer.Option(metavar="FILE", help="SeqNN: write the table by track here.")
    ] = None,
    fidelity: options.Fidelity = None,
    trust_pickle: options.TrustPickle = False,
    pairs: options.Set = None,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Print a model's errors on labelled data."""
    with options.importing():
        from trainkeel.api.scoring import score

    settings = options.settings_from(
        pairs, target=target, fidelity=fidelity, trust_pickle=trust_pickle, allow=allow
    )
    ways = {"head": head, "rc": rc, "shifts": options.shifts_from(shifts), "params": params}
    metrics = score(model, data, settings, split=split, out=out, **ways)
    if as_json:
        options.print_json(metrics)
        return
    if (tracks := metrics.pop("tracks", None)) and not out:
        rows = [list(tracks[0]), *([_cell(value) for value in row.values()] for row in tracks)]
        options.say("".join("\t".join(row) + "\n" for row in rows))
    metrics.pop("groups", None)
    trained = metrics.pop("trained", None)
    options.say(options.metric_lines(metrics))
    if trained:
        options.say(f"Trained on:\n{options.metric_lines(trained)}")


def _cell(value: Any) -> str:
    return f"{value:.4f}" if isinstance(value, float) else " ".join(str(value).split())
