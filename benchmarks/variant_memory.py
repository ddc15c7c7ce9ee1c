"""The peak memory of `trainkeel variants`, for a short VCF and for one ten times as long.

python -m benchmarks.variant_memory MODEL FASTA [--targets TABLE and other options]
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from .bench.variants import write_variants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("genome", type=Path)
    args, options = parser.parse_known_args()
    for count in (1_000, 10_000):
        with TemporaryDirectory() as folder:
            vcf = Path(folder, "variants.vcf")
            write_variants(vcf, args.genome, count, seed=0)
            words = ["variants", args.model, vcf, "--genome", args.genome, *options]
            command = [sys.executable, "-m", "trainkeel", *words, "--out", f"{folder}/scores.h5"]
            _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        if status:
            sys.exit("The job failed.")
        print(f"{count:,} variants: {usage.ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    main()
