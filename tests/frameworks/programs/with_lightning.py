"""Lightning, with a sanity check, validation in mid-epoch, accumulation, and loaders that are built anew."""

import json

import lightning
import photos
import torch
from torch.utils.data import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.samples = photos.model(), {"train": 0, "eval": 0}

    def training_step(self, batch):
        self.samples["train"] += len(batch[1])
        photos.accelerator_step()
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch):
        self.samples["eval"] += len(batch[1])
        self.network(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return DataLoader(photos.Photos(photos.COUNT), 8, shuffle=True, num_workers=photos.WORKERS)

    def val_dataloader(self):
        return DataLoader(photos.Photos(14), 8, num_workers=photos.WORKERS)


if __name__ == "__main__":
    module = Classifier()
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        val_check_interval=0.5,
        accumulate_grad_batches=2,
        reload_dataloaders_every_n_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(module)
    print(json.dumps(module.samples))
