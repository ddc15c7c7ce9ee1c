"""The command `trainkeel audit`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from trainkeel.cli import options

_MOST_SUSPECTS = 40


def audit(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run folder, or one of `train --folds`.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="An .extxyz or a targets table: the data without the suspects."
        ),
    ] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="The training data, if it has moved. May be repeated."),
    ] = None,
    valid: options.Valid = None,
    overwrite: options.Overwrite = False,
    trust_pickle: options.TrustPickle = False,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Name the samples or tracks whose labels are probably wrong, with the likely cause."""
    with options.importing():
        from trainkeel.commands.auditing import audit

    results = audit(
        run,
        data=data,
        valid=valid,
        out=out,
        overwrite=overwrite,
        device=device or "auto",
        trust_pickle=trust_pickle,
    )
    if as_json:
        options.print_json(results)
    else:
        options.answer(described(results, _MOST_SUSPECTS, "--json lists"))


def described(results: dict[str, Any], most: int, rest: str) -> str:
    """Put an audit into words. `rest` says what lists the suspects beyond the first `most`."""
    from trainkeel.report.audit import rows, verdict

    lines = [verdict(results)]
    if listed := rows(results, most):
        lines.append(options.aligned([[results["unit"], "score", "reason"], *listed]))
    if (more := len(results["suspects"]) - most) > 0:
        lines.append(f"  {rest} {more:,} more.")
    return "\n".join([*lines, *map(options.plain, results["notes"])])
