"""The guard with e3nn, whose layers hold TorchScript modules, as those of MACE do."""

import pytest
import torch
from any_loop import PROMISES, SPOILT, Loop
from e3nn import o3
from torch import nn


class InvariantNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.product = o3.FullyConnectedTensorProduct("2x1o", "2x1o", "8x0e")
        self.readout = nn.Sequential(nn.Linear(8, 32), nn.SiLU(), nn.Linear(32, 1))

    def forward(self, vectors):
        return self.readout(self.product(vectors, vectors))


class Equivariant(Loop):
    def make_model(self):
        model = InvariantNet()
        assert any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())
        return model

    def make_batches(self, seed, spoilt=False):
        random = torch.Generator().manual_seed(seed)
        x = torch.randn(512, 6, generator=random)
        y = (x[:, :3] - x[:, 3:]).norm(dim=1, keepdim=True)
        y += 0.1 * torch.randn(512, 1, generator=random)
        if spoilt:
            x[SPOILT, 0] = torch.nan
        return [(ids, (x[ids], y[ids])) for ids in torch.arange(len(x)).split(32)]


@pytest.mark.parametrize("promise", PROMISES)
def test_promise(promise):
    promise(Equivariant)
