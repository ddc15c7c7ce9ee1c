"""From a config to a trained model."""

import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from trainkeel.api.checking import Inspection, Paths, faulty_samples, inspect, path_settings
from trainkeel.api.config import ConfigSource, assemble, portable
from trainkeel.api.finetune import refit_offsets
from trainkeel.api.models import family
from trainkeel.atoms.task import PotentialTask
from trainkeel.base.console import speaking
from trainkeel.base.errors import InputError
from trainkeel.base.findings import render
from trainkeel.engine import process
from trainkeel.engine.run_folder import RunFolder
from trainkeel.engine.sampler import WEIGHTS, torch_seed
from trainkeel.engine.trainer import Outcome, Trainer

log = logging.getLogger("trainkeel")


def train(
    config: ConfigSource = None,
    *,
    model: str | None = None,
    data: Paths | None = None,
    valid: Paths | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int | str | None = None,
    lr: float | None = None,
    seed: int | None = None,
    init: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Outcome:
    """What `trainkeel train` does. `config` is a file or a dict, and `settings` has dotted keys.

    Raises:
        InputError: The config, the data or the folder is refused.
        GaveUp: The run cannot be kept alive. Its best model is intact.
    """
    started = time.monotonic()
    if model is not None:
        family(model)
    flags = {
        "model.name": model,
        "train.steps": steps,
        "train.epochs": epochs,
        "train.batch_size": batch_size,
        "train.seed": seed,
        "train.init": None if init is None else os.fspath(init),
        "optimizer.lr": lr,
    }
    given = {key: value for key, value in flags.items() if value is not None}
    with speaking():
        chosen = assemble(config, {**(settings or {}), **given, **path_settings(data, valid)})
        name = Path(config).stem if isinstance(config, str | os.PathLike) else chosen.model.name
        folder = RunFolder(Path("runs", name) if out is None else out, chosen.log.lcurve)
        folder.ensure_free()
        with process.torch_settings(chosen.train, process.choose_device(chosen.train.device)):
            inspection = inspect(chosen, folder.settings_so_far().get("model"))
            _accept(inspection)
            task = build_task(inspection)
        trainer = Trainer(task, portable(inspection.config), out=folder.path)
        trainer._started = started  # a batch system's clock runs while the data is read
        return trainer.run()


def _accept(inspection: Inspection) -> None:
    """Say what the check found, and refuse the data if it is too much."""
    findings, rules = inspection.findings, inspection.config.check
    log.info("\n".join(inspection.summary))
    left_out, total = len(faulty_samples(findings)), inspection.total
    count = f"{left_out:,} of {total:,} samples have errors"
    reason = None
    if any(f.severity == "error" and f.index is None for f in findings):
        reason = "the data has errors."
    elif left_out and rules.strict:
        reason = f"{count}, and --strict allows none."
    elif left_out > rules.max_left_out * total:
        reason = f"{count}, more than check.max_left_out ({rules.max_left_out:.0%}). Repair them."
    elif not inspection.train.frames or (inspection.valid and not inspection.valid.frames):
        reason = f"{count}, which leaves none for training or none for validation."
    if reason:
        raise InputError(f"{reason}\n{render(findings)}")
    if findings:
        log.info(render(findings))
    if left_out:
        log.warning("%s, and are left out.", count)


def build_task(inspection: Inspection) -> PotentialTask:
    config, frames, neighbours = inspection.config, inspection.train.frames, inspection.neighbours
    kind, seed = family(config.model.name), config.train.seed
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(torch_seed(seed, WEIGHTS))
        model = kind.build(config.model)
    if inspection.start:
        model.load_state_dict(inspection.start.state_dict())
        refit_offsets(model, frames, neighbours, seed)
    else:
        kind.fit(model, frames, neighbours, seed)
    return PotentialTask(
        model,
        inspection.train,
        inspection.valid,
        loss=config.loss,
        data=config.data,
        neighbours=neighbours,
        tuner=kind.tuner(model, frames, neighbours),
    )
