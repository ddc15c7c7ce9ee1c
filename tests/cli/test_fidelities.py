"""Potentials for several levels of theory, and fine-tunes that freeze parts and replay old data."""

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from support import SMALL_M3GNET, TINY, cells, labelled, records, same, weights, written

import trainkeel
from trainkeel import InputError
from trainkeel.atoms import Calculator
from trainkeel.commands.describing import describe
from trainkeel.commands.deviation import write_deviation
from trainkeel.commands.ensembles import train_members
from trainkeel.commands.exporting import export
from trainkeel.registry.ensembles import members_of

MODELS = {"deeppot": TINY, "m3gnet": SMALL_M3GNET}
NAMES = {"data.keys.fidelity": "head", "data.keys.fidelity_names": ["pbe", "scan"]}


def other_theory(frames):
    """Stiffer, and with other reference energies."""
    for atoms in frames:
        results = atoms.calc.results
        results["energy"] = 1.5 * results["energy"] - 3 * len(atoms) - 2 * atoms.symbols.count("Pd")
        results["forces"] = 1.5 * results["forces"]
    return frames


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    frames = cells(30, head="pbe") + other_theory(cells(30, seed=1, head="SCAN"))
    return written(tmp_path_factory.mktemp("mixed") / "mixed.extxyz", frames)


@pytest.fixture(scope="module", params=MODELS)
def both(request, mixed, tmp_path_factory):
    out = tmp_path_factory.mktemp("both")
    return trainkeel.train(
        data=mixed, steps=300, settings=MODELS[request.param] | NAMES, out=out
    ).out


def test_two_levels_are_refused_until_they_are_named(mixed, tmp_path):
    with pytest.raises(InputError, match=r"data\.keys\.fidelity"):
        trainkeel.train(data=mixed, settings=TINY, out=tmp_path)
    with pytest.raises(InputError, match=r"'pbe', but data.keys.fidelity_names has no name"):
        trainkeel.train(data=mixed, settings=TINY | {"data.keys.fidelity": "head"}, out=tmp_path)


def test_each_level_has_its_own_offsets_and_readout(both):
    plain, stiff = cells(6, seed=5), other_theory(cells(6, seed=5))
    for name, right, wrong in (("pbe", plain, stiff), ("scan", stiff, plain)):
        scores, others = (
            trainkeel.test(both, data, settings={"data.fidelity": name}) for data in (right, wrong)
        )
        assert scores["energy_mae"] < 0.05  # and the levels are over 3 eV/atom apart
        assert scores["force_mae"] < others["force_mae"] / 1.5
    first, second = (dict(level.named_parameters()) for level in trainkeel.load(both).by_fidelity())
    differing = {name.split(".")[0] for name in first if not torch.equal(first[name], second[name])}
    assert differing in ({"readout"}, {"fitting"})


def test_a_mixed_batch_gives_what_each_level_gives_alone(both):
    frames = [
        labelled(atoms, head=head)
        for atoms, head in zip(cells(3), ("scan", "pbe", "scan"), strict=True)
    ]
    frames[1] = labelled(frames[1].repeat((1, 2, 1)))
    together = trainkeel.predict(both, frames)
    for atoms, energy, forces in zip(frames, together["energy"], together["forces"], strict=True):
        atoms.calc = Calculator(f"{both}#{atoms.info['head']}")
        assert atoms.get_potential_energy() == pytest.approx(energy, abs=1e-4)
        np.testing.assert_allclose(atoms.get_forces(), forces, atol=1e-4)


def test_no_level_is_taken_for_granted(both, tmp_path):
    with pytest.raises(InputError, match="#pbe, #scan"):
        Calculator(both)
    with pytest.raises(InputError, match=r"#pbe, #scan|cannot hold"):
        export(str(both), "deepmd", tmp_path / "a.dp")
    with pytest.raises(InputError, match="head"):
        trainkeel.predict(both, cells(1))
    with pytest.raises(InputError, match="trained only on 0, 1"):
        trainkeel.predict(both, cells(1), settings={"data.fidelity": 2})
    assert describe(both)["by_fidelity"].keys() == {"0", "1"}


