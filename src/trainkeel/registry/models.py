"""Building a model from its section, and loading one from any file."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from trainkeel.base import formats, inputs
from trainkeel.base.errors import InputError
from trainkeel.base.paths import expanded, split_head
from trainkeel.base.record import Record
from trainkeel.base.settings import Tree, parse
from trainkeel.engine.resume import require_same_tensors
from trainkeel.engine.run_folder import BEST
from trainkeel.engine.sampler import WEIGHTS, torch_seed
from trainkeel.registry.catalog import domain_of, lookup, specs
from trainkeel.registry.model import Loaded, Model
from trainkeel.registry.paths import local
from trainkeel.registry.sections import ModelSection
from trainkeel.registry.spec import ModelSpec
from trainkeel.registry.weight_files import require_modest_archive

ModelPath = str | os.PathLike[str]


@contextmanager
def drawing_weights(seed: int, *position: int) -> Iterator[None]:
    """Seed the weights that are made inside, and leave the caller's random state as it was."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(torch_seed(seed, WEIGHTS, *position))
        yield


def build(section: ModelSection | Tree, seed: int = 0) -> Model:
    """Build a model with random weights, and leave the caller's random state as it was."""
    spec = lookup(section.name if isinstance(section, ModelSection) else section["name"])
    with drawing_weights(seed):
        return domain_of(spec.name).build(spec, parse(spec.config, section, "model"))


def load(model: ModelPath, *, params: ModelPath | None = None, trust_pickle: bool = False) -> Model:
    """Load a trained model onto the CPU, in evaluation mode.

    Args:
        model: A run folder (its best model), a model file, or an upstream program's weights.
            `#NAME` at its end chooses one of a potential's heads or fidelities.
        params: The `params.json` of Baskerville's weights, if it is not beside them.
        trust_pickle: Open weights that come as a pickle, which can run any code.
    """
    return open_model(model, params, trust_pickle=trust_pickle).model


@torch.inference_mode(False)  # or no derivative could be taken through the weights
def open_model(
    model: ModelPath,
    params: ModelPath | None = None,
    head: int | None = None,
    finetune: ModelSection | None = None,
    trust_pickle: bool = False,
) -> Loaded[Model]:
    """Load a model as `load` does, together with what else its file says.

    `finetune` is the `model` section of a run that starts from it.
    """
    (path, spec), (given, head_name) = find_model(model), split_head(model)
    if params and not (spec and spec.upstream.takes_params):
        raise InputError(
            f"--params is for Baskerville's .h5 weights and .pth files, which {path} is not."
        )
    if spec:
        if spec.upstream.is_pickle and not trust_pickle:
            raise InputError(
                f"{path} is a pickle, which can run any code as it is opened. If you trust its "
                "source, add --trust-pickle."
            )
        # An upstream model may have more files under its name, such as `.index` or `.json`.
        inputs.note(path, *path.parent.glob(f"{glob.escape(path.name)}.*"))
        params_path = Path(local(params)) if params else None
        with torch.random.fork_rng([]):
            if head_name:
                loaded = spec.upstream.load_head(path, head_name)
            elif finetune:
                loaded = spec.upstream.load_for_finetune(path, params_path, finetune)
            else:
                loaded = spec.upstream.load(path, params_path, head)
        loaded.model.eval()
        return loaded
    inputs.note(path)
    stored = formats.read_model(path)
    whole = restore(stored, path).eval()
    return Loaded(
        whole.select(head_name) if head_name else whole,
        path,
        loss=stored.get("loss", {}),
        metrics=stored.get("metrics", {}),
        from_run=path.name != Path(given).name,
    )


def name_of(model: ModelPath) -> str:
    """Tell which model a path holds."""
    _, spec = find_model(model)
    return spec.name if spec else open_model(model).model.config.name


def find_model(model: ModelPath) -> tuple[Path, ModelSpec | None]:
    """Return a model's file and, if an upstream program wrote it, the spec that reads it."""
    path = expanded(local(split_head(model)[0]))
    if (path / BEST).exists():
        return path / BEST, None
    require_modest_archive(path)
    # This comes before asking whether the path exists, as a TensorFlow checkpoint is only a stem.
    if spec := next((spec for spec in specs() if spec.upstream.owns(path)), None):
        return path, spec
    if not path.exists():
        raise InputError(f"the model {path} does not exist. Give a run folder or a model file.")
    if path.is_dir():
        if inner := min(path.glob(f"*/{BEST}"), default=None):
            raise InputError(f"{path} has no {BEST}. Give one of its runs, such as {inner.parent}.")
        raise InputError(f"{path} has no {BEST}. Give a run that has saved one, or a file.")
    with path.open("rb") as file:
        if file.read(9)[8:] != b"{":  # how safetensors files begin
            raise InputError(
                f"{path} is not a model. Give a run folder, a .safetensors file from one, or an "
                "upstream program's weights: .pt, .pth, .pb, .dp, .model, .hdf5, .h5, or a folder."
            )
    return path, None


def restore(stored: Tree, path: Path) -> Model:
    """Rebuild the model that a model file or an incident's bundle holds."""
    if "model" not in stored:
        raise InputError(
            f"{path} is of a model that trainkeel does not ship, so it cannot be built here. "
            "Read its weights with safetensors: their names start with 'weights/'."
        )
    model = build(stored["model"])
    require_same_tensors(model, stored["weights"], path)
    model.load_state_dict(stored["weights"])
    model.record = Record(**stored.get("record", {}))
    return model
