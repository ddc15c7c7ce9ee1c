"""The state dicts of PyTorch programs that have our layers under other names."""

import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from trainkeel.base import inputs
from trainkeel.base.errors import InputError
from trainkeel.families.seqnn.config import SeqNNConfig
from trainkeel.families.seqnn.model import SeqNN
from trainkeel.registry.weight_files import DAMAGE, misfit, require_modest_archive

#: Both programs call attention's biases what enformer-pytorch does.
_BIASES = {"r_w_bias": "rel_content_bias", "r_r_bias": "rel_pos_bias"}
#: Where a checkpoint usually has the weights, beside its optimizer.
_WITHIN = "model", "state_dict", "model_state_dict"


def read_tensors(path: Path, first: str) -> dict[str, Tensor]:
    """Read a model's tensors, without the prefix of any module that wraps it.

    Args:
        first: The name of the tensor by which the model is found.
    """
    state = _read(path)
    state = next((state[key] for key in _WITHIN if isinstance(state.get(key), Mapping)), state)
    if others := [name for name, value in state.items() if not isinstance(value, Tensor)]:
        raise InputError(
            f"{path} holds {others[0]!r:.60}, which is no tensor. Save the model's state_dict() "
            "alone, and give that."
        )
    prefixes = (name.removesuffix(first) for name in state if name.endswith(first))
    prefix = min(prefixes, key=len, default="")
    return {name.removeprefix(prefix): tensor.detach() for name, tensor in state.items()}


def _read(path: Path) -> dict[str, Any]:
    """Read a safetensors file, or one of `torch.save` that holds nothing but plain data."""
    inputs.note(path)
    require_modest_archive(path)
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        state = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
        return {str(name): value for name, value in state.items()}
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds Python objects beside its weights, which are never "
            "loaded. Save the model's state_dict() alone, and give that."
        ) from None
    except (SafetensorError, *DAMAGE) as error:
        cause = f"{type(error).__name__}: {str(error).partition('. ')[0]:.100}"
        raise InputError(
            f"{path} is cut short, damaged or not a state dict ({cause}). Copy it again."
        ) from None


def foreign_names(model: SeqNN, layers: Sequence[str]) -> dict[str, str]:
    """Give the other program's name for each key of the model's `state_dict`.

    Args:
        layers: Its name for each module that has parameters of its own, in our order.
    """
    owners = [name for name, module in model.named_modules() if list(module.parameters(False))]
    renamed = dict(zip(owners, layers, strict=True))
    parts = {key: key.rpartition(".") for key in model.state_dict()}
    return {key: f"{renamed[at]}.{_BIASES.get(leaf, leaf)}" for key, (at, _, leaf) in parts.items()}


def load_tensors(
    config: SeqNNConfig, layers: Sequence[str], tensors: Mapping[str, Tensor], path: Path, cure: str
) -> SeqNN:
    """Build a model from the tensors. One that is missing, spare or misshapen gets the `cure`."""
    with torch.device("meta"):
        model = SeqNN(config)
    names, state, faults = foreign_names(model, layers), {}, []
    for key, wanted in model.state_dict().items():
        found = tensors.get(name := names[key])
        if not wanted.is_floating_point():  # It counts batches, and changes no result.
            state[key] = torch.tensor(0)
        elif found is None:
            faults.append(f"{name} is missing")
        elif found.shape not in (wanted.shape, (*wanted.shape, 1)):  # Dense, or Conv1d of width 1
            faults.append(f"{name} is {tuple(found.shape)}, and not {tuple(wanted.shape)}")
        elif not found.isfinite().all():
            raise InputError(f"{path}: {name} holds NaN or Inf. Use an earlier model of that run.")
        else:
            state[key] = found.to(wanted.dtype, copy=True).reshape(wanted.shape).contiguous()
    faults += [f"{name} is left over" for name in sorted(tensors.keys() - names.values())]
    if faults:
        raise misfit(path, cure, faults)
    model.load_state_dict(state, assign=True)
    return model.eval()
