"""From a model's outputs back to counts."""

import h5py
import numpy as np
import pytest
import torch
from genome_files import opened, write_bigwig, write_genome

from trainkeel.genome.transforms import Untransform


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("statistic", ["sum", "sum_sqrt"])
def test_it_undoes_what_made_the_targets(tmp_path, statistic, old):
    folder, coverage = (
        write_genome(tmp_path / "g"),
        np.random.default_rng(0).poisson(np.arange(640) / 9),
    )
    write_bigwig(folder / "0.bw", {"chr1": coverage})
    table = folder / "targets.txt"
    table.write_text(f"identifier,file,sum_stat,scale,clip_soft\nx,0.bw,{statistic},0.3,4\n")
    dataset = opened(table, tmp_path, fasta=str(folder / "genome.fa"), old_transform=old)
    targets = torch.tensor(np.concatenate([window.targets for window in dataset.split("train")]))
    undo = Untransform(dataset.tracks.transforms, old, True, torch.device("cpu"))
    np.testing.assert_allclose(
        undo(targets.float())[:, 0], coverage.reshape(-1, 4).sum(1), 0.01, 0.01
    )


@pytest.mark.slow
def test_predict_gives_some_tracks_as_counts(run, shared):
    folder = shared / "reference/variants"
    words = shared / "reference/seqnn/borzoi_small/model0.h5", folder / "genome.fa", "--rc"
    run("predict", *words, "--targets", folder / "targets.txt", "--out", "all.h5")
    some = "--tracks", "RNA1-,DNASE1", "--untransform", "--out", "some.h5"
    run("predict", *words, *some, status=2)
    assert "--targets" in run.said
    run("predict", *words, "--targets", folder / "targets.txt", *some)
    with h5py.File("all.h5") as every, h5py.File("some.h5") as chosen:
        raw, counts = every["preds"][:].astype(float), chosen["preds"][:]
        assert list(chosen["identifier"].asstr()) == ["RNA1-", "DNASE1"]
    np.testing.assert_allclose(counts[..., 0], ((raw[..., 4] + 1) ** 2 - 1) / 0.3, rtol=3e-3)
    np.testing.assert_allclose(counts[..., 1], raw[..., 2] / 2, rtol=3e-3)
