"""Keeping another package's code from changing the settings of the process.

Hosted packages do that as they are imported or used. One lets `torch.load` run pickled code, in
child processes too, and another forces `multiprocessing` to fork.
"""

import io
import logging
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import TypeVar

import torch

T = TypeVar("T")


@contextmanager
def shielded() -> Iterator[None]:
    """Undo on exit what the code inside does to global settings, and mute its notices.

    Example:
        >>> with shielded():
        ...     torch.set_default_dtype(torch.float64)
        >>> torch.get_default_dtype()
        torch.float32
    """
    root = logging.getLogger()
    with ExitStack() as undo:

        def keep(get: Callable[[], T], put: Callable[[T], object]) -> None:
            before = get()
            undo.callback(lambda: get() == before or put(before))

        keep(lambda: dict(os.environ), _set_environment)
        keep(lambda: multiprocessing.get_start_method(allow_none=True), _set_start_method)
        keep(torch.get_default_dtype, torch.set_default_dtype)
        keep(torch.get_num_threads, torch.set_num_threads)
        keep(lambda: set(torch.serialization.get_safe_globals()), _set_safe_globals)
        keep(lambda: root.level, root.setLevel)
        keep(root.handlers.copy, lambda handlers: setattr(root, "handlers", handlers))
        keep(lambda: root.manager.disable, logging.disable)
        undo.enter_context(torch.random.fork_rng([]))
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.enter_context(redirect_stdout(io.StringIO()))  # `--json` prints nothing else there
        logging.disable(logging.WARNING)
        # e3nn 0.4 keeps its constants in a pickle, which holds slices beside its tensors.
        torch.serialization.add_safe_globals([slice])
        yield


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _set_start_method(method: str | None) -> None:
    multiprocessing.set_start_method(method, force=True)


def _set_safe_globals(allowed: set) -> None:
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(list(allowed))
