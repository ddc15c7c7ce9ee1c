"""Variants a second beside `hound_snp`: whole processes, on the same model and file."""

import json
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from trainkeel.genome.readers.cache import Cache
from trainkeel.genome.readers.fasta import Genome
from trainkeel.genome.windows import Interval

from .environments import python_of
from .process import Failed, run

#: The difference between a short and a long job leaves out the start, which is not the work.
_COUNTS = 10, 110
_STATISTICS = "logSUM", "logD2"


def measure(seed: int, args: Namespace) -> None:
    folder, data = args.out / f"variants.{seed}", args.data / "genome-tiny"
    folder.mkdir(exist_ok=True)
    genome, model = data / "hg38_1m.fa.gz", data / "eval" / "model.h5"
    shared = ["--rc", "--stats", ",".join(_STATISTICS), "variants.vcf"]
    targets, source = data / "hg38" / "targets.txt", args.baskerville / "src"
    commands = {
        "hound_snp": [
            python_of("genomics", args.envs),
            source / "baskerville" / "scripts" / "hound_snp.py",
            *("-f", genome, "-t", targets, "-o", "peer", model.with_name("params.json"), model),
        ],
        "trainkeel": [
            *(sys.executable, "-m", "trainkeel", "variants", model, "--genome", genome),
            *("--targets", targets, "--out", "scores.h5", "--overwrite"),
        ],
    }
    seconds: dict[str, list[float]] = {side: [] for side in commands}
    for count in _COUNTS:
        write_variants(folder / "variants.vcf", genome, count, seed)
        for side, command in commands.items():
            variables = {"PYTHONPATH": str(source)} if side == "hound_snp" else {}
            started = time.perf_counter()
            run([*map(str, command), *shared], folder, 1, variables)
            seconds[side].append(time.perf_counter() - started)
    with h5py.File(folder / "scores.h5") as ours, h5py.File(folder / "peer/scores.h5") as theirs:
        pairs = [(ours[name][:].astype(float), theirs[name][:]) for name in _STATISTICS]
    if (gap := max(np.abs(a - b).max() / np.abs(b).max() for a, b in pairs)) > 2e-3:
        raise Failed(f"the scores differ by {gap:.2g} of the largest; see {folder}")
    (folder / "seconds.json").write_text(json.dumps(seconds))


def write_variants(path: Path, fasta: Path, count: int, seed: int) -> None:
    """Random places on the first chromosome. Every tenth is an indel, as in a human genome."""
    genome, random = Genome(fasta, Cache(None)), np.random.default_rng(seed)
    (name, size), lines = next(iter(genome.sizes.items())), []
    for start in random.permutation(size - 3).tolist():
        ref = genome.letters(Interval(name, start, start + 3))
        if "N" not in ref:
            alleles = {9: (ref, ref[0]), 19: (ref[0], ref)}.get(len(lines) % 20)
            alleles = alleles or (ref[0], random.choice(sorted(set("ACGT") - {ref[0]})))
            lines.append([name, start + 1, f"v{len(lines)}", *alleles, ".", ".", "."])
        if len(lines) == count:
            break
    path.write_text("".join("\t".join(map(str, line)) + "\n" for line in sorted(lines)))


def rows(out: Path) -> Iterator[dict[str, str]]:
    if not (rounds := [json.loads(p.read_text()) for p in out.glob("variants.*/seconds.json")]):
        return
    more = _COUNTS[1] - _COUNTS[0]
    for title, rate in {
        "Each further variant": lambda short, long: more / (long - short),
        f"A whole job of {_COUNTS[1]}": lambda _, long: _COUNTS[1] / long,
    }.items():
        rates = {side: [rate(*each[side]) for each in rounds] for side in rounds[0]}
        leads = np.divide(rates["trainkeel"], rates["hound_snp"])
        yield {
            "": title,
            "Rounds": str(len(rounds)),
            **{side: f"{statistics.median(own):.3g}" for side, own in rates.items()},
            "Lead": f"{np.median(leads):.1f} ({leads.min():.1f} to {leads.max():.1f})",
        }
