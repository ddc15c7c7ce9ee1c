import numpy as np
import pytest
from genome_files import final, write_learnable, write_params

import trainkeel


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """Two runs that have learnt to count the A, the T, and the C and G of each bin."""
    folder = tmp_path_factory.mktemp("models")
    params = write_params(folder / "params.json", head_human=final(3))
    options = {"data": write_learnable(folder / "data", 64), "settings": {"log.tensorboard": False}}
    return [
        trainkeel.train(params, epochs=12, seed=n, out=folder / str(n), **options).out
        for n in (0, 1)
    ]


@pytest.fixture(scope="package")
def bases():
    return "".join(np.random.default_rng(0).choice(list("ACGT"), 2000))


@pytest.fixture(scope="package")
def fasta(bases, tmp_path_factory):
    path = tmp_path_factory.mktemp("genome") / "genome.fa"
    path.write_text(f">chr1\n{bases}\n")
    return path
