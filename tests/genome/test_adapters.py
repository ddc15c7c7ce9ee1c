"""Fine-tuning with each of Baskerville's adapters."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from genome_files import final, write_genome, write_learnable, write_params
from support import records, same, weights

import trainkeel
from trainkeel.base import formats
from trainkeel.base.tensorfile import named_tensors
from trainkeel.genome.adapters import AdapterKeys

pytestmark = pytest.mark.slow

TRUNK = [
    {"name": "conv_dna", "filters": 8, "kernel_size": 3, "pool_size": 2},
    {"name": "conv_nac", "filters": 12, "kernel_size": 3, "pool_size": 2},
    {"name": "transformer_tower", "key_size": 4, "heads": 2, "repeat": 2, "dropout": 0.1},
    {"name": "Cropping1D", "cropping": 4},
    {"name": "conv_nac", "filters": 12},
]
#: What each adds to that trunk, and how many of its old tensors it trains.
ADAPTERS = {
    "houlsby": (4 * (2 * 12 * 8 + 8 + 12), 8),
    "houlsby_se": (4 * (2 * 12 * 8 + 8 + 12) + 2 * (2 * 12 * 4), 8),
    "lora": (2 * 8 * (12 + 8 + 12 + 12), 0),
    "lora_full": (4 * 8 * (12 + 8 + 12 + 12), 0),
    "lora_conv": (2 * 8 * (12 + 8 + 12 + 12), 4),
    "locon": (2 * 8 * (12 + 8 + 12 + 12) + 4 * (8 * 3 + 12) + 4 * (12 + 12), 0),
    "ia3": (2 * (8 + 12 + 24), 0),
}
BASES = torch.randint(5, (3, 64), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
QUIET = {"log.tensorboard": False}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """A trunk that has learnt other tracks a little, so that an adapter has something to add."""
    folder = tmp_path_factory.mktemp("start")
    params = write_params(folder / "params.json", trunk=TRUNK, head_human=final(1))
    data = write_learnable(folder / "data", 24, names="p")
    return trainkeel.train(params, data=data, epochs=3, settings=QUIET, out=folder / "run").out


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_learnable(tmp_path_factory.mktemp("new") / "data", 48, seed=5)


@pytest.fixture(scope="module")
def loss_of_a_head_alone(start, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("linear")
    params, settings = params_with(None, folder), QUIET | {"transfer.mode": "linear"}
    out = trainkeel.train(params, init=start, data=data, settings=settings, out=folder / "run").out
    return least_loss(out)


def least_loss(run):
    return min(record["loss"] for record in records(run, "valid"))


def params_with(adapter, folder=Path(), **keys):
    path = write_params(folder / "params.json", {"train_epochs_max": 10}, trunk=TRUNK)
    transfer = {"mode": "adapter", "adapter": adapter, "conv_select": 2, **keys}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"transfer": transfer}))
    return path


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_starts_as_the_unchanged_model(start, adapter):
    model = trainkeel.load(start)
    count = sum(weight.numel() for weight in model.parameters())
    # With Houlsby's adapter the GELU is exact, as in Baskerville.
    form = "exact" if "houlsby" in adapter else "tanh"
    plain = type(model)(model.config.model_copy(update={"gelu_form": form})).eval()
    plain.load_state_dict(model.state_dict())
    torch.testing.assert_close(before := plain(BASES), model(BASES), rtol=3e-3, atol=0)
    model.add_adapter(AdapterKeys(adapter=adapter, conv_select=2))
    tolerance = 1e-4 if "houlsby" in adapter else 0
    torch.testing.assert_close(model.eval()(BASES), before, rtol=tolerance, atol=0)
    assert sum(weight.numel() for weight in model.parameters()) - count == ADAPTERS[adapter][0]


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_it_learns_changes_only_its_own_weights_and_is_exported(
    run, start, data, loss_of_a_head_alone, adapter
):
    out = run.train(params_with(adapter), "--init", start, data=[data])
    assert least_loss(out) < loss_of_a_head_alone

    model = trainkeel.load(out)
    own = {id(weight) for weight in model.adapter_weights()}
    rest = {k: v for k, v in model.trunk.state_dict(keep_vars=True).items() if id(v) not in own}
    old = list(trainkeel.load(start).trunk.state_dict().values())
    assert len(rest) == len(old) - ADAPTERS[adapter][1]
    assert all(any(map(tensor.equal, old)) for tensor in rest.values())

    run("export", out, "--format", "keras", "--out", "keras/model.h5")
    exported = trainkeel.load("keras/model.h5")
    assert exported.config.adapter == (adapter if "houlsby" in adapter else None)
    torch.testing.assert_close(exported(BASES), model(BASES), rtol=0, atol=1e-5)
    torch.testing.assert_close(model.predictor(0, None)(BASES), model(BASES))


@pytest.mark.parametrize("adapter", ["houlsby_se", "locon", "ia3"])
def test_the_fast_path_gives_an_adapter_the_same_gradients(start, adapter):
    model = trainkeel.load(start)
    model.add_adapter(AdapterKeys(adapter=adapter, conv_select=2))
    model.eval().requires_grad_(False)
    for weight in model.adapter_weights():
        weight.add_(0.1 * torch.randn_like(weight)).requires_grad_()
    gradients = []
    for model.fast in (True, False):
        gradients.append(torch.autograd.grad(model(BASES).sum(), model.adapter_weights()))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    assert all(gradient.any() for gradient in gradients[0])


@pytest.mark.parametrize("adapter", ["houlsby", "locon"])
def test_checkpoints_hold_only_what_trains_and_resume_bit_for_bit(run, start, data, adapter):
    words = params_with(adapter), "--init", shutil.copy(start / "best.safetensors", ".")
    whole = run.train(*words, "--epochs", 3, data=[data], out="whole")
    run.train(*words, "--epochs", 2, data=[data])
    Path("best.safetensors").unlink()
    Path("run/best.safetensors").unlink()
    out = run.train(*words, "--epochs", 3, data=[data])
    assert all(same(weights(out, name), weights(whole, name)) for name in ("last", "best"))

    checkpoint = formats.read_checkpoint(max(out.glob("checkpoints/*/state.safetensors")))
    kernel = weights(out)["trunk.stages.0.body.0.weight"]
    assert not any(tensor.shape == kernel.shape for _, tensor in named_tensors(checkpoint))
    (out / "frozen.safetensors").write_bytes(b"lost")
    run.train(*words, "--epochs", 4, data=[data], status=2)
    assert "frozen.safetensors is missing or damaged" in run.said


def test_bigwigs_and_then_a_second_fine_tune(run, start, data, tmp_path):
    genome = write_genome(tmp_path / "genome")
    settings = {"data.fasta": str(genome / "genome.fa"), "transfer.adapter": "lora"}
    first = run.train(
        "--init", start, "--steps", 6, data=[genome / "targets.txt"], settings=settings
    )
    assert trainkeel.load(first).output_shape() == (8, 3)
    words, settings = ("--steps", 1, "--lr", 1e-30), {"transfer.adapter": "houlsby"}
    second = run.train("--init", first, *words, data=[data], settings=settings, out="second")
    embeddings = [trainkeel.load(each).embed(BASES) for each in (first, second)]
    torch.testing.assert_close(*embeddings, rtol=0, atol=3e-3 * embeddings[0].max().item())
    third = run.train("--init", second, *words, data=[data], out="third")
    assert trainkeel.load(third).config.adapter == "houlsby"
    run.train(
        "--init", second, data=[data], settings={"transfer.adapter": "ia3"}, out="x", status=2
    )
    assert "cannot take ia3 too" in run.said


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"adapter": "prefix"}, "houlsby"),
        ({"adapter": "locon", "conv_select": 4}, "only 3 convolutions"),
        ({"adapter": "lora", "rank": 4}, "transfer.rank"),
    ],
)
def test_refusals(run, start, data, keys, message):
    run.train(params_with(**keys), "--init", start, data=[data], status=2)
    assert message in run.said


def test_a_trunk_with_no_place_for_it_is_refused(run, run3, data):
    run.train(
        "--init", run3, "--steps", 1, data=[data], settings={"transfer.adapter": "lora"}, status=2
    )
    assert "needs a transformer" in run.said
