"""Building a C file for the CPU at hand, which is never a reason for a run to fail."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

from trainkeel.base.caching import cache_folder
from trainkeel.base.console import log
from trainkeel.base.eviction import hold
from trainkeel.base.files import writing

_HEADERS = Path(__file__).parent


def build_library(source: Path, **macros: int) -> ctypes.CDLL | None:
    """Build a C file for this CPU, cache it and load it. Return None if it cannot be built."""
    flags = ["-O3", "-ffp-contract=fast", "-fPIC"]
    flags += ["-fno-math-errno"]  # or no square root would be vectorised
    flags += ["-march=native" if platform.machine() == "x86_64" else "-mcpu=native"]
    if sys.platform == "linux":
        flags.append("-fopenmp")
    flags += [f"-D{name}={value}" for name, value in macros.items()]
    headers = sorted({*_HEADERS.glob("*.h"), *source.parent.glob("*.h")})
    try:
        command = [*shlex.split(os.environ.get("CC") or "cc"), *flags]
        # The compiler's own macros name its version and the CPU, which differ across a cluster.
        target = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
        key = hashlib.sha256(repr((command, sorted(target.splitlines()))).encode())
        key.update(b"".join(file.read_bytes() for file in (source, *headers)))
        cached = cache_folder() / "kernels" / f"{source.stem}-{key.hexdigest()[:24]}.so"
        checksum = cached.with_suffix(".sha256")
        hold(cache_folder(), cached, checksum)
        with suppress(OSError):
            # To load a damaged library would kill the process, or give wrong numbers.
            if hashlib.sha256(cached.read_bytes()).digest() == checksum.read_bytes():
                return ctypes.CDLL(str(cached))
        with tempfile.TemporaryDirectory() as scratch:
            built = Path(scratch, cached.name)
            _run([*command, f"-I{_HEADERS}", "-shared", str(source), "-o", str(built)])
            with suppress(OSError):  # with no cache, each process builds its own
                content = built.read_bytes()
                _store(cached, content)
                _store(checksum, hashlib.sha256(content).digest())
                return ctypes.CDLL(str(cached))
            return ctypes.CDLL(str(built))
    except (OSError, ValueError) as error:
        _say_once(str(error))
        return None


@cache
def _say_once(cause: str) -> None:
    log.info(
        "The fused CPU kernels could not be built (%s), so PyTorch's slower operations are used. "
        "Install a C compiler, or name one in CC.",
        cause,
    )


def _store(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing(path, path.with_suffix(f".{uuid.uuid4().hex}")) as file:  # ranks build at once
        file.write(content)


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OSError(f"{command[0]}: {(done.stderr.strip() or 'failed').splitlines()[0][:200]}")
    return done.stdout
