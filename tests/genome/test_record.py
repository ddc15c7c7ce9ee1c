"""New data is matched to what a model remembers: its tracks, their transforms, and its split."""

import csv
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import yaml
from genome_files import (
    final,
    learnable_records,
    write_folder,
    write_genome,
    write_learnable,
    write_params,
)
from support import flags, records, same, weights

import trainkeel

pytestmark = pytest.mark.slow

FASTA = {"data.fasta": "g/genome.fa"}
HELD_OUT = {"data.valid_chromosomes": "chr2", "data.test_chromosomes": "chr3"}
FILES = {"a+": "0.bw", "a-": "1.bw", "b": "2.bw"}
#: With so low a rate, a fine-tune ends where it began.
STILL = "--steps", 1, "--lr", 1e-30, "--batch-size", 4


def write_table(name, identifiers, **columns):
    """Write a table in `g`, with an index from 0. A name that is not in `FILES` gets b's file."""
    rows = [["", "identifier", "file", *columns]]
    rows += [
        [i, track, FILES.get(track, "2.bw"), *(values[i] for values in columns.values())]
        for i, track in enumerate(identifiers)
    ]
    Path("g", name).write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    return f"g/{name}"


def by_name(scores):
    return {row["identifier"]: (row["pearsonr"], row["r2"]) for row in scores["tracks"]}


def predictions(path):
    with h5py.File(path) as file:
        return dict(zip(file["identifier"].asstr(), file["preds"][:].T, strict=True))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_genome(Path("g"))
        table = write_table("targets.txt", FILES, scale=[2, 2, 3], sum_stat=["sum", "sum", "mean"])
        settings = FASTA | HELD_OUT | {"log.tensorboard": False}
        params = write_params(Path("params.json"))
        trainkeel.train(params, data=table, epochs=8, settings=settings, out="first")
    return folder


@pytest.fixture
def model(run, trained):
    """A model file away from its run, and a copy of its data in `g`."""
    shutil.copytree(trained / "g", "g")
    shutil.copy(trained / "params.json", ".")
    return shutil.copy(trained / "first/best.safetensors", ".")


def test_the_record_holds_names_transforms_and_parts_and_no_path(model, trained):
    record = trainkeel.load(model).record
    (tracks,) = record.tracks
    assert tracks["identifiers"] == ("a+", "a-", "b")
    assert [transform["scale"] for transform in tracks["transforms"]] == [2, 2, 3]
    held_out = {"valid_chromosomes": ["chr2"], "test_chromosomes": ["chr3"]}
    assert record.data == [held_out | {"old_transform": False}]
    assert [len(record.samples[part]) for part in ("train", "valid", "test")] == [20, 6, 5]
    content = Path(model).read_bytes()
    assert not any(word.encode() in content for word in ("genome.fa", ".bw", trained.name))


@pytest.mark.parametrize("names", [["b", "a-", "a+"], ["b"], ["a-", "a+"]])
def test_tracks_are_found_by_name_and_read_with_the_remembered_transforms(run, model, names):
    table, words = write_table("other.txt", names), ["--rc", *flags(FASTA)]
    every, some = (run.json("test", model, data, *words) for data in ("g/targets.txt", table))
    assert list(by_name(some)) == names
    for data, out in (("g/targets.txt", "every.h5"), (table, "some.h5")):
        run("predict", model, data, *words, "--out", out)
    for name in names:
        assert by_name(some)[name] == pytest.approx(by_name(every)[name])
        some_bins, all_bins = (predictions(file)[name] for file in ("some.h5", "every.h5"))
        np.testing.assert_allclose(some_bins, all_bins, rtol=1e-6)  # fewer rows round differently


def test_a_track_that_was_never_learnt_is_refused_unless_it_is_only_renamed(run, model):
    words = model, write_table("other.txt", ["c", "a+", "a-"]), *flags(FASTA)
    for command in (["test"], ["predict", "--out", "p.h5"]):
        run(*command, *words, status=2)
        assert "never learnt track 0 (c)" in run.said
    renamed = by_name(run.json("test", *words, "--allow", "track-unknown"))
    own = by_name(run.json("test", model, "g/targets.txt", *flags(FASTA)))
    assert renamed["c"] == pytest.approx(own["b"])


