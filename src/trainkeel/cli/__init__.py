"""The command line. Commands import what they need when they run, so that --help is quick."""

import io
import os
import sys
from contextlib import ExitStack
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from trainkeel import __version__
from trainkeel.base.caching import temporary_home
from trainkeel.base.console import console_logging
from trainkeel.base.errors import GaveUp, InputError, RankLost, is_out_of_memory
from trainkeel.base.eviction import release
from trainkeel.base.paths import expanded
from trainkeel.base.redaction import redacted
from trainkeel.cli import (
    attribute,
    audit,
    check,
    demo,
    deviation,
    dp,
    explain,
    export,
    info,
    probe,
    report,
    scoring,
    train,
    variants,
)
from trainkeel.cli.options import GAVE_UP, REFUSED, answer, complain


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Run a command. The parser quotes words that it refuses, and one may be a secret URL."""
        try:
            return super().invoke(ctx)
        except Exception as error:  # typer does not export the class of its usage errors
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = redacted(message)
            raise


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.command()(check.check)
app.command()(train.train)
app.command()(scoring.test)
app.command()(scoring.predict)
app.command()(explain.explain)
app.command()(report.report)
app.command()(info.info)
app.command()(audit.audit)
app.command()(probe.probe)
app.command()(variants.variants)
app.command()(attribute.attribute)
app.command()(export.export)
app.command()(deviation.deviation)
app.command(context_settings=dp.CONTEXT)(dp.dp)


def _show_version(wanted: bool) -> None:
    if wanted:
        answer(f"trainkeel {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Trains scientific models, and keeps the training alive.

    Exit status: 0 done, 2 input refused, 3 recovery gave up, 75 stopped with a checkpoint saved.
    """


def main() -> None:
    """Run the command line, and turn each expected failure into a message and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error is already
    if not expanded("~").is_absolute():
        os.environ["HOME"] = temporary_home()  # ASE cannot be imported without one
    try:
        with console_logging(), ExitStack() as ending:
            ending.callback(release)
            app(prog_name="trainkeel")
    except InputError as error:
        complain(f"error: {error}")
        sys.exit(REFUSED)
    except GaveUp as error:
        complain(f"error: {error}\n`trainkeel explain RUN` describes each incident.")
        sys.exit(GAVE_UP)
    except RankLost as error:
        complain(f"error: another rank has gone ({error}). The same command resumes the run.")
        sys.exit(1)
    except (OSError, RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            where = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
            complain(f"error: out of memory{where}. Give the job more memory, or a smaller input.")
        elif isinstance(error, OSError) and error.strerror:
            place = "" if error.filename is None else f"{error.filename}: "
            complain(f"error: {place}{error.strerror}. Check its permissions and the free space.")
        else:
            raise
        sys.exit(REFUSED)
    finally:
        _forget_closed_pipes()


def _forget_closed_pipes() -> None:
    """Detach any closed stream, or Python's last flush would change our exit status to 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
