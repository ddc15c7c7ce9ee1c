"""The real command, with its data, its folder and TensorBoard's in an emulator."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from uuid import uuid4

import emulators
import pytest
from support import TINY, command, flags, records, same, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainkeel
from trainkeel.base.errors import InputError
from trainkeel.base.remote import Remote

#: With a constant rate, a run that is stopped at any step can be compared with one of that length.
SETTINGS = TINY | {
    "schedule.name": "constant",
    "optimizer.lr": 0.002,
    "checkpoint.every": 25,
    "log.every": 1,
    "train.validate_every": 50,
}


@contextmanager
def training(words, cache, log):
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    with log.open("w") as file:
        process = subprocess.Popen(command(*words), stdout=file, stderr=file, env=environment)

    def wait_until(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert process.poll() is None, log.read_text()[-2000:]
            assert time.monotonic() < deadline
            time.sleep(0.2)

    try:
        yield process, wait_until
    finally:
        process.kill()
        process.wait()


def newest(names):
    manifests = [Path(name) for name in names if Path(name).name == "manifest.json"]
    return max((int(path.parent.name.removeprefix("step-")) for path in manifests), default=0)


def download(url, folder):
    remote = Remote(url)
    for name in remote.files():
        remote.get(name, folder / name)
    return folder


def survive(emulator, data, folder, outage):
    """A kill, a lost disk, `outage` seconds without the store, and SIGTERM. Returns the steps."""
    url, cache, log = emulator.url(uuid4().hex), folder / "cache", folder / "log"
    Remote(url).put(Path(data), "data.extxyz")
    words = ["train", "--data", f"{url}/data.extxyz", "--out", f"{url}/run", "--steps", 10**7]
    words += flags(SETTINGS | {"log.tensorboard": f"{url}/board"})

    def there():
        return newest(Remote(f"{url}/run").files())

    def here():
        return newest(cache.glob("trainkeel/runs/*/checkpoints/*/manifest.json"))

    with training(words, cache, log) as (process, wait_until):
        wait_until(there)
    assert process.returncode == -signal.SIGKILL
    shutil.rmtree(cache)

    killed = there()
    with training(words, cache, log) as (process, wait_until):
        wait_until(lambda: there() > killed)
        emulator.stop()
        began, end = here(), time.monotonic() + outage
        wait_until(lambda: time.monotonic() > end and here() > began + 25)
        ended = here()
        emulator.start()
        wait_until(lambda: there() >= ended)
        process.terminate()
        assert process.wait(60) == 75
    said = log.read_text()
    assert f"Resuming after step {killed}." in said
    assert "Traceback" not in said
    assert "not up to date" not in said

    run = download(f"{url}/run", folder / "run")
    last = json.loads((run / "status.json").read_text())["step"]
    assert last == there() == here()
    whole = trainkeel.train(data=data, steps=last, settings=SETTINGS, out=folder / "whole").out
    assert same(weights(run), weights(whole))
    losses = [[(r["step"], r["loss"]) for r in records(each, "train")] for each in (run, whole)]
    assert losses[0] == losses[1]
    board = EventAccumulator(str(download(f"{url}/board", folder / "board")), {"scalars": 0})
    shown = [event.step for event in board.Reload().Scalars("train/loss")]
    assert shown == list(range(1, last + 1))
    return {"resumed after": killed, "outage from": began, "to": ended, "stopped at": last}


@pytest.mark.parametrize("protocol", ["s3", "gs"])
def test_a_run_survives_a_kill_a_lost_disk_and_an_outage(protocol, alloy_file, tmp_path):
    with emulators.running(protocol) as emulator:
        survive(emulator, alloy_file, tmp_path, outage=1.5)


def test_on_an_empty_disk_a_run_is_extended_and_a_different_one_refused(alloy_file, tmp_path):
    url = f"file://{tmp_path}/remote"
    train = partial(trainkeel.train, data=alloy_file, settings=SETTINGS, out=url)
    shutil.rmtree(train(steps=3).out)
    remote = Remote(url)
    before = remote.files()
    with pytest.raises(InputError, match=r"train\.seed was"):
        train(steps=3, seed=5)
    assert remote.files() == before
    train(steps=6)
    assert json.loads(remote.read("status.json"))["state"] == "done"
    whole = train(steps=6, out=tmp_path / "whole").out
    assert same(weights(tmp_path / "remote"), weights(whole))
