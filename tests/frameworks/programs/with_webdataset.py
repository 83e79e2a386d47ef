"""WebDataset, whose loader regroups the workers' batches into batches of another size."""

import json

import photos
import webdataset

if __name__ == "__main__":
    with webdataset.ShardWriter("photos-%d.tar", maxcount=photos.COUNT // 4 + 1, verbose=0) as shards:
        for number in range(photos.COUNT):
            shards.write({"__key__": str(number), "jpg": photos.jpeg(number), "cls": number % 2})
    dataset = webdataset.WebDataset("photos-{0..3}.tar", shardshuffle=False).map(photos.fetch).decode("torchrgb")
    loader = webdataset.WebLoader(
        dataset.to_tuple("jpg", "cls").batched(6),
        batch_size=None,
        num_workers=photos.WORKERS,
        persistent_workers=bool(photos.WORKERS),
    )
    batches = loader.unbatched().shuffle(10).batched(8).map_tuple(None, photos.torch.as_tensor)
    print(json.dumps({"train": photos.train(batches, epochs=2)}))
