import logging
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from trainkeel.tracking.config import LogConfig
from trainkeel.tracking.tracker import Tracker

log = logging.getLogger("trainkeel")


class ToStderr(logging.StreamHandler):
    def emit(self, record):
        self.stream = sys.stderr
        super().emit(record)


@pytest.fixture(autouse=True)
def _messages_on_stderr(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "trainkeel")
    monkeypatch.setattr(log, "handlers", [ToStderr()])
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


def run(folder, midway=lambda: None):
    with Tracker(folder, LogConfig(), start_step=0, total_steps=2, elapsed=0) as tracker:
        tracker.advance(1)
        tracker.record(1, "valid", {"loss": 0.25})
        midway()
        tracker.advance(2)
        tracker.record(2, "train", {"loss": 0.5})


def test_plain_lines_without_a_terminal(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    run(tmp_path)
    out, err = capsys.readouterr()
    assert not out
    assert re.fullmatch(
        r"step 1/2 valid:  loss 0.25  \d:\d\d:\d\d left\n"
        r"step 2/2 train:  loss 0.5  0:00:00 left\n",
        err,
    )


def test_bar_on_a_terminal_with_messages_above_it(tmp_path, monkeypatch):
    message = "[bold] is text here, and a long path stays whole: " + "x" * 80
    screen, terminal = pty.openpty()
    with os.fdopen(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        run(tmp_path, lambda: log.warning(message))
        assert sys.stderr is stream
    shown = b""
    with suppress(OSError):  # Linux's way to say that the terminal is closed
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    rows = [row.rpartition("\x1b[2K")[2] for row in shown.decode().split("\r\n")]
    above, bar, below = (re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", row) for row in rows)
    assert (above, below) == (message, "")
    assert re.fullmatch(r"step 2/2 ━+ valid 0.25  train 0.5  0:00:00 left", bar)
    assert len(bar) <= 80


@pytest.mark.parametrize("connect", [os.pipe, pty.openpty])
def test_the_reader_of_stderr_goes_away(tmp_path, monkeypatch, connect):
    reader, writer = connect()
    stream = os.fdopen(writer, "w")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        run(tmp_path, lambda: os.close(reader))
        assert sys.stderr is stream
    with suppress(OSError):
        stream.close()
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 2


def test_no_tensorflow_and_no_thread(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('tensorflow was imported')")
    script = """
import pathlib, threading, torch
from trainkeel.tracking.tracker import LogConfig, Tracker
with Tracker(pathlib.Path("run"), LogConfig(), start_step=0, total_steps=1, elapsed=0) as tracker:
    tracker.record(1, "train", {"loss": 1.0})
    tracker.histograms(1, [("weight", torch.ones(2))])
    assert threading.active_count() == 1
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    assert list(tmp_path.glob("run/tensorboard/events.*"))
