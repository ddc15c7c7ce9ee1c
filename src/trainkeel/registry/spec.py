"""What a model family tells trainkeel about itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import BaseModel

from trainkeel.base.errors import InputError
from trainkeel.base.settings import Layer, Tree
from trainkeel.base.storage import Sidecars
from trainkeel.registry.model import Loaded, Model
from trainkeel.registry.sections import ModelSection

#: What a model learns: energies and forces, numbers for whole structures, or a genome's tracks.
Kind = Literal["potential", "property", "tracks"]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A model's defaults for one kind of task. Each domain has a subclass for each kind."""

    kind: ClassVar[Kind]
    #: Defaults by dotted key, such as `{"train.batch_size": 16}`.
    settings: Layer = field(default_factory=dict)

    def defaults(self, tree: Tree) -> Layer:
        """Give the defaults that suit `tree`, the config as far as the user has written it."""
        return dict(self.settings)


@dataclass(frozen=True)
class Translation:
    """An upstream program's config, in trainkeel's keys."""

    tree: Tree
    #: The values that come from that program's defaults, and not from the user's file.
    implied: Layer
    #: The values in the file that the command line has replaced under another key.
    displaced: Layer = field(default_factory=dict)
    #: Whether the model's recipe still fills in what the file leaves open.
    uses_recipe: bool = True


@dataclass(frozen=True)
class Export:
    """A model in another program's format."""

    content: bytes
    #: What to do with the file next.
    advice: str
    warnings: Sequence[str] = ()
    #: The other files that the program needs in the same folder, by name.
    beside: Mapping[str, bytes] = field(default_factory=dict)
    #: The file's name, if the format is a folder and `out` names that folder.
    name: str | None = None


#: Takes a model, its source, the file to write and the codes that `--allow` gives.
Exporter = Callable[[Model, str, Path, Sequence[str]], Export]


class Upstream:
    """The formats of a model's original program. Override the methods for those that it has."""

    #: The layout of its config, so that `--set` takes that program's keys too.
    config_schema: ClassVar[type[BaseModel] | None] = None
    #: Groups of its keys that say one thing in different ways.
    rival_keys: ClassVar[Sequence[Sequence[str]]] = ()
    #: The names that `trainkeel export --format` takes.
    export_formats: ClassVar[Sequence[str]] = ()
    #: Whether its weights need a config of their own, which `--params` names.
    takes_params: ClassVar[bool] = False
    #: Whether its weights come as a pickle, which only `--trust-pickle` opens.
    is_pickle: ClassVar[bool] = False
    #: The files to download along with one at a URL, such as `{"*.h5": ["{name}.json"]}`.
    sidecars: ClassVar[Sidecars] = {}

    def translate(self, document: Tree, settings: Layer, source: str) -> Translation | None:
        """Translate a config of that program, or return None if `document` is not one.

        Args:
            document: The parsed file.
            settings: The command line's settings. Those in that program's keys are taken out.
            source: The file's name, for messages.
        """
        return None

    def owns(self, path: Path) -> bool:
        """Tell whether `path` holds that program's weights, even if they are damaged."""
        return False

    def load(self, path: Path, params: Path | None, head: int | None) -> Loaded[Model]:
        """Load the weights at a path that it `owns`."""
        raise NotImplementedError

    def load_head(self, path: Path, head: str) -> Loaded[Model]:
        """Load the one of their heads that `MODEL#HEAD` names."""
        raise InputError(f"{path} has no heads to choose by name. Remove #{head}.")

    def load_for_finetune(
        self, path: Path, params: Path | None, config: ModelSection
    ) -> Loaded[Model]:
        """Load them for a run with this `model` section, which may say what the file does not."""
        return self.load(path, params, None)

    def export(self, model: Model, source: str, out: Path, allow: Sequence[str]) -> Export:
        """Convert the model from `source` for the file `out`. `allow` has codes of findings."""
        raise NotImplementedError

    def exporter(self, format_name: str) -> Exporter:
        """Choose the function for one of `export_formats`. With only one, it is `export`."""
        return self.export


@dataclass(frozen=True)
class ModelSpec:
    """All that trainkeel needs in order to train a model and to load it again.

    A package registers one under the entry-point group `trainkeel.families`.

    Attributes:
        name: What `--model` takes. It is also the name of the entry point.
        config: The class of the `model` section.
        build: Makes the model, with random weights, from an instance of `config`.
        recipes: One for each kind of task that the model can learn.
        upstream: The formats of its original program, if it has one.
        demo: Settings that keep `trainkeel demo` short, by dotted key.
    """

    name: str
    config: type[ModelSection]
    build: Callable[[Any], Model]
    recipes: Sequence[Recipe]
    upstream: Upstream = field(default_factory=Upstream)
    demo: Layer = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.recipes or not all(isinstance(recipe, Recipe) for recipe in self.recipes):
            raise TypeError("recipes has to be a list of instances, such as [PotentialRecipe()]")

    @property
    def kinds(self) -> tuple[Kind, ...]:
        """The kinds of task that the model can learn."""
        return tuple(recipe.kind for recipe in self.recipes)

    def recipe(self, kind: Kind) -> Recipe:
        """Return the recipe for one of its `kinds`."""
        return self.recipes[self.kinds.index(kind)]
