"""What a row says of its calculation: whether it converged, and what its labels depend on.

A model sees only the atoms. So samples that differ in their charge, their spin or their functional
have labels of different functions.
"""

import math
import re
from collections.abc import Collection, Hashable, Iterator

import numpy as np
from ase import Atoms
from numpy.typing import ArrayLike

from trainkeel.atoms.readers.log import Fault, brief
from trainkeel.atoms.readers.rows.keys import Entries, normal_name, number
from trainkeel.base.findings import Finding, Origin

_NAMES = {
    "charge": "(?:(?:total|tot|net|formal|molecular|mol)_?)?charge|chrg",
    "multiplicity": "(?:spin_)?mult(?:iplicity)?",
    "spin": "(?:total_)?spin|uhf|nupdown|(?:n_|num_)?unpaired(?:_electrons)?",
    "functional": "(?:xc_|dft_)?functional|xc",
    "theory": "level_of_theory|head",
    "field": "(?:e|electric_|external_)field",
    "smearing": "elec_temp|electronic_temperature",
}
_CONDITION = re.compile("|".join(f"(?P<{kind}>{names})" for kind, names in _NAMES.items()))
#: A state or a fidelity may stand for these, under any name.
_LEVELS = ("functional", "theory")
_LOOP = "(?:scf|electronic|elec|dft)"
_CONVERGED = re.compile(
    rf"(?:is_)?(?:{_LOOP}_)?(?P<negated>un|not_)?converged(?:_{_LOOP})?|{_LOOP}_convergence"
)
_YES = ("t", "true", "y", "yes", "ok", "success", "successful", "converged")
_NO = ("f", "false", "n", "no", "fail", "failed", "failure", "unconverged", "not_converged")
_ANSWERS = dict.fromkeys(_YES, 1.0) | dict.fromkeys(_NO, 0.0)


class Conditions:
    """Tells which inputs vary among the samples that are read together."""

    def __init__(self) -> None:
        #: For each input, up to two of its values, each with its key and where it was seen.
        self._seen: dict[Hashable, dict[str, tuple[str, object]]] = {}

    def note(self, key: str, value: str, place: object, among: Hashable = None) -> None:
        """Record one value. It is compared with those of this key, or with the others `among`."""
        if len(seen := self._seen.setdefault(among or key, {})) < 2:
            seen.setdefault(value, (key, place))

    def note_row(
        self, atoms: Atoms, entries: Entries, at: Origin, taken: Collection[str], any_level: bool
    ) -> list[str]:
        """Record a row's conditions, and give the keys that hold them.

        Args:
            taken: The keys that the model sees or learns.
            any_level: Whether levels of theory may differ, as with a fidelity or with no labels.
        """
        found = list(_stated(entries, len(atoms)))
        charges = [(key, value) for kind, key, value in found if kind == "charge"]
        key, charge = charges[0] if charges else ("charge", _ase_charge(atoms))
        if key not in taken:
            self.note(key, charge, at, "charge")
        for kind, key, value in found:
            if key in taken or kind == "charge" or (any_level and kind in _LEVELS):
                continue
            if kind not in ("multiplicity", "spin"):
                self.note(key, value, at, kind)
            elif len(atoms) > 1:  # a free atom's spin is its own
                # The atoms show whether one electron has to be unpaired.
                is_odd = (atoms.numbers.sum() - (number(charge) or 0)) % 2 == 1
                self.note(key, value, at, (kind, is_odd))
        return [key for _, key, _ in found]

    def varying(self) -> dict[str, str]:
        """Give the key of each input that varies, with two of its values in words."""
        found = {}
        for seen in self._seen.values():
            if len(seen) > 1:
                keys = [key for key, _ in seen.values()]
                each = (f"{value:.40} in {place}" for value, (_, place) in seen.items())
                found[max(keys, key=len)] = " and ".join(each)
        return dict(sorted(found.items()))


def unseen_input(key: str, values: str) -> Finding:
    """Report one of `Conditions.varying`, for a model that has no way to take it."""
    message = f"'{key}' differs between samples ({values}), but is not read."
    fix = "The model cannot see it, so give only samples that agree in it."
    if (found := _CONDITION.fullmatch(normal_name(key))) and found.lastgroup in _LEVELS:
        fix += " Or train on all of them, with its key in data.keys.fidelity."
    return Finding("unread-input", "error", f"{message} {fix}")


def in_words(values: ArrayLike) -> str:
    """Write numbers so that equal ones give the same text, whatever their type or shape."""
    return " ".join(f"{x:.8g}" for x in (np.ravel(values).astype(float).round(8) + 0.0).tolist())


def convergence_flags(entries: Entries) -> Iterator[tuple[str, bool]]:
    """Give each key that says whether the calculation converged, and whether it did."""
    for key, match in entries.matching(_CONVERGED):
        value = entries[key]
        flag = _ANSWERS.get(normal_name(str(value).strip(". ")), number(value))
        if flag is None and isinstance(value, str) and not key.lower().endswith("convergence"):
            problem = f"'{key}' is '{brief(value, 40)}', which does not tell if it converged."
            raise Fault("bad-value", f"{problem} Write T or F.")
        if flag in (0, 1):
            yield key, bool(flag) != bool(match["negated"])


def _stated(entries: Entries, n_atoms: int) -> Iterator[tuple[str, str, str]]:
    """Give the kind, the key and the value of each condition."""
    for key, match in entries.matching(_CONDITION):
        kind, value = str(match.lastgroup), entries[key]
        if (found := number(value)) is not None:
            if not math.isnan(found) and not (n_atoms == 1 and isinstance(value, np.ndarray)):
                yield kind, key, f"{round(found, 4) + 0.0:g}"
        elif isinstance(value, str):
            yield kind, key, value.strip().lower()
        elif kind == "field" and isinstance(value, np.ndarray | list):
            yield kind, key, " ".join(str(number(item)) for item in value)


def _ase_charge(atoms: Atoms) -> str:
    """Give a molecule's charge as ASE's calculators take it, which is 0 unless it is set."""
    if "initial_charges" not in atoms.arrays or atoms.pbc.any():
        return "0"
    return f"{np.rint(np.nansum(atoms.arrays['initial_charges'])) + 0.0:g}"
