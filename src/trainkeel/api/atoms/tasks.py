"""What differs between the models of structures, and the task for each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from trainkeel.atoms.config import LossConfig
from trainkeel.atoms.models import deeppot_setup, graph_setup
from trainkeel.atoms.models.compiled import Compiler
from trainkeel.atoms.models.deeppot_tuner import SplineTuner
from trainkeel.atoms.models.model import AtomicModel
from trainkeel.atoms.models.potential import Potential
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.potential_task import PotentialTask
from trainkeel.atoms.property_task import PropertyTask
from trainkeel.atoms.task import AtomsTask, Split, Tuner
from trainkeel.base.settings import parse


@dataclass(frozen=True)
class Family:
    #: (config, training data, neighbours) -> the config with nothing left to count, and findings
    resolve: Callable[..., tuple[Any, list]]
    #: (model, training data, neighbours, seed): fits what is fixed before step 1
    fit: Callable[..., None]
    #: (potential, training data, neighbours) -> the owner of its fast path
    tuner: Callable[..., Tuner]


_GRAPH_NETS = Family(graph_setup.resolve, graph_setup.fit, Compiler)
FAMILIES = {
    "deeppot": Family(deeppot_setup.resolve, deeppot_setup.fit, SplineTuner),
    "m3gnet": _GRAPH_NETS,
    "megnet": _GRAPH_NETS,
}


def task_for(
    model: AtomicModel,
    train: Split,
    valid: Split | None,
    neighbours: NeighbourCache,
    **settings: Any,
) -> AtomsTask:
    if not isinstance(model, Potential):
        return PropertyTask(model, train, valid, neighbours=neighbours, **settings)
    tuner = FAMILIES[model.config.name].tuner(model, train.frames, neighbours)
    return PotentialTask(model, train, valid, neighbours=neighbours, tuner=tuner, **settings)


def task_from_bundle(model: AtomicModel, bundle: Mapping[str, Any]) -> AtomsTask:
    batch, loss = (
        Split.of(AtomsTask.unpack(bundle["batch"])),
        parse(LossConfig, bundle["loss"], "bundle"),
    )
    return task_for(model, batch, None, NeighbourCache(model.config.reach), loss=loss)
