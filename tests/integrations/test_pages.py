import re
from pathlib import Path

import pytest


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["lightning.md", "keras.md"])
def test_the_example_runs(name, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / name).read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert "assert " in example
    monkeypatch.chdir(tmp_path)
    exec(example, {})
