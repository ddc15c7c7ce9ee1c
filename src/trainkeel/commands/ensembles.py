"""Several runs from one command: `seed-N` for an ensemble, and `fold-N` for a cross-validation."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trainkeel.base.console import console_logging, log
from trainkeel.base.errors import InputError
from trainkeel.base.paths import expanded
from trainkeel.base.ranks import Ranks, joined
from trainkeel.base.remote import shown
from trainkeel.base.settings import Layer, assign
from trainkeel.commands.arguments import Data, data_settings
from trainkeel.commands.training import Preparer, prepare_on_ranks, train_run
from trainkeel.engine.run_writer import Outcome
from trainkeel.registry.domain import PreparedData, Resumed, Tables
from trainkeel.registry.ensembles import FOLD, SEED, numbered
from trainkeel.registry.merge import merge
from trainkeel.registry.sections import Config


def train_members(
    config: str | None,
    seeds: Sequence[int],
    data: Data,
    valid: Data,
    settings: Layer,
    out: str | None,
) -> Iterator[Outcome]:
    """Train a run for each seed."""
    series = Series.of(config, data, valid, settings, out)
    init = settings.get("train.init")
    if len(seeds) > 1 and init and not numbered(str(init), SEED):
        log.warning("All members start from %s, so they will disagree less than usual.", init)
    return series.train(SEED, {seed: {"train.seed": seed} for seed in seeds}, _SharedPreparation())


@dataclass(frozen=True)
class Series:
    """What the runs in one folder have in common."""

    config: str | None
    settings: Layer
    tables: Tables
    out: str

    @classmethod
    def of(
        cls, config: str | None, data: Data, valid: Data, settings: Layer, out: str | None
    ) -> "Series":
        """Gather the arguments of `train`, and name the folder as it would."""
        names, tables = data_settings(data, valid)
        series = cls(config, settings | names, tables, out or "")
        if not out:
            name = Path(shown(config)).stem if config else series.merged().model.name
            series = replace(series, out=f"runs/{name}")
        return series

    def merged(self) -> Config:
        """Assemble the common config. A folder of starting models has its first stand for all."""
        init = str(self.settings.get("train.init") or "")
        starts = [*numbered(init, SEED).values(), *numbered(init, FOLD).values()] if init else []
        start = {"train.init": starts[0]} if starts else {}
        return merge(self.config, self.settings | start).config

    def train(self, kind: str, own: Mapping[int, Layer], preparer: Preparer) -> Iterator[Outcome]:
        """Train each run in turn with its `own` settings, under one time limit, until one stops."""
        started, other = time.monotonic(), {SEED: FOLD, FOLD: SEED}[kind]
        with joined() as ranks, console_logging(ranks.is_main):
            if (expanded(self.out) / "config.yaml").exists():
                raise InputError(f"{self.out} holds a single run. Give the {kind}s another --out.")
            if numbered(self.out, other):
                raise InputError(f"{self.out} holds {other}s. Give the {kind}s another --out.")
            each = {n: self.settings | self._start(kind, n) | own[n] for n in own}
            for count, (number, settings) in enumerate(each.items(), start=1):
                log.info("%s %d, run %d of %d.", kind.title(), number, count, len(each))
                folder = f"{self.out.rstrip('/')}/{kind}-{number}"
                outcome = train_run(self.config, settings, self.tables, folder, started, preparer)
                yield outcome
                if outcome.state == "stopped":
                    return

    def _start(self, kind: str, number: int) -> Layer:
        """If `train.init` is a folder of such runs too, each starts from that of its number."""
        init = self.settings.get("train.init")
        if not (init and (starts := numbered(str(init), kind))):
            return {}
        if number not in starts:
            raise InputError(f"{init} has no {kind}-{number}. Give its own {kind}s.")
        return {"train.init": starts[number]}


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
