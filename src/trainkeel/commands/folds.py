"""Cross-validation: a run for each fold, and the scores of each on the fold that it never saw."""

import csv
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from trainkeel.atoms.evaluate.writers import with_extras
from trainkeel.base.console import console_logging, log
from trainkeel.base.errors import InputError
from trainkeel.base.files import write_table
from trainkeel.base.migrations import stamp
from trainkeel.base.ranks import Ranks, joined
from trainkeel.base.remote import Remote, is_url, reason, shown
from trainkeel.base.settings import Tree
from trainkeel.commands.ensembles import Series
from trainkeel.commands.scoring import score
from trainkeel.commands.training import prepare_on_ranks
from trainkeel.engine.mirror import local_folder
from trainkeel.engine.outputs import writing_outputs
from trainkeel.engine.report_data import json_text
from trainkeel.engine.run_writer import Outcome
from trainkeel.registry.catalog import domain_of
from trainkeel.registry.domain import PreparedData, Request, Resumed, Tables
from trainkeel.registry.ensembles import FOLD
from trainkeel.registry.sections import Config

SCORES, PREDICTIONS = "folds.json", "out-of-fold.csv"


def cross_validate(series: Series, folds: int) -> tuple[list[Outcome], Tree | None]:
    """Train the folds that are not done. Once all are, also give what `folds.json` holds."""

    def prepare(
        ranks: Ranks, config: Config, tables: Tables, resumed: Resumed | None
    ) -> PreparedData:
        prepared = prepare_on_ranks(ranks, config, tables, resumed)
        ranks.on_main(lambda: prepared.require_folds(folds))
        return prepared

    with joined() as ranks, console_logging(ranks.is_main):
        config = ranks.on_all(series.merged)
        own = {k: domain_of(config.model.name).fold_settings(k, folds) for k in range(folds)}
        if given := own[0].keys() & series.settings.keys():
            raise InputError(f"--folds and --set {min(given)} are both given. Keep one.")
        outcomes = list(series.train(FOLD, own, prepare))
        if outcomes[-1].state != "done":
            return outcomes, None
        runs = [outcome.out for outcome in outcomes]
        return outcomes, ranks.on_main(lambda: _summarise(runs, config, series.out))


def _summarise(runs: Sequence[Path], config: Config, out: str) -> Tree:
    folder = local_folder(out)
    sources, settings = domain_of(config.model.name).own_data(config)
    with TemporaryDirectory() as scratch:
        tables = [Path(scratch, f"{fold}.csv") for fold in range(len(runs))]
        scores = []
        for fold, (run, table) in enumerate(zip(runs, tables, strict=True)):
            log.info("Testing the model of fold %d.", fold)
            scores.append(score(run, sources, Request(settings, split="test", out=table)))
        summary = _statistics(scores)
        with writing_outputs(overwrite=None) as outputs:
            page = outputs.claim(folder / SCORES, stamp("folds")["format"].encode())
            page.write_text(json_text("folds", summary), encoding="utf-8")
            _join_tables(tables, outputs.claim(folder / PREDICTIONS, mark=b"fold,"))
    if is_url(out):
        _upload(folder, out)
    return summary


def _statistics(scores: Sequence[Tree]) -> Tree:
    """Give each fold's metrics, with their mean and their sample standard deviation."""
    each = [
        {k: v for k, v in own.items() if isinstance(v, float) or k == "frames"} for own in scores
    ]
    names = [name for name in each[0] if name != "frames" and all(name in own for own in each)]
    values = {name: np.array([own[name] for own in each]) for name in names}
    return {
        "folds": each,
        "mean": {name: float(array.mean()) for name, array in values.items()},
        "std": {name: float(array.std(ddof=1)) for name, array in values.items()},
    }


def _join_tables(tables: Sequence[Path], out: Path) -> None:
    """Join the tables of `trainkeel test`, with the rows in the order of the user's files."""
    rows: list[tuple[list[object], dict[str, str]]] = []
    for fold, table in enumerate(tables):
        with table.open(newline="", encoding="utf-8") as file:
            rows += [([fold], row) for row in csv.DictReader(file)]
    for _, row in rows:
        row.pop("trained", None)  # none was
    rows.sort(key=lambda pair: (pair[1].get("file", ""), int(pair[1]["index"])))
    write_table(out, with_extras(["fold"], rows))


def _upload(folder: Path, url: str) -> None:
    try:
        for name in (SCORES, PREDICTIONS):
            Remote(url).put(folder / name, name)
    except Exception as error:  # each store's library has errors of its own
        raise InputError(
            f"cannot upload the folds' scores to {shown(url)}: {reason(error)}. They are in "
            f"{folder}, and the same command tries again."
        ) from None
