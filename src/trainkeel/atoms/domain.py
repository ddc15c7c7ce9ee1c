"""What the commands do for models of structures."""

from collections.abc import Callable
from typing import cast

from trainkeel.atoms import targets
from trainkeel.atoms.audit.runs import audit
from trainkeel.atoms.checks.codes import CODES
from trainkeel.atoms.demo import demo
from trainkeel.atoms.evaluate.describing import describe
from trainkeel.atoms.evaluate.new_data import READING_KEYS
from trainkeel.atoms.evaluate.predicting import predict, write_predictions
from trainkeel.atoms.evaluate.scoring import score
from trainkeel.atoms.nn.config import PotentialConfig
from trainkeel.atoms.nn.fidelities import MultiFidelity
from trainkeel.atoms.nn.model import AtomicModel
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.prepare.data import follow
from trainkeel.atoms.prepare.pipeline import prepare
from trainkeel.atoms.prepare.tasks import task_from_bundle
from trainkeel.atoms.run_config import AtomsConfig
from trainkeel.base.settings import Layer, Tree, lookup
from trainkeel.registry import catalog
from trainkeel.registry.domain import Domain, StartLoader
from trainkeel.registry.layers import as_layer
from trainkeel.registry.model import Model
from trainkeel.registry.sections import ModelSection
from trainkeel.registry.spec import ModelSpec

#: The labels of a potential, which a property model does not inherit.
_LABEL_KEYS = [f"data.keys.{label}" for label in ("energy", "forces", "stress", "virial")]
_REPLAY_KEYS = [f"data.replay.{key}" for key in ("share", "frames", "relabel", "fidelity")]


class AtomsDomain(Domain[AtomsConfig, AtomicModel]):
    """Prepares, tests and runs potentials and property models."""

    config = AtomsConfig
    codes = CODES

    kind_of_task = staticmethod(targets.kind_of_task)
    prepare = staticmethod(prepare)
    follow = staticmethod(follow)
    task_from_bundle = staticmethod(task_from_bundle)
    demo = staticmethod(demo)
    score = staticmethod(score)
    predict = staticmethod(predict)
    write_predictions = staticmethod(write_predictions)
    audit = staticmethod(audit)
    describe = staticmethod(describe)

    def build(self, spec: ModelSpec, section: ModelSection) -> Model:
        if not (isinstance(section, PotentialConfig) and section.fidelities):
            return spec.build(section)
        levels = [spec.build(section.at_fidelity(k)) for k in range(section.fidelities)]
        return MultiFidelity(section, cast(list[Potential], levels))

    def fold_settings(self, fold: int, folds: int) -> Layer:
        return {"data.split.folds": folds, "data.split.fold": fold}

    def own_data(self, config: AtomsConfig) -> tuple[list[str], Layer]:
        given = as_layer(config.model_dump(mode="json", exclude_unset=True))
        settings = {key: value for key, value in given.items() if key.startswith(READING_KEYS)}
        # A fold would flatter the model without the elements that it lacks.
        allowed = [*config.check.allow, "element-untrained"]
        return config.data.train, settings | {"check.allow": allowed}

    def settle_outputs(self, tree: Tree, resumed: Tree | None, start: StartLoader) -> None:
        kinds = catalog.lookup(tree["model"]["name"]).kinds
        if lookup(tree, "train.init") and "property" in kinds:
            model = None if resumed else start()
            if before := lookup(dict(model.config) if model else resumed, "targets"):
                targets.inherit_targets(tree, list(before), kinds)
        targets.settle_targets(tree, self.kind_of_task(tree) if len(kinds) > 1 else kinds[0])

    def inherited(self, tree: Tree, start: StartLoader) -> Layer:
        """A fine-tune inherits how the data is read and split, and any required model setting."""
        if (model := start()) is None:
            return {}
        fields = type(model.config).model_fields
        required = {key for key, field in fields.items() if field.is_required()}
        section = model.config.model_dump(mode="json", include=required)
        layer = as_layer({"data": model.record.data, "model": section})
        # `settle_outputs` has set the targets, in the model's order. New data may add elements.
        skipped = ["data", "model", "data.keys.targets", "data.elements"]
        if tree["model"].get("targets"):
            skipped += _LABEL_KEYS
        return {key: value for key, value in layer.items() if key not in skipped}

    def unread_keys(self, value: Callable[[str], object]) -> dict[str, str]:
        is_intensive = value("model.targets") and not value("model.extensive")
        loss = value("loss.kind")
        conditions = {
            "loss.huber_delta": (loss != "huber", f"with the loss '{loss}'"),
            "loss.relative_forces": (value("model.targets"), "on a property"),
            "loss.stress_unit": (value("model.targets"), "on a property"),
            **dict.fromkeys(_REPLAY_KEYS, (not value("data.replay.files"), "without --replay")),
            "loss.kind": (value("model.classify"), "on a classifier, which has the cross-entropy"),
            "model.readout": (not is_intensive, "on a model that adds up its atoms"),
            "data.system_weights": (not value("data.by_system"), "without data.by_system: true"),
            "data.rare_repeats": (value("data.by_system"), "with data.by_system: true"),
            "data.split.fold": (not value("data.split.folds"), "without data.split.folds"),
            "data.valid_fraction": (value("data.valid"), "beside data.valid"),
        }
        return {key: reason for key, (is_unread, reason) in conditions.items() if is_unread}


DOMAIN = AtomsDomain()
