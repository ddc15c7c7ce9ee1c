"""What differs between the models of structures, and the task for each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainkeel.api.models import build
from trainkeel.atoms import isolated
from trainkeel.atoms.compositions import Composition, as_counts
from trainkeel.atoms.config import LossConfig
from trainkeel.atoms.models import deeppot_anchor, deeppot_setup, graph_setup
from trainkeel.atoms.models.compiled import Compiler
from trainkeel.atoms.models.deeppot_tuner import SplineTuner
from trainkeel.atoms.models.model import AtomicModel
from trainkeel.atoms.models.potential import Potential
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.potential_task import PotentialTask
from trainkeel.atoms.property_task import PropertyTask
from trainkeel.atoms.statistics import composition, sample_for_offsets
from trainkeel.atoms.structures import Structures
from trainkeel.atoms.task import AtomsTask, Split, Tuner
from trainkeel.base.settings import parse


@dataclass(frozen=True)
class Family:
    #: (config, training data, neighbours, the start's config) -> the config in full, and findings
    resolve: Callable[..., tuple[Any, list]]
    #: (model, training data, neighbours, seed): fits what is fixed before step 1
    fit: Callable[..., None]
    #: (potential, training data, neighbours) -> the owner of its fast path
    tuner: Callable[..., Tuner]
    #: (potential, some bound frames): readies it for isolated atoms
    anchor: Callable[..., None] | None = None


_GRAPH_NETS = Family(graph_setup.resolve, graph_setup.fit, Compiler)
FAMILIES = {
    "deeppot": Family(deeppot_setup.resolve, deeppot_setup.fit, SplineTuner, deeppot_anchor.anchor),
    "m3gnet": _GRAPH_NETS,
    "megnet": _GRAPH_NETS,
}


def fresh_model(
    section: Any, train: Structures, neighbours: NeighbourCache, seed: int
) -> AtomicModel:
    """A model with random weights, and with all that is fitted to the data before step 1."""
    model = build(without_isolated_atoms(section), seed)
    if not getattr(section, "isolated_atoms", None):
        FAMILIES[section.name].fit(model, train, neighbours, seed)
        return model
    bound = isolated.bound(train, section.reach)
    FAMILIES[section.name].fit(model, bound, neighbours, seed)
    return anchored(model, section, sample_for_offsets(bound, neighbours, seed), [])


def without_isolated_atoms(section: Any) -> Any:
    has_any = getattr(section, "isolated_atoms", None)
    return section.model_copy(update={"isolated_atoms": None}) if has_any else section


def anchored(
    plain: AtomicModel, section: Any, sample: Structures, settled: Sequence[Composition] | None
) -> AtomicModel:
    """The model of `section`, from one that is the same but has no isolated atoms.

    The energies of the `settled` compositions stay as they are. None stands for all.
    """
    if not getattr(section, "isolated_atoms", None):
        return plain
    model = build(section)
    model.load_state_dict(plain.state_dict())
    known = [{name: 1} for name in plain.elements] if settled is None else settled
    assert isinstance(model, Potential)
    counts = composition(sample, model.elements)
    isolated.share_binding(model, counts, as_counts(known, model.elements))
    if anchor := FAMILIES[section.name].anchor:
        anchor(model, sample)
    return model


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
