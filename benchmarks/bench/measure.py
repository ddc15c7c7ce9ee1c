"""Runs one trial."""

import json
import os
import platform
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainkeel.engine.sampler import Sampler

from .environments import python_of
from .inputs import Request
from .process import NEVER, Failed, run
from .results import Result, Results
from .works import ACCURACY, BASKERVILLE, LARGER, ONE_THREAD, OURS, SEEDS, WARM, Size, Trial

HERE = Path(__file__).resolve().parent


def measure(trial: Trial, results: Results, args: Namespace) -> Result:
    work, part, side, size = trial.work, trial.part, trial.side, _size(trial, args)
    steps = size.warm_up + size.steps
    is_profiled = side is OURS and part is ONE_THREAD and trial.seed == SEEDS[0]
    profiled = work.timing.profiled_steps if is_profiled else 0
    python = sys.executable if side.is_ours else python_of(side.environment, args.envs)

    folder = results.place(trial)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    _write_job(trial, size, profiled, folder, args)
    variables = _caches(trial, results)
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


def _size(trial: Trial, args: Namespace) -> Size:
    is_ours, accuracy = trial.side.is_ours, trial.work.accuracy
    if trial.part is ACCURACY:
        steps = accuracy.our_steps if is_ours else accuracy.steps
        return Size(accuracy.batch_size, warm_up=0, steps=steps, predictions=0)
    size = trial.work.timing.larger if trial.part.larger else trial.work.timing.usual
    if trial.part is WARM:
        return replace(size, steps=2, predictions=0)
    return replace(size, steps=args.steps or (is_ours and size.own_steps) or size.steps)


def _write_job(trial: Trial, size: Size, profiled: int, folder: Path, args: Namespace) -> None:
    work, side, accuracy = trial.work, trial.side, trial.part is ACCURACY
    steps = size.warm_up + size.steps
    total = steps + profiled
    inputs = work.inputs(
        Request(args.data, folder, total, size.batch_size, trial.seed, trial.part.larger, accuracy)
    )
    arguments = list(side.arguments)
    if side.is_ours:
        settings = [] if accuracy else [f"train.validate_every={NEVER}"]
        arguments = [*inputs.arguments, *arguments, "--steps", str(total)]
        arguments += [word for setting in settings + args.set for word in ("--set", setting)]
    sampler = inputs.train and Sampler([(range(len(inputs.train)), size.batch_size)], trial.seed)
    job = vars(inputs) | {
        "model": work.model,
        "arguments": arguments,
        "seed": trial.seed,
        "steps": steps,
        "profiled_steps": profiled,
        "batch_size": size.batch_size,
        "batches": [sampler[step] for step in range(total)] if sampler else [],
        "metric": work.accuracy.metric if accuracy else None,
        "validate_every": work.accuracy.validate_every if accuracy else None,
        "predictions": size.predictions,
    }
    if side.is_ours and job["batches"]:  # we read the files, and the rest would count as our memory
        job |= {"train": [inputs.train[i] for i in job["batches"][0]], "valid": []}
        job["batches"] = [list(range(len(job["train"])))]
    (folder / "job.json").write_text(json.dumps(job))


def _caches(trial: Trial, results: Results) -> dict[str, str]:
    """They start empty, as on a first run. Only the larger size reuses what was compiled."""
    first = results.place(replace(trial, part=ONE_THREAD)) / "cache"
    own = first if trial.part is WARM else results.place(trial) / "cache"
    compiled = first if trial.part is LARGER else own
    return {
        "XDG_CACHE_HOME": str(own),
        "TORCHINDUCTOR_CACHE_DIR": str(compiled / "inductor"),
        "PYTHONDONTWRITEBYTECODE": "",  # an installed package has its bytecode
    }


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
