"""Files to structures: DeePMD-kit systems, and whatever ASE reads."""

from trainkeel.atoms.readers.geometry import geometry_fault
from trainkeel.atoms.readers.reading import Reading, read, read_atoms

__all__ = ["Reading", "geometry_fault", "read", "read_atoms"]
