"""matgl's M3GNet or MEGNet, through its own data set, Lightning modules and trainer."""

import math
from collections.abc import Callable
from functools import partial

import lightning
import numpy as np
import torch
from job import Job, as_pymatgen
from matgl.ext.pymatgen import Structure2Graph, get_element_list
from matgl.graph.data import MGLDataset, collate_fn_graph, collate_fn_pes
from matgl.layers import M3GNetBlock
from matgl.models import M3GNet, MEGNet
from matgl.utils.training import ModelLightningModule, PotentialLightningModule, fit_element_refs
from torch_geometric.data import Batch

LEARNING_RATE = 1e-3  # its default


class Clock(lightning.Callback):
    def __init__(self, job: Job, error: Callable[[], float]) -> None:
        self.job, self.error = job, error

    def on_train_batch_end(self, trainer, _module, outputs: dict, *_) -> None:
        job = self.job
        job.end_step(float(outputs["loss"]))
        job.validate(self.error)
        if job.metric:  # Its cosine decay to a hundredth goes by epochs, and here all is one epoch.
            share = 0.01 + 0.99 * (1 + math.cos(math.pi * job.step / job.steps)) / 2
            trainer.optimizers[0].param_groups[0]["lr"] = share * LEARNING_RATE


def main() -> None:
    job = Job()
    lightning.seed_everything(job.seed)
    structures, valid, asked = map(as_pymatgen, (job.train, job.valid, job.to_predict))
    elements, values = (
        get_element_list(structures + valid),
        [record["value"] for record in job.train],
    )
    if job.model == "m3gnet":
        # The smooth basis is the original's, and a third as wide as matgl's default.
        model = M3GNet(elements, is_intensive=False, use_smooth=True)
        # Its own blocks, less the layer that it adds to each of the original's gated nets.
        model.graph_layers = torch.nn.ModuleList(
            M3GNetBlock(3, torch.nn.SiLU(), [64], 64, 64) for _ in model.graph_layers
        )
        offsets = fit_element_refs(structures, values, elements)
        module = PotentialLightningModule(model, element_refs=offsets)
        labels = {"energies": values, "forces": [record["forces"] for record in job.train]}
        collate = partial(collate_fn_pes, include_stress=False)
    else:
        # Its Set2Set is as wide as its input, where the original's is half as wide.
        model = MEGNet(element_types=elements, niters_set2set=3)
        module = ModelLightningModule(model)
        labels, collate = {"target": values}, collate_fn_graph
    converter = Structure2Graph(elements, model.cutoff)
    graphs = MGLDataset(converter=converter, structures=structures, labels=labels, save_cache=False)

    @torch.set_grad_enabled(job.model == "m3gnet")  # for the forces
    def predict(batch: list) -> torch.Tensor:
        graphs, cells, states = zip(*map(converter.get_graph, batch), strict=True)
        state = torch.tensor(np.array(states), dtype=torch.float32)
        out = module(g=Batch.from_data_list(graphs), lat=torch.cat(cells), state_attr=state)
        return (out[1] if job.model == "m3gnet" else out).detach()

    def mae() -> float:
        size, key = job.batch_size, "forces" if job.model == "m3gnet" else "value"
        found = [predict(valid[at : at + size]).ravel() for at in range(0, len(valid), size)]
        labels = [np.ravel(record[key]) for record in job.valid]
        return np.abs(np.concatenate(found) - np.concatenate(labels)).mean()

    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        callbacks=[Clock(job, mae)],
    )
    loader = torch.utils.data.DataLoader(graphs, batch_sampler=job.batches, collate_fn=collate)
    trainer.fit(module, loader)
    job.trained(sum(weight.numel() for weight in model.parameters()), "matgl", "torch")

    module.eval()
    job.time_predictions(lambda: predict(asked))


if __name__ == "__main__":
    main()
