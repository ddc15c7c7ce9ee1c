"""`dp train`: a run of ours, which leaves DeePMD-kit's files in the working directory."""

import os
import shutil
from pathlib import Path

from trainkeel.atoms.deepmd.model_files import read_checkpoint, recorded_section
from trainkeel.atoms.deepmd.upstream import is_deepmd_input
from trainkeel.base.console import log
from trainkeel.base.documents import read_document
from trainkeel.base.errors import InputError
from trainkeel.base.files import atomic_write
from trainkeel.base.paths import split_head
from trainkeel.base.settings import Layer, Tree, lookup
from trainkeel.commands.dp.freezing import network_of
from trainkeel.commands.training import train
from trainkeel.engine.run_folder import RunFolder
from trainkeel.engine.run_writer import Outcome
from trainkeel.families.deepmd import package
from trainkeel.families.deepmd.upstream.exporting import checkpoint
from trainkeel.registry.merge import ConfigSource

#: The run folder, which has the report and all that a resume needs.
RUN = Path("trainkeel-run")


def dp_train(
    source: str, settings: Layer, start: str | None, restart: str | None, from_start: bool
) -> Outcome:
    """Train on an input, or resume, and write the files of a finished `dp --pt train`.

    Args:
        start: The model to fine-tune.
        restart: The checkpoint of a run to go on with.
        from_start: Take the `model` section from `start`, as `--use-pretrain-script` asks.
    """
    package.imported("deepmd")  # the last step needs it, so its absence is said before the first
    if not is_deepmd_input(document := read_document(Path(source))):
        raise InputError(f"{source} is no DeePMD-kit input. Use `trainkeel train`.")
    if restart and (stored := RunFolder(RUN).stored_settings()):
        start, from_start = (
            lookup(stored, "train.init"),
            from_start or "descriptor" not in document.get("model", {}),
        )
    elif restart:
        log.warning("%s is not from a run in this folder, so a new run starts from it.", restart)
        start = restart
    config: ConfigSource = source
    if start and from_start:
        config = document | {"model": _section_of(start, lookup(document, "model.type_map"))}
    outcome = train(config, init=start, settings=settings, out=RUN)
    if outcome.state == "done" and os.environ.get("RANK", "0") == "0":
        _leave_files(document, outcome)
    return outcome


def checkpoint_name(prefix: str) -> str:
    """Give the file that `dp --pt` means by `model.ckpt` or by `model.ckpt.pt`."""
    return prefix if prefix.endswith(".pt") else f"{prefix}.pt"


def _section_of(start: str, type_map: object) -> Tree:
    path, head = split_head(start)
    if not (section := recorded_section(Path(path))):
        raise InputError(f"{path} records no model section, so --use-pretrain-script has none.")
    section = read_checkpoint(Path(path), head)[0] if head else section
    return section | ({"type_map": type_map} if type_map else {})


def _leave_files(document: Tree, outcome: Outcome) -> None:
    """Write the checkpoint last, as DP-GEN takes it for the sign of a run that has begun."""
    if curve := lookup(RunFolder(RUN).stored_settings(), "log.lcurve"):
        named = Path(lookup(document, "training.disp_file") or curve)
        named.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(RUN / curve, named)
    saved = Path(checkpoint_name(lookup(document, "training.save_ckpt") or "model.ckpt"))
    saved.parent.mkdir(parents=True, exist_ok=True)
    atomic_write(Path("checkpoint"), str(saved))  # `dp` would take a newline for part of the name
    atomic_write(saved, checkpoint(network_of(str(RUN)), outcome.step))
