"""What the readers can find: code -> (cause, cure). Scripts depend on the codes."""

CODES: dict[str, tuple[str, str]] = {
    # Errors on a file or system
    "unreadable-file": (
        "A file of a system is damaged or holds no numbers, or a file breaks off in the middle.",
        "Copy or export it again.",
    ),
    "missing-file": (
        "A system has no coordinates, or neither a box nor a `nopbc` file. On a table's row: "
        "no file has its name, or several do.",
        "Add the file.",
    ),
    "bad-types": (
        "A system's atom types are not whole numbers, or have no name in the type map.",
        "Correct `type.raw` or `type_map.raw`.",
    ),
    "atom-count-mismatch": (
        "`type.raw` and the coordinates give different numbers of atoms.",
        "Export the system again.",
    ),
    "frame-count-mismatch": (
        "The files of a set hold different numbers of frames.",
        "Export the system again.",
    ),
    "ambiguous-label": (
        "Two keys could hold a label, and their values differ.",
        "Choose one in `data.keys`.",
    ),
    "missing-key": (
        "No frame of a file has the key named in `data.keys`.",
        "Name one of the keys listed.",
    ),
    # Errors on a frame
    "broken-frame": (
        "A frame or row cannot be parsed, or its atom count is not its number of lines.",
        "Correct or remove the frame.",
    ),
    "truncated-frame": (
        "The file ends inside a frame, as when a job is killed.",
        "Remove the frame, or copy the file again.",
    ),
    "label-shape": (
        "A label has the wrong number of values, such as forces for another number of atoms.",
        "Export the frame again.",
    ),
    "non-numeric-label": ("A label is not made of numbers.", "Correct or remove the label."),
    "stress-virial-mismatch": (
        "A frame has a stress and a virial, and the virial is not -volume × stress.",
        "Choose one in `data.keys`, or declare `data.units.stress`.",
    ),
    "stress-without-cell": (
        "A frame has a stress but no volume.",
        "Add the cell, or remove the stress.",
    ),
    "nan-energy": (
        "The energy is NaN. With another label this is a warning, and the energy is missing.",
        "Compute the frame again, or remove it.",
    ),
    "disordered-site": (
        "A site of a CIF file or a pymatgen structure is shared, or partly occupied.",
        "Order the structure, or remove it.",
    ),
    "missing-target": (
        "A target is absent, empty or NaN. With another target this is a warning, and the loss "
        "masks it.",
        "Give the value, or remove the sample.",
    ),
    "missing-value": (
        "A sample lacks its weight, state, fidelity or group. For an id this is a warning.",
        "Give the value, or remove the sample.",
    ),
    "bad-value": (
        "A target, weight, state or fidelity is text or infinite, a weight is negative, a "
        "fidelity is no whole number from 0, or states differ in size.",
        "Correct or remove the sample.",
    ),
    "no-atoms": ("A frame has no atoms.", "Remove the frame."),
    "bad-coordinates": (
        "A position or cell vector is NaN, infinite or beyond 1,000,000 Å.",
        "Remove the frame.",
    ),
    "no-volume": (
        "A periodic cell has a zero vector, or vectors that depend on each other.",
        "Give the cell, or mark the frame as not periodic.",
    ),
    "tiny-cell": (
        "A periodic cell is under 0.1 Å thick, or has under 0.1 Å³ an atom.",
        "Correct the cell, or declare `data.units.length`.",
    ),
    "frame-too-large": (
        "A frame has over 1,000,000 atoms, or about 20,000,000 pairs within the cutoff.",
        "Cut it up or remove it, or check `model.cutoff` and `data.units.length`.",
    ),
    # Warnings
    "unnamed-types": (
        "A system has no `type_map.raw`, and the model names no elements.",
        "Add `type_map.raw`.",
    ),
    "unused-data": (
        "Files, columns or lines that could matter are not read, such as `fparam.npy`.",
        "Check that the model can do without them.",
    ),
    "unread-label": (
        "A label was not found, though a key may hold it; or a `free_energy` differs from it.",
        "Name the key in `data.keys`.",
    ),
    "not-converged": (
        "The electronic loop of a VASP step ran into NELM.",
        "Compute the frame again, or remove it.",
    ),
    "units-not-applied": (
        "`data.units` is set, but VASP's own output has known units, or a group has no row.",
        "Nothing, if the setting is meant for other files.",
    ),
    "repeated-path": (
        "A file or system is named more than once, so its frames count as often.",
        "Name it once, unless that weight is meant.",
    ),
}
