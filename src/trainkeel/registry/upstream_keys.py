"""The keys of an upstream program's config. Each is applied, ignored, or refused by its name."""

from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

from trainkeel.base.errors import InputError, suggest
from trainkeel.base.settings import Section, Tree, parse


class InputSection(Section):
    """A section of the input. Its fields are the keys that have an effect."""

    #: The values of `type` that are supported, the default first.
    types: ClassVar[tuple[str, ...]] = ()
    #: Maps other names of a key to the name of its field.
    aliases: ClassVar[dict[str, str]] = {}
    #: Keys that affect only output, speed or an unsupported feature, with spaces between them.
    ignored: ClassVar[str] = ""
    #: The keys of unsupported features, with the value that turns each off, as null does too.
    unsupported: ClassVar[dict[str, object]] = {}

    @classmethod
    def known_keys(cls) -> list[str]:
        """List every key that the program accepts in this section."""
        names = [*cls.model_fields, *cls.aliases, *cls.ignored.split(), *cls.unsupported]
        return [*names, "type"] if cls.types and "type" not in names else names

    @classmethod
    def subsections(cls) -> "dict[str, type[InputSection]]":
        """Return the classes of the sections within this one, by their keys."""
        return {
            name: field.annotation
            for name, field in cls.model_fields.items()
            if isinstance(field.annotation, type) and issubclass(field.annotation, InputSection)
        }


SectionT = TypeVar("SectionT", bound=InputSection)


def read_section(schema: type[SectionT], tree: Tree, source: str, prefix: str = "") -> SectionT:
    """Validate a section at the dotted `prefix`. A refusal has the program's own key names."""
    # The types come first, as the other keys of an unsupported type would only be noise.
    if problem := next(_unsupported_types(schema, tree, prefix), None):
        raise InputError(f"{source}: {problem}")
    problems: list[str] = []
    tree = _effective_keys(schema, tree, prefix, problems)
    if problems:
        raise InputError(f"{source}: " + "\n  ".join(problems))
    return parse(schema, tree, source)


def _supported_type(section: type[InputSection], value: object) -> str | None:
    """Return the section's type that `value` names, in any letter case, or None."""
    return {name.lower(): name for name in section.types}.get(str(value).strip().lower())


def _unsupported_types(section: type[InputSection], tree: object, prefix: str) -> Iterator[str]:
    if not isinstance(tree, dict):
        return
    for name, inner in section.subsections().items():
        yield from _unsupported_types(inner, tree.get(name), f"{prefix}{name}.")
    if section.types and "type" in tree and not _supported_type(section, tree["type"]):
        choices = " or ".join(section.types)
        yield f"{prefix}type is {tree['type']!r:.60}, which is not supported. Use {choices}."


def is_off(value: object, off: object) -> bool:
    """Tell whether `value` leaves an unsupported feature turned off, as `off` does."""
    if isinstance(value, dict) and "enable" in value:
        return not value["enable"]
    if isinstance(value, list):  # one null for each type, or for each layer
        return off == [] and all(item is None for item in value)
    return value is None or value == off or (off == "None" and value == "none")


def _effective_keys(
    section: type[InputSection], tree: object, prefix: str, problems: list[str]
) -> Any:
    """Keep the keys that have an effect, under their present names, and add to `problems`."""
    if not isinstance(tree, dict):
        return tree
    kept: Tree = {}
    for key, value in tree.items():
        name = section.aliases.get(key) or key
        if inner := section.subsections().get(name):
            kept[name] = _effective_keys(inner, value, f"{prefix}{name}.", problems)
        elif name in section.model_fields:
            if name in kept and kept[name] != value:
                problems.append(
                    f"{prefix}{key} is {value!r:.60}, but under another name it is "
                    f"{kept[name]!r:.60}. Keep one."
                )
            kept[name] = _supported_type(section, value) if name == "type" else value
        elif key not in section.known_keys():
            problems.append(f"unknown key '{prefix}{key}'. {_hint(key, section)}")
        elif key in section.unsupported and not is_off(value, section.unsupported[key]):
            problems.append(
                f"{prefix}{key} is {value!r:.60}, which is not supported. "
                "Remove it to go on without that feature."
            )
    return kept


def _hint(key: str, section: type[InputSection]) -> str:
    """Suggest the closest of all known keys, or else list those that have an effect."""
    hint = suggest(key, section.known_keys())
    return hint if hint.startswith("Did") else suggest(key, section.model_fields)
