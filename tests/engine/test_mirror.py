"""The mirror, under real checkpoints. Each folder stands for a machine."""

import json
import logging
import shutil
import threading
import time
from uuid import uuid4

import emulators
import fsspec
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trainkeel.base import retries, uploads
from trainkeel.base.errors import InputError
from trainkeel.base.remote import Remote
from trainkeel.base.settings import parse
from trainkeel.engine.checkpoints import Checkpoints
from trainkeel.engine.config import CheckpointConfig
from trainkeel.engine.mirror import Mirror, local_folder
from trainkeel.engine.run_folder import RunFolder
from trainkeel.tracking.config import LogConfig
from trainkeel.tracking.tracker import Tracker


@pytest.fixture(autouse=True)
def _quick(monkeypatch, caplog):
    monkeypatch.setattr(retries, "PAUSES", (0,))
    monkeypatch.setattr(uploads, "GAP", 0.001)
    monkeypatch.setattr(uploads, "EVERY", 0.05)
    caplog.set_level(logging.INFO, "trainkeel")


@pytest.fixture
def url():
    return f"memory://bucket/{uuid4().hex}"


@pytest.fixture(params=["s3", "gs", "file"])
def any_url(request, tmp_path):
    if request.param == "file":
        yield f"file://{tmp_path}/remote"
    else:
        with emulators.running(request.param) as emulator:
            yield emulator.url(uuid4().hex)


def advance(local, step, by="a"):
    """What the trainer writes at a checkpoint."""
    (local / f"incidents/{step:04d}").mkdir(parents=True, exist_ok=True)
    (local / f"incidents/{step:04d}/incident.json").write_text(by)
    RunFolder(local).write_status({"step": step - 1})
    (local / "metrics.jsonl").write_text(by * step)
    Checkpoints(local / "checkpoints", CheckpointConfig(keep=2)).save(step, {"by": by, "at": step})
    RunFolder(local).write_model("best.safetensors", {"step": step})
    RunFolder(local).write_status({"step": step})


def start(local, url, *steps, by="a", **options):
    mirror = Mirror(local, url, **{"patience": 20} | options)
    mirror.pull()
    with mirror:
        for step in steps:
            advance(local, step, by)
        mirror.poke()
    return mirror


def resumed(local, url):
    Mirror(local, url).pull()
    return Checkpoints(local / "checkpoints", CheckpointConfig()).newest()


def everything(url):
    remote = Remote(url)
    return {name: remote.read(name) for name in remote.files()}


def steps(url):
    return sorted(int(name[17:27]) for name in Remote(url).files() if "manifest" in name)


def put(url, name, content):
    fsspec.url_to_fs(url)[0].pipe_file(f"{url}/{name}", content)


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def before_each_put(monkeypatch, action):
    real = Remote.put
    monkeypatch.setattr(Remote, "put", lambda s, p, name: (action(name), real(s, p, name)))


def test_frozen_weights_arrive_before_the_checkpoint_that_needs_them(tmp_path, monkeypatch):
    url, sent = f"file://{tmp_path}/remote", []
    advance(tmp_path / "a", 1)
    (tmp_path / "a/frozen.safetensors").write_text("weights")
    before_each_put(monkeypatch, sent.append)
    assert start(tmp_path / "a", url).complete
    assert sent.index("frozen.safetensors") < sent.index(
        "checkpoints/step-0000000001/manifest.json"
    )
    assert resumed(tmp_path / "b", url)
    assert (tmp_path / "b/frozen.safetensors").read_text() == "weights"


def test_each_url_has_its_own_stable_folder():
    assert local_folder("s3://b/runs/a/") == local_folder("s3://b/runs/a")
    folders = [local_folder(u) for u in ("s3://b/a", "gs://b/a", "s3://b/a/b", "s3://b/a-b")]
    assert len(set(folders)) == 4
    assert len({folder.parent for folder in folders}) == 1


def test_an_empty_disk_gets_the_run_and_old_checkpoints_are_pruned(any_url, tmp_path):
    for step in (1, 2, 3):
        assert start(tmp_path / "a", any_url, step, keep=2).complete
    assert steps(any_url) == [2, 3]
    assert resumed(tmp_path / "b", any_url) == {"by": "a", "at": 3}
    for name in (
        "metrics.jsonl",
        "status.json",
        "best.safetensors",
        "incidents/0001/incident.json",
    ):
        assert (tmp_path / "b" / name).read_bytes() == (tmp_path / "a" / name).read_bytes()


def test_a_folder_that_holds_something_else_is_refused(any_url, tmp_path):
    (tmp_path / "theirs").write_text("{}")
    Remote(any_url).put(tmp_path / "theirs", "status.json")
    with pytest.raises(InputError, match=r"holds a status.json that no trainkeel run wrote"):
        Mirror(tmp_path / "a", any_url).pull()
    with pytest.raises(InputError, match="is a file"):
        Mirror(tmp_path / "a", f"{any_url}/status.json").pull()
    assert everything(any_url) == {"status.json": b"{}"}


