"""What the audit and training ask about the labels of some structures, whatever their kind."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from trainkeel.atoms.audit.peers import traits_of
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.base.settings import Tree


class Observed(NamedTuple):
    """All that is known of how each frame compares with a model."""

    #: Of the model as it is now, (n_frames, n_marks).
    marks: np.ndarray
    #: The same, as a mean through training. It is NaN for a frame that has no record.
    mean: np.ndarray
    is_trained: np.ndarray


class Examiner(ABC):
    """Scores and explains the labels of one set of frames."""

    #: The names of the labels, in the order of the scores' columns.
    labels: Sequence[str]

    def __init__(self, data: Structures, neighbours: NeighbourCache) -> None:
        self.data, self.neighbours = data, neighbours

    @cached_property
    def traits(self) -> np.ndarray:
        return traits_of(self.data, self.neighbours)

    @abstractmethod
    def marks(self, frames: Sequence[Frame], predicted: Mapping[str, Tensor]) -> Tensor:
        """Compare a batch with a model's outputs, as a training step does."""

    @abstractmethod
    def scores(self, observed: Observed) -> np.ndarray:
        """Score each label, as (n_frames, n_labels). From 1, it is a suspect."""

    def caution(self, observed: Observed) -> float:
        """Give what training divides the scores by, while the model has much left to learn."""
        return 1.0

    def is_near_a_constant(self, observed: Observed) -> bool:
        """Tell whether the model does little better than one that ignores the atoms."""
        return False

    @abstractmethod
    def explain(
        self,
        observed: Observed,
        scores: np.ndarray,
        predictions: Mapping[int, Mapping[str, np.ndarray]],
    ) -> tuple[dict[int, list[str]], list[Tree]]:
        """Give the reasons for each suspect, and some pictures.

        Args:
            predictions: The model's outputs for each suspect, by its index, most suspect first.
        """
