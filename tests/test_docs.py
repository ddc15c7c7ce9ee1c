"""The manual against the code: its links, its generated pages, and every example that can run."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer
import yaml
from ase.io import read
from genome_files import final, write_bigwig
from markdown.extensions.toc import slugify
from support import flags

import trainkeel
from trainkeel.cli import app
from trainkeel.families.seqnn import SeqNN
from trainkeel.families.seqnn.upstream import keras_export
from trainkeel.guard.incidents import read_incidents
from trainkeel.registry.merge import merge

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md"), *ROOT.glob("examples/**/*.md")])
COMMANDS = typer.main.get_command(app).commands
#: Only the size differs from the defaults.
SMALL_DEEPPOT = {
    "model.cutoff": 4.5,
    "model.axis": 4,
    "model.embedding.layers": [4, 8],
    "model.fitting.layers": [16, 16],
    "train.batch_size": 1,
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def text(page):
    return (DOCS / page).read_text(encoding="utf-8")


def blocks(markdown):
    """The language and the code of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", markdown, re.DOTALL | re.MULTILINE)


def examples(page, language):
    return [code for found, code in blocks(text(page)) if found == language]


def commands(code):
    """The arguments of each call of trainkeel in a block of shell commands."""
    lines = re.findall(r"^(?:\$ )?trainkeel (.*)", code.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def follow(page, shorter=None):
    """Run a page's Python and its calls of trainkeel, and return the variables that it defines.

    `shorter` replaces some of the page's text, to save time.
    """
    markdown, variables = text(page), {}
    for old, new in (shorter or {}).items():
        assert old in markdown
        markdown = markdown.replace(old, new)
    for language, code in blocks(markdown):
        if language == "python":
            exec(code, variables)
        for words in commands(code) if language == "sh" else ():
            # The only data that a tutorial checks has a fault on purpose.
            assert app(words, standalone_mode=False) == (2 if words[0] == "check" else None), words
    return variables


def resolves(link, folder):
    """Whether a link's file exists, and has the heading that the link names, if any."""
    file, _, anchor = link.partition("#")
    if not (target := folder / file).exists():
        return False
    if not anchor:
        return True
    prose = re.sub(r"```.*?```", "", target.read_text("utf-8"), flags=re.DOTALL)
    return anchor in [slugify(title, "-") for title in re.findall(r"^#+ (.*)", prose, re.MULTILINE)]


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@each_page
def test_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text("utf-8"))
    links = [page.name + link if link.startswith("#") else link for link in links]
    assert [link for link in links if not resolves(link, page.parent)] == []


def test_pages_that_the_code_cites_exist():
    folders = ("src", "benchmarks", "examples")
    files = [*PAGES, *(file for name in folders for file in (ROOT / name).rglob("*.py"))]
    # A field's docstring links from the config page, and so leaves out the folder.
    patterns = {".md": r"\bdocs/([\w-]+\.md(?:#[\w-]+)?)", ".py": r"([\w-]+\.md(?:#[\w-]+)?)\b"}
    cited = [
        (file.name, link)
        for file in files
        for link in re.findall(patterns[file.suffix], file.read_text("utf-8"))
        if link != "ase.md"
    ]
    assert ("launch.py", "cluster.md") in cited
    assert [(file, link) for file, link in cited if not resolves(link, DOCS)] == []


@each_page
def test_commands_parse(page):
    for language, code in blocks(page.read_text("utf-8")):
        for name, *arguments in commands(code) if language in ("sh", "console") else ():
            if "--help" not in arguments:
                COMMANDS[name].make_context(name, arguments)


def test_the_manual_builds_in_strict_mode(tmp_path):
    line = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_generated_pages_are_current():
    for path, current in runpy.run_path(str(DOCS / "generate.py"))["pages"]().items():
        assert path.read_text("utf-8") == current, "Run `python docs/generate.py`."


