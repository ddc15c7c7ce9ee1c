import re
import runpy
import shlex
from pathlib import Path

import pytest
from support import TINY, cli, flags

import trainkeel
from trainkeel.api.config import assemble

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", text(name), re.DOTALL)


def test_the_config_page_is_current(tmp_path):
    assert text("config.md") == runpy.run_path(str(ROOT / "docs/config_page.py"))["page"]()
    (tmp_path / "example.yaml").write_text(blocks("config.md", "yaml")[0])
    assert assemble(tmp_path / "example.yaml", {}).optimizer.lr == 1e-3


def test_every_public_name_is_documented():
    for module in (trainkeel, trainkeel.atoms):
        for name in module.__all__:
            assert getattr(module, name)
            assert f"`{module.__name__}.{name}`" in text("python.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text("utf-8"), re.MULTILINE)
        assert not anchor or anchor in [title.lower().replace(" ", "-") for title in headings]


@pytest.mark.parametrize("name", ["guard.md", "python.md"])
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = blocks(name, "python")
    assert "assert " in example
    exec(example, {})


def test_getting_started_works_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quicker = {"demo": ["--set", "train.steps=100"], "train": flags(TINY)}
    for line in "".join(blocks("getting-started.md", "sh")).splitlines()[1:]:
        _, *words = shlex.split(line)
        result = cli(*words, *quicker.get(words[0], []))
        assert result.returncode == (2 if words[0] == "check" else 0), result.stderr
    assert "Reproduced" in result.stdout
    exec(blocks("getting-started.md", "python")[0], {})