def test_another_transform_is_refused_by_test_and_learnt_by_a_fine_tune(run, model):
    table = write_table("other.txt", FILES, scale=[2, 2, 30])
    run("test", model, table, *flags(FASTA), status=2)
    assert "track 2 (b) has scale 30, not 3" in run.said
    out = run.train("--init", model, *STILL, data=[table], settings=FASTA)
    transform = trainkeel.load(out).record.tracks[0]["transforms"][2]
    assert (transform["scale"], transform["sum_stat"]) == (30, "mean")


@pytest.mark.parametrize("config", [[], ["params.json"]], ids=["alone", "config"])
def test_a_fine_tune_keeps_the_split_the_transforms_and_each_track(run, model, trained, config):
    table = write_table("other.txt", ["b", "a-", "a+"])
    out = run.train(*config, "--init", model, *STILL, data=[table], settings=FASTA)
    best = max(records(trained / "first", "valid"), key=lambda r: r["pearsonr"] + r["r2"] / 4)
    for metric in ("pearsonr", "r2"):
        assert records(out, "valid")[0][metric] == pytest.approx(best[metric], abs=1e-5)
    assert yaml.safe_load((out / "config.yaml").read_text())["data"]["test_chromosomes"] == ["chr3"]
    assert run.json("test", out, table)["frames"] == 5


def test_a_fine_tune_can_add_a_track(run, model):
    table = write_table("other.txt", ["new", *FILES])
    out = run.train("--init", model, *STILL, data=[table], settings=FASTA)
    assert "learns new afresh" in run.said
    run("predict", model, "g/genome.fa", "--out", "before.h5")
    run("predict", out, "g/genome.fa", "--out", "after.h5")
    before, after = predictions("before.h5"), predictions("after.h5")
    assert list(after) == ["new", *before]
    assert all(np.corrcoef(before[n].ravel(), after[n].ravel())[0, 1] > 0.99 for n in before)


def test_a_fine_tune_resumes_bit_for_bit_without_its_start(run, model):
    words = "params.json", "--init", model
    data = [write_table("other.txt", ["b", "a-", "a+"])]
    whole = run.train(*words, "--epochs", 2, data=data, settings=FASTA, out="whole")
    run.train(*words, "--epochs", 1, data=data, settings=FASTA)
    Path(model).unlink()
    parts = run.train(*words, "--epochs", 2, data=data, settings=FASTA)
    assert same(weights(whole), weights(parts))
    assert trainkeel.load(parts).record.tracks == trainkeel.load(whole).record.tracks


def test_a_fold_that_the_start_trained_on_cannot_validate(run):
    folds = {f"fold{i}": learnable_records(4 + i, seed=i) for i in range(4)}
    data = [write_folder(Path("folds"), folds)]
    run.train(write_params(Path("p.json")), data=data, settings={"data.fold": 2}, out="first")
    kept = run.train("--init", "first", *STILL, data=data, out="kept")
    assert run.json("test", kept, *data)["frames"] == 6
    words = "--init", "first", *STILL, "--set", "data.fold=0"
    run.train(*words, data=data, status=2)
    assert "valid-trained" in run.said
    assert run.json("test", run.train(*words, *run.cure(), data=data), *data)["frames"] == 6


def test_trained_regions_are_scored_apart_however_they_are_cut(run, model):
    rows = [("chr1", 7), ("chr1", 101), ("chr1", 333), ("chr3", 9), ("chr3", 77)]
    Path("w.bed").write_text("".join(f"{name}\t{at}\t{at + 32}\ttest\n" for name, at in rows))
    words = "test", model, "g/targets.txt", *flags(FASTA | {"data.intervals": "w.bed"})
    words += "--set", "data.valid_chromosomes=[]", "--set", "data.test_chromosomes=[]"
    scores = run.json(*words)
    assert (scores["frames"], scores["trained"]["frames"]) == (2, 3)
    group = scores["groups"]["g/targets.txt"]
    assert (group["pearsonr"], group["trained"]) == (scores["pearsonr"], scores["trained"])
    assert run.json(*words, "--allow", "split-overlap")["frames"] == 5


