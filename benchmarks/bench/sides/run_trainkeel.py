"""`trainkeel train` as the command line runs it, guard included, with a clock on its optimizer."""

import json
from pathlib import Path

from trainkeel.base.console import console_logging
from trainkeel.cli import app
from trainkeel.cli.options import importing

with importing():  # as the command line does
    import torch
    from ase import Atoms
    from job import Job, random_bases
    from shares import Profile
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import trainkeel

RUN = Path("run")


def train(job: Job) -> None:
    with console_logging():
        if status := app(["train", *job.arguments, "--out", str(RUN)], standalone_mode=False):
            raise SystemExit(status)


def time_steps(job: Job) -> None:
    profile = Profile(job.profiled_steps)

    def end_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        job.end_step()
        if job.is_done:
            weights = [w for group in optimizer.param_groups for w in group["params"]]
            job.trained(sum(w.numel() for w in weights if w.grad is not None), "trainkeel", "torch")
        if job.profiled_steps and job.step == job.steps:
            profile.start()
        elif job.step == job.steps + job.profiled_steps > job.steps:
            profile.stop()

    register_optimizer_step_post_hook(end_step)
    train(job)
    if job.profiled_steps:
        job.report("profile", seconds=profile.seconds())


def time_predictions(job: Job) -> None:
    model = trainkeel.load(RUN)
    if job.model == "seqnn":
        bases, model.fast = torch.from_numpy(random_bases(job)), True  # as in `trainkeel predict`
        with torch.no_grad():
            job.time_predictions(lambda: model(bases))
    else:
        asked = [
            Atoms(r["symbols"], r["positions"], cell=r["cell"], pbc=True) for r in job.to_predict
        ]
        job.time_predictions(lambda: trainkeel.predict(model, asked))


def report_validations(job: Job) -> None:
    file = RUN / "metrics.jsonl"
    records = [json.loads(line) for line in file.read_text().splitlines()]
    # A record's time counts from the start of training, and the file was last written for the last.
    origin = file.stat().st_mtime - records[-1]["time"]
    for record in records:
        if record["split"] == "valid" and (error := record[job.metric]) is not None:
            job.report("valid", time=origin + record["time"], step=record["step"], error=error)


if __name__ == "__main__":
    given = Job()
    if given.metric:
        train(given)
        report_validations(given)
    else:
        time_steps(given)
        time_predictions(given)
