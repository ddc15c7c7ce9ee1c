"""Without a hosted model's package, the message says how to install it."""

import json
import subprocess
import sys

import pytest

_HIDING = (
    "import sys; sys.modules.update(mace=None, deepmd=None); from trainkeel.cli import main; main()"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "extra"),
    [
        ("train --model mace --data {data}", "mace"),
        ("train dpa.json", "deepmd"),
        ("dp --pt train dpa.json", "deepmd"),
    ],
)
def test_the_message_gives_the_command(words, extra, alloy_file, tmp_path):
    document = {"model": {"descriptor": {"type": "dpa1"}}, "training": {"systems": alloy_file}}
    (tmp_path / "dpa.json").write_text(json.dumps(document))
    line = [sys.executable, "-c", _HIDING, *words.format(data=alloy_file).split()]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert f'pip install ".[{extra}]"' in done.stderr.splitlines()[-1]
