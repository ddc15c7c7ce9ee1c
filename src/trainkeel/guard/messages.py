"""An incident in plain sentences: what happened, the evidence, what was done, what to do."""

from collections.abc import Sequence
from typing import Any

from trainkeel.guard.incidents import Incident

_WORDS = {"nan": "NaN", "inf": "Inf", "-inf": "-Inf"}


def headline(incident: Incident) -> str:
    """One line, for the log of a running job."""
    cause = {
        "too_large": "The batch is too large",
        "transient": "It did not happen again",
        "fast_path": "Only the fast path fails",
        "bad_state": "No sample is to blame",
        "bad_sample": f"The cause is {_culprits(incident)}",
    }[incident.verdict]
    return f"Step {incident.step}: {event_of(incident)} {cause}. {action_of(incident)}"


def tell(incident: Incident) -> str:
    evidence = evidence_of(incident)
    if incident.operation:
        evidence += f" Operation: {incident.operation}."
    lines = [
        f"Step {incident.step}: {event_of(incident)}",
        f"  Evidence: {evidence}",
        f"  Done:     {action_of(incident)}",
        f"  Advice:   {advice_of(incident)}",
    ]
    if reason := incident.details.get("no_bundle"):
        lines.append(f"  There is no bundle to replay: {reason}.")
    return "\n".join(lines)


def _number(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, int | float) else _WORDS.get(value, str(value))


def _some(items: Sequence[Any]) -> str:
    more = f" and {len(items) - 5} more" if len(items) > 5 else ""
    return ", ".join(map(str, items[:5])) + more


def _culprits(incident: Incident) -> str:
    if place := incident.details.get("place"):  # all that a framework tells of a batch
        return place
    if not incident.samples:
        return f"the batch as a whole ({_some(incident.batch)})"
    place = " of this batch" if incident.details.get("no_ids") else ""
    faults = incident.details.get("diagnoses")
    return _some(incident.samples) + place + (f" ({_some(faults)})" if faults else "")


def event_of(incident: Incident) -> str:
    details = incident.details
    loss, norm, level = (_number(details.get(key)) for key in ("loss", "grad_norm", "level"))
    present = _number(details.get("present_loss", details.get("level")))
    if incident.alarm == "out_of_memory":
        return "the batch did not fit in memory."
    if names := details.get("nonfinite"):
        return f"the {names[0]} held NaN or Inf."
    if "rate_before" in details:
        rates = _number(details["rate_before"]), _number(details["rate"])
        return "the learning rate had leapt from {} to {}, and the model got worse.".format(*rates)
    if "present_loss" in details and "loss" not in details and incident.alarm != "collapse":
        return f"the last update left the loss at {present}."
    if incident.alarm == "divergence":
        return f"the loss rose to about {present}, and stayed high."
    if incident.alarm == "collapse":
        return f"the loss stayed near {level}, little better than that of an untrained model."
    if "loss" not in details:
        return "the training state held a wild value."
    usual = f", where the loss had been near {level}" if "level" in details else ""
    gradient = f" and the gradient norm {norm}" if "grad_norm" in details else ""
    spoilt = ", but its update left NaN or Inf" if "spoilt_update" in details else ""
    return f"the loss was {loss}{gradient}{usual}{spoilt}."


def evidence_of(incident: Incident) -> str:
    details = incident.details
    match incident.verdict:
        case "too_large":
            return f"Memory ran out with {details['piece']} samples at a time."
        case "transient":
            return "The same batch on the same weights passed when it was run again."
        case "fast_path":
            return "The same batch on the same weights passed on the plain path."
        case "bad_sample":
            return _evidence_of_sample(incident)
    if nonfinite := details.get("nonfinite"):
        return f"NaN or Inf was in the {_some(nonfinite)}."
    if exploded := details.get("exploded"):
        return (
            f"The {_some(exploded)} grew over 1,000-fold, and samples do better with that undone."
        )
    if details.get("no_controls"):
        return "No batch has ever passed, so the fault is in the model or in all of the data."
    if details.get("fails_on_both"):
        return "Samples that had passed now fail too, even on weights on which they had passed."
    if details.get("fails_on_present_only"):
        return "The batch fails on the present weights, and passes on the earlier ones."
    if "present_loss" in details:
        now, then, blank = (
            _number(details[f"{w}_loss"]) for w in ("present", "snapshot", "untrained")
        )
        return f"The latest batches gave {now}, but {then} on the snapshot, and {blank} untrained."
    return "Samples that had passed fare as badly, so the weights are at fault."


def _evidence_of_sample(incident: Incident) -> str:
    details = incident.details
    text = f"The fault follows {_culprits(incident)}."
    if "distance" in details:
        what = "input to a batch norm" if details["signal"] == "shift" else "error"
        text += (
            f" Its {what} was {_number(details['distance'])} times what is ordinary in this run."
        )
    if details.get("came_back"):
        text += " It had been as far out before, and the model had not learnt it."
    if error := details.get("replay_error"):
        text += f" No single sample can be named, as a replay raised {error}"
    return text


def action_of(incident: Incident) -> str:
    details = incident.details
    them = "them" if len(incident.samples) > 1 else "it"
    back = details.get("rolled_back_to")
    rollback = "Rolled back to " + (f"step {back}" if back else "the initial state")
    match incident.action:
        case "split":
            return f"Went on with {details['fits']} samples at a time, and the same gradient."
        case "replay":
            return "Skipped the step." if "dropped" in details else "Used the good replay."
        case "plain_path":
            return "Went on without the fast path."
        case "rollback" if "cap" in details:
            return f"{rollback}, and capped the learning rate at {_number(details['cap'])}."
        case "rollback" if "fails_on_both" in details:
            return f"{rollback}. Steps are skipped while the fault lasts."
        case "rollback":
            return f"{rollback}."
        case "quarantine" | "drop_batch":
            done = f"Quarantined {them}" if incident.action == "quarantine" else "Dropped the batch"
            if details.get("no_ids") and incident.action == "quarantine":
                done = f"Left {them} out of this step"
            return (
                f"{done}. {rollback}, as it had been applied." if back is not None else f"{done}."
            )
        case "give_up":
            return f"Gave up: {details['reason']}."
    return "Nothing was changed: the guard only watches."


def advice_of(incident: Incident) -> str:
    details = incident.details
    match incident.verdict:
        case "too_large":
            return "Use a smaller batch, more accumulation, or a device with more memory."
        case "transient":
            return "Nothing, if this is rare. If it recurs, suspect the hardware or a kernel."
        case "fast_path":
            return "Training is now slower but correct. Please report this, with the bundle."
        case "bad_sample":
            hint = " Pass `ids` to have it named and remembered." if "no_ids" in details else ""
            return f"Inspect the data, then repair or remove it.{hint}"
    if details.get("fails_on_both") or details.get("no_controls"):
        return "Look at that operation and what feeds it. If those are sound, try another device."
    if incident.action == "none" and "nonfinite" in details:
        return "If an incident came just before, its step was applied and is the likely cause."
    if "cap" in details:
        return f"Next time, use a learning rate of {_number(details['cap'])} or less, or a warm-up."
    if incident.action == "give_up" or not details.keys() & {"nonfinite", "exploded"}:
        return "Lower the learning rate, and check that the labels belong to the inputs."
    return "Nothing, if this is rare. If it recurs, suspect the hardware or the learning rate."
