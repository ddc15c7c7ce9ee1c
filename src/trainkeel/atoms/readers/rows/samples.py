"""Finding a sample's targets, weight, state, id and group, and accounting for its other keys."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from trainkeel.atoms.config import LabelKeys, fidelity_number
from trainkeel.atoms.readers.log import Fault, ReadLog, brief
from trainkeel.atoms.readers.rows.conditions import Conditions, in_words
from trainkeel.atoms.readers.rows.keys import PLACES, Entries, Row, as_text, number
from trainkeel.atoms.readers.rows.unused import unused_finding, unused_keys
from trainkeel.base.findings import Finding, Origin
from trainkeel.base.words import listing

ID_NAMES = ("material_id", "id", "mbid", "entry_id", "jid", "name")
#: What MACE and GAP, and what mlearn, call the kind of a structure.
_KIND_NAMES = ("config_type", "group")
_ASK_FOR_A_KEY = ("missing-key", "ambiguous-label")
_MAX_FIDELITY = 9_999
_FIX = "Give one, or remove the sample."


class _NoValue(Fault):
    """A row has no value under some keys that it needs."""

    def __init__(self, code: str, keys: list[str], fix: str = _FIX) -> None:
        super().__init__(code, f"There is no value for {' or '.join(map(repr, keys))}. {fix}")
        self.keys = keys


class _Ambiguous(Exception):
    """Two keys could be meant. This is reported once for the file."""


class SampleFinder:
    """Finds those values in each row of all the files that are read together."""

    def __init__(self, keys: LabelKeys, labelled: bool, findings: list[Finding]) -> None:
        if not labelled:
            keys = keys.of_inputs()
        self._keys, self.labelled, self._findings = keys, labelled, findings
        single = keys.model_dump(include={"weight", "atom_state", "fidelity", "group"})
        #: The (setting, key) pairs that a sample cannot do without.
        self.required = [("targets", k) for k in keys.targets] + [("state", k) for k in keys.state]
        self.required += [(setting, key) for setting, key in single.items() if key]
        self._named = [*self.required, ("id", keys.id)] if keys.id else self.required
        #: For each key, the rows in which it is one number, less those in which it is not.
        self.present: Counter[str] = Counter()
        #: The keys that `data.keys` names, as the data spells them.
        self.taken: set[str] = set()
        #: The other keys that are read, such as those of labels and weights.
        self.used: set[str] = set()
        self.conditions = Conditions()
        self._files: set[str] = set()
        self._resolved: dict[str, dict[str, str]] = {}  # the full key, by named key and file
        self._missing: list[tuple[Finding, list[str]]] = []  # each with the keys that it is about
        self._ambiguities: dict[tuple[str, str], Finding] = {}
        #: The keys of what a model sees beside the atoms.
        self.input_keys = [*keys.state, *filter(None, (keys.atom_state, keys.fidelity))]
        self._sizes: dict[str, int] = {}  # of the first sample's states

    def numeric_keys(self) -> list[str]:
        """List the keys that hold one number more often than they hold something else."""
        # A pymatgen entry's composition has a key for each element.
        return [key for key, n in self.present.items() if n > 0 and "composition." not in key]

    def find(self, row: Row, entries: Entries, log: ReadLog, at: Origin) -> dict[str, Any] | None:
        """Find the fields of a row's `Frame`, or log why it is left out and return None."""
        self._note_keys(row, entries, at)
        keys = self._keys
        try:
            found = {key: self._key(setting, key, entries, log) for setting, key in self._named}
            values = {key: entries.get(full) for key, full in found.items()}
            targets = {key: _finite_or_blank(key, values[key]) for key in keys.targets}
            blank = [key for key, target in targets.items() if math.isnan(target)]
            if blank and len(blank) == len(targets):
                raise _NoValue("missing-target", blank)
            fields = {
                "targets": np.array(list(targets.values())) if targets else None,
                "weight": _weight(keys.weight, values[keys.weight]) if keys.weight else 1.0,
                **self.inputs(values, len(row.atoms)),
                "group": entries.text(found[keys.group]) if keys.group else row.group,
                "kind": _first_text(entries, _KIND_NAMES),
                "id": entries.text(found[keys.id]) if keys.id else None,
            }
            if keys.group and fields["group"] is None:
                raise _NoValue("missing-value", [keys.group])
        except _Ambiguous:
            return None
        except Fault as fault:
            log.error(fault, at)
            if isinstance(fault, _NoValue):
                self._missing.append((self._findings[-1], fault.keys))
            return None
        gaps = [_NoValue("missing-target", [key], "Only its other targets count.") for key in blank]
        if not (keys.id and self.labelled):  # new structures need not have the training data's key
            fields["id"] = fields["id"] or _first_text(entries, ID_NAMES) or as_text(row.id)
        elif not fields["id"]:
            gaps.append(_NoValue("missing-value", [keys.id], "The sample has no id."))
        any_level = bool(keys.state or keys.fidelity) or not self.labelled
        self.used.update(self.conditions.note_row(row.atoms, entries, at, self.taken, any_level))
        for gap in gaps:
            log.add("warning", gap.code, str(gap), at)
            self._missing.append((self._findings[-1], gap.keys))
        return fields

    def inputs(self, values: Mapping[str, object], n_atoms: int) -> dict[str, Any]:
        """Turn the values of `input_keys` into a frame's `state` and `atom_state`."""
        return {"state": self._state(values), "atom_state": self._atom_state(values, n_atoms)}

    def close(self, has_labels: bool) -> None:
        """Add the findings about whole files."""
        self._findings += self._ambiguities.values()
        self._merge_missing()
        if not has_labels or any(f.code in _ASK_FOR_A_KEY for f in self._findings):
            return  # which keys are read is not settled, and the user has been shown them
        if keys := unused_keys(self.present, self.taken | self.used, not self._keys.targets):
            self._findings.append(unused_finding(keys, self._only_file()))

    def _only_file(self) -> str | None:
        return next(iter(self._files)) if len(self._files) == 1 else None

    def _merge_missing(self) -> None:
        """Give a single error for a key that no row has."""
        named = self._named if self.labelled else self.required
        absent = {key: setting for setting, key in named if key not in self._resolved}
        if not (absent and self._files):
            return
        replaced = {id(finding) for finding, keys in self._missing if absent.keys() >= set(keys)}
        self._findings[:] = [finding for finding in self._findings if id(finding) not in replaced]
        listed = brief(", ".join(self.present), 400) or "none"
        for key, setting in absent.items():
            message = f"No sample has '{key}' (data.keys.{setting}). Keys present: {listed}."
            self._findings.append(Finding("missing-key", "error", message, self._only_file()))

    def _note_keys(self, row: Row, entries: Entries, at: Origin) -> None:
        self._files.add(str(at.file))
        if (state := entries.get("state")) is not None:
            with suppress(Fault):  # text is no state
                self.conditions.note("state", in_words(_numbers("state", state)), at)
        for key, value in entries.items():
            if isinstance(value, str) and value == row.id:  # the column that names its file
                self.used.add(key)
            if (found := number(value)) is None or not math.isnan(found):
                self.present[key] += -1 if found is None else 1

    def _key(self, setting: str, wanted: str, entries: Entries, log: ReadLog) -> str:
        """Find the key that `data.keys.SETTING` names. If the row lacks it, give it as it is."""
        if not (keys := entries.find(wanted)):
            return wanted
        key, value = keys[0], entries[keys[0]]
        first = self._resolved.setdefault(wanted, {}).setdefault(log.file, key)
        others = [other for other in keys[1:] if str(entries[other]) != str(value)]
        # A row that lacks `gap` must not give `pbe.gap`.
        if _without_place(first) != _without_place(key):
            others.append(first)
        if others:
            fix = f"Give the whole key in data.keys.{setting}, or rename one."
            message = f"'{wanted}' could be '{key}' or '{others[0]}'. {fix}"
            finding = Finding("ambiguous-label", "error", message, log.file)
            self._ambiguities.setdefault((wanted, log.file), finding)
            raise _Ambiguous
        if setting == "targets":
            log.keys["targets", key] = None
        self.taken.update(keys)
        return key

    def _state(self, values: Mapping[str, object]) -> np.ndarray | None:
        if key := self._keys.fidelity:
            return np.array([_fidelity(key, values[key], self._keys.fidelity_names)])
        if not self._keys.state:
            return None
        state = [x for key in self._keys.state for x in _numbers(key, values[key])]
        self._require_usual_size("The state", len(state))
        return np.array(state)

    def _atom_state(self, values: Mapping[str, object], n_atoms: int) -> np.ndarray | None:
        if not (key := self._keys.atom_state) or not n_atoms:
            return None
        width, rest = divmod(len(numbers := _numbers(key, values[key])), n_atoms)
        if rest:
            problem = f"'{key}' has {len(numbers):,} values for {n_atoms:,} atoms."
            raise Fault("bad-value", f"{problem} Give each atom the same number of them.")
        self._require_usual_size(f"An atom's {key}", width)
        return np.reshape(numbers, (n_atoms, width))

    def _require_usual_size(self, what: str, size: int) -> None:
        if size != (usual := self._sizes.setdefault(what, size)):
            problem = f"has {size} values, but the first sample's has {usual}"
            raise Fault("bad-value", f"{what} {problem}. Give all samples the same number.")


