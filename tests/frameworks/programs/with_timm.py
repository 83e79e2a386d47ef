"""timm's loader, with its prefetcher and one endless iterator across the epochs."""

import json

import photos
import timm.data
import torch

if __name__ == "__main__":
    loader = timm.data.create_loader(
        photos.Photos(photos.COUNT),
        input_size=(3, 32, 32),
        batch_size=8,
        is_training=True,
        num_workers=photos.WORKERS,
        persistent_workers=photos.WORKERS > 0,
        use_multi_epochs_loader=True,
        device=torch.device("cpu"),
    )
    print(json.dumps({"train": photos.train(loader, epochs=2)}))
