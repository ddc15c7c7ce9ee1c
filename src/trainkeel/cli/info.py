"""The command `trainkeel info`."""

from collections.abc import Mapping

from trainkeel.base.words import listing
from trainkeel.cli import options

_MOST_ITEMS = 120  # room for every element


def info(
    model: options.Model,
    params: options.Params = None,
    trust_pickle: options.TrustPickle = False,
    as_json: options.Json = False,
) -> None:
    """Print what a model knows: its elements or tracks, its data and its parent."""
    with options.importing():
        from trainkeel.commands.describing import describe

    facts = describe(model, params, trust_pickle)
    if as_json:
        options.print_json(facts)
        return
    if facts["version"] and not facts["parent"]:
        facts["parent"] = "none"
    width = max(map(len, facts))
    options.answer("\n".join(f"{name:<{width}}  {_words(value)}" for name, value in facts.items()))


def _words(value: object) -> str:
    if value is None:
        return "not recorded"
    if isinstance(value, Mapping):
        value = [f"{key}={_nested(item)}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        return listing(map(_nested, value), _MOST_ITEMS) or "none"
    return f"{value:.8g}" if isinstance(value, float) else options.plain(str(value))


def _nested(value: object) -> str:
    return f"({_words(value)})" if isinstance(value, Mapping | list | tuple) else _words(value)
