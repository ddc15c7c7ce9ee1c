"""What we read and fill in within a network's settings, which are otherwise DeePMD-kit's affair."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.nn.config import shape_error
from trainkeel.base.findings import Finding
from trainkeel.base.settings import Tree

#: The descriptors that have slots for each element. The others have one pool for all.
_BY_ELEMENT = ("se_e2_a", "se_e2_r", "se_e3")
#: The keys that no weight depends on, and those that a fine-tune always takes from its start.
_FREE = re.compile(r"trainable|data_\w+|rcond")
_INHERITED = ("info", "atom_ener", "model_branch_alias")


def parts(node: object) -> Iterator[Tree]:
    """Yield every mapping in a section, the section itself included."""
    if isinstance(node, dict):
        yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from parts(child)


@dataclass(frozen=True)
class Slots:
    """One of a network's neighbour lists. Its size is under a key such as `sel` or `a_sel`."""

    part: Tree
    key: str
    cutoff: float

    def fill(self, each: list[int], total: int) -> Any:
        """Set the size if it is `auto`, and return the size that is needed.

        Args:
            each: The most neighbours of each element that any atom has.
            total: The most that any atom has in all.
        """
        needed = each if self.part.get("type") in _BY_ELEMENT else total
        if isinstance(size := self.part[self.key], str):
            ratio = float(size.partition(":")[2] or 1.1)
            sizes = 4 * np.ceil(np.floor(np.multiply(needed, ratio)) / 4).astype(int)
            # With no slot for an absent element, `se_e2_r` would divide by zero.
            self.part[self.key] = np.maximum(sizes, 4).tolist()
        return needed

    def findings(self, needed: Any, is_outermost: bool) -> Iterator[Finding]:
        """Report a size that cuts neighbours. Published models do so in their inner lists."""
        size = self.part[self.key]
        room = np.array(size) if np.ndim(needed) else np.sum(size)
        # A size of 0 leaves a type out on purpose.
        if room.shape == np.shape(needed) and ((room > 0) & (room < needed)).any():
            message = (
                f"{self.key} is {size}, but an atom has up to {needed} neighbours within "
                f"{self.cutoff:g} Å, so the farthest are cut; raise it, or set it to auto"
            )
            yield finding("sel-small" if is_outermost else "sel-inner", message)


def slots_of(section: Tree) -> list[Slots]:
    """List the neighbour lists that a network uses."""
    found = []
    for part in parts(section):
        for key in part:
            cutoff = part.get(re.sub("n?sel$", "rcut", key)) if key.endswith("sel") else None
            if cutoff and (key != "three_body_sel" or part.get("use_three_body")):
                found.append(Slots(part, key, float(cutoff)))
    return found


def counts_types(section: Tree) -> bool:
    """Tell whether some setting refers to the elements by their numbers."""
    keys = ("exclude_types", "pair_exclude_types", "use_srtab", "tab_file")
    return any(p.get("type") in _BY_ELEMENT or any(map(p.get, keys)) for p in parts(section))


def for_fine_tune(given: Any, start: Any, key: str = "network") -> Any:
    """Fill in what is `auto` as the starting model has it, and refuse any other shape."""
    name = key.rpartition(".")[2]
    if name in _INHERITED or str(given).startswith("auto"):
        return start
    if _FREE.fullmatch(name):
        return given
    if isinstance(given, dict) and isinstance(start, dict):
        names = dict.fromkeys([*given, *start])
        return {n: for_fine_tune(given.get(n), start.get(n), f"{key}.{n}") for n in names}
    if name in ("list", "models") and len(given) == len(start):
        return [for_fine_tune(*pair, key) for pair in zip(given, start, strict=True)]
    is_pool = name == "sel" and isinstance(start, int)  # the package adds up a list of them
    if (np.sum(given) if is_pool else given) != start:
        raise shape_error(key, given, start, "the starting model")
    return start
