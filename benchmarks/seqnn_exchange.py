"""Hold SeqNN's exports and imports against Baskerville and borzoi-pytorch themselves.

    PYTHONPATH=baskerville/src python benchmarks/seqnn_exchange.py \
        --baskerville TF_ENV/bin/python --borzoi-pytorch ENV/bin/python [--small]

Every tensor is random, the norms' statistics and the layers that start at zero included. Each line
has the largest difference, the largest prediction, and their ratio, which has to be below 1e-4.
With Borzoi at full size, it takes about 12 minutes of one core.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import trainkeel
from trainkeel.families.seqnn import SPEC, SeqNN
from trainkeel.families.seqnn.upstream.borzoi_pytorch import network
from trainkeel.registry.models import open_model

PEERS = Path(__file__).parent / "peers"
TOLERANCE = 1e-4

FIRST = {"name": "conv_dna", "filters": 8, "pool_size": 2}
TOWER = {"name": "res_tower", "filters_init": 8, "filters_mult": 1, "kernel_size": 3, "repeat": 3}
VALID = {"kernel_size": 4, "pool_size": 3, "padding": "valid"}
ATTENTION = {"name": "transformer", "key_size": 4, "heads": 2}
#: Trunks for 1,024 bases. Equal widths are on purpose: layers in a wrong order would still load.
SMALL = {
    "dense blocks": [
        FIRST,
        {"name": "dense_block", "residual": True, "activation_end": "tanh"},
        {"name": "dense_block", "units": 6, "norm_type": None},
        {"name": "dense_block", "units": 12, "flatten": True, "dropout": 0.2},
    ],
    "wheeze_excite": [FIRST, *({"name": "wheeze_excite", "pool_size": n} for n in (9, 129))],
    "valid padding": [
        {"name": "conv_nac", "filters": 8, "norm_type": None, **VALID},
        {"name": "conv_block", **VALID},
        {"name": "conv_dna", **VALID, "pool_size": 2},
        TOWER | {"repeat": 1, "padding": "valid", "dilation_rate": 2},
        {"name": "conv_nac", **VALID, "pool_size": 1, "stride": 2, "conv_type": "separable"},
    ],
    "U-nets": [
        FIRST,
        TOWER | {"repeat": 5},
        {"name": "unet_conv", "upsample_conv": True},
        {"name": "unet_conv"},
        {"name": "unet_conv", "upsample_conv": True, "activation": "linear"},
        {"name": "unet_conv", "upsample_conv": True, "norm_type": None},
        {"name": "unet_conv", "activation": "linear", "norm_type": "layer", "dropout": 0.1},
    ],
    "other layers": [
        FIRST | {"residual": True, "pool_type": "softmax"},
        {"name": "conv_tower", "filters_init": 8, "filters_end": 8, "repeat": 2, "pool_size": 2},
        {"name": "dilated_residual", "filters": 8, "repeat": 2, "norm_type": None},
        ATTENTION | {"qkv_width": 3},
        ATTENTION | {"num_position_features": 0},
        {"name": "Cropping1D", "cropping": [1, 2]},
    ],
}
ADAPTED = [
    FIRST,
    TOWER,
    {"name": "conv_block", "residual": True, "dropout": 0.1},
    *[ATTENTION | {"dropout": 0.2}] * 2,
    {"name": "unet_conv", "upsample_conv": True},
    {"name": "conv_nac"},
]


def small(trunk: list[dict], **keys: object) -> SeqNN:
    heads = {name: {"name": "final", "units": 3, "activation": "softplus"} for name in "ba"}
    shared = {"activation": "gelu", "norm_type": "batch", "l1_scale": 1e-6}
    return randomised(SeqNN({"seq_length": 1024, "trunk": trunk, "heads": heads} | shared | keys))


def randomised(model: SeqNN) -> SeqNN:
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and name.endswith(("weight", "running_var")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.ndim == 1:
            tensor.normal_(0, 0.1)
        elif tensor.ndim in (2, 3):
            tensor.normal_(0, tensor[0].numel() ** -0.5)
    return model.eval()


def with_bases(folder: Path, bases: torch.Tensor) -> Path:
    folder.mkdir()
    np.save(folder / "bases.npy", bases.numpy())
    return folder


def export(model: SeqNN, format_name: str, out: Path) -> None:
    exported = SPEC.upstream.exporter(format_name)(model, "the model", out, ())
    for name, content in {out.name: exported.content, **exported.beside}.items():
        out.with_name(name).write_bytes(content)


def predictions(model: SeqNN, bases: torch.Tensor) -> list[np.ndarray]:
    model.fast = True
    return [model(bases, head).numpy() for head in range(len(model.heads))]


def agrees(title: str, ours: list[np.ndarray], folder: Path) -> bool:
    ratios = []
    for head, found in enumerate(ours):
        theirs = np.load(folder / f"theirs{head}.npy")
        assert found.shape == theirs.shape, (found.shape, theirs.shape)
        gap, largest = np.abs(found - theirs).max(), np.abs(theirs).max()
        ratios.append(gap / largest)
        print(f"{title}, head {head} {found.shape}: {gap:.1e} of {largest:.3g}, {ratios[-1]:.1e}")
    return all(ratio < TOLERANCE for ratio in ratios)


def comes_back(model: SeqNN, folder: Path) -> bool:
    """Tell whether we read what Baskerville saves as the very tensors that we gave it."""
    read = open_model(folder / "saved0.h5", head=0).model.state_dict()
    given = model.merged().state_dict()
    wrong = [key for key, tensor in read.items() if not tensor.equal(given[key])]
    print(f"  saved by Baskerville and read back: {len(wrong)} of {len(read)} tensors differ")
    return not wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baskerville", metavar="PYTHON")
    parser.add_argument("--borzoi-pytorch", metavar="PYTHON")
    parser.add_argument("--small", action="store_true", help="leave out Borzoi at full size")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    models = {title: small(trunk) for title, trunk in SMALL.items()}
    for adapter in ("houlsby", "houlsby_se", "lora_full", "locon", "ia3"):
        models[adapter] = small(ADAPTED, adapter=adapter, adapter_latent=5, conv_select=2)
    if not arguments.small:
        config = network.config_of(network.Settings(), network.TRACKS, "Borzoi")
        models["Borzoi"] = randomised(SeqNN(config))
    bases = {
        title: torch.randint(5, (1, model.config.seq_length), dtype=torch.uint8)
        for title, model in models.items()
    }
    ours = {title: predictions(model, bases[title]) for title, model in models.items()}
    passed = []
    with tempfile.TemporaryDirectory() as scratch:
        if python := arguments.baskerville:
            folders = {title: with_bases(Path(scratch, title), bases[title]) for title in models}
            for title, folder in folders.items():
                export(models[title], "keras", folder / "model.h5")
            subprocess.run(
                [python, PEERS / "baskerville_predict.py", *folders.values()], check=True
            )
            for title, folder in folders.items():
                passed.append(agrees(f"{title} in Baskerville", ours[title], folder))
                passed.append(comes_back(models[title], folder))
        if (python := arguments.borzoi_pytorch) and not arguments.small:
            sent, received = (with_bases(Path(scratch, n), bases["Borzoi"]) for n in ("out", "in"))
            export(models.pop("Borzoi"), "borzoi-pytorch", sent / network.WEIGHTS)
            subprocess.run(
                [python, PEERS / "borzoi_pytorch_predict.py", sent, received], check=True
            )
            passed.append(agrees("Borzoi in borzoi-pytorch", ours["Borzoi"], sent))
            found = predictions(trainkeel.load(received), bases["Borzoi"])
            passed.append(agrees("Borzoi from borzoi-pytorch", found, received))
    sys.exit(not (passed and all(passed)))


if __name__ == "__main__":
    main()
