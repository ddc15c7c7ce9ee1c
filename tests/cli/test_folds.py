"""Cross-validation, and the mean and the spread of several models."""

import csv
import json
from collections import defaultdict
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from support import TINY, cells, flags, same, weights, written

import trainkeel

SMALL = {"model.blocks": 1, "model.cutoff": 3.0, "train.steps": 4, "log.tensorboard": False}


def rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    frames = cells(30, guests=range(1, 7))
    for i, atoms in enumerate(frames):
        atoms.calc = None
        atoms.info = {"id": f"s{i}", "gap": 0.1 * i, "bulk": 100.0 - i, "fold": "mine"}
    return written(tmp_path_factory.mktemp("table") / "table.extxyz", frames)


@pytest.fixture(scope="module")
def two_models(table, tmp_path_factory):
    """Their targets are the same, in another order."""
    folder = tmp_path_factory.mktemp("models")
    return [
        trainkeel.train(data=table, target=names, seed=n, settings=SMALL, out=folder / str(n)).out
        for n, names in enumerate([["gap", "bulk"], ["bulk", "gap"]])
    ]


def test_each_sample_is_predicted_by_the_model_that_never_saw_it(run, table):
    train = ["train", "--data", table, "--target", "gap", *flags(SMALL), "--folds", 3]
    assert run(*train, "--out", "cv", "--max-time", "0.001s")[0] == 75
    assert [path.name for path in Path("cv").iterdir()] == ["fold-0"]
    status, said, _ = run(*train, "--out", "cv")
    assert (status, "out-of-fold.csv" in said) == (0, True)

    found = rows("cv/out-of-fold.csv")
    assert [(row["id"], row["input_fold"]) for row in found] == [
        (f"s{i}", "mine") for i in range(30)
    ]
    errors = defaultdict(list)
    for fold in range(3):
        own = trainkeel.predict(f"cv/fold-{fold}", table)["prediction"]
        split = json.loads(Path(f"cv/fold-{fold}/split-used.json").read_text())
        for i, row in enumerate(found):
            assert (row["fold"] == str(fold)) == (row["id"] in split["test"])
            if row["fold"] == str(fold):
                assert float(row["predicted_gap"]) == pytest.approx(own[i], abs=1e-5)
                errors[fold].append(abs(own[i] - 0.1 * i))
    scores, each = json.loads(Path("cv/folds.json").read_text()), [*map(np.mean, errors.values())]
    assert scores["mean"]["mae"] == pytest.approx(np.mean(each), rel=1e-4)
    assert scores["std"]["mae"] == pytest.approx(np.std(each, ddof=1), rel=1e-3)

    assert run(*train, "--out", "unbroken")[0] == run(*train, "--out", "cv")[0] == 0
    assert all(
        same(weights(Path("cv", f.name)), weights(f)) for f in Path().glob("unbroken/fold-*")
    )
    assert "prediction_std" in trainkeel.predict("cv", table)


def test_folds_by_composition_share_no_reduced_formula(run):
    frames = cells(24, guests=range(1, 7))
    frames += [atoms.repeat((1, 2, 1)) for atoms in cells(6, seed=1, guests=range(1, 7))]
    for i, atoms in enumerate(frames):
        atoms.calc, atoms.info = None, {"gap": 0.1 * i}
    train = ["train", "--data", written("t.extxyz", frames), "--target", "gap", *flags(SMALL)]

    def folds_of_each_composition(*options):
        assert run(*train, "--folds", 3, *options)[0] == 0
        folds = defaultdict(set)
        for row in rows(f"{options[-1]}/out-of-fold.csv"):
            atoms = frames[int(row["index"])]
            folds[atoms.symbols.count("Pd") / len(atoms)].add(row["fold"])
        return [len(own) for own in folds.values()]

    assert (
        folds_of_each_composition("--set", "data.split.by_composition=true", "--out", "a")
        == [1] * 6
    )
    assert max(folds_of_each_composition("--out", "b")) > 1


def test_a_potential_is_cross_validated_with_an_element_that_one_fold_alone_has(run):
    data = written("d.extxyz", [*cells(11), *cells(1, guest="Cu")])
    assert run("train", "--data", data, *flags(TINY), "--steps", 3, "--folds", 2)[0] == 0
    assert [int(row["index"]) for row in rows("runs/deeppot/out-of-fold.csv")] == list(range(12))
    assert json.loads(Path("runs/deeppot/folds.json").read_text())["mean"]["force_mae"] > 0


