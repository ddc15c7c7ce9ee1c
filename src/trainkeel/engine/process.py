"""Process-wide settings that a run borrows, and gives back."""

import ctypes
import logging
import os
import platform
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from trainkeel.base.errors import InputError
from trainkeel.base.signals import stop_signals
from trainkeel.engine.config import TrainConfig

log = logging.getLogger("trainkeel")


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and torch.cuda.device_count() > 1 and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"the device is {name}, but PyTorch sees {count} GPUs. Use auto or cpu.")
    return device


def half_dtype(config: TrainConfig) -> torch.dtype | None:
    return config.mixed_precision and getattr(torch, config.mixed_precision)


@contextmanager
def torch_settings(config: TrainConfig, device: torch.device) -> Iterator[None]:
    """Threads, deterministic algorithms, and a random state of the run's own."""
    with ExitStack() as undo:
        if config.threads:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(config.threads)
        if config.deterministic:
            # The public switch also imports the compiler, which takes seconds and 100 MB.
            was = torch.are_deterministic_algorithms_enabled()
            warns = torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(torch._C._set_deterministic_algorithms, was, warn_only=warns)
            torch._C._set_deterministic_algorithms(True, warn_only=True)
            # Filling every new tensor with NaN is a debugging aid that costs a pass over it.
            fills = torch._C._get_deterministic_fill_uninitialized_memory()
            undo.callback(torch._C._set_deterministic_fill_uninitialized_memory, fills)
            torch._C._set_deterministic_fill_uninitialized_memory(False)
            if device.type == "cuda":
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))
        undo.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        yield


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, and each step would fault them in anew.

    This cannot be undone, so it is only for a process of our own.
    """
    if platform.libc_ver()[0] == "glibc" and not any(k.startswith("MALLOC_") for k in os.environ):
        trim_threshold, mmap_threshold, mallopt = -1, -3, ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 2**25)  # the most that it takes
        mallopt(trim_threshold, 2**30)


def seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


class StopRequests:
    """Signals, a time limit and a STOP file, turned into something to ask between steps."""

    def __init__(self, folder: Path, deadline: float | None) -> None:
        self._file = folder / "STOP"
        self._deadline = deadline
        self._signal: str | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "StopRequests":
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self._signal == "SIGINT":
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the step
        self._signal = signal.Signals(number).name

    def reason(self) -> str | None:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            return "the time limit"
        with suppress(OSError):
            self._file.unlink()  # or the resumed run would stop at once
            return "the STOP file"
        return self._signal
