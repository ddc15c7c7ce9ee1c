"""DeePMD-kit's inputs and model files, for the models that need its package."""

from pathlib import Path

from trainkeel.atoms.deepmd.kinds import needs_package
from trainkeel.atoms.deepmd.model_files import recorded_section
from trainkeel.atoms.deepmd.upstream import DeePMDUpstream
from trainkeel.families.deepmd.config import DeePMDConfig
from trainkeel.families.deepmd.upstream import exporting, weights
from trainkeel.families.deepmd.upstream.keys import HostedInput
from trainkeel.registry.model import Loaded, Model


class DeePMDFiles(DeePMDUpstream):
    """Reads the inputs and models that are no plain DeepPot-SE, and exports to DeePMD-kit."""

    config_schema = HostedInput
    model_section = DeePMDConfig
    export_formats = ("deepmd",)
    export = staticmethod(exporting.export)

    def builds(self, section: object, named: object) -> bool:
        return named == "deepmd" if named else needs_package(section)

    def owns(self, path: Path) -> bool:
        section = recorded_section(path)
        return bool(section and ("model_dict" in section or needs_package(section)))

    def load(self, path: Path, params: Path | None, head: int | None) -> Loaded[Model]:
        return Loaded(weights.load(path, None), path)

    def load_head(self, path: Path, head: str) -> Loaded[Model]:
        return Loaded(weights.load(path, head), path)
