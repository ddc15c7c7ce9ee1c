"""Naming the labels of a run's data that are probably wrong."""

import os
from collections.abc import Sequence
from pathlib import Path

from trainkeel.base import formats
from trainkeel.base.console import console_logging, log
from trainkeel.base.devices import Device, choose_device, computing_on
from trainkeel.base.errors import InputError
from trainkeel.base.migrations import stamp
from trainkeel.base.remote import is_url
from trainkeel.base.settings import Layer, Tree, assign, parse
from trainkeel.commands.arguments import Data, data_settings
from trainkeel.engine.mirror import pulled
from trainkeel.engine.outputs import writing_outputs
from trainkeel.engine.report_data import json_text
from trainkeel.engine.run_folder import CONFIG, REPORT, RunFolder
from trainkeel.registry.catalog import domain_of
from trainkeel.registry.ensembles import FOLD, SEED, numbered
from trainkeel.registry.models import load
from trainkeel.registry.paths import fetched
from trainkeel.registry.runs import StoredRun
from trainkeel.registry.schema import config_class_for
from trainkeel.report.page import MARK, audit_page, write_report


def audit(
    run: str | os.PathLike[str],
    *,
    data: Data = None,
    valid: Data = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    device: Device = "auto",
    trust_pickle: bool = False,
) -> Tree:
    """Name the samples or tracks whose labels are probably wrong, as `trainkeel audit` does.

    Args:
        run: A run's folder, or that of a cross-validation.
        data: The training data, if it has moved or was given in memory.
        valid: The validation data, likewise.
        out: A file for the data without the suspects.
        overwrite: Replace a file there that trainkeel did not write.

    Returns:
        What `trainkeel audit --json` prints: `suspects`, the most suspect first, each with its
        `file`, `index`, `score` and `reason`.

    Example:
        >>> audit("runs/alloy")["suspects"]
        []
    """
    names, tables = data_settings(data, valid)
    settings = names | ({"data.trust_pickle": True} if trust_pickle else {})
    chosen = choose_device(device)
    with console_logging(), computing_on(chosen), writing_outputs(overwrite) as outputs:
        folder = pulled(run)
        runs = [_open(path, settings, chosen) for path in _run_folders(folder)]
        domain = domain_of(runs[0].config.model.name)
        found = domain.audit(runs, tables, Path(out) if out else None, outputs).to_dict()
    if not is_url(run):  # its local copy may be pulled over at any time
        _keep(found, folder)
    return {key: value for key, value in found.items() if key != "figures"}


def _run_folders(folder: Path) -> list[Path]:
    if folds := numbered(str(folder), FOLD):
        return [Path(fold) for fold in folds.values()]
    if seeds := numbered(str(folder), SEED):
        raise InputError(f"{folder} is an ensemble. Give one run, such as {min(seeds.values())}.")
    if not (RunFolder(folder).holds_a_run() and (folder / CONFIG).exists()):
        problem = "holds no run" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}. Give the folder that `trainkeel train` wrote to.")
    return [folder]


def _open(folder: Path, settings: Layer, device: Device) -> StoredRun:
    model, tree = load(folder).to(device), formats.read_settings(folder / CONFIG)
    tree["data"].pop("trust_pickle", None)  # no file can grant it
    for key, value in settings.items():
        assign(tree, key, value)
    for name, option in (("train", "data"), ("valid", "valid")):
        if tree["data"].get(name) == [option] and f"data.{name}" not in settings:
            raise InputError(f"{folder} had its {option} in memory. Give it again, as {option}=.")
    config = parse(config_class_for(tree["model"]), tree, str(folder / CONFIG))
    for name, option in (("train", "data"), ("valid", "valid")):
        if f"data.{name}" not in settings and (gone := _moved(tree["data"].get(name) or [])):
            raise InputError(f"{folder} read {gone}, which is not there. Give it with --{option}.")
    return StoredRun(folder, fetched(config, with_start=False), model)


def _moved(sources: Sequence[str | Tree]) -> str | None:
    """Find a source whose file is gone. Patterns and parts of files are left to their readers."""
    paths = (source if isinstance(source, str) else source["path"] for source in sources)
    plain = (path for path in paths if not (is_url(path) or set(path) & set("#@*?[")))
    return next((path for path in plain if not Path(path).exists()), None)


def _keep(found: Tree, folder: Path) -> None:
    """Put the results and their pictures beside the run. Someone else's may be read-only."""
    run = RunFolder(folder)
    text = json_text("audit", found | {"step": run.status().get("step")})
    try:
        if run.holds_a_run():
            if run.write(formats.AUDIT, text):
                write_report([folder], folder / REPORT)
            return
        with writing_outputs(overwrite=None) as outputs:
            stored = outputs.claim(folder / formats.AUDIT, stamp("audit")["format"].encode())
            stored.write_text(text, encoding="utf-8")
            page = audit_page(stored, folder.resolve().name)
            outputs.claim(folder / REPORT, MARK).write_text(page, "utf-8", errors="replace")
    except (OSError, InputError) as error:
        log.warning("The audit is not kept in %s: %s", folder, error)
