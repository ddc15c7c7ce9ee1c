"""Reproducing an incident from its bundle alone."""

import math
from pathlib import Path

import torch

from trainkeel.base import formats
from trainkeel.base.devices import Device, choose_device, computing_on
from trainkeel.base.settings import Tree
from trainkeel.engine.task import ComputeMode
from trainkeel.engine.task_batch import TaskBatch
from trainkeel.guard.buffers import set_random_state
from trainkeel.guard.incidents import BUNDLE, Incident
from trainkeel.guard.runner import StepRunner
from trainkeel.guard.trace import Trace
from trainkeel.registry.catalog import domain_of
from trainkeel.registry.models import restore


def replay(folder: Path, incident: Incident, device: Device = "auto") -> Tree:
    """Run the forward and backward pass in an incident's bundle again.

    Returns:
        Whether it is `reproduced` (None if a replay cannot tell), a `message`, and any `operation`
        that gave a value which is not finite.
    """
    if not (folder / BUNDLE).exists():
        return {"reproduced": None, "message": "There is no bundle."}
    bundle = formats.read_bundle(folder / BUNDLE)
    if "model" not in bundle:
        message = (
            f"Only our own models can be rebuilt. The batch and weights are in {folder / BUNDLE}."
        )
        return {"reproduced": None, "message": message}

    device = choose_device(device)
    model = restore(bundle, folder / BUNDLE).to(device)
    task = domain_of(model.config.name).task_from_bundle(model, bundle)
    task.load_state_dict(bundle["task"])
    precision = bundle["task"]["half"] and bundle["config"]["train"]["mixed_precision"]
    autocast = getattr(torch, precision) if precision else None
    task.compute_mode = ComputeMode(bundle["task"]["fast"], autocast)
    batch = TaskBatch.standalone(task, range(len(task.train)), bundle["rate"])
    runner = StepRunner(model, [torch.optim.SGD(model.parameters())])
    with computing_on(device, bundle["config"]["train"].get("tf32", False)):
        set_random_state(model, bundle["random"])
        stats = runner.run(batch).stats
        # A trace takes PyTorch's twins of the loops in C, which round otherwise than the run did.
        set_random_state(model, bundle["random"])
        with Trace(model) as trace:
            runner.run(batch, trace=trace)

    if incident.alarm == "nonfinite":
        reproduced = not stats.is_finite
    elif incident.alarm == "out_of_memory":
        reproduced = False
    else:
        reproduced = math.isclose(stats.loss, float(incident.details["loss"]), rel_tol=1e-3)
    numbers = f"the loss is {stats.loss:.3g} and the gradient norm {stats.norm:.3g}"
    message = f"{'Reproduced' if reproduced else 'Not reproduced'}: {numbers}."
    if trace.operation:
        message += f" Operation: {trace.operation}."
    elif not reproduced and incident.details.get("nonfinite"):
        message += " The fault was in the optimizer's state, which a bundle does not hold."
    return {"reproduced": reproduced, "message": message, "operation": trace.operation}
