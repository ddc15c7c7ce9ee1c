"""From a config to a trained model."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from trainkeel.api.checking import inspect
from trainkeel.api.config import ConfigSource, merge
from trainkeel.api.domains import domain
from trainkeel.api.lineage import lineage, saved
from trainkeel.api.paths import fetched, portable
from trainkeel.api.requests import Data, Inspection, data_settings, with_flags
from trainkeel.api.resuming import Earlier, given_text
from trainkeel.api.sections import Config
from trainkeel.base.console import speaking
from trainkeel.base.errors import InputError
from trainkeel.base.findings import advice, as_flags, faulty_samples, render
from trainkeel.base.ranks import Ranks, joined
from trainkeel.base.remote import shown
from trainkeel.base.settings import lookup
from trainkeel.engine import process
from trainkeel.engine.mirror import local_folder, pulled
from trainkeel.engine.review import findings_text
from trainkeel.engine.run_folder import FINDINGS, GIVEN, RunFolder
from trainkeel.engine.trainer import Outcome, Trainer

log = logging.getLogger("trainkeel")


def train(
    config: ConfigSource = None,
    *,
    model: str | None = None,
    data: Data = None,
    valid: Data = None,
    target: str | Sequence[str] | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int | str | None = None,
    lr: float | None = None,
    seed: int | None = None,
    init: str | os.PathLike[str] | nn.Module | None = None,
    allow: str | Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Outcome:
    """What `trainkeel train` does. `config` is a file or a dict, and `settings` has dotted keys.

    `data` and `valid` are paths, or structures in memory: a list, a dict of columns, a DataFrame.
    `init` is a model's path, or a model that has been loaded.

    Raises:
        InputError: The config, the data or the folder is refused.
        GaveUp: The run cannot be kept alive. Its best model is intact.
    """
    started = time.monotonic()
    flags = {
        "model.name": model,
        "data.keys.targets": target,
        "train.steps": steps,
        "train.epochs": epochs,
        "train.batch_size": batch_size,
        "train.seed": seed,
        "train.init": saved(init) if isinstance(init, nn.Module) else init and os.fspath(init),
        "optimizer.lr": lr,
        "check.allow": allow,
    }
    names, tables = data_settings(data, valid)
    overrides = with_flags(settings, flags) | names
    return train_run(config, overrides, tables, out, started, inspect_once)


def train_run(
    config: ConfigSource,
    overrides: Mapping[str, Any],
    tables: Mapping[str, Any],
    out: str | os.PathLike[str] | None,
    started: float,
    inspector: Callable[[Ranks, Config, Mapping[str, Any], Any, Path], Inspection],
) -> Outcome:
    """The members of an ensemble share the clock and the inspector."""
    with joined() as ranks, speaking(ranks.leads):
        if out is None and isinstance(config, str | os.PathLike):
            out = Path("runs", Path(shown(os.fspath(config))).stem)
        elif out is None:
            out = Path("runs", ranks.everywhere(lambda: merge(config, overrides)).config.model.name)
        earlier = ranks.lead(lambda: _earlier(RunFolder(pulled(out))))
        merged = ranks.everywhere(lambda: merge(config, overrides, earlier))
        for note in merged.notes:
            log.info(note)
        chosen = merged.config
        so_far = ranks.lead(lambda: _claim(RunFolder(local_folder(out), chosen.log.lcurve)))
        chosen = chosen.for_ranks(lookup(so_far, "train.batches_joined", ranks.size))
        device = ranks.everywhere(lambda: process.choose_device(chosen.train.device))
        with process.torch_settings(chosen.train, device), _naming(out if earlier else None):
            inspection = inspector(ranks, chosen, tables, so_far.get("model"), local_folder(out))
            task = ranks.everywhere(inspection.task)
        start = None if so_far else chosen.train.init  # a resumed run's parent is in its checkpoint
        model: Any = task.model
        origins = ranks.lead(lambda: lineage(start, inspection.findings))
        model.record = replace(model.record, **origins)
        findings = findings_text(inspection.summary, inspection.findings)
        task.files = {**task.files, FINDINGS: findings}
        if not so_far:
            task.files = {**task.files, GIVEN: given_text(merged.written)}
        trainer = Trainer(task, portable(inspection.config, chosen, tables), out=out)
        trainer._started = started  # a batch system's clock runs while the data is read
        return trainer.run()


@contextmanager
def _naming(resumed: str | os.PathLike[str] | None) -> Iterator[None]:
    """Data is checked against the settings of the run that is resumed, so a refusal names it."""
    try:
        yield
    except InputError as error:
        if resumed is None:
            raise
        raise InputError(
            f"{shown(os.fspath(resumed))} holds a run, which is resumed with its own settings. If "
            f"this one differs from it, choose another --out.\n{error}"
        ) from None


def _earlier(folder: RunFolder) -> Earlier | None:
    settings = folder.settings_so_far()
    return Earlier(settings, folder.given_so_far()) if settings else None


def _claim(folder: RunFolder) -> dict[str, Any]:
    folder.ensure_free()
    return folder.settings_so_far()


def inspect_once(
    ranks: Ranks, config: Config, tables: Mapping[str, Any], resumed: Any, folder: Path
) -> Inspection:
    """The leader checks the data and fills the caches. The others take its findings."""

    def look(inspector: Callable[..., Inspection]) -> Inspection:
        return inspector(fetched(config, with_start=not resumed), tables, resumed, folder)

    own = ranks.everywhere(lambda: _accept(look(inspect)) if ranks.leads else None)
    verdict = ranks.lead(lambda: getattr(own, "verdict", None))  # a genome's check is cached
    return ranks.everywhere(lambda: own or look(verdict.follow if verdict else inspect))


def _accept(inspection: Inspection) -> Inspection:
    """Say what the check found, and refuse the data if it is too much."""
    findings, rules = inspection.findings, inspection.config.check
    log.info("\n".join(inspection.summary))
    left_out, total = len(faulty_samples(findings)), inspection.total
    count = f"{left_out:,} of {total:,} samples have errors"
    reason, raised_limit = None, ""
    if any(f.bars_set for f in findings):
        reason = "the data has errors."
    elif left_out and rules.strict:
        reason = f"{count}, and --strict allows none."
    elif left_out > rules.max_left_out * total:
        reason = f"{count}, more than check.max_left_out ({rules.max_left_out:.0%}). Repair them."
        limit = {"check.max_left_out": math.ceil(100 * left_out / total) / 100}
        raised_limit = f"To train without them, add: {as_flags(limit)}"
    elif inspection.exhausted:
        reason = f"{count}, which leaves none for training or none for validation."
    if reason:
        flags = advice(findings, domain(inspection.config.model.name).CODES)
        raise InputError("\n".join(filter(None, [reason, render(findings), raised_limit, flags])))
    if findings:
        log.info(render(findings))
    if left_out:
        log.warning("%s, and are left out.", count)
    return inspection
