"""One side as a process of its own, with the same threads as any other."""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

NEVER = 10**9
THREADS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "DP_INTRA_OP_PARALLELISM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)
#: How many operations TensorFlow runs side by side. PyTorch runs one.
POOLS = ("DP_INTER_OP_PARALLELISM_THREADS", "TF_NUM_INTEROP_THREADS")


class Failed(SystemExit):
    """A side has no result. Unless it is caught, the script ends with the message."""


def run(
    command: list[str], folder: Path, threads: int, variables: Mapping[str, str] | None = None
) -> None:
    """The output goes to `output.txt` in `folder`."""
    environment = os.environ | dict.fromkeys(THREADS, str(threads)) | dict.fromkeys(POOLS, "1")
    environment |= {"CUDA_VISIBLE_DEVICES": "", **(variables or {})}

    def confine() -> None:
        # Loaders and compilers start threads that no variable counts.
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])

    with (output := folder / "output.txt").open("w") as log:
        status = subprocess.call(
            command, cwd=folder, env=environment, stdout=log, stderr=log, preexec_fn=confine
        )
    if status:
        print(output.read_text(errors="replace")[-2000:], file=sys.stderr)
        raise Failed(f"it ended with status {status}; see {output}")


def program(name: str) -> str:
    if not (found := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return str(Path(found).absolute())
