import json

import ase.io
import numpy as np
import pytest
from ase.constraints import FixAtoms
from support import TINY, flags, write_alloys

from trainkeel.atoms import Calculator


def test_help_shows_the_options(run):
    assert "--max-time" in run("train", "--help")[1]


DEEPMD = {
    "model": {"descriptor": {"type": "se_e2_a"}, "fitting_net": {"type": "dipole"}},
    "training": {"numb_steps": 1},
}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train missing.json", "missing.json cannot be read"),
        ("train --data missing.xyz", "missing.xyz"),
        ("train typo.yaml", "unknown key 'train.stepz'. Did you mean 'steps'?"),
        ("train tensor.json", "dipole"),
        ("train", "no training data"),
        ("train --model depot --data DATA", "Did you mean 'deeppot'?"),
        ("train --data DATA --steps 5 --epochs 2", "both set"),
        ("train --data DATA --lr -1", "optimizer.lr is -1"),
        ("train --data DATA --batch-size many", "'many' is not a batch size"),
        ("train --data DATA --max-time soon", "'soon' is not a time"),
        ("train --data DATA --set steps", "Write KEY=VALUE"),
        ("train --data DATA --set train.steps=true", "not a switch"),
        ("train --data DATA --set model.elements=[Cu]", "Au"),
        ("train --data DATA --set train.device=cuda:99", "cuda:99"),
        ("train --data DATA --out typo.yaml", "is a file"),
        ("test missing DATA", "missing does not exist"),
        ("test typo.yaml DATA", "typo.yaml is not a model"),
        ("test . DATA", "has no best.safetensors"),
        ("test RUN DATA --set train.steps=3", "no effect"),
        ("predict RUN DATA --out out.cif", "ends in .extxyz"),
        ("predict RUN DATA --out DATA", "would be lost"),
        ("train --data DATA --out " + "x" * 300, "name too long"),
        ("explain missing", "missing does not exist"),
    ],
)
def test_a_refusal_is_one_short_message(run, tmp_path, alloy_file, alloy_run, arguments, message):
    (tmp_path / "typo.yaml").write_text("train:\n  stepz: 3\n")
    (tmp_path / "tensor.json").write_text(json.dumps(DEEPMD))
    words = [{"DATA": alloy_file, "RUN": alloy_run}.get(word, word) for word in arguments.split()]
    status, out, err = run(*words)
    assert (status, out) == (2, "")
    assert message in err
    assert len(err.splitlines()) <= 8
    assert not (tmp_path / "runs").exists()


def test_test_and_predict_agree_with_the_calculator(run, alloy_run):
    labelled = ase.io.read(unseen := write_alloys("unseen.extxyz", seed=1), ":")
    labelled[0].set_constraint(FixAtoms([0, 1]))
    labelled[0].info["name"] = "first"
    ase.io.write("in.traj", labelled)
    assert run("predict", alloy_run, "in.traj", "--out", "out.extxyz")[0] == 0
    predicted = ase.io.read("out.extxyz", ":")
    assert predicted[0].info["name"] == "first"
    direct = Calculator(alloy_run).get_forces(labelled[0])
    np.testing.assert_allclose(predicted[0].calc.results["forces"], direct, atol=1e-7)

    def errors(label):
        pairs = zip(predicted, labelled, strict=True)
        return np.array([a.calc.results[label] - b.calc.results[label] for a, b in pairs])

    status, out, _ = run("test", alloy_run, unseen, "--json")
    found = json.loads(out)
    assert (status, found["frames"]) == (0, 24)
    assert found["energy_mae"] == pytest.approx(np.abs(errors("energy")).mean() / 32)
    assert found["force_rmse"] == pytest.approx(np.sqrt((errors("forces") ** 2).mean()))
    assert found["stress_mae"] == pytest.approx(
        (np.abs(errors("stress")) @ [1, 1, 1, 2, 2, 2]).mean() / 9
    )