@pytest.mark.parametrize("protocol", ["s3", "gs"])
def test_an_absent_store_or_bucket_does_not_look_empty(protocol, tmp_path, monkeypatch):
    with emulators.running(protocol) as emulator:
        with pytest.raises(InputError, match="there is no bucket absent"):
            Mirror(tmp_path, f"{protocol}://absent/run").pull()
        if protocol == "gs":  # it would back off for half a minute
            monkeypatch.setattr("gcsfs.retry.is_retriable", lambda error: False)
        emulator.stop()
        with pytest.raises(InputError, match=r"cannot read .* Check the network"):
            Mirror(tmp_path, emulator.url("run")).pull()


@pytest.mark.parametrize("cut", range(9))
def test_an_upload_cut_off_anywhere_leaves_a_run_to_resume(cut, url, tmp_path, monkeypatch):
    start(tmp_path / "a", url, 1)
    done = []

    def fail_from_there(name):
        if len(done) == cut:
            raise uploads.Displaced("cut")
        done.append(name)

    before_each_put(monkeypatch, fail_from_there)
    assert start(tmp_path / "a", url, 2, 3).complete == (cut > 7)
    step = resumed(tmp_path / "b", url)["at"]
    assert step == (3 if any("manifest" in name for name in done) else 1)
    assert len((tmp_path / "b/metrics.jsonl").read_text()) >= step
    assert (tmp_path / f"b/incidents/{step:04d}/incident.json").exists()
    assert RunFolder(tmp_path / "b").status()["step"] <= step


def test_a_newer_bucket_wins_and_a_newer_local_folder_is_kept(url, tmp_path):
    start(tmp_path / "a", url, 1)
    advance(tmp_path / "a", 2)  # never uploaded
    start(tmp_path / "b", url, 3, by="b")
    assert resumed(tmp_path / "a", url) == {"by": "b", "at": 3}
    assert sorted(path.name for path in (tmp_path / "a/incidents").iterdir()) == ["0001", "0003"]
    advance(tmp_path / "a", 5)
    start(tmp_path / "b", url, 4, by="b")
    assert resumed(tmp_path / "a", url) == {"by": "a", "at": 5}
    start(tmp_path / "a", url)
    assert resumed(tmp_path / "c", url) == {"by": "a", "at": 5}
    assert not (tmp_path / "c/incidents/0004").exists()


def test_a_stale_folder_of_another_run_is_set_aside(url, tmp_path):
    start(tmp_path / "a", url, 9)
    fsspec.url_to_fs(url)[0].rm(url, recursive=True)
    start(tmp_path / "b", url, 2, by="b")
    assert resumed(tmp_path / "a", url) == {"by": "b", "at": 2}
    assert RunFolder(tmp_path / "a.1").status()["step"] == 9


def test_a_run_copied_there_by_hand_resumes(url, tmp_path):
    advance(tmp_path / "a", 1)
    fsspec.url_to_fs(url)[0].put(f"{tmp_path}/a/", url, recursive=True)
    assert start(tmp_path / "b", url, 2, by="b").complete
    assert steps(url) == [1, 2]


def test_a_damaged_checkpoint_is_passed_over_aloud_and_replaced(url, tmp_path, caplog):
    for step in (1, 3):
        start(tmp_path / "a", url, step)
    put(url, "checkpoints/step-0000000003/state.safetensors", b"cut")
    assert resumed(tmp_path / "b", url)["at"] == 1
    assert "Passing over the damaged checkpoint" in caplog.text
    assert start(tmp_path / "b", url, 2).complete
    assert steps(url) == [1, 2]
    for step in (1, 2):
        put(url, f"checkpoints/step-{step:010d}/manifest.json", b"")
    with pytest.raises(InputError, match=r"every checkpoint in .* is damaged"):
        resumed(tmp_path / "c", url)


def test_a_start_that_is_refused_writes_nothing(url, tmp_path):
    start(tmp_path / "a", url, 1)
    before, mirror = everything(url), Mirror(tmp_path / "b", url)
    mirror.pull()
    with mirror:
        time.sleep(3 * uploads.EVERY)
    assert everything(url) == before


def test_a_pull_leaves_a_folder_in_use_alone(url, tmp_path):
    start(tmp_path / "a", url, 1)
    start(tmp_path / "b", url, 2)
    with RunFolder(tmp_path / "a").locked(), pytest.raises(InputError, match="in use"):
        Mirror(tmp_path / "a", url).pull()


