"""Any potential as LAMMPS's `pair_style mliap unified`. deployment.md has the lines to write."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from trainkeel.base.errors import InputError

__all__ = ["load"]


def load(
    lmp: Any,
    path: str | os.PathLike[str],
    *,
    device: str = "auto",
    state: Sequence[float] | None = None,
) -> None:
    """Hand a potential to LAMMPS, for the next `pair_style mliap unified EXISTS 0`.

    Args:
        lmp: The `SELF` of LAMMPS's `python` command, or a `lammps.lammps` object.
        path: A file from `trainkeel export --format lammps`, or any path of a potential.
        device: Where to compute. By default the ranks of a node share out its GPUs.
        state: The values of the model's frame parameters, if it has any.
    """
    _import_apart()
    from trainkeel.integrations.lammps.pair_style import PairStyle

    lammps, mliap = import_module("lammps"), import_module("lammps.mliap")
    lmp = lmp if isinstance(lmp, lammps.lammps) else lammps.lammps(ptr=lmp)
    if not (lmp.has_package("ML-IAP") and lmp.has_package("PYTHON")):
        raise InputError("this LAMMPS lacks the package ML-IAP or PYTHON. conda-forge's has both.")
    if "mliap_unified_couple" not in {*sys.builtin_module_names, *sys.modules}:
        mliap.activate_mliappy(lmp)
    mliap.load_unified(PairStyle(lmp, path, device, state))


def _import_apart() -> None:
    """Bind the numerical libraries to their own BLAS and HDF5. With LAMMPS's, they can crash."""
    flags = sys.getdlopenflags()
    sys.setdlopenflags(flags | getattr(os, "RTLD_DEEPBIND", 0))
    try:
        for name in ("numpy", "torch", "h5py"):
            import_module(name)
    finally:
        sys.setdlopenflags(flags)
