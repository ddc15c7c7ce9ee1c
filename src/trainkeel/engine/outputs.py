"""The one way in which a command writes its results: whole, and never over the user's work."""

import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from trainkeel.base import inputs
from trainkeel.base.caching import cache_folder, digest
from trainkeel.base.errors import InputError
from trainkeel.base.files import PARTIAL, atomic_write, file_checksum, sync_file, sync_folder
from trainkeel.base.paths import destination
from trainkeel.base.signals import before_dying
from trainkeel.engine.run_folder import REPORT, run_that_owns

#: A format's mark counts only this near the start of a file.
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class _Output:
    #: The path as the user gave it.
    name: Path
    #: The path with its links followed, so that a link stays a link.
    target: Path
    #: The file that is written, and then renamed to the target.
    partial: Path
    mark: bytes | None


class Outputs:
    """The files that one command writes. `writing_outputs` makes it."""

    def __init__(self, overwrite: bool | None, read: Collection[Path], run: Path | None) -> None:
        self._overwrite, self._read = overwrite, read
        self._report = run and run.resolve() / REPORT
        self._claimed: list[_Output] = []
        self._checksums: dict[tuple[Path, int, int, int], str] = {}
        self._incomplete: InputError | None = None

    def claim(self, path: Path, mark: bytes | None = None) -> Path:
        """Give an empty file to write, with the same suffix. It becomes `path` if all goes well.

        A file that is there already is replaced only if an earlier command wrote it. That is known
        by its checksum or, for a format that nobody adds their own work to, by `mark`.
        """
        target = Path(os.path.realpath(destination(path)))
        if any(output.target == target for output in self._claimed):
            raise InputError(f"{path} is named for two outputs. Give each its own name.")
        partial = target.parent / f".{secrets.token_hex(6)}{PARTIAL}{path.suffix}"
        output = _Output(path, target, partial, mark)
        self._claimed.append(output)
        self._require_free(output)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.touch(exist_ok=False)
        return partial

    def require_free(self, path: Path) -> None:
        """Refuse early what `claim` would, for a long job that claims its output at the end."""
        target = Path(os.path.realpath(destination(path)))
        self._require_free(_Output(path, target, target, None))

    def fail_afterwards(self, error: InputError) -> None:
        """Keep the outputs, and then raise an error that says what they lack."""
        self._incomplete = error

    def _require_free(self, output: _Output) -> None:
        """Refuse a target that belongs to a run, to the command's input or to the user."""
        name, target = output.name, output.target
        if target != self._report and (run := run_that_owns(target)):
            raise InputError(f"{name} belongs to the run in {run}. Choose another name.")
        if not target.exists():
            return
        if not target.is_file():
            raise InputError(f"{name} is a folder or a device. Give the name of a file.")
        read = [path for path in self._read if path.exists()]
        is_ours = self._is_ours(output)
        is_in_input = any(path.is_dir() and target.is_relative_to(path.resolve()) for path in read)
        if any(map(target.samefile, read)) or (is_in_input and not is_ours):
            raise InputError(
                f"{name} is read by this command, and would be lost. Choose another name."
            )
        if not (is_ours or self._overwrite):
            flag = "" if self._overwrite is None else ", or add --overwrite"
            raise InputError(
                f"{name} exists, and is not an output of trainkeel as it was written. Choose "
                f"another --out{flag}."
            )

    def _is_ours(self, output: _Output) -> bool:
        """Tell whether the target is as an earlier command wrote it."""
        target = output.target
        with suppress(OSError):
            if output.mark is not None:
                with target.open("rb") as file:
                    return output.mark in file.read(_HEAD_BYTES)
            expected, stat = _receipt(target).read_text(), target.stat()
            # This is asked before and after the command's work, and the file may be large.
            version = target, stat.st_ino, stat.st_size, stat.st_ctime_ns
            if version not in self._checksums:
                self._checksums[version] = file_checksum(target)
            return self._checksums[version] == expected
        return False

    def _commit(self) -> None:
        """Give the files their names, once every one of them is on the disk."""
        for output in self._claimed:
            self._require_free(output)  # only now is all known that the command reads
            sync_file(output.partial)
        checksums = [file_checksum(output.partial) for output in self._claimed]
        for output, checksum in zip(self._claimed, checksums, strict=True):
            with suppress(OSError):
                shutil.copymode(output.target, output.partial)
            output.partial.replace(output.target)
            sync_folder(output.target.parent)
            if self._overwrite is not None:
                _write_receipt(output.target, checksum)
        if self._incomplete:
            raise self._incomplete

    def _discard(self) -> None:
        for output in self._claimed:
            with suppress(OSError):
                output.partial.unlink()

    def _failure(self, error: OSError) -> InputError | None:
        """Put an error into words, unless it is about some other file."""
        failed = Path(error.filename) if isinstance(error.filename, str) else None
        names = [
            str(output.name)
            for output in self._claimed
            if failed is None or failed in (output.partial, output.target, *output.target.parents)
        ]
        if not names:
            return None
        # A failed write to an open file does not say which file it was.
        which = " or ".join(names[:2]) + (" or the rest" if len(names) > 2 else "")
        return InputError(f"cannot write {which}: {error.strerror or error}. Choose another place.")


@contextmanager
def writing_outputs(overwrite: bool | None, report_of: Path | None = None) -> Iterator[Outputs]:
    """Enclose a command's reading and writing. Its outputs appear at the end, or not at all.

    `overwrite` lets it replace someone else's file, but never one that it reads or a run's output.
    It is None for a command that replaces nothing, and so keeps no checksum. `report_of` names
    the run whose report it may renew.
    """
    with inputs.collecting() as read:
        outputs = Outputs(overwrite, read, report_of)
        try:
            with before_dying(outputs._discard):
                yield outputs
                outputs._commit()
        except OSError as error:
            raise outputs._failure(error) or error from None
        finally:
            outputs._discard()


def _write_receipt(target: Path, checksum: str) -> None:
    with suppress(OSError):  # without it, the next time needs --overwrite
        receipt = _receipt(target)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        atomic_write(receipt, checksum)


def _receipt(target: Path) -> Path:
    """Name the file that holds the checksum of what was last written to this path."""
    return cache_folder() / "outputs" / digest(str(target))
