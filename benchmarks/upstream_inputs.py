"""Count the example inputs of DeePMD-kit and DP-GEN for energy models that trainkeel accepts.

An input counts if it is translated and its model can be built. The folders are the `examples` of
clones of the two programs. Inputs for tensors, spin, properties or several tasks are left out.
"""

import argparse
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

import numpy as np
from ase.data import chemical_symbols

from trainkeel.base.documents import read_document
from trainkeel.base.errors import InputError
from trainkeel.base.settings import lookup
from trainkeel.families.deepmd.sections import slots_of
from trainkeel.registry.merge import merge
from trainkeel.registry.models import build


def inputs(folder: Path) -> Iterator[tuple[Path, dict]]:
    for path in sorted([*folder.rglob("*.json"), *folder.rglob("*.yaml")]):
        try:
            document = read_document(path)
        except InputError:
            continue
        if given := lookup(document, "default_training_param"):
            yield path, as_dpgen_writes(given, document)
        elif lookup(document, "model") or lookup(document, "nvnmd"):
            yield path, document


def as_dpgen_writes(given: dict, parameters: dict) -> dict:
    """DP-GEN names the systems, their batch sizes and the types."""
    training = given.setdefault("training", {})
    for key in ("systems", "batch_size"):
        training.pop(key, None)
    training["training_data"] = {"systems": ["system"], "batch_size": [1]}
    given.get("model", {}).setdefault("type_map", parameters["type_map"])
    return given


def is_for_energies(document: dict) -> bool:
    model = document.get("model", {})
    return lookup(model, "fitting_net.type", "ener") == "ener" and not {"spin", "model_dict"} & set(
        model
    )


def refusal(path: Path, document: dict) -> str | None:
    try:
        with chdir(path.parent):
            model = merge(document, {}).config.model
            if model.name != "deeppot":  # which any accepted settings can build
                count = np.size(lookup(model.network, "descriptor.sel", [0, 0]))
                elements = model.elements or chemical_symbols[1 : count + 1]
                for slots in slots_of(model.network):
                    slots.fill([8] * len(elements), 8)  # what the data would decide
                build(model.model_copy(update={"elements": elements}))
    except InputError as error:
        return " ".join(str(error).split())
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    for folder in parser.parse_args().folders:
        found = {path: refusal(path, doc) for path, doc in inputs(folder) if is_for_energies(doc)}
        for path, reason in found.items():
            if reason:
                print(f"  {path.relative_to(folder)}: {reason:.200}")
        print(f"{folder}: {list(found.values()).count(None)} of {len(found)} are accepted")


if __name__ == "__main__":
    main()
