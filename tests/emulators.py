"""S3 and GCS on loopback, and the settings that keep their clients there."""

import logging
import os
import threading
from contextlib import contextmanager
from functools import cache, partial
from http.server import HTTPServer, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote

import fsspec

HOST, BUCKET = "127.0.0.1", "bucket"


class Emulator:
    """`stop` closes the port, and `start` opens it again with the objects still there."""

    def __init__(self, protocol):
        self.protocol, self.port = protocol, 0
        self._serve = {"s3": _s3, "gs": _gcs}[protocol]()
        self._server = None

    def start(self):
        self._server = self._serve(self.port)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def url(self, key):
        return f"{self.protocol}://{BUCKET}/{key}"

    @contextmanager
    def allowing(self, rule):
        """Refuse, as the client reports it, each request for which `rule(key, lists)` is false."""
        method = {"s3": "_call_s3", "gs": "_call"}[self.protocol]
        client = type(self.fs)
        call = getattr(client, method)

        async def checked(fs, verb, *arguments, **options):
            if self.protocol == "s3":
                lists = "Key" not in options
                if not rule(options.get("Key") or options.get("Prefix", ""), lists):
                    raise PermissionError("Access Denied")
            else:
                path, *parts = arguments
                lists = path == "b/{}/o"
                key = parts[1] if parts[1:] else unquote(path).partition("/o/")[2].split("?")[0]
                if not rule(key or options.get("prefix") or "", lists):
                    validate_response(403, b"Access denied", path, parts)
            return await call(fs, verb, *arguments, **options)

        from gcsfs.retry import validate_response

        with mock.patch.object(client, method, checked):
            yield

    @property
    def fs(self):
        fs = fsspec.filesystem(self.protocol)
        fs.invalidate_cache()
        return fs


@contextmanager
def website(handler):
    """The address of a web server on loopback."""
    with ThreadingHTTPServer((HOST, 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://{HOST}:{server.server_port}"
        finally:
            server.shutdown()


@cache
def _s3():
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    return partial(make_server, HOST, app=create_backend_app("s3"), threaded=True)


def _gcs():
    from gcp_storage_emulator.server import RequestHandler
    from gcp_storage_emulator.storage import Storage

    handler = partial(RequestHandler, Storage(use_memory_fs=True))
    return lambda port: HTTPServer((HOST, port), handler)


@contextmanager
def running(protocol):
    """With an empty bucket. This process and its children are pointed at it, and at no other."""
    environment = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        # gcsfs would ask the metadata server where it runs, and ask by gRPC for a bucket's kind.
        "GCSFS_NO_TELEMETRY": "true",
        "NO_GCE_CHECK": "true",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "no_proxy": HOST,
    }
    # Other AWS settings can name a server to ask for credentials.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")}
    with mock.patch.dict(os.environ, inherited | environment, clear=True):
        emulator = Emulator(protocol)
        emulator.start()
        endpoint = f"http://{HOST}:{emulator.port}"
        options = {"endpoint_url": endpoint} | ({"token": "anon"} if protocol == "gs" else {})
        for key, value in options.items():
            os.environ[f"FSSPEC_{protocol}_{key}".upper()] = value
        try:
            # This process has read the environment already.
            with mock.patch.dict(fsspec.config.conf, {protocol: options}):
                if not emulator.fs.exists(BUCKET):
                    emulator.fs.mkdir(BUCKET)
                yield emulator
        finally:
            emulator.stop()