@pytest.mark.parametrize("names", [["scan", "pbe"], ["hse"]])
def test_other_names_cannot_relabel_the_levels(both, mixed, names, tmp_path):
    settings = {"data.keys.fidelity_names": names}
    with pytest.raises(InputError, match=r"Keep those first, as in \[pbe,scan"):
        trainkeel.test(both, mixed, settings=settings)
    with pytest.raises(InputError, match=r"Keep those first, as in \[pbe,scan"):
        trainkeel.train(data=mixed, init=both, settings=settings, out=tmp_path)


def test_one_level_still_knows_what_it_was_trained_on(both):
    scores = trainkeel.test(f"{both}#pbe", cells(30))
    assert scores["trained"]["frames"] > 20


def test_an_ensemble_passes_a_level_on_to_its_members(mixed, tmp_path):
    list(train_members(None, [1, 2], mixed, None, TINY | NAMES | {"train.steps": 2}, str(tmp_path)))
    assert members_of(f"{tmp_path}#scan") == [f"{tmp_path}/seed-{seed}#scan" for seed in (1, 2)]
    assert write_deviation([f"{tmp_path}#scan"], [mixed], tmp_path / "table").total() == 60


def test_a_level_knows_only_its_own_elements_and_free_atoms(tmp_path):
    def free(name, energy, level):
        atoms = labelled(Atoms(name, cell=[20, 20, 20], pbc=True), level=level)
        atoms.calc.results["energy"] = energy
        return atoms

    frames = cells(12, level=0) + other_theory(cells(12, seed=1, guests=(0,), level=1))
    frames += [free("Ni", 4.4, 0), free("Ni", 3.6, 1)]
    data, settings = written(tmp_path / "a.extxyz", frames), TINY | {"data.keys.fidelity": "level"}
    for steps in (3, 6):  # the second resumes
        run = trainkeel.train(data=data, steps=steps, settings=settings, out=tmp_path / "run").out
    assert trainkeel.predict(run, frames[-2:])["energy"] == pytest.approx([4.4, 3.6])
    with pytest.raises(InputError, match="holds Pd"):
        trainkeel.predict(run, cells(1, level=1))


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    old = written(folder / "old.extxyz", cells(60))
    return trainkeel.train(data=old, steps=400, settings=SMALL_M3GNET, out=folder / "run").out, old


def fine_tune(start, out, frames=None, steps=150, **settings):
    data = written(
        out.with_suffix(".extxyz"),
        frames or cells(30, seed=1, guest="Au", guests=(6, 7, 8), size=4.0),
    )
    settings = {key.replace("_", ".", 2): value for key, value in settings.items()}
    return trainkeel.train(
        data=data, init=start[0], steps=steps, lr=3e-3, settings=settings, out=out
    )


@pytest.mark.parametrize("is_labelled", [True, False])
def test_replay_keeps_what_a_fine_tune_would_forget(start, is_labelled, tmp_path):
    model, old = start
    bare = [Atoms(a.symbols, a.positions, cell=a.cell, pbc=True) for a in ase.io.read(old, ":")]
    files = [old if is_labelled else written(tmp_path / "bare.extxyz", bare)]
    kept = fine_tune(start, tmp_path / "kept", data_replay_files=files)
    lost = fine_tune(start, tmp_path / "lost", data_replay_files=files, data_replay_share=0)
    before, with_replay, without = (
        trainkeel.test(m, old)["force_mae"] for m in (model, kept.out, lost.out)
    )
    assert with_replay < 1.2 * before < without / 2
    if is_labelled:
        assert lost.metrics["old_force_mae"] == pytest.approx(without, rel=1e-3)
    page = (lost.out / "report.html").read_text()
    assert "Gained and forgotten" in page
    assert "<td>Old</td>" in page


