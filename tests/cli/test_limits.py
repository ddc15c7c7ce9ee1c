"""Input past a limit, a lack of memory, and machines and paths that are out of the ordinary."""

import bz2
import gzip
import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from ase.build import bulk
from genome_files import write_genome, write_params
from support import TINY, cli, file_size_limit, flags, write_alloys

from trainkeel.atoms import DeepPot, Potential
from trainkeel.atoms.readers import read
from trainkeel.atoms.readers.texts import extxyz
from trainkeel.base import caching, limits, text
from trainkeel.base.errors import InputError
from trainkeel.genome.readers.cache import Cache
from trainkeel.genome.readers.fasta import Genome

WITHOUT_HOME = """
import pwd
pwd.getpwuid = lambda uid: {}[uid]
from trainkeel.cli import main
main()
"""


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(limits, "FREE_BYTES", 2**12)
    monkeypatch.setattr(text, "MAX_LINE", 2**10)


@pytest.mark.parametrize(
    ("name", "head", "codec"),
    [
        ("a.xyz.gz", b"", gzip),
        ("a.json.bz2", b'[{"a', bz2),
        ("a.csv.xz", b"a,b", lzma),
        ("a.cif.gz", b"data_a", gzip),
        ("a.traj.xz", b"- of UlmASE-Trajectory  ", lzma),
    ],
)
def test_a_file_that_expands_without_measure_is_refused(run, small_limits, name, head, codec):
    Path(name).write_bytes(codec.compress(head + b"\n" * 2**20))
    status, _, error = run("check", name)
    assert status == 2
    assert f"{name} expands to over" in error


def test_so_is_a_model_in_a_zip_or_an_hdf5_file(run, small_limits):
    with zipfile.ZipFile("a.pth", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", bytes(2**22))
    with h5py.File("a.dp", "w") as file:
        file.create_dataset("nets/weights", (2**12, 2**12), "f4", compression="gzip")
    for name in ("a.pth", "a.dp"):
        status, _, error = run("info", name)
        assert (status, f"{name} expands to over" in error) == (2, True)


def test_a_prediction_refuses_a_crowded_frame_but_not_a_large_one(run, alloy_run, monkeypatch):
    monkeypatch.setattr("trainkeel.atoms.neighbours.limit.MAX_PAIRS", 100)
    shutil.copy(alloy_run / "best.safetensors", "twin.safetensors")
    bulk("Cu").repeat(3).write("large.xyz")
    bulk("Cu", a=0.8).repeat(3).write("crowded.xyz")
    for words in (("predict", alloy_run), ("deviation", alloy_run, "twin.safetensors", "--data")):
        assert run(*words, "large.xyz", "--out", "out.csv")[0] == 0
        status, _, error = run(*words, "crowded.xyz", "--out", "out.csv")
        assert (status, "crowded.xyz[0]" in error, "has about" in error) == (2, True, True)


def test_a_genome_and_an_hdf5_array_may_not_expand_without_measure(tmp_path, small_limits):
    (fasta := tmp_path / "a.fa.gz").write_bytes(gzip.compress(b">a\n" + b"A" * 2**20))
    with pytest.raises(InputError, match="expands to over"):
        Genome(fasta, Cache(tmp_path))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["type.raw"], file["type_map.raw"], file["nopbc"] = [0], ["H"], True
        file.create_dataset("set.000/coord.npy", (10**11, 3), "f8", chunks=(9, 3))
    with pytest.raises(InputError, match=r"coord\.npy expands to over"):
        read([str(tmp_path / "a.h5")])


def test_real_data_may_expand_to_any_size(alloy_file, tmp_path, small_limits):
    plain = Path(alloy_file).read_bytes()
    (packed := tmp_path / "a.xyz.xz").write_bytes(lzma.compress(plain))
    assert len(plain) > limits.FREE_BYTES
    assert len(read([str(packed)]).structures) == 24


def test_a_line_past_the_limit_is_named(run, small_limits):
    Path("a.xyz").write_text("1\n\nH 0 0 0\n1\n" + "x" * 2000)
    status, _, error = run("check", "a.xyz")
    assert status == 2
    assert "a.xyz, line 5 has over 1,024 characters" in error


def test_too_many_elements_are_refused(run, alloy_file):
    names = [f"T{i}" for i in range(limits.MAX_ELEMENTS + 1)]
    with h5py.File("a.h5", "w") as file:
        file["type.raw"], file["type_map.raw"], file["nopbc"] = range(len(names)), names, True
        file["set.000/coord.npy"] = np.arange(3.0 * len(names))[None]
    for arguments in (["a.h5"], [alloy_file, *flags({"model.elements": names})]):
        status, _, error = run("check", *arguments)
        assert status == 2
        assert re.search("limit is 256|more than 256", error)


@pytest.mark.parametrize("command", [["predict", "--out", "p.csv"], ["test"]])
def test_a_lack_of_memory_names_the_structure(run, alloy_run, alloy_file, monkeypatch, command):
    for kind in (Potential, DeepPot):
        monkeypatch.setattr(kind, "forward", lambda *_, **__: torch.empty(2**58))
    status, _, error = run(command[0], alloy_run, alloy_file, *command[1:])
    assert status == 2
    assert re.search(r"out of memory on .*alloys.extxyz\[\d+\], which has \d+ atoms", error)


def test_a_lack_of_memory_is_not_taken_for_a_broken_frame(run, alloy_file, monkeypatch):
    monkeypatch.setattr(extxyz, "read_xyz", lambda *_, **__: np.empty(2**58))
    status, _, error = run("check", alloy_file)
    assert status == 2
    assert "error: out of memory" in error


def test_no_home_and_an_ascii_console(alloy_file, tmp_path):
    kept = {key: os.environ[key] for key in ("PATH", "PYTHONPATH") if key in os.environ}
    env = kept | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "TMPDIR": tmp_path}
    command = [sys.executable, "-c", WITHOUT_HOME, "check", alloy_file]
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert rb"eV/\xc5" in done.stdout
    assert not list(tmp_path.glob("trainkeel-*"))


