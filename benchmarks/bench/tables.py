"""Whatever results there are, as Markdown."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter

from . import variants
from .results import Result, Results
from .works import (
    ACCURACY,
    LARGER,
    ONE_THREAD,
    OURS,
    SEEDS,
    TRIALS,
    TWO_THREADS,
    WARM,
    WORKS,
    Part,
    Trial,
    sides_of,
)

Row = dict[str, str]
Figures = dict[str, float]

#: Each is the time of the peer that is fastest at it, over ours.
_LEADS = {
    "Lead in the median step": attrgetter("median"),
    "In the mean step": attrgetter("mean"),
    "In prediction": attrgetter("prediction_seconds"),
}


def page(results: Results) -> str:
    tables = {part.title: _steps(results, part) for part in (ONE_THREAD, TWO_THREADS, LARGER)}
    tables[WARM.title] = _starts(results)
    tables[ACCURACY.title] = _accuracy(results)
    tables["Variants a second, on one thread"] = variants.rows(results.folder)
    tables["Where our step's time goes"] = _profile(results)
    sections = {title: table(rows) for title, rows in tables.items()} | _notes(results)
    return "\n\n".join(f"## {title}\n\n{text}" for title, text in sections.items() if text)


def table(rows: Iterable[Row]) -> str:
    rows = list(rows)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def spread(seconds: list[float]) -> Row:
    low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
    return {
        "Median step, s": f"{median:.3g}",
        "Quartiles": f"{low:.3g} to {high:.3g}",
        "Mean": f"{statistics.mean(seconds):.3g}",
    }


def _over(rounds: list[Figures]) -> Row:
    """Each figure's median, and for a ratio of several rounds its range too."""
    row = {"Rounds": str(len(rounds))}
    for column in dict.fromkeys(column for figures in rounds for column in figures):
        values = [figures[column] for figures in rounds if column in figures]
        row[column] = f"{statistics.median(values):.4g}"
        if column in (*_LEADS, "Times as soon"):
            extremes = f" ({min(values):.1f} to {max(values):.1f})" if values[1:] else ""
            row[column] = f"{statistics.median(values):.1f}{extremes}"
    return row


def _steps(results: Results, part: Part) -> Iterator[Row]:
    for work in WORKS:
        sides, rounds = sides_of(work, part), defaultdict(list)
        for seed in SEEDS:
            trials = (Trial(work, part, side, seed) for side in sides)
            found = {trial.side: result for trial in trials if (result := results.sound(trial))}
            peers = [result for side, result in found.items() if not side.is_ours]
            for side, result in found.items():
                rounds[side].append(_pace(result, peers if side.is_ours else []))
        for side, figures in rounds.items():
            yield {"Work": work.name, "Side": side.name, **_over(figures)}


def _pace(result: Result, peers: list[Result]) -> Figures:
    [trained] = result.of("trained")
    leads = {c: min(map(of, peers)) / of(result) for c, of in _LEADS.items()} if peers else {}
    return {
        "Median step, ms": 1000 * result.median,
        "Mean": 1000 * result.mean,
        "Cores used": sum(result.step_seconds("cpu")) / sum(result.step_seconds()),
        "First step, s": result.of("step")[0]["time"],
        "Predictions a second": result.batch_size / result.prediction_seconds,
        "Peak GB": trained["peak_bytes"] / 1e9,
        "Thousands of parameters": trained["parameters"] / 1000,
        **leads,
    }


def _starts(results: Results) -> Iterator[Row]:
    for work in WORKS:
        runs = filter(None, (results.sound(Trial(work, WARM, OURS, seed)) for seed in SEEDS))
        if rounds := [{"First step, s": run.of("step")[0]["time"]} for run in runs]:
            yield {"Work": work.name, **_over(rounds)}


def _accuracy(results: Results) -> Iterator[Row]:
    for work in WORKS:
        for side in sides_of(work, ACCURACY)[1:]:
            pairs = ([Trial(work, ACCURACY, each, seed) for each in (side, OURS)] for seed in SEEDS)
            both = (map(results.sound, pair) for pair in pairs)
            if rounds := [_race(peer, ours) for peer, ours in both if peer and ours]:
                name = f"{work.name}: {work.accuracy.metric}, {work.accuracy.unit}"
                yield {"Work": name, "Peer": side.name, **_over(rounds)}


def _race(peer: Result, ours: Result) -> Figures:
    its_time, our_time = (side.seconds_to(peer.best_error) for side in (peer, ours))
    return {
        "Its best error": peer.best_error,
        "It gets there, s": its_time,
        "We get there, s": our_time,
        "Times as soon": its_time / our_time,
        "Our best error": ours.best_error,
        "We get to that, s": ours.seconds_to(ours.best_error),
    }


def _profile(results: Results) -> Iterator[Row]:
    for work in WORKS:
        if ours := results.sound(Trial(work, ONE_THREAD, OURS, SEEDS[0])):
            kinds = ours.of("profile")[0]["seconds"]
            total = sum(kinds.values())
            shares = {kind: f"{seconds / total:.0%}" for kind, seconds in kinds.items()}
            yield {"Work": work.name, "Profiled step, s": f"{total:.3g}", **shares}


def _notes(results: Results) -> dict[str, str]:
    setups, failures = [], []
    for trial in TRIALS:
        result = results.find(trial) or Result()
        if result.failure:
            failures.append(f"{trial}: {result.failure}")
        setups += filter(None, [result.machine])
        for trained in result.of("trained"):
            versions = ", ".join(map(" ".join, trained["versions"].items()))
            setups.append(f"{trial.side.name}: {versions}")
    lists = {"Hardware and versions": sorted(set(setups)), "Failures": failures}
    return {title: "\n".join(f"- {line}" for line in lines) for title, lines in lists.items()}
