"""What a Trainer's loggers are given."""

import csv

from lightning.pytorch.loggers import CSVLogger

from tests.support.runs import make_settings
from tests.support.steps import quiet_trainer
from vlm_finetune import FinetuneDataModule, FinetuneModule
from vlm_finetune.training.objectives.sft import Supervised


class WithOwnMetrics(Supervised):
    def metrics(self, gather):
        return {"entropy": 0.25, "tokens": 3.0}  # the module has a figure named `tokens` too


def test_an_objectives_metrics_are_logged_whatever_their_names(tiny_model, dataset, tmp_path):
    settings = make_settings(tiny_model, dataset, fast__plain=True, data__gbs=2)
    module = FinetuneModule(settings, objective=WithOwnMetrics(settings))
    trainer = quiet_trainer(max_steps=1, logger=CSVLogger(tmp_path), log_every_n_steps=1)
    trainer.fit(module, FinetuneDataModule(settings))
    with next(tmp_path.rglob("metrics.csv")).open() as file:
        (line,) = csv.DictReader(file)
    assert (float(line["train/entropy"]), float(line["train/tokens"])) == (0.25, 3.0)
