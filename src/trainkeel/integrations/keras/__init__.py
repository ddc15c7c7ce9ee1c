"""The guard and the schedules for Keras 3, on any back end."""

from importlib.util import find_spec

if find_spec("keras") is None:
    raise ModuleNotFoundError('Keras is missing. In the clone: pip install ".[keras]"')

from trainkeel.integrations.keras.callback import GuardCallback
from trainkeel.integrations.keras.schedule import Schedule

__all__ = ["GuardCallback", "Schedule"]
