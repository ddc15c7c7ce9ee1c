"""Compiling a model, which is never a reason for a run to fail."""

import logging
import os
import shutil
import time
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

log = logging.getLogger("trainkeel")

T = TypeVar("T")


def attempt(compile_and_check: Callable[[], T], device: torch.device) -> T | None:
    compiler = os.environ.get("CXX") or next(filter(shutil.which, ("g++", "clang++")), "g++")
    if device.type == "cpu" and not shutil.which(compiler):
        log.info("There is no C++ compiler (%s), so the run goes on uncompiled.", compiler)
        return None
    log.info("Compiling the model, which can take minutes. train.compile=false skips that.")
    started = time.monotonic()
    from torch.fx.experimental import _config as shapes

    try:
        # Or sizes that are equal in the example would be taken to be always equal.
        with warnings.catch_warnings(action="ignore"), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            compiled = compile_and_check()
    except Exception as error:  # the compiler's stages each have their own
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        log.warning("Compiling failed (%s), so the run goes on uncompiled.", reason)
        return None
    log.info("Compiled in %.0f s.", time.monotonic() - started)
    return compiled


def is_watched() -> bool:
    """Whether a tracer, the guard's or the compiler's, is looking at each operation."""
    return torch._C._len_torch_dispatch_stack() > 0
