"""A trained model as a file that another program loads."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainkeel.api.models import open_model
from trainkeel.api.outputs import writing_outputs
from trainkeel.atoms import matching
from trainkeel.atoms.checks.codes import CODES
from trainkeel.atoms.compositions import as_formula
from trainkeel.atoms.models.deeppot import DeepPot
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Origin, require_allowable
from trainkeel.base.words import listing
from trainkeel.interop.deepmd_export import BACK_ENDS, as_dp, obstacles

log = logging.getLogger("trainkeel")

_FROZEN = {"tensorflow": ".pb", "pytorch": ".pth"}


def export(
    source: str, kind: str, out: Path, allow: Sequence[str] = (), overwrite: bool = False
) -> list[str]:
    """Returns the commands that freeze the file, one for each back end that gives our numbers."""
    if kind != "deepmd":
        raise InputError(f"--format is {kind!r:.60}. The only one is deepmd.")
    if out.suffix in _FROZEN.values():
        raise InputError(
            f"--out is {out}, but only DeePMD-kit can write a frozen model. Export "
            f"{out.with_suffix('.dp')}, then run `{_convert(out.with_suffix('.dp'), out.suffix)}`."
        )
    require_allowable(allow, CODES)
    with writing_outputs(overwrite) as outputs:
        model = _exportable(open_model(source).model, source)
        undetermined = matching.require_learnt(model, _dimers(model.elements, source), allow)
        reasons = _unfit_back_ends(model, source)
        outputs.claim(out).write_bytes(as_dp(model.with_plain_offsets()))
    if undetermined:
        formulas = listing(map(as_formula, model.record.compositions or ())) or "no composition"
        log.warning("Its total energies hold only for %s. Its forces hold for any.", formulas)
    for name, reason in reasons.items():
        log.warning("%s, so do not convert this file to %s.", reason, _FROZEN[name])
    if not model.closest:
        log.warning(
            "%s does not record the smallest distance in its training data, so compressing it "
            "will need --training-script.",
            source,
        )
    if out.suffix != ".dp":
        log.warning("DeePMD-kit tells formats by their suffix, so rename %s to end in .dp.", out)
    named = out if out.suffix == ".dp" else out.with_suffix(".dp")
    return [_convert(named, suffix) for name, suffix in _FROZEN.items() if name not in reasons]


def _unfit_back_ends(model: DeepPot, source: str) -> dict[str, str]:
    """Each back end that would not give our numbers, with the reason. One at least must."""
    found = obstacles(model.config)
    reasons = {
        name: f"DeePMD-kit's {BACK_ENDS[name]} back end cannot follow {' or '.join(settings)}"
        for name, settings in found.items()
        if settings
    }
    if len(reasons) == len(found):
        raise InputError(f"{source} cannot be exported. {'. '.join(reasons.values())}.")
    return reasons


def _dimers(elements: Sequence[str], source: str) -> Structures:
    """Another program can ask the exported model about any of its types."""
    place = 2 * np.eye(2, 3), np.zeros((3, 3)), np.zeros(3, dtype=bool)
    symbols = enumerate(np.array([name, name]) for name in elements)
    return Structures(Frame(Origin(source, i), pair, *place) for i, pair in symbols)


def _exportable(model: object, source: str) -> DeepPot:
    if not isinstance(model, DeepPot):
        raise InputError(
            f"{source} holds {type(model).__name__}, which DeePMD-kit does not have. "
            "Only a model trained with --model deeppot can be exported to it."
        )
    for name, tensor in model.state_dict().items():
        if not tensor.isfinite().all():
            raise InputError(f"{source} has NaN or Inf in {name}. Export an earlier model.")
    return model


def _convert(path: Path, suffix: str) -> str:
    return shlex.join(["dp", "convert-backend", str(path), str(path.with_suffix(suffix))])
