"""The guard for an unchanged `LightningModule`."""

from importlib.util import find_spec

if not (find_spec("lightning") or find_spec("pytorch_lightning")):
    raise ModuleNotFoundError('Lightning is missing. In the clone: pip install ".[lightning]"')

from trainkeel.integrations.lightning.callback import GuardCallback

__all__ = ["GuardCallback"]
