import json
import re
from pathlib import Path

import pytest
from genome_files import MODEL, TRAIN

from trainkeel.base.errors import InputError
from trainkeel.families.seqnn.upstream import params as baskerville_params
from trainkeel.registry.merge import assemble


def translated(train=(), model=(), **sections):
    return assemble({"train": TRAIN | dict(train), "model": MODEL | dict(model)} | sections, {})


def test_the_defaults_are_baskervilles():
    config = assemble({"train": {"batch_size": 2}, "model": MODEL}, {})
    train, optimizer = config.train, config.optimizer
    assert (train.min_epochs, train.epochs, train.patience) == (1, 10_000, 21)
    assert (optimizer.name, optimizer.lr, optimizer.momentum) == ("sgd", 0.01, 0.99)
    assert (config.loss.kind, config.schedule.name) == ("poisson", "constant")


def test_the_published_files_are_taken_without_a_warning(shared, caplog):
    files = sorted((shared / "data/seqnn-params").glob("*.json"))
    assert len(files) == 8
    for file in files:
        train = json.loads(file.read_text())["train"]
        config = assemble(file, {})
        assert config.optimizer.lr == train["learning_rate"]
        assert config.loss.weight_range == train.get("weight_range", 1)
    assert not caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": {"loss": "poison"}}, "train.loss is 'poison'"),
        ({"train": {"learning_rat": 1}}, "Did you mean 'learning_rate'"),
        ({"train": {"batch_size": None}}, "train.batch_size is missing"),
        ({"train": {"loss": "poisson_mn", "weight_range": 0.5}}, "weight_range is 0.5"),
        ({"model": {"norm_type": "bach"}}, "norm_type cannot be 'bach'"),
        ({"model": {"augment_shift": [-1, 0, 1]}}, "Give the largest shift alone"),
        ({"transfer": {"mode": "adapter"}}, "none is named"),
        ({"transfer": "linear"}, "transfer is 'linear'. It should be a section"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        translated(**changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": {"total_weight": 0.2}}, "total_weight has no effect with the loss poisson"),
        ({"train": {"comment": "x"}}, "train.comment is no key of Baskerville's"),
        ({"train": {"loss": "poisson_mn", "weight_range": 2}}, "the left end of each sequence"),
        ({"notes": {}}, "the section 'notes' is not read"),
    ],
)
def test_warnings(changes, message, caplog):
    config = translated(**changes)
    assert message in caplog.text
    assert config.loss.lopsided_weights == ("left end" in message)


def test_the_page_has_every_key():
    page = (Path(__file__).parents[4] / "docs/baskerville.md").read_text(encoding="utf-8")
    assert [key for key in baskerville_params._TRAIN_KEYS if f"`{key}`" not in page] == []
