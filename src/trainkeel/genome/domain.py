"""What the commands do for models of genomes."""

from collections.abc import Callable, Mapping

from trainkeel.base.settings import Layer, Tree, lookup
from trainkeel.base.sniffing import file_kind
from trainkeel.genome.audit.runs import audit
from trainkeel.genome.codes import CODES
from trainkeel.genome.config import GenomeConfig
from trainkeel.genome.demo import demo
from trainkeel.genome.evaluate.predicting import predict, write_predictions
from trainkeel.genome.evaluate.scoring import score
from trainkeel.genome.losses import LOSS_OPTIONS, READS
from trainkeel.genome.model import TrackModel
from trainkeel.genome.prepare.data import prepare, task_from_bundle
from trainkeel.registry.domain import Domain
from trainkeel.registry.spec import Kind


class GenomeDomain(Domain[GenomeConfig, TrackModel]):
    """Trains, tests and runs any `TrackModel`."""

    config = GenomeConfig
    codes = CODES

    prepare = staticmethod(prepare)
    task_from_bundle = staticmethod(task_from_bundle)
    demo = staticmethod(demo)
    audit = staticmethod(audit)
    score = staticmethod(score)
    predict = staticmethod(predict)
    write_predictions = staticmethod(write_predictions)

    def kind_of_task(self, tree: Tree) -> Kind | None:
        data = lookup(tree, "data.train")
        first = data[0] if isinstance(data, list | tuple) and data else data
        is_tracks = isinstance(first, str) and file_kind(first, ["tracks"])
        return "tracks" if is_tracks or isinstance(first, Mapping) else None

    def fold_settings(self, fold: int, folds: int) -> Layer:
        """The data brings its own folds, of which the first so many are run."""
        return {"data.fold": fold}

    def own_data(self, config: GenomeConfig) -> tuple[list[str], Layer]:
        settings: Layer = {"train.device": config.train.device, "check.allow": config.check.allow}
        return [source.path for source in config.data.sources], settings

    def unread_keys(self, value: Callable[[str], object]) -> dict[str, str]:
        kind = str(value("loss.kind"))
        unread = [key for key in LOSS_OPTIONS if key not in READS.get(kind, LOSS_OPTIONS)]
        if kind != "poisson_mn":
            unread.append("lopsided_weights")
        return {f"loss.{key}": f"with the loss '{kind}'" for key in unread}

    def describe(self, model: TrackModel) -> Tree:
        facts: Tree = {"tracks": [head.get("identifiers") for head in model.record.tracks] or None}
        adapter = model.config.adapter_in_trunk().adapter
        return facts | ({"adapter": adapter} if adapter else {})


DOMAIN = GenomeDomain()
