"""The curves show every step."""

import re

import numpy as np

from trainkeel.base import formats
from trainkeel.report import curves
from trainkeel.report.run import Run
from trainkeel.tracking.config import LogConfig
from trainkeel.tracking.tracker import Tracker


def track(folder, start, steps, spike=None):
    config = LogConfig(tensorboard=False)
    with Tracker(folder, config, start_step=start, total_steps=steps[-1], elapsed=0) as tracker:
        for step in steps:
            value = 1e4 if step == spike else 1.0
            tracker.note_step(step, value, value, 0.1)
            if step % 500 == 0:
                tracker.record(step, "train", {"loss": 1.0, "grad_norm": 1.0})


def test_a_spike_of_one_step_between_two_records_is_drawn(tmp_path):
    track(tmp_path, 0, range(1, 50_001), spike=20_123)
    run = Run(tmp_path)
    for section in (curves.learning(run), curves.optimizer(run)):
        page = "".join(map(str, section))
        bands = re.findall(r'<path[^>]*class="band[^>]*>', page)
        heights = [[float(y) for y in re.findall(r"[ML][\d.]+ ([\d.]+)", band)] for band in bands]
        spiked = [ys for ys in heights if max(ys) - min(ys) > 100]
        assert [ys.count(min(ys)) for ys in spiked] == [1]
        assert len(page) < 100_000


def test_a_resume_cuts_back_the_steps_and_a_torn_row(tmp_path):
    track(tmp_path, 0, range(1, 31))
    with (tmp_path / "steps.bin").open("ab") as file:
        file.write(b"torn")
    track(tmp_path, 20, range(21, 41), spike=25)
    rows = formats.read_steps(tmp_path / "steps.bin")
    assert rows["step"].tolist() == list(range(1, 41))
    assert rows["objective"].argmax() == 24


def test_the_records_stand_in_for_steps_that_were_not_logged(tmp_path):
    track(tmp_path, 0, range(1, 1001))
    (tmp_path / "steps.bin").write_bytes(b"\xff damaged")
    assert "steps.bin" in Run(tmp_path).notes[0]
    track(tmp_path, 1000, range(1001, 1004))
    steps = Run(tmp_path).curves["grad_norm"]["train"].steps
    assert np.array_equal(steps, [500, 1000, 1001, 1002, 1003])
