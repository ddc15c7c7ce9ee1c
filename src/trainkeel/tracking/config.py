"""The settings of the logs."""

import os

from pydantic import Field, PositiveInt, field_validator

from trainkeel.base.files import PARTIAL
from trainkeel.base.settings import Section

#: The names in a run folder that a learning curve must not take.
_RESERVED = {
    "checkpoints", "config.yaml", "findings.json", "given.json", "incidents", "lock",
    "metrics.jsonl", "replay.json", "report.html", "review.json", "split-used.json", "status.json",
    "steps.bin", "stop", "tensorboard", "trackers.json", "versions.json", "writer.json",
    "audit.json",
}  # fmt: skip
_MAX_NAME_BYTES = 200  # file systems allow 255


class LogConfig(Section):
    """The `log` section."""

    every: PositiveInt = 100
    """The number of steps between training records."""
    tensorboard: bool | str = Field(True, union_mode="left_to_right")
    """Write scalars for TensorBoard. A path or a URL gives them a folder of their own."""
    wandb: bool | str = Field(False, union_mode="left_to_right")
    """Send the records to [Weights & Biases](runs.md#experiment-trackers). A text names the
    project."""
    mlflow: bool | str = Field(False, union_mode="left_to_right")
    """Send them to MLflow. A text gives the tracking URI."""
    histograms_every: PositiveInt | None = None
    """The number of steps between histograms of the weights and gradients. The default is none."""
    lcurve: str | None = None
    """The name of a learning curve in DeePMD-kit's format, in the run folder."""

    @field_validator("tensorboard", "mlflow", mode="before")
    @classmethod
    def _check_folder(cls, value: object) -> object:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if value in (0, 1) or (isinstance(value, str) and value.strip() and value.isprintable()):
            return value
        raise ValueError(f"{value!r:.60} is not true, false, a path or a URL")

    @field_validator("lcurve")
    @classmethod
    def _check_name(cls, name: str | None) -> str | None:
        if name is None:
            return None
        is_plain = name.strip() and name.isprintable() and not {"/", "\\"} & set(name)
        if not is_plain or name.startswith(".") or len(name.encode()) > _MAX_NAME_BYTES:
            raise ValueError(f"{name!r:.60} is not a plain file name. Give one such as lcurve.out")
        # Some file systems ignore letter case.
        if name.lower() in _RESERVED or name.lower().endswith((".safetensors", PARTIAL)):
            raise ValueError(f"the run folder needs the name {name!r}. Give one such as lcurve.out")
        return name