def test_an_unknown_element_is_named_with_its_frame(run, alloy_run, tmp_path):
    def spoil(frames):
        frames[4].symbols[0] = "Fe"

    write_alloys("iron.extxyz", spoil=spoil)
    for arguments in (["test"], ["predict", "--out", "out.extxyz"]):
        status, _, err = run(*arguments, alloy_run, "iron.extxyz")
        assert status == 2
        assert "iron.extxyz[4]" in err
        assert "Fe" in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["iron.extxyz", "out.extxyz"]


def test_deepmd_kits_checkpoint_gives_its_baseline(run, shared):
    model, data = shared / "reference/deeppot/model.ckpt.pt", shared / "data/water/data/data_3"
    found = json.loads(run("test", model, data, "--json")[1])
    assert found["force_rmse"] == pytest.approx(0.2418, abs=5e-5)
    assert found["energy_mae"] == pytest.approx(0.00307, abs=5e-6)


def test_check_takes_data_or_a_config(run, alloy_file, tmp_path):
    def spoil(frames):
        frames[4].positions[0] = frames[4].positions[1]

    assert run("check", alloy_file)[0] == 0
    write_alloys("bad.extxyz", spoil=spoil)
    (tmp_path / "config").write_text("# mine\ndata:\n  train: bad.extxyz\n")
    (tmp_path / "c.json").write_text('// mine\n{"data": {"train": "bad.extxyz"}}', "utf-16")
    for target in ("bad.extxyz", "config", "c.json"):
        status, out, _ = run("check", target, "--json")
        (finding,) = json.loads(out)["findings"]
        assert status == 2
        assert finding | {"message": ""} == {
            "code": "atoms-overlap",
            "severity": "error",
            "file": "bad.extxyz",
            "index": 4,
            "message": "",
            "cure": {},
            "allowed": False,
            "label": None,
        }


def test_giving_up_exits_with_3(run, alloy_file):
    options = ["--steps", 50, "--lr", 1e4, "--set", "guard.recoveries=0", "--out", "run"]
    status, _, err = run("train", "--data", alloy_file, *flags(TINY), *options)
    assert status == 3
    assert "Gave up" in err
    assert "Advice:" in run("explain", "run")[1]


def test_the_demo_meets_its_own_accidents(run):
    status, out, _ = run("demo", "--set", "train.steps=1200")
    assert status == 0
    *_, ours, _, _, _, _, zero, _ = out.split()
    assert float(ours) < 0.5 * float(zero)
    incidents = json.loads(run("explain", "runs/demo", "--json")[1])["incidents"]
    assert {sample["index"] for i in incidents for sample in i["samples"]} == {7, 21, 40}
    assert "rollback" in [incident["action"] for incident in incidents]
    assert all(text in out for text in ("[90]", "Bohr against Å", "[120]", "in another order"))


def test_test_reads_the_labels_that_the_run_was_trained_on(run):
    def second_method(frames):
        for atoms in frames:
            atoms.info["ccsd"] = 1000 * (atoms.get_potential_energy() + 50)
            atoms.calc.results = {"energy": 0.0, "forces": 1000 * atoms.get_forces()}

    data = write_alloys("two.extxyz", spoil=second_method)
    declared = ["--target", "ccsd", "--set", "data.units.energy=meV"]
    settings = flags(TINY | {"model.name": "deeppot"})
    run("train", "--data", data, *declared, *settings, "--steps", 5, "--out", "run")
    assert run("test", "run", data, "--json")[1] == run("test", "run", data, *declared, "--json")[1]
    assert json.loads(run("test", "run", data, "--json")[1])["force_rmse"] < 2


def test_predict_does_not_overwrite_an_input_that_a_pattern_matches(run, alloy_run, tmp_path):
    before = (tmp_path / write_alloys("p1.extxyz")).read_bytes()
    assert run("predict", alloy_run, "p*.extxyz", "--out", "p1.extxyz")[0] == 2
    assert (tmp_path / "p1.extxyz").read_bytes() == before
