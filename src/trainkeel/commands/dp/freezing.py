"""`dp freeze` and `dp compress`, for a model of either family that DeePMD-kit can run."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.files import atomic_write
from trainkeel.base.shield import shielded
from trainkeel.commands.exporting import require_no_core
from trainkeel.engine.run_folder import BEST
from trainkeel.families.deepmd import package
from trainkeel.families.deepmd.model import DeePMD
from trainkeel.families.deepmd.upstream.exporting import frozen, native_network
from trainkeel.families.deepmd.upstream.weights import read_portable
from trainkeel.families.deeppot.model import DeepPot
from trainkeel.families.deeppot.upstream.dp_file import incompatible_settings, serialise
from trainkeel.registry.models import load


def network_of(source: str) -> Any:
    """Load a model as a network of DeePMD-kit's PyTorch back end."""
    model = load(source)
    if not isinstance(model, DeePMD | DeepPot):
        raise InputError(f"{source} holds {model.config.name}, which DeePMD-kit cannot run.")
    require_no_core(model, source)
    # DP-GEN lists every element of a project from its first iteration, so this is no refusal.
    trained = model.record.trained_elements
    if trained and (others := [name for name in model.elements if name not in trained]):
        log.warning(
            "No training frame had %s, so the model knows nothing of it.", ", ".join(others)
        )
    if isinstance(model, DeePMD):
        return native_network(model)
    if settings := incompatible_settings(model.config)["pytorch"]:
        raise InputError(f"DeePMD-kit's PyTorch back end cannot follow {settings[0]} of {source}.")
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.dp")
        path.write_bytes(serialise(model.with_plain_offsets()))
        network, section = read_portable(path)
    network.model_def_script = json.dumps(section)
    return network


def freeze(source: str, out: str, head: str | None) -> Path:
    """Freeze a checkpoint, or the latest one in a folder, and return the file's name."""
    if (latest := Path(source, "checkpoint")).is_file():
        source = str(Path(source, latest.read_text(encoding="utf-8").strip()))
    elif Path(source).is_dir() and not Path(source, BEST).exists():
        raise InputError(f"{latest} does not exist. Train first, or name a checkpoint with -c.")
    path = _frozen_name(out)
    atomic_write(path, frozen(network_of(f"{source}#{head}" if head else source)))
    return path


def compress(source: str, out: str, step: float, extrapolate: int, frequency: int) -> Path:
    """Replace the embedding nets of a frozen model by tables, and return the new file's name."""
    path, network = _frozen_name(out), network_of(str(_frozen_name(source)))
    if network.get_min_nbor_dist() is None:
        raise InputError(f"{source} does not record its smallest distance. Use `dp compress -t`.")
    try:
        with shielded(), package.on_device(torch.device("cpu")):
            network.enable_compression(extrapolate, step, 10 * step, frequency)
    except (AssertionError, NotImplementedError, RuntimeError, ValueError, AttributeError) as error:
        raise InputError(f"DeePMD-kit cannot compress {source}: {error!s:.300}") from None
    atomic_write(path, frozen(network))
    return path


def _frozen_name(name: str) -> Path:
    if name.endswith(".pb"):
        raise InputError(f"{name} would be a TensorFlow graph. Give a name that ends in .pth.")
    return Path(name).with_suffix(".pth")