def test_a_replay_resumes_exactly_without_its_files(start, tmp_path):
    old = written(
        tmp_path / "old.extxyz",
        [Atoms(a.symbols, a.positions, cell=a.cell, pbc=True) for a in cells(20, seed=7)],
    )
    settings = {"data_replay_files": [old], "schedule_name": "constant"}
    settings |= {"schedule": {"warmup_steps": 2}}
    fine_tune(start, tmp_path / "a", steps=12, **settings)
    fine_tune(start, tmp_path / "b", steps=5, **settings)
    (tmp_path / "old.extxyz").unlink()
    fine_tune(start, tmp_path / "b", steps=12, **settings)
    assert same(weights(tmp_path / "a"), weights(tmp_path / "b"))


def test_new_labels_on_another_baseline_need_a_fidelity_of_their_own(start, tmp_path):
    model, old = start
    frames = other_theory(cells(30, seed=1))
    with pytest.raises(InputError, match=r"data.fidelity=1"):
        fine_tune(start, tmp_path / "a", frames, data_replay_files=[old])
    outcome = fine_tune(start, tmp_path / "b", frames, data_replay_files=[old], data_fidelity=1)
    assert outcome.metrics["energy_mae"] < 0.02
    assert records(outcome.out, "valid")[0]["old_energy_mae"] == pytest.approx(
        trainkeel.test(model, old)["energy_mae"], rel=1e-3
    )
    assert trainkeel.test(f"{outcome.out}#0", old)["energy_mae"] < 0.01

    without_replay = fine_tune(start, tmp_path / "c", frames, steps=5, data_fidelity=1)
    with pytest.raises(InputError, match="no trained fidelity '0'"):
        trainkeel.load(f"{without_replay.out}#0")


def test_old_frames_keep_their_baseline(start, tmp_path):
    model, old = start
    frames, settings = other_theory(cells(30, seed=1)), {"data_replay_files": [old]}
    with pytest.raises(InputError, match=r"data.fidelity=1"):
        fine_tune(start, tmp_path / "a", frames, data_replay_share=0, **settings)
    run = fine_tune(start, tmp_path / "b", frames, 1, check_allow=["replay-baseline"], **settings)
    assert torch.equal(trainkeel.load(run.out).offsets, trainkeel.load(model).offsets)


def test_new_frames_are_not_held_against_labels_that_the_model_gave_itself(start, tmp_path):
    settings = {"data_replay_files": [start[1]], "data_replay_relabel": True}
    run = fine_tune(start, tmp_path / "a", steps=1, **settings).out
    assert "Fitted far worse" not in (run / "report.html").read_text()


def test_structures_that_were_computed_again_are_replayed_at_their_own_level(start, tmp_path):
    model, old = start
    frames = other_theory(ase.io.read(old, ":"))
    run = fine_tune(start, tmp_path / "a", frames, 40, data_replay_files=[old], data_fidelity=1).out
    before, after = (trainkeel.test(m, old)["force_mae"] for m in (model, f"{run}#0"))
    assert after < 1.5 * before


def test_old_labels_of_another_method_are_refused_or_replaced(start, tmp_path):
    files = [written(tmp_path / "other.extxyz", other_theory(cells(30, seed=4)))]
    with pytest.raises(InputError, match=r"data.replay.relabel=true"):
        fine_tune(start, tmp_path / "a", data_replay_files=files)
    outcome = fine_tune(
        start, tmp_path / "b", steps=2, data_replay_files=files, data_replay_relabel=True
    )
    assert records(outcome.out, "valid")[0]["old_energy_mae"] < 1e-5


@pytest.mark.parametrize(("model", "part"), [("deeppot", "embedding"), ("m3gnet", "blocks.0")])
def test_frozen_parts_stay_as_they_are(model, part, tmp_path):
    data = written(tmp_path / "a.extxyz", cells(12))
    first = trainkeel.train(data=data, steps=5, settings=MODELS[model], out=tmp_path / "a").out
    second = trainkeel.train(
        data=data, steps=5, init=first, settings={"train.freeze": part}, out=tmp_path / "b"
    ).out
    before, after = weights(first, "best"), weights(second)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    trainable = dict(trainkeel.load(first).named_parameters())
    assert changed & trainable.keys() == {name for name in trainable if part not in name}
    with pytest.raises(InputError, match=r"no part of the model. Its parts include"):
        trainkeel.train(
            data=data, init=first, settings={"train.freeze": "embeding"}, out=tmp_path / "c"
        )
