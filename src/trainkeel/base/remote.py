"""A folder behind an fsspec URL.

fsspec's `exists`, `glob` and `walk` take a failure for an absence. Nothing here does.
"""

import errno
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

from trainkeel.base.errors import InputError
from trainkeel.base.files import PARTIAL
from trainkeel.base.redaction import REDACTED, redacted, redacted_tree, without_login
from trainkeel.base.retries import http_status, may_pass

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

#: With the extra that each needs. They have no folders, and show an object whole or not at all.
_BUCKETS = {"gs": "gcs", "gcs": "gcs", "s3": "s3", "s3a": "s3"}
_VERSIONS = ("generation", "ETag", "etag", "LastModified", "Last-Modified", "mtime", "created")
#: Seconds that a web server may take to accept a connection, and may then stay silent.
_CONNECT_TIMEOUT, _READ_TIMEOUT = 30.0, 120.0
_QUIET = logging.NullHandler()


class Entry(NamedTuple):
    """What a store says of one file."""

    size: int | None
    #: Changes when the file does. Empty if the store does not tell.
    version: str


def is_url(path: object) -> bool:
    """Tell a URL from a local path."""
    return isinstance(path, str) and bool(re.match(r"(\w+::)*[A-Za-z][\w+.-]+://", path))


def shown(url: str) -> str:
    """Give a URL without its password or signature, for messages and the names of folders."""
    url = without_login(url)
    return url.partition("?")[0] if url.startswith("http") else redacted_tree(url)


