"""Baskerville's side of seqnn_step.py, which runs this in Baskerville's own environment.

    python seqnn_peer.py params.json DATA STEPS

It runs Baskerville's trainer as it is, on one data set, and prints the time at which each
training batch is asked for. It ends after STEPS steps, before any validation or checkpoint.
"""

import json
import sys
import time
from pathlib import Path

import pandas as pd
from baskerville import dataset, seqnn, trainer


def clocked(fetch, steps):
    """The trainer's way to the next batch, which its loop calls once a step."""
    asked = 0

    def fetch_next(batches):
        nonlocal asked
        print(f"clock {asked} {time.perf_counter()} {time.process_time()}", flush=True)
        if asked == steps:
            sys.exit()
        asked += 1
        return fetch(batches)

    return fetch_next


def main():
    params, data, steps = json.loads(Path(sys.argv[1]).read_text()), sys.argv[2], int(sys.argv[3])
    model, train = params["model"], params["train"]
    targets = pd.read_csv(Path(data, "targets.txt"), sep="\t", index_col=0)
    if "strand_pair" in targets:
        model["strand_pair"] = [targets["strand_pair"].to_numpy()]
    size, buffer = train["batch_size"], train.get("shuffle_buffer", 128)
    training = dataset.SeqDataset(data, "train", size, shuffle_buffer=buffer, mode="train")
    validation = dataset.SeqDataset(data, "valid", size, mode="eval")
    loop = trainer.Trainer(train, training, validation, ".", ".")
    loop.train_epoch_batches = [steps + 1]  # its stream of batches has no end
    trainer.safe_next = clocked(trainer.safe_next, steps)
    loop.fit_tape(seqnn.SeqNN(model))


if __name__ == "__main__":
    main()
