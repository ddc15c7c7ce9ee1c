"""`trainkeel dp`, under the real DP-GEN and by hand."""

import json
import shlex
import sys
import time
import zipfile
from pathlib import Path

import guests
import numpy as np
import pytest
import torch
from support import cli, records, sorted_cells, write_system

import trainkeel
from trainkeel.base.shield import shielded
from trainkeel.commands.dp.freezing import compress, freeze
from trainkeel.families.deepmd.package import imported

TYPES = ["Ni", "Pd", "Au"]  # DP-GEN lists an element before any data has it
SE_A = {"type": "se_a", "rcut": 4.0, "rcut_smth": 1.0, "neuron": [4, 8], "sel": [24, 24, 4]}


def training_input(descriptor):
    return {
        "model": {"type_map": TYPES, "descriptor": descriptor, "fitting_net": {"neuron": [8, 8]}},
        "learning_rate": {"start_lr": 0.01, "stop_lr": 0.001, "decay_steps": 10},
        "loss": {"start_pref_e": 0.02, "start_pref_f": 1000},
        "training": {"numb_steps": 160, "disp_freq": 20},
    }


def their_forces(path, atoms):
    with shielded():
        model = imported("deepmd.infer").DeepPot(str(path))
        types = [model.get_type_map().index(symbol) for symbol in atoms.symbols]
        return model.eval(atoms.positions[None], atoms.cell.array[None], types)[1][0]


