"""What is done about a verdict. Each action finds the model as it was when the step began."""

import math
from typing import NoReturn

from trainkeel.base.console import log
from trainkeel.base.errors import GaveUp
from trainkeel.guard.batch import GuardedBatch
from trainkeel.guard.evidence import Evidence
from trainkeel.guard.history import StepStats
from trainkeel.guard.incidents import Action, Incident
from trainkeel.guard.kept import KeptBatch
from trainkeel.guard.runner import FAILED
from trainkeel.guard.state import GuardState
from trainkeel.guard.thresholds import LONGEST_OUTAGE, OPENING


def act(
    state: GuardState, evidence: Evidence, batch: GuardedBatch, stats: StepStats | None
) -> GuardedBatch | None:
    """Record the incident and recover from it. Give the samples that may still be learnt from."""
    head, step, verdict = state.heads[batch.head], state.steps, evidence.verdict
    if earlier := evidence.earlier:
        step, stats, batch = earlier.step, earlier.stats, batch.recall(earlier.content)
    incident = evidence.incident(step, batch, stats)
    incident.note(level=head.history.level.get("loss"))
    rest = [i for i in range(len(batch)) if evidence.culprits and i not in evidence.culprits]
    if not state.acts:
        state.log.record(incident, batch, "none")
        state.log.is_muted = verdict == "bad_state" and evidence.alarm == "nonfinite"
        if verdict == "bad_state" and not state.log.is_muted:
            state.take_snapshot()  # or the same harm would be reported again and again
    elif verdict == "bad_state":
        _roll_back(state, incident, batch, evidence)
    elif verdict != "bad_sample":
        action: Action = "plain_path" if verdict == "fast_path" else "replay"
        state.plain_path |= verdict == "fast_path"
        state.log.record(incident, batch, action)
        return batch
    elif earlier:
        state.restore()
        head.kept.anchor = []
        incident.note(rolled_back_to=state.snapshots.sound["step"])
        set_aside(state, incident, batch, evidence)
    elif rest or head.kept.anchor or "diagnoses" in incident.details:
        set_aside(state, incident, batch, evidence)
        return batch.take(rest) if rest else None
    else:
        _withhold(state, incident, batch, evidence)
    for other in evidence.others:
        act(state, other, batch, None)
    return None


def set_aside(
    state: GuardState, incident: Incident, batch: GuardedBatch, evidence: Evidence
) -> None:
    """Quarantine the culprits, or drop the batch if there is none."""
    if reason := state.log.set_aside(batch, evidence.culprits, state.samples.turned_down):
        _give_up(state, incident, batch, reason)
    state.log.record(incident, batch, "quarantine" if evidence.culprits else "drop_batch")


def split(state: GuardState, batch: GuardedBatch) -> None:
    """Go on with half as many samples at a time, as memory has run out."""
    piece = state.runner.piece_size(batch)
    evidence = Evidence("out_of_memory", "too_large", details={"piece": piece})
    incident = evidence.incident(state.steps, batch, None)
    if piece == 1 or not batch.divisible:
        _give_up(state, incident, batch, "the batch cannot be cut any smaller")
    state.runner.fits = math.ceil(piece / 2)
    state.log.record(incident, batch, "split", fits=state.runner.fits)


def _roll_back(
    state: GuardState, incident: Incident, batch: GuardedBatch, evidence: Evidence
) -> None:
    """Return to the snapshot. If an operation is at fault, then skip steps while that lasts."""
    recovery, cap = state.recovery, evidence.trial.cap if evidence.trial else None
    recovery.outage += evidence.is_outage
    if recovery.outage > LONGEST_OUTAGE:
        _give_up(state, incident, batch, f"the fault has lasted {recovery.outage} steps")
    if recovery.outage > 1:
        log.warning("Step %d fails in the same way, and is skipped.", state.steps)
        return
    if recovery.spent >= state.config.recoveries:
        reason = f"{recovery.spent} rollbacks did not cure it, and guard.recoveries allows no more"
        _give_up(state, incident, batch, reason)
    step = state.snapshots.sound["step"]
    state.log.record(incident, batch, "rollback", rolled_back_to=step, cap=cap)
    recovery.after_rollback(cap)
    state.restore()


def _withhold(
    state: GuardState, incident: Incident, batch: GuardedBatch, evidence: Evidence
) -> None:
    """Skip a batch that fails before any has passed. The next ones will tell whose fault it is."""
    withheld = state.heads[batch.head].kept.withheld
    withheld.append(KeptBatch(state.steps, FAILED.stats, batch.keep(), (), evidence.operation))
    log.warning("Step %d is not finite. It is skipped, and will be judged later.", state.steps)
    if len(withheld) > 2 * OPENING:
        incident.verdict, incident.samples, incident.atoms = "bad_state", [], []
        incident.note(no_controls=True)
        _give_up(state, incident, batch, f"none of the first {len(withheld)} batches was finite")


def _give_up(state: GuardState, incident: Incident, batch: GuardedBatch, reason: str) -> NoReturn:
    headline = state.log.record(incident, batch, "give_up", reason=reason)
    state.restore()
    raise GaveUp(headline)
