"""A user's module and script. Run by itself, it is one of two ranks."""

import json
import math
import sys
from pathlib import Path

import lightning
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainkeel.integrations.lightning import GuardCallback

BAD = 37


class Net(lightning.LightningModule):
    def __init__(self, lr=0.03, optimizer=torch.optim.Adam, noisy=False):
        super().__init__()
        torch.manual_seed(0)
        middle = [nn.BatchNorm1d(16), nn.Dropout(0.1)] if noisy else []
        self.layers = nn.Sequential(nn.Linear(4, 16), *middle, nn.SiLU(), nn.Linear(16, 1))
        self.mae = torchmetrics.MeanAbsoluteError()
        self.lr, self.optimizer, self.seen = lr, optimizer, []

    def training_step(self, batch, batch_idx):
        x, y = batch
        predicted = self.layers(x)
        loss = nn.functional.mse_loss(predicted, y)
        self.mae.update(predicted, y)
        self.seen.append(len(x))
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(x), sync_dist=True)
        return {"loss": loss}

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters(), lr=self.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)]


def data(label=None):
    x = torch.randn(64, 4, generator=torch.Generator().manual_seed(1))
    y = x.sum(dim=1, keepdim=True)
    if label is not None:
        y[BAD] = label
    return TensorDataset(x, y)


def loader(samples=None, **options):
    return DataLoader(samples or data(), **{"batch_size": 8, "shuffle": True} | options)


def fit(net, batches, guard=None, epochs=2, resume=None, package=lightning, **options):
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    options |= dict.fromkeys(quiet, False) | {"callbacks": [guard] if guard else []}
    trainer = package.Trainer(accelerator="cpu", max_epochs=epochs, **options)
    torch.manual_seed(0)
    trainer.fit(net, batches, ckpt_path=resume, weights_only=True)
    net.logged = {name: value.item() for name, value in trainer.callback_metrics.items()}
    return net


@torch.no_grad()
def error(net):
    x, y = data().tensors
    return nn.functional.mse_loss(net.layers.eval()(x), y).item()


def same(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


def main(out):
    def run(net, samples, guard=None, epochs=2):
        options = {"devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2}
        return fit(net, loader(samples, batch_size=4), guard, epochs, **options)

    healthy = [run(Net(noisy=True), data(), guard) for guard in (GuardCallback(), None)]
    cases = {"nan": ({}, data(math.nan)), "rate": ({"lr": 3, "optimizer": torch.optim.SGD}, data())}
    found = {"identical": same(*healthy), "ruined": [], "errors": []}
    for name, (options, samples) in cases.items():
        found["ruined"].append(not error(run(Net(**options), samples)) < 1e6)
        found["errors"].append(error(run(Net(**options), samples, GuardCallback(out / name), 8)))
    (out / f"{healthy[0].global_rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
