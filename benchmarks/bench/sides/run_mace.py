"""`mace_run_train`, with a clock in its loop."""

import sys
from contextlib import suppress
from unittest.mock import patch

import numpy as np
from ase import Atoms
from job import Done, Job
from mace import data, tools
from mace.cli.run_train import main as run_train

loop = sys.modules["mace.tools.train"]  # the package has a function of that name too


def forces_of(model, records: list[dict]) -> np.ndarray:
    table, cutoff = tools.AtomicNumberTable(model.atomic_numbers.tolist()), float(model.r_max)
    structures = (Atoms(r["symbols"], r["positions"], cell=r["cell"], pbc=True) for r in records)
    graphs = [
        data.AtomicData.from_config(data.config_from_atoms(a), table, cutoff) for a in structures
    ]
    batches = tools.torch_geometric.dataloader.DataLoader(graphs, batch_size=32)
    return np.concatenate([model(batch.to_dict())["forces"].detach().numpy() for batch in batches])


def main() -> None:
    job, take_step, models = Job(), loop.take_step, []
    labels = np.concatenate([record["forces"] for record in job.valid])

    def clocked(*, model, ema, **arguments):
        def force_mae() -> float:
            with ema.average_parameters():
                return np.abs(forces_of(model, job.valid) - labels).mean()

        loss, metrics = take_step(model=model, ema=ema, **arguments)
        job.end_step(float(loss.detach()))
        job.validate(force_mae)
        if job.is_done:
            models.append(model)
            raise Done
        return loss, metrics

    sys.argv[1:] = ["--config", job.config]
    with patch.object(loop, "take_step", clocked), suppress(Done):
        run_train()
    job.trained(sum(weight.numel() for weight in models[0].parameters()), "mace-torch", "torch")
    job.time_predictions(lambda: forces_of(models[0], job.to_predict))


if __name__ == "__main__":
    main()
