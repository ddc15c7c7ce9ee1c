"""Whatever results there are, as Markdown."""

import statistics
from collections.abc import Iterable, Iterator
from operator import attrgetter

from .results import Result, Results
from .works import ACCURACY, ONE_THREAD, OURS, PARTS, SEEDS, TRIALS, WORKS, Part, Trial, trials

Row = dict[str, str]

#: Each is the time of the peer that is fastest at it, over ours.
_LEADS = {
    "Lead in the median step": attrgetter("median"),
    "In the mean step": attrgetter("mean"),
    "In prediction": attrgetter("prediction_seconds"),
}


def page(results: Results) -> str:
    tables = {part.title: _steps(results, part) for part in PARTS if part is not ACCURACY}
    tables[ACCURACY.title] = _accuracy(results)
    tables["The limit, on one thread"] = _limit(results)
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


def _steps(results: Results, part: Part) -> Iterator[Row]:
    for work in WORKS:
        found = {t.side: result for t in trials(part, work) if (result := results.sound(t))}
        peers = [result for side, result in found.items() if not side.is_ours]
        for side, result in found.items():
            [trained], seconds = result.of("trained"), result.step_seconds()
            leads = {
                column: f"{min(map(figure, peers)) / figure(result):.1f}"
                for column, figure in _LEADS.items()
                if side.is_ours and peers
            }
            yield {
                "Work": f"{work.name}, batch {result.batch_size}",
                "Side": side.name,
                **spread(seconds),
                "Cores used": f"{sum(result.step_seconds('cpu')) / sum(seconds):.2f}",
                "First step, s": f"{result.of('step')[0]['time']:.1f}",
                "Predictions a second": f"{result.batch_size / result.prediction_seconds:.3g}",
                "Peak GB": f"{trained['peak_bytes'] / 1e9:.2f}",
                "Parameters": f"{trained['parameters']:,}",
                **leads,
            }


def _accuracy(results: Results) -> Iterator[Row]:
    """Each figure is the median over the seeds that both sides have run."""
    for work in WORKS:
        for side in work.accuracy.peers if work.accuracy else ():
            both = [
                [results.sound(Trial(work, ACCURACY, s, n)) for s in (side, OURS)] for n in SEEDS
            ]
            figures = [_race(peer, ours) for peer, ours in both if peer and ours]
            if figures:
                yield {
                    "Work": f"{work.name}: {work.accuracy.metric}, {work.accuracy.unit}",
                    "Peer": side.name,
                    "Seeds": str(len(figures)),
                    **{c: f"{statistics.median(f[c] for f in figures):.3g}" for c in figures[0]},
                }


def _race(peer: Result, ours: Result) -> dict[str, float]:
    its_time, our_time = (side.seconds_to(peer.best_error) for side in (peer, ours))
    return {
        "Its best error": peer.best_error,
        "It gets there, s": its_time,
        "We get there, s": our_time,
        "Times as soon": its_time / our_time,
        "Our best error": ours.best_error,
        "We get to that, s": ours.seconds_to(ours.best_error),
    }


def _profiled(results: Results) -> Iterator[tuple[str, Result, dict]]:
    for work in WORKS:
        if ours := results.sound(Trial(work, ONE_THREAD, OURS)):
            yield f"{work.name}, {work.precision}", ours, ours.of("profile")[0]


def _limit(results: Results) -> Iterator[Row]:
    for name, ours, profile in _profiled(results):
        limit, mean = profile["flops"] / profile["rate"], ours.mean
        yield {
            "Work": name,
            "GFLOP a step": f"{profile['flops'] / 1e9:.3g}",
            "Machine's GFLOP/s": f"{profile['rate'] / 1e9:.0f}",
            "Limit, s": f"{limit:.3g}",
            "Our mean step, s": f"{mean:.3g}",
            "Times the limit": f"{mean / limit:.1f}",
        }


def _profile(results: Results) -> Iterator[Row]:
    for name, _, profile in _profiled(results):
        total = sum(profile["seconds"].values())
        shares = {kind: f"{seconds / total:.0%}" for kind, seconds in profile["seconds"].items()}
        yield {"Work": name, "Profiled step, s": f"{total:.3g}", **shares}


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
