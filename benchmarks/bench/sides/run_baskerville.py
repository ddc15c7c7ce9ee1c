"""Baskerville's trainer as it is, on one data set, stopped before any validation or checkpoint."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from baskerville import dataset, seqnn, trainer
from job import Done, Job, random_bases


def clocked(fetch, job: Job):
    """The trainer's way to the next batch, which its loop calls as each step begins."""
    begun = False

    def fetch_next(batches):
        nonlocal begun
        if begun:
            job.end_step()
        if job.is_done:
            raise Done
        begun = True
        return fetch(batches)

    return fetch_next


def main() -> None:
    job = Job()
    params = json.loads(Path(job.config).read_text())
    targets = pd.read_csv(Path(job.data, "targets.txt"), sep="\t", index_col=0)
    if "strand_pair" in targets:
        params["model"]["strand_pair"] = [targets["strand_pair"].to_numpy()]
    size, buffer = job.batch_size, params["train"].get("shuffle_buffer", 128)
    training = dataset.SeqDataset(job.data, "train", size, shuffle_buffer=buffer, mode="train")
    validation = dataset.SeqDataset(job.data, "valid", size, mode="eval")
    loop = trainer.Trainer(params["train"], training, validation, ".", ".")
    loop.train_epoch_batches = [job.steps + 1]  # its stream of batches has no end
    trainer.safe_next = clocked(trainer.safe_next, job)
    network = seqnn.SeqNN(params["model"])
    with suppress(Done):
        loop.fit_tape(network)
    weights = network.model.trainable_variables
    job.trained(sum(np.prod(weight.shape) for weight in weights), "tensorflow-cpu")
    one_hot = np.eye(4, dtype="float32")[random_bases(job)]
    job.time_predictions(lambda: network.model.predict_on_batch(one_hot))


if __name__ == "__main__":
    main()
