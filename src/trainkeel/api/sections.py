"""Each model's whole config, and the defaults that it brings."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from trainkeel.atoms.config import DataConfig, LossConfig
from trainkeel.atoms.models.deeppot_config import DeepPotConfig
from trainkeel.atoms.models.graph_config import M3GNetConfig, MEGNetConfig
from trainkeel.base.errors import InputError, suggest
from trainkeel.base.settings import Section, lookup
from trainkeel.engine.config import EngineConfig
from trainkeel.genome.config import AugmentConfig, GenomeTrainConfig, TransferConfig
from trainkeel.genome.data_config import GenomeDataConfig
from trainkeel.genome.losses import TrackLossConfig
from trainkeel.genome.seqnn.config import SeqNNConfig


class CheckConfig(Section):
    enabled: bool = True
    """Off (`--no-check`), only samples that cannot be used at all are left out."""
    strict: bool = False
    """Refuse the data if any sample has an error."""
    max_left_out: float = Field(0.05, ge=0, le=1)
    """Refuse the data if more than this share of it has errors."""


class Config(EngineConfig):
    model: Any
    data: Any
    loss: Any
    check: CheckConfig = CheckConfig()


class _Atoms(Config):
    data: DataConfig = DataConfig()
    loss: LossConfig = LossConfig()


class _DeepPot(_Atoms):
    model: DeepPotConfig = DeepPotConfig()


class _M3GNet(_Atoms):
    model: M3GNetConfig = M3GNetConfig()


class _MEGNet(_Atoms):
    model: MEGNetConfig = MEGNetConfig()


class _NoLayers(Section):
    name: Literal["seqnn"] = "seqnn"


class GenomeConfig(Config):
    train: GenomeTrainConfig = GenomeTrainConfig()
    data: GenomeDataConfig = GenomeDataConfig()
    loss: TrackLossConfig = TrackLossConfig()
    augment: AugmentConfig = AugmentConfig()
    transfer: TransferConfig = TransferConfig()

    def with_model(self, model: SeqNNConfig) -> "GenomeConfig":
        return _SeqNN(**dict(self) | {"model": model})


class _Bare(GenomeConfig):
    """For checking data, or for a run that takes its layers from `train.init`."""

    model: _NoLayers = _NoLayers()


class _SeqNN(GenomeConfig):
    model: SeqNNConfig


CONFIGS: dict[str, type[Config]] = {
    "deeppot": _DeepPot,
    "m3gnet": _M3GNet,
    "megnet": _MEGNet,
    "seqnn": _SeqNN,
}

_GRAPH_NETS = {
    "train.epochs": 100,
    "train.ema": 0.99,
    "schedule.name": "cosine",
    "schedule.warmup_ratio": 0.03,
}
#: In place of the sections' own defaults, for each kind of run.
DEFAULTS: dict[str, dict[str, Any]] = {
    "m3gnet potential": _GRAPH_NETS
    | {"train.batch_size": 8, "optimizer.lr": 1e-2, "optimizer.clip_global_norm": 10}
    | {"optimizer.beta2": 0.99, "schedule.warmup_ratio": 0.05}
    | {"loss.kind": "huber", "loss.huber_delta": 0.02, "loss.intensive": True},
    "m3gnet property": _GRAPH_NETS
    | {"train.batch_size": 32, "optimizer.lr": 2e-3, "optimizer.clip_global_norm": 10}
    | {"loss.kind": "huber", "loss.huber_delta": 0.1},
    "megnet property": _GRAPH_NETS
    | {"train.batch_size": 32, "optimizer.lr": 2e-3, "optimizer.clip_global_norm": 10}
    | {"loss.kind": "huber", "loss.huber_delta": 0.1},
}
#: A trained graph net is thrown off by the rate that suits a fresh one.
FINE_TUNING_LR = 5e-4
#: A potential's loss, as [start, end]. A term that has no labels drops out.
WEIGHTS = {
    "deeppot": {"energy": (0.02, 1.0), "forces": (1000.0, 1.0), "virial": (0.02, 1.0)},
    "m3gnet": {"energy": (1.0, 1.0), "forces": (1.0, 1.0), "stress": (0.01, 0.01)},
}


def known_name(name: Any) -> str:
    if not isinstance(name, str) or name not in CONFIGS:
        raise InputError(f"there is no model {name!r}. {suggest(str(name), CONFIGS)}")
    return name


def config_class(model: Mapping[str, Any]) -> type[Config]:
    return _Bare if model == {"name": "seqnn"} else CONFIGS[model["name"]]


def defaults_for(tree: Mapping[str, Any]) -> dict[str, Any]:
    model = tree["model"]
    if model["name"] == "seqnn":
        return {"train.validate_every": "epoch"}
    kind = f"{model['name']} {'property' if model.get('targets') else 'potential'}"
    defaults = dict(DEFAULTS.get(kind, {}))
    if defaults and isinstance(tree.get("train"), Mapping) and tree["train"].get("init"):
        defaults["optimizer.lr"] = FINE_TUNING_LR
    if lookup(tree, "optimizer.name") == "sgd":
        defaults.pop("optimizer.beta2", None)
    return defaults
