"""The original m3gnet or megnet package, through its own trainer. Only the batches are ours."""

from collections.abc import Callable
from contextlib import suppress
from unittest.mock import patch

import numpy as np
import tensorflow as tf
from job import Done, Job, as_pymatgen

LEARNING_RATE = 1e-3  # of both packages' examples


class Clock(tf.keras.callbacks.Callback):
    def __init__(self, job: Job, error: Callable[[], float]) -> None:
        super().__init__()
        self.job, self.error = job, error

    def on_batch_end(self, batch: int, logs: dict) -> None:
        self.job.end_step(float(logs["loss"]))
        self.job.validate(self.error)
        if self.job.is_done:
            raise Done


def in_our_order(loader: type, order: str, batches: list[list[int]]) -> type:
    """The peer's loader as one epoch of `batches`. `order` names its shuffled indices."""

    class Loader(loader):
        def __len__(self) -> int:
            return len(batches)

        def __getitem__(self, step: int) -> tuple:
            setattr(self, order, np.array(batches[step]))
            return super().__getitem__(0)

    return Loader


def learning_rate(job: Job) -> object:
    """A run for accuracy decays to a hundredth along a cosine, as in the M3GNet paper."""
    if not job.metric:
        return LEARNING_RATE
    return tf.keras.optimizers.schedules.CosineDecay(LEARNING_RATE, job.steps, alpha=0.01)


def run_m3gnet(job: Job) -> None:
    from m3gnet.graph import assemble_material_graph
    from m3gnet.models import M3GNet, Potential
    from m3gnet.trainers import _potential as trainers

    model = M3GNet(is_intensive=False)
    potential = Potential(model)
    train, valid, asked = map(as_pymatgen, (job.train, job.valid, job.to_predict))

    def forces(structures: list) -> np.ndarray:
        graph = assemble_material_graph([model.graph_converter(each) for each in structures])
        return potential.get_efs_tensor(graph.as_tf().as_list(), False)[1].numpy()

    def force_mae() -> float:
        size = job.batch_size
        found = [forces(valid[start : start + size]) for start in range(0, len(valid), size)]
        labels = [record["forces"] for record in job.valid]
        return np.abs(np.concatenate(found) - np.concatenate(labels)).mean()

    name = "MaterialGraphBatchEnergyForceStress"
    loader = in_our_order(getattr(trainers, name), "graph_index", job.batches)
    with patch.object(trainers, name, loader), suppress(Done):
        trainers.PotentialTrainer(potential, tf.keras.optimizers.Adam(learning_rate(job))).train(
            train,
            [record["value"] for record in job.train],
            [np.array(record["forces"], dtype="float32") for record in job.train],
            batch_size=job.batch_size,
            callbacks=[Clock(job, force_mae)],
            verbose=0,
            fit_per_element_offset=True,
        )
    job.trained(model.count_params(), "m3gnet", "tensorflow-cpu")
    job.time_predictions(lambda: forces(asked))


def run_megnet(job: Job) -> None:
    from megnet.data.graph import GraphBatchDistanceConvert
    from megnet.models import MEGNetModel

    model = MEGNetModel(nfeat_edge=100, nfeat_global=2, lr=learning_rate(job))
    converter = model.graph_converter
    train, valid, asked = map(as_pymatgen, (job.train, job.valid, job.to_predict))

    def batches(loader: type, structures: list, values: list | None, size: int) -> object:
        graphs = [converter.convert(structure) for structure in structures]
        return loader(
            *converter.get_flat_data(graphs, values),
            batch_size=size,
            is_shuffle=False,
            distance_converter=converter.bond_converter,
        )

    def inputs(structures: list) -> tuple:
        return batches(GraphBatchDistanceConvert, structures, None, len(structures))[0]

    held_out, labels = valid and inputs(valid), [record["value"] for record in job.valid]

    def mae() -> float:
        return np.abs(model.predict_on_batch(held_out).ravel() - labels).mean()

    loader = in_our_order(GraphBatchDistanceConvert, "mol_index", job.batches)
    ordered = batches(loader, train, [record["value"] for record in job.train], job.batch_size)
    with suppress(Done):  # the call that `train_from_graphs` ends in
        model.fit(ordered, shuffle=False, callbacks=[Clock(job, mae)], verbose=0)
    job.trained(model.count_params(), "megnet", "tensorflow-cpu")
    job.time_predictions(lambda: model.predict_on_batch(inputs(asked)))


if __name__ == "__main__":
    given = Job()
    tf.keras.utils.set_random_seed(given.seed)
    {"m3gnet": run_m3gnet, "megnet": run_megnet}[given.model](given)
