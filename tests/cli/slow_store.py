"""Run under torchrun by test_ranks.py: a run that is stopped, and whose last upload is slow."""

import signal
import sys
import time

from support import Regression

import trainkeel
from trainkeel.base.remote import Remote


def slow_put(remote, path, name, put=Remote.put):
    if name.endswith("04/state.safetensors"):
        time.sleep(3)  # far longer than torchrun takes to notice that a worker has exited
    put(remote, path, name)


class Stopped(Regression):
    def before_step(self, done):
        if done == 3:
            signal.raise_signal(signal.SIGUSR1)


Remote.put = slow_put
config = {"train": {"steps": 20}, "log": {"tensorboard": False}}
outcome = trainkeel.Trainer(Stopped(), config, out=f"file://{sys.argv[1]}").run()
sys.exit(75 if outcome.state == "stopped" else 0)
