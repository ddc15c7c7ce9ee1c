"""Baskerville's PyTorch successor, which has no package. `Reference` stands in for it."""

import re
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from genome_files import write_learnable
from seqnn_weights import randomise, write_json
from torch.nn import functional as F

import trainkeel
from trainkeel.base.errors import InputError
from trainkeel.families.seqnn.upstream.successor import params as successor
from trainkeel.registry.merge import assemble

DNA = {"name": "ConvDNA", "out_channels": 6, "kernel_size": 4, "pool_size": 2}
TOWER = {"name": "ConvTower", "in_channels": 6, "out_channels": 12, "repeat": 2, "pool_size": 2}
ATTENTION = {
    "name": "TransformerTower",
    "type": "enformer",
    "channels": 12,
    "heads": 2,
    "repeat": 1,
}
UNET = {
    "name": "UnetTower",
    "type": "borzoi",
    "channels": 12,
    "unet_channels": [12, 8],
    "repeat": 2,
}
FINAL = {"name": "Final", "in_channels": 12, "num_targets": 3}
MODEL = {
    "seq_length": 64,
    "act_func": "gelu",
    "trunk": [
        DNA | {"residual": True, "act_func": "elu"},
        TOWER | {"kernel_size": 3, "divisible_by": 2, "act_func": "silu"},
        {"name": "ConvBlock", "in_channels": 12, "out_channels": 12, "conv_bias": True}
        | {"residual": True, "residual_norm_type": None, "residual_kernel_size": 3},
        ATTENTION | {"key_len": 3, "pos_features": 4},
        UNET | {"skip_match": False, "upsample_conv": True},
        {"name": "Crop", "crop_size": 2},
    ],
    "head_mouse": {
        "name": "FinalBorzoi",
        "in_channels": 12,
        "num_targets": 2,
        "hidden_channels": 5,
    },
    "head_human": FINAL,
}
#: For the windows of `write_learnable`.
SMALL = {
    "seq_length": 64,
    "trunk": [DNA | {"out_channels": 12, "pool_size": 4}, {"name": "Crop", "crop_size": 4}],
    "heads_cov": [FINAL],
}
TRAIN = {"batch_size": 4, "learning_rate": 0.01}


