"""What the commands ask of the code for one kind of data: structures, or genomes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Generic, TypeVar

from trainkeel.base.errors import InputError
from trainkeel.base.findings import Codes, Finding
from trainkeel.base.settings import Layer, Tree
from trainkeel.engine.audit import Audit
from trainkeel.engine.outputs import Outputs
from trainkeel.engine.task import Task
from trainkeel.registry.model import Committee, Loaded, Model
from trainkeel.registry.runs import StoredRun
from trainkeel.registry.sections import Config, ModelSection
from trainkeel.registry.spec import Kind, ModelSpec

C = TypeVar("C", bound=Config)
M = TypeVar("M", bound=Model)

#: Data that was given in memory, by the name that stands for it in the config.
Tables = Mapping[str, object]
#: Opens the model of `train.init`, or gives None if there is no usable one.
StartLoader = Callable[[], Model | None]


@dataclass(frozen=True)
class Resumed:
    """The run that a command continues."""

    folder: Path
    #: The `model` section of its `config.yaml`.
    model: Tree


@dataclass
class PreparedData(ABC):
    """A run's data, read, checked and split."""

    #: The config, with nothing left to the data.
    config: Config
    findings: list[Finding]
    #: A line about each part of the data.
    summary: list[str]
    #: The number of samples, the faulty ones included.
    total: int
    #: Whether leaving out the faulty ones leaves none for training or none for validation.
    exhausted: bool

    @abstractmethod
    def task(self) -> Task:
        """Build the task on the sound samples, with its model ready for step 1."""

    @abstractmethod
    def require_folds(self, count: int) -> None:
        """Refuse, before any training, data that cannot be cross-validated in so many folds."""

    def files(self) -> dict[str, str]:
        """Give the texts to keep in the run folder, by file name."""
        return {}

    def for_other_ranks(self) -> object:
        """Give what spares the other ranks the check, for their `Domain.follow`."""
        return None


@dataclass(frozen=True)
class Request:
    """The options of `test` and `predict`."""

    settings: Layer = field(default_factory=dict)
    split: str | None = None
    head: int | None = None
    rc: bool = False
    shifts: Sequence[int] | None = None
    params: str | None = None
    bed: str | None = None
    #: A targets table, and the identifiers of the tracks that are wanted.
    targets: str | None = None
    tracks: Sequence[str] | None = None
    untransform: bool = False
    #: The file that `test` writes its table to.
    out: Path | None = None
    overwrite: bool = False

    def allow(self, subject: str, flags: Sequence[str], keys: tuple[str, ...]) -> None:
        """Refuse any option but these `flags`, and any setting outside these `keys`."""
        for option in fields(self):
            is_given = getattr(self, option.name) != option.default
            if is_given and option.name not in (*flags, "settings", "overwrite"):
                raise InputError(f"--{option.name} has no effect here, with {subject}. Remove it.")
        for key in self.settings:
            if not key.startswith(keys):
                raise InputError(f"--set {key} has no effect here. Only {', '.join(keys)} do.")


@dataclass(frozen=True)
class Demo:
    """Data with planted accidents, and the settings that name it."""

    about: str
    settings: Layer
    #: The path of the test data.
    test: str
    accidents: list[str]
    #: A sentence with fields for the test's metrics.
    verdict: str


class Domain(ABC, Generic[C, M]):
    """Reads one kind of data, and trains, tests and runs any model on it."""

    #: The class of a whole config, whose `model` section holds only a name.
    config: type[C]
    #: The codes of its findings.
    codes: Codes

    def build(self, spec: ModelSpec, section: ModelSection) -> Model:
        """Build a model of this domain with random weights."""
        return spec.build(section)

    # Assembling the config.

    @abstractmethod
    def kind_of_task(self, tree: Tree) -> Kind | None:
        """Tell what a config asks to learn, or return None if its data is not of this domain."""

    def settle_outputs(self, tree: Tree, resumed: Tree | None, start: StartLoader) -> None:
        """Write into the config what the model is to predict."""
        return

    def inherited(self, tree: Tree, start: StartLoader) -> Layer:
        """Give the settings that a fine-tune takes over from the model that it starts from."""
        return {}

    @abstractmethod
    def unread_keys(self, value: Callable[[str], object]) -> dict[str, str]:
        """Give each key that the others leave without effect, with the reason as a clause."""

    # Training.

    @abstractmethod
    def prepare(self, config: C, tables: Tables, resumed: Resumed | None) -> PreparedData:
        """Read, check and split the data, and settle what the config leaves to it."""

    def follow(self, config: C, tables: Tables, resumed: Resumed | None, sent: Any) -> PreparedData:
        """Prepare the data on another rank, which was `sent` the main rank's `for_other_ranks`."""
        return self.prepare(config, tables, resumed)

    @abstractmethod
    def fold_settings(self, fold: int, folds: int) -> Layer:
        """Give the settings of the run that keeps this fold, of so many, for its test."""

    @abstractmethod
    def own_data(self, config: C) -> tuple[list[str], Layer]:
        """Give the sources and the settings with which `score` reads a run's own data."""

    @abstractmethod
    def task_from_bundle(self, model: M, bundle: Tree) -> Task:
        """Build a task whose training data is the batch in an incident's bundle."""

    @abstractmethod
    def demo(self, settings: Layer, scratch: Path, folder: Path) -> Demo:
        """Write data in `scratch` for a model's demo, and name it as if it were in `folder`."""

    # Using a trained model.

    @abstractmethod
    def score(
        self, loaded: Loaded[M], sources: Sequence[Any], request: Request, table: Path | None
    ) -> Tree:
        """Compute what `trainkeel test --json` prints, and write the rows of `table`."""

    @abstractmethod
    def predict(self, members: Committee[M], sources: Sequence[Any], request: Request) -> Tree:
        """Predict for each sample, and return the results as columns."""

    @abstractmethod
    def write_predictions(
        self, members: Committee[M], source: str, out: Path, request: Request, outputs: Outputs
    ) -> str:
        """Write the predictions to `out`, and say in a few words what was written."""

    @abstractmethod
    def audit(
        self, runs: Sequence[StoredRun[C, M]], tables: Tables, out: Path | None, outputs: Outputs
    ) -> Audit:
        """Audit the data of a run, or of its folds, and write it to `out` without the suspects."""

    @abstractmethod
    def describe(self, model: M) -> Tree:
        """Give what `trainkeel info` says of the model's inputs and outputs."""
