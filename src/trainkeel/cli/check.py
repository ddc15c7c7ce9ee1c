from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainkeel.base.findings import advice, render
from trainkeel.cli import options

if TYPE_CHECKING:
    from trainkeel.api.requests import Inspection


def check(
    paths: Annotated[
        list[str], typer.Argument(metavar="CONFIG | DATA...", help="A config, or data files.")
    ],
    model: options.ModelName = None,
    valid: options.Valid = None,
    target: options.Target = None,
    trust_pickle: options.TrustPickle = False,
    pairs: options.Set = None,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Report every fault in the data. Exits with 2 if there is an error."""
    with options.importing():
        from trainkeel.api.checking import survey
        from trainkeel.api.config import is_config

    settings = options.settings_from(
        pairs, model=model, target=target, trust_pickle=trust_pickle, allow=allow
    )
    config, data = (paths[0], paths[1:]) if is_config(Path(paths[0])) else (None, paths)
    inspection = survey(config, data, valid, settings)
    if as_json:
        options.print_json({"findings": [asdict(finding) for finding in inspection.findings]})
    else:
        report(inspection)
    if any(finding.severity == "error" for finding in inspection.findings):
        raise typer.Exit(options.REFUSED)


def report(inspection: "Inspection") -> None:
    from trainkeel.api.domains import domain

    findings = inspection.findings
    flags = advice(findings, domain(inspection.config.model.name).CODES)
    errors = sum(finding.severity == "error" for finding in findings)
    tally = f"Errors: {errors:,}. Warnings: {len(findings) - errors:,}."
    options.answer("\n".join(filter(None, [*inspection.summary, render(findings), tally, flags])))
