"""What `export` refuses, whatever the format."""

import pytest
from support import SMALL_M3GNET, cells

import trainkeel
from trainkeel import InputError
from trainkeel.commands.exporting import export
from trainkeel.families.m3gnet.model import M3GNet


def test_a_model_that_predicts_nan_is_refused_and_a_stopped_run_is_named(
    tmp_path, monkeypatch, caplog
):
    settings, run = SMALL_M3GNET | {"train.validate_every": 1}, tmp_path / "run"
    trainkeel.train(data=cells(12), steps=9, settings=settings, out=run, on_record=lambda _: True)
    export(str(run), "lammps", tmp_path / "a")
    assert "The state of the run is stopped" in caplog.text

    energies = M3GNet.atomic_energies
    monkeypatch.setattr(M3GNet, "atomic_energies", lambda *given: energies(*given) * float("nan"))
    with pytest.raises(InputError, match="predicts NaN"):
        export(str(run), "lammps", tmp_path / "b")


def test_a_property_model_is_no_potential(tmp_path):
    data = {"structure": cells(12), "gap": list(range(12))}
    run = trainkeel.train(data=data, target="gap", steps=1, settings=SMALL_M3GNET, out=tmp_path).out
    with pytest.raises(InputError, match="is no potential"):
        export(str(run), "lammps", tmp_path / "a")
