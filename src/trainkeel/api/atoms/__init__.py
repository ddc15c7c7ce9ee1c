"""What the commands do for models of structures."""

from trainkeel.api.atoms.demo import demo
from trainkeel.api.atoms.inheritance import inherited
from trainkeel.api.atoms.inspector import inspect
from trainkeel.api.atoms.predicting import predict, write_predictions
from trainkeel.api.atoms.scoring import score
from trainkeel.api.atoms.tasks import task_from_bundle
from trainkeel.atoms.checks.codes import CODES

__all__ = [
    "CODES",
    "demo",
    "inherited",
    "inspect",
    "predict",
    "score",
    "task_from_bundle",
    "write_predictions",
]
