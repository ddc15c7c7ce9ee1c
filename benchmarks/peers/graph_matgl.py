"""matgl's M3GNet or MEGNet, through its own data set, Lightning modules and trainer."""

from functools import partial

import lightning
import torch
from graph_work import Work
from matgl.ext.pymatgen import Structure2Graph, get_element_list
from matgl.graph.data import MGLDataset, collate_fn_graph, collate_fn_pes
from matgl.layers import M3GNetBlock
from matgl.models import M3GNet, MEGNet
from matgl.utils.training import ModelLightningModule, PotentialLightningModule, fit_element_refs


class Clock(lightning.Callback):
    def __init__(self, work: Work) -> None:
        self.work = work

    def on_train_batch_end(self, _trainer, _module, outputs: dict, *_) -> None:
        self.work.end_step(float(outputs["loss"]))


def main() -> None:
    lightning.seed_everything(0)
    work = Work()
    elements = get_element_list(work.structures)
    if work.model == "m3gnet":
        # The smooth basis is the original's, and a third as wide as matgl's default.
        model = M3GNet(elements, is_intensive=False, use_smooth=True)
        # Its own blocks, less the layer that it adds to each of the original's gated nets.
        model.graph_layers = torch.nn.ModuleList(
            M3GNetBlock(3, torch.nn.SiLU(), [64], 64, 64) for _ in model.graph_layers
        )
        offsets = fit_element_refs(work.structures, work.values, elements)
        module = PotentialLightningModule(model, element_refs=offsets)
        labels = {"energies": work.values, "forces": [forces.tolist() for forces in work.forces]}
        collate = partial(collate_fn_pes, include_stress=False)
    else:
        # Its Set2Set is as wide as its input, where the original's is half as wide.
        model = MEGNet(element_types=elements, niters_set2set=3)
        module = ModelLightningModule(model)
        labels, collate = {"target": work.values}, collate_fn_graph
    converter = Structure2Graph(elements, model.cutoff)
    graphs = MGLDataset(
        converter=converter, structures=work.structures, labels=labels, save_cache=False
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        callbacks=[Clock(work)],
    )
    loader = torch.utils.data.DataLoader(graphs, batch_sampler=work.batches, collate_fn=collate)
    trainer.fit(module, loader)
    work.finish(sum(parameter.numel() for parameter in model.parameters()))


if __name__ == "__main__":
    main()