def test_properties_are_averaged_by_name(run, table, two_models):
    first, second = (trainkeel.predict(model, table)["prediction"] for model in two_models)
    both = np.array([first, second[:, ::-1]])
    together = trainkeel.predict(two_models, table)
    assert together["prediction"] == pytest.approx(both.mean(axis=0))
    assert together["prediction_std"] == pytest.approx(both.std(axis=0))

    names = ",".join(map(str, two_models))
    assert run("predict", names, table, "--out", "p.csv")[0] == 0
    spread = [float(row["prediction_bulk_std"]) for row in rows("p.csv")]
    assert spread == pytest.approx(both.std(axis=0)[:, 1])
    assert run("predict", names, table, "--out", "p.extxyz")[0] == 0
    assert ase.io.read("p.extxyz", 3).info["prediction_std"] == pytest.approx(both.std(axis=0)[3])
    assert run("predict", two_models[0], "p.extxyz", "--out", "again.extxyz")[0] == 0
    assert "prediction_std" not in ase.io.read("again.extxyz").info


def test_potentials_give_what_the_calculators_committee_does(run, alloy_run, alloy_file):
    other = trainkeel.train(data=alloy_file, steps=3, settings=TINY, out="a,b").out
    assert run("predict", "a,b", alloy_file, "--out", "one.csv")[0] == 0
    other = other.rename("other")
    assert run("predict", f"{alloy_run},{other}", alloy_file, "--out", "p.extxyz")[0] == 0
    assert run("predict", f"{alloy_run},{other}", alloy_file, "--out", "p.csv")[0] == 0
    found, atoms = ase.io.read("p.extxyz", 2), ase.io.read(alloy_file, 2)
    atoms.calc = trainkeel.atoms.Calculator([alloy_run, other], exact=True)
    assert found.get_forces() == pytest.approx(atoms.get_forces(), abs=1e-4)
    expected = atoms.calc.results
    assert found.arrays["forces_std"] == pytest.approx(expected["forces_std"], abs=1e-4)
    assert found.info["energy_std"] == pytest.approx(expected["energy_std"], abs=1e-4)
    assert found.info["stress_std"] == pytest.approx(expected["stress_std"], abs=1e-5)
    largest = np.linalg.norm(expected["forces_std"], axis=1).max()
    assert float(rows("p.csv")[2]["max_force_std"]) == pytest.approx(largest, abs=1e-4)

    assert run("predict", other, "p.extxyz", "--out", "again.extxyz")[0] == 0
    again = ase.io.read("again.extxyz")
    assert not [key for key in [*again.info, *again.arrays] if key.endswith("_std")]


def test_a_member_that_lacks_an_element_refuses_for_all(alloy_run, tmp_path):
    nickel = trainkeel.train(data=cells(6, guest="Cu"), steps=1, settings=TINY, out=tmp_path).out
    with pytest.raises(trainkeel.InputError, match="holds the element Au"):
        trainkeel.predict([alloy_run, nickel], [bulk("Au")])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict {0},{potential} {table} --out p.csv", "model 2 has energy and forces"),
        ("predict {0},{0} {table} --out p.csv", "named twice"),
        ("predict {0}, {table} --out p.csv", "commas and no spaces"),
        ("train --data {table} --target gap --folds 2 --seeds 1,2", "Keep one"),
        ("train --data {table} --target gap --folds 2 --set data.split.folds=3", "Keep one"),
        ("train --data {table} --target gap --folds 2 --out {0}", "holds a single run"),
        ("train --data {table} --target gap --folds 31", "distinct samples number 30"),
        (
            "train --init {0} --data {table} --folds 2 --set data.valid_fraction=0 --out f",
            "nothing to test",
        ),
        ("info {0}/..", "Give one of its runs"),
    ],
)
def test_refusals(run, table, two_models, alloy_run, command, message):
    status, _, error = run(*command.format(*two_models, table=table, potential=alloy_run).split())
    assert (status, message in error) == (2, True), error
