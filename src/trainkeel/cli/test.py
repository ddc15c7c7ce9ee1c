import math
from typing import Annotated

import typer

from trainkeel.cli import options


def test(
    model: options.Model,
    data: Annotated[list[str], typer.Argument(metavar="DATA...", help="Labelled structures.")],
    target: options.Target = None,
    pairs: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Print a model's errors on labelled data."""
    from trainkeel.api.scoring import score

    metrics = score(model, data, options.settings_from(pairs, target))
    if as_json:
        options.print_json({name: x if math.isfinite(x) else None for name, x in metrics.items()})
    else:
        options.say(options.metric_lines(metrics))
