"""Paths as users write them."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from trainkeel.base.errors import InputError


def expanded(path: str | os.PathLike[str]) -> Path:
    """Expand `~` and `~user`. Any other name with a tilde is an ordinary one."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for an unknown user)


def destination(path: str | os.PathLike[str]) -> Path:
    """Expand a local path to write to. As a path, `s3://lab/a` would make a folder named `s3:`."""
    if re.match(r"(\w+::)*[A-Za-z][\w+.-]+:/", os.fspath(path)):
        raise InputError(
            f"{path} looks like a URL, and only `train` can write to one, given in full as text. "
            "Give a path on this machine, and copy the result from there."
        )
    return expanded(path)


def beside(source: str | os.PathLike[str], name: str) -> Path:
    """Find a file that another one names: in that one's folder, or else in the working one."""
    candidates = Path(source).parent / expanded(name), expanded(name)
    return next(filter(Path.exists, candidates), candidates[0])


def split_group(name: str, folders: Sequence[Path] = (Path(),)) -> tuple[str, str]:
    """Split `FILE#/GROUP` or `FILE#` in two, unless a file in `folders` really has that `#`."""
    marks = [at for at in range(len(name)) if name[at : at + 2] in ("#/", "#")]
    for at in marks:
        if not any((folder / expanded(name[: at + 1])).exists() for folder in folders):
            return name[:at], name[at + 1 :]
    return name, ""


def split_head(model: str | os.PathLike[str]) -> tuple[str, str | None]:
    """Split `MODEL#HEAD` in two, unless a file really has that name.

    Example:
        >>> split_head("foundation.model#pbe")
        ('foundation.model', 'pbe')
    """
    path, _, head = (name := os.fspath(model)).rpartition("#")
    is_split = path and head and "/" not in head and not os.path.lexists(expanded(name))
    return (path, head) if is_split else (name, None)


@contextmanager
def ascii_name(path: Path) -> Iterator[Path]:
    """Give the path, or a link to it with an ASCII name, for a library that takes no other."""
    if str(path).isascii():
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, path.name[-40:].encode("ascii", "replace").decode())
        link.symlink_to(path.absolute())
        yield link
