"""The command `trainkeel probe`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from trainkeel.base.errors import InputError
from trainkeel.cli import options

_MOST_FLAWS = 20


def probe(
    model: options.Models,
    data: Annotated[
        list[str],
        typer.Option(
            metavar="PATH", help="Structures, such as the training data. May be repeated."
        ),
    ],
    more: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH]...", help="More data, as `--data *.xyz` gives."),
    ] = None,
    crystal: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A crystal, or an element. Default: one from the data."),
    ] = None,
    temperatures: Annotated[
        str, typer.Option(metavar="T,T", help="Those of the dynamics, in K.")
    ] = "300,1000,2500,5000",
    steps: Annotated[int, typer.Option(metavar="N", help="Of dynamics at each temperature.")] = 200,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="By default RUN/probe for one run, and else probe."),
    ] = None,
    overwrite: options.Overwrite = False,
    trust_pickle: options.TrustPickle = False,
    device: options.Device = None,
    pairs: options.Set = None,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Look for holes in a potential, try its dynamics, and compute a crystal's properties."""
    with options.importing():
        from trainkeel.commands.probing import probe

    results = probe(
        options.models_from(model),
        [*data, *(more or ())],
        crystal=crystal,
        temperatures=_numbers(temperatures),
        steps=steps,
        settings=options.settings_from(
            pairs, trust_pickle=trust_pickle, allow=allow, device=device
        ),
        out=out,
        overwrite=overwrite,
    )
    if as_json:
        options.print_json(results)
    else:
        _show(results)


def _show(results: dict[str, Any]) -> None:
    from trainkeel.commands.probing import FAILURES
    from trainkeel.report.probe import flaws, property_rows, verdict

    found, folder = flaws(results), Path(results["out"])
    lines = [verdict(results), *(f"  {kind}: {text}" for kind, text in found[:_MOST_FLAWS])]
    lines += [f"  The report has {len(found) - _MOST_FLAWS} more."] * (len(found) > _MOST_FLAWS)
    options.answer("\n".join(map(options.plain, lines + results["notes"])))
    if rows := property_rows(results):
        options.answer(options.aligned([[results["crystal"], *results["models"]], *rows]))
    options.say(f"The plots are in {folder / 'report.html'}.")
    if (folder / FAILURES).stat().st_size:
        options.say(f"Label the structures in {folder / FAILURES}, and train on them too.")


def _numbers(text: str) -> list[float]:
    try:
        return [float(value) for value in text.split(",")]
    except ValueError:
        raise InputError(f"--temperatures is {text!r:.60}. Give them in K, as 300,1000.") from None
