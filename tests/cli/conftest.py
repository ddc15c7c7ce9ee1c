import sys

import pytest

from trainkeel.cli import main


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """The program, in this process: (exit status, standard output, standard error)."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["trainkeel", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return call