class Remote:
    """A file or folder at a URL. Names are relative to it, and "" is the URL itself."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.name = shown(url)
        if re.search(rf"[?&=]{REDACTED}\b", url):
            raise InputError(
                f"{url} was stored without its query, which may be a secret. Give the whole URL "
                "again, as with --data, --init or --set."
            )
        self._extra = _BUCKETS.get(url.partition("://")[0])
        self._on_web = url.startswith(("http://", "https://"))
        _quieten_clients()
        try:
            self._fs, self._root = fsspec.url_to_fs(url, **_client_options(url))
        except ImportError as error:
            cure = f'Run `pip install ".[{self._extra}]"` in the clone.' if self._extra else error
            raise InputError(f"{self.name} needs a package that is missing. {cure}") from None
        except Exception as error:
            raise InputError(f"cannot open {self.name}: {reason(error)}.") from None
        if self._extra and not self._root.strip("/"):
            raise InputError(f"{self.name} names no bucket. Give one, as in {url}BUCKET/FOLDER.")

    def file(self, name: str = "") -> Entry | None:
        """Look up one file, or return None if there is none of this name."""
        self._fs.invalidate_cache()
        try:
            with _plain_refusals():
                info = self._fs.info(self._path(name))
        except FileNotFoundError as error:
            cause = error.__cause__ or error  # HTTP reports every failure so
            if may_pass(cause):
                raise ConnectionError(reason(cause)) from error
            if is_refusal(cause):
                raise PermissionError("access is refused") from error
            return None
        return _entry(info) if info["type"] == "file" else None

    def files(self, folder: str = "", *, deep: bool = True) -> dict[str, Entry]:
        """List the files in a folder and, if `deep`, in its subfolders."""
        if self._on_web:  # fsspec would take the links of a page for a listing
            return {}
        self._fs.invalidate_cache()
        root, found = self._path("").rstrip("/") + "/", {}
        for info in self._list(self._path(folder).rstrip("/"), deep):
            name = info["name"].removeprefix(root)
            # Consoles mark folders with keys that end in a slash, and a key may even hold "..".
            if info["name"].startswith(root) and not {"", ".", ".."} & set(name.split("/")):
                found[name] = _entry(info)
        # Other tools mark a folder with an empty object that has the folder's name.
        folders = {str(parent) for name in found for parent in PurePosixPath(name).parents}
        return {name: entry for name, entry in found.items() if entry.size or name not in folders}

    def contents(self, name: str = "") -> dict[str, Entry]:
        """List the file of this name, or else the files in the folder of this name."""
        if not self._extra:
            entry = self.file(name)
            return {name: entry} if entry else self.files(name)
        # The folder comes first. Its bare name lies outside the rights to it, and may be a marker.
        try:
            if found := self.files(name):
                return found
        except PermissionError:
            if not (entry := self.file(name)) or not entry.size:
                raise
            return {name: entry}
        return {name: entry} if (entry := self.file(name)) else {}

    def _list(self, path: str, deep: bool) -> Iterator[dict[str, Any]]:
        flat = self._extra and deep  # one request for each thousand objects
        try:
            with _plain_refusals():
                infos = self._objects(path) if flat else self._fs.ls(path, True)
        except (FileNotFoundError, NotADirectoryError):
            return
        for info in infos:
            if info["type"] != "directory":
                yield info
            elif deep and not flat and info["name"].rstrip("/") != path:
                yield from self._list(info["name"].rstrip("/"), deep)

    def _objects(self, folder: str) -> list[dict[str, Any]]:
        """List by prefix, since for an empty folder both clients would go on to look outside it."""
        bucket, _, key = folder.partition("/")
        return list(self._fs.find(bucket, prefix=key and f"{key}/", detail=True).values())

    def require_bucket(self) -> None:
        """Refuse a URL whose bucket does not exist."""
        if self._extra:
            bucket = self._root.partition("/")[0]
            try:
                self._fs.ls(bucket)
            except FileNotFoundError:
                raise InputError(
                    f"{self.name}: there is no bucket {bucket}. Correct the name, or make it."
                ) from None
            except OSError as error:
                if may_pass(error):  # else the credentials are for one folder only
                    raise

    def read(self, name: str) -> bytes:
        """Download a file into memory."""
        return self._fs.cat_file(self._path(name))

    def get(self, name: str, path: Path) -> None:
        """Download a file to a local path."""
        path.parent.mkdir(parents=True, exist_ok=True)
        self._fs.get_file(self._path(name), str(path))

    def put(self, path: Path, name: str) -> None:
        """Upload a file, so that readers find the old content or the new, and never a part."""
        target = self._path(name)
        if self._extra:
            self._fs.put_file(str(path), target)
        else:
            self._fs.makedirs(target.rpartition("/")[0], exist_ok=True)
            self._fs.put_file(str(path), target + PARTIAL)
            self._fs.mv(target + PARTIAL, target)

    def remove(self, name: str) -> None:
        """Delete a file if it exists, and its folder if that is then empty."""
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))
        if not self._extra and "/" in name:
            with suppress(OSError):  # unless it is empty
                self._fs.rmdir(self._path(name).rpartition("/")[0])

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn any client's exception into an `InputError` that says what to check."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            cure = "Check the address and your credentials (docs/cluster.md)."
            if may_pass(error):
                cure = "Check the network and the endpoint, and try again."
            elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                cure = "Make room in the cache, or set XDG_CACHE_HOME to a folder with room."
            elif isinstance(error, OSError) and error.filename:
                cure = f"Check {error.filename}."
            raise InputError(f"cannot read {self.name}: {reason(error)}. {cure}") from None

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}" if name else self._root


def _client_options(url: str) -> dict[str, Any]:
    """Give, by protocol, our defaults for aiohttp under the user's own fsspec settings.

    Left alone, aiohttp ignores the proxy in the environment, and ends any download after 5 minutes.
    """
    from fsspec.config import conf

    options = {}
    for protocol in re.findall(r"(?:^|::)(https?|gs|gcs)://", url):
        defaults: dict[str, Any] = {"trust_env": True}
        key, names = "session_kwargs", ("gs", "gcs")  # gcsfs sets timeouts of its own
        if protocol.startswith("http"):
            from aiohttp import ClientTimeout

            key, names = "client_kwargs", ("http", "https")
            limits = ClientTimeout(None, sock_connect=_CONNECT_TIMEOUT, sock_read=_READ_TIMEOUT)
            defaults["timeout"] = limits
        for name in names:
            defaults |= conf.get(name, {}).get(key) or {}
        options[protocol] = {key: defaults}
    return options


def _quieten_clients() -> None:
    """Keep the clients from printing tracebacks of their own. A request that fails raises too."""
    from fsspec.asyn import get_loop

    for name in ("aiobotocore", "gcsfs"):
        logging.getLogger(name).addHandler(_QUIET)
    if (loop := get_loop()).get_exception_handler() is None:
        loop.set_exception_handler(_report_unless_network)


def _report_unless_network(loop: "AbstractEventLoop", context: dict[str, Any]) -> None:
    """If a server hangs up, aiohttp leaves the error of the task that sends the body unread."""
    if not may_pass(context.get("exception")):
        loop.default_exception_handler(context)


def is_refusal(error: BaseException) -> bool:
    """Tell whether a store has denied access. gcsfs says so only in the text of an `OSError`."""
    is_forbidden = isinstance(error, OSError) and str(error).startswith("Forbidden")
    return is_forbidden or isinstance(error, PermissionError) or http_status(error) in (401, 403)


@contextmanager
def _plain_refusals() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if type(error) is OSError and is_refusal(error):
            raise PermissionError(reason(error)) from error
        raise


def reason(error: BaseException) -> str:
    """Give a short text for an error, with no secret in it."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return re.sub(r"\?[^\s\"']+", "", redacted(" ".join(text.split())))[:200].rstrip(".")


def _entry(info: dict[str, Any]) -> Entry:
    version = next((str(info[key]) for key in _VERSIONS if info.get(key)), "")
    return Entry(info.get("size"), version)
