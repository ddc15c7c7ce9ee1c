"""The base class for a family whose upstream program is DeePMD-kit."""

from collections.abc import Mapping
from copy import deepcopy
from typing import ClassVar

from trainkeel.atoms.config import LossConfig
from trainkeel.atoms.deepmd import translation
from trainkeel.atoms.deepmd.keys import Input
from trainkeel.atoms.deepmd.layout import spellings
from trainkeel.atoms.nn.config import ModelConfig
from trainkeel.base.settings import Layer, Section, Tree, lookup
from trainkeel.optim.config import OptimizerConfig
from trainkeel.registry.layers import put_over, split_off, take
from trainkeel.registry.spec import Translation, Upstream

#: For each section, keys that a DeePMD-kit input has and that no other config has.
_MARKERS = {
    "model": ("descriptor", "fitting_net", "model_dict"),
    "training": ("training_data", "systems", "numb_steps", "stop_batch"),
}


def is_deepmd_input(document: Tree) -> bool:
    """Tell whether a parsed config is a DeePMD-kit input, of any version."""
    return "sel_a" in document or any(
        isinstance(document.get(name), Mapping) and document[name].keys() & markers
        for name, markers in _MARKERS.items()
    )


class DeePMDUpstream(Upstream):
    """Translates a DeePMD-kit input. A subclass names the two classes of its `model` section."""

    #: The keys of the input, with those of the family's `model` section.
    config_schema: ClassVar[type[Input]]
    #: trainkeel's `model` section for the family.
    model_section: ClassVar[type[ModelConfig]]
    rival_keys = (
        (*spellings(Input, "training.numb_steps"), *spellings(Input, "training.numb_epoch")),
        ("learning_rate.stop_lr", "learning_rate.stop_lr_ratio"),
        ("learning_rate.warmup_steps", "learning_rate.warmup_ratio"),
    )

    def translate(self, document: Tree, settings: Layer, source: str) -> Translation | None:
        if not is_deepmd_input(document):
            return None
        own = {key: value for key, value in settings.items() if self.is_deepmd_key(key)}
        document = deepcopy(document)  # another family may have to read it
        displaced = put_over(document, self._respell(own, document))
        named = settings.get("model.name", settings.get("model"))
        if not self.builds(document.get("model"), named):
            return None
        take(settings, own.__contains__)
        tree = translation.translate(self.config_schema, document, source)
        implied = split_off(tree, translation.unwritten_keys(document))
        return Translation(tree, implied, displaced, uses_recipe=False)

    def builds(self, section: object, named: object) -> bool:
        """Tell whether this family is the one for a `model` section, and any `--model`."""
        return True

    def is_deepmd_key(self, dotted_key: str) -> bool:
        """Tell whether a key is DeePMD-kit's and not trainkeel's, and so is set in the input."""
        section, name, *_ = [*dotted_key.split("."), ""]
        shared: dict[str, type[Section]]
        shared = {"model": self.model_section, "loss": LossConfig, "optimizer": OptimizerConfig}
        if section not in shared:
            return section in self.config_schema.known_keys()
        upstream = self.config_schema.subsections().get(section)  # a hosted one has any keys
        is_known = name in upstream.known_keys() if upstream else bool(name)
        return is_known and name not in shared[section].model_fields

    def _respell(self, settings: Layer, document: Tree) -> Layer:
        """Rename keys to the spelling that the document has, so that they replace its values."""
        renamed: Layer = {}
        for key, value in settings.items():
            names = spellings(self.config_schema, key)
            present = [name for name in names if lookup(document, name, ...) is not ...]
            renamed |= dict.fromkeys(present or [key], value)
        return renamed
