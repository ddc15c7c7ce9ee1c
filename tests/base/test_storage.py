import errno
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from socketserver import BaseRequestHandler
from uuid import uuid4

import emulators
import fsspec
import pytest
from botocore.exceptions import BotoCoreError
from hypothesis import given
from hypothesis import strategies as st

from trainkeel.base import retries, storage
from trainkeel.base.errors import InputError
from trainkeel.base.remote import Remote, is_url, shown
from trainkeel.base.retries import with_retries
from trainkeel.base.storage import fetch
from trainkeel.registry.paths import local


@pytest.fixture(autouse=True)
def _quick(monkeypatch, tmp_path):
    monkeypatch.setattr(retries, "PAUSES", (0, 0))
    monkeypatch.setenv("no_proxy", emulators.HOST)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module", params=["s3", "gs", "memory"])
def bucket(request):
    if request.param == "memory":
        yield "memory://bucket"
    else:
        with emulators.running(request.param) as emulator:
            yield emulator.url("").rstrip("/")


@pytest.fixture
def url(bucket):
    return f"{bucket}/{uuid4().hex}"


@pytest.fixture
def downloads(monkeypatch):
    names, get = [], Remote.get
    monkeypatch.setattr(Remote, "get", lambda s, n, p: (names.append(n), get(s, n, p)))
    return names


def put(url, files):
    for name, text in files.items():
        fsspec.url_to_fs(url)[0].pipe_file(f"{url}/{name}", text.encode())


