"""`mace_run_train`'s configs, and MACE's `.model` files."""

from pathlib import Path

from trainkeel.base.settings import Layer, Tree
from trainkeel.families.mace.upstream import model_file, translation
from trainkeel.registry.model import Loaded, Model
from trainkeel.registry.spec import Translation, Upstream
from trainkeel.registry.weight_files import head_contains

#: Keys that such a config has at its top, and that no other config has.
_MARKERS = {"train_file", "r_max", "hidden_irreps", "max_num_epochs", "foundation_model", "heads"}


class MACEFiles(Upstream):
    """Reads MACE's configs and models, and exports to it."""

    export_formats = ("mace",)
    is_pickle = True
    export = staticmethod(model_file.export)

    def translate(self, document: Tree, settings: Layer, source: str) -> Translation | None:
        return (
            translation.translate(document, settings, source) if _MARKERS & set(document) else None
        )

    def owns(self, path: Path) -> bool:
        return head_contains(path, b"mace.modules.")

    def load(self, path: Path, params: Path | None, head: int | None) -> Loaded[Model]:
        return Loaded(model_file.load(path, None), path)

    def load_head(self, path: Path, head: str) -> Loaded[Model]:
        return Loaded(model_file.load(path, head), path)
