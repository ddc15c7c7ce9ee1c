"""What every model of structures shares."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from threading import RLock
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from trainkeel.atoms.config import DataConfig
from trainkeel.atoms.graph import Graph, build_graph
from trainkeel.atoms.neighbours import NeighbourCache, Pairs, find_pairs
from trainkeel.atoms.nn.config import ModelConfig
from trainkeel.atoms.nn.fast_path import FastFunction
from trainkeel.atoms.structures import Frame, Structures
from trainkeel.base.errors import InputError, is_out_of_memory
from trainkeel.base.tensorfile import cpu_copy
from trainkeel.registry.model import Model
from trainkeel.registry.models import build

#: Finds the pairs of a frame.
Neighbours = Callable[[Frame], Pairs]
#: Threads that share a model take turns. As an attribute, a lock would stop it from being copied.
_LOCKS: "WeakKeyDictionary[AtomicModel, RLock]" = WeakKeyDictionary()


@contextmanager
def note_largest_on_oom(frames: Sequence[Frame]) -> Iterator[None]:
    """Name the largest frame in a note on an out-of-memory error, which keeps its type."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            largest = max(frames, key=len)
            error.add_note(f"on {largest.origin}, which has {len(largest):,} atoms")
        raise


class AtomicModel(Model):
    """A model whose input is a graph of atoms and their neighbours.

    Attributes:
        elements: The names of its elements, in the order of its tensors' rows.
        cutoff: Neighbours count up to this distance, in Å.
        offsets: What an atom of each element adds to the output, always in float64.
    """

    config: ModelConfig
    offsets: Tensor
    #: The outputs that have a row for each atom, and not for each frame.
    per_atom: tuple[str, ...] = ()
    #: On a CPU a batch is quicker in pieces of about this many pairs, which stay in its cache.
    pairs_in_cache: int | None = None
    #: `predict` and `test` join frames into batches of up to this many atoms.
    batch_atoms: int = 256

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        if config.elements is None:
            raise InputError(f"{type(self).__name__} needs `elements`, as it sees no data.")
        self.elements: list[str] = list(config.elements)
        self.cutoff: float = config.cutoff
        #: Whether to use the forms that do less arithmetic, and differ only in rounding.
        self.shortcuts = True
        self._fast_path: FastFunction | None = None

    @contextmanager
    def using(self, fast_path: FastFunction | None, shortcuts: bool = True) -> Iterator[None]:
        """Use a fast function within this context. Outside it, nothing is approximated."""
        with _LOCKS.setdefault(self, RLock()):
            before = self._fast_path, self.shortcuts
            self._fast_path, self.shortcuts = fast_path, shortcuts
            try:
                yield
            finally:
                self._fast_path, self.shortcuts = before

    def takes_shortcuts(self) -> bool:
        """Tell whether this pass may use forms that read a layer's weights without calling it."""
        return self.shortcuts and not self.has_hooks()

    def graph(self, frames: Sequence[Frame], neighbours: Neighbours | None = None) -> Graph:
        """Build the model's input for a batch, on the CPU. By default the pairs are found anew."""
        return build_graph(frames, self.elements, self._search(neighbours))

    def initialise(self, train: Structures, neighbours: NeighbourCache, seed: int) -> None:
        """Fit to the training data whatever is fixed before step 1, in a model that is new."""
        self.fit_outputs(train)

    def fit_outputs(self, train: Structures) -> None:
        """Fit the offsets, and any scale, to the labels."""
        raise NotImplementedError

    def adapt(self, start: Self, sample: Structures, neighbours: NeighbourCache) -> None:
        """Make a model that has the weights of `start`, but other sizes, predict as it does."""

    def record_ranges(self, train: Structures, neighbours: NeighbourCache) -> None:
        """Note what range of inputs this run trains on, in a new or a fine-tuned model."""

    def require_state(self, data: DataConfig) -> None:
        """Refuse to read data without the state that this trained model needs."""

    def state_for(self, rows: Sequence[int]) -> dict[str, Tensor]:
        """Give the learnt tensors for a model whose elements are these `rows` of this one's.

        An axis runs over the elements if it is one longer in a model with one more element.
        """
        state, count = self.state_dict(), len(self.elements)
        if list(rows) == list(range(count)):
            return state
        elements = [*self.elements, self.elements[0]]
        wider = build(self.config.model_copy(update={"elements": elements})).state_dict()
        buffers = dict(self.named_buffers())
        for name, reference in wider.items():
            extra = np.subtract(reference.shape, state[name].shape) if name in state else None
            if extra is None or any(np.compress(extra, reference.shape) != count + 1):
                raise InputError(
                    f"the elements of {self.config.name} cannot change, as its {name} has no plain "
                    "axis of elements. Keep them as they are, or give the model a state_for()."
                )
            own_part = reference[tuple(map(slice, state[name].shape))]
            if name in buffers and torch.equal(state[name].cpu(), own_part):
                del state[name]  # a constant, such as the atomic numbers, which the new model has
                continue
            for axis in np.flatnonzero(extra).tolist():
                state[name] = state[name].index_select(axis, self.offsets.new_tensor(rows).long())
        return state

    def cost(self, frame: Frame, pairs: Pairs) -> float:
        """Estimate the time of training on a frame, in any unit, so that ranks get equal work."""
        return len(pairs.centre)

    def for_prediction(self) -> FastFunction | None:
        """Return a fast function for one `predict` or `test`, whose error is too small to print."""
        return None

    def run(
        self, frames: Sequence[Frame], neighbours: Neighbours | None = None
    ) -> dict[str, Tensor]:
        """Build the graph of a batch, and return the outputs of `forward` on the model's device."""
        return self(self.graph(frames, neighbours).to(self.offsets.device))

    @torch.inference_mode(False)  # forces need autograd
    @torch.no_grad()
    def predict(self, frames: Sequence[Frame]) -> list[dict[str, np.ndarray]]:
        """Run the model on a batch, and return the outputs of `forward` for each frame."""
        sizes = [len(frame) for frame in frames]
        with note_largest_on_oom(frames):
            outputs = self.run(frames)
        ends = np.cumsum(sizes)[:-1]
        parts = {
            name: np.split(value.numpy(), ends) if name in self.per_atom else value.numpy()
            for name, value in cpu_copy(outputs).items()
        }
        return [{name: np.asarray(p[i]) for name, p in parts.items()} for i in range(len(sizes))]

    def _search(self, neighbours: Neighbours | None) -> Neighbours:
        return neighbours or partial(find_pairs, cutoff=self.config.reach)
