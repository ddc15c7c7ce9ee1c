"""Paths as users write them."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` or `~user` as that home folder. Any other name with a tilde is an ordinary one."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for an unknown user)


def split_group(name: str, folders: Sequence[Path] = (Path(),)) -> tuple[str, str]:
    """`FILE#/GROUP` or `FILE#` as its two parts. A name in `folders` may end in `#` too."""
    marks = [at for at in range(len(name)) if name[at : at + 2] in ("#/", "#")]
    for at in marks:
        if not any((folder / expanded(name[: at + 1])).exists() for folder in folders):
            return name[:at], name[at + 1 :]
    return name, ""


@contextmanager
def ascii_name(path: Path) -> Iterator[Path]:
    """The path, or a link to it, for a library that takes no name but a UTF-8 one."""
    if str(path).isascii():
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, path.name[-40:].encode("ascii", "replace").decode())
        link.symlink_to(path.absolute())
        yield link
