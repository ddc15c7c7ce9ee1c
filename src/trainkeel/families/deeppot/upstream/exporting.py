"""Exporting to DeePMD-kit: the checks, and the commands that take a model on to LAMMPS."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from trainkeel.atoms import matching
from trainkeel.base.errors import InputError
from trainkeel.families.deeppot.model import DeepPot
from trainkeel.families.deeppot.upstream.dp_file import BACK_ENDS, incompatible_settings, serialise
from trainkeel.registry.model import Model
from trainkeel.registry.spec import Export

_FROZEN = {"tensorflow": ".pb", "pytorch": ".pth"}


def export(model: Model, source: str, out: Path, allow: Sequence[str]) -> Export:
    """Make a `.dp` file, with a command to freeze it for each back end that can run it."""
    assert isinstance(model, DeepPot)
    dp_file = out.with_suffix(".dp")
    if out.suffix in _FROZEN.values():
        raise InputError(
            f"--out is {out}, but only DeePMD-kit can write a frozen model. Export "
            f"{dp_file}, then run `{_convert_command(dp_file, out.suffix)}`."
        )
    warnings = matching.require_exportable(model, source, allow)
    skipped = _incompatible_back_ends(model, source)
    for name, reason in skipped.items():
        warnings.append(f"{reason}, so do not convert this file to {_FROZEN[name]}.")
    if not model.closest:
        warnings.append(
            f"{source} does not record the smallest distance in its training data, so compressing "
            "it will need --training-script."
        )
    if out != dp_file:
        warnings.append(f"DeePMD-kit tells formats by their suffix, so rename {out} to end in .dp.")
    advice = ["For LAMMPS, freeze it with:" if skipped else "For LAMMPS, freeze it with one of:"]
    advice += [_convert_command(dp_file, _FROZEN[name]) for name in _FROZEN if name not in skipped]
    return Export(serialise(model.with_plain_offsets()), "\n  ".join(advice), warnings)


def _incompatible_back_ends(model: DeepPot, source: str) -> dict[str, str]:
    """Give the reason for each back end that cannot run the model, and refuse if none can."""
    found = incompatible_settings(model.config)
    reasons = {
        name: f"DeePMD-kit's {BACK_ENDS[name]} back end cannot follow {' or '.join(settings)}"
        for name, settings in found.items()
        if settings
    }
    if len(reasons) == len(found):
        raise InputError(f"{source} cannot be exported. {'. '.join(reasons.values())}.")
    return reasons


def _convert_command(path: Path, suffix: str) -> str:
    return shlex.join(["dp", "convert-backend", str(path), str(path.with_suffix(suffix))])