@pytest.mark.slow
def test_the_config_page_shows_the_defaults_that_a_run_gets(alloy_file, tmp_path):
    run = trainkeel.train(model="deeppot", data=alloy_file, steps=1, out=tmp_path).out
    used = yaml.safe_load((run / "config.yaml").read_text("utf-8"))
    table = text("config.md").split("## Defaults by model")[1].split("\n## ")[0]
    shown = dict(re.findall(r"^\| `([\w.]+)` \| `(.*?)` \|", table, re.MULTILINE))
    assert shown.pop("train.steps") == "10000"
    assert shown["optimizer.name"] == "soap"
    for key, default in shown.items():
        section, name = key.split(".")
        value = yaml.safe_load(default)
        assert used[section][name] in (value, [value, value]), key


@pytest.mark.parametrize(
    ("model", "settings", "rate"),
    [
        ("deeppot", {"optimizer.name": "adam"}, 0.002),
        ("m3gnet", {"optimizer.name": "adam"}, 0.01),
        ("megnet", {"optimizer.name": "adam", "data.keys.targets": ["gap"]}, 0.002),
        ("deeppot", {"train.init": "runs/a"}, 0.0005),
    ],
)
def test_the_rates_in_the_introduction_of_the_config_page(model, settings, rate):
    assert merge(None, {"model.name": model} | settings).config.optimizer.lr == rate
    assert str(rate) in text("config.md")


@pytest.mark.parametrize("page", ["config.md", "data.md"])
def test_the_configs_are_valid(page):
    configs = [yaml.safe_load(code) for code in examples(page, "yaml")]
    configs = [config for config in configs if "test" not in config]  # all but the split file
    assert configs
    for config in configs:
        merge(config, {})


def test_the_config_keys_that_the_pages_name_exist():
    keys = re.findall(r"^\| `([\w.]+)` \|", text("config.md"), re.MULTILINE)
    known = {key.rsplit(".", cut)[0] for key in keys for cut in range(3)}
    # The guard is left out, because `guard.step` and the like are Python.
    sections = "|".join({key.split(".")[0] for key in keys} - {"guard"})
    named = rf"(?:`|--set '?)((?:{sections})\.[\w.]+)"
    # These two pages also name an upstream program's keys and files.
    pages = [page for page in PAGES if page.name not in ("deepmd.md", "baskerville.md")]
    found = {key for page in pages for key in re.findall(named, page.read_text("utf-8"))}
    assert "train.patience" in found
    assert {key for key in found - known if not key.endswith((".extxyz", ".hdf5", ".py"))} == set()


def test_every_public_name_is_documented():
    for module in (trainkeel, trainkeel.atoms):
        for name in module.__all__:
            assert getattr(module, name)
            assert f"`{module.__name__}.{name}`" in text("python.md")
    assert [name for name in trainkeel.optim.__all__ if f"`{name}" not in text("python.md")] == []


def test_help_loads_nothing_heavy_and_describes_every_option():
    code = "import sys, trainkeel.cli; assert not {'torch', 'numpy', 'ase'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    for command in COMMANDS.values():
        assert command.help
        assert all(parameter.help for parameter in command.params), command.name


@pytest.mark.slow
@pytest.mark.usefixtures("empty_folder")
def test_the_potential_tutorial_and_deployment(capsys):
    small = f"--model deeppot {shlex.join(flags(SMALL_DEEPPOT))}"
    follow("tutorial-potential.md", {"--model deeppot": small})
    assert "force-outlier\n  train.extxyz[7]" in capsys.readouterr().out
    assert {s["index"] for s in trainkeel.audit("runs/alloy")["suspects"]} == {7, 20, 41, 66}

    shorter = {"1,2,3,4": "1,2", "--steps 300": "--steps 60", "run(200)": "run(30)"}
    shorter["0.05,0.5"] = "0,100"  # members that are trained so briefly disagree on every frame
    shorter["probe runs/alloy"] = "probe runs/alloy --steps 20"
    follow("deployment.md", shorter | {"--model deeppot": small})
    assert trainkeel.load("alloy.dp").elements == ["Au", "Cu"]
    assert read("labelled.extxyz", ":")
    assert Path("runs/round-1/seed-2/best.safetensors").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("empty_folder")
