"""Each model's whole config."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from trainkeel.atoms.config import DataConfig, LossConfig, Names
from trainkeel.atoms.models.deeppot_config import DeepPotConfig
from trainkeel.atoms.models.graph_config import M3GNetConfig, MEGNetConfig
from trainkeel.base.errors import InputError, suggest
from trainkeel.base.settings import Section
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
    allow: Names = Field([])
    """Codes of findings to override (`--allow`): no refusal, and nothing dropped or masked."""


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


def known_name(name: Any) -> str:
    if not isinstance(name, str) or name not in CONFIGS:
        raise InputError(f"there is no model {name!r}. {suggest(str(name), CONFIGS)}")
    return name


def config_class(model: Mapping[str, Any]) -> type[Config]:
    return _Bare if model == {"name": "seqnn"} else CONFIGS[model["name"]]
