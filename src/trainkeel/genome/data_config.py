"""The `data` section of a run on genomes."""

import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from trainkeel.base.errors import InputError
from trainkeel.base.settings import ONE_OR_MORE, Section


def _as_names(value: object) -> object:
    """Read `chr8,chr9` as two names, and YAML's number 8 as the name of a chromosome."""
    if type(value) in (str, int):
        return [name.strip() for name in str(value).split(",") if name.strip()]
    return [str(v) if type(v) is int else v for v in value] if isinstance(value, list) else value


Names = Annotated[list[str], BeforeValidator(_as_names)]


#: What people call the split for each role, in lower case.
_ROLE_NAMES = {
    "train": ("train", "training"),
    "valid": ("valid", "val", "validate", "validation", "dev", "eval"),
    "test": ("test", "testing"),
}


def role_of(split: str) -> str | None:
    """Give the role that a split's name stands for, such as `valid` for `Validation`."""
    return next((role for role, names in _ROLE_NAMES.items() if split.lower() in names), None)


def folds_of(splits: Sequence[str]) -> list[str]:
    """Pick the splits that are folds, such as `fold3`."""
    return [name for name in splits if re.fullmatch(r"fold\d+", name)]


class FastaKeys(Section):
    """The keys of a source that is read from a FASTA and its coverage files."""

    fasta: str | None = None
    """The genome, for a targets table whose tracks are read from their own files."""
    intervals: str | None = None
    """A BED file of windows, which may have a column of splits. By default, tile the genome."""
    summits: bool | None = None
    """Centre each window on the summit in a narrowPeak file, and not on the middle of the peak."""
    stride: PositiveInt | None = None
    """The step between training tiles, in bases. By default it is what a window's bins cover."""
    valid_chromosomes: Names | None = None
    """The chromosomes of the split `valid`, for tiles or a BED file with no labels."""
    test_chromosomes: Names | None = None
    """The chromosomes of the split `test`, for tiles or a BED file with no labels."""
    old_transform: bool | None = None
    """Pool and clip as the Borzoi paper did (`hound_data --transform_old`)."""
    blacklist: str | None = None
    """A BED file. Within 20 bases of its rows, coverage is cut to the median of the window."""
    unmappable: str | None = None
    """A BED file. A window is left out if half of its bins are a tenth or more in its rows."""
    unmappable_clip: Annotated[float, Field(ge=0, le=1)] | None = None
    """In the other windows, such bins are cut to this quantile of their track. By default 0.5."""


class _SourceKeys(FastaKeys):
    train_split: Names | None = None
    """The splits to train on. By default `train`, or the folds that `fold` leaves."""
    valid_split: Names | None = None
    """The splits to validate on. By default `valid` if there is one, or the fold after `fold`."""
    fold: NonNegativeInt | None = None
    """For data in folds, this one tests, the next one validates, and the rest train."""
    cross: NonNegativeInt | None = None
    """With `fold`, validate this many folds further on. Baskerville's `f3c1` is 3 and 1."""


class SourceConfig(_SourceKeys):
    """The data of one head."""

    path: str
    """A Baskerville data folder, or a targets table."""

    def roles(self, splits: Sequence[str], literal: bool = False) -> dict[str, list[str]]:
        """List the splits that have each role: `train`, `valid` and `test`.

        Unless `literal`, a split may have any usual name for its role, such as `val`.
        """
        roles = {
            role: [name for name in splits if (name if literal else role_of(name)) == role]
            for role in _ROLE_NAMES
        }
        folds = folds_of(splits)
        if self.fold is not None or (folds and not roles["train"] and self.train_split is None):
            roles = self._fold_roles(folds)
            roles["train"] += [name for name in splits if name == "free"]  # It is in no fold.
        # A split that the user trains on is no longer held out for its name alone.
        taken = set(self.train_split or ()) - {"valid", *folds}
        roles["valid"] = [name for name in roles["valid"] if name not in taken]
        if self.valid_split is not None:
            roles["valid"] = self.valid_split
        rest = [name for name in roles["train"] if name not in roles["valid"]]
        return roles | {"train": self.train_split or rest or ["train"]}

    def _fold_roles(self, folds: list[str]) -> dict[str, list[str]]:
        test = f"fold{self.fold or 0}"
        if test not in folds or len(folds) < 3:
            raise InputError(
                f"data.fold needs {test} among three folds or more, but {self.path} has "
                f"{', '.join(folds) or 'none'}. Change it, or set data.train_split in its place."
            )
        valid = folds[(folds.index(test) + 1 + (self.cross or 0)) % len(folds)]
        if valid == test:
            raise InputError(
                f"data.cross is {self.cross}, so {test} of {self.path} would both validate and "
                f"test. Choose from 0 to {len(folds) - 2}."
            )
        train = [name for name in folds if name not in (test, valid)]
        return {"train": train, "valid": [valid], "test": [test]}


class GenomeDataConfig(_SourceKeys):
    """The `data` section. The keys of a source, given here, are the defaults of every source."""

    train: Annotated[list[str | SourceConfig], ONE_OR_MORE] = Field([])
    """There is one source for each head: a path, or a section with `path` and keys of its own."""
    cache: str | None = None
    """Where decoded records and indexes are kept. By default `~/.cache/trainkeel`."""

    @property
    def sources(self) -> list[SourceConfig]:
        """The sources, each with only the keys that it gives itself."""
        return [SourceConfig(path=s) if isinstance(s, str) else s for s in self.train]

    def resolve(self, source: str | SourceConfig) -> SourceConfig:
        """Return the source with these defaults filled in."""
        keys = {"path": source} if isinstance(source, str) else source.model_dump(exclude_none=True)
        return SourceConfig(**self.model_dump(include=set(_SourceKeys.model_fields)) | keys)
