"""DeePMD-kit's `dp train` on either back end, with a clock in its loop."""

from unittest.mock import patch

import numpy as np
from deepmd.main import main as dp
from job import Job


def train_tensorflow(job: Job, command: list[str]) -> str:
    from deepmd.tf.env import tf
    from deepmd.tf.train import trainer

    train, run_sess = trainer.DPTrainer.train, trainer.run_sess

    def clocked(self, train_data, valid_data=None) -> None:
        # Its own validation averages the frames' RMSEs, which is less than the whole set's.
        frames = [valid_data.get_batch() for _ in job.valid]

        def force_rmse() -> float:
            errors = [self.get_evaluation_results([frame])["rmse_f"] for frame in frames]
            return np.sqrt(np.mean(np.square(errors)))

        def run(session, fetches, **options):
            result = run_sess(session, fetches, **options)
            if isinstance(fetches, list) and fetches[0] is self.train_op:
                job.end_step()
                job.validate(force_rmse)
            return result

        with patch.object(trainer, "run_sess", run):
            train(self, train_data, valid_data)
        parameters = sum(np.prod(weight.shape) for weight in tf.trainable_variables())
        job.trained(parameters, "deepmd-kit", "tensorflow-cpu")

    with patch.object(trainer.DPTrainer, "train", clocked):
        dp(command)
    dp(["--tf", "freeze", "--output", "model.pb"])
    return "model.pb"


def train_pytorch(job: Job, command: list[str]) -> str:
    import torch
    from deepmd.pt.train.training import Trainer
    from torch.optim.optimizer import register_optimizer_step_post_hook

    run, models = Trainer.run, []

    def noting_the_model(self) -> None:
        models.append(self.model)
        run(self)

    @torch.enable_grad()
    def force_rmse() -> float:
        errors = []
        for frame in job.valid:
            types = [models[0].get_type_map().index(symbol) for symbol in frame["symbols"]]
            inputs = (np.array([values]) for values in (frame["positions"], types, frame["cell"]))
            forces = models[0](*map(torch.tensor, inputs))["force"][0]
            errors.append(forces.detach().numpy() - frame["forces"])
        return np.sqrt(np.mean(np.square(errors)))

    def end_step(optimizer, *_) -> None:
        job.end_step()
        job.validate(force_rmse)
        if job.is_done:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            job.trained(sum(weight.numel() for weight in weights), "deepmd-kit", "torch")

    register_optimizer_step_post_hook(end_step)
    with patch.object(Trainer, "run", noting_the_model):
        dp(command)
    return "model.ckpt.pt"


def main() -> None:
    job = Job()
    train = {"--tf": train_tensorflow, "--pt": train_pytorch}[job.arguments[0]]
    path = train(job, [*job.arguments, "train", job.config, "--skip-neighbor-stat"])

    from deepmd.infer import DeepPot

    model, frames = DeepPot(path), job.to_predict
    types = [model.get_type_map().index(symbol) for symbol in frames[0]["symbols"]]
    positions, cells = (np.array([frame[key] for frame in frames]) for key in ("positions", "cell"))
    job.time_predictions(lambda: model.eval(positions, cells, types))


if __name__ == "__main__":
    main()
