"""Writes config.md from the settings' own declarations: `python docs/config_page.py`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from trainkeel.api.config import Config

SECTIONS = {
    "data": "[Data](data.md) describes the formats, label keys and units.",
    "model": "[DeepPot-SE](deeppot.md) describes the model.",
    "loss": "[Units and conventions](conventions.md#the-loss) gives the formula.",
    "train": "[Runs](runs.md) describes validation, stopping and resuming.",
    "optimizer": "[Optimizers and schedules](optim.md) has the details.",
    "schedule": "A key that does not apply to the chosen schedule is refused.",
    "check": "[The check](check.md) lists the findings.",
    "guard": "[The guard](guard.md) explains the terms.",
    "checkpoint": "[Runs](runs.md#checkpoints) says when one counts.",
    "log": "[Tracking](tracking.md) lists what is logged.",
}

INTRODUCTION = """# The config

A config is YAML or JSON, and every key is optional. This one is complete:

```yaml
data:
  train: train.extxyz
model:
  name: deeppot
  cutoff: 5.0
train:
  steps: 20000
optimizer:
  lr: 1e-3
```

- Paths are relative to the file, or failing that to the working directory.
- `--set KEY=VALUE` changes any key, as in `--set model.fitting.layers=[64,64]`. A flag such as
  `--lr` wins over `--set`, which wins over the file.
- An unknown key is refused, with the nearest known one.
- Times are seconds, or text such as `90s`, `1h30m` or `23:50:00`.
- Each run writes its fully resolved config to `config.yaml`, which is itself a valid config.
- A DeePMD-kit `input.json` is [translated](deepmd.md) to these keys.

This page is written by `python docs/config_page.py` from the declarations in the source.
"""


def rows(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from rows(type(field.default), f"{prefix}{name}.")
            continue
        text = " ".join(field.description.split())
        if get_origin(field.annotation) is Literal:
            text += " One of " + ", ".join(f"`{c}`" for c in get_args(field.annotation)) + "."
        default = field.default if isinstance(field.default, str) else json.dumps(field.default)
        yield f"| `{prefix}{name}` | `{default}` | {text} |"


def page() -> str:
    parts = [INTRODUCTION]
    for name in sorted(Config.model_fields, key=list(SECTIONS).index):
        table = "\n".join(rows(type(Config.model_fields[name].default)))
        head = "| Key | Default | Meaning |\n| --- | --- | --- |"
        parts.append(f"## {name}\n\n{SECTIONS[name]}\n\n{head}\n{table}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("config.md").write_text(page(), encoding="utf-8")
