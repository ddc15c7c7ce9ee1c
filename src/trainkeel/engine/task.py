"""A `Task` holds the science: the model, its data, its losses and its metrics."""

from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from trainkeel.base.errors import InputError
from trainkeel.base.settings import Tree
from trainkeel.engine.audit import Audit, Deadline
from trainkeel.engine.config import EngineConfig
from trainkeel.engine.figures import ReportData
from trainkeel.engine.loader import Dataset
from trainkeel.engine.plan import Plan
from trainkeel.engine.sampler import Sampler, in_order
from trainkeel.guard.batch import Diagnosis
from trainkeel.guard.samples import SampleRecord

DEFAULT_BATCH_SIZE = 32
#: The name of a term that is the loss of a perfect prediction. The guard watches the loss above it.
FLOOR = "trainkeel.floor"
#: The name of a `Tally` with a row for each sample of a training step, for the guard's record.
MARKS = "trainkeel.marks"


class Tally(NamedTuple):
    """A term of any shape that belongs to a whole batch. It is summed, and never divided."""

    sums: Tensor


class ComputeMode(NamedTuple):
    """The optimizations that a loss may use. Both are off by default."""

    fast_path: bool = False
    #: The type of the model's matrix products under mixed precision.
    autocast: torch.dtype | None = None


class Fingerprint(TypedDict):
    """What identifies a run's data. A resumed run must find the same."""

    #: For each named part of the data, a short text that changes when that part does.
    data: dict[str, str]
    #: For each file, a hash of all its content.
    checksums: dict[str, str]


class Task:
    """A model with its data and its loss. Subclass it and write `loss`.

    A loss is a set of named terms. Each has a sum for each sample, and `counts` says what the sum
    over a batch is divided by. A batch can therefore be cut anywhere, to accumulate gradients or
    to find a faulty sample, with no change to the gradient.

    Args:
        model: The network to train.
        train: The training samples: anything with a length and an index.
        valid: The validation samples, likewise.

    Example:
        >>> class Line(Task):
        ...     def loss(self, batch):
        ...         x, y = batch
        ...         return {"square": (self.model(x) - y).square().sum(dim=1)}
        >>> task = Line(nn.Linear(1, 1), [(x, 2 * x) for x in torch.randn(8, 1)])
        >>> task.loss(task.collate(task.train))["square"].shape
        torch.Size([8])
    """

    #: The names of the weights that never change. Snapshots and checkpoints leave them out.
    frozen_weights: Set[str] = frozenset()

    def __init__(
        self, model: nn.Module, train: Dataset[Any], valid: Dataset[Any] | None = None
    ) -> None:
        self.model = model
        self.train = train
        self.valid: Dataset[Any] = () if valid is None else valid

    def loss(self, batch: Any) -> Mapping[str, Tensor | Tally]:
        """Compute each named term, as one sum for each sample of the batch: (n_samples,)."""
        raise NotImplementedError

    def collate(self, samples: Sequence[Any]) -> Any:
        """Make a batch: tensors in dicts, lists and tuples. `Trainer` moves them to the device."""
        return default_collate(list(samples))

    def counts(self, samples: Sequence[Any]) -> Mapping[str, float]:
        """Give each term's denominator, from the labels alone. The default is `len(samples)`."""
        return {}

    def weights(self, rate: float) -> Mapping[str, float] | None:
        """Give each term's weight, with the learning rate at `rate` times its base value.

        A term that is left out is only measured. By default every term has weight 1.
        """
        return None

    def metrics(self, means: Mapping[str, float]) -> Mapping[str, float]:
        """Compute what is logged from each term's mean."""
        return means

    def constant_loss(self, samples: Sequence[Any]) -> Mapping[str, float] | None:
        """Give each term's sum for a model that ignores its input, so that a collapse is seen."""
        return None

    def origin(self, index: int) -> tuple[str | None, int]:
        """Give the file that a training sample came from, and its index in that file."""
        return None, index

    # What follows serves trainkeel's own tasks. It is not public, and may change.

    #: A task that has a fast path turns it on here. The config and the guard may turn it off.
    compute_mode = ComputeMode()
    #: Whether `loss` differentiates by its inputs, as for forces, and turns autograd on to do so.
    #: None means unknown, so that autograd has to stay on during validation.
    differentiates_inputs: bool | None = None

    @property
    def is_linear(self) -> bool:
        """Whether the loss grows in proportion to a label's error, and not as its square."""
        return False

    def plan(self, config: EngineConfig) -> Plan:
        """Lay out the batches of a run. This is called once, with the model on its device."""
        size = config.train.batch_size
        if size == "auto":
            size = DEFAULT_BATCH_SIZE
        if not isinstance(size, int):
            raise InputError(f"train.batch_size is {size!r}. This task takes a number.")
        sampler = Sampler([(range(len(self.train)), size)], config.train.seed)
        return Plan(config, sampler, in_order([(range(len(self.valid)), size)]))

    def before_step(self, done: int) -> None:
        """Prepare for the next step, after `done` earlier ones."""

    def diagnose(self, sample: Any, quick: bool = False) -> Diagnosis | None:
        """Say why a sample is certainly faulty, or return None.

        With `quick`, which is asked of every sample at every step, look only for the faults that
        cost almost nothing to find and that can leave the loss looking normal.
        """
        return None

    def describe(self, samples: Sequence[Any] | None = None) -> Tree:
        """Give what is stored beside the weights, so that the model can be built again.

        With `samples` it is for an incident's bundle. It then also holds them, under `batch`,
        and whatever else it takes to build the task again.
        """
        return {} if samples is None else {"batch": self.collate(samples)}

    def fingerprint(self) -> Fingerprint:
        """Identify the data, so that a run cannot resume on other data."""
        data = {
            "training data": f"{len(self.train)} samples",
            "validation data": f"{len(self.valid)} samples",
        }
        return Fingerprint(data=data, checksums={})

    def report_data(self, trained: np.ndarray, max_samples: int) -> ReportData:
        """Compare the model's predictions with the labels, for the report.

        The figures are of the validation data, or of the training data if there is none. Only
        the main rank calls this, so it must make no collective call.

        Args:
            trained: The indices of the training samples that are not in quarantine.
            max_samples: About how many samples of each part to predict.
        """
        raise NotImplementedError

    #: Whether the labels that `score_labels` finds far out are to count for less.
    turns_down = False

    def score_labels(self, record: SampleRecord) -> np.ndarray:
        """Score each training sample's labels from its `MARKS`: (n_samples, n_labels)."""
        raise NotImplementedError

    def turned_down(self, sample: Any, weights: Sequence[float]) -> Any:
        """Give a sample whose labels have these weights, in the order of `score_labels`."""
        raise NotImplementedError

    def audit(self, record: SampleRecord, quarantine: Collection[int], deadline: Deadline) -> Audit:
        """Name the labels that are probably wrong. Only the main rank calls this."""
        raise NotImplementedError

    def state_dict(self) -> Tree:
        """Give the state that affects later steps, for checkpoints and the guard's snapshots."""
        return {}

    def load_state_dict(self, state: Tree) -> None:
        """Restore what `state_dict` gave."""
