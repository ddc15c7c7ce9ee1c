"""The command `trainkeel dp`. Its words are DeePMD-kit's, of which typer cannot parse all."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from trainkeel.base.errors import InputError
from trainkeel.base.settings import Layer
from trainkeel.base.signals import handled_by, stop_signals
from trainkeel.cli import options
from trainkeel.cli.train import exit_on_signal, report

#: All that follows the name of one of `dp`'s commands is for that command.
CONTEXT = {"allow_interspersed_args": False}


def dp(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="COMMAND...",
            help="train, freeze, compress, test or model-devi, with the arguments that dp takes.",
        ),
    ],
    pytorch: Annotated[
        bool, typer.Option("--pt", "--pytorch", help="The PyTorch back end, the only one here.")
    ] = False,
    pairs: options.Set = None,
    allow: options.Allow = None,
) -> None:
    """Stand in for DeePMD-kit's dp, as under DP-GEN, and write the same files."""
    given = _parser().parse_args(words)
    if given.run is _train and not pytorch:
        options.complain("The files will be those of dp --pt. Give DP-GEN train_backend: pytorch.")
    with handled_by(exit_on_signal, stop_signals()):
        given.run(given, options.settings_from(pairs, allow=allow))


def _train(given: Namespace, settings: Layer) -> None:
    with options.importing():
        from trainkeel.commands.dp.training import checkpoint_name, dp_train
        from trainkeel.engine.process import keep_freed_memory

    keep_freed_memory()
    start = given.finetune or given.init_frz_model
    start = checkpoint_name(given.init_model) if given.init_model else start
    if given.model_branch == "RANDOM":
        raise InputError(
            "--model-branch RANDOM, a new fitting net, is not supported. Name a branch."
        )
    if start and given.model_branch:
        start += f"#{given.model_branch}"
    restart = given.restart and checkpoint_name(given.restart)
    report(dp_train(given.input, settings, start, restart, given.use_pretrain_script))


def _freeze(given: Namespace, _: Layer) -> None:
    from trainkeel.commands.dp.freezing import freeze

    options.say(f"Wrote {freeze(given.checkpoint_folder, given.output, given.head)}.")


def _compress(given: Namespace, _: Layer) -> None:
    from trainkeel.commands.dp.freezing import compress

    path = compress(given.input, given.output, given.step, given.extrapolate, given.frequency)
    options.say(f"Wrote {path}.")


def _test(given: Namespace, settings: Layer) -> None:
    from trainkeel.commands.dp.evaluating import write_details
    from trainkeel.commands.scoring import test

    if given.numb_test:
        options.complain("Every frame is scored, whatever --numb-test is.")
    model = given.model if Path(given.model).exists() else f"{given.model}.pth"
    scores = test(model, given.system, settings=settings)
    metrics = {k: v for k, v in scores.get("trained", scores).items() if isinstance(v, float)}
    metrics |= {k: v for k, v in scores.items() if isinstance(v, float)}
    options.answer(options.metric_lines(metrics))
    if given.detail_file:
        write_details(model, given.system, given.detail_file)


def _model_devi(given: Namespace, _: Layer) -> None:
    from trainkeel.commands.dp.evaluating import model_devi

    count = model_devi(given.models, given.system, given.output, given.frequency, given.real_error)
    options.say(f"Wrote {count:,} frames to {given.output}.")


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if "--set" in message or "--allow" in message:
            message += ". --set and --allow go before the command, as in `dp --set KEY=VALUE train`"
        raise InputError(f"{message}. `{self.prog} --help` lists what is supported.")


def _parser() -> ArgumentParser:
    parser = _Parser("trainkeel dp")
    commands = parser.add_subparsers(required=True)

    def command(name: str, run: Callable[[Namespace, Layer], None]) -> ArgumentParser:
        own = commands.add_parser(name)
        own.set_defaults(run=run)
        return own

    train = command("train", _train)
    train.add_argument("input", metavar="INPUT")
    starts = train.add_mutually_exclusive_group()
    for flags in ("-i --init-model", "-r --restart", "-f --init-frz-model", "-t --finetune"):
        starts.add_argument(*flags.split(), metavar="MODEL")
    train.add_argument("--model-branch", metavar="NAME")
    train.add_argument("--use-pretrain-script", action="store_true")
    train.add_argument("--skip-neighbor-stat", action="store_true", help="has no effect")

    add = command("freeze", _freeze).add_argument
    add("-c", "--checkpoint-folder", "--checkpoint", default=".")
    add("-o", "--output", default="frozen_model")
    add("--head", "--model-branch")

    add = command("compress", _compress).add_argument
    add("-i", "--input", default="frozen_model")
    add("-o", "--output", default="frozen_model_compressed")
    add("-s", "--step", type=float, default=0.01)
    add("-e", "--extrapolate", type=int, default=5)
    add("-f", "--frequency", type=int, default=-1)
    add("-t", "--training-script", help="has no effect")

    add = command("test", _test).add_argument
    add("-m", "--model", default="frozen_model")
    add("-s", "--system", default=".")
    add("-d", "--detail-file", metavar="PREFIX")
    add("-n", "--numb-test", type=int, help="has no effect: every frame is scored")

    add = command("model-devi", _model_devi).add_argument
    add("-m", "--models", nargs="+", required=True)
    add("-s", "--system", default=".")
    add("-o", "--output", type=Path, default="model_devi.out")
    add("-f", "--frequency", type=int, default=1)
    add("--real_error", action="store_true")
    return parser