def _fidelity(key: str, value: object, names: Sequence[str]) -> float:
    if isinstance(value, str) and number(value) is None:
        if (known := fidelity_number(value, names)) is None:
            listed = f"data.keys.fidelity_names has {listing(names, 12) or 'no name'}"
            raise Fault("bad-value", f"'{key}' is '{brief(value)}', but {listed}. Add it there.")
        return float(known)
    fidelity = _required_number(key, value)
    if not (0 <= fidelity <= _MAX_FIDELITY and fidelity.is_integer()):
        raise _bad_value(key, value, f"a fidelity is a whole number from 0 to {_MAX_FIDELITY:,}")
    return fidelity


def _weight(key: str, value: object) -> float:
    if (weight := _required_number(key, value)) < 0:
        raise _bad_value(key, value, "a weight cannot be negative")
    return weight


def _first_text(entries: Entries, names: tuple[str, ...]) -> str | None:
    """Give the value of the first of these keys that holds a scalar, in any letter case."""
    found = {key.lower(): key for key in entries}
    keys = (found[name] for name in names if name in found and entries.is_text(found[name]))
    return next(filter(None, map(entries.text, keys)), None)


def _required_number(key: str, value: object) -> float:
    if math.isnan(found := _finite_or_blank(key, value)):
        raise _NoValue("missing-value", [key])
    return found


def _finite_or_blank(key: str, value: object) -> float:
    if (found := number(value)) is None:
        hint = ", with no comma" if isinstance(value, str) and "," in value else ""
        raise _bad_value(key, value, f"it must be one number{hint}")
    if math.isinf(found):
        raise _bad_value(key, value, "it must be finite")
    return found


def _bad_value(key: str, value: object, rule: str) -> Fault:
    return Fault("bad-value", f"'{key}' is '{brief(value)}', but {rule}. Correct or remove it.")


def _numbers(key: str, value: object) -> list[float]:
    """Flatten nested lists of numbers, none of which may be blank."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, list | tuple) and value:
        return [x for item in value for x in _numbers(key, item)]
    return [_required_number(key, value)]


def _without_place(key: str) -> str:
    return (key.partition(".")[2] if key.startswith(PLACES) else key).lower()
