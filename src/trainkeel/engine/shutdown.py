"""How a run ends: done, stopped, given up or failed. Each leaves a status and a report."""

import math
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields

from trainkeel.base import formats, launch
from trainkeel.base.console import log
from trainkeel.base.errors import GaveUp
from trainkeel.base.redaction import redacted
from trainkeel.engine.audit import Deadline, OutOfTime
from trainkeel.engine.report_data import evaluate_best, json_text, predicting_with
from trainkeel.engine.run_folder import BEST, REPORT
from trainkeel.engine.run_writer import URGENT, Outcome, RunWriter, Stage
from trainkeel.engine.task import Task
from trainkeel.report.page import write_report

#: The share of a run's time that its audit's predictions may take. With the rest it is under 5%.
AUDIT_SHARE = 0.045
#: To predict a sample takes at least this share of the time to train on it.
_LEAST_COST = 0.2


def finish(writer: RunWriter, valid_loss: float | None) -> Outcome:
    """End a run that has taken its last step. `valid_loss` is that of its last validation."""
    state = writer.state
    writer.ranks.on_main(writer.follow_folder)
    state.check_result()
    if not state.best.model and valid_loss is not None and not math.isfinite(valid_loss):
        raise GaveUp(
            f"The validation loss is {valid_loss}, and no validation gave a score, so no model "
            "could be chosen. Look for NaN or Inf in the validation data."
        )
    state.finished_at = None
    if not (writer.save() and writer.ranks.on_main(state.write_models)):
        raise GaveUp(
            f"The last step is done, but its result could not be saved in {writer.folder.path}."
            " Make room, and run the same command again."
        )
    if state.step < state.plan.steps:
        waited = state.best.validations_since
        return _end(writer, "done", f"Stopped early: no new best in {waited} validations.")
    return _end(writer, "done", f"Finished {state.step} step{'' if state.step == 1 else 's'}.")


def stop(writer: RunWriter, cause: str) -> Outcome:
    """Save a checkpoint and end a run before its last step."""
    is_moved = writer.ranks.on_main(lambda: writer.folder.is_displaced)
    place = writer.ranks.on_main(writer.follow_folder)
    writer.save()
    command = f"With --out {shlex.quote(str(place))}, it" if is_moved else "The same command"
    advice = f"{command} resumes after step {writer.checkpoints.last}."
    return _end(writer, "stopped", f"Stopped by {cause}. {advice}")


def await_upload(writer: RunWriter, outcome: Outcome) -> None:
    """Close the run's files, and give up if a finished run's result has not reached its URL."""
    missing = writer.close()
    if missing and outcome.state == "done":
        raise GaveUp(f"{missing} Training is done; the same command on this machine uploads it.")


@contextmanager
def recording_failure(writer: RunWriter) -> Iterator[None]:
    """End the run with a status and a report if an exception passes through."""
    try:
        yield
    except GaveUp as error:
        writer.state.write_safe_model()
        _end(writer, "gave_up", str(error))
        writer.close()
        raise
    except BaseException as error:
        _end(writer, "failed", redacted(f"{type(error).__name__}: {error}"))
        raise


def outcome_before_restart(writer: RunWriter) -> Outcome | None:
    """Repeat the ending of a run that torchrun has restarted, although it ended on purpose.

    torchrun takes any exit status but 0 for a crash.
    """
    status, now = writer.ranks.on_main(lambda: (writer.folder.status(), launch.current()))
    before = status.get("launch") or {}
    is_restart = now and before.get("agent") == now["agent"] and before != now
    if not is_restart or status["state"] not in ("stopped", "gave_up"):
        return None
    if status["state"] == "gave_up":
        raise GaveUp(status["reason"])
    status["out"] = writer.folder.path
    return Outcome(**{field.name: status[field.name] for field in fields(Outcome)})


def _end(writer: RunWriter, stage: Stage, reason: str) -> Outcome:
    """Write the status, and only then the report, which takes time."""
    outcome = writer.write_status(stage, reason)
    if not writer.ranks.is_main:
        return outcome
    state, path, is_urgent = writer.state, writer.folder.path, stage in URGENT
    has_report_data = type(state.task).report_data is not Task.report_data
    if has_report_data and not is_urgent and (path / BEST).exists():
        with _best_effort("the predictions for the report"):
            best = formats.read_model(path / BEST)
            review = evaluate_best(state.task, best, state.samples, state.quarantine)
            writer.folder.write(formats.REVIEW, json_text("review", review))
            outcome = writer.write_status(stage, reason, review["groups"])
    if stage == "done" and type(state.task).audit is not Task.audit:
        with _best_effort("the audit"), suppress(OutOfTime):
            _audit(writer)
    with _best_effort("the report"):
        write_report([path], path / REPORT, is_urgent)
    return outcome


def _audit(writer: RunWriter) -> None:
    """Write `audit.json`, unless it is there already or would take too long."""
    state, path = writer.state, writer.folder.path
    task, deadline = state.task, Deadline(AUDIT_SHARE * writer.elapsed)
    cannot_afford = state.samples * AUDIT_SHARE < _LEAST_COST * (len(task.train) + len(task.valid))
    if cannot_afford or formats.read_audit(path, state.step):
        return
    with predicting_with(task, formats.read_model(path / BEST)):
        audit = task.audit(state.guard.samples, state.quarantine, deadline)
    writer.folder.write(formats.AUDIT, json_text("audit", audit.to_dict() | {"step": state.step}))


@contextmanager
def _best_effort(what: str) -> Iterator[None]:
    """Turn a failure, or Ctrl-C, into a warning, since the run's status is already final."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        log.warning("Could not write %s: %s: %s", what, type(error).__name__, error)