def contents(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def failing(*errors):
    left = list(errors)

    def function():
        if left:
            raise left.pop(0)
        return "worked"

    return function


def test_what_is_a_url(tmp_path):
    assert all(map(is_url, ["s3://b/k", "gs://b", "zip://a::s3://b/k", "simplecache::s3://b/k"]))
    assert not any(map(is_url, ["runs/a", "/a/s3://b", "C://data", "a:b", "", None, tmp_path]))
    assert shown("sftp://ada:secret@host/a") == "sftp://ada@host/a"
    assert shown("https://host/a.xyz?signature=secret") == "https://host/a.xyz"


def answer(status):
    from botocore.exceptions import ClientError
    from s3fs.errors import translate_boto_error

    response = {"Error": {"Code": "Unheard"}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return translate_boto_error(ClientError(response, "GetObject"))


def reworded(cause):
    error = InputError("cannot be read")
    error.__context__ = cause
    return error


def test_failures_that_may_pass_are_retried_a_bounded_number_of_times():
    stale = OSError(errno.ESTALE, "")
    passing = [OSError(errno.EIO, ""), stale, TimeoutError(), answer(503), reworded(stale)]
    for error in passing:
        assert with_retries(failing(error, error)) == "worked"
        with pytest.raises(type(error)):
            with_retries(failing(error, error, error))


def test_other_failures_are_not_retried():
    full = OSError(errno.ENOSPC, "")
    for error in [FileNotFoundError(), PermissionError(), full, answer(400), KeyError()]:
        with pytest.raises(type(error)):
            with_retries(failing(error))


def test_a_folder_follows_the_store_and_only_changes_are_fetched(url, downloads):
    put(url, {"type.raw": "0", "set.000/a b.npy": "a", "set.001/b.npy": "b"})
    put(url + "-other", {"x": "x"})
    folder = fetch(url + "/")
    assert folder.parts[-2:] == tuple(url.split("/")[-2:])
    assert contents(folder) == {"type.raw": "0", "set.000/a b.npy": "a", "set.001/b.npy": "b"}
    downloads.clear()
    put(url, {"type.raw": "1"})
    fsspec.url_to_fs(url)[0].rm_file(f"{url}/set.001/b.npy")
    assert contents(fetch(url)) == {"type.raw": "1", "set.000/a b.npy": "a"}
    assert downloads == ["type.raw"]
    assert not (folder / "set.001").exists()
    (folder / "type.raw").write_text("spoilt")
    assert fetch(f"{url}/type.raw").read_text() == "1"


def test_a_pattern_brings_the_files_and_folders_that_match(url):
    put(url, {"a/1.xyz": "1", "a/2.xyz": "2", "a/2.log": "", "b/sys1/type.raw": "0", "b/x/y": ""})
    pattern = fetch(f"{url}/a/?.xyz")
    assert (pattern.name, contents(pattern.parent)) == ("?.xyz", {"1.xyz": "1", "2.xyz": "2"})
    fsspec.url_to_fs(url)[0].rm_file(f"{url}/a/2.xyz")
    assert contents(fetch(f"{url}/a/*.xyz").parent) == {"1.xyz": "1"}
    assert contents(fetch(f"{url}/b/sys*").parent) == {"sys1/type.raw": "0"}


@pytest.mark.parametrize(
    "names",
    [
        ["gap.hdf5", "gap.hdf5.json"],
        ["gap.hdf5.json", "gap.hdf5"],
        ["model_best.h5", "params.json"],
        ["best.safetensors", "split-used.json"],
        ["m3gnet.index", "m3gnet.json", "m3gnet.data-00000-of-00001"],
        ["targets_few.txt", "statistics.json", "targets.txt", "tfrecords/train-0.tfr"],
    ],
    ids=lambda names: names[0],
)
def test_sidecars_come_too(url, names):
    put(url, dict.fromkeys([*names, "unrelated.json"], "x"))
    assert set(contents(Path(local(f"{url}/{names[0]}")).parent)) == set(names)


def test_a_group_is_kept_and_more_sidecars_can_be_named(url):
    put(url, {"a.hdf5": "a", "1.cif": "1", "2.log": ""})
    path = fetch(f"{url}/a.hdf5#/water/", [{"*.hdf5": ["*.cif"]}])
    assert path.parts[-2:] == ("a.hdf5#", "water")
    assert set(contents(path.parents[1])) == {"a.hdf5", "1.cif"}


def test_any_other_hash_sign_is_part_of_the_name(url):
    put(url, {"batch#2/a.xyz": "a"})
    assert contents(fetch(f"{url}/batch#2")) == {"a.xyz": "a"}


def test_what_is_missing_is_named(url):
    with pytest.raises(InputError, match=f"^{url}/a.xyz does not exist"):
        fetch(f"{url}/a.xyz")
    with pytest.raises(InputError, match=r"^nothing matches"):
        fetch(f"{url}/*.xyz")
    if not url.startswith("memory"):
        with pytest.raises(InputError, match="there is no bucket absent"):
            fetch(url.replace("bucket", "absent"))


def test_a_broken_download_leaves_no_part_and_is_retried(url, monkeypatch):
    put(url, {"a": "whole"})
    get, breaks = Remote.get, [1] * 4

    def broken(self, name, path):
        if breaks and breaks.pop():
            path.write_text("wh")
            raise ConnectionResetError("reset")
        get(self, name, path)

    monkeypatch.setattr(Remote, "get", broken)
    with pytest.raises(InputError, match=r"reset\. Check the network"):
        fetch(url)
    assert "wh" not in contents(storage.cache_folder()).values()
    assert contents(fetch(url)) == {"a": "whole"}


def test_jobs_at_once_fetch_each_file_once(url, downloads):
    files = {f"{n}.xyz": str(n) for n in range(5)}
    put(url, files)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: contents(fetch(url)), range(3))) == [files] * 3
    assert sorted(downloads) == sorted(files)


def test_a_web_server_and_a_local_url(tmp_path):
    (tmp_path / "gap.hdf5").write_text("weights")
    (tmp_path / "gap.hdf5.json").write_text("{}")
    assert fetch(f"file://{tmp_path}/gap.hdf5") == tmp_path / "gap.hdf5"
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with emulators.website(handler) as site:
        found = contents(Path(local(f"{site}/gap.hdf5")).parent)
        assert found == {"gap.hdf5": "weights", "gap.hdf5.json": "{}"}
        assert Path(local(f"{site}/gap.hdf5?signature=1")).name == "gap.hdf5"
        with pytest.raises(InputError, match="does not exist"):
            fetch(f"{site}/absent.xyz")
    with pytest.raises(InputError, match="Check the network"):
        fetch(f"{site}/gap.hdf5")