def test_dpgen_trains_two_iterations_the_second_from_the_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))  # where its dispatcher keeps records
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: sleep(min(seconds, 0.5)))  # it polls slowly
    from dpgen.generator import run as dpgen
    from dpgen.remote.decide_machine import convert_mdata

    write_system(tmp_path / "init/a", sorted_cells(12, 0), TYPES)
    parameters = {
        "type_map": TYPES,
        "init_data_prefix": str(tmp_path / "init"),
        "init_data_sys": ["a"],
        "sys_configs": [[]],
        "numb_models": 2,
        "train_backend": "pytorch",
        "dp_compress": True,
        "default_training_param": training_input(SE_A),
        "model_devi_jobs": [{}, {}],
        "fp_task_min": 1,
        "training_reuse_iter": 1,
        "training_reuse_old_ratio": 0.5,
        "training_reuse_numb_steps": 20,
    }
    stage = {
        "command": f"{shlex.quote(sys.executable)} -m trainkeel dp",
        "machine": {
            "batch_type": "Shell",
            "context_type": "LocalContext",
            "local_root": "./",
            "remote_root": str(tmp_path / "remote"),
        },
        "resources": {"number_node": 1, "cpu_per_node": 1, "gpu_per_node": 0, "group_size": 1},
    }
    machine = convert_mdata({"api_version": "1.0", "train": stage}, ["train"])
    for iteration in range(2):
        for step in (dpgen.make_train, dpgen.run_train, dpgen.post_train):
            step(iteration, parameters, machine)
        write_system(tmp_path / f"iter.{iteration:06d}/02.fp/data.000", sorted_cells(8, 1), TYPES)

    first, second = (tmp_path / f"iter.00000{k}/00.train" for k in range(2))
    curves = [np.genfromtxt(folder / "000/lcurve.out", names=True) for folder in (first, second)]
    assert [curve["step"][-1] for curve in curves] == [160, 20]
    tuned, start, other = (
        torch.nn.utils.parameters_to_vector(trainkeel.load(folder / "model.ckpt.pt").parameters())
        for folder in (second / "000", first / "000", first / "001")
    )
    assert (tuned - start).norm() < (tuned - other).norm() / 3  # DP-GEN draws the seeds
    with zipfile.ZipFile(second / "graph.001.pth") as archive:
        assert any(b"tabulate_fusion_se_a" in archive.read(n) for n in archive.namelist())
    atoms = sorted_cells(1, 2)[0]
    ours = trainkeel.predict(second / "000/model.ckpt.pt", [atoms])["forces"][0]
    np.testing.assert_allclose(
        their_forces(second / "000/frozen_model.pth", atoms), ours, atol=1e-6
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder in which `dp train` and `dp freeze` have run on a hosted model."""
    folder = tmp_path_factory.mktemp("dp")
    document = training_input(guests.DESCRIPTORS["dpa1"])
    for k in range(2):
        write_system(folder / f"data.rest.old/{k}", sorted_cells(5, k), TYPES)
    document["training"]["training_data"] = {"systems": "data.rest.old", "batch_size": 1}
    (folder / "input.json").write_text(json.dumps(document))
    dp(folder, "--pt train input.json --skip-neighbor-stat")
    dp(folder, "--pt freeze")
    return folder


def dp(folder, line):
    done = cli("dp", *line.split(), cwd=folder)
    assert done.returncode == 0, done.stderr
    return done


def test_a_restart_goes_on_with_a_fine_tune(trained, tmp_path):
    document = json.loads((trained / "input.json").read_text())
    document["training"]["training_data"]["systems"] = str(trained / "data.rest.old")
    for steps, flag in (
        (5, f"--init-frz-model {trained}/frozen_model.pth"),
        (9, "--restart model.ckpt"),
    ):
        document["training"]["numb_steps"] = steps
        (tmp_path / "input.json").write_text(json.dumps(document))
        said = dp(tmp_path, f"--pt train input.json {flag}").stderr
    assert "Resuming after step 5" in said
    assert records(tmp_path / "trainkeel-run")[-1]["step"] == 9
    with shielded():  # as dpgen2 does
        imported("deepmd.pt.entrypoints.main").freeze(
            str(tmp_path / "model.ckpt.pt"), str(tmp_path / "a.pth")
        )
    assert Path(tmp_path, "a.pth").exists()


@pytest.mark.parametrize("real_error", [False, True])
def test_model_devi_writes_the_table_that_the_package_does(trained, real_error, monkeypatch):
    monkeypatch.chdir(trained)
    other = trainkeel.train("input.json", steps=3, seed=5, out="other").out
    dp(trained, f"freeze -c {other} -o other.pth")
    dp(
        trained,
        "model-devi -m frozen_model.pth other.pth -s data.rest.old -o ours"
        + " --real_error" * real_error,
    )
    Path("theirs").unlink(missing_ok=True)
    with shielded():
        make = imported("deepmd.infer.model_devi").make_model_devi
        make(
            models=["frozen_model.pth", "other.pth"],
            system="data.rest.old",
            output="theirs",
            frequency=1,
            real_error=real_error,
        )
    ours, theirs = (by_system(Path(name)) for name in ("ours", "theirs"))
    assert ours.keys() == theirs.keys() == {"data.rest.old/0", "data.rest.old/1"}
    compared = [0, 4, 5, 6, 7] if real_error else slice(None)  # the data has no virials
    for name, rows in ours.items():
        np.testing.assert_allclose(
            np.array(rows)[:, compared], np.array(theirs[name])[:, compared], rtol=1e-5
        )


def by_system(path):
    tables = {}
    for line in path.read_text().splitlines():
        if line.startswith("# data.rest.old"):
            rows = tables[line.split()[1]] = []
        elif not line.startswith("#"):
            rows.append(list(map(float, line.split())))
    return tables


def test_dp_test_prints_the_errors_of_its_detail_files(trained):
    printed = dp(trained, "--pt test -m frozen_model.pth -s data.rest.old -d details").stdout
    labels, predicted = np.hsplit(np.loadtxt(trained / "details.f.out"), 2)
    scores = dict(line.split()[:2] for line in printed.splitlines())
    assert float(scores["force_mae"]) == pytest.approx(np.abs(labels - predicted).mean(), rel=1e-4)
    virials, stresses = (np.loadtxt(trained / f"details.{kind}.out")[:, 9:] for kind in "vs")
    assert (virials / stresses < -50).all()  # minus the volume


def test_a_compressed_model_is_read_as_the_one_that_it_was_made_from(trained, tmp_path):
    document = json.loads((trained / "input.json").read_text())
    document["model"]["descriptor"]["attn_layer"] = 0
    run = trainkeel.train(
        document, data=trained / "data.rest.old", steps=2, out=tmp_path / "run"
    ).out
    frozen = freeze(str(run), str(tmp_path / "frozen"), None)
    compressed = compress(str(frozen), str(tmp_path / "compressed"), 0.01, 5, -1)
    first, second = (trainkeel.predict(m, sorted_cells(1, 1))["forces"] for m in (run, compressed))
    np.testing.assert_allclose(first, second, atol=1e-10)
