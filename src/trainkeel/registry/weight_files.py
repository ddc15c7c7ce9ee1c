"""Helpers for the readers of upstream programs' weight files."""

import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import nn

from trainkeel.base.errors import InputError
from trainkeel.base.hdf5 import open_hdf5
from trainkeel.base.limits import require_modest_growth

#: What torch, h5py and json raise on a file that is cut short or is not what it seems.
DAMAGE = (OSError, EOFError, RuntimeError, LookupError, TypeError, ValueError, AttributeError)
_SHOWN = 8


def require_modest_archive(path: Path) -> None:
    """Refuse a zip or HDF5 file whose members expand past the limit, before any of them is read."""
    sizes: list[int] = []
    with suppress(zipfile.BadZipFile, *DAMAGE):  # the file's reader says what is wrong with it
        if path.is_file() and h5py.is_hdf5(path):
            with open_hdf5(path) as file:
                file.visititems(lambda _, node: sizes.append(getattr(node, "nbytes", 0)))
        elif path.is_file():
            with zipfile.ZipFile(path) as archive:
                sizes += [member.file_size for member in archive.infolist()]
    if sizes:
        require_modest_growth(path, path.stat().st_size, sum(sizes))


def head_contains(path: Path, *words: bytes) -> bool:
    """Tell whether a file's first MiB has any of the words, as even a truncated file does."""
    try:
        with path.open("rb") as file:
            head = file.read(2**20).replace(b"\0", b"")  # to find them in UTF-16 too
    except OSError:
        return False
    return any(word in head for word in words)


def misfit(path: Path, cure: str, faults: Sequence[str]) -> InputError:
    """Make the refusal of a file whose tensors are not the model's, with the first few faults."""
    more = [f"and {len(faults) - _SHOWN} more"] if len(faults) > _SHOWN else []
    lines = [f"{path} does not fit the model. {cure}", *faults[:_SHOWN], *more]
    return InputError("\n  ".join(lines))


def load_keras_weights(
    model: nn.Module, tensors: Mapping[str, np.ndarray], names: Mapping[str, str], path: Path
) -> None:
    """Set every parameter, and refuse a tensor that is missing, spare, misshapen or not finite.

    Args:
        model: The model to fill.
        tensors: The file's arrays, in Keras's layout.
        names: For each of the model's parameters, its key in `tensors`.
        path: The file, for messages.
    """
    if spare := sorted(set(tensors) - set(names.values())):
        raise InputError(
            f"{path} holds tensors that its settings have no place for, such as {spare[0]}. "
            "It is a variant that is not supported, or the settings are another model's."
        )
    for key, parameter in model.named_parameters():
        name = names[key]
        is_kernel = isinstance(model.get_submodule(key.rpartition(".")[0]), nn.Linear)
        target = parameter.detach().t() if is_kernel else parameter.detach()  # Keras has (in, out)
        found = tensors[name].shape if name in tensors else "absent"
        if found != target.shape:
            raise InputError(
                f"{path} does not fit its settings: {name} is {found}, not {tuple(target.shape)}. "
                "Use the weights and the settings of one model."
            )
        if not np.isfinite(tensors[name]).all():
            raise InputError(f"{path} has NaN or Inf in {name}. Use an earlier checkpoint.")
        target.copy_(torch.tensor(tensors[name]))
