"""Scores against those of `hound_snp` and `borzoi_sed`."""

import json

import h5py
import numpy as np
import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(shared):
    return shared / "reference/variants"


def scored(run, folder, golden):
    options = golden["options"]
    words = ["--stats", ",".join(golden["stats"]), "--targets", folder / golden["targets"]]
    words += ["--shifts", ",".join(map(str, options["shifts"]))]
    words += [
        f"--{name.replace('_', '-')}" for name in ("rc", "indel_stitch", "span") if options[name]
    ]
    words += ["--set", f"data.old_transform={options['untransform'] == 'old'}"]
    words += ["--no-untransform"] * (options["untransform"] not in ("old", "new"))
    words += ["--genes", folder / "genes.gtf"] * (golden["script"] == "borzoi_sed")
    model, genome = folder.parent / "seqnn/borzoi_small/model0.h5", folder / "genome.fa"
    run(
        "variants",
        model,
        folder / "variants.vcf",
        "--genome",
        genome,
        *words,
        "--out",
        "s.h5",
        "--overwrite",
    )
    with h5py.File("s.h5") as file:
        return {k: v.asstr()[:] if v.dtype.kind == "S" else v[:] for k, v in file.items()}


def runs_of(folder, script):
    expected = json.loads((folder / "expected.json").read_text())
    runs = {name: run for name, run in expected["runs"].items() if run["script"] == script}
    assert len(runs) >= 3
    return runs, {variant["id"]: variant["kind"] for variant in expected["variants"]}


def test_scores_are_hound_snps(run, folder):
    for name, golden in runs_of(folder, "hound_snp")[0].items():
        ours = scored(run, folder, golden)
        assert list(ours["target_ids"]) == golden["target_ids"]
        # It scores only the first of a line's alleles.
        assert list(ours["alt_allele"][ours["snp"] == "multi"]) == ["G", "T"]
        rows = [list(ours["snp"]).index(variant) for variant in golden["variant_ids"]]
        for statistic, table in golden["stats"].items():
            assert ours[statistic].dtype == np.float16
            assert ours[f"{statistic}_pct"].shape == (len(golden["target_ids"]), 279)
            error = np.abs(ours[statistic][rows] - np.array(table)).max()
            assert error < 1e-3 * np.abs(table).max(), (name, statistic)


def test_scores_of_substitutions_in_genes_are_borzoi_seds(run, folder):
    runs, kinds = runs_of(folder, "borzoi_sed")
    for name, golden in runs.items():
        ours = scored(run, folder, golden)
        pairs = list(zip(ours["snp"][ours["si"]], ours["gene"], strict=True))
        theirs = list(zip(golden["variant_ids"], golden["gene_ids"], strict=True))
        wanted = [pair for pair in theirs if kinds.get(pair[0]) in ("snv", "swapped")]
        assert wanted == [pair for pair in pairs if kinds.get(pair[0]) in ("snv", "swapped")]
        for statistic, table in golden["stats"].items():
            expected = np.array(table)[[theirs.index(pair) for pair in wanted]]
            error = np.abs(ours[statistic][[pairs.index(pair) for pair in wanted]] - expected).max()
            assert error < 1e-3 * np.abs(expected).max(), (name, statistic)
