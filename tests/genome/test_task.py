import json

import numpy as np
import pytest
import torch
from genome_files import MODEL, learnable_records

from trainkeel.base.findings import Origin
from trainkeel.families.seqnn.upstream.keras_layers import from_keras_layout
from trainkeel.families.seqnn.upstream.params import from_baskerville
from trainkeel.families.seqnn.upstream.weights import load_keras
from trainkeel.genome.config import AugmentConfig
from trainkeel.genome.losses import TrackLossConfig
from trainkeel.genome.strands import reverse_complement, shifted
from trainkeel.genome.task import GenomeTask
from trainkeel.genome.tracks import Tracks
from trainkeel.genome.windows import Window
from trainkeel.registry.merge import assemble
from trainkeel.registry.models import build


def task_of(model, records, loss, augment, pairs=None):
    windows = [Window(Origin("x", i), None, *record) for i, record in enumerate(records)]
    tracks = Tracks.unnamed(windows[0].targets.shape[1])
    tracks = Tracks(tracks.index, tracks.identifiers, tracks.descriptions, pairs)
    return GenomeTask(model.train(), [windows], [[]], [tracks], loss, augment)


def whole_loss(task):
    return task.loss(task.collate([task.train[i] for i in range(len(task.train))]))["total"].mean()


@pytest.mark.parametrize("name", ["basenji2_small", "borzoi_small", "borzoi_mini_small"])
def test_a_training_step_matches_baskerville(shared, name):
    folder = shared / "reference/seqnn" / name
    params, golden = (
        json.loads((folder / "params.json").read_text()),
        np.load(folder / "train_step.npz"),
    )
    for block in params["model"]["trunk"]:
        if "dropout" in block:
            block["dropout"] = 0
        if "transformer" in block["name"]:
            block |= {"dropout": 0, "attention_dropout": 0, "position_dropout": 0}
    config = assemble(params, {})
    loaded = load_keras(folder / "model0.h5", config.model)
    x = np.load(folder / "inference.npz")["x"]
    bases = np.where(x.any(-1), x.argmax(-1), 4).astype(np.uint8)
    task = task_of(loaded.model, zip(bases, golden["y"], strict=True), config.loss, AugmentConfig())
    (loss := whole_loss(task)).backward()
    assert loss.item() == pytest.approx(golden["loss"].item(), rel=1e-4)
    tensors = task.model.state_dict(keep_vars=True)
    for ours, theirs in loaded.names.items():
        kind, value = (
            ("after", tensors[ours]) if "moving" in theirs else ("grad", tensors[ours].grad)
        )
        expected = from_keras_layout(theirs, torch.tensor(golden[f"{kind}/{theirs}"]))
        assert (value - expected).abs().max() <= 1e-4 * expected.abs().max() + 2e-6


def test_shifts_fill_with_n_and_n_has_no_complement():
    bases = torch.tensor([[0, 1, 4, 3]], dtype=torch.uint8)
    assert [shifted(bases, by).tolist() for by in (1, -2, 9)] == [
        [[4, 0, 1, 4]],
        [[4, 3, 4, 4]],
        [[4, 4, 4, 4]],
    ]
    assert reverse_complement(bases).tolist() == [[0, 4, 2, 3]]


def test_augmentation_is_the_plain_loss_of_the_other_strand_shifted():
    model, records = build(from_baskerville(MODEL)), learnable_records(3)
    task = task_of(model, records, TrackLossConfig(), AugmentConfig(rc=True, shift=1), (1, 0, 2))
    model.trunk.eval()  # so that there is no dropout
    seen = set()
    for step in range(30):
        task.before_step(step)
        flip, shift = task.state_dict()["flip"], task.state_dict()["shift"]
        turned = [(3 - x[::-1], y[::-1, [1, 0, 2]].copy()) if flip else (x, y) for x, y in records]
        moved = [(np.pad(x, 1, constant_values=4)[1 - shift :][:64], y) for x, y in turned]
        plain = task_of(model, moved, TrackLossConfig(), AugmentConfig())
        model.trunk.eval()
        assert whole_loss(task).item() == pytest.approx(whole_loss(plain).item(), rel=1e-5)
        seen.add((flip, shift))
    assert len(seen) == 6
