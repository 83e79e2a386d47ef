"""torchdata's StatefulDataLoader, which has its own iterators and worker loop."""

import json

import photos
from torchdata.stateful_dataloader import StatefulDataLoader

if __name__ == "__main__":
    loader = StatefulDataLoader(photos.Photos(photos.COUNT), 8, shuffle=True, num_workers=photos.WORKERS)
    print(json.dumps({"train": photos.train(loader, epochs=2)}))