def test_the_property_tutorial():
    assert follow("tutorial-property.md")["gold"]["id"] == ["0"]


@pytest.mark.slow
@pytest.mark.usefixtures("empty_folder")
def test_the_genome_tutorial():
    # Only the demo's data is used, so its own training is cut short.
    follow("tutorial-genome.md", {"demo --model seqnn": "demo --model seqnn --set train.epochs=1"})
    assert len(Path("tracks.tsv").read_text().splitlines()) == 1 + 4


@pytest.mark.slow
@pytest.mark.usefixtures("empty_folder")
def test_the_borzoi_tutorial():
    """A small network of Borzoi's kind, as Keras weights, stands in for the published one."""
    tower = {"filters_init": 8, "filters_end": 8, "kernel_size": 3, "num_convs": 1, "repeat": 3}
    trunk = [
        {"name": "conv_dna", "filters": 8, "kernel_size": 5, "pool_size": 2},
        {"name": "res_tower", **tower},
        {"name": "transformer", "key_size": 4, "heads": 2},
        {"name": "unet_conv", "upsample_conv": True},
        {"name": "conv_nac", "filters": 8},
    ]
    section = {"seq_length": 256, "activation": "gelu", "trunk": trunk, "heads": {"h": final(7)}}
    exported = keras_export.export(SeqNN(section), "borzoi", Path("borzoi.h5"))
    for name, content in ({"borzoi.h5": exported.content} | dict(exported.beside)).items():
        Path(name).write_bytes(content)
    bases = {f"chr{n}": np.random.default_rng(n).choice(list("ACGT"), 2048) for n in (1, 8, 9)}
    Path("hg38.fa").write_text("".join(f">{name}\n{''.join(own)}\n" for name, own in bases.items()))
    for track, base in {"rna.plus": "A", "rna.minus": "T", "atac": "C"}.items():
        write_bigwig(f"{track}.bw", {name: own == base for name, own in bases.items()})
    Path("variants.vcf").write_text(f"chr9\t1030\trs1\t{bases['chr9'][1029]}\tGG\n")
    Path("genes.gtf").write_text('chr9\tx\texon\t1000\t1100\t.\t-\t.\tgene_id "g";\n')
    follow("tutorial-borzoi.md", {"--init borzoi": "--init borzoi.h5 --epochs 1"})
    assert trainkeel.load("runs/tuned").config.adapter == "locon"
    assert [len(Path(f"{name}.tsv").read_text().splitlines()) for name in ("atac", "genes")] == [
        2,
        3,
    ]
    assert trainkeel.load("exported/model.h5").config.adapter is None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
@pytest.mark.usefixtures("empty_folder")
def test_the_tutorial_on_your_own_loop():
    follow("own-loop.md")
    for framework in ("torch", "lightning", "keras"):
        assert read_incidents(Path("runs", framework))


def test_the_tutorial_on_your_own_model_shows_the_example_files():
    files = ("plugin/pair_potential.py", "plugin/test_pair_potential.py", "own_model.py")
    expected = [(ROOT / "examples" / name).read_text("utf-8") for name in files]
    assert examples("own-model.md", "python") == expected
    (entry_point,) = examples("own-model.md", "toml")
    assert entry_point in (ROOT / "examples/plugin/pyproject.toml").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.usefixtures("empty_folder")
def test_the_tutorial_on_your_own_model():
    example, variables = examples("own-model.md", "python")[-1], {}
    with pytest.raises(SystemExit, match="0"):
        exec(example, variables)
    outcome = variables["outcome"]
    ((_, incident),) = read_incidents(outcome.out)
    assert [sample.index for sample in incident.samples] == [7]
    assert outcome.metrics["loss"] < 0.1
    assert (outcome.out / "report.html").exists()