def test_missing_credentials(monkeypatch):
    with emulators.running("s3") as emulator, monkeypatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        emulator.fs.clear_instance_cache()
        with pytest.raises(InputError, match=r"Unable to locate credentials\. Check the address"):
            fetch(emulator.url("a.xyz"))


def test_a_server_that_hangs_up_gives_an_error_and_no_traceback(tmp_path, monkeypatch, caplog):
    (tmp_path / "a").write_text("a")
    with emulators.running("s3") as emulator, emulators.website(BaseRequestHandler) as site:
        monkeypatch.setitem(fsspec.config.conf["s3"], "endpoint_url", site)
        remote = Remote(emulator.url("run"))
        remote._fs.retries = 1
        for _ in range(30):  # the client often finds the connection closed before it has written
            with pytest.raises(BotoCoreError):
                remote.put(tmp_path / "a", "a")
    gc.collect()
    remote._fs.loop.call_exception_handler({"message": "A bug.", "exception": KeyError()})
    assert [record.message for record in caplog.records if record.name == "asyncio"] == ["A bug."]


def test_a_missing_extra_or_protocol(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.setattr(sys.modules["fsspec.registry"], "registry", {})
    with pytest.raises(InputError, match=r'pip install ".\[s3\]"'):
        fetch("s3://bucket/a")
    with pytest.raises(InputError, match="Protocol not known: s4"):
        fetch("s4://bucket/a")


@given(st.lists(st.sampled_from(["..", ".", "", "a", "é b"]), max_size=8))
def test_every_url_has_its_place_inside_the_cache(parts):
    place = os.path.normpath(storage._place("/".join(["memory://bucket", *parts])))
    assert place.startswith(str(storage.cache_folder() / "remote/memory/bucket"))


def test_objects_that_only_mark_a_folder_are_passed_over(url):
    if url.startswith("memory"):
        pytest.skip("only a bucket can hold a file and a folder of one name")
    put(url, {"water": "", "water/set.000": "", "water/set.000/box.npy": "b", "water/nopbc": ""})
    assert contents(fetch(f"{url}/water")) == {"set.000/box.npy": "b", "nopbc": ""}
    assert contents(fetch(f"{url}/wat*").parent).keys() == {"water/set.000/box.npy", "water/nopbc"}


@pytest.mark.parametrize("protocol", ["s3", "gs"])
def test_the_rights_to_one_folder_are_enough(protocol):
    with emulators.running(protocol) as emulator:
        url = emulator.url("granted/ice")
        put(url, {"a.xyz": "a"})
        with emulator.allowing(lambda key, _: key.startswith("granted/ice/")):
            assert contents(fetch(url)) == {"a.xyz": "a"}
            assert Remote(f"{url}/empty").files() == {}
            with pytest.raises(InputError, match="your credentials"):
                fetch(emulator.url("granted/other"))


@pytest.mark.parametrize("protocol", ["s3", "gs"])
def test_a_model_can_be_read_where_nothing_can_be_listed(protocol):
    files = {"gap.h5": "weights", "params.json": "{}", "best.safetensors": "weights"}
    with emulators.running(protocol) as emulator:
        put(url := emulator.url("models"), files)
        with emulator.allowing(lambda key, lists: not lists and key.split("/")[-1] in files):
            local(f"{url}/best.safetensors")
            assert contents(Path(local(f"{url}/gap.h5")).parent) == files


def test_a_download_has_no_time_limit_and_goes_through_the_proxy(tmp_path, monkeypatch):
    class Proxy(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(tmp_path / "a.xyz") if path == address else ""

    (tmp_path / "a.xyz").write_text("a")
    with emulators.website(Proxy) as proxy:
        address = f"{proxy}/only-by-proxy.xyz"  # a direct request would give only the path
        monkeypatch.setenv("http_proxy", proxy)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert fetch(address).read_text() == "a"
    limits = Remote(address)._fs._session.timeout
    assert (limits.total, limits.sock_read) == (None, 120)
