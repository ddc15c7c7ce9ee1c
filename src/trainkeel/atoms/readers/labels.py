"""Finds the labels among whatever an ASE `Atoms` carries."""

import re
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np
from ase import Atoms

from trainkeel.atoms.config import LabelKeys
from trainkeel.atoms.readers.assembly import is_blank
from trainkeel.atoms.readers.ledger import Fault, Ledger, brief

_NOUNS = {
    "energy": "energy|toten",
    "forces": "forces?",
    "stress": "stress",
    "virial": "virials?",
}
# A closed list, because `MACE_energy` or `kinetic_energy` must never pass for a label.
_TAG = "(?:ref|reference|dft|qm|target|true|label|total|potential|tensor|vasp|pbe|scan|r2scan)"
_NAMES = {
    label: re.compile(f"(?:{_TAG}[-_]?)*(?:{noun})(?:[-_]?{_TAG})*", re.IGNORECASE)
    for label, noun in _NOUNS.items()
}
_HINTS = {"energy": "energ", "forces": "force|grad", "stress": "stress", "virial": "virial"}
_PLACES = ("calc.", "info.", "arrays.")
_VOIGT = [0, 5, 4, 5, 1, 3, 4, 3, 2]


class LabelFinder:
    """Call it on each frame of one file, then `close` it for what holds of the whole file."""

    def __init__(self, keys: LabelKeys, ledger: Ledger) -> None:
        self._ledger = ledger
        self._declared: dict[str, str | None] = {label: getattr(keys, label) for label in _NOUNS}
        if bool(keys.stress) != bool(keys.virial):  # naming one settles which of the two to read
            del self._declared["virial" if keys.stress else "stress"]
        self._present: dict[str, None] = {}
        self._found: set[str] = set()
        self._questions: dict[str, Fault] = {}
        self._free_energy_differs = False

    def __call__(self, atoms: Atoms, *, vasp: bool) -> dict[str, np.ndarray] | None:
        """Flat float64 arrays by label, or None if it is not clear which key holds one."""
        entries = _entries(atoms)
        self._present.update(dict.fromkeys(entries))
        candidates = {label: self._candidates(label, entries, vasp) for label in self._declared}
        self._found.update(label for label, keys in candidates.items() if keys)
        labels, clear = {}, True
        for label, keys in candidates.items():
            values = {key: _numbers(label, key, entries[key], len(atoms)) for key in keys}
            values = {key: v for key, v in values.items() if not is_blank(v)} or values
            if not values:
                continue
            key, labels[label] = next(iter(values.items()))
            if all(_same(labels[label], other) for other in list(values.values())[1:]):
                self._ledger.keys[label, key] = None
            else:
                clear = False
                self._questions.setdefault(label, self._question(label, list(values)))
        if candidates["energy"] == ["energy"] and not self._declared["energy"]:
            free = entries.get("free_energy")
            self._free_energy_differs |= isinstance(free, Real) and bool(
                abs(float(free) - float(labels["energy"][0])) > 1e-6
            )
        return labels if clear else None

    def close(self) -> None:
        for question in self._questions.values():
            self._ledger.error(question)
        listed = brief(", ".join(self._present), 300) or "none"
        tensor = {"stress", "virial"} if self._found & {"stress", "virial"} else set()
        for label, declared in self._declared.items():
            if label in self._found:
                continue
            if declared:
                message = f"No frame has '{declared}' (data.keys.{label}). Keys present: {listed}."
                self._ledger.error(Fault("missing-key", message))
            elif self._found and label not in tensor:
                self._point_to_likely_keys(label)
        if self._present and not self._found and not any(self._declared.values()):
            message = f"No label was found. Keys present: {listed}. Name them in data.keys."
            self._ledger.warn("unread-label", message)
        if self._free_energy_differs:
            self._ledger.warn(
                "unread-label",
                "'energy' is used, but 'free_energy' differs, and forces usually belong to that. "
                "Choose one with data.keys.energy.",
            )

    def _candidates(self, label: str, entries: dict[str, Any], vasp: bool) -> list[str]:
        if declared := self._declared[label]:
            if declared in entries:
                return [declared]
            return [key for key in entries if _bare(key).lower() == declared.lower()]
        keys = [key for key in entries if _label_of(key) == label]
        if label != "energy":
            return keys
        if vasp and "free_energy" in entries:
            return ["free_energy", *(key for key in keys if key not in ("energy", "calc.energy"))]
        return keys or [
            key for key in entries if _label_of(key.lower().replace("free_", "")) == label
        ]

    def _question(self, label: str, keys: list[str]) -> Fault:
        return Fault(
            "ambiguous-label",
            f"{' and '.join(map(repr, keys))} could each be the {label}, and they differ in frame "
            f"{self._ledger.count - 1}. Choose one, as in --set data.keys.{label}={keys[-1]}.",
        )

    def _point_to_likely_keys(self, label: str) -> None:
        if likely := [key for key in self._present if re.search(_HINTS[label], key.lower())]:
            self._ledger.warn(
                "unread-label",
                f"No {label} label was found. If it is in {' or '.join(map(repr, likely))}, "
                f"name that in data.keys.{label}.",
            )


def _entries(atoms: Atoms) -> dict[str, Any]:
    """Everything by key. A key held in two places is told apart as `calc.KEY` and `info.KEY`."""
    # The stored results, since the getters of `Atoms` would apply constraints.
    results = getattr(atoms.calc, "results", {})
    arrays = {key: v for key, v in atoms.arrays.items() if key not in ("numbers", "positions")}
    places = (results, atoms.info, arrays)
    return {
        f"{prefix}{key}" if sum(key in other for other in places) > 1 else str(key): value
        for prefix, place in zip(_PLACES, places, strict=True)
        for key, value in place.items()
        if value is not None
    }


def _bare(key: str) -> str:
    return key.partition(".")[2] if key.startswith(_PLACES) else key


@lru_cache(maxsize=1024)
def _label_of(key: str) -> str | None:
    return next((label for label, name in _NAMES.items() if name.fullmatch(_bare(key))), None)


def _numbers(label: str, key: str, value: Any, atoms: int) -> np.ndarray:
    try:
        array = np.asarray(value)
        if array.dtype.kind in "bc":
            raise ValueError
        flat = array.astype(float).ravel()
    except (TypeError, ValueError):
        message = f"'{key}' is '{brief(value)}', which is not numeric. Correct or remove it."
        raise Fault("non-numeric-label", message) from None
    size = {"energy": 1, "forces": 3 * atoms}.get(label, 9)
    if flat.size and is_blank(flat):
        return np.full(max(size, 1), np.nan)
    if label == "forces":
        if flat.size == size > 0 and (array.ndim == 1 or array.shape[-1] == 3):
            return flat
        rows = array.ndim == 2 and array.shape[1] == 3
        found = f"forces for {len(array)} atoms" if rows else f"shape {array.shape}"
        problem = f"has {found}, but the frame has {atoms} atoms"
    elif flat.size == size:
        return flat
    elif label != "energy" and flat.size == 6:
        return flat[_VOIGT]
    else:
        problem = f"has {flat.size} values in place of {'1' if label == 'energy' else '6 or 9'}"
    raise Fault("label-shape", f"'{key}' {problem}. Export the frame again.")


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    """Equal but for the eight decimals that ASE prints in columns."""
    return np.allclose(a, b, rtol=1e-12, atol=1e-7, equal_nan=True)
