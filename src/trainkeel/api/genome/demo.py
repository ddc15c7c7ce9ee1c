"""A small net finds motifs that are planted in random DNA."""

from pathlib import Path

from trainkeel.api.requests import Demo
from trainkeel.genome import planted

_SETTINGS = {
    "model.seq_length": planted.GEOMETRY.seq_length,
    "model.activation": "gelu",
    "model.norm_type": "batch",
    "model.bn_momentum": 0.9,
    "model.trunk": [
        {"name": "conv_dna", "filters": 48, "kernel_size": 9, "pool_size": 32},
        {"name": "conv_nac", "filters": 32, "kernel_size": 3},
    ],
    "model.heads.planted": {
        "name": "final",
        "units": len(planted.TRACKS),
        "activation": "softplus",
    },
    "augment.rc": True,
    "train.batch_size": 8,
    "train.epochs": 10,
    "train.validate_every": 96,
    "optimizer.lr": 10.0,
    "schedule.name": "cosine",
    "schedule.final_lr": 1e-4,
    "log.every": 96,
}


def demo(model: str, scratch: Path, folder: Path) -> Demo:
    """Write the data in `scratch`. The settings name it as if it were in `folder`."""
    accidents = planted.write_data(scratch)
    settings = _SETTINGS | {"data.train": [str(folder)], "data.cache": str(folder / "cache")}
    about = "Three motifs are planted in random DNA, and drive the counts of four tracks."
    verdict = "mean Pearson r {pearsonr:.3f} and R² {r2:.3f}; predicting the mean gives 0 for both"
    return Demo(about, settings, str(folder), accidents, verdict)
