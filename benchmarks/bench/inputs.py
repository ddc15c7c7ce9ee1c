"""Each work's data, in the forms that the sides take. What is derived is the same every time."""

import gzip
import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms

from trainkeel.atoms.config import DataConfig, LabelKeys
from trainkeel.atoms.readers import read
from trainkeel.genome.readers import tfrecord

from .process import NEVER

LARGER = 10
_REPEATS = (5, 2, 1)
#: In Å. We compute a perfect supercell's copies once, which would not be ten times the work.
_RATTLE = 0.01
_BATCHES = 16  # in a data set of larger structures
_EMBEDDING = {"sel": 120, "neuron": [25, 50, 100], "axis_neuron": 16}
_DPA1 = _EMBEDDING | {"type": "dpa1", "temperature": 1.0, "type_one_side": True}
_COMPRESSIBLE = _EMBEDDING | {"type": "se_atten_v2", "attn_layer": 0}


@dataclass(frozen=True)
class Request:
    root: Path  # of the data
    folder: Path  # for derived files
    steps: int
    batch_size: int
    seed: int
    larger: bool  # ten times the atoms or bases
    accuracy: bool  # with validation data, and for us with our own defaults


@dataclass(frozen=True)
class Inputs:
    arguments: list[str]  # of `trainkeel train`
    config: str | None = None  # the peer's
    data: str | None = None
    train: list[dict] = field(default_factory=list)
    valid: list[dict] = field(default_factory=list)


def water(request: Request) -> Inputs:
    document, train, valid = _water_input(request)
    config, frames = _write_json(document, request.folder / "input.json"), _records(train)
    if request.accuracy:
        arguments = _native("deeppot", request, train, valid)
        return Inputs(arguments, config, train=frames, valid=_records(valid))
    return Inputs([config], config, train=frames)


def water_dpa1(request: Request) -> Inputs:
    """DeePMD-kit's DPA-1 example for the step, and its compressible one for accuracy.

    The second has no attention layers, which take nine tenths of a step. Its rate ends where that
    of the newer examples does, as the old ones would leave half of a short run idle.
    """
    document, train, valid = _water_input(request)
    descriptor = _COMPRESSIBLE if request.accuracy else _DPA1
    document["model"]["descriptor"] = descriptor | {"seed": request.seed}
    network = {key: document["model"][key] for key in ("descriptor", "fitting_net")}
    arguments = ["--set", f"model.network={json.dumps(network)}"]
    held_out = _records(valid)[::16] if request.accuracy else []
    if request.accuracy:
        valid = [_write_system(held_out, document["model"]["type_map"], request.folder / "valid")]
        document["training"]["validation_data"]["systems"] = valid
        document["learning_rate"]["stop_lr"] = 3e-5
        arguments += ["--set", "train.validate_every=20"]
    else:
        arguments += ["--set", "data.valid_fraction=0"]
    arguments += _native("deepmd", request, train, valid if request.accuracy else ())
    config = _write_json(document, request.folder / "input.json")
    return Inputs(arguments, config, train=_records(train), valid=held_out)


