"""The judgement of labels, with EMT and a little noise standing in for a trained model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ase.build import bulk, fcc111
from ase.units import Bohr, Hartree
from scipy.spatial.transform import Rotation
from support import labelled

from trainkeel.atoms.audit import causes
from trainkeel.atoms.audit.examiner import Observed
from trainkeel.atoms.audit.potentials import PotentialExaminer
from trainkeel.atoms.audit.properties import PropertyExaminer
from trainkeel.atoms.config import LossConfig
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.readers import as_table, read
from trainkeel.atoms.structures import Structures
from trainkeel.families.megnet.config import MEGNetConfig

LOSS = LossConfig(energy=1, forces=1)
COLD, HOT, SLAB = range(40), range(40, 56), 56


@pytest.fixture(scope="module")
def truth():
    images = []
    for i in range(SLAB):
        images.append(bulk("Cu", cubic=True).repeat(2))
        images[-1].rattle(0.2 if i in HOT else 0.05, seed=i)
    images.append(fcc111("Cu", (2, 2, 4), vacuum=8, periodic=True))
    return list(read([as_table([*map(labelled, images)], "data")]).structures)


def predictions(truth, seed=0):
    """The hot frames have twenty times the error of the cold, and the slab is far off."""
    random, outputs = np.random.default_rng(seed), []
    for i, frame in enumerate(truth):
        size = 1 if i in COLD else 20
        forces = frame.forces + random.normal(0, 0.02 * size, frame.forces.shape)
        error = -0.12 if i == SLAB else random.normal(0, 0.001 * size)
        outputs.append({"energy": np.array(frame.energy + error * len(frame)), "forces": forces})
    return outputs


def examine(frames, outputs, loss=LOSS):
    """The reasons for each suspect, by its index."""
    examiner = PotentialExaminer(Structures(frames), NeighbourCache(4.0), loss)
    energy = torch.tensor(np.array([own["energy"] for own in outputs]))
    forces = torch.tensor(np.concatenate([own["forces"] for own in outputs]))
    marks = examiner.marks(frames, {"energy": energy, "forces": forces}).numpy()
    observed = Observed(marks, marks * np.nan, np.ones(len(frames), dtype=bool))
    scores = examiner.scores(observed)
    suspects = {i: outputs[i] for i in np.flatnonzero(scores.max(axis=1) >= 1).tolist()}
    return {i: "; ".join(r) for i, r in examiner.explain(observed, scores, suspects)[0].items()}


def with_forces(change):
    return lambda frame, random: replace(frame, forces=change(frame.forces, random))


FAULTS = {
    "as a flipped sign would": with_forces(lambda f, _: -f),
    "as Bohr against Å would": with_forces(lambda f, _: f * Bohr),
    "as Å against Bohr would": with_forces(lambda f, _: f / Bohr),
    "as hartree against eV would": with_forces(lambda f, _: f / Hartree),
    "as hartree/Bohr against eV/Å would": with_forces(lambda f, _: f * Bohr / Hartree),
    "as kcal/mol against eV would": with_forces(lambda f, _: f * 23.06),
    "as nm against Å would": with_forces(lambda f, _: f * 10),
    "atoms in another order": with_forces(lambda f, random: random.permutation(f)),
    "in other axes": with_forces(lambda f, _: Rotation.from_euler("z", 70, True).apply(f)),
    "an unconverged": with_forces(lambda f, r: f + r.normal(0, 0.7 * f.std(), f.shape)),
    "unrelated": with_forces(lambda f, random: random.normal(0, f.std(), f.shape)),
    "on atom 3": with_forces(lambda f, _: f + 2 * (np.arange(len(f)) == 3)[:, None]),
    "on another baseline": lambda frame, _: replace(frame, energy=frame.energy + 0.05 * len(frame)),
}


@pytest.mark.parametrize("seed", range(5))
def test_a_hard_kind_of_frame_is_no_suspect(truth, seed):
    assert examine(truth, predictions(truth, seed)) == {}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("cause", FAULTS)
def test_a_wrong_label_is_named_with_its_cause(truth, cause, seed):
    random, frames = np.random.default_rng(seed), list(truth)
    spoilt = random.choice(COLD, 3, replace=False).tolist()
    for i in spoilt:
        frames[i] = FAULTS[cause](frames[i], random)
    found = examine(frames, predictions(truth, seed))
    assert {i: cause in reason for i, reason in found.items()} == dict.fromkeys(spoilt, True), found


def test_a_whole_kind_in_another_unit_is_named_though_its_peers_agree(truth):
    frames = [replace(f, forces=f.forces / Hartree) if i in HOT else f for i, f in enumerate(truth)]
    found = set(examine(frames, predictions(truth)))
    # In a frame whose forces are those of one collision, the pattern proves nothing.
    assert (found <= set(HOT), len(found) >= len(HOT) - 2) == (True, True)


@pytest.mark.parametrize("seed", range(3))
def test_a_fifth_of_the_energies_on_another_baseline_is_named_whole(truth, seed):
    """The model has followed them a fifth of the way, so every energy is off."""
    spoilt = set(np.random.default_rng(seed).choice(COLD, 9, replace=False).tolist())
    frames = [
        replace(f, energy=f.energy + len(f) * (0.06 - 0.3 * (i in spoilt)))
        for i, f in enumerate(truth)
    ]
    assert set(examine(frames, predictions(truth, seed))) == spoilt


def test_a_model_that_has_every_force_too_small_blames_no_label(truth):
    outputs = [own | {"forces": own["forces"] / 3} for own in predictions(truth)]
    assert examine(truth, outputs) == {}


def test_only_the_labels_that_count_are_judged(truth):
    frames, mask = list(truth), np.arange(32)[:, None].repeat(3, axis=1) < 16
    frames[1] = replace(frames[1], forces=frames[1].forces * ~mask, masked_forces=mask)
    frames[2] = replace(frames[2], energy=None)
    frames[3] = replace(frames[3], forces=None)
    frames[4] = replace(frames[4], energy=frames[4].energy + 9)
    assert set(examine(frames, predictions(truth))) == {4}
    assert examine(frames, predictions(truth), LossConfig(energy=0, forces=1)) == {}


def property_scores(frames, labels, predicted, mean=None, is_trained=None, **keys):
    data = Structures(replace(frames[i % 40], targets=y[None]) for i, y in enumerate(labels))
    examiner = PropertyExaminer(data, NeighbourCache(3.0), MEGNetConfig(targets=["y"], **keys))
    marks, means = ((labels - p)[:, None] for p in (predicted, np.nan if mean is None else mean))
    trained = np.ones(len(labels), dtype=bool) if is_trained is None else is_trained
    return examiner.scores(Observed(marks, means, trained))[:, 0]


def test_a_label_that_was_learnt_by_heart_shows_in_the_mean_through_training(truth):
    random = np.random.default_rng(0)
    true = random.normal(3, 1, 200)
    labels = np.where(np.arange(200) == 17, true + 2, true)
    final, mean = labels + random.normal(0, 0.01, 200), true + random.normal(0, 0.1, 200)
    assert property_scores(truth, labels, final).max() < 1
    assert np.flatnonzero(property_scores(truth, labels, final, mean) >= 1).tolist() == [17]


def test_a_heavy_tail_and_held_out_samples_are_no_suspects(truth):
    random, is_trained = np.random.default_rng(0), np.arange(400) % 10 > 0
    labels = random.lognormal(0, 1.5, 400)
    predicted = labels * random.lognormal(0, np.where(is_trained, 0.03, 0.3))
    assert property_scores(truth, labels, predicted, is_trained=is_trained).max() < 1


def test_a_class_is_suspect_if_the_model_is_sure_of_the_other(truth):
    labels = np.arange(100.0) % 2
    predicted = np.abs(labels - np.random.default_rng(0).uniform(0, 0.1, 100))
    predicted[[4, 6]] = 0.93, 0.7
    scores = property_scores(truth, labels, predicted, predicted, classify=True)
    assert np.flatnonzero(scores >= 1).tolist() == [4]


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        (2100, "meV against eV"),
        (2.1 / Hartree, "hartree against eV"),
        (-2.1, "sign"),
        (5, "± 0.05"),
    ],
)
def test_the_cause_of_a_wrong_value(label, cause):
    assert cause in causes.of_target("gap", label, 2.05, 0.05, classify=False)[-45:]


def test_a_rough_prediction_blames_no_unit():
    assert "against" not in causes.of_target("permittivity", 140, 14, 4, classify=False)
