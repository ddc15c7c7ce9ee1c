import json
import logging
import shlex
import sys
from pathlib import Path

import pytest
from genome_files import final, write_learnable, write_params
from support import flags

import trainkeel
from trainkeel.cli import main


class Program:
    """The command, in this process and in an empty folder."""

    def __init__(self, monkeypatch, capsys):
        self._monkeypatch, self._capsys = monkeypatch, capsys

    def __call__(self, *arguments, status=0):
        """Standard output. `said` is then standard error."""
        self._monkeypatch.setattr(sys, "argv", ["trainkeel", *map(str, arguments)])
        self._capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main()
        out, self.said = self._capsys.readouterr()
        assert ending.value.code == status, self.said
        return out

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status))

    def cure(self):
        """The flags that the last refusal offered, as a shell would take them."""
        return shlex.split(self.said.split("To cure this, add: ")[1].splitlines()[0])

    def train(self, *arguments, data=(), settings=None, out="run", status=0):
        sources = [word for path in data for word in ("--data", path)]
        settings = flags({"log.tensorboard": False} | (settings or {}))
        self("train", *arguments, *sources, *settings, "--out", out, status=status)
        return Path(out)


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("trainkeel")  # pytest's handler on the root would silence ours
    monkeypatch.setattr(logger, "hasHandlers", lambda: bool(logger.handlers))
    return Program(monkeypatch, capsys)


@pytest.fixture(scope="session")
def sets(tmp_path_factory):
    """Three data sets. Only the second has strand pairs, and the third is as wide as it."""
    folder = tmp_path_factory.mktemp("sets")
    return [
        write_learnable(folder / "yeast", 9, 1, names=["y0", "y1"]),
        write_learnable(folder / "human", 24, 2),
        write_learnable(folder / "mouse", 12, 3, names=["m0", "m1", "m2"]),
    ]


@pytest.fixture(scope="session")
def params3(tmp_path_factory):
    path = tmp_path_factory.mktemp("params") / "params.json"
    return write_params(path, head_a=final(2), head_mouse=final(3))


@pytest.fixture(scope="session")
def run3(params3, sets, tmp_path_factory):
    """A finished run on the three sets. Tests only read it."""
    settings, out = {"log.every": 1, "log.tensorboard": False}, tmp_path_factory.mktemp("run3")
    return trainkeel.train(params3, data=sets, epochs=10, settings=settings, out=out).out
