"""Count the params files of Basenji, Baskerville and Borzoi that trainkeel accepts.

    python benchmarks/baskerville_params.py baskerville/ borzoi/ basenji/ [--history]

The folders are clones, and may be bare. A params file is any JSON file with a `model` section. It
counts if its `train` section is translated and its model can be built.
"""

import argparse
import json
import logging
import subprocess
from collections.abc import Iterator
from pathlib import Path

import torch

from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.registry.merge import merge
from trainkeel.registry.models import build


def git(clone: Path, *arguments: str) -> str:
    command = ["git", "-C", str(clone), *arguments]
    return subprocess.run(command, capture_output=True, check=True).stdout.decode(errors="replace")


def json_blobs(clone: Path, history: bool) -> Iterator[tuple[str, str]]:
    """Yield the hash and the name of each JSON file, or of each version that one ever had."""
    if history:
        for line in git(clone, "rev-list", "--objects", "--missing=allow-any", "HEAD").splitlines():
            blob, _, name = line.partition(" ")
            if name.endswith(".json"):
                yield blob, f"{name} ({blob:.7})"
    else:
        for line in git(clone, "ls-tree", "-r", "HEAD").splitlines():
            _, _, blob, name = line.split(maxsplit=3)
            if name.endswith(".json"):
                yield blob, name


def params_files(clone: Path, history: bool) -> Iterator[tuple[str, str]]:
    for blob, name in json_blobs(clone, history):
        if '"model"' in (text := git(clone, "cat-file", "blob", blob)):
            yield name, text


def refusal(text: str) -> str | None:
    try:
        with torch.device("meta"):
            build(merge(json.loads(text), {}).config.model)
    except json.JSONDecodeError as error:
        return f"it is not JSON: {error}"
    except InputError as error:
        return " ".join(str(error).split())
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", nargs="+", type=Path)
    parser.add_argument("--history", action="store_true", help="try every version of each file")
    arguments = parser.parse_args()
    log.setLevel(logging.ERROR)
    for clone in arguments.clones:
        found = {name: refusal(text) for name, text in params_files(clone, arguments.history)}
        for name, reason in sorted(found.items()):
            if reason:
                print(f"  {name}: {reason:.200}")
        print(f"{clone}: {list(found.values()).count(None)} of {len(found)} are accepted")


if __name__ == "__main__":
    main()
