"""What is measured: the works, the sides that run each, and the parts of a whole benchmark."""

from collections.abc import Callable
from dataclasses import dataclass

from . import inputs

#: Each measurement is a round with each of these. The defaults were tuned with others.
SEEDS = (11, 12, 13)


@dataclass(frozen=True)
class Side:
    name: str
    script: str  # in sides/
    environment: str | None = None  # ours is the one that runs this
    arguments: tuple[str, ...] = ()

    @property
    def is_ours(self) -> bool:
        return self.environment is None


OURS = Side("trainkeel", "run_trainkeel.py")
#: The graph nets' peers use Adam and no weight average, which our defaults add.
_ADAM = "--lr", "0.001", "--set", "optimizer.name=adam", "--set", "train.ema=null"
OURS_WITH_ADAM = Side("trainkeel-adam", "run_trainkeel.py", arguments=_ADAM)
DEEPMD_TF = Side("deepmd-tf", "run_deepmd.py", "dp", ("--tf",))
DEEPMD_PT = Side("deepmd-pt", "run_deepmd.py", "dp-torch", ("--pt",))
M3GNET = Side("m3gnet", "run_original.py", "orig")
MEGNET = Side("megnet", "run_original.py", "orig")
MATGL = Side("matgl", "run_matgl.py", "matgl")
MACE = Side("mace", "run_mace.py", "mace")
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
    """A peer's run has a length in steps, so that its error does not depend on the machine."""

    metric: str  # as we log it
    unit: str
    peers: tuple[Side, ...]
    batch_size: int  # the peers', as are the next two
    steps: int
    validate_every: int
    our_steps: int  # `trainkeel train --steps N`, and otherwise our defaults


@dataclass(frozen=True)
class Timing:
    sides: tuple[Side, ...]  # beside OURS
    usual: Size
    larger: Size | None
    profiled_steps: int


@dataclass(frozen=True)
class Work:
    name: str
    model: str
    inputs: Callable[[inputs.Request], inputs.Inputs]
    timing: Timing | None
    accuracy: Accuracy | None


WORKS = (
    Work(
        "water",
        "deeppot",
        inputs.water,
        Timing(
            (DEEPMD_TF, DEEPMD_PT),
            usual=Size(batch_size=1, warm_up=3, steps=30, predictions=10, own_steps=400),
            larger=Size(batch_size=1, warm_up=2, steps=4, predictions=2, own_steps=20),
            profiled_steps=20,
        ),
        Accuracy("force_rmse", "eV/Å", (DEEPMD_TF,), 1, 1000, validate_every=125, our_steps=300),
    ),
    Work(
        "silicon",
        "m3gnet",
        inputs.silicon,
        Timing(
            (OURS_WITH_ADAM, M3GNET, MATGL),
            # The steps end before the epoch's short batch, for which TensorFlow would trace again.
            usual=Size(batch_size=8, warm_up=4, steps=20, predictions=5),
            larger=Size(batch_size=1, warm_up=4, steps=8, predictions=3),
            profiled_steps=27,
        ),
        Accuracy("force_mae", "eV/Å", (M3GNET, MATGL), 8, 162, validate_every=27, our_steps=300),
    ),
    Work(
        "crystals",
        "megnet",
        inputs.crystals,
        Timing(
            (OURS_WITH_ADAM, MEGNET, MATGL),
            usual=Size(batch_size=32, warm_up=10, steps=99, predictions=30),
            larger=Size(batch_size=32, warm_up=4, steps=12, predictions=3),
            profiled_steps=11,
        ),
        Accuracy("mae", "eV", (MEGNET, MATGL), 32, 1350, validate_every=54, our_steps=1000),
    ),
    Work(
        "genome",
        "seqnn",
        inputs.genome,
        Timing(
            (BASKERVILLE,),
            usual=Size(batch_size=4, warm_up=3, steps=20, predictions=10),
            larger=Size(batch_size=1, warm_up=2, steps=3, predictions=2),
            profiled_steps=5,
        ),
        accuracy=None,
    ),
    Work(
        "acetylacetone",  # no default was chosen on it
        "m3gnet",
        inputs.acetylacetone,
        None,
        Accuracy("force_mae", "eV/Å", (M3GNET, MATGL), 8, 945, validate_every=105, our_steps=1000),
    ),
    # The hosted models. Their defaults were chosen on these sets and on silicon, with seed 0.
    Work(
        "acetylacetone-mace",
        "mace",
        inputs.acetylacetone_mace,
        Timing((MACE,), Size(batch_size=5, warm_up=4, steps=20, predictions=5), None, 5),
        Accuracy("force_mae", "eV/Å", (MACE,), 5, 2000, validate_every=100, our_steps=800),
    ),
    Work(
        "water-dpa1",
        "deepmd",
        inputs.water_dpa1,
        Timing((DEEPMD_PT,), Size(batch_size=1, warm_up=2, steps=8, predictions=3), None, 2),
        Accuracy("force_rmse", "eV/Å", (DEEPMD_PT,), 1, 600, validate_every=50, our_steps=120),
    ),
)


@dataclass(frozen=True)
class Part:
    name: str
    title: str
    threads: int = 1
    larger: bool = False


ONE_THREAD = Part("1-thread", "One thread")
WARM = Part("warm", "Our start on a warm cache")
TWO_THREADS = Part("2-threads", "Two threads", threads=2)
LARGER = Part("10x", "Ten times the atoms or sequence length, on one thread", larger=True)
ACCURACY = Part("accuracy", "Time to a peer's best validation error, on one thread")
PARTS = (ONE_THREAD, WARM, TWO_THREADS, LARGER, ACCURACY)


@dataclass(frozen=True)
class Trial:
    """One run of one side."""

    work: Work
    part: Part
    side: Side
    seed: int

    def __str__(self) -> str:
        return f"{self.work.name}.{self.part.name}.{self.side.name}.{self.seed}"


def sides_of(work: Work, part: Part) -> tuple[Side, ...]:
    if part is ACCURACY:
        return (OURS, *work.accuracy.peers) if work.accuracy else ()
    if not work.timing or (part.larger and not work.timing.larger):
        return ()
    return (OURS,) if part is WARM else (OURS, *work.timing.sides)


#: The sides of a round run one after another, as the pace of a shared machine drifts.
TRIALS = tuple(
    Trial(work, part, side, seed)
    for part in PARTS
    for work in WORKS
    for seed in SEEDS
    for side in sides_of(work, part)
)
