"""Data folders from the PyTorch version of Baskerville."""

import shutil
import sys

import numpy as np
import pytest
import zarr
from genome_files import MODEL, TRAIN, opened, random_records, write_folder

import trainkeel
from trainkeel.base.errors import InputError
from trainkeel.genome.data_config import SourceConfig

SPLITS = {"train": random_records(7), "valid": random_records(3, 1), "test": random_records(2, 2)}


def write_zarr_folder(folder, splits=SPLITS, **statistics):
    shutil.rmtree(write_folder(folder, splits, **statistics) / "tfrecords")
    for name, records in splits.items():
        bases, targets = map(np.stack, zip(*records, strict=True))
        group = zarr.open_group(folder / f"examples/{name}.zarr", mode="a")
        group.create_array("sequence", data=bases, chunks=(1, 64))
        codec = zarr.codecs.BloscCodec(cname="zstd", clevel=5, shuffle="bitshuffle")
        group.create_array("target", data=targets.mT, chunks=(1, 3, 4), compressors=codec)
    return folder


@pytest.fixture
def folder(tmp_path):
    return write_zarr_folder(tmp_path / "data")


def test_it_trains_and_scores_as_the_same_records_do(folder, tmp_path):
    scores = []
    for data in str(folder), str(write_folder(tmp_path / "records", SPLITS)):
        run = trainkeel.train({"train": TRAIN, "model": MODEL}, data=data, out=f"{data}-run").out
        scores.append(trainkeel.test(run, data)["loss"])
    assert scores[0] == scores[1]


def test_a_changed_window_is_read_anew(folder, tmp_path):
    window = opened(folder, tmp_path / "cache").split("valid")[2]
    np.testing.assert_equal((window.bases, window.targets), SPLITS["valid"][2])
    assert str(window.interval) == "chr2:64-96"
    zarr.open_array(folder / "examples/valid.zarr/target")[2] = 9
    assert (opened(folder, tmp_path / "cache").split("valid")[2].targets == 9).all()


def test_each_bad_window_is_named_and_left_out(folder, tmp_path):
    group = folder / "examples/train.zarr"
    (group / "sequence/c/1/0").unlink()  # as after a job that died
    (group / "target/c/3/0/1").write_bytes(b"not a chunk at all")
    zarr.open_array(group / "sequence")[5, 10] = 7
    dataset = opened(folder, tmp_path / "cache")
    assert [window.origin.index for window in dataset.split("train")] == [0, 2, 4, 6]
    causes = "never written", "damaged", "base 10 is stored as [7]"
    for found, cause in zip(dataset.findings, causes, strict=True):
        assert found.code == "record-corrupt"
        assert cause in found.message


def test_a_missing_split_is_named(folder, tmp_path):
    shutil.rmtree(folder / "examples/valid.zarr")
    dataset = opened(folder, tmp_path / "cache")
    dataset.split("valid")
    assert "valid_seqs is 3, but examples/valid.zarr hold 0" in dataset.findings[0].message


def test_a_split_whose_targets_were_never_written_is_refused(folder, tmp_path):
    shutil.rmtree(folder / "examples/valid.zarr/target/c")
    with pytest.raises(InputError, match=r"valid\.zarr has no chunk of its targets"):
        opened(folder, tmp_path / "cache").split("valid")


def test_arrays_that_differ_from_the_statistics_are_refused(tmp_path):
    folder = write_zarr_folder(tmp_path / "data", target_length=4)
    with pytest.raises(InputError, match=r"target is \(7, 3, 8\) .* it is \(7, 3, 4\)"):
        opened(folder, tmp_path / "cache").split("train")
    (folder / "examples/valid.zarr/target/zarr.json").write_text("{")
    with pytest.raises(InputError, match=r"valid\.zarr is not a zarr group with"):
        opened(folder, tmp_path / "cache").split("valid")


def test_targets_of_genes_are_not_dropped_in_silence(folder, tmp_path, caplog):
    zarr.open_group(folder / "examples/test.zarr").create_array("gene_target", data=np.ones(2))
    assert len(opened(folder, tmp_path / "cache").split("test")) == 2
    assert "targets for whole genes, which are not read" in caplog.text


def test_the_extra_is_named(folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(InputError, match=r'pip install "\.\[zarr\]"'):
        opened(folder, tmp_path / "cache").split("train")


def test_the_free_split_is_trained_on_beside_the_folds():
    roles = SourceConfig(path="", fold=2).roles(["fold0", "fold1", "fold2", "free"])
    assert roles == {"train": ["fold1", "free"], "valid": ["fold0"], "test": ["fold2"]}
