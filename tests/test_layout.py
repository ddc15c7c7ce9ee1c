"""The rules of docs/architecture.md that import-linter cannot state."""

import ast
import re
from pathlib import Path

import grimp

import trainkeel
from trainkeel import registry

SOURCE = Path(trainkeel.__file__).parent
#: The registry's table, the packages that export a model's class lazily, and the stand-in for `dp`.
MAY_NAME_MODELS = ("families/", "registry/catalog.py", "atoms/__init__.py", "commands/dp/")
#: The hosted models share their names with their programs' formats and commands.
PROGRAMS = {"deepmd", "mace"}
MAY_NAME_PROGRAMS = ("atoms/deepmd/", "atoms/readers/", "atoms/prepare/record.py", "base/", "cli/")


def test_no_two_files_import_each_other():
    graph = grimp.build_graph("trainkeel", cache_dir=None)
    imports = {(a, b) for a in graph.modules for b in graph.find_modules_directly_imported_by(a)}
    assert len(imports) > 1000
    assert not {(a, b) for a, b in imports if a < b and (b, a) in imports}


def test_only_the_families_and_the_registry_hold_a_models_name():
    found = []
    for path in SOURCE.rglob("*.py"):
        if not (name := path.relative_to(SOURCE).as_posix()).startswith(MAY_NAME_MODELS):
            banned = set(registry.names()) - (
                PROGRAMS if name.startswith(MAY_NAME_PROGRAMS) else set()
            )
            pattern = re.compile(rf"(?:{'|'.join(banned)})(?!-kit)", re.IGNORECASE)
            found += [f"{name}: {line}" for line in code_of(path) if pattern.search(line)]
    assert not found


def code_of(path):
    """The lines of a file without its comments and docstrings, which may give an example."""
    tree = ast.parse(path.read_text("utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.unparse(tree).splitlines()
