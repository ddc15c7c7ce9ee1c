"""Runs that differ only in their seed, each in a folder `seed-N` of the ensemble's."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from trainkeel.base.console import console_logging, log
from trainkeel.base.errors import InputError
from trainkeel.base.paths import expanded
from trainkeel.base.ranks import Ranks, joined
from trainkeel.base.remote import shown
from trainkeel.base.settings import Layer, assign
from trainkeel.commands.arguments import Data, data_settings
from trainkeel.commands.training import prepare_on_ranks, train_run
from trainkeel.engine.run_writer import Outcome
from trainkeel.registry.domain import PreparedData, Resumed, Tables
from trainkeel.registry.ensembles import by_seed
from trainkeel.registry.merge import assemble
from trainkeel.registry.sections import Config


def train_members(
    config: str | None,
    seeds: Sequence[int],
    data: Data,
    valid: Data,
    settings: Layer,
    out: str | None,
) -> Iterator[Outcome]:
    """Train a run for each seed in turn, under one time limit, until one is stopped."""
    started, shared = time.monotonic(), _SharedPreparation()
    with joined() as ranks, console_logging(ranks.is_main):
        names, tables = data_settings(data, valid)
        each = [_member_settings({**settings, **names}, seed) for seed in seeds]
        if not out:
            name = Path(shown(config)).stem if config else assemble(None, each[0]).model.name
            out = f"runs/{name}"
        if (expanded(out) / "config.yaml").exists():
            raise InputError(f"{out} holds a single run. Give the ensemble another --out.")
        init = settings.get("train.init")
        if len(seeds) > 1 and init and each[0]["train.init"] == init:
            log.warning("All members start from %s, so they will disagree less than usual.", init)
        for number, (seed, own) in enumerate(zip(seeds, each, strict=True), start=1):
            log.info("Seed %d, member %d of %d.", seed, number, len(seeds))
            folder = f"{out.rstrip('/')}/seed-{seed}"
            yield (outcome := train_run(config, own, tables, folder, started, shared))
            if outcome.state == "stopped":
                return


def _member_settings(settings: Layer, seed: int) -> Layer:
    """Give a member's settings. If it starts from an ensemble, it takes the member of its seed."""
    if (init := settings.get("train.init")) and (starts := by_seed(str(init))):
        if seed not in starts:
            raise InputError(f"the ensemble {init} has no seed-{seed}. Give its own seeds.")
        settings["train.init"] = starts[seed]
    return settings | {"train.seed": seed}


class _SharedPreparation:
    """Members share the check of the data if they have one start, and all are new or resumed."""

    def __init__(self) -> None:
        self._key: str | None = None
        self._prepared: PreparedData | None = None

    def __call__(
        self, ranks: Ranks, config: Config, tables: Tables, resumed: Resumed | None
    ) -> PreparedData:
        # Under one fixed seed, so that a member does not depend on the list of the others.
        tree = config.model_dump(exclude_unset=True)
        assign(tree, "train.seed", 0)
        key = json.dumps([tree, resumed and resumed.model], default=str)
        if self._prepared is None or key != self._key:
            self._key, self._prepared = key, None  # or the data would be in memory twice
            common = type(config).model_validate(tree)
            self._prepared = prepare_on_ranks(ranks, common, tables, resumed)
        seeded = self._prepared.config.with_values("train", seed=config.train.seed)
        return replace(self._prepared, config=seeded)
