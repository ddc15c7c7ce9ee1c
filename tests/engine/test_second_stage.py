from support import Regression, records

import trainkeel


class Weighted(Regression):
    def weights(self, rate):
        return {"square": 1 + 9 * rate}


def test_the_rate_and_the_weights_of_the_loss_switch_together(tmp_path):
    schedule = {"name": "cosine", "stage_two": 0.75, "stage_two_lr": 0.02}
    config = {"train": {"steps": 8}, "optimizer": {"lr": 0.01}, "schedule": schedule}
    task, rates = Weighted(), []
    trainer = trainkeel.Trainer(task, config | {"log": {"every": 1}}, out=tmp_path)
    task.before_step = lambda done: rates.append(trainer._state.rate)
    trainer.run()
    logged = [line["lr"] for line in records(tmp_path, "train")]
    assert logged[0] == 0.01 > logged[5]
    assert logged[6:] == [0.02, 0.02]
    assert rates == 6 * [1] + 2 * [0]