def test_the_training_split_is_scored_if_it_is_asked_for(run, model):
    scores = run.json("test", model, "g/targets.txt", *flags(FASTA), "--split", "train")
    assert (scores["frames"], "trained" in scores) == (20, False)


def test_another_genomes_chr1_is_not_the_one_that_was_trained_on(run, run3):
    other = write_learnable(Path("other"), 24, seed=9)
    bed = other / "sequences.bed"
    bed.write_text(bed.read_text().replace("chr1", "chr4").replace("chr3", "chr1"))
    assert run.json("test", run3, other)["frames"] == 5


def test_each_data_set_is_a_group(run, run3, sets):
    scores = run.json("test", run3, *sets[:2], "--out", "acc.csv")
    assert scores["frames"] == 10
    for data in sets[:2]:
        assert scores["groups"][str(data)]["pearsonr"] == run.json("test", run3, data)["pearsonr"]
    rows = list(csv.DictReader(Path("acc.csv").read_text().splitlines()))
    assert [Path(row["data"]).name for row in rows] == ["yeast"] * 2 + ["human"] * 3


@pytest.mark.parametrize("text", ["identifier\nm2\nm0\n", "\tidentifier\n0\tm2\n1\tm0\n"])
def test_a_table_in_a_folder_chooses_tracks_by_name(run, run3, sets, text):
    folder = shutil.copytree(sets[2], Path("mouse"))
    (folder / "some.txt").write_text(text.replace("\n", "\tdescription\n"))
    some, every = (by_name(run.json("test", run3, data)) for data in ("mouse/some.txt", folder))
    assert list(some) == ["m2", "m0"]
    assert all(some[name] == pytest.approx(every[name]) for name in some)


def test_data_with_no_split_holds_out_the_regions_that_the_start_did(run):
    write_genome(Path("g"))
    labels = ["train"] * 12 + ["valid"] * 4 + ["test"] * 4
    rows = (f"chr1\t{32 * i}\t{32 * i + 32}\t{label}\n" for i, label in enumerate(labels))
    Path("w.bed").write_text("".join(rows))
    settings = FASTA | {"data.intervals": "w.bed"}
    params = write_params(Path("p.json"))
    run.train(params, data=["g/targets.txt"], settings=settings, out="first")
    table = write_table("other.txt", ["new"])
    params = write_params(Path("new.json"), head_human=final(1))
    out = run.train(params, "--init", "first", data=[table], settings=FASTA | {"data.stride": 16})
    record = trainkeel.load(out).record
    assert records(out, "valid")
    assert not np.intersect1d(record.samples["train"], record.samples["test"]).size
    assert run.json("test", out, table)["frames"] >= 4


def test_a_released_fine_tune_resumes_on_the_windows_that_it_had(run):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1/genome", ".", dirs_exist_ok=True)
    start = yaml.safe_load(Path("run/config.yaml").read_text())["train"]["init"]  # it is gone
    for epochs in (2, 3):  # from the released checkpoint, and then from one of today
        out = run.train("params.json", "--init", start, "--epochs", epochs, data=["folds"])
    bases = torch.tensor(np.array([bases for bases, _ in learnable_records(4)]))
    ours, unbroken = (trainkeel.load(f) for f in (out / "last.safetensors", "unbroken.safetensors"))
    torch.testing.assert_close(ours(bases), unbroken(bases), atol=0.02, rtol=0)
    assert [len(ours.record.samples[part]) for part in ("train", "valid")] == [8, 3]
    assert ours.record.allowed == ["split-leak", "target-saturated"]


def test_a_released_run_goes_on_without_the_weights_that_it_ignored(run):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1/genome", ".", dirs_exist_ok=True)
    start = yaml.safe_load(Path("run/config.yaml").read_text())["train"]["init"]
    table = Path("folds/targets.txt")
    lines = zip(table.read_text().splitlines(), ["weight", 1, 1, 0], strict=True)
    table.write_text("".join(f"{line}\t{weight}\n" for line, weight in lines))
    for epochs in (2, 3):
        out = run.train("params.json", "--init", start, "--epochs", epochs, data=["folds"])
        assert "Version 0.1.0 weighed all alike" in run.said
    assert trainkeel.load(out).trained_tracks()[0].weights is None
