"""The command `trainkeel demo`."""

from pathlib import Path
from typing import Annotated

import typer

from trainkeel.base.paths import destination
from trainkeel.cli import audit, check, options, train
from trainkeel.cli.options import say
from trainkeel.registry.catalog import DEFAULT_MODELS


def demo(
    model: options.ModelName = None,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run folder.")] = Path("runs/demo"),
    pairs: options.Set = None,
) -> None:
    """Train on a small data set with planted accidents. About a minute, and no download."""
    from trainkeel.commands import auditing, checking, scoring, training
    from trainkeel.commands.demos import prepare_demo
    from trainkeel.engine.run_folder import RunFolder

    name, changes = model or DEFAULT_MODELS["potential"], options.settings_from(pairs)
    out = destination(out)
    RunFolder(out).ensure_free()
    plan = prepare_demo(name, out / "data")
    settings = {"model.name": name, **plan.settings, **changes}
    accidents = [*plan.accidents, f"the learning rate is {settings['optimizer.lr']}, far too high"]
    say(f"1. {plan.about}")
    say("   These accidents are planted on purpose:\n" + "\n".join(f"   - {a}" for a in accidents))

    say("\n2. The check finds what is impossible, before any training.")
    check.report(checking.survey(None, None, None, settings))

    say("\n3. `train` would leave them out. Here the check is off, so that the guard meets them.")
    train.report(training.train(settings={"check.enabled": False} | settings, out=out))

    say("\n4. The audit compares each label with the model, and with the others of its kind.")
    say(audit.described(auditing.audit(out), most=8, rest="The report shows"))

    say("\n5. On samples that the run has never seen:")
    say(f"   {plan.verdict.format(**scoring.test(out, plan.test))}")
