"""The settings of the logs."""

from pydantic import Field, PositiveInt

from trainkeel.base.settings import Section


class LogConfig(Section):
    every: PositiveInt = 100
    """Steps between training records."""
    tensorboard: bool = True
    """Write scalars for TensorBoard."""
    histograms_every: PositiveInt | None = None
    """Steps between histograms of the weights and their gradients. By default there are none."""
    lcurve: str | None = Field(None, pattern=r"^[^/\\]+$")
    """The name of a learning curve in DeePMD-kit's format, in the run folder."""
