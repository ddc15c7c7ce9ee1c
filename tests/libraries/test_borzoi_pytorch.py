"""Weights to and from borzoi-pytorch, on a short sequence and with a thin transformer."""

import pytest
import torch
from borzoi_pytorch import Borzoi
from seqnn_weights import random_model, randomise, thin_borzoi, write_export
from torch.nn import functional as F

import trainkeel
from trainkeel.families.seqnn import SeqNN

LENGTH, BINS = 2048, 60


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def assert_agree(ours, theirs, heads):
    """Both sides keep their weights, and have only their lengths changed."""
    section = ours.config.model_dump() | {"seq_length": LENGTH}
    section["trunk"][-2]["cropping"] = (LENGTH // 32 - BINS) // 2
    section["trunk"][3]["seqlen_train"] = 4096  # as the package has it at any length
    with torch.device("meta"):
        short = SeqNN(section).eval()
    short.load_state_dict(ours.state_dict(), assign=True)
    theirs.crop.target_length = BINS
    bases = torch.randint(5, (1, LENGTH), dtype=torch.uint8)
    one_hot = F.one_hot(bases.long(), 5)[..., :4].float().mT
    for number, head in enumerate(heads):
        expected = theirs.eval()(one_hot, is_human=head == "human").mT
        torch.testing.assert_close(short(bases, number), expected, rtol=1e-4, atol=1e-4)


def test_we_read_what_it_saves(tmp_path):
    sizes = {"dim": 8, "depth": 2, "heads": 2, "attn_dim_key": 3, "attn_dim_value": 4}
    theirs = Borzoi.from_hparams(**sizes, enable_mouse_head=True, bins_to_return=99)
    randomise(theirs.state_dict())
    theirs.save_pretrained(tmp_path)
    ours = trainkeel.load(tmp_path)
    assert ours.output_shape()[0] == theirs.crop(torch.empty(1, 16384, 1)).shape[1]
    assert_agree(ours, theirs, ["human", "mouse"])


def test_it_loads_what_we_export(tmp_path):
    ours = random_model(thin_borzoi("mouse", "human", bins_to_return=100))
    write_export(ours, "borzoi-pytorch", tmp_path / "model.safetensors")
    theirs, report = Borzoi.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert theirs.crop.target_length == 100
    assert_agree(ours, theirs, ["mouse", "human"])
