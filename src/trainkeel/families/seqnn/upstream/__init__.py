"""The params and weights of Baskerville, of its PyTorch successor and of borzoi-pytorch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from trainkeel.base.documents import read_document
from trainkeel.base.errors import InputError
from trainkeel.base.record import Record
from trainkeel.base.settings import Layer, Tree, lookup, parse
from trainkeel.base.words import listing
from trainkeel.families.seqnn.config import SeqNNConfig
from trainkeel.families.seqnn.model import SeqNN
from trainkeel.families.seqnn.upstream import keras_export
from trainkeel.families.seqnn.upstream import params as baskerville
from trainkeel.families.seqnn.upstream.borzoi_pytorch import exporting as borzoi_export
from trainkeel.families.seqnn.upstream.borzoi_pytorch import weights as borzoi_weights
from trainkeel.families.seqnn.upstream.successor import params as successor
from trainkeel.families.seqnn.upstream.successor import weights as successor_weights
from trainkeel.families.seqnn.upstream.successor.network import is_successor
from trainkeel.families.seqnn.upstream.weights import is_keras_seqnn, last_width, load_keras
from trainkeel.genome.tracks import Tracks
from trainkeel.registry.layers import put_over, split_off, take
from trainkeel.registry.model import Loaded, Model
from trainkeel.registry.sections import ModelSection
from trainkeel.registry.spec import Export, Exporter, Translation, Upstream

#: With loss scaling, Baskerville's Adam has this larger epsilon.
_SCALED_EPSILON = 1e-4
_EXPORTS = {"keras": keras_export.export, "borzoi-pytorch": borzoi_export.export}


class Baskerville(Upstream):
    """The formats of Baskerville, SeqNN's original program, and of the two ports to PyTorch."""

    export_formats = tuple(_EXPORTS)
    takes_params = True
    sidecars: ClassVar = {
        "*.hdf5": ("params.json",),
        "*.h5": ("params.json",),
        "model_*.pth": ("params.json",),
        **dict.fromkeys(borzoi_weights.FILES, ("config.json",)),
        "*targets*": ("statistics.json", "targets.txt", "sequences.bed", "tfrecords", "examples"),
    }

    def translate(self, document: Tree, settings: Layer, source: str) -> Translation | None:
        if lookup(document, "model.rnn_type"):
            raise InputError(
                f"{source} is for Saluki, a recurrent network of RNA, which is not supported. "
                "Give the params of a SeqNN, which have model.trunk."
            )
        if is_successor(document):
            put_over(document, take(settings, successor.is_key))
            tree = successor.translate(document, source)
            return Translation(tree, split_off(tree, successor.unwritten_keys(document)))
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
        return successor_weights.owns(path) or borzoi_weights.owns(path) or is_keras_seqnn(path)

    def load(self, path: Path, params: Path | None, head: int | None) -> Loaded[Model]:
        if successor_weights.owns(path):
            return Loaded(successor_weights.load(path, params), path)
        if borzoi_weights.owns(path):
            if params:
                raise InputError(
                    f"{path} is from borzoi-pytorch, which has no params. Remove --params."
                )
            return Loaded(borzoi_weights.load(path), path)
        return Loaded(_load_with_params(path, params, head), path, is_one_head=True)

    def load_for_finetune(
        self, path: Path, params: Path | None, config: ModelSection
    ) -> Loaded[Model]:
        if not is_keras_seqnn(path):
            return self.load(path, params, None)
        if params or not isinstance(config, SeqNNConfig):
            return Loaded(_load_with_params(path, params, None, first_fit=True), path)
        # The new run's config gives the layers, but its heads need not be the file's.
        heads = config.heads | {"of the file": {"name": "final", "units": last_width(path)}}
        with_old = parse(SeqNNConfig, dict(config) | {"heads": heads}, "model")
        return Loaded(load_keras(path, with_old, first_fit=True).model, path)

    def exporter(self, format_name: str) -> Exporter:
        def export(model: Model, source: str, out: Path, allow: Sequence[str]) -> Export:
            assert isinstance(model, SeqNN)
            if not model.heads:
                raise InputError(f"{source} holds only a trunk. Give it a head with train --init.")
            count, model = len(model.trained_tracks()), model.merged()
            if not (idle := model.config.head_names[count:]):
                return _EXPORTS[format_name](model, source, out)
            exported = _EXPORTS[format_name](model.first_heads(count), source, out)
            warning = f"Left out, as it was given no data to train on: the head {listing(idle)}."
            return replace(exported, warnings=[*exported.warnings, warning])

        return export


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
    if is_successor(tree):
        raise InputError(
            f"{params} is for Baskerville's PyTorch version, but {path} holds Keras weights. "
            "Name the params that it was trained with, with --params."
        )
    config = parse(SeqNNConfig, baskerville.from_baskerville(tree["model"]), f"{params}, in model")
    loaded = load_keras(path, config, head, first_fit=first_fit)
    heads = []
    if loaded.head is not None:
        tracks = Tracks.unnamed(loaded.model.output_shape()[1])
        pairs = loaded.strand_pair or baskerville.strand_pair(tree, loaded.head, str(params))
        if len(pairs) == len(tracks):
            tracks = replace(tracks, strand_pair=tuple(pairs))
        heads.append(tracks.to_dict())
    loaded.model.record = Record(tracks=heads, loss=baskerville.loss_section(tree, str(params)))
    return loaded.model
