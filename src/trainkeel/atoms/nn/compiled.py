"""A potential's fast path through `torch.compile`, for a run that is long enough to repay it.

`torch.compile` cannot differentiate twice. So the energy and its gradient are first traced into
one graph. Training then needs only one derivative of that graph, by the weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from trainkeel.atoms.checks import overlaps
from trainkeel.atoms.graph import Graph
from trainkeel.atoms.neighbours import NeighbourCache
from trainkeel.atoms.nn.fast_path import FastFunction, FastPath
from trainkeel.atoms.nn.potential import Potential
from trainkeel.atoms.structures import Structures
from trainkeel.base.console import log
from trainkeel.engine import compiling
from trainkeel.engine.config import TrainConfig
from trainkeel.engine.sampler import spread
from trainkeel.kernels.library import is_traced

#: Compiling saves more time than it takes in a run that evaluates at least this many pairs.
_BREAK_EVEN_PAIRS = 8e6
#: The relative error allowed in the forces, and in the gradients by the weights.
_TOLERANCE = 1e-3


class Compiler(FastPath):
    """Compiles a potential before the first step, and checks it against the plain path.

    Args:
        model: The potential.
        data: The training structures, from which the example for tracing is taken.
        neighbours: Their neighbour lists.
        fields: Every field of the graph that `model.atomic_energies` reads.
        is_fused: Tells whether the model uses kernels of its own, which compiling would not beat.
    """

    def __init__(
        self,
        model: Potential,
        data: Structures,
        neighbours: NeighbourCache,
        fields: Sequence[str],
        is_fused: Callable[[], bool],
    ) -> None:
        self.model, self.data, self.neighbours = model, data, neighbours
        self.fields, self.is_fused = fields, is_fused
        self._wanted = self._tried = False

    def plan(self, config: TrainConfig, samples: float) -> None:
        probes = spread(range(len(self.data)), 64)
        pairs = sum(len(self.neighbours(self.data[i]).centre) for i in probes) / len(probes)
        pays = samples * pairs >= _BREAK_EVEN_PAIRS and not self.is_fused()
        self._wanted = pays if config.compile is None else config.compile
        if self._wanted and config.mixed_precision:
            self._wanted = False
            log.info("With mixed precision the model is not compiled.")

    def update(self, steps_done: int) -> None:
        if self._wanted and not self._tried:
            self._tried = True
            self.function = compiling.try_compile(self._compile, self.model.offsets.device)

    def _compile(self) -> FastFunction:
        example = self._example()
        function = CompiledFunction(self.model, example, self.fields)
        results = self._probe(example, function), self._probe(example, None)
        for fast, plain in zip(*results, strict=True):
            if not (fast - plain).norm() <= _TOLERANCE * plain.norm() + 1e-6:
                raise ArithmeticError("the compiled model disagrees with the plain one")
        return function

    def _example(self) -> Graph:
        """Build a batch of typical size, the same at any step, so a resume gets the same code."""
        frames = (self.data[i] for i in spread(range(len(self.data)), 16))
        valid = [frame for frame in frames if not overlaps(frame, self.neighbours(frame))]
        valid.sort(key=lambda frame: len(self.neighbours(frame).centre))
        median = valid[len(valid) // 2]
        copies = (self.model.pairs_in_cache or 1) / max(len(self.neighbours(median).centre), 1)
        return self.model.graph([median] * max(1, round(copies))).to(self.model.offsets.device)

    def _probe(self, graph: Graph, function: FastFunction | None) -> tuple[Tensor, Tensor]:
        """Return ∂E/∂r_ij, and the gradient by the weights of a loss on it and on the energies."""
        fast = function(graph) if function else None
        energies, by_vectors = fast or self.model.energies_and_gradient(graph)
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        loss = by_vectors.square().sum() + energies.square().sum()
        by_weights = torch.autograd.grad(loss, weights, materialize_grads=True)
        return by_vectors.detach(), torch.cat([gradient.flatten() for gradient in by_weights])


class CompiledFunction:
    """`model.energies_and_gradient`, compiled for graphs of any size and for any weights."""

    def __init__(self, model: Potential, example: Graph, fields: Sequence[str]) -> None:
        self.model, self.fields = model, fields
        self.compiled = torch.compile(self._trace(example), dynamic=True, fullgraph=True)
        self.compiled(*self.inputs(example))

    def __call__(self, graph: Graph) -> tuple[Tensor, Tensor] | None:
        # Sizes of 0 and 1 would each be compiled anew, and the guard's trace must see the modules.
        is_tiny = any(len(getattr(graph, name)) < 2 for name in self.fields)
        if is_tiny or not torch.is_grad_enabled() or is_traced():
            return None
        # Code for a CPU is valid only on one side of 4,096 pairs. The rare batch on the other
        # side is not worth minutes of compiling, so it runs as it was traced.
        with torch.compiler.set_stance("eager_on_recompile"):
            return self.compiled(*self.inputs(graph))

    def inputs(self, graph: Graph) -> list[Tensor]:
        """List the arguments of `compiled`: the graph's fields, the weights and the buffers."""
        tensors = [getattr(graph, name) for name in self.fields]
        return [*tensors, *self.model.parameters(), *self.model.buffers()]

    def _trace(self, example: Graph) -> Callable[..., tuple[Tensor, Tensor]]:
        from torch.fx.experimental.proxy_tensor import make_fx

        module, count = _EnergiesAndGradient(self.model), len(self.fields)
        names = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]

        def function(*inputs: Tensor) -> tuple[Tensor, Tensor]:
            graph = replace(example, **dict(zip(self.fields, inputs[:count], strict=True)))
            state = dict(zip(names, inputs[count:], strict=True))
            return torch.func.functional_call(module, state, (graph,))

        traced = make_fx(function, tracing_mode="symbolic")(*self.inputs(example))
        # Autograd detaches what it saves, which would cut the force loss off from the weights.
        detach = torch.ops.aten.detach.default
        for node in traced.graph.find_nodes(op="call_function", target=detach):
            node.replace_all_uses_with(node.args[0])
            traced.graph.erase_node(node)
        traced.recompile()
        return traced


class _EnergiesAndGradient(nn.Module):
    """Makes the method a `forward`, which is all that `functional_call` can run."""

    def __init__(self, model: Potential) -> None:
        super().__init__()
        self.model = model

    def forward(self, graph: Graph) -> tuple[Tensor, Tensor]:
        return self.model.energies_and_gradient(graph)
