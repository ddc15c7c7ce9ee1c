"""Baskerville's params.json and Keras weights."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from trainkeel.base.documents import read_document
from trainkeel.base.errors import InputError
from trainkeel.base.record import Record
from trainkeel.base.settings import Layer, Tree, lookup, parse
from trainkeel.families.seqnn.config import SeqNNConfig
from trainkeel.families.seqnn.model import SeqNN
from trainkeel.families.seqnn.upstream import params as baskerville
from trainkeel.families.seqnn.upstream.weights import is_keras_seqnn, last_width, load_keras
from trainkeel.genome.tracks import Tracks
from trainkeel.registry.layers import put_over, split_off, take
from trainkeel.registry.model import Loaded, Model
from trainkeel.registry.sections import ModelSection
from trainkeel.registry.spec import Translation, Upstream

#: With loss scaling, Baskerville's Adam has this larger epsilon.
_SCALED_EPSILON = 1e-4


class Baskerville(Upstream):
    """Reads the configs and the weights of Baskerville, SeqNN's original program."""

    takes_params = True
    sidecars: ClassVar = {
        "*.hdf5": ("params.json",),
        "*.h5": ("params.json",),
        "*targets*": ("statistics.json", "targets.txt", "sequences.bed", "tfrecords"),
    }

    def translate(self, document: Tree, settings: Layer, source: str) -> Translation | None:
        if lookup(document, "model.rnn_type"):
            raise InputError(
                f"{source} is for Saluki, a recurrent network of RNA, which is not supported. "
                "Give the params of a SeqNN, which have model.trunk."
            )
        if not baskerville.is_baskerville_params(document):
            return None
        put_over(document, take(settings, baskerville.is_baskerville_key))
        tree = baskerville.translate(document, source)
        implied = split_off(tree, baskerville.unwritten_keys(document))
        is_keras = (implied | settings).get("optimizer.convention") == "keras"
        is_scaled = settings.get("train.mixed_precision") == "float16"
        if is_keras and is_scaled and "optimizer.epsilon" in implied:
            implied["optimizer.epsilon"] = _SCALED_EPSILON
        return Translation(tree, implied)

    def owns(self, path: Path) -> bool:
        return is_keras_seqnn(path)

    def load(self, path: Path, params: Path | None, head: int | None) -> Loaded[Model]:
        return Loaded(_load_with_params(path, params, head), path, is_one_head=True)

    def load_for_finetune(
        self, path: Path, params: Path | None, config: ModelSection
    ) -> Loaded[Model]:
        if params or not isinstance(config, SeqNNConfig):
            return Loaded(_load_with_params(path, params, None, first_fit=True), path)
        # The new run's config gives the layers, but its heads need not be the file's.
        heads = config.heads | {"of the file": {"name": "final", "units": last_width(path)}}
        with_old = parse(SeqNNConfig, dict(config) | {"heads": heads}, "model")
        return Loaded(load_keras(path, with_old, first_fit=True).model, path)


def _load_with_params(
    path: Path, params: Path | None, head: int | None, first_fit: bool = False
) -> SeqNN:
    """Load the model, with its loss and its strand pairs in its record."""
    if params is None:
        params = path.with_name("params.json")
        if not params.exists():
            raise InputError(f"{path} has no params.json beside it. Name that file with --params.")
    if not baskerville.is_baskerville_params(tree := read_document(params)):
        raise InputError(f"{params} is not a Baskerville params.json: it has no model.trunk.")
    config = parse(SeqNNConfig, baskerville.from_baskerville(tree["model"]), f"{params}, in model")
    loaded = load_keras(path, config, head, first_fit=first_fit)
    heads = []
    if loaded.model.heads:
        tracks = Tracks.unnamed(loaded.model.output_shape()[1])
        if len(pairs := tuple(loaded.strand_pair or ())) == len(tracks):
            tracks = replace(tracks, strand_pair=pairs)
        heads.append(tracks.to_dict())
    loaded.model.record = Record(tracks=heads, loss=baskerville.loss_section(tree, str(params)))
    return loaded.model