class Reference:
    """`MODEL` in plain operations on (batch, channels, length). It makes its tensors as it goes."""

    def __init__(self):
        self.state = {}
        self(torch.zeros(1, 4, 64))
        randomise(self.state)

    def tensor(self, name, *shape):
        return self.state.setdefault(name, torch.ones(shape))

    def conv(self, x, at, outputs, width=1, bias=True, groups=1):
        weight = self.tensor(f"{at}.weight", outputs, x.shape[1] // groups, width)
        padded = F.pad(x, ((width - 1) // 2, width // 2))
        offsets = self.tensor(f"{at}.bias", outputs) if bias else None
        return F.conv1d(padded, weight, offsets, groups=groups)

    def linear(self, x, at, outputs, bias=False):
        weight = self.tensor(f"{at}.weight", outputs, x.shape[-1])
        return F.linear(x, weight, self.tensor(f"{at}.bias", outputs) if bias else None)

    def norm(self, x, at):
        names = "running_mean", "running_var", "weight", "bias"
        self.state[f"{at}.layer.num_batches_tracked"] = torch.tensor(7)
        return F.batch_norm(
            x, *(self.tensor(f"{at}.layer.{n}", x.shape[1]) for n in names), eps=1e-4
        )

    def layer_norm(self, x, at):
        affine = (self.tensor(f"{at}.layer.{name}", 12) for name in ("weight", "bias"))
        return F.layer_norm(x, [12], *affine, eps=1e-4)

    def attention(self, x, at):
        widths = {"q": 6, "k": 6, "v": 12}
        q, k, v = (
            self.linear(x, f"{at}.{n}_proj", w).unflatten(2, (2, -1)) for n, w in widths.items()
        )
        distance = (torch.arange(8) - torch.arange(8)[:, None])[..., None]
        near = distance.abs() < torch.tensor([9**0.5 - 1, 9 - 1])
        features = torch.cat([near, near * distance.sign()], dim=-1).float()
        r = self.linear(features, f"{at}.to_pos_k", 6).unflatten(2, (2, -1))
        content, position = (
            q / 3**0.5 + self.tensor(f"{at}.rel_{name}_bias", 1, 2, 1, 3).transpose(1, 2)
            for name in ("content", "pos")
        )
        logits = torch.einsum("bihd,bjhd->bhij", content, k)
        logits += torch.einsum("bihd,ijhd->bhij", position, r)
        mixed = torch.einsum("bhij,bjhd->bihd", logits.softmax(-1), v).flatten(2)
        return self.linear(mixed, f"{at}.out_proj", 12, bias=True)

    def transformer(self, x, at):
        x = x + self.attention(self.layer_norm(x, f"{at}.norm"), f"{at}.mha")
        hidden = self.layer_norm(x, f"{at}.ffn.dense1.norm")
        hidden = F.gelu(self.linear(hidden, f"{at}.ffn.dense1.linear", 24, bias=True))
        return x + self.linear(hidden, f"{at}.ffn.dense2.linear", 12, bias=True)

    def __call__(self, x):
        x = self.conv(x, "trunk.0.conv", 6, 4)
        x = F.max_pool1d(x + self.conv(F.elu(self.norm(x, "trunk.0.norm")), "trunk.0.conv2", 6), 2)
        skips = []
        for at, width in ("trunk.1.layers.0", 8), ("trunk.1.layers.2", 12):
            skips.append(
                self.conv(F.silu(self.norm(x, f"{at}.norm")), f"{at}.conv", width, 3, False)
            )
            x = F.max_pool1d(skips[-1], 2)
        x = self.conv(F.gelu(self.norm(x, "trunk.2.norm")), "trunk.2.conv", 12)
        x = x + self.conv(F.gelu(x), "trunk.2.conv2", 12, 3)
        x = self.transformer(x.mT, "trunk.3.blocks.0").mT
        for at in "trunk.4.layers.0", "trunk.4.layers.1":
            x = self.conv(F.gelu(self.norm(x, f"{at}.normx")), f"{at}.convx", 12)
            skip = self.conv(F.gelu(self.norm(skips.pop(), f"{at}.normu")), f"{at}.convu", 12)
            x = self.conv(x.repeat_interleave(2, 2) + skip, f"{at}.conv_depth", 12, 3, False, 12)
            x = self.conv(x, f"{at}.conv_point", 12)
        x, at = x[..., 2:-2], "heads_cov.1.0"
        human = self.conv(F.gelu(self.norm(x, "heads_cov.0.0.norm")), "heads_cov.0.0.conv", 3)
        mouse = F.gelu(self.conv(F.gelu(self.norm(x, f"{at}.norm")), f"{at}.conv_nac", 5))
        return F.softplus(human), F.softplus(self.conv(mouse, f"{at}.conv", 2))


def saved(folder, state, model=MODEL):
    """As in a release, the params are one folder above the weights."""
    write_json(folder / "params.json", {"model": model})
    (folder / "f0c0").mkdir(exist_ok=True)
    torch.save(state, folder / "f0c0/model_best.pth")
    return folder / "f0c0/model_best.pth"


@pytest.mark.parametrize("fast", [False, True], ids=["plain", "fast"])
def test_every_block_computes_what_the_successor_does(fast, tmp_path):
    reference, bases = Reference(), torch.randint(5, (2, 64), dtype=torch.uint8)
    model = trainkeel.load(saved(tmp_path, reference.state))
    model.fast = fast
    assert model.config.head_names == ["human", "mouse"]
    for head, expected in enumerate(reference(F.one_hot(bases.long(), 5)[..., :4].float().mT)):
        torch.testing.assert_close(model(bases, head), expected.mT, rtol=2e-5, atol=1e-6)


def test_compiled_and_older_checkpoints_are_read(tmp_path):
    state = Reference().state
    older = {f"_orig_mod.{k.replace('heads_cov', 'heads')}": v for k, v in state.items()}
    path = saved(tmp_path, {"epoch": 3, "model": older}, MODEL | {"untransform": "borzoi"})
    model = trainkeel.load(path)
    assert torch.equal(model.heads[1].stages[-1].body[0].bias, state["heads_cov.1.0.conv.bias"])
    assert model.record.data == [{"old_transform": True}] * 2


def test_weights_do_without_their_starting_model_and_their_heads_for_genes(tmp_path, caplog):
    state = Reference().state | {"heads_gene.0.0.conv.bias": torch.ones(1)}
    keys = {"pretrained_model": "a.pth", "pretrained_model_trunk_only": True, "heads_gene": [{}]}
    path = saved(tmp_path, state)
    write_json(tmp_path / "params.json", {"train": {"patience": None}, "model": MODEL | keys})
    assert trainkeel.load(path).record.data == [{"old_transform": False}] * 2
    assert "heads for whole genes, which are left out" in caplog.text


def test_it_is_scored_and_fine_tuned(tmp_path):
    reference, data = Reference(), str(write_learnable(tmp_path / "data"))
    reference.state = {}
    x = reference.conv(torch.zeros(1, 4, 64), "trunk.0.conv", 12, 4)
    reference.conv(reference.norm(x, "heads_cov.0.0.norm"), "heads_cov.0.0.conv", 3)
    path = saved(tmp_path, randomise(reference.state), SMALL)
    assert trainkeel.test(path, data)["frames"] == 5
    params = {"train": TRAIN | {"learning_rate": 1e-9}, "model": SMALL}
    settings = {"train.init": str(path)}
    run = trainkeel.train(params, data=data, steps=2, settings=settings, out=tmp_path / "run").out
    tuned = trainkeel.load(run)
    assert (tuned.config.gelu_form, tuned.config.norm_epsilon) == ("exact", 1e-4)
    weight = tuned.heads[0].stages[-1].body[0].weight
    torch.testing.assert_close(weight, reference.state["heads_cov.0.0.conv.weight"][..., 0])


def test_weights_and_params_must_be_one_models(tmp_path):
    state = Reference().state
    path = saved(tmp_path, state | {"heads_gene.0.0.conv.bias": torch.ones(1)})
    with pytest.raises(InputError, match=r"heads_gene\.0\.0\.conv\.bias is left over"):
        trainkeel.load(path)
    path = saved(tmp_path, state | {"trunk.0.conv.bias": torch.full([6], torch.nan)})
    with pytest.raises(InputError, match=r"trunk\.0\.conv\.bias holds NaN"):
        trainkeel.load(path)
    saved(tmp_path, state, {"trunk": [{"name": "conv_dna"}]})
    with pytest.raises(InputError, match="from Baskerville's PyTorch version, but"):
        trainkeel.load(path)
    (tmp_path / "params.json").unlink()
    with pytest.raises(InputError, match=r"no params\.json beside it or one folder up"):
        trainkeel.load(path)


@pytest.mark.parametrize(
    ("number", "changes", "message"),
    [
        (3, {"name": "HydraTower"}, r"model.trunk.3 \(HydraTower\): it is a state-space layer"),
        (3, {"type": ""}, "without type 'enformer' it has attention with biases"),
        (3, {"gated": "headwise"}, "with gated it has a gate"),
        (3, {"norm_type": "rms"}, "norm_type is 'rms', but only layer"),
        (4, {"type": "v2"}, "second form of the U-net"),
        (4, {"skip_match": True}, "with skip_match it adds the earlier tensor without"),
        (4, {"unet_channels": [12, 10]}, "no ConvTower before it has 10 channels at length 32"),
        (1, {"norm_type": "batch_sp"}, "one set of statistics for all species"),
        (1, {"residual_pad": True}, "with residual_pad"),
        (1, {"in_channels": 7}, "takes 7 channels, but gets 6"),
        (1, {"act_func": "silo"}, "Did you mean 'silu'"),
        (1, {"kernel": 3}, "unknown key 'kernel'"),
        (0, {"pool_size": 3}, "padded on the right alone"),
        (0, {"name": "Conv1D"}, "not supported. .*ConvDNA"),
        (
            None,
            {"trunk": [*MODEL["trunk"], TOWER | {"in_channels": 12}]},
            "it follows a U-net block",
        ),
        (None, {"heads_gene": [{}]}, "model.heads_gene: heads that sum the bins of each gene"),
        (None, {"pretrained_model": "a.pth"}, "give --init"),
    ],
)
def test_what_we_cannot_compute_is_refused_with_its_cause(number, changes, message):
    model = deepcopy(MODEL)
    (model if number is None else model["trunk"][number]).update(changes)
    with pytest.raises(InputError, match=message):
        assemble({"train": TRAIN, "model": model}, {})


def test_the_defaults_are_the_successors():
    config = assemble({"train": TRAIN | {"num_workers": 4}, "model": SMALL}, {})
    optimizer = config.optimizer
    assert (optimizer.name, optimizer.convention, optimizer.epsilon) == ("adam", "pytorch", 1e-8)
    assert (optimizer.clip_global_norm, config.schedule.name) == (1000, "constant")
    assert (config.augment.rc, config.augment.shift, config.train.patience) == (True, 1, None)


def test_its_train_section_is_translated_and_set_takes_its_keys(caplog):
    rates = {"schedule": "cosine", "learning_rate_max": 0.1, "learning_rate_min": 0.001}
    train = TRAIN | rates | {"optimizer": "adamw", "weight_decay": 0.01, "mix_dtype": "bfloat16"}
    config = assemble({"train": train, "model": SMALL}, {"train.beta2": 0.9, "train.patience": 2})
    assert (config.optimizer.lr, config.schedule.final_lr, config.optimizer.beta2) == (
        0.1,
        1e-3,
        0.9,
    )
    assert (config.train.mixed_precision, config.train.patience) == ("bfloat16", 3)
    assert "applies to the biases too" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"schedule": "free"}, "schedule-free AdamW is not supported"),
        ({"loss": "mlm"}, "train.loss is 'mlm'"),
        ({"species_weights": [1, 2]}, "train.species_weights is not supported"),
        ({"adam_beta1": 0.5}, "unknown key 'train.adam_beta1'"),
        ({"learning_rate_min": 0.1}, "go together"),
    ],
)
def test_refused_training(changes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        assemble({"train": TRAIN | changes, "model": SMALL}, {})


def test_the_page_has_every_key():
    page = (Path(__file__).parents[4] / "docs/baskerville.md").read_text(encoding="utf-8")
    keys = [*successor._Train.model_fields, *successor._UNSUPPORTED]
    assert [key for key in keys if f"`{key}`" not in page] == []