def _water_input(request: Request) -> tuple[dict, list[str], list[str]]:
    """DeePMD-kit's example with its schedule shrunk to the run, and its two lists of systems."""
    source = request.root / "water" / "se_e2_a" / "input.json"
    document = json.loads(source.read_text())
    training, rate = document["training"], document["learning_rate"]
    train, valid = (
        [str((source.parent / system).resolve()) for system in training[part]["systems"]]
        for part in ("training_data", "validation_data")
    )
    if request.larger:
        frames = list(_enlarged(_records(train), request.batch_size))
        train = [_write_system(frames, document["model"]["type_map"], request.folder / "system")]
    training["training_data"] |= {"systems": train, "batch_size": request.batch_size}
    training["validation_data"]["systems"] = valid
    if not request.accuracy:
        del training["validation_data"]
    rate["decay_steps"] = max(1, request.steps * rate["decay_steps"] // training["numb_steps"])
    training |= {"numb_steps": request.steps, "disp_training": False, "save_freq": NEVER}
    if request.accuracy:
        for section in (training, *map(document["model"].get, ("descriptor", "fitting_net"))):
            section["seed"] = request.seed
    return document, train, valid


def silicon(request: Request) -> Inputs:
    train, valid = (str(request.root / "silicon" / f"{n}.extxyz") for n in ("training", "test"))
    if request.accuracy:
        return _for_forces(request, train, valid)
    return _timed("m3gnet", train, request, ["--set", "loss.stress=0"], None)


def acetylacetone(request: Request) -> Inputs:
    """The peers take the molecule to be periodic, in its file's cell of 50 Å."""
    folder = request.root / "acetylacetone"
    return _for_forces(request, str(folder / "train_300K.xyz"), str(folder / "test_MD_300K.xyz"))


def acetylacetone_mace(request: Request) -> Inputs:
    """MACE's default model for the step, and a small one for accuracy.

    Its trainer has the settings that its README recommends: the free atoms' energies, AMSGrad, a
    weight average, and a second stage for the last fifth of the run.
    """
    folder = request.root / "acetylacetone"
    train, irreps = str(folder / "train_300K.xyz"), "32x0e" if request.accuracy else "128x0e+128x1o"
    frames, held_out = _records([train]), _records([str(folder / "test_MD_300K.xyz")])[::5]
    valid = _write_extxyz(held_out, None, request.folder / "valid.extxyz")
    epochs = -(-request.steps * request.batch_size // len(frames))
    atoms = ase.io.read(folder / "isolated_atoms.xyz", ":")
    config = {
        "name": "bench",
        "seed": request.seed,
        "train_file": train,
        "valid_file": _write_extxyz(held_out[:5], None, request.folder / "few.extxyz"),
        "E0s": str({int(a.numbers[0]): float(a.get_potential_energy()) for a in atoms}),
        **{f"{label}_key": label for label in ("energy", "forces")},
        "hidden_irreps": irreps,
        "default_dtype": "float32",
        "batch_size": request.batch_size,
        "max_num_epochs": epochs,
        "ema": True,
        "amsgrad": True,
        **({"start_stage_two": epochs * 4 // 5} if request.accuracy else {}),
    }
    arguments = ["--set", f"model.hidden_irreps={irreps}"]
    if request.accuracy:
        arguments += [
            *_native("mace", request, [train], [valid]),
            "--set",
            "train.validate_every=100",
        ]
    else:
        arguments = _timed("mace", train, request, arguments, None).arguments
    path = _write_json(config, request.folder / "config.yaml")
    return Inputs(arguments, path, train=frames, valid=held_out)


def crystals(request: Request) -> Inputs:
    source, target = request.root / "crystals" / "dielectric_constant.json.gz", "band_gap"
    if not request.accuracy:
        return _timed("megnet", str(source), request, ["--target", target], target)
    table, files = json.loads(gzip.decompress(source.read_bytes())), []
    for name, held_out in (("train", False), ("valid", True)):
        rows = [i for i in range(len(table["data"])) if (i % 5 == 0) == held_out]
        part = table | {"index": rows, "data": [table["data"][i] for i in rows]}
        files.append(_write_json(part, request.folder / f"band_gaps_{name}.json"))
    train, valid = files[:1], files[1:]
    arguments = [*_native("megnet", request, train, valid), "--target", target]
    return Inputs(arguments, train=_records(train, target), valid=_records(valid, target))


def genome(request: Request) -> Inputs:
    data = request.root / "genome-tiny" / "hg38"
    params = json.loads(data.with_name("params.json").read_text())
    params["train"]["batch_size"] = request.batch_size
    if request.larger:
        data = _write_longer(data, request.folder / "longer")
        params["model"]["seq_length"] *= LARGER
        for block in params["model"]["trunk"]:
            if "cropping" in block:
                block["cropping"] *= LARGER
    config = _write_json(params, request.folder / "params.json")
    return Inputs([config, "--data", str(data)], config, str(data))


def _native(
    model: str, request: Request, train: Sequence[str], valid: Sequence[str] = ()
) -> list[str]:
    flags = [("--data", path) for path in train] + [("--valid", path) for path in valid]
    return ["--model", model, "--seed", str(request.seed), *(w for flag in flags for w in flag)]


def _for_forces(request: Request, train: str, valid: str) -> Inputs:
    arguments = _native("m3gnet", request, [train], [valid])
    return Inputs(arguments, train=_records([train]), valid=_records([valid]))


def _timed(model: str, file: str, request: Request, extra: list[str], target: str | None) -> Inputs:
    """Our defaults, but with every sample drawn once in an epoch, so that batches are equal."""
    frames = _records([file], target)
    if request.larger:
        frames = list(_enlarged(frames, request.batch_size))
        file = _write_extxyz(frames, target, request.folder / "larger.extxyz")
    arguments = [*_native(model, request, [file]), *extra, "--strict"]
    arguments += ["--batch-size", str(request.batch_size)]
    arguments += ["--set", "data.valid_fraction=0", "--set", "data.rare_repeats=1"]
    return Inputs(arguments, train=frames)


def _records(paths: Sequence[str], target: str | None = None) -> list[dict]:
    """`value` is the target, or else the energy."""
    config = DataConfig(keys=LabelKeys(targets=[target] if target else []))
    return [
        {name: getattr(frame, name).tolist() for name in ("symbols", "positions", "cell")}
        | (
            {"value": float(frame.targets[0])}
            if target
            else {"value": frame.energy, "forces": frame.forces.tolist()}
        )
        for frame in read(paths, config).structures
    ]


def _enlarged(frames: list[dict], batch_size: int) -> Iterator[dict]:
    """Rattled supercells of a random sample. Their labels are near enough for timing."""
    random = np.random.default_rng(0)
    for i in random.permutation(len(frames))[: _BATCHES * batch_size]:
        frame, cell = frames[i], np.array(frames[i]["cell"])
        shifts = np.array(list(np.ndindex(_REPEATS))) @ cell
        positions = (shifts[:, None] + frame["positions"]).reshape(-1, 3)
        larger = frame | {
            "symbols": frame["symbols"] * LARGER,
            "positions": random.normal(positions, _RATTLE).tolist(),
            "cell": (np.diag(_REPEATS) @ cell).tolist(),
        }
        if "forces" in frame:
            larger |= {"value": frame["value"] * LARGER, "forces": frame["forces"] * LARGER}
        yield larger


def _write_json(document: dict, path: Path) -> str:
    path.write_text(json.dumps(document))
    return str(path)


def _write_extxyz(frames: list[dict], target: str | None, path: Path) -> str:
    structures = []
    for frame in frames:
        atoms = Atoms(frame["symbols"], frame["positions"], cell=frame["cell"], pbc=True)
        atoms.info[target or "energy"] = frame["value"]
        if "forces" in frame:
            atoms.arrays["forces"] = np.array(frame["forces"])
        structures.append(atoms)
    ase.io.write(path, structures)
    return str(path)


def _write_system(frames: list[dict], elements: list[str], folder: Path) -> str:
    (folder / "set.000").mkdir(parents=True)
    (folder / "type_map.raw").write_text("\n".join(elements))
    np.savetxt(folder / "type.raw", list(map(elements.index, frames[0]["symbols"])), "%d")
    files = {"coord": "positions", "box": "cell", "energy": "value", "force": "forces"}
    for name, key in files.items():
        np.save(folder / "set.000" / name, [np.ravel(frame[key]) for frame in frames])
    return str(folder)


def _write_longer(source: Path, folder: Path) -> Path:
    """A Baskerville data folder whose records are ten of the source's, end to end."""
    (folder / "tfrecords").mkdir(parents=True)
    shutil.copyfile(source / "targets.txt", folder / "targets.txt")
    statistics = json.loads((source / "statistics.json").read_text())
    statistics.pop("test_seqs", None)
    for key in ("seq_length", "target_length", "crop_bp"):
        statistics[key] *= LARGER
    for split in ("train", "valid"):
        files = sorted(source.glob(f"tfrecords/{split}-*.tfr"))
        short = [tfrecord.features(each) for file in files for each in tfrecord.read_records(file)]
        groups = [short[end - LARGER : end] for end in range(LARGER, len(short) + 1, LARGER)]
        joined = ({key: b"".join(r[key] for r in group) for key in group[0]} for group in groups)
        tfrecord.write_records(folder / f"tfrecords/{split}-0.tfr", map(tfrecord.example, joined))
        statistics[f"{split}_seqs"] = len(groups)
    _write_json(statistics, folder / "statistics.json")
    return folder
