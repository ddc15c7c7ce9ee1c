"""Building a model of structures for step 1, and its task."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from trainkeel.atoms.config import DataConfig, LossConfig
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.nn.config import ModelConfig
from trainkeel.atoms.nn.model import AtomicModel
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.offsets import isolated
from trainkeel.atoms.offsets.compositions import Composition, as_counts
from trainkeel.atoms.offsets.fitting import sample_for_offsets
from trainkeel.atoms.structures import Structures
from trainkeel.atoms.training.potential_task import PotentialTask
from trainkeel.atoms.training.property_task import PropertyTask
from trainkeel.atoms.training.replay import Replay, ReplayTask
from trainkeel.atoms.training.task import AtomsTask, Split
from trainkeel.base.settings import Tree, parse
from trainkeel.registry import models


def build_model(config: ModelConfig, seed: int = 0, isolated_atoms: bool = True) -> AtomicModel:
    """Build a model with random weights, with or without the config's isolated atoms."""
    if config.isolated_energies and not isolated_atoms:
        config = config.model_copy(update={"isolated_atoms": None})
    # A model that was given by name alone may lack a required setting, which parsing then names.
    model = models.build(dict(config) if type(config) is ModelConfig else config, seed)
    assert isinstance(model, AtomicModel)
    return model


def fresh_model(
    config: ModelConfig, train: Structures, neighbours: NeighbourCache, seed: int
) -> AtomicModel:
    """Build a model with random weights, and fit to the data all that is fixed before step 1."""
    model = build_model(config, seed, isolated_atoms=False)
    if not config.isolated_energies:
        model.initialise(train, neighbours, seed)
        return model
    bound = isolated.bound(train, config.reach)
    model.initialise(bound, neighbours, seed)
    return add_isolated_atoms(model, config, sample_for_offsets(bound, neighbours, seed), [])


def add_isolated_atoms(
    plain: AtomicModel, config: ModelConfig, sample: Structures, fixed: Sequence[Composition] | None
) -> AtomicModel:
    """Build the model of `config` from one that is the same but has no isolated atoms.

    The energies of the `sample` and of the `fixed` compositions stay. None stands for all.
    """
    if not config.isolated_energies:
        return plain
    model = build_model(config)
    assert isinstance(model, Potential)
    model.load_state_dict(plain.state_dict())
    elements = model.elements
    counts = np.eye(len(elements)) if fixed is None else as_counts(fixed, elements)
    isolated.share_binding(model, np.concatenate([sample.composition(elements), counts]))
    model.anchor(sample)
    return model


def task_for(
    model: AtomicModel,
    train: Split,
    valid: Split | None,
    neighbours: NeighbourCache,
    loss: LossConfig,
    data: DataConfig | None = None,
    replay: Replay | None = None,
) -> AtomsTask:
    """Build the task that suits the model."""
    if not isinstance(model, Potential):
        return PropertyTask(model, train, valid, loss=loss, data=data, neighbours=neighbours)
    replay = replay or Replay()
    fast_path = model.fast_path(train.frames + replay.train, neighbours)
    kind = partial(ReplayTask, replay) if replay.train or replay.valid else PotentialTask
    return kind(
        model, train, valid, loss=loss, data=data, neighbours=neighbours, fast_path=fast_path
    )


def task_from_bundle(model: AtomicModel, bundle: Tree) -> AtomsTask:
    """Build a task whose training data is the batch in an incident's bundle."""
    batch = Split.of(AtomsTask.unpack(bundle["batch"]))
    loss = parse(LossConfig, bundle["loss"], "bundle")
    return task_for(model, batch, None, NeighbourCache(model.config.reach), loss)
