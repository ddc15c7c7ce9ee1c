from pathlib import Path
from typing import Annotated

import typer

from trainkeel.base.errors import InputError
from trainkeel.cli import check, options, train
from trainkeel.cli.options import say


def demo(
    model: options.ModelName = None,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run folder.")] = Path("runs/demo"),
    pairs: options.Set = None,
) -> None:
    """Train on a small alloy set with planted accidents. About a minute, and no download."""
    from trainkeel.api import checking, demo, models, scoring, training
    from trainkeel.atoms.readers import read
    from trainkeel.engine.run_folder import RunFolder

    models.family(model or "deeppot")
    settings = demo.SETTINGS | options.settings_from(pairs)
    RunFolder(out).ensure_free()
    say("1. Labelling copper-gold cells with ASE's EMT.")
    try:
        files, accidents = demo.write_data(out / "data")
    except OSError as error:
        raise InputError(
            f"cannot write to {out}: {error.strerror}. Choose another --out."
        ) from None
    accidents.append(f"the learning rate is {settings['optimizer.lr']}, far too high")
    say("   These accidents are planted on purpose:\n" + "\n".join(f"   - {a}" for a in accidents))

    say("\n2. The check finds the bad frames before any training.")
    check.report(checking.survey(None, files["train"], None, {}))

    say("\n3. `train` would leave them out. Here the check is off, so that the guard meets them.")
    data, valid = files["train"], files["valid"]
    train.report(training.train(model=model, data=data, valid=valid, settings=settings, out=out))

    say("\n4. On frames that the run has never seen:")
    ours = scoring.score(str(out), [files["test"]], {})["force_rmse"]
    zero = (read([files["test"]]).structures.forces ** 2).mean() ** 0.5
    say(f"   force RMSE {ours:.3f} eV/Å; predicting zero gives {zero:.3f} eV/Å")
