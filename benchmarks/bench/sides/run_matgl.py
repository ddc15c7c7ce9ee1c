"""matgl's M3GNet or MEGNet, through its own data set, Lightning modules and trainer."""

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


class Clock(lightning.Callback):
    def __init__(self, job: Job) -> None:
        self.job = job

    def on_train_batch_end(self, _trainer, _module, outputs: dict, *_) -> None:
        self.job.end_step(float(outputs["loss"]))


def main() -> None:
    lightning.seed_everything(0)
    job = Job()
    structures, asked = as_pymatgen(job.train), as_pymatgen(job.to_predict)
    elements, values = get_element_list(structures), [record["value"] for record in job.train]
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
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        callbacks=[Clock(job)],
    )
    loader = torch.utils.data.DataLoader(graphs, batch_sampler=job.batches, collate_fn=collate)
    trainer.fit(module, loader)
    job.trained(sum(weight.numel() for weight in model.parameters()), "matgl", "torch")

    @torch.set_grad_enabled(job.model == "m3gnet")  # for the forces
    def predict() -> object:
        graphs, cells, states = zip(*map(converter.get_graph, asked), strict=True)
        state = torch.tensor(np.array(states), dtype=torch.float32)
        return module(g=Batch.from_data_list(graphs), lat=torch.cat(cells), state_attr=state)

    module.eval()
    job.time_predictions(predict)


if __name__ == "__main__":
    main()
