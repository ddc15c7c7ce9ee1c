"""The blocks that a job has scored so far, in a database that a kill cannot damage."""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from trainkeel.base.errors import InputError
from trainkeel.base.migrations import stamp
from trainkeel.base.words import listing
from trainkeel.genome.variants.blocks import Block, Listing
from trainkeel.genome.variants.vcf import LeftOut, Variant


class Progress:
    """Stores blocks by their numbers. `resumed` opens it."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def count(self) -> int:
        """Count the blocks, which are the first ones of the job."""
        return int(self._database.execute("SELECT count(*) FROM blocks").fetchone()[0])

    def append(self, blocks: list[Block]) -> None:
        """Store the next blocks, all or none."""
        rows = [(json.dumps(block.listing), block.scores.tobytes()) for block in blocks]
        with self._database:
            self._database.executemany("INSERT INTO blocks VALUES (?, ?)", rows)

    def listings(self) -> Iterator[Listing]:
        """Yield what each block is of, in order."""
        for (text,) in self._database.execute("SELECT listing FROM blocks ORDER BY rowid"):
            yield _parsed(text)

    def blocks(self, shape: tuple[int, int]) -> Iterator[Block]:
        """Yield each block, in order. `shape` is that of a row of scores."""
        for text, scores in self._database.execute("SELECT * FROM blocks ORDER BY rowid"):
            yield Block(_parsed(text), np.frombuffer(scores, np.float32).reshape(-1, *shape))


def _parsed(text: str) -> Listing:
    variants, rows, left_out, without_gene = json.loads(text)
    return Listing(
        [*map(Variant._make, variants)], rows, [*map(LeftOut._make, left_out)], without_gene
    )


@contextmanager
def resumed(path: Path, job: Mapping[str, object], overwrite: bool) -> Iterator[Progress]:
    """Open and lock a job's progress, and remove it once the job has ended well.

    Args:
        job: All that the scores depend on, by the name that a message gives it.
        overwrite: Whether to discard the progress of another job, which is otherwise refused.
    """
    described = json.dumps(stamp("variants") | dict(job))
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            database.execute("BEGIN EXCLUSIVE")
            database.execute("CREATE TABLE IF NOT EXISTS job (description TEXT)")
            database.execute("CREATE TABLE IF NOT EXISTS blocks (listing TEXT, scores BLOB)")
            progress, before = Progress(database), database.execute("SELECT * FROM job").fetchone()
            if before != (described,):
                if progress.count() and not overwrite:
                    raise _other_job(path, json.loads(before[0]), json.loads(described))
                database.execute("DELETE FROM blocks")
                database.execute("DELETE FROM job")
                database.execute("INSERT INTO job VALUES (?)", (described,))
            database.commit()
            yield progress
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise InputError(f"{path} is in use by another job. Choose another --out.") from None
        raise InputError(
            f"cannot keep the progress in {path}: {error}. Choose another --out."
        ) from None
    path.unlink()


def _other_job(path: Path, before: Mapping[str, object], now: Mapping[str, object]) -> InputError:
    changed = listing(key for key in now if before.get(key) != now[key])
    return InputError(
        f"{path} holds the progress of a job that differs in its {changed}. Undo that to resume, "
        "choose another --out, or start anew with --overwrite."
    )
