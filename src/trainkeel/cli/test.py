import math
from typing import Annotated

import typer

from trainkeel.cli import options


def test(
    model: options.Model,
    data: Annotated[list[str], typer.Argument(metavar="DATA...", help="Labelled structures.")],
    target: options.Target = None,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this part: train, valid or test.")
    ] = None,
    fidelity: options.Fidelity = None,
    trust_pickle: options.TrustPickle = False,
    pairs: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Print a model's errors on labelled data."""
    from trainkeel.api.scoring import score

    settings = options.settings_from(
        pairs, target=target, fidelity=fidelity, trust_pickle=trust_pickle
    )
    metrics = score(model, data, settings, split=split)
    if as_json:
        options.print_json({name: x if math.isfinite(x) else None for name, x in metrics.items()})
    else:
        options.say(options.metric_lines(metrics))
