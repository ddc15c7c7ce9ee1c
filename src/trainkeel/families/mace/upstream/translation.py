"""Translating a config of `mace_run_train` into trainkeel's."""

from pathlib import Path

from ase.data import chemical_symbols

from trainkeel.atoms.nn.config import PotentialConfig
from trainkeel.base.console import log
from trainkeel.base.documents import read_document
from trainkeel.base.errors import InputError
from trainkeel.base.paths import beside
from trainkeel.base.settings import Layer, Tree, assign
from trainkeel.families.mace.config import MACEConfig
from trainkeel.families.mace.upstream.keys import Keys, literal
from trainkeel.registry.layers import take
from trainkeel.registry.spec import Translation
from trainkeel.registry.upstream_keys import read_section

_OURS = {*PotentialConfig.model_fields, "precision", "balanced"}
_SAME_NAMES = MACEConfig.model_fields.keys() - _OURS
#: `model: MACE` replaces any other first layer by the first of these.
_FIRST_LAYERS = (
    "RealAgnosticInteractionBlock",
    "RealAgnosticDensityInteractionBlock",
    "RealAgnosticResidualNonLinearInteractionBlock",
)
#: The terms of each loss, beside the forces.
_TERMS = {
    "forces_only": (),
    "weighted": ("energy",),
    "ef": ("energy",),
    "virials": ("energy", "virials"),
}
#: Each part of the network, with the lowest value of `freeze` that holds it.
_FROZEN_FROM = {"node_embedding": 1, "interactions": 5, "products": 6, "readouts": 7}
#: The values of `E0s` that leave the reference energies to a fit.
_FITTED = ("average", "estimated", "foundation", "isolated")


def translate(document: Tree, settings: Layer, source: str) -> Translation:
    """Translate a config. What it leaves open has MACE's defaults, and not our recipe's."""
    known = {*Keys.known_keys(), *_SAME_NAMES} - {"model"}
    document = {**document, **take(settings, known.__contains__)}
    network = {key: literal(v) for key, v in take(document, _SAME_NAMES.__contains__).items()}
    keys = read_section(Keys, document, source)
    if keys.test_file or keys.test_dir:
        log.info("%s names test data. After the run, score it with `trainkeel test`.", source)
    layer, defaults = _layer(keys, source), _layer(Keys(), source)
    if not (keys.foundation_model or settings.get("train.init")):  # which has its own shape
        layer |= _network(keys, network, source)
    implied = take(layer, lambda key: defaults.get(key, ...) == layer[key])
    tree: Tree = {"model": {"name": "mace"}}
    for key, value in layer.items():
        assign(tree, key, value)
    return Translation(tree, implied, uses_recipe=False)


def _layer(keys: Keys, source: str) -> Layer:
    layer = _data(keys, source) | _loss(keys) | _training(keys) | _fine_tuning(keys, source)
    return {key: value for key, value in layer.items() if value is not None}


def _network(keys: Keys, network: Tree, source: str) -> Layer:
    if (keys.num_channels and keys.max_L is not None) or not network.get("hidden_irreps"):
        degrees = range((1 if keys.max_L is None else keys.max_L) + 1)
        irreps = (f"{keys.num_channels or 128}x{ell}{'eo'[ell % 2]}" for ell in degrees)
        network["hidden_irreps"] = "+".join(irreps)
    first = network.get("interaction_first", "RealAgnosticResidualInteractionBlock")
    is_replaced = keys.model == "MACE" and first not in _FIRST_LAYERS
    network["interaction_first"] = _FIRST_LAYERS[0] if is_replaced else first
    given = network.pop("avg_num_neighbors", 1)
    network |= {} if keys.compute_avg_num_neighbors else {"avg_num_neighbors": given}
    network["cutoff"] = _statistics(keys, source).get("r_max", keys.r_max)
    if keys.atomic_numbers:
        network["elements"] = [chemical_symbols[number] for number in sorted(keys.atomic_numbers)]
    return {f"model.{key}": value for key, value in network.items()}


def _statistics(keys: Keys, source: str) -> Tree:
    return read_document(beside(source, keys.statistics_file)) if keys.statistics_file else {}


def _data(keys: Keys, source: str) -> Layer:
    if uneven := {kind: w for kind, w in keys.config_type_weights.items() if w != 1}:
        raise InputError(
            f"{source}: config_type_weights has {uneven!s:.60}, which is not supported. Write the "
            "weights into the frames, as config_weight."
        )
    terms = _TERMS.get(keys.loss, ("energy", "stress"))
    return {
        "model.isolated_atoms": _isolated_atoms(keys, source),
        "model.precision": keys.default_dtype,
        "data.train": keys.train_file,
        "data.valid": keys.valid_file,
        "data.valid_fraction": keys.valid_fraction,
        "data.valid_batch_size": keys.valid_batch_size,
        "data.keys.energy": keys.energy_key,
        "data.keys.forces": keys.forces_key,
        "data.keys.stress": keys.stress_key if "stress" in terms else None,
        "data.keys.virial": keys.virials_key if "virials" in terms else None,
    }


