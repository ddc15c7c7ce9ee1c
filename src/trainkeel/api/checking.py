"""Reading a run's data and checking it: what `check` reports and `train` acts on."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainkeel.api.config import ConfigSource, assemble
from trainkeel.api.domains import domain
from trainkeel.api.paths import fetched
from trainkeel.api.requests import Data, Inspection, data_settings, with_flags
from trainkeel.api.sections import Config
from trainkeel.atoms.readers import table_format
from trainkeel.base.errors import InputError
from trainkeel.base.findings import Finding, require_allowable


def check(
    config: ConfigSource = None,
    *,
    model: str | None = None,
    data: Data = None,
    valid: Data = None,
    target: str | Sequence[str] | None = None,
    allow: str | Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> list[Finding]:
    """Every finding about a config's data, or about `data`. `settings` has dotted keys."""
    flags = {"model.name": model, "data.keys.targets": target, "check.allow": allow}
    return survey(config, data, valid, with_flags(settings, flags)).findings


def survey(
    source: ConfigSource, data: Data, valid: Data, settings: Mapping[str, Any]
) -> Inspection:
    names, tables = data_settings(data, valid)
    config = fetched(assemble(source, {**settings, "check.enabled": True, **names}))
    if source or config.model.name == "seqnn":
        return inspect(config, tables)
    whole = config.data.model_copy(update={"valid_fraction": 0})  # there is no run to validate
    inspection = inspect(config.model_copy(update={"data": whole}), tables)
    named = any(key.startswith(("model.", "loss.", "train.init", "data.keys.")) for key in settings)
    has_keys = any(finding.code == "unread-label" for finding in inspection.findings)
    if has_keys and not named and all(name in tables or _is_table(name) for name in whole.train):
        # Nobody asked for a potential, and a table of properties is no worse for having no energy.
        inspection.findings = [f for f in inspection.findings if f.code != "label-absent"]
    return inspection


def _is_table(name: str) -> bool:
    path = Path(name)
    return path.is_dir() or (path.is_file() and table_format(path) is not None)


def inspect(
    config: Config, tables: Mapping[str, Any] = {}, resumed: Any = None, folder: Path | None = None
) -> Inspection:
    """`resumed` is the `model` section of the run in `folder`, if that is being resumed."""
    if not config.data.train:
        raise InputError("there is no training data. Give a config, or --data PATH.")
    require_allowable(config.check.allow, domain(config.model.name).CODES)
    return domain(config.model.name).inspect(config, tables, resumed, folder)
