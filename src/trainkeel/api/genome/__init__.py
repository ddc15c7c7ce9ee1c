"""What the commands do for SeqNN."""

from trainkeel.api.genome.demo import demo
from trainkeel.api.genome.inheritance import inherited
from trainkeel.api.genome.inspection import inspect, task_from_bundle
from trainkeel.api.genome.scoring import predict, score, write_predictions
from trainkeel.genome.codes import CODES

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
