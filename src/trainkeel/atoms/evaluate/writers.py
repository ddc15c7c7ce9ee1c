"""Writing predictions for structures, beside the user's own names and columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import ase.io
import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from numpy.typing import ArrayLike

from trainkeel.atoms.calculator import ENERGIES, Results
from trainkeel.atoms.readers import Sample
from trainkeel.atoms.readers.rows.stated_units import unit_quantity
from trainkeel.atoms.readers.texts.xyz_comment import for_ase_writer, parse_value
from trainkeel.base.errors import InputError
from trainkeel.base.files import write_table
from trainkeel.registry.ensembles import STD

_STRESS = [f"stress_{axes}" for axes in ("xx", "yy", "zz", "yz", "xz", "xy")]
#: In an XYZ file's comment, the first are the structure's own, and the second have nine numbers.
_RESERVED, _TENSORS = ("lattice", "properties", "pbc"), ("stress", "virial")
_TRAJECTORY_ARRAYS = (
    *("numbers", "positions", "tags", "masses", "momenta"),
    *("initial_magmoms", "initial_charges"),
)


class Prediction(NamedTuple):
    """A structure with its results, in ASE's conventions."""

    sample: Sample
    results: Results

    @property
    def id(self) -> str:
        """The user's name for the structure, or else its index."""
        frame = self.sample.frame
        return str(frame.origin.index) if frame.id is None else frame.id


class Layout(NamedTuple):
    """What the predictions hold."""

    #: The names of a property model's targets. A potential has none.
    targets: Sequence[str]
    has_spread: bool = False


Writer = Callable[[Path, Iterable[Prediction], Layout], None]


def writer_for(out: Path) -> Writer:
    """Choose the writer by a file's suffix."""
    writers: dict[str, Writer] = {
        ".extxyz": partial(_write_frames, "extxyz"),
        ".xyz": partial(_write_frames, "extxyz"),
        ".traj": partial(_write_frames, "traj"),
        ".csv": _write_csv,
    }
    if not (writer := writers.get(out.suffix.lower())):
        raise InputError(f"--out is {out}. Give a name that ends in {', '.join(writers)}.")
    return writer


def is_reserved(key: str) -> bool:
    """Tell whether an XYZ file's comment has no room for a scalar under this key."""
    return key.lower() in _RESERVED or key in _TENSORS


def with_extras(
    header: Sequence[str], rows: Iterable[tuple[list[object], Mapping[str, str]]]
) -> Iterator[list[object]]:
    """Give a table's header and rows, with the user's own columns after ours.

    A column that has the name of one of ours is left out if it says the same, and is otherwise
    called `input_NAME`.
    """
    kept = list(rows)  # a later row may have a key that the first one lacks
    names = dict.fromkeys(name for _, extras in kept for name in extras)
    for place, name in enumerate(header):
        if all(extras.get(name) in (None, "", row[place]) for row, extras in kept):
            names.pop(name, None)
    yield [*header, *(f"input_{name}" if name in header else name for name in names)]
    for row, extras in kept:
        yield [*row, *map(extras.get, names)]


def _write_csv(path: Path, predictions: Iterable[Prediction], layout: Layout) -> None:
    targets, suffixes = layout.targets, ["", STD] if layout.has_spread else [""]
    names = [f"prediction_{name}" for name in targets] if len(targets) > 1 else ["prediction"]
    names = names if targets else ["energy", "max_force", *_STRESS]
    header = ["id", "formula", *(name + suffix for suffix in suffixes for name in names)]
    rows = ((_row(prediction, suffixes), prediction.sample.extras) for prediction in predictions)
    write_table(path, with_extras(header, rows))


def _row(prediction: Prediction, suffixes: Sequence[str]) -> list[object]:
    (_, atoms, extras), results = prediction
    row: list[object] = [prediction.id, extras.get("formula") or atoms.get_chemical_formula()]
    for suffix in suffixes:
        if "prediction" in results:
            row += np.atleast_1d(results["prediction" + suffix]).tolist()
        else:
            largest = np.linalg.norm(results["forces" + suffix], axis=1).max()
            stress = results.get("stress" + suffix, [None] * 6)
            row += [results.get("energy" + suffix), largest, *stress]
    return row


def _write_frames(form: str, path: Path, predictions: Iterable[Prediction], layout: Layout) -> None:
    frames: Iterable[Atoms] = (_labelled(prediction, form, layout) for prediction in predictions)
    frames = map(_for_trajectory, frames) if form == "traj" else frames
    ase.io.write(path, frames, format=form)  # type: ignore[arg-type]


def _labelled(prediction: Prediction, form: str, layout: Layout) -> Atoms:
    """Attach the results to the atoms, as ASE's writer of a format expects them."""
    (frame, atoms, extras), results = prediction
    for key in extras.keys() & atoms.info.keys():
        # A trajectory keeps types, and in XYZ a number such as 1,25 would come back as two.
        is_same = form == "extxyz" and np.array_equal(parse_value(extras[key]), atoms.info[key])
        if is_same or extras[key] == frame.id:
            atoms.info[key] = extras[key]
    if frame.id is not None and frame.id not in map(str, atoms.info.values()):
        atoms.info.setdefault("id", frame.id)  # a row's key or a file's name
    if form == "extxyz":
        atoms.info = dict(_for_comment(atoms.info))
    if layout.targets:
        atoms.info.pop("prediction" + STD, None)  # that of an earlier prediction
        atoms.info |= results
        return atoms
    # Old labels under the same names would be written in place of ours, and their units with them.
    units = [key for key in atoms.info if unit_quantity(key)]
    labels = [*ENERGIES, "forces", "stress"]
    for name in (*labels, *(label + STD for label in labels), "virial", *units):
        atoms.info.pop(name, None)
        atoms.arrays.pop(name, None)
    own = {name: results[name] for name in labels if name in results and name != "free_energy"}
    atoms.calc = SinglePointCalculator(atoms, **own)
    in_info = "virial", "energy" + STD, "stress" + STD
    atoms.info |= {key: results[key] for key in in_info if key in results}
    if (key := "forces" + STD) in results:
        atoms.arrays[key] = results[key]
    return atoms


def _for_trajectory(atoms: Atoms) -> Atoms:
    """Move to `info` the arrays that a trajectory would drop."""
    for key in [key for key in atoms.arrays if key not in _TRAJECTORY_ARRAYS]:
        values = atoms.arrays.pop(key)
        atoms.info[key] = values if values.dtype.kind in "biuf" else values.tolist()
    return atoms


def _for_comment(info: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """Make keys and values safe. ASE reads an empty value as the key that follows it."""
    for key, value in info.items():
        is_tensor = key in _TENSORS and np.size(cast(ArrayLike, value)) == 9
        name = f"input_{key}" if is_reserved(key) and not is_tensor else key
        if not isinstance(value, str):
            yield name, value
        elif value.strip():
            yield name, for_ase_writer(value)
