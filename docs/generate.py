"""Write the tables of config.md and commands.md from the code: `python docs/generate.py`.

Each page keeps what stands above its marker, so its introduction is edited in the page itself.
"""

import ast
import inspect
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from trainkeel import registry
from trainkeel.base.settings import lookup
from trainkeel.cli import app
from trainkeel.engine.plan import DEFAULT_STEPS
from trainkeel.registry.merge import merge
from trainkeel.registry.schema import config_class

MARKER = "<!-- `python docs/generate.py` writes the rest of this page from the code. -->\n"

#: The built-in models, with their names in the manual.
TITLES = {
    "deeppot": "DeepPot-SE",
    "m3gnet": "M3GNet",
    "megnet": "MEGNet",
    "mace": "MACE",
    "deepmd": "DPA",
    "seqnn": "SeqNN",
}
_STRUCTURES = ("deeppot", "m3gnet", "megnet", "mace", "deepmd")
#: Each table's heading, which starts with its section, and the models that it is for.
SECTIONS = {
    "train": TITLES,
    "data for structures": _STRUCTURES,
    "data for genomes": ["seqnn"],
    **{f"model for {title}": [name] for name, title in TITLES.items()},
    "loss for structures": _STRUCTURES,
    "loss for genomes": ["seqnn"],
    "optimizer": TITLES,
    "schedule": TITLES,
    "augment for genomes": ["seqnn"],
    "transfer for genomes": ["seqnn"],
    **dict.fromkeys(("check", "guard", "checkpoint", "log"), TITLES),
}


class Key(NamedTuple):
    """One setting of one model, with both of its texts in Markdown."""

    default: str
    meaning: str


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


@cache
def _docstrings(section: type[BaseModel]) -> dict[str, str]:
    """Read the text under each field. Pydantic could collect it, but would on every import."""
    found = {}
    for owner in reversed(section.__mro__[: section.__mro__.index(BaseModel)]):
        for pair in pairwise(ast.parse(inspect.getsource(owner)).body[0].body):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(text)):
                    found[name] = " ".join(text.split())
    return found


def _fields(section: type[BaseModel], prefix: str) -> Iterator[tuple[str, FieldInfo, str]]:
    """Yield the dotted key, the field and the description of each setting in a section."""
    for name, field in section.model_fields.items():
        key = f"{prefix}.{name}"
        if isinstance(field.default, BaseModel):
            yield from _fields(type(field.default), key)
            continue
        meaning, choices = _docstrings(section)[name], get_args(field.annotation)
        if get_origin(field.annotation) is Literal and len(choices) > 1:
            meaning += " The choices are " + ", ".join(f"`{choice}`" for choice in choices) + "."
        yield key, field, meaning


def _merged_defaults(model: str, kind: str) -> dict:
    """Merge an empty config, and add the two defaults that a run fills in as it starts."""
    target = {"data.keys.targets": ["any"]} if kind == "property" else {}
    config = merge(None, {"model.name": model} | target).config
    values = config.model_dump(mode="json")
    if kind == "property":
        values["data"]["keys"]["targets"] = values["model"]["targets"] = []
    if kind == "potential":
        weights = registry.lookup(model).recipe(kind).weights_for(config.loss)
        for term in ("energy", "forces", "virial", "stress"):
            start, end = weights.get(term, (0, 0))
            values["loss"][term] = start if start == end else [start, end]
    if config.train.epochs is None and config.train.steps is None:
        values["train"]["steps"] = DEFAULT_STEPS
    return values


def _keys(model: str, kind: str) -> dict[str, Key]:
    """Describe every setting of a model that learns this kind of task."""
    values, keys = _merged_defaults(model, kind), {}
    for section, declared in config_class(model).model_fields.items():
        for key, field, meaning in _fields(declared.annotation, section):
            value = lookup(values, key, field.default)
            if field.is_required() and not key.endswith(".name"):
                keys[key] = Key("required", meaning)
            else:
                keys[key] = Key(
                    f"`{value if isinstance(value, str) else json.dumps(value)}`", meaning
                )
    return keys


def _differ(found: dict[str, Key]) -> bool:
    return len({key.default for key in found.values()}) > 1


def _row(name: str, found: dict[str, Key], in_all: bool) -> list[str]:
    """Describe a key, from its entry in each model that has it."""
    default, meaning = next(iter(found.values()))
    for label, key in found.items():
        if key.meaning not in meaning:
            meaning += f" For {label}: {key.meaning}"
    if not in_all:
        meaning = f"Only for {', '.join(found)}. {meaning}"
    return [f"`{name}`", "[by model](#defaults-by-model)" if _differ(found) else default, meaning]


def config_tables() -> str:
    """Give the defaults that differ between the models, and then a table for each section."""
    # A model that can learn two kinds of task has two sets of defaults, each under its own label.
    keys, model_of = {}, {}
    for model, title in TITLES.items():
        kinds = registry.lookup(model).kinds
        for kind in kinds:
            label = f"{title} {kind}" if len(kinds) > 1 else title
            keys[label], model_of[label] = _keys(model, kind), model

    tables, comparison, shown = [], [], set()
    for heading, models in SECTIONS.items():
        labels = [label for label in keys if model_of[label] in models]
        names = dict.fromkeys(name for label in labels for name in keys[label])
        rows = []
        for name in (name for name in names if name.split(".")[0] == heading.split()[0]):
            found = {label: keys[label][name] for label in labels if name in keys[label]}
            rows.append(_row(name, found, in_all=len(found) == len(labels)))
            shown |= {(label, name) for label in found}
            if _differ(found):
                defaults = [found[label].default if label in found else "" for label in keys]
                comparison.append([f"`{name}`", *defaults])
        tables.append(f"## {heading}\n\n{_table(['Key', 'Default', 'Meaning'], rows)}")
    missing = {(label, name) for label in keys for name in keys[label]} - shown
    assert not missing, f"add a table to SECTIONS for {missing}"
    return "\n".join([_table(["Key", *keys], comparison), *tables])


def command_tables() -> str:
    """Give each command's usage line, its help and a table of its arguments and options."""
    parts = []
    for name, command in typer.main.get_command(app).commands.items():
        usage, rows = [f"trainkeel {name}"], []
        for parameter in command.params:
            words = [parameter.opts[0]] if parameter.param_type_name == "option" else []
            spelling = " ".join(filter(None, [*words, parameter.metavar]))
            if parameter.required or not words:
                usage.append(spelling)
            default = f" The default is `{parameter.default}`." if parameter.default else ""
            rows.append([f"`{spelling.replace(' | ', '` or `')}`", parameter.help + default])
        parts.append(
            f"## {name}\n\n```text\n{' '.join(usage)} [OPTIONS]\n```\n\n"
            f"{inspect.cleandoc(command.help)}\n\n{_table(['Argument', 'Meaning'], rows)}"
        )
    # The help lists any plug-in that is installed here, which the manual should not.
    return "\n".join(parts).replace(", ".join(registry.names()), ", ".join(sorted(TITLES)))


def pages() -> dict[Path, str]:
    """Give the path and the up-to-date text of each generated page."""
    texts = {}
    for name, tables in (("config.md", config_tables), ("commands.md", command_tables)):
        path = Path(__file__).with_name(name)
        introduction, _ = path.read_text(encoding="utf-8").split(MARKER)
        texts[path] = f"{introduction}{MARKER}\n{tables()}"
    return texts


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