def _isolated_atoms(keys: Keys, source: str) -> dict[str, float] | None:
    given: object = keys.E0s or literal(_statistics(keys, source).get("atomic_energies"))
    if given is None or str(given).lower() in _FITTED:
        return None
    if isinstance(given, str) and given.endswith(".json"):
        given = read_document(beside(source, given))
    numbers = {str(number): name for number, name in enumerate(chemical_symbols)}
    if not (isinstance(given, dict) and numbers.keys() >= set(map(str, given))):
        raise InputError(f"{source}: E0s is {given!r:.60}. Give `average`, or {{1: -13.6, ...}}.")
    return {numbers[str(number)]: energy for number, energy in given.items()}


def _loss(keys: Keys) -> Layer:
    terms, is_huber = (
        _TERMS.get(keys.loss, ("energy", "stress")),
        keys.loss in ("huber", "universal"),
    )
    layer: Layer = {
        "loss.kind": "huber" if is_huber else "mse",
        "loss.huber_delta": keys.huber_delta if is_huber else None,
        "loss.intensive": True,
        "loss.stress_unit": "eV/Angstrom^3",
    }
    for term in ("energy", "forces", "virials", "stress"):
        first = 1.0 if keys.loss == "ef" else getattr(keys, f"{term}_weight")
        last = getattr(keys, f"swa_{term}_weight") if _stage_two(keys) else first
        name = "virial" if term == "virials" else term
        layer[f"loss.{name}"] = [first, last] if term in (*terms, "forces") else 0
    return layer


def _stage_two(keys: Keys) -> int | None:
    """Give the epoch at which the second stage begins, if the run has one."""
    start = keys.start_swa or (keys.swa and max(1, keys.max_num_epochs // 4 * 3))
    return start if 0 < start < keys.max_num_epochs else None


def _training(keys: Keys) -> Layer:
    start, patience = _stage_two(keys), keys.patience and keys.patience * keys.eval_interval
    schedule: Layer = {
        "name": "plateau",
        "factor": keys.lr_factor,
        "patience": keys.scheduler_patience,
        "final_lr": 0,
    }
    if keys.scheduler == "ExponentialLR":
        schedule = {
            "name": "exponential",
            "final_ratio": keys.lr_scheduler_gamma**keys.max_num_epochs,
        }
    if start:
        schedule |= {"stage_two": start / keys.max_num_epochs, "stage_two_lr": keys.swa_lr}
    return {f"schedule.{key}": value for key, value in schedule.items()} | {
        "optimizer.name": keys.optimizer,
        "optimizer.amsgrad": True,  # MACE has no way to turn it off
        "optimizer.lr": keys.lr,
        "optimizer.beta1": keys.beta,
        "optimizer.weight_decay": keys.weight_decay,
        "optimizer.clip_global_norm": keys.clip_grad,
        "train.seed": keys.seed,
        "train.device": keys.device,
        "train.batch_size": keys.batch_size,
        "train.epochs": keys.max_num_epochs,
        "train.ema": keys.ema_decay if keys.ema else None,
        "train.validate_every": "epoch",
        "train.patience": patience,
        "train.min_epochs": start + patience if start and patience else None,
    }


def _fine_tuning(keys: Keys, source: str) -> Layer:
    frozen = [part for part, lowest in _FROZEN_FROM.items() if (keys.freeze or 0) >= lowest]
    if not (start := keys.foundation_model):
        return {"train.freeze": frozen}
    for key, name in (("foundation_model", start), ("pt_train_file", keys.pt_train_file)):
        if name and not Path(name).suffix:
            raise InputError(f"{source}: {key} is {name!r:.60}. Download it, and give its file.")
    head = f"#{keys.foundation_head}" if keys.foundation_head else ""
    layer: Layer = {"train.freeze": frozen, "train.init": start + head}
    if not (keys.multiheads_finetuning and keys.pt_train_file):
        return layer
    forced = {} if keys.force_mh_ft_lr else {"optimizer.lr": 1e-4, "train.ema": 0.99999}
    return (
        layer
        | forced
        | {
            "data.fidelity": 1,
            "data.replay.files": [keys.pt_train_file],
            "data.replay.frames": keys.num_samples_pt,
            "data.replay.relabel": keys.pseudolabel_replay,
        }
    )
