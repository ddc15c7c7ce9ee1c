"""Completing the `model` section from the data, and from the model that a run starts from."""

from collections.abc import Collection, Mapping
from functools import partial

from ase.data import chemical_symbols

from trainkeel.atoms import matching
from trainkeel.atoms.checks.codes import finding
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.nn import repulsion
from trainkeel.atoms.nn.config import ModelConfig, PotentialConfig, shape_error
from trainkeel.atoms.nn.model import AtomicModel
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.offsets import isolated
from trainkeel.atoms.run_config import AtomsConfig
from trainkeel.atoms.structures import Structures
from trainkeel.atoms.structures.type_maps import TypeMaps, in_type_order
from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding
from trainkeel.base.settings import Tree, assign, flatten, parse
from trainkeel.base.words import listing


def inherit_shape(config: AtomsConfig, start: AtomicModel) -> AtomsConfig:
    """Give a fine-tune the settings of its starting model, and that model's names for the types.

    Raises:
        InputError: The user has changed a setting that the weights depend on.
    """
    section = type(start.config)
    by_element = set(section.element_lists | section.element_settings)
    merged = start.config.model_dump(mode="json", exclude=by_element)
    inherited = dict(flatten(merged))
    given = config.model.model_dump(mode="json", exclude_unset=True)
    if start.config.target_names and not given.get("targets"):  # from a property to a potential
        given = {"targets": [], "extensive": False, "classify": False} | given
    if given.get("targets") and isinstance(start, Potential):
        merged["repulsion"] = "none"
    deferred = {key: given.pop(key) for key in by_element & given.keys()}
    changeable = {"repulsion", *section.free_settings, *section.output_settings}
    for key, value in flatten(given):
        if key.rpartition(".")[2] in changeable:
            assign(merged, key, value)
        elif value not in (None, {}) and value != inherited.get(key):
            raise shape_error(key, value, inherited.get(key), config.train.init)
    _require_known_range(given | deferred, start, config)
    if not isinstance(start, Potential):  # a potential may gain a fidelity
        start.require_state(config.data)
    inputs = start.config.model_dump(mode="json", include=set(section.input_settings))
    model = parse(section, merged | inputs | deferred, "model")
    return config.with_sections(model).with_data(
        type_map=config.data.type_map or model.elements or matching.type_names(start),
        keys=matching.in_learnt_order(config.data.keys, start.record),
    )


def _require_known_range(given: Tree, start: AtomicModel, config: AtomsConfig) -> None:
    """Refuse a new core whose limits would come from the new data alone, and cut into the old."""
    is_new = isinstance(start, Potential) and not start.config.repulsion_limits
    is_told = given.get("repulsion_limits") or config.data.replay.files
    if given.get("repulsion") == "zbl" and is_new and not is_told:
        raise InputError(
            f"{config.train.init} does not know how close its own data came, so a repulsive core "
            "could cut into that. Give that data with --replay, or set model.repulsion_limits."
        )


def resume_fine_tune(config: AtomsConfig, resumed: Tree) -> AtomsConfig:
    """Append the elements that the run took from its starting model to those that the user gave."""
    settings, count = config.model.model_dump(mode="json"), len(config.model.elements or ())
    for key in config.model.element_lists:
        if isinstance(settings[key], list) and len(settings[key]) <= count:
            settings[key] += resumed[key][len(settings[key]) :]
    return config.model_copy(update={"model": parse(type(config.model), settings, "model")})


def with_elements(
    model: ModelConfig, start: AtomicModel | None, present: Collection[str], type_maps: TypeMaps
) -> ModelConfig:
    """Fill in the elements: the user's, or else the starting model's and then the data's.

    A fine-tune never loses an element of its starting model.
    """
    in_data = in_type_order(present, type_maps)
    chosen = model.elements or model.implied_elements(in_data, type_maps)
    settings = model.model_dump(exclude_unset=True) | {"elements": chosen or in_data}
    if start:
        # A type with no name is no new element, but a system that lacks its type_map.raw.
        new = [name for name in in_data if name not in start.elements and not name.isdecimal()]
        settings["elements"] = chosen or [*start.elements, *new]
        missing = [i for i, name in enumerate(start.elements) if name not in settings["elements"]]
        inherited = start.config.model_dump()
        for key in model.element_lists:
            if isinstance(settings.get(key), list):
                settings[key] = settings[key] + [inherited[key][i] for i in missing]
        settings |= model.inherit_by_element(start.config, settings["elements"])
    return parse(type(model), settings, "model")


def require_neighbours(model: ModelConfig, train: Structures, neighbours: NeighbourCache) -> None:
    """Refuse a potential whose cutoff is so short that no atom in the data has a neighbour."""
    bound = train.where(train.sizes > 1)
    if bound and not model.target_names and not any(len(neighbours(f).centre) for f in bound):
        raise InputError(
            f"the cutoff is {model.cutoff:g} Å, and no atom has a neighbour within it. Raise it, "
            "or give the data's unit in data.units.length."
        )


def with_core(
    model: ModelConfig, train: Structures, neighbours: NeighbourCache, start: ModelConfig | None
) -> ModelConfig:
    """Move a repulsive core's limits past the data, and past those of the starting model."""
    if not isinstance(model, PotentialConfig) or model.repulsion != "zbl":
        return model
    if others := [name for name in model.elements or () if name not in chemical_symbols[1:]]:
        log.warning("The type %r is no element, so the model has no repulsive core.", others[0])
        return model.model_copy(update={"repulsion": "none"})
    measure = partial(repulsion.measure_limits, train, neighbours)
    sources = [train.memoize(["crowding", neighbours.cutoff], measure), model.repulsion_limits]
    sources += [start.repulsion_limits] if isinstance(start, PotentialConfig) else []
    limits: dict[str, tuple[float, ...]] = {}
    for source in filter(None, sources):
        for name, values in source.items():
            limits[name] = tuple(map(max, values, limits.get(name, values)))
    return model.model_copy(update={"repulsion_limits": limits})


def with_isolated_atoms(
    model: ModelConfig, data: Structures, inherited: Mapping[str, float]
) -> tuple[ModelConfig, list[Finding]]:
    """Fill in the free atoms' energies: the user's, then the data's, then the starting model's."""
    given = model.isolated_energies
    if model.target_names and given:
        raise InputError("model.isolated_atoms is set, but only a potential has them. Remove it.")
    if model.target_names or not isinstance(model, PotentialConfig) or model.isolated_atoms == {}:
        return model, []
    found, findings = isolated.reference_energies(data, model.reach, given)
    findings += isolated.check_binding(data, model.reach, found)
    merged = {**inherited, **found}
    energies = {name: merged[name] for name in model.elements or () if name in merged}
    if not energies:
        return model, findings
    values = listing((f"{name} {energy:.6g}" for name, energy in energies.items()), 8)
    findings.append(finding("isolated-atoms", f"free atoms fix the references: {values} eV"))
    # Those of other elements stay, so that the same command resumes the run.
    return model.model_copy(update={"isolated_atoms": energies | given}), findings
