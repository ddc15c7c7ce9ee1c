"""A Baskerville `params.json`, translated into the native config."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from functools import partial
from typing import Annotated

from pydantic import BeforeValidator, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from trainkeel.base.console import log
from trainkeel.base.errors import InputError, suggest
from trainkeel.base.settings import Section, Tree, parse
from trainkeel.base.words import natural
from trainkeel.families.seqnn.upstream import basenji
from trainkeel.families.seqnn.upstream.optimizer import OPTIMIZER_KEYS, optimizer_sections
from trainkeel.genome.losses import LOSS_OPTIONS, READS, LossKind

#: An unknown key this similar to a known one is refused as a typo.
#: Baskerville allows the rest.
_MISSPELT = 0.75
_SECTIONS = ("train", "model", "transfer")
_NO_SHIFT = (None, False, [0])
#: These keys of `model` say nothing about the network.
_ELSEWHERE = (
    *("augment_rc", "augment_shift", "ensemble_rc", "ensemble_shifts", "strand_pair", "verbose"),
    *("target_length", "target_crop", "diagonal_offset", "num_targets"),
)
#: Baskerville's transformer swallows these. Its adapters come from `model.adapter`.
_IDLE_IN_TRANSFORMER = "adapter", "latent"
#: Baskerville takes a null, a 0 or a false in these as not given.
_OPTIONAL = "norm_type", "bn_momentum", "l2_scale", "l1_scale", "kernel_initializer", "padding"


class _Train(Section):
    """Baskerville's `train` keys and their defaults, but for the optimizer's."""

    #: Only training needs it.
    batch_size: PositiveInt | None = None
    #: Every epoch is a full shuffle here, and torchrun decides the number of devices.
    shuffle_buffer: NonNegativeInt = 128
    num_gpu: NonNegativeInt = 1
    train_epochs_min: NonNegativeFloat = 1
    train_epochs_max: PositiveFloat = 10_000
    #: Basenji's name for `train_epochs_max` until May 2020.
    train_epochs: PositiveFloat | None = None
    patience: NonNegativeInt = 20
    loss: Annotated[LossKind, BeforeValidator(lambda name: str(name).lower())] = "poisson"
    spec_weight: NonNegativeFloat = 1
    total_weight: NonNegativeFloat = 1
    weight_range: float = 1
    weight_exp: PositiveInt = 1

    @property
    def epochs(self) -> float:
        """The limit on the epochs. Of its two spellings, the newer one wins."""
        if self.train_epochs is None or "train_epochs_max" in self.model_fields_set:
            return self.train_epochs_max
        return self.train_epochs


class _Document(Section):
    train: _Train  # With this, a message says `train.loss`.


class _Strands(Section):
    strand_pair: list[list[NonNegativeInt]]


_TRAIN_KEYS = (*_Train.model_fields, *OPTIMIZER_KEYS)


def is_baskerville_params(tree: Tree) -> bool:
    """Tell a params.json from a native config, which names its model and has `model.heads`."""
    model = tree.get("model")
    return isinstance(model, Mapping) and "trunk" in model and not model.keys() & {"name", "heads"}


def is_baskerville_key(key: str, train_keys: Collection[str] = _TRAIN_KEYS) -> bool:
    """Tell whether a dotted key of `--set` is one of a params.json with these keys in `train`."""
    section, _, rest = key.partition(".")
    if section == "model":
        return rest.partition(".")[0] not in ("name", "heads")
    return section == "train" and rest in train_keys


def translate(tree: Tree, source: str) -> Tree:
    """Translate a params.json into the native config. `source` names it in messages."""
    for key in sorted(tree.keys() - set(_SECTIONS)):
        if get_close_matches(key, set(_SECTIONS) - tree.keys(), cutoff=_MISSPELT):
            raise InputError(f"{source}: unknown section '{key}'. {suggest(key, _SECTIONS)}")
        log.warning("%s: the section %r is not read, as in Baskerville.", source, key)
    model = from_baskerville(tree["model"])
    train, section = _train(tree, source, _Train.model_fields), tree.get("train", {})
    for key in sorted(section.keys() - set(_TRAIN_KEYS)):
        if get_close_matches(key, _TRAIN_KEYS, cutoff=_MISSPELT):
            raise InputError(f"{source}: unknown key 'train.{key}'. {suggest(key, _TRAIN_KEYS)}")
        log.warning("%s: train.%s is no key of Baskerville's, and has no effect.", source, key)
    require_batch_size(train.batch_size, source)
    if train.train_epochs == train.epochs:
        text = "%s: train.train_epochs limits the run to %g epochs. Today's Basenji ignores it."
        log.info(text, source, train.epochs)
    elif train.train_epochs:
        log.warning("%s: train.train_epochs has no effect beside train_epochs_max.", source)
    if train.num_gpu != 1:
        text = "%s: num_gpu is %d, but it has no effect. Use torchrun for several devices."
        log.warning(text, source, train.num_gpu)
    return {
        "model": model,
        "train": {
            "batch_size": train.batch_size,
            "epochs": train.epochs,
            "min_epochs": train.train_epochs_min,
            "patience": train.patience + 1,  # Baskerville waits one epoch more than it says.
        },
        "loss": loss_section(tree, source),
        "augment": _augment(tree["model"], source),
        "transfer": _transfer(tree.get("transfer") or {}, source),
        **optimizer_sections(section, source),
    }


def from_baskerville(section: Tree) -> Tree:
    """Translate the `model` section. An unknown key is passed on, for `SeqNNConfig` to refuse."""
    section = basenji.with_blocks(basenji.modernised(section), partial(_block, section))
    native: Tree = {"name": "seqnn"}
    heads: Tree = {}
    for key in sorted((str(k) for k in section if str(k).startswith("head")), key=natural):
        if (name := key.removeprefix("head_")) in heads:
            raise InputError(f"model.{key} is the second head called '{name}'. Rename it.")
        heads[name] = section[key]
    for key, value in section.items():
        is_unset = key in _OPTIONAL and value in (None, 0)
        if not (is_unset or key in _ELSEWHERE or str(key).startswith("head")):
            native["conv_latent" if key == "se_rank" else key] = value
    if native.get("padding") == "valid":  # The blocks have taken it.
        del native["padding"]
    return native | {"heads": heads}


def _block(model: Tree, block: Tree) -> Tree:
    name = str(block.get("name"))
    if name.startswith("transformer"):
        block = {key: value for key, value in block.items() if key not in _IDLE_IN_TRANSFORMER}
    inherits_padding = model.get("padding") == "valid" and name.islower()
    return {"padding": "valid"} | block if inherits_padding else block


def unwritten_keys(tree: Tree) -> list[str]:
    """List the keys of the translation that hold Baskerville's defaults, not the user's values."""
    optional = {"momentum": "optimizer.momentum", "decay_rate": "schedule.decay_rate"}
    keys = ["optimizer.convention", "optimizer.epsilon", "optimizer.clip_units"]
    keys += [key for upstream, key in optional.items() if upstream not in tree.get("train", {})]
    return [*keys, "loss.lopsided_weights"]


def strand_pair(tree: Tree, head: int, source: str) -> list[int]:
    """Give a head's strand pairs, if the params list them. Baskerville's own seldom do."""
    given = {"strand_pair": tree["model"].get("strand_pair") or []}
    by_head = parse(_Strands, given, f"{source}, in model").strand_pair
    pairs = by_head[head] if head < len(by_head) else []
    if any(j >= len(pairs) or pairs[j] != i for i, j in enumerate(pairs)):
        raise InputError(
            f"{source}: in model.strand_pair, {pairs!s:.60} does not pair each track with one "
            "that is paired with it. Correct it, or remove the key."
        )
    return pairs


def train_section(tree: Tree, source: str) -> Mapping[str, object]:
    """Give the `train` section, which is empty if the params have none."""
    if not isinstance(section := tree.get("train", {}), Mapping):
        raise InputError(f"{source}: train is {section!r:.60}. It should be a section of keys.")
    return section


def require_batch_size(size: int | None, source: str) -> None:
    """Refuse to train without one. Weights can be loaded without it."""
    if size is None:
        raise InputError(f"{source}: train.batch_size is missing. Add it, or give --batch-size.")


def _train(tree: Tree, source: str, keys: Collection[str]) -> _Train:
    known = {key: value for key, value in train_section(tree, source).items() if key in keys}
    return parse(_Document, {"train": known}, source).train


def loss_section(tree: Tree, source: str) -> Tree:
    """Translate the loss, and warn of any setting that it does not read."""
    train = _train(tree, source, ("loss", *LOSS_OPTIONS))
    loss = {"kind": train.loss} | {key: getattr(train, key) for key in READS[train.loss]}
    for key in sorted(set(LOSS_OPTIONS) - loss.keys()):
        if getattr(train, key) != 1:
            log.warning("%s: train.%s has no effect with the loss %s.", source, key, train.loss)
    if "weight_range" in loss and train.weight_range > 1 and train.weight_exp % 2:
        log.warning(
            "%s: weight_exp is %d, which is odd, so the left end of each sequence counts most, as "
            "in Baskerville. An even one, or loss.lopsided_weights=false, favours the centre.",
            source,
            train.weight_exp,
        )
        loss["lopsided_weights"] = True
    return loss


def _augment(model: Tree, source: str) -> Tree:
    if isinstance(shift := model.get("augment_shift"), list) and shift not in _NO_SHIFT:
        raise InputError(
            f"{source}: model.augment_shift is {shift!r:.60}. Give the largest shift alone."
        )
    return {"rc": model.get("augment_rc") or False, "shift": 0 if shift in _NO_SHIFT else shift}


def _transfer(section: object, source: str) -> Tree:
    if not isinstance(section, Mapping):
        raise InputError(f"{source}: transfer is {section!r:.60}. It should be a section of keys.")
    mode = section.get("mode", "full" if section else None)
    if mode == "adapter":
        return dict(section)
    for key in sorted(section.keys() - {"mode"}):
        log.warning("%s: transfer.%s has no effect with the mode %s.", source, key, mode)
    return {"mode": mode}
