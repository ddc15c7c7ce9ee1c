"""Whatever results there are, as Markdown."""

import statistics
from collections.abc import Iterable, Iterator

from .results import Result, Results
from .works import ACCURACY, ONE_THREAD, OURS, PARTS, PEER_SECONDS, WORKS, Part

Row = dict[str, str]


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
        ours = results.sound(work, part, OURS)
        for side in work.sides:
            if not (result := results.sound(work, part, side)):
                continue
            [trained], seconds = result.of("trained"), result.step_seconds()
            predictions = statistics.median(each["seconds"] for each in result.of("prediction"))
            compared = ours and side is not OURS
            yield {
                "Work": f"{work.name}, batch {result.batch_size}",
                "Side": side.name,
                **spread(seconds),
                "Over ours": f"{result.median / ours.median:.1f}" if compared else "",
                "Cores used": f"{sum(result.step_seconds('cpu')) / sum(seconds):.2f}",
                "First step, s": f"{result.of('step')[0]['time']:.1f}",
                "Predictions a second": f"{result.batch_size / predictions:.3g}",
                "Peak GB": f"{trained['peak_bytes'] / 1e9:.2f}",
                "Parameters": f"{trained['parameters']:,}",
            }


def _accuracy(results: Results) -> Iterator[Row]:
    for work in WORKS:
        side = work.peers[0]
        if not (peer := results.sound(work, ACCURACY, side)):
            continue
        timed, ours = results.sound(work, ONE_THREAD, side), results.sound(work, ACCURACY, OURS)
        row = {
            "Work": f"{work.name}: {work.accuracy.metric}, {work.accuracy.unit}",
            "Peer": side.name,
            "Its steps": f"{peer.steps:,}",
            "Their minutes": f"{timed.seconds_for(peer.steps) / 60:.1f}" if timed else "",
            "Its best error": f"{peer.best_error:.4f}",
        }
        if ours:
            seconds = ours.seconds_to(peer.best_error)
            row |= {
                "Our steps": f"{ours.steps:,}",
                "Our best error": f"{ours.best_error:.4f}",
                "We reach the peer's, s": f"{seconds:.0f}" if seconds else "never",
                "Times sooner than 20 minutes": f"{PEER_SECONDS / seconds:.1f}" if seconds else "",
            }
        yield row


def _profiled(results: Results) -> Iterator[tuple[str, Result, dict]]:
    for work in WORKS:
        if ours := results.sound(work, ONE_THREAD, OURS):
            yield f"{work.name}, {work.precision}", ours, ours.of("profile")[0]


def _limit(results: Results) -> Iterator[Row]:
    for name, ours, profile in _profiled(results):
        limit, mean = profile["flops"] / profile["rate"], statistics.mean(ours.step_seconds())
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
    for part, work, side in ((p, w, s) for p in PARTS for w in WORKS for s in w.sides):
        result = results.find(work, part, side) or Result()
        if result.failure:
            failures.append(f"{side.name} on {work.name}, {part.name}: {result.failure}")
        setups += filter(None, [result.machine])
        for trained in result.of("trained"):
            versions = ", ".join(map(" ".join, trained["versions"].items()))
            setups.append(f"{side.name}: {versions}")
    lists = {"Hardware and versions": sorted(set(setups)), "Failures": failures}
    return {title: "\n".join(f"- {line}" for line in lines) for title, lines in lists.items()}
