import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import TINY, frames_of

import trainkeel
from trainkeel.atoms.config import LossConfig
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.training.potential_task import PotentialTask
from trainkeel.atoms.training.task import Split
from trainkeel.commands.checking import prepare
from trainkeel.engine.task_batch import TaskBatch
from trainkeel.families.deeppot import model as deeppot_model
from trainkeel.families.deeppot.fast import fitting, layout
from trainkeel.families.deeppot.fast import pairs as deeppot_pairs
from trainkeel.families.deeppot.fast.adaptive import TOLERANCE, AdaptiveSpline
from trainkeel.families.deeppot.fast.spline import Spline
from trainkeel.registry.merge import assemble


def fresh_task(path, settings):
    return prepare(assemble(None, TINY | settings | {"data.train": path})).task()


def force_error(task, indices):
    graph = task.model.graph([task.train[i] for i in indices])
    with torch.no_grad():
        plain = task.model(graph)["forces"]
        with task.model.using(task._fast_path.function):
            return float((task.model(graph)["forces"] - plain).abs().max())


def gradient(task, indices):
    task.model.zero_grad()
    TaskBatch.standalone(task, indices, 0.5).loss().value.backward()
    return [weight.grad.clone() for weight in task.model.parameters()]


def assert_paths_agree(task, indices, tolerance):
    task.before_step(0)
    assert 0 < force_error(task, indices) < TOLERANCE
    fast = gradient(task, indices)
    with TaskBatch.standalone(task, indices, 0.5).plain():
        plain = gradient(task, indices)
    for a, b in zip(fast, plain, strict=True):
        assert (a - b).norm() <= tolerance * b.norm()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model.one_side": False, "model.embedding.timestep": True, "model.protection": 0.2},
        {"model.exclude": [[0, 1]], "model.centre_inputs": False},
        {"model.exclude": [[0, 0]], "model.variant": "tensorflow"},
        {"model.sel": [4, 6]},
        {"model.embedding.precision": "float32", "model.fitting.precision": "float32"},
        {"model.embedding.precision": "float32"},
    ],
    ids=str,
)
def test_outputs_and_gradients_on_fresh_weights(alloy_file, settings, monkeypatch):
    task = fresh_task(alloy_file, settings)
    assert deeppot_pairs._LIBRARY.can_take(task.model.offsets)
    assert_paths_agree(task, [0, 5, 9], tolerance=1e-3)
    monkeypatch.setattr(deeppot_pairs._LIBRARY, "can_take", lambda _: False)  # as on a GPU
    monkeypatch.setattr(deeppot_model, "arrange", lambda *args, **_: layout.arrange(*args, True))
    assert len(task.model.graph([task.train[0], task.train[5]]).teams) == 1
    assert_paths_agree(task, [0, 5, 9], tolerance=1e-3)


def test_a_rare_element_is_not_padded_to_the_size_of_a_common_one():
    assert layout._teams([5, 0, 2000, 1800, 9], together=True) == [([2, 3], 2000), ([4, 0], 9)]


@pytest.fixture
def folds(monkeypatch):
    """The fitting nets that have had an embedding folded into them."""
    made, real = [], fitting.Folded
    monkeypatch.setattr(fitting, "Folded", lambda *args: made.append(real(*args)) or made[-1])
    return made


WIDE = {"model.embedding.layers": [25, 50, 100], "model.fitting.precision": "float64"}


@pytest.mark.parametrize(
    "settings", [{}, {"model.one_side": False}, {"model.fitting.precision": "float32"}], ids=str
)
def test_folding_keeps_outputs_and_gradients(alloy_file, settings, folds):
    assert_paths_agree(fresh_task(alloy_file, WIDE | settings), list(range(12)), tolerance=1e-3)
    assert folds
    assert all(len(each.directions.T) < len(each.directions) for each in folds)


def test_folding_lets_an_embedding_of_zeros_learn(alloy_file, folds):
    task = fresh_task(alloy_file, WIDE)
    with torch.no_grad():
        for weight in task.model.embedding[1].parameters():
            weight.zero_()  # as for the new element of a fine-tune
    assert_paths_agree(task, list(range(12)), tolerance=1e-3)
    assert folds


def test_a_first_layer_with_a_skip_is_not_folded(alloy_file, folds):
    task = fresh_task(alloy_file, WIDE | {"model.axis": 1, "model.fitting.layers": [100]})
    assert_paths_agree(task, list(range(12)), tolerance=1e-3)
    assert not folds


def test_outputs_and_gradients_on_deepmd_kits_trained_weights(shared):
    model = trainkeel.load(shared / "reference/deeppot/model.ckpt.pt")
    frames, loss = frames_of(shared / "data/water/data/data_3"), LossConfig(energy=1, forces=1000)
    spline = AdaptiveSpline(model, frames, NeighbourCache(model.cutoff))
    task = PotentialTask(model, Split.of(frames), loss=loss, fast_path=spline)
    assert_paths_agree(task, [40], tolerance=1e-4)


def test_it_refines_itself_when_the_net_sharpens(alloy_file):
    task = fresh_task(alloy_file, {})
    task.before_step(0)
    coarse = task._fast_path.function.grid[1]
    with torch.no_grad():
        for net in task.model.embedding:
            net[0].weight *= 6
    task.before_step(7)
    assert force_error(task, range(20)) > TOLERANCE
    task.before_step(200)
    assert task._fast_path.function.grid[1] > coarse
    assert force_error(task, range(20)) < TOLERANCE


def test_it_steps_aside_for_relu_and_says_so(alloy_file, tmp_path, caplog):
    settings = TINY | {"model.embedding.activation": "relu"}
    with caplog.at_level(logging.INFO, "trainkeel"):
        outcome = trainkeel.train(data=alloy_file, steps=30, settings=settings, out=tmp_path)
    assert "goes on with the plain path" in caplog.text
    assert (outcome.state, outcome.incidents) == ("done", 0)


def test_a_pair_closer_than_the_spline_covers_takes_the_plain_path(alloy_run, alloy_file):
    model, frame = trainkeel.load(alloy_run), frames_of(alloy_file)[0]
    positions = frame.positions.copy()
    positions[1] = positions[0] + [0, 0, 1.2]
    close = replace(frame, positions=positions)
    plain = model.predict([close])[0]["forces"]
    with model.using(Spline(model, 2.0, 16)):
        assert np.array_equal(model.predict([close])[0]["forces"], plain)
