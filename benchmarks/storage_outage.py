"""Kill a run, delete its local files, resume it, and stop the emulator under it for a while.

    python benchmarks/storage_outage.py s3 gs --seconds 30

Fails unless the weights and losses in the bucket are those of an unbroken run, bit for bit.
"""

import argparse
import logging
import os
import runpy
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1] / "tests"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("protocols", nargs="+", choices=["s3", "gs"])
    parser.add_argument("--seconds", type=float, default=30)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.path.insert(0, str(TESTS))
    import emulators
    from support import write_alloys

    logging.getLogger("trainkeel").addHandler(logging.NullHandler())
    survive = runpy.run_path(str(TESTS / "cli/test_storage.py"))["survive"]
    for protocol in arguments.protocols:
        with tempfile.TemporaryDirectory() as name, emulators.running(protocol) as emulator:
            folder = Path(name)
            data = write_alloys(folder / "alloys.extxyz")
            steps = survive(emulator, data, folder, arguments.seconds)
            told = ", ".join(f"{what} step {step:,}" for what, step in steps.items())
            print(f"{protocol}: {told}. Identical to an unbroken run.")
            for line in (folder / "log").read_text().splitlines():
                if "upload" in line.lower():
                    print(f"  {line}")


if __name__ == "__main__":
    main()
