"""SeqNN, which has one trunk and a head for each data set."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from trainkeel.base.errors import InputError
from trainkeel.base.settings import Tree, parse
from trainkeel.families.seqnn import adapters
from trainkeel.families.seqnn.activations import GELU_FORMS, INVERSES, Activate, activate
from trainkeel.families.seqnn.block_config import AnyBlock
from trainkeel.families.seqnn.blocks import Builder, Shape
from trainkeel.families.seqnn.config import SeqNNConfig
from trainkeel.families.seqnn.fast.kernels import at_least_float32
from trainkeel.families.seqnn.layers import Dense, Kernel, Mode, penalty_of
from trainkeel.families.seqnn.reuse import SeqNNPredictor
from trainkeel.families.seqnn.stages import Stages
from trainkeel.genome.adapters import AdapterKeys
from trainkeel.genome.model import HeadPlan, Predictor, TrackModel
from trainkeel.genome.windows import Geometry


class SeqNN(TrackModel):
    """Predicts binned tracks from DNA, as Basenji2 and Borzoi do.

    It takes base codes, (batch, seq_length), or one-hot floats, (batch, seq_length, 4).
    """

    config: SeqNNConfig
    trunk: Stages

    def __init__(self, config: SeqNNConfig | Tree) -> None:
        config = parse(SeqNNConfig, config, "model")
        super().__init__(config)
        self._gelu = GELU_FORMS[config.gelu_form]
        trunk = self._build(Shape(config.seq_length, 4), config.trunk, "trunk")
        kept = [location for location, _ in trunk.kept]
        last = self._gelu if config.activation == "gelu" else config.activation
        self.trunk = Stages(trunk.stages, kept, last or "linear")
        heads = [self._build(trunk.shape, b, f"heads.{name}") for name, b in config.heads.items()]
        self.heads = nn.ModuleList(_as_head(head) for head in heads)
        self._shapes = [head.shape for head in heads] or [trunk.shape]
        if config.adapter:
            self.add_adapter(config)

    def _build(self, shape: Shape, blocks: Sequence[AnyBlock], where: str) -> Builder:
        builder = Builder(shape, self._gelu, self.config.norm_epsilon)
        for number, block in enumerate(blocks):
            builder.add(self.config.resolved(block), f"model.{where}.{number}")
        return builder

    def _mode(self) -> Mode:
        return Mode(self.fast and not self.has_hooks())

    def forward(self, bases: Tensor, head: int = 0, *, logits: bool = False) -> Tensor:
        stages = self._head(head)
        x = at_least_float32(stages(self.embed(bases), self._mode(), self.checkpointing))
        return x if logits else activate(stages.last_activation, x, self._mode())

    def embed(self, bases: Tensor) -> Tensor:
        """Compute the trunk's output, (batch, bins, channels), which every head starts from."""
        length = self.config.seq_length
        if bases.shape[1:] != ((length, 4) if bases.is_floating_point() else (length,)):
            raise InputError(
                f"the model takes (batch, {length}) base codes or (batch, {length}, 4) one-hot "
                f"floats, but was given {tuple(bases.shape)} of {bases.dtype}."
            )
        x = self.trunk(bases, self._mode(), self.checkpointing)
        return activate(self.trunk.last_activation, x, self._mode())

    def predictor(self, head: int, tracks: Sequence[int] | None) -> Predictor:
        if self.has_hooks():
            return super().predictor(head, tracks)
        trunk, length = self.merged().trunk, self.config.seq_length
        return SeqNNPredictor(trunk, self._head(head), tracks, length, self._mode())

    def add_adapter(self, keys: AdapterKeys) -> None:
        self.config = self.config.with_adapter(keys)
        adapters.insert(self.trunk, keys)
        if keys.adapter in adapters.HOULSBY:
            self._make_gelu_exact()

    def _make_gelu_exact(self) -> None:
        """Follow Baskerville, which loses `approximate=True` as it inserts Houlsby's adapter."""
        for layer in self.modules():
            if isinstance(layer, Activate) and layer.name == "gelu":
                layer.name = "exact_gelu"
            elif isinstance(layer, Stages) and layer.last_activation == "gelu":
                layer.last_activation = "exact_gelu"

    def adapter_weights(self) -> list[nn.Parameter]:
        return adapters.trained_weights(self.trunk, self.config)

    def merged(self) -> Self:
        if not self.config.adapter or self.config.adapter in adapters.HOULSBY:
            return self
        return self._as(self.config.with_adapter(AdapterKeys()))

    def first_heads(self, count: int) -> Self:
        """Give the model with only so many of its heads. It shares their weights."""
        return self._as(self.config.select_heads(self.config.head_names[:count]))

    @torch.no_grad()
    def _as(self, config: SeqNNConfig) -> Self:
        """Build another model from those of these tensors that it has names for."""
        with torch.device("meta"):
            other = type(self)(config)
        # To read an adapted weight computes it. The others are shared, and not copied.
        tensors = {name: attrgetter(name)(self).detach() for name in other.state_dict()}
        other.load_state_dict(tensors, assign=True)
        other.record, other.fast = self.record, self.fast
        return other.train(self.training)

    def output_shape(self, head: int = 0) -> tuple[int, int]:
        self._head(head)
        return self._shapes[head].length, self._shapes[head].channels

    def geometry(self, head: int = 0) -> Geometry:
        shape = self._shapes[head]
        return Geometry(self.config.seq_length, shape.length, shape.stride)

    def ends_in_sigmoid(self, head: int = 0) -> bool:
        return self._head(head).last_activation == "sigmoid"

    def penalty(self, head: int = 0) -> Tensor:
        modules = [*self.trunk.modules(), *self._head(head).modules()]
        total = penalty_of([m for m in modules if isinstance(m, Kernel)], self._mode())
        return next(self.parameters()).new_zeros(()) if total is None else total

    def config_with_heads(self, plans: Mapping[str, HeadPlan]) -> SeqNNConfig:
        heads = {name: self._planned_blocks(plan) for name, plan in plans.items()}
        return parse(SeqNNConfig, dict(self.config) | {"heads": heads}, "model")

    def _planned_blocks(self, plan: HeadPlan) -> Sequence[AnyBlock | Tree]:
        config, template = self.config, plan.template
        final: dict[str, int | str] = {"units": plan.n_tracks, "activation": plan.activation}
        if template is not None:
            if activation := config.last_activation(template):
                if activation == plan.activation:
                    del final["activation"]  # It may be inherited, and then stays so.
                return config.edit_final(template, **final)
            if self.output_shape(config.head_names.index(template))[1] == plan.n_tracks:
                return config.heads[template]
        return [{"name": "final", **final}]

    def load_head(
        self, head: int, start: Self, start_head: int, outputs: Sequence[int | None]
    ) -> bool:
        module, n_outputs = self.heads[head], start.output_shape(start_head)[1]
        state, fresh = start.heads[start_head].state_dict(), module.state_dict()
        if self._ends_in_final(head) and start._ends_in_final(start_head):
            # Each track is one row of the last dense layer. A new track keeps its fresh row.
            last, _ = _last_dense(module)
            rows = torch.tensor([row for row, output in enumerate(outputs) if output is not None])
            old_rows = torch.tensor([output for output in outputs if output is not None])
            for key in (f"{last}.weight", f"{last}.bias"):
                if key not in state or state[key].shape != (n_outputs, *fresh[key].shape[1:]):
                    return False
                state[key] = fresh[key].index_copy(0, rows, state[key][old_rows].to(fresh[key]))
        elif list(outputs) != list(range(n_outputs)):
            return False
        if {k: v.shape for k, v in state.items()} != {k: v.shape for k, v in fresh.items()}:
            return False
        module.load_state_dict(state)
        return True

    @torch.no_grad()
    def start_tracks(self, head: int, means: np.ndarray) -> None:
        inverse = INVERSES.get(self._head(head).last_activation)
        if inverse and self._ends_in_final(head):
            _, last = _last_dense(self.heads[head])
            assert last.bias is not None
            last.weight.zero_()
            last.bias.copy_(inverse(torch.from_numpy(means)))

    def _ends_in_final(self, head: int) -> bool:
        return self.config.last_activation(self.config.head_names[head]) is not None

    def _head(self, number: int) -> Stages:
        if not 0 <= number < len(self.heads):
            known = ", ".join(f"{n} ({name})" for n, name in enumerate(self.config.heads))
            raise InputError(f"there is no head {number}. The model has {known or 'only a trunk'}.")
        head = self.heads[number]
        assert isinstance(head, Stages)
        return head


def _last_dense(head: nn.Module) -> tuple[str, Dense]:
    return [(name, layer) for name, layer in head.named_modules() if isinstance(layer, Dense)][-1]


def _as_head(built: Builder) -> Stages:
    """Take the last activation out of its stage, so that a loss can have the logits."""
    last, last_activation = built.stages[-1], "linear"
    if last.pool is None and isinstance(activation := last.body[-1], Activate):
        last_activation = activation.name
        del last.body[-1]
    return Stages(built.stages, [], last_activation)
