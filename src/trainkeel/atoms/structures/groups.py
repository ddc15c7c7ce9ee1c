"""The groups of a data set. A split draws from each, and errors are reported for each."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from trainkeel.atoms.structures.dataset import Structures
from trainkeel.atoms.structures.frame import as_formula

#: With more formulas, or fewer frames for each, a set is a collection of materials, and a formula
#: is no group.
_MAX_FORMULAS, _FRAMES_PER_FORMULA = 24, 3


def factorize(names: Sequence[Hashable]) -> np.ndarray:
    """Number the distinct names from 0 in the order of appearance, and give each name's number."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], dtype=np.int64)


def formula_numbers(data: Structures) -> np.ndarray:
    """Give each frame the number of its formula, or 0 if there are too many formulas."""
    weights = np.sqrt(np.pi + np.e * np.arange(len(data.elements)))
    sums = sum(counts * w for counts, w in zip(data.composition().T, weights, strict=True))
    formulas, which = np.unique(np.round(sums, 8), return_inverse=True)
    return which if len(formulas) <= _MAX_FORMULAS else np.zeros_like(which)


def reduced_formulas(data: Structures) -> Iterator[str]:
    """Yield each frame's formula with the smallest whole numbers, such as `O2Ti` for Ti4O8."""
    counts = data.composition().astype(int)
    for row in counts // np.gcd.reduce(counts, axis=1, keepdims=True):
        yield as_formula({str(data.elements[k]): int(row[k]) for k in np.flatnonzero(row)})


def named_groups(data: Structures) -> dict[str, np.ndarray]:
    """Give the indices of the frames of each file, `config_type` and value of `data.keys.group`.

    Where nothing else tells the frames of a file apart, their formulas do, since a slab or a
    defect seldom has as many atoms as the bulk.
    """
    groups: dict[str, list[int]] = {}
    for i, names in enumerate(zip(data.kinds, data.groups, strict=True)):
        for name in dict.fromkeys(filter(None, names)):
            groups.setdefault(name, []).append(i)
    files = {str(file or "samples"): members for file, members in data.by_file().items()}
    if groups:
        if rest := sorted(set(range(len(data))).difference(*groups.values())):
            groups.setdefault("no group", []).extend(rest)
        return files | {name: np.array(members) for name, members in groups.items()}
    which, by_formula = formula_numbers(data), dict[str, np.ndarray]()
    for file, members in files.items():
        parts = [members[which[members] == number] for number in np.unique(which[members])]
        if 1 < len(parts) <= len(members) / _FRAMES_PER_FORMULA:
            suffix = f" in {file}" if len(files) > 1 else ""
            by_formula |= {data[part[0]].formula + suffix: part for part in parts}
    return files | by_formula
