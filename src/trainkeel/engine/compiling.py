"""Compiling a model, which is never a reason for a run to fail."""

import os
import shutil
import time
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from trainkeel.base.console import log
from trainkeel.engine.inductor_cache import checked_cache

T = TypeVar("T")


def try_compile(compile_and_check: Callable[[], T], device: torch.device) -> T | None:
    """Call a function that compiles a model, and return None, with a message, if that fails."""
    compiler = os.environ.get("CXX") or next(filter(shutil.which, ("g++", "clang++")), "g++")
    if device.type == "cpu" and not shutil.which(compiler):
        log.info("There is no C++ compiler (%s), so the run goes on uncompiled.", compiler)
        return None
    log.info("Compiling the model, which can take minutes. train.compile=false skips that.")
    started = time.monotonic()
    from torch._inductor import config as inductor
    from torch.fx.experimental import _config as shapes

    try:
        with (
            warnings.catch_warnings(action="ignore"),
            checked_cache(),
            # Or it would choose among kernels that round differently by timing them.
            inductor.patch(deterministic=torch.are_deterministic_algorithms_enabled()),
            # Duck shaping would take sizes that are equal in the example to be always equal.
            shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            compiled = compile_and_check()
    except Exception as error:  # each stage of the compiler has exceptions of its own
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        log.warning("Compiling failed (%s), so the run goes on uncompiled.", reason)
        return None
    log.info("Compiled in %.0f s.", time.monotonic() - started)
    return compiled
