"""What a model knows beside its weights. New data is matched to this by name."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

#: The parts of a split. A model was fitted to the first, and chosen on the second.
PARTS = ("train", "valid", "test")
#: The fields that each of a potential's levels of theory has for itself.
PER_LEVEL = ("trained_elements", "compositions", "profiles")


@dataclass(frozen=True)
class Record:
    """What a model knows of its training. It is `model.record`, and is stored in the model's file.

    It holds no path of the user's. A model from an upstream program, from an earlier release or
    built in Python has a record with gaps. None stands for what is not known, and then nothing is
    refused on that ground.
    """

    #: Of the trainkeel that trained the model.
    version: str | None = None
    #: The model that it was fine-tuned from: its `name`, `version` and file's `sha256`.
    parent: Mapping[str, Any] | None = None
    #: The codes of the findings that were overridden with `--allow`.
    allowed: list[str] = field(default_factory=list)
    #: How its data was read and split, as keys of `data`. A genome model has a list, by head.
    data: Any = field(default_factory=dict)
    #: For each of `PARTS`, the sorted int64 fingerprints of its samples, its ancestors' included.
    samples: Mapping[str, np.ndarray] | None = None

    # Models of structures. Their elements, targets and isolated atoms are in their config.
    #: Those of the model's elements that occurred in training.
    trained_elements: list[str] | None = None
    #: The names of the types 0, 1, ... in its data, for systems that have no `type_map.raw`.
    type_map: list[str] | None = None
    #: Compositions that span all those whose total energy the training data determined.
    compositions: list[dict[str, int]] | None = None
    trained_fidelities: list[int] | None = None
    #: For each of `PARTS`, the sorted fingerprints of the names of its groups.
    groups: Mapping[str, np.ndarray] = field(default_factory=dict)
    #: Of some of a potential's training frames, to tell whether new ones are like them.
    profiles: np.ndarray | None = None
    #: For each fidelity of a potential, its own values of `PER_LEVEL`. `samples` then names the
    #: structures, whatever their fidelity.
    levels: list[dict[str, Any]] | None = None

    # Genome models.
    #: For each head, the fields of its `Tracks`.
    tracks: list[dict[str, Any]] = field(default_factory=list)
    #: The `loss` section that it was trained with, which decides how it is scored.
    loss: Mapping[str, Any] = field(default_factory=dict)
    #: For each data set, its ancestors' included, the fields of its `Footprint`.
    footprints: list[dict[str, np.ndarray]] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Give the fields by name, without copying their arrays."""
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def at_fidelity(self, fidelity: int) -> Self:
        """Give the record of the plain potential for one level of theory."""
        if self.levels is None:
            return self
        keys = {k: v for k, v in self.data.get("keys", {}).items() if not k.startswith("fidelity")}
        own, data = self.levels[fidelity], self.data | {"keys": keys}
        return replace(self, **own, data=data, levels=None, trained_fidelities=None)

    def holds(self, part: str, fingerprints: np.ndarray) -> np.ndarray:
        """Tell for each fingerprint whether its sample was in that part of the split."""
        return np.isin(fingerprints, (self.samples or {}).get(part, ()))


def fingerprints_of(texts: Iterable[str]) -> np.ndarray:
    """Hash each text to an int64, which is the same on every machine."""
    digests = (hashlib.blake2b(text.encode(errors="replace"), digest_size=8) for text in texts)
    return np.frombuffer(b"".join(digest.digest() for digest in digests), dtype="<i8").copy()
