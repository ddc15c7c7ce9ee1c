"""MACE's `.model` files, each of which is a pickle of the whole network."""

import io
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.data import atomic_numbers, chemical_symbols

from trainkeel.atoms import matching
from trainkeel.atoms.structures import Frame
from trainkeel.base.errors import InputError, suggest
from trainkeel.base.findings import Origin
from trainkeel.base.settings import Tree, parse
from trainkeel.base.shield import shielded
from trainkeel.families.mace.config import MACEConfig
from trainkeel.families.mace.model import MACE
from trainkeel.families.mace.package import SAME_NAMES, build_network, imported
from trainkeel.registry.model import Model
from trainkeel.registry.spec import Export

_REFERENCES = "atomic_energies_fn.atomic_energies"


def export(model: Model, source: str, out: Path, allow: Sequence[str]) -> Export:
    """Make a `.model` file. It is in float64, as float32 would round the reference energies."""
    assert isinstance(model, MACE)
    warnings = matching.require_exportable(model, source, allow)
    # Some of MACE's tools take the elements to be in the order of their atomic numbers.
    elements = sorted(model.elements, key=atomic_numbers.__getitem__)
    plain = model.with_plain_offsets()
    ordered = MACE(plain.config.model_copy(update={"elements": elements}))
    state = plain.state_for([model.elements.index(name) for name in elements])
    ordered.load_state_dict(ordered.state_dict() | state)

    network, content = build_network(ordered.config, scripted=True), io.BytesIO()
    network.load_state_dict(
        ordered.native_state(list(network.state_dict())) | {_REFERENCES: ordered.offsets}
    )
    with shielded():
        torch.save(network, content)
    advice = f"For LAMMPS, run: mace_create_lammps_model {shlex.quote(str(out))}"
    return Export(content.getvalue(), advice, warnings)


def load(path: Path, head: str | None) -> MACE:
    """Load one head of a model, and make sure that it predicts as the file's own network does."""
    tools = imported("mace.tools.scripts_utils")
    with shielded():
        torch.set_default_dtype(torch.float64)
        try:
            original = torch.load(path, map_location="cpu", weights_only=False)
        except Exception as error:  # a pickle can fail in any way
            cause = f"{type(error).__name__}: {error!s:.200}"
            raise InputError(f"{path} is damaged, or was not saved for a CPU ({cause}).") from None
        if isinstance(original, torch.jit.ScriptModule):
            raise InputError(f"{path} is compiled. Give the file without `_compiled` in its name.")
        if (kind := type(original).__name__) != "ScaleShiftMACE":
            raise InputError(f"{path} holds a {kind}, and only a ScaleShiftMACE can be hosted.")
        _require_basis(original.radial_embedding.bessel_fn, path)
        precision, heads = str(original.r_max.dtype).removeprefix("torch."), _heads(original)
        head = _chosen(heads, head, path)
        network = tools.remove_pt_head(original.double(), head) if len(heads) > 1 else original
        _require_basis(network.radial_embedding.bessel_fn, path)
        arguments = tools.extract_config_mace_model(network)
    model = MACE(parse(MACEConfig, _section(arguments, path) | {"precision": "float64"}, str(path)))
    _copy_weights(network, model, path)
    _require_same_energy(original.double(), heads.index(head), model, path)
    model.config = model.config.model_copy(update={"precision": precision})
    model.net.to(getattr(torch, precision))
    return model


def _require_basis(basis: Any, path: Path) -> None:
    """Give a Gaussian basis the attribute by which MACE's tools count the functions of any."""
    if hasattr(basis, "gaussian_weights"):
        basis.bessel_weights = basis.gaussian_weights
    if not hasattr(basis, "bessel_weights"):
        raise InputError(f"{path} has a Chebyshev basis, whose forces are not those of its energy.")


def _heads(network: Any) -> list[str]:
    return list(getattr(network, "heads", ["Default"]))


def _chosen(heads: list[str], head: str | None, path: Path) -> str:
    if head is None and len(heads) > 1:
        choices = ", ".join(f"#{name}" for name in heads)
        raise InputError(f"{path} has {len(heads)} heads. Add one of these to its path: {choices}.")
    if head not in (None, *heads):
        raise InputError(f"{path} has no head {head!r:.60}. {suggest(str(head), heads)}")
    return head or heads[0]


def _section(arguments: Tree, path: Path) -> Tree:
    """Translate the arguments of the network's constructor."""
    if used := [key for key in ("embedding_specs", "cueq_config") if arguments.get(key)]:
        raise InputError(f"{path} was built with {used[0]}, which is not supported.")
    gates = {function: name for name, function in imported("mace.modules").gate_dict.items()}
    readout = arguments["readout_cls"].__name__
    return {key: arguments[key] for key in SAME_NAMES} | {
        "elements": [chemical_symbols[number] for number in arguments["atomic_numbers"]],
        "cutoff": arguments["r_max"],
        "num_radial_basis": arguments["num_bessel"],
        "num_cutoff_basis": int(arguments["num_polynomial_cutoff"]),
        "interaction_first": arguments["interaction_cls_first"].__name__,
        "interaction": arguments["interaction_cls"].__name__,
        "gate": arguments["gate"] and gates.get(arguments["gate"], arguments["gate"]),
        **{key: arguments[key] and str(arguments[key]) for key in ("hidden_irreps", "edge_irreps")},
        "MLP_irreps": str(arguments["MLP_irreps"]),
        **({} if readout == "LinearReadoutBlock" else {"readout_cls": readout}),  # of one layer
    }


def _copy_weights(network: Any, model: MACE, path: Path) -> None:
    """Copy all that both have. A file from an older MACE lacks some constants, or has others."""
    state = network.state_dict()
    model.offsets[:] = state.pop(_REFERENCES).flatten()
    for k, layer in enumerate(network.interactions):  # it used to be a plain number
        state[f"interactions.{k}.avg_num_neighbors"] = torch.as_tensor(layer.avg_num_neighbors)
    for name, value in state.items():
        if not value.isfinite().all():
            raise InputError(f"{path} has NaN or Inf in {name}. Use an earlier model.")
        with suppress(AttributeError, RuntimeError):  # the comparison shows whether it mattered
            model.load_native_state({name: value})


def _require_same_energy(original: Any, head: int, model: MACE, path: Path) -> None:
    """Compare the two on a cluster that has each of the first few elements."""
    corners, offsets = np.array(list(np.ndindex(2, 2, 2))), np.sin(np.arange(24)).reshape(8, 3)
    cluster = Atoms((8 * model.elements)[:8], 2.2 * corners + 0.3 * offsets)
    graph = model.graph([Frame.from_atoms(cluster, Origin(None, 0))])
    inputs = model.inputs(graph) | {"head": torch.tensor([head])}
    with shielded(), torch.no_grad():
        torch.set_default_dtype(torch.float64)
        expected = original(inputs, compute_force=False)["node_energy"]
        found = model(graph)["energies"]
    if not torch.allclose(found, expected, rtol=1e-7, atol=1e-4):
        raise InputError(
            f"{path} has a form of MACE that is not supported: rebuilt here, an atom's energy "
            f"differs by {(found - expected).abs().max():.2g} eV."
        )
