"""Finding the cause of a step that is not finite."""

import math
from collections.abc import Iterator
from contextlib import suppress

from trainkeel.guard.batch import GuardedBatch
from trainkeel.guard.evidence import Evidence
from trainkeel.guard.experiments import Experiments, ReplayError
from trainkeel.guard.halving import failing_samples, is_far_on_snapshot
from trainkeel.guard.history import Scale
from trainkeel.guard.runner import Pass
from trainkeel.guard.state import GuardState
from trainkeel.guard.thresholds import OPENING


def explain(state: GuardState, lab: Experiments, first: Pass) -> Evidence | None:
    """Run experiments until one settles the verdict. None means that the step is harmless."""
    with suppress(ReplayError):  # The scaler lowers a loss scale that is too high by itself.
        if state.runner.scaler and math.isfinite(first.loss) and not lab.fails(lab.batch):
            return None
    nonfinite, exploded = lab.rewind().snapshots.scan()
    if nonfinite:
        return Evidence.of_nonfinite(nonfinite)
    if _has_no_labels(state, lab, first):
        return None
    if state.acts:
        state.runner.zero_grad()  # they are of no use, and a replay needs the room
    operation = lab.operation(state.log.tries_to_trace)
    try:
        evidence = _find_cause(state, lab)
    except ReplayError as error:  # nothing speaks for the step, so its batch is dropped
        evidence = Evidence("nonfinite", "bad_sample", details={"replay_error": error.args[0]})
    if exploded and evidence.verdict == "bad_state":  # the first to touch them is of no interest
        evidence.details["exploded"], operation = exploded[:20], None
    evidence.operation = operation
    return evidence


def of_withheld(
    state: GuardState, lab: Experiments
) -> Iterator[tuple[int, GuardedBatch, Evidence]]:
    """Give each withheld batch that still fails, with its step, now that another has passed."""
    withheld = state.heads[lab.batch.head].kept.withheld
    while withheld:
        kept = withheld.pop(0)
        for batch in state.recall(lab.batch, [kept]):
            evidence = Evidence("nonfinite", "bad_sample", operation=kept.operation)
            with suppress(ReplayError):
                if not lab.fails(batch):
                    continue
                evidence.culprits = failing_samples(lab, batch)
            lab.rewind()
            yield kept.step, batch, evidence


def _has_no_labels(state: GuardState, lab: Experiments, first: Pass) -> bool:
    """Tell whether the loss is only the 0 / 0 of a mean over no labels, whose gradient is zero."""
    stats, anchor = first.stats, state.heads[lab.batch.head].kept.anchor
    if stats.norm != 0 or not stats.is_dead or not math.isfinite(stats.shift):
        return False
    with suppress(ReplayError):
        others = map(lab.measure, state.recall(lab.batch, anchor))
        return not lab.batch.certain_culprits() and all(map(math.isfinite, others))
    return False


def _find_cause(state: GuardState, lab: Experiments) -> Evidence:
    batch, outage = lab.batch, Evidence("nonfinite", "bad_state", details={"fails_on_both": True})
    head = state.heads[batch.head]
    if state.recovery.outage:
        return outage
    if not all(lab.fails(batch) for _ in range(state.log.tries_to_repeat)):
        return Evidence("nonfinite", "transient")
    if culprits := batch.certain_culprits():
        rest = [i for i in range(len(batch)) if i not in culprits]
        if not rest or not lab.fails(lab.part(batch, rest)):
            return Evidence("nonfinite", "bad_sample", culprits)
    with batch.plain():
        # Near an overflow, rounding alone decides which of the two paths is still finite.
        if batch.has_fast_path and head.history.is_within_reach(lab.run(batch).stats):
            return Evidence("nonfinite", "fast_path")
    with lab.on_snapshot():
        failed_before = lab.fails(batch)
    anchors = state.recall(batch, head.kept.anchor)
    with suppress(ReplayError):  # the loss may no longer take an earlier batch
        if any(map(lab.fails, anchors)):
            with lab.on_snapshot():
                is_outage = failed_before and any(map(lab.fails, anchors))
            return outage if is_outage else Evidence("nonfinite", "bad_state")
    culprits = failing_samples(lab, batch)
    if failed_before or _were_wild(lab, culprits):
        return Evidence("nonfinite", "bad_sample", culprits)
    return Evidence("nonfinite", "bad_state", details={"fails_on_present_only": True})


def _were_wild(lab: Experiments, culprits: list[int]) -> bool:
    """Tell whether samples that overflow on the present weights were far out before that."""
    others = [i for i in range(len(lab.batch)) if culprits and i not in culprits]
    peers = [lab.part(lab.batch, [i]) for i in others[:OPENING]]
    samples, no_scale = (lab.part(lab.batch, [i]) for i in culprits), Scale(0.0, 0.0, 1)
    return bool(peers) and all(is_far_on_snapshot(lab, s, peers, "norm", no_scale) for s in samples)
