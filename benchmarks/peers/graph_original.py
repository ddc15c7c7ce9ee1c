"""The original m3gnet or megnet package, through its own trainer. Only the batches are ours."""

from unittest.mock import patch

import numpy as np
import tensorflow as tf
from graph_work import Work


def in_our_order(loader: type, order: str, batches: list[list[int]]) -> type:
    """The peer's loader as one epoch of `batches`. `order` names its shuffled indices."""

    class Loader(loader):
        def __len__(self) -> int:
            return len(batches)

        def __getitem__(self, step: int) -> tuple:
            setattr(self, order, np.array(batches[step]))
            return super().__getitem__(0)

    return Loader


class Clock(tf.keras.callbacks.Callback):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work = work

    def on_batch_end(self, batch: int, logs: dict) -> None:
        self.work.end_step(float(logs["loss"]))
        if batch + 1 == len(self.work.batches):
            self.work.finish(self.model.count_params())
            raise SystemExit  # m3gnet would go on to validate, even with nothing to validate on


def train_m3gnet(work: Work) -> None:
    from m3gnet.models import M3GNet, Potential
    from m3gnet.trainers import _potential as trainers

    model = M3GNet(is_intensive=False)
    graphs = [model.graph_converter(structure) for structure in work.structures]
    name = "MaterialGraphBatchEnergyForceStress"
    with patch.object(
        trainers, name, in_our_order(getattr(trainers, name), "graph_index", work.batches)
    ):
        trainers.PotentialTrainer(Potential(model), tf.keras.optimizers.Adam(1e-3)).train(
            graphs,
            work.values,
            work.forces,
            batch_size=work.batch_size,
            callbacks=[Clock(work)],
            verbose=0,
            fit_per_element_offset=True,
        )


def train_megnet(work: Work) -> None:
    from megnet.data.graph import GraphBatchDistanceConvert
    from megnet.models import MEGNetModel

    model = MEGNetModel(nfeat_edge=100, nfeat_global=2)
    converter = model.graph_converter
    graphs = [converter.convert(structure) for structure in work.structures]
    loader = in_our_order(GraphBatchDistanceConvert, "mol_index", work.batches)(
        *converter.get_flat_data(graphs, work.values),
        batch_size=work.batch_size,
        is_shuffle=False,
        distance_converter=converter.bond_converter,
    )
    # The call that `train_from_graphs` ends in.
    model.fit(loader, shuffle=False, callbacks=[Clock(work)], verbose=0)


if __name__ == "__main__":
    tf.keras.utils.set_random_seed(0)
    given = Work()
    {"m3gnet": train_m3gnet, "megnet": train_megnet}[given.model](given)
