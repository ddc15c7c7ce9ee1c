"""An input's `model` section. We refuse what is no energy model; the package checks the rest."""

from copy import deepcopy
from typing import Any

from trainkeel.atoms.deepmd.keys import Input
from trainkeel.base.errors import InputError
from trainkeel.base.paths import beside
from trainkeel.base.settings import Tree, lookup
from trainkeel.base.text import read_text
from trainkeel.families.deepmd import package, sections
from trainkeel.registry.upstream_keys import is_off

#: The values of `type` that are supported, for a model and for its fitting net.
_MODELS, _FITTINGS = ("standard", "linear_ener", "pairtab"), ("ener",)
#: The keys of unsupported features, in any part of the section, with the value that turns each off.
_UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(
        ("model_dict", "shared_dict", "spin", "modifier", "type_embedding", "layer_name")
    ),
    **dict.fromkeys(("use_aparam_as_mask", "add_chg_spin_ebd", "hessian_mode"), False),
    "atom_exclude_types": [],
    "preset_out_bias": {},
    "bridging_method": "None",
}


class HostedInput(Input):
    """A whole input, whose `model` section goes to the package as it is."""

    model: dict[str, Any]

    def translate_model(self, source: str) -> Tree:
        network = deepcopy(self.model)
        fitting = network.get("fitting_net")
        energies = (fitting.pop("atom_ener", None) or []) if isinstance(fitting, dict) else []
        section = translate_model(network, source)
        if any(energy is not None for energy in energies):
            if len(energies) > len(section["elements"] or ()):
                raise InputError(f"{source}: atom_ener has more values than type_map has names.")
            named = zip(section["elements"], energies, strict=False)
            section["isolated_atoms"] = {name: e for name, e in named if e is not None}
        return section

    def model_inputs(self) -> Tree:
        return input_keys(self.model)

    def model_seeds(self) -> list[int | None]:
        return [p["seed"] for p in sections.parts(self.model) if isinstance(p.get("seed"), int)]


def translate_model(section: Tree, source: str) -> Tree:
    """Translate the section into the keys of `DeePMDConfig`."""
    _refuse_unsupported(section, source)
    if "descriptor" in section and not lookup(section, "descriptor.type"):
        raise InputError(f"{source}: model.descriptor.type is missing. Give it a value.")
    package.imported("deepmd")  # so that its absence is said plainly, and first
    tables = {}
    for part in sections.parts(section):
        for key in filter(part.get, package.TABLE_KEYS):
            path = beside(source, str(part[key]))
            if not path.is_file():
                raise InputError(f"{source}: {key} is {part[key]!r:.200}, which does not exist.")
            tables[part[key]] = read_text(path)
    network = {key: value for key, value in section.items() if key not in ("type_map", "compress")}
    return {
        "name": "deepmd",
        "elements": section.get("type_map") or None,
        "network": network,
        "tables": tables,
    }


def input_keys(section: Tree) -> Tree:
    """Give the `data.keys` of the frame and atom parameters that a network takes."""
    keys: Tree = {}
    for part in sections.parts(section):
        keys |= {"state": ["fparam"]} if part.get("numb_fparam") else {}
        keys |= {"atom_state": "aparam"} if part.get("numb_aparam") else {}
    return keys


def _refuse_unsupported(section: Tree, source: str) -> None:
    models = [section, *(m for m in section.get("models") or () if isinstance(m, dict))]
    for key, choices in (("type", _MODELS), ("fitting_net.type", _FITTINGS)):
        for kind in (lookup(model, key, choices[0]) for model in models):
            if str(kind).lower() not in choices:
                raise InputError(
                    f"{source}: model.{key} is {kind!r:.60}, which is not supported. "
                    f"Use {' or '.join(choices)}."
                )
    for part in sections.parts(section):
        for key, off in _UNSUPPORTED.items():
            if not is_off(part.get(key), off):
                raise InputError(
                    f"{source}: the model has {key} {part[key]!r:.60}, which is not supported. "
                    "Remove it to go on without that feature."
                )
