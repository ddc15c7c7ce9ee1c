"""Runs one side on one part of one work."""

import json
import os
import platform
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from trainkeel.engine.sampler import Sampler

from .environments import python_of
from .inputs import Request
from .process import NEVER, Failed, run
from .results import Result, Results
from .works import (
    ACCURACY,
    BASKERVILLE,
    ONE_THREAD,
    OUR_STEPS,
    OURS,
    PEER_SECONDS,
    Part,
    Side,
    Work,
)

HERE = Path(__file__).resolve().parent


def measure(work: Work, part: Part, side: Side, results: Results, args: Namespace) -> Result:
    size = work.larger if part.larger else work.usual
    if part is ACCURACY:
        steps = _steps_for_accuracy(work, side, results, args)
    else:
        steps = size.warm_up + (args.steps or (side is OURS and size.own_steps) or size.steps)
    profiled = work.profiled_steps if side is OURS and part is ONE_THREAD else 0
    python = python_of(side.environment, args.envs) if side.environment else sys.executable

    folder = results.place(work, part, side)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    _write_job(work, part, side, folder, steps, profiled, args)
    variables = _caches(work, part, side, results)
    if side is BASKERVILLE:
        variables["PYTHONPATH"] = str(args.baskerville / "src")
    started = time.time()
    run([python, str(HERE / "sides" / side.script)], folder, part.threads, variables)

    events = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    events = [event | {"time": event["time"] - started} for event in events]
    result = Result(steps, size.warm_up, size.batch_size, events, _machine())
    if part is ACCURACY and not result.of("valid"):
        raise Failed(f"it has no validation error; see {folder}")
    if part is not ACCURACY and (made := len(result.of("step"))) != steps + profiled:
        raise Failed(f"it made {made} updates in {steps + profiled} steps; see {folder}")
    return result


def _steps_for_accuracy(work: Work, side: Side, results: Results, args: Namespace) -> int:
    """The peer's budget is in steps, so that its schedule fits and a busy machine costs it none."""
    if side is OURS:
        return args.our_steps.get(work.name, OUR_STEPS[work.name])
    if work.name in args.peer_steps:
        return args.peer_steps[work.name]
    if timed := results.sound(work, ONE_THREAD, side):
        return timed.steps_within(PEER_SECONDS)
    raise Failed(f"it needs its result for --part {ONE_THREAD.name}, or --peer-steps")


def _write_job(
    work: Work, part: Part, side: Side, folder: Path, steps: int, profiled: int, args: Namespace
) -> None:
    size, accuracy = work.larger if part.larger else work.usual, part is ACCURACY
    total = steps + profiled
    inputs = work.inputs(Request(args.data, folder, total, size.batch_size, part.larger, accuracy))
    arguments = list(side.arguments)
    if side is OURS:
        settings = [] if accuracy else [f"train.validate_every={NEVER}"]
        arguments = [*inputs.arguments, "--steps", str(total)]
        arguments += [word for setting in settings + args.set for word in ("--set", setting)]
    sampler = inputs.train and Sampler([(range(len(inputs.train)), size.batch_size)], 0)
    job = vars(inputs) | {
        "model": work.model,
        "precision": work.precision,
        "arguments": arguments,
        "steps": steps,
        "profiled_steps": profiled,
        "batch_size": size.batch_size,
        "batches": [sampler[step] for step in range(total)] if sampler else [],
        "metric": work.accuracy.metric if accuracy else None,
        "validate_every": work.accuracy.validate_every if accuracy else None,
        "predictions": 0 if accuracy else size.predictions,
    }
    if side is OURS and job["batches"]:  # we read the files, and the rest would count as our memory
        job |= {"train": [inputs.train[i] for i in job["batches"][0]], "valid": []}
        job["batches"] = [list(range(len(job["train"])))]
    (folder / "job.json").write_text(json.dumps(job))


def _caches(work: Work, part: Part, side: Side, results: Results) -> dict[str, str]:
    """They start empty, as on a first run. Only the larger size reuses what was compiled."""
    own = results.place(work, part, side) / "cache"
    compiled = results.place(work, ONE_THREAD, side) / "cache" if part.larger else own
    return {"XDG_CACHE_HOME": str(own), "TORCHINDUCTOR_CACHE_DIR": str(compiled / "inductor")}


def _machine() -> str:
    processor, commit = platform.processor() or platform.machine(), "unknown"
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(x for x in lines if x.startswith("model name")).partition(": ")[2]
    with suppress(OSError, subprocess.CalledProcessError):
        describe = ["git", "describe", "--always", "--dirty"]
        commit = subprocess.check_output(describe, cwd=HERE, text=True).strip()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        f"{processor}, {os.cpu_count()} cores, {memory / 1e9:.0f} GB, {platform.system()}, "
        f"Python {platform.python_version()}, trainkeel at commit {commit}"
    )
