"""Which of DeePMD-kit's models we build ourselves, and which need its own package."""

from trainkeel.base.settings import lookup
from trainkeel.registry.upstream_keys import is_off

#: The `se_e2_a` descriptor, under both of its names.
PLAIN_DESCRIPTORS = ("se_e2_a", "se_a")
#: What only the package adds to that descriptor, with the value that turns each off.
_EXTRAS: dict[str, object] = {
    "type": "standard",
    "use_srtab": "",
    "pair_exclude_types": [],
    "fitting_net.atom_ener": [],
    **{f"fitting_net.{key}": 0 for key in ("numb_fparam", "numb_aparam", "dim_case_embd")},
}


def needs_package(section: object) -> bool:
    """Tell whether the `model` section of an input asks for more than the plain `se_e2_a`.

    Example:
        >>> [needs_package({"descriptor": {"type": name}}) for name in ("se_e2_a", "dpa1")]
        [False, True]
    """
    descriptor = str(lookup(section, "descriptor.type", PLAIN_DESCRIPTORS[0])).strip().lower()
    is_plain = all(is_off(lookup(section, key), off) for key, off in _EXTRAS.items())
    return not (is_plain and descriptor in PLAIN_DESCRIPTORS)