def test_a_home_that_is_not_there_is_not_used_for_the_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "nonexistent"))
    assert caching.cache_folder().parent == Path(caching.temporary_home())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take only UTF-8 names")
def test_odd_characters_in_every_path(run):
    (folder := Path(os.fsdecode(b"~caf\xe9 #1#"))).mkdir()
    data, out = write_alloys(folder / "a#b.extxyz"), folder / "run"
    (config := folder / "c.yaml").write_text("model: {name: deeppot}\ndata: {train: 'a#b.extxyz'}")
    tracks = write_genome(Path("tracks")).rename(folder / "tracks")
    genome = ["--data", tracks / "targets.txt", "--set", f"data.fasta={tracks}/genome.fa"]
    genome += flags({"data.valid_chromosomes": ["chr2"]})
    for arguments in (
        ["train", config, *flags(TINY), "--steps", 1, "--out", out],
        ["train", out / "config.yaml", "--steps", 2, "--out", out],
        ["test", out, data],
        ["train", write_params(folder / "p.json"), *genome, "--steps", 1, "--out", folder / "dna"],
    ):
        status, _, error = run(*arguments)
        assert status == 0, error


def test_advice_can_be_pasted_into_a_shell(run):
    (folder := Path("Ann's [new] data")).mkdir()
    write_alloys(folder / "a.extxyz")
    advice = run("check", folder)[2].partition("by a pattern: ")[2].strip().removesuffix(".")
    assert run("check", *shlex.split(advice))[0] == 0


def test_with_no_room_even_for_a_temporary_file_a_run_is_refused(alloy_file, tmp_path):
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    environment.pop("TORCHINDUCTOR_CACHE_DIR", None)
    words = "train", "--data", alloy_file, "--steps", 1, "--out", tmp_path / "run", *flags(TINY)
    with file_size_limit(0):
        result = cli(*words, env=environment)
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].startswith(f"error: cannot write to {tmp_path}")
