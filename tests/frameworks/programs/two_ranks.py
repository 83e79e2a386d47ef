"""Lightning on two ranks, one with batches of 2 and one with batches of 6. A step takes a second."""

import json

import lightning
import torch

from unstall.integrations.lightning import ThroughputMonitor
from unstall.throughput import meter


class Last(lightning.pytorch.loggers.Logger):
    name = version = "last"

    def log_hyperparams(self, params):
        pass

    @lightning.pytorch.utilities.rank_zero_only
    def log_metrics(self, metrics, step=None):
        print(json.dumps(metrics), flush=True)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seconds = torch.nn.Linear(1, 1), 0
        meter.perf_counter = lambda: self.seconds

    def train_dataloader(self):
        return iter([torch.ones(2 + 4 * self.global_rank, 1)] * 12)

    def training_step(self, batch):
        self.seconds += 1
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


if __name__ == "__main__":
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_fork", "max_epochs": 1, "log_every_n_steps": 4}
    lightning.Trainer(logger=Last(), callbacks=[ThroughputMonitor()], **options, **quiet).fit(Model())