def test_the_later_start_takes_over_and_the_earlier_says_so(url, tmp_path, caplog):
    with Mirror(tmp_path / "a", url) as first:
        advance(tmp_path / "a", 1)
        first.poke()
        until(lambda: "status.json" in Remote(url).files())
        start(tmp_path / "b", url, 2, by="b")
        advance(tmp_path / "a", 3)
        first.poke()
    assert "another run has taken it over" in caplog.text
    assert not first.complete
    assert resumed(tmp_path / "c", url) == {"by": "b", "at": 2}


def test_of_two_new_runs_the_first_to_write_keeps_the_folder(url, tmp_path):
    late = Mirror(tmp_path / "b", url)
    late.pull()
    start(tmp_path / "a", url, 1)
    before = everything(url)
    with late:
        advance(tmp_path / "b", 5, "b")
        late.poke()
    assert (late.complete, everything(url)) == (False, before)


def test_a_checkpoint_that_lands_after_the_pull_keeps_its_logs(url, tmp_path):
    start(tmp_path / "a", url, 1)
    late = Mirror(tmp_path / "b", url, patience=20)
    late.pull()
    start(tmp_path / "a", url, 3)
    with late:
        advance(tmp_path / "b", 2, "b")
        late.poke()
        until(lambda: late._failure)
        assert everything(url)["metrics.jsonl"] == b"aaa"
        advance(tmp_path / "b", 4, "b")
    assert resumed(tmp_path / "c", url) == {"by": "b", "at": 4}


def test_files_are_replaced_and_deleted_while_they_go_up(url, tmp_path, monkeypatch):
    later = [4, 3, 2]

    def run_on(name):
        while later and name == "metrics.jsonl":
            advance(tmp_path / "a", later.pop())

    before_each_put(monkeypatch, run_on)
    start(tmp_path / "a", url, 1)
    assert not (tmp_path / "a/checkpoints/step-0000000001").exists()
    shutil.rmtree(tmp_path / "a")
    assert resumed(tmp_path / "a", url)["at"] == steps(url)[-1]
    assert steps(url)[0] == 1


def test_a_failure_is_said_once_and_tried_until_it_works(url, tmp_path, monkeypatch, caplog):
    failures = [OSError("Forbidden")] * 5

    def fail(name):
        if failures:
            raise failures.pop()

    before_each_put(monkeypatch, fail)
    assert start(tmp_path / "a", url, 1).complete
    assert caplog.text.count("Could not upload") == caplog.text.count("work again") == 1
    assert json.loads(everything(url)["status.json"])["step"] == 1


def test_a_hung_upload_holds_up_neither_the_run_nor_its_exit(url, tmp_path, monkeypatch, caplog):
    release = threading.Event()
    before_each_put(monkeypatch, lambda name: release.wait())
    mirror = start(tmp_path / "a", url, 1, 2, patience=lambda: 0.05)
    release.set()
    assert not mirror.complete
    assert f"The rest is only in {tmp_path / 'a'}" in caplog.text


def track(folder, place, start_step, *steps):
    config = LogConfig(tensorboard=place)
    with Tracker(folder, config, start_step=start_step, total_steps=9, elapsed=0) as tracker:
        for step in steps:
            tracker.record(step, "train", {"loss": step})


def shown_steps(folder):
    return [event.step for event in EventAccumulator(str(folder)).Reload().Scalars("train/loss")]


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_tensorboard_has_a_folder_of_its_own(prefix, tmp_path):
    board = tmp_path / "boards/a"
    track(tmp_path / "run", f"{prefix}{board}", 0, 1, 2, 3)
    track(tmp_path / "run", f"{prefix}{board}", 2, 3, 4)
    track(tmp_path / "another machine", f"{prefix}{board}", 4, 5)
    assert shown_steps(board) == [1, 2, 3, 4, 5]
    assert len(list(board.iterdir())) == 3


def test_a_tensorboard_url_that_is_no_use_ends_no_run(tmp_path, caplog):
    track(tmp_path, "s4://bucket/a", 0, 1)
    assert "Protocol not known" in caplog.text
    assert shown_steps(tmp_path / "tensorboard") == [1]


def test_what_the_tensorboard_setting_takes(tmp_path):
    assert LogConfig(tensorboard="false").tensorboard is False
    assert LogConfig(tensorboard=tmp_path).tensorboard == str(tmp_path)
    for wrong in ("", 3, ["a"], "a\0"):
        with pytest.raises(InputError, match="not true, false, a path or a URL"):
            parse(LogConfig, {"tensorboard": wrong}, "config")


def test_a_pull_is_outdated_by_another_run_or_a_later_checkpoint(url, tmp_path):
    late = Mirror(tmp_path / "b", url)
    for step in (1, 2):
        late.pull()
        assert not late.is_outdated()
        start(tmp_path / "a", url, step)
        assert late.is_outdated()
