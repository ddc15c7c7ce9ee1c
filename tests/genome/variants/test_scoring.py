"""`trainkeel variants`, against the model run by hand."""

import csv
import gzip
import os
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from support import LOOPBACK, RENDEZVOUS, command, wait_until

import trainkeel

pytestmark = pytest.mark.slow


def write_vcf(rows, name="v.vcf"):
    """Each row has POS, REF and ALT."""
    lines = (
        f"chr1\t{pos}\tv{i}\t{ref}\t{alt}\t.\t.\t.\n" for i, (pos, ref, alt) in enumerate(rows)
    )
    Path(name).write_text(f"##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\n{''.join(lines)}")


def substitutions(bases, count):
    places = (100 + i % 1800 for i in range(count))
    return [(pos, bases[pos - 1], "ACGTA"["ACGT".index(bases[pos - 1]) + 1]) for pos in places]


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines(), delimiter="\t"))


@pytest.fixture
def score(run, models, fasta):
    def score(*words, model=models[0], vcf="v.vcf", out="s.tsv", status=0):
        run("variants", model, vcf, "--genome", fasta, *words, "--out", out, status=status)
        return table(out) if out.endswith(".tsv") and not status else None

    return score


def by_hand(model, text):
    codes = torch.tensor([["ACGT".index(base) for base in text]], dtype=torch.uint8)
    return trainkeel.load(model)(codes)[0].detach()


def test_every_allele_is_scored_or_named(run, score, models, bases):
    ref = bases[499:501]
    alts = [a + b for a in "AC" for b in "GT" if a + b != ref][:2]
    odd = [(600, bases[599], alt) for alt in ("<DEL>", "*", "N", ".")]
    write_vcf([(500, ref.lower(), ",".join(alts)), *odd, (700, "GATTACAGATTACA", "C" * 14)])
    rows = score("--stats", "SUM", "--tracks", "b")
    assert [row["alt_allele"] for row in rows] == alts
    for row in rows:
        windows = (bases[468:499] + allele + bases[501:532] for allele in (row["alt_allele"], ref))
        alt, before = (by_hand(models[0], window)[:, 2].sum() for window in windows)
        assert float(row["SUM"]) == pytest.approx(float(alt - before), abs=1e-4)
    assert [row["snp"] for row in table("s.tsv.left-out.tsv")] == ["v1", "v2", "v3", "v4", "v5"]
    assert "line 8, v5: REF is GATTACA" in run.said


def test_a_file_as_people_save_it_gives_the_same(score, bases):
    write_vcf(substitutions(bases, 5))
    clean, text = score(), Path("v.vcf").read_text()
    content = text.replace("chr1", "1").replace("\n", "\r\n").encode("utf-8-sig")
    Path("v.vcf.gz").write_bytes(gzip.compress(content))
    assert score(vcf="v.vcf.gz") == clean


def test_models_are_averaged(score, models, bases):
    write_vcf(substitutions(bases, 4))
    each = [
        [float(row["logSUM"]) for row in score(model=m)]
        for m in (*models, ",".join(map(str, models)))
    ]
    assert each[2] == pytest.approx(np.mean(each[:2], axis=0), abs=1e-6)
    assert each[0] != each[1]


def test_another_assembly_is_refused(run, score, bases):
    write_vcf([(pos + 1, ref, alt) for pos, ref, alt in substitutions(bases, 40)])
    score(status=2)
    assert ("another assembly" in run.said, list(Path().iterdir())) == (True, [Path("v.vcf")])


@pytest.mark.parametrize("change", [-12, -5, -1, 1, 4, 7])
def test_an_indel_beside_a_gene_moves_no_exon(score, bases, change):
    """This model sees only a bin's own bases, so a change before the exon must leave it alone."""
    pos, lost = 1000, max(-change, 0)
    write_vcf([(pos, bases[pos - 1 : pos + lost], bases[pos - 1] + "A" * change)])
    exons = {"after": (1013, 1016, "+"), "before": (989, 996, "-"), "across": (997, 1012, "+")}
    lines = (f'1\tx\texon\t{a}\t{b}\t.\t{s}\t.\tgene_id "{g}";\n' for g, (a, b, s) in exons.items())
    Path("g.gtf").write_text("".join(lines))
    rows = score("--genes", "g.gtf", "--stats", "D1,REF")
    changes = {gene: max(float(row["D1"]) for row in rows if row["gene"] == gene) for gene in exons}
    assert max(changes["before"], changes["after"]) < 1e-4
    assert change > 0 or changes["across"] > 0.01
    assert min(float(row["REF"]) for row in rows) > 0


def scores_in(path):
    with h5py.File(path) as file:
        return {name: values[:].tobytes() for name, values in file.items()}


def test_a_killed_job_resumes_and_ranks_share_one(run, score, models, fasta, bases):
    write_vcf(substitutions(bases, 4000))
    score(out="whole.h5")
    words = "variants", models[0], "v.vcf", "--genome", fasta, "--out", "s.h5"
    with subprocess.Popen(command(*words), stderr=subprocess.DEVNULL) as process:
        progress = Path("s.h5.progress")
        wait_until(lambda: progress.exists() and progress.stat().st_size > 40_000, process)
        process.send_signal(signal.SIGKILL)
    with sqlite3.connect(progress) as database:
        assert 0 < database.execute("SELECT count(*) FROM blocks").fetchone()[0] < 4000 // 128
    database.close()
    score("--rc", out="s.h5", status=2)
    assert "differs in its strands" in run.said

    line = [sys.executable, "-m", "torch.distributed.run", *RENDEZVOUS, "--nproc-per-node=2"]
    ranks = subprocess.run(
        [*line, *command(*words)[1:]], env=os.environ | LOOPBACK, capture_output=True, text=True
    )
    assert (ranks.returncode, ranks.stderr.count("Resuming after")) == (0, 1), ranks.stderr
    assert scores_in("s.h5") == scores_in("whole.h5")
    assert Path("s.h5").read_bytes() == Path("whole.h5").read_bytes()
    assert not progress.exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--stats", "logSAD"], "It is now logSUM"),
        (["--span"], "without --genes"),
        (["--tracks", "c"], "none of the tracks"),
        (["--genes", "v.vcf"], "A GTF file has 9"),
    ],
)
def test_refusals(run, score, bases, words, message):
    write_vcf(substitutions(bases, 2))
    score(*words, status=2)
    assert message in run.said
