"""Each peer's environment, made from PyPI when it is first needed. The pins suit Python 3.11."""

import shutil
import subprocess
import sys
from pathlib import Path

from .process import Failed

PACKAGES = {
    "dp": "deepmd-kit==3.2.0 tensorflow-cpu==2.21.0",
    "dp-torch": "deepmd-kit==3.2.0 mpich e3nn torch==2.11.0",  # what its operators are built for
    "mace": "mace-torch==0.3.17 torch==2.13.0",
    "matgl": "matgl==4.1.2 torch==2.13.0",
    "orig": "megnet==1.3.2 m3gnet==0.2.4 tensorflow-cpu==2.15.1 pymatgen==2023.12.18 "
    "monty==2024.5.24 ase==3.22.1 numpy==1.26.4 setuptools==69.5.1",
    # Only what Baskerville imports. The package of its name on PyPI is unrelated.
    "genomics": "tensorflow-cpu==2.15.1 numpy==1.26.4 google-cloud-storage natsort pandas scipy "
    "intervaltree pybedtools pysam tqdm",
}


def python_of(name: str, root: Path) -> str:
    """An environment that is there is taken as it is. The tables give the versions that ran."""
    folder = root / name
    python, unfinished = folder / "bin" / "python", folder / "unfinished"
    if unfinished.exists():
        shutil.rmtree(folder)
    if not python.exists():
        print(f"Installing {PACKAGES[name]} in {folder}", file=sys.stderr)
        if folder.exists():
            raise Failed(f"{folder} is no environment; move it away")
        folder.mkdir(parents=True)
        unfinished.touch()
        install = [python, "-m", "pip", "install", "--quiet", *PACKAGES[name].split()]
        if subprocess.call([sys.executable, "-m", "venv", folder]) or subprocess.call(install):
            raise Failed(f"its environment could not be made in {folder}")
        unfinished.unlink()
    return str(python)
