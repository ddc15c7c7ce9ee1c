"""`trainkeel attribute`, on a model that counts the A of each bin."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch

import trainkeel

pytestmark = pytest.mark.slow


@pytest.fixture
def attribute(run, models, fasta):
    def attribute(*words, region="1:997-1,008", status=0):
        words = "--genome", fasta, "--tracks", "a+", "--out", "a.tsv", *words
        run("attribute", models[0], region, *words, status=status)
        return status or list(
            csv.DictReader(Path("a.tsv").read_text().splitlines(), delimiter="\t")
        )

    return attribute


def test_both_methods_equal_the_model_run_by_hand(attribute, models, bases):
    model = trainkeel.load(models[0])
    one_hot = torch.eye(4)[["ACGT".index(base) for base in bases[970:1034]]][None].requires_grad_()

    def target(x):
        return torch.log2(1 + model(x)[0, :, 0].sum())

    rows = attribute()
    assert [(row["pos"], row["base"]) for row in rows[:1]] == [("997", bases[996])]
    (gradient,) = torch.autograd.grad(target(one_hot), one_hot)
    ours = [[float(row[base]) for base in "ACGT"] for row in rows]
    np.testing.assert_allclose(ours, gradient[0, 26:38], atol=1e-5)

    for position, row in enumerate(attribute("--mutate"), 26):
        for code, base in enumerate("ACGT"):
            mutant = one_hot.detach().clone()
            mutant[0, position] = torch.eye(4)[code]
            change = (target(mutant) - target(one_hot)).item()
            assert float(row[base]) == pytest.approx(change, abs=1e-5)


@pytest.mark.parametrize("method", [[], ["--mutate"], ["--no-untransform"]])
def test_only_the_a_under_the_chosen_bins_matter(attribute, bases, method):
    rows = attribute(*method, "--rc", "--over", "chr1:999-1006", "--out", "a.html")
    inside = [(row["base"], float(row["importance"])) for row in rows[2:10]]
    assert {base for base, importance in inside if importance > 0} == {"A"}
    assert max(abs(float(row["importance"])) for row in rows[:2] + rows[10:]) < 1e-5
    assert Path("a.html").read_text().count('class="letter') == 12


@pytest.mark.parametrize(
    ("region", "words", "message"),
    [
        ("chr1:5", [], "is no region"),
        ("chr2:1-5", [], "has no chr2"),
        ("chr1:1-100", [], "longer than the model's window"),
        ("chr1:1995-2001", [], "not within chr1:1-2000"),
        ("chr1:997-1008", ["--over", "chr1:900-910"], "cover only chr1:987-1018"),
    ],
)
def test_refusals(run, attribute, region, words, message):
    attribute(*words, region=region, status=2)
    assert (message in run.said, list(Path().iterdir())) == (True, []), run.said
