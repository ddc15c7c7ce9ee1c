"""From a config to a trained model."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from trainkeel.base.console import console_logging, log
from trainkeel.base.devices import choose_device
from trainkeel.base.errors import InputError
from trainkeel.base.findings import advice, as_flags, faulty_samples, render
from trainkeel.base.formats import FINDINGS
from trainkeel.base.ranks import Ranks, joined
from trainkeel.base.remote import shown
from trainkeel.base.settings import Layer, Tree, lookup
from trainkeel.commands.arguments import Data, data_settings, with_flags
from trainkeel.commands.checking import prepare
from trainkeel.commands.lineage import lineage, saved
from trainkeel.engine import process
from trainkeel.engine.mirror import local_folder, pulled
from trainkeel.engine.report_data import findings_text
from trainkeel.engine.resume import reading_caveat
from trainkeel.engine.run_folder import GIVEN, RunFolder
from trainkeel.engine.run_writer import Outcome
from trainkeel.engine.trainer import Trainer
from trainkeel.registry.catalog import domain_of
from trainkeel.registry.domain import PreparedData, Resumed, Tables
from trainkeel.registry.merge import ConfigSource, merge
from trainkeel.registry.model import Model
from trainkeel.registry.paths import fetched, portable
from trainkeel.registry.resuming import Earlier, given_text
from trainkeel.registry.sections import Config
from trainkeel.tracking.listener import OnRecord

Preparer = Callable[[Ranks, Config, Tables, Resumed | None], PreparedData]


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
    settings: Mapping[str, object] | None = None,
    out: str | os.PathLike[str] | None = None,
    on_record: OnRecord | None = None,
) -> Outcome:
    """Check the data and train a model, as `trainkeel train` does. The same call again resumes.

    Args:
        config: A config file, or its contents as a dict.
        model: The model's name. By default it follows from the data and the target.
        data: Paths, or structures in memory: a list, a dict of columns or a DataFrame.
        valid: Validation data, likewise. By default a share of `data` is held out.
        target: The key of each property to learn, or of a potential's energy.
        init: A model to fine-tune, loaded or by its path.
        allow: Codes of findings to override.
        settings: Any other keys of the config, such as `{"model.cutoff": 4.0}`.
        out: The run folder, or its URL. By default it is a folder in `runs`.
        on_record: Gets each line of `metrics.jsonl` as a dict. If it returns True, the run stops
            with a checkpoint. If it raises, the run stops likewise, and `train` raises the same.

    Returns:
        How the run ended, with the best model's validation metrics.

    Raises:
        InputError: The config, the data or the folder is refused.
        GaveUp: The run cannot be kept alive. Its best model is intact.

    Example:
        >>> outcome = train(model="m3gnet", data="alloy.extxyz", steps=5, out="runs/first")
        >>> outcome.state, outcome.step
        ('done', 5)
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
    return train_run(config, overrides, tables, out, started, prepare_on_ranks, on_record)


def train_run(
    config: ConfigSource,
    overrides: Layer,
    tables: Tables,
    out: str | os.PathLike[str] | None,
    started: float,
    preparer: Preparer,
    on_record: OnRecord | None = None,
) -> Outcome:
    """Train one run. The members of an ensemble share the clock and the preparer."""
    with joined() as ranks, console_logging(ranks.is_main):
        if out is None and isinstance(config, str | os.PathLike):
            out = Path("runs", Path(shown(os.fspath(config))).stem)
        elif out is None:
            out = Path("runs", ranks.on_all(lambda: merge(config, overrides)).config.model.name)
        earlier = ranks.on_main(lambda: _earlier(RunFolder(pulled(out))))
        merged = ranks.on_all(lambda: merge(config, overrides, earlier))
        for note in merged.notes:
            log.info(note)
        chosen = merged.config
        stored = ranks.on_main(lambda: _claim(RunFolder(local_folder(out), chosen.log.lcurve)))
        chosen = chosen.for_ranks(lookup(stored, "train.batches_joined", ranks.size))
        resumed = Resumed(local_folder(out), stored["model"]) if "model" in stored else None
        device = ranks.on_all(lambda: choose_device(chosen.train.device))
        with (
            process.torch_settings(chosen.train, device),
            _naming_the_run(out if earlier else None),
        ):
            prepared = preparer(ranks, chosen, tables, resumed)
            task = ranks.on_all(prepared.task)
        start = None if stored else chosen.train.init  # a resumed run's parent is in its checkpoint
        assert isinstance(task.model, Model)
        origin = ranks.on_main(lambda: lineage(start, prepared.findings))
        task.model.record = replace(task.model.record, **origin)
        files = prepared.files() | {FINDINGS: findings_text(prepared.summary, prepared.findings)}
        if not stored:
            files[GIVEN] = given_text(merged.written)
        final = portable(prepared.config, chosen, tables)
        trainer = Trainer(task, final, out=out, on_record=on_record, files=files, started=started)
        return trainer.run()


@contextmanager
def _naming_the_run(resumed: str | os.PathLike[str] | None) -> Iterator[None]:
    """Data is checked against the settings of the run that is resumed, so a refusal names it."""
    try:
        yield
    except InputError as error:
        if resumed is None:
            raise
        raise InputError(
            f"{shown(os.fspath(resumed))} holds a run, which is resumed with its own settings. If "
            f"this one differs from it, choose another --out.\n{error}"
            + reading_caveat(RunFolder(local_folder(resumed)))
        ) from None


def _earlier(folder: RunFolder) -> Earlier | None:
    settings = folder.stored_settings()
    return Earlier(settings, folder.given_settings()) if settings else None


def _claim(folder: RunFolder) -> Tree:
    folder.ensure_free()
    return folder.stored_settings()


def prepare_on_ranks(
    ranks: Ranks, config: Config, tables: Tables, resumed: Resumed | None
) -> PreparedData:
    """The main rank checks the data and fills the caches. The others take its findings."""
    local = partial(fetched, config, with_start=not resumed)
    own = ranks.on_all(
        lambda: _accept(prepare(local(), tables, resumed)) if ranks.is_main else None
    )
    sent = ranks.on_main(lambda: own.for_other_ranks() if own else None)
    domain = domain_of(config.model.name)
    return ranks.on_all(lambda: own or domain.follow(local(), tables, resumed, sent))


def _accept(prepared: PreparedData) -> PreparedData:
    """Say what the check found, and refuse the data if it is too much."""
    findings, rules = prepared.findings, prepared.config.check
    log.info("\n".join(prepared.summary))
    left_out, total = len(faulty_samples(findings)), prepared.total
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
    elif prepared.exhausted:
        reason = f"{count}, which leaves none for training or none for validation."
    if reason:
        flags = advice(findings, domain_of(prepared.config.model.name).codes)
        raise InputError("\n".join(filter(None, [reason, render(findings), raised_limit, flags])))
    if findings:
        log.info(render(findings))
    if left_out:
        log.warning("%s, and are left out.", count)
    return prepared
