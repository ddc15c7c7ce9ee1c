"""The command `trainkeel train`."""

import os
import shlex
import signal
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainkeel.base import group_errors
from trainkeel.base.errors import InputError
from trainkeel.base.signals import handled_by, stop_signals
from trainkeel.cli import audit, options

if TYPE_CHECKING:
    from trainkeel.engine.run_writer import Outcome

_MOST_SUSPECTS = 8


def train(
    config: Annotated[
        str | None,
        typer.Argument(metavar="[CONFIG]", help="A YAML config, an input.json or a params.json."),
    ] = None,
    model: options.ModelName = None,
    data: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Training data. May be repeated.")
    ] = None,
    valid: options.Valid = None,
    target: options.Target = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="Length in batches.")] = None,
    epochs: Annotated[float | None, typer.Option(metavar="N", help="Length in epochs.")] = None,
    batch_size: Annotated[
        str | None, typer.Option(metavar="N", help="Samples in a batch, or atoms:N or edges:N.")
    ] = None,
    lr: Annotated[float | None, typer.Option(metavar="X", help="The base learning rate.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Replaces every seed.")] = None,
    seeds: Annotated[
        str | None, typer.Option(metavar="N,N", help="An ensemble: one run in RUN/seed-N for each.")
    ] = None,
    folds: Annotated[
        int | None,
        typer.Option(metavar="K", min=2, help="Cross-validate: one run in RUN/fold-N for each."),
    ] = None,
    init: Annotated[str | None, typer.Option(metavar="MODEL", help="Fine-tune this model.")] = None,
    replay: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Older data that a fine-tune is not to forget."),
    ] = None,
    params: options.Params = None,
    fidelity: options.Fidelity = None,
    trust_pickle: options.TrustPickle = False,
    device: options.Device = None,
    pairs: options.Set = None,
    allow: options.Allow = None,
    strict: Annotated[bool, typer.Option("--strict", help="Refuse any faulty sample.")] = False,
    no_check: Annotated[bool, typer.Option("--no-check", help="Do not check the data.")] = False,
    no_guard: Annotated[bool, typer.Option("--no-guard", help="Apply every step.")] = False,
    max_time: Annotated[
        str | None, typer.Option(metavar="T", help="Save and exit 75 after, say, 23h50m.")
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="RUN", help="The run folder, or its URL. Default: runs/NAME."),
    ] = None,
) -> None:
    """Check the data and train. The same command again resumes."""
    ensemble = None if seeds is None else _seeds(seeds, seed)
    if ensemble and folds:
        raise InputError("--seeds and --folds are both given. Keep one.")
    switches = {
        "train.steps": steps,
        "train.epochs": epochs,
        "train.batch_size": batch_size,
        "train.seed": seed,
        "train.init": init,
        "optimizer.lr": lr,
        "check.strict": True if strict else None,
        "check.enabled": False if no_check else None,
        "guard.enabled": False if no_guard else None,
        "train.max_time": max_time,
    }
    flags = {"model": model, "target": target, "params": params, "fidelity": fidelity}
    flags |= {"device": device, "replay": replay or None}
    settings = options.settings_from(pairs, **flags, trust_pickle=trust_pickle, allow=allow)
    settings |= {key: value for key, value in switches.items() if value is not None}
    with handled_by(exit_on_signal, stop_signals()):
        with options.importing():
            from trainkeel.commands.ensembles import Series, train_members
            from trainkeel.commands.folds import cross_validate
            from trainkeel.commands.training import train
            from trainkeel.engine.process import keep_freed_memory

        keep_freed_memory()
        summary = None
        if folds:
            series = Series.of(config, data, valid, settings, out)
            outcomes, summary = cross_validate(series, folds)
        elif ensemble:
            outcomes = list(train_members(config, ensemble, data, valid, settings, out))
        else:
            outcomes = [train(config, data=data, valid=valid, settings=settings, out=out)]
    for outcome in outcomes:
        report(outcome)
        if not folds:
            _report_audit(outcome)
    if summary:
        _report_folds(summary, series.out)


def _seeds(text: str, seed: int | None) -> list[int]:
    if seed is not None:
        raise InputError("--seed and --seeds are both given. Keep one.")
    words = text.replace(",", " ").split()
    seeds = [int(word) for word in words if word.isdecimal() and len(word) < 19]
    if not words or len(set(seeds)) < len(words):
        raise InputError(f"--seeds is {text!r:.60}. Give different whole numbers, as in 1,2,3,4.")
    return seeds


def exit_on_signal(number: int, _: object) -> None:
    """Exit with 75 on a signal that comes before training, when there is nothing to save."""
    name = signal.Signals(number).name
    options.complain(f"Stopped by {name} outside of training. Nothing is lost.")
    os._exit(options.STOPPED)  # not an exception, which an import in progress could swallow


def report(outcome: "Outcome") -> None:
    """Print how a run ended, and exit with 75 if it was stopped."""
    options.say(f"{outcome.reason} The run is in {outcome.out}.")
    if (page := outcome.out / "report.html").exists():
        options.say(f"Its report is {page}.")
    if outcome.incidents:
        command = f"trainkeel explain {shlex.quote(str(outcome.out))}"
        options.say(f"Incidents: {outcome.incidents}. `{command}` describes them.")
    if outcome.state == "stopped":
        raise typer.Exit(options.STOPPED)
    if outcome.metrics:
        options.say(f"The best model is from step {outcome.best_step}. On the validation set:")
        options.say(options.metric_lines(outcome.metrics))
    if outcome.groups:
        options.say(f"By group:\n{options.group_lines(outcome.groups)}")
    if warning := group_errors.unfitted(outcome.groups):
        options.say(options.plain(warning))


def _report_audit(outcome: "Outcome") -> None:
    from trainkeel.base.formats import read_audit

    command = f"`trainkeel audit {shlex.quote(str(outcome.out))}"
    if not (results := read_audit(outcome.out, outcome.step)):
        options.say(f"{command}` looks for wrong labels. It would have added too much to this run.")
        return
    options.say(f"Audit: {audit.described(results, _MOST_SUSPECTS, 'The report shows')}")
    if any(suspect["trained"] is False for suspect in results["suspects"]):
        options.say("Those that are held out make the validation errors look larger than they are.")
    if results["suspects"]:
        options.say(f"{command} --out FILE` writes the data without them.")


def _report_folds(summary: dict[str, Any], out: str) -> None:
    from trainkeel.commands.folds import PREDICTIONS, SCORES

    names = list(summary["mean"])
    rows = [
        [fold, own["frames"], *map(own.get, names)] for fold, own in enumerate(summary["folds"])
    ]
    rows += [[key, "", *summary[key].values()] for key in ("mean", "std")]
    options.say("On the fold that each run never saw:")
    options.say(options.aligned([["fold", "samples", *names], *rows]))
    options.say(f"{out} has these in {SCORES}, and the rows behind them in {PREDICTIONS}.")
    options.say(f"`trainkeel audit {shlex.quote(out)}` looks for wrong labels with these models.")
