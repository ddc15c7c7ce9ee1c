"""Runs that differ only in their seed, each in a folder `seed-N` of the ensemble's."""

import json
import logging
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainkeel.api.config import assemble
from trainkeel.api.requests import Data, Inspection, data_settings
from trainkeel.api.sections import Config
from trainkeel.api.training import inspect_once, train_run
from trainkeel.base.console import speaking
from trainkeel.base.errors import InputError
from trainkeel.base.ranks import Ranks, joined
from trainkeel.base.remote import shown
from trainkeel.base.settings import assign
from trainkeel.engine.run_folder import BEST
from trainkeel.engine.trainer import Outcome

log = logging.getLogger("trainkeel")


def train_members(
    config: str | None,
    seeds: Sequence[int],
    data: Data,
    valid: Data,
    settings: Mapping[str, Any],
    out: str | None,
) -> Iterator[Outcome]:
    """One after the other, under one time limit, until one is stopped."""
    started, shared = time.monotonic(), _SharedInspection()
    with joined() as ranks, speaking(ranks.leads):
        names, tables = data_settings(data, valid)
        each = [_own({**settings, **names}, seed) for seed in seeds]
        if not out:
            name = Path(shown(config)).stem if config else assemble(None, each[0]).model.name
            out = f"runs/{name}"
        if Path(out, "config.yaml").exists():
            raise InputError(f"{out} holds a single run. Give the ensemble another --out.")
        if seeds[1:] and (init := settings.get("train.init")) and each[0]["train.init"] == init:
            log.warning("All members start from %s, so they will disagree less than usual.", init)
        for number, (seed, own) in enumerate(zip(seeds, each, strict=True), start=1):
            log.info("Seed %d, member %d of %d.", seed, number, len(seeds))
            folder = f"{out.rstrip('/')}/seed-{seed}"
            yield (outcome := train_run(config, own, tables, folder, started, shared))
            if outcome.state == "stopped":
                return


def members(model: str) -> list[str]:
    """Those of an ensemble's folder, by seed. Any other model stands for itself."""
    folder = Path(model)
    if not folder.is_dir() or (folder / BEST).exists():
        return [model]
    names = [path.name for path in folder.iterdir() if re.fullmatch(r"seed-\d+", path.name)]
    return [str(folder / name) for name in sorted(names, key=lambda n: int(n[5:]))] or [model]


def _own(settings: dict[str, Any], seed: int) -> dict[str, Any]:
    """A member's settings. Started from an ensemble, it takes over the member with its seed."""
    if (init := settings.get("train.init")) and members(str(init)) != [str(init)]:
        if not (start := Path(init, f"seed-{seed}")).is_dir():
            raise InputError(f"the ensemble {init} has no {start.name}. Give its own seeds.")
        settings["train.init"] = str(start)
    return settings | {"train.seed": seed}


class _SharedInspection:
    """Members share the check of the data if they have one start, and all are new or resumed."""

    def __init__(self) -> None:
        self._key: str | None = None
        self._inspection: Inspection | None = None

    def __call__(
        self, ranks: Ranks, config: Config, tables: Mapping[str, Any], resumed: Any, folder: Path
    ) -> Inspection:
        # Under one fixed seed, so that a member does not depend on the list of the others.
        tree = config.model_dump(exclude_unset=True)
        assign(tree, "train.seed", 0)
        key = json.dumps([tree, resumed], default=str)
        if self._inspection is None or key != self._key:
            self._key, self._inspection = key, None  # or the data would be in memory twice
            common = type(config).model_validate(tree)
            self._inspection = inspect_once(ranks, common, tables, resumed, folder)
        found = self._inspection.config
        train = found.train.model_copy(update={"seed": config.train.seed})
        return replace(self._inspection, config=found.model_copy(update={"train": train}))
