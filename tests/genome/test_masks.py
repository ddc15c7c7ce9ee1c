"""A blacklist and unmappable regions, for tracks that are read from their own files."""

from pathlib import Path

import numpy as np
import pytest
from genome_files import codes, opened, write_bigwig, write_genome, write_params

from trainkeel.base.errors import InputError


@pytest.fixture
def folder(tmp_path):
    """One track, whose coverage counts up from 0 in each tile of 32 bases."""
    write_genome(tmp_path / "g")
    write_bigwig(tmp_path / "g/0.bw", {"chr1": np.arange(640) % 32})
    (tmp_path / "g/targets.txt").write_text("identifier\tfile\tsum_stat\nramp\t0.bw\tmax\n")
    return tmp_path / "g"


def read(folder, **keys):
    for key, rows in keys.items():
        if isinstance(rows, str):
            (folder / key).write_text(rows)
            keys[key] = str(folder / key)
    dataset = opened(
        folder / "targets.txt", folder / "cache", fasta=str(folder / "genome.fa"), **keys
    )
    return dataset, {w.interval.start: w.targets[:, 0].tolist() for w in dataset.split("train")}


RAMP = [3, 7, 11, 15, 19, 23, 27, 31]


def test_blacklisted_bases_and_twenty_around_them_are_cut_to_the_median(folder):
    _, windows = read(folder, blacklist="1\t76\t77\n")
    assert windows[32] == [3, 7, 11, 15, 19, 23, 15.5, 15.5]
    assert windows[64] == [3, 7, 11, 15, 15.5, 15.5, 15.5, 15.5]
    assert windows[0] == windows[96] == RAMP


def test_unmappable_bins_are_cut_and_mostly_unmappable_windows_are_left_out(folder):
    rows = "chr1 57 58\nchr1 64 72\nchr1 70 77\n"
    dataset, windows = read(folder, unmappable=rows)
    assert (64 in windows, windows[32]) == (False, [*RAMP[:6], 17, 31])
    assert "window-unmappable" in codes(dataset.findings)
    assert read(folder, unmappable=rows, unmappable_clip=1)[1][32] == RAMP


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"blacklist": "2L 1 5\n"}, "has none of those"),
        ({"blacklist": "chr1 1 5\nchr1 9 x\n"}, "line 2"),
        ({"unmappable_clip": 0.5}, "no effect"),
    ],
)
def test_refusals(folder, keys, message):
    with pytest.raises(InputError, match=message):
        read(folder, **keys)


@pytest.mark.slow
def test_a_run_knows_them_by_their_content(run, tmp_path):
    genome, bed = write_genome(tmp_path / "g"), Path("black.bed")
    bed.write_text("chr1\t100\t140\n")
    settings = {"data.fasta": str(genome / "genome.fa"), "data.valid_chromosomes": "chr2"}
    words, data = [write_params(tmp_path / "params.json")], [genome / "targets.txt"]
    run.train(*words, data=data, settings=settings | {"data.blacklist": "black.bed"})
    settings["data.blacklist"] = str(bed := bed.rename("moved.bed"))
    run.train(*words, "--epochs", 3, data=data, settings=settings)
    run("test", "run", *data, "--split", "valid")
    assert "moved.bed" in run.said
    bed.write_text("chr1\t100\t240\n")
    run.train(*words, "--epochs", 4, data=data, settings=settings, status=2)
    run(
        "test",
        "run/best.safetensors",
        *data,
        "--split",
        "valid",
        "--set",
        f"data.fasta={genome}/genome.fa",
    )
    assert "had a data.blacklist" in run.said
    words = "predict", "run", genome / "genome.fa", "--untransform", "--out", "p.h5"
    run(*words)
    run(*words, "--set", "data.old_transform=true", status=2)
    assert "was False in training" in run.said


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "split"), [("1 0 640\n3 0 160", "train"), ("2 0 192", "valid")])
def test_a_split_that_is_all_unmappable_is_refused(run, tmp_path, rows, split):
    genome = write_genome(tmp_path / "g")
    Path("gaps.bed").write_text(rows)
    settings = {"data.fasta": str(genome / "genome.fa"), "data.valid_chromosomes": "chr2"}
    settings["data.unmappable"] = "gaps.bed"
    params = write_params(tmp_path / "params.json")
    run.train(params, data=[genome / "targets.txt"], settings=settings, status=2)
    assert f"gaps.bed leaves the split '{split}' no window" in run.said
