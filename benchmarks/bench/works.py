"""What is measured: the works, the sides that run each, and the parts of a whole benchmark."""

from collections.abc import Callable
from dataclasses import dataclass

from . import inputs

#: The length of our runs for accuracy: `trainkeel train --steps N`, and otherwise our defaults.
OUR_STEPS = {"water": 300, "silicon": 300, "crystals": 1000}
PEER_SECONDS = 20 * 60


@dataclass(frozen=True)
class Side:
    name: str
    script: str  # in sides/
    environment: str | None = None  # ours is the one that runs this
    arguments: tuple[str, ...] = ()


OURS = Side("trainkeel", "run_trainkeel.py")
DEEPMD_TF = Side("deepmd-tf", "run_deepmd.py", "dp", ("--tf",))
DEEPMD_PT = Side("deepmd-pt", "run_deepmd.py", "dp-torch", ("--pt",))
M3GNET = Side("m3gnet", "run_original.py", "orig")
MEGNET = Side("megnet", "run_original.py", "orig")
MATGL = Side("matgl", "run_matgl.py", "matgl")
BASKERVILLE = Side("baskerville", "run_baskerville.py", "genomics")


@dataclass(frozen=True)
class Size:
    batch_size: int
    warm_up: int  # steps that are not timed: TensorFlow traces again as it meets new shapes
    steps: int
    predictions: int
    own_steps: int | None = None  # where our steps differ as a run goes on


@dataclass(frozen=True)
class Accuracy:
    metric: str  # as we log it
    unit: str
    validate_every: int  # the peer's steps


@dataclass(frozen=True)
class Work:
    name: str
    model: str
    precision: str
    inputs: Callable[[inputs.Request], inputs.Inputs]
    peers: tuple[Side, ...]  # the first is the fastest, and sets the error to reach
    usual: Size
    larger: Size
    profiled_steps: int
    accuracy: Accuracy | None = None

    @property
    def sides(self) -> tuple[Side, ...]:
        return OURS, *self.peers


WORKS = (
    Work(
        "water",
        "deeppot",
        "float64",
        inputs.water,
        (DEEPMD_TF, DEEPMD_PT),
        usual=Size(batch_size=1, warm_up=3, steps=30, predictions=10, own_steps=400),
        larger=Size(batch_size=1, warm_up=2, steps=4, predictions=2, own_steps=20),
        profiled_steps=20,
        accuracy=Accuracy("force_rmse", "eV/Å", validate_every=420),
    ),
    Work(
        "silicon",
        "m3gnet",
        "float32",
        inputs.silicon,
        (M3GNET, MATGL),
        # The steps end before the epoch's short batch, for which TensorFlow would trace again.
        usual=Size(batch_size=8, warm_up=4, steps=20, predictions=3),
        larger=Size(batch_size=1, warm_up=4, steps=8, predictions=3),
        profiled_steps=27,
        accuracy=Accuracy("force_mae", "eV/Å", validate_every=54),
    ),
    Work(
        "crystals",
        "megnet",
        "float32",
        inputs.crystals,
        (MEGNET, MATGL),
        usual=Size(batch_size=32, warm_up=10, steps=99, predictions=10),
        larger=Size(batch_size=32, warm_up=4, steps=12, predictions=3),
        profiled_steps=11,
        accuracy=Accuracy("mae", "eV", validate_every=27),
    ),
    Work(
        "genome",
        "seqnn",
        "float32",
        inputs.genome,
        (BASKERVILLE,),
        usual=Size(batch_size=4, warm_up=3, steps=20, predictions=5),
        larger=Size(batch_size=1, warm_up=2, steps=3, predictions=2),
        profiled_steps=5,
    ),
)


@dataclass(frozen=True)
class Part:
    name: str
    title: str
    threads: int = 1
    larger: bool = False


ONE_THREAD = Part("1-thread", "One thread")
TWO_THREADS = Part("2-threads", "Two threads", threads=2)
LARGER = Part("10x", "Ten times the atoms or sequence length, on one thread", larger=True)
ACCURACY = Part("accuracy", "Time to the peer's validation error, on one thread")
PARTS = (ONE_THREAD, TWO_THREADS, LARGER, ACCURACY)
